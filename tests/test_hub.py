"""The real hub client against a server on loopback."""

import hashlib
import http.server
import json
import os
import re
import shutil
import socket
import threading
from urllib.parse import parse_qs, unquote, urlparse

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save

import sample_dit
import sample_sdxl
from common.errors import UserError
from common.sources.hub import list_hub
from testbed.forked_commands import forked_commands
from tests.helpers import (
    call,
    encoded,
    files_of,
    picture,
    pngs,
    prep,
    same_arrays,
    write_pictures,
    write_tar,
    write_zip,
)

COMMIT = "a" * 40


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serves `hub.files` as every repository, and fails the first download of each name in `hub.flaky`.

    As the hub does, it lists 1,000 files at a time. `hub.busy` requests get a 429, and `hub.gated` refuses the files.
    `hub.commit` is the latest, and `hub.earlier` has other commits' files. With `hub.silent`, nothing is answered.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlparse(self.path).path)
            commit = next((each for each in server.earlier if each in path), server.commit)
            files, status, headers = server.earlier.get(commit, server.files), 200, {"X-Repo-Commit": commit}
            sums = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
            server.requests.append(path)
            if server.silent:
                return self.rfile.read()  # until the client gives up
            if server.busy and path.startswith("/api/"):
                server.busy -= 1
                status, body, headers["Retry-After"] = 429, b"{}", "0"
            elif server.gated and ("/resolve/" in path or path.endswith("/auth-check")):
                status, body, headers["X-Error-Code"] = 401, b"{}", "GatedRepo"
            elif "/tree/" in path:
                folder = path.partition("/tree/")[2].partition("/")[2]
                names = [name for name in files if name.startswith(f"{folder}/".lstrip("/"))]
                start = int(parse_qs(urlparse(self.path).query).get("cursor", [0])[0])
                page = [{"type": "file", "path": n, "size": len(files[n]), "oid": sums[n]} for n in names]
                body = json.dumps(page[start : start + 1000]).encode()
                if start + 1000 < len(names):
                    headers["Link"] = f'<http://{self.headers["Host"]}{path}?cursor={start + 1000}>; rel="next"'
            elif path.startswith("/api/"):
                siblings = [{"rfilename": n, "size": len(d), "blobId": sums[n]} for n, d in files.items()]
                info = {"id": "owner/name", "sha": commit, "siblings": siblings[:1000], "gated": server.gated}
                body = json.dumps(info).encode()
            else:
                name = path.partition("/resolve/")[2].partition("/")[2]  # after the revision
                if name not in files:
                    status, headers["X-Error-Code"] = 404, "EntryNotFound"
                body, headers["ETag"] = files.get(name, b""), f'"{sums.get(name)}"'
                if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                    status, body = 206, body[int(span[1]) : int(span[2]) + 1]
                if self.command == "GET" and status == 200:
                    server.downloads.append(name)
                    server.on_download()
                    if name in server.flaky and server.downloads.count(name) == 1:
                        status, body = 403, b"{}"
            self.send_response(status)
            for key, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.home = tmp_path_factory.mktemp("hub") / "home"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    client = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
    with forked_commands(
        os.environ | client | {"HF_HOME": str(server.home), "XDG_CACHE_HOME": str(server.home)}
    ) as server.run:
        yield server
    server.shutdown()


@pytest.fixture
def hub(server):
    """The server with no files, and its client with an empty cache."""
    server.files, server.downloads, server.flaky, server.on_download = {}, [], set(), lambda: None
    server.requests, server.busy, server.gated = [], 0, False
    server.commit, server.earlier, server.silent = COMMIT, {}, False
    shutil.rmtree(server.home, ignore_errors=True)
    return server


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def served(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}


def weights_fetched(hub):
    return sorted(name for name in hub.downloads if name.endswith((".safetensors", ".gguf", ".bin", ".pth")))


def run(hub, *command, status=0):
    done = hub.run([str(word) for word in command])
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


@pytest.mark.slow
def test_the_default_dataset_is_fetched_ahead_retried_and_not_fetched_twice(hub, t5, tmp_path):
    def tar(n):
        return write_tar(tmp_path / "t.tar", [(f"{n}.png", encoded(picture(n))), (f"{n}.txt", b"cat")]).read_bytes()

    names, scratch, held = [f"cc12m-coco-{n:04d}.tar" for n in range(598)], tmp_path / "tmp", []
    hub.files = dict.fromkeys(names, b"") | {names[n]: tar(n) for n in range(2, 8)}
    hub.flaky, hub.on_download = {names[3]}, lambda: held.append(len(list(scratch.glob(".*/*.tar"))))
    scratch.mkdir()
    (scratch / names[2]).write_text("the user's own")
    flags = f"--out {tmp_path}/out --tmp {scratch} --vae pixels --size 32 --t5 {t5} --clip none"
    flags += " --start 2 --end 8 --prefetch 1"
    assert "\n6 of 598 source shards, 0.00 GB" in run(hub, "prep_latents.py", *flags.split())
    assert [np.load(tmp_path / f"out/shard_{n:04d}.npz")["keys"].tolist() for n in range(2, 8)] == [
        [str(n)] for n in range(2, 8)
    ]
    assert sorted(hub.downloads) == sorted([*names[2:8], names[3]]) and max(held) <= 1
    assert [p.read_text() for p in scratch.iterdir()] == ["the user's own"]

    hub.files[names[5]], hub.downloads = tar(50), []
    run(hub, "prep_latents.py", *flags.split())
    assert hub.downloads == [names[5]] and np.load(tmp_path / "out/shard_0005.npz")["keys"].tolist() == ["50"]


@pytest.fixture
def listed(hub, monkeypatch):
    """The files that a pattern means, with this process's client turned to `hub`."""
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return lambda pattern: [each.hub.file for each in list_hub(f"hf://datasets/owner/name{pattern}")]


def test_a_datasets_files_are_listed_whole_and_patterns_keep_to_their_folders(hub, listed, capsys):
    many = [f"train/{n:04d}.tar" for n in range(1200)]
    hub.files = dict.fromkeys(["a.tar", *many, "train/deep/b.tar", "train/0000.parquet", "train2/c.tar"], b"")
    assert listed("/*.tar") == listed("/*") == ["a.tar"]
    assert listed("/train/*.tar") == many
    assert (
        listed("/train")
        == listed("/train/")
        == listed("/train/**/*.tar")
        == listed("/train/**.tar")
        == [*many, "train/deep/b.tar"]
    )
    assert "train/0000.parquet are not read" in capsys.readouterr().err
    assert listed("/train/{1198..1199}.tar") == many[-2:] and len(listed("")) == 1203
    assert listed("/train/*.parquet") == ["train/0000.parquet"]
    with pytest.raises(UserError, match="no tar, parquet or zip"):
        listed("/*/b.tar")
    for revision in ("v1.0", "refs/convert/parquet", "refs%2Fpr%2F3"):
        hub.requests.clear()
        assert listed(f"@{revision}/a.tar") == ["a.tar"]
        assert hub.requests[0].endswith(f"/revision/{unquote(revision)}") and COMMIT in hub.requests[1]


def test_a_busy_hub_is_asked_again_and_a_gated_set_is_reported_at_once(hub, listed):
    hub.files, hub.busy = {"a.tar": b""}, 2
    assert listed("") == ["a.tar"] and not hub.busy
    hub.busy, hub.requests = 99, []
    with pytest.raises(UserError, match="cannot list"):
        listed("")
    assert len(hub.requests) == 6  # the library's five retries, and none of ours
    hub.gated, hub.busy, hub.requests = "manual", 0, []
    with pytest.raises(UserError, match="is gated: ask for access"):
        listed("")
    assert len(hub.requests) == 2


def test_parquet_and_zips_on_the_hub_give_the_arrays_of_a_folder(hub, t5, tmp_path):
    src = write_pictures(tmp_path / "src", [(32, 32)] * 3)
    rows = [
        {"image": {"bytes": path.read_bytes(), "path": path.name}, "text": path.with_suffix(".txt").read_text()}
        for path in sorted(src.glob("*.png"))
    ]
    rows.append({"image": {"bytes": None, "path": str(src / "000.png")}, "text": "a file of this machine"})
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    hub.files = {
        "data/train-00000-of-00001.parquet": (tmp_path / "a.parquet").read_bytes(),
        "images.zip": write_zip(tmp_path / "a.zip", files_of(src)[::-1]).read_bytes(),
    }
    flags = "--src hf://datasets/owner/name@main/data --src hf://datasets/owner/name/images.zip --vae pixels --size 32"
    run(hub, "prep_latents.py", *f"{flags} --out {tmp_path}/out --t5 {t5} --t5-len 8 --clip none".split())
    found = [dict(np.load(path)) for path in sorted(tmp_path.glob("out/*.npz"))]
    assert same_arrays(found, 2 * prep(src, tmp_path / "folder", t5).shards)


def test_an_error_does_not_wait_for_a_download(hub, t5, tmp_path):
    tar = write_tar(tmp_path / "t.tar", [("a.png", encoded(picture(0))), ("a.txt", b"cat")]).read_bytes()
    hub.files, over, gave_up = {"0.tar": tar, "1.tar": tar}, threading.Event(), []
    hub.on_download = lambda: len(hub.downloads) == 1 or over.wait(8) or gave_up.append(True)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/reports").touch()  # in the way of the first shard's report
    flags = f"--src hf://datasets/owner/name --out {tmp_path}/out --vae pixels --size 32 --t5 {t5} --clip none"
    assert "reports" in run(hub, "prep_latents.py", *flags.split(), status=1) and not gave_up
    over.set()


def test_a_dit_loads_by_hub_name(hub, trained, tmp_path):
    hub.files = {path.name: path.read_bytes() for path in trained.iterdir()}
    code = "from diffusion_stages.models import load_dit; print(load_dit('owner/name').proj_out.bias.tolist())"
    (tmp_path / "load.py").write_text(code)
    found = json.loads(run(hub, tmp_path / "load.py").splitlines()[-1])
    assert torch.equal(torch.tensor(found), load_file(trained / "model.safetensors")["proj_out.bias"])


@pytest.mark.parametrize("layout", ["joyai", "original"])
def test_joyai_loads_by_hub_name_and_prep_fetches_only_its_vae(layout, hub, tmp_path, request):
    folder = request.getfixturevalue(layout)
    hub.files = served(folder)
    src = write_pictures(tmp_path / "src", [(32, 32)])
    run(hub, "prep_latents.py", *f"--model owner/name --src {src} --size 32 --out {tmp_path}/data".split())
    assert {name.split("/")[0] for name in hub.downloads if name.endswith((".safetensors", ".pth"))} == {"vae"}

    job = f"--prompt cat --image {src}/000.png --height 32 --steps 2 --out {tmp_path}"
    run(hub, "sample_dit.py", *f"--model owner/name {job}/named".split())
    call(sample_dit, f"--model {folder} {job}/local")
    assert np.abs(pngs(tmp_path / "named") - pngs(tmp_path / "local")).max() <= 1


def test_flux_by_hub_name_fetches_no_single_file_and_a_dry_run_no_weights(hub, families, tmp_path):
    folder = families("flux")
    hub.files = served(folder)
    hub.files |= dict.fromkeys(["flux1-dev.safetensors", "ae.safetensors"], b"the same weights again")
    run(hub, "train_dit.py", "--init", "owner/name", "--lora-rank", 2, "--dry-run")
    planned = "--model owner/name --lora owner/name/ae.safetensors:0.8 --prompt cat --ranks-per-picture 2 --dry-run"
    run(hub, "sample_dit.py", *planned.split())
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    job = f"--prompt cat --height 32 --width 32 --steps 2 --out {tmp_path}"
    run(hub, "sample_dit.py", *f"--model owner/name {job}/named".split())
    call(sample_dit, f"--model {folder} {job}/local")
    assert np.abs(pngs(tmp_path / "named") - pngs(tmp_path / "local")).max() <= 1
    assert all("/" in name for name in hub.downloads if name.endswith(".safetensors"))


def test_a_pipelines_name_serves_as_its_vae_and_its_text_encoder(hub, joyai, tmp_path):
    hub.files = served(joyai)
    job = f"--model {joyai} --prompt cat --height 32 --width 32 --steps 2 --out {tmp_path}"
    run(hub, "sample_dit.py", *f"{job}/named --vae owner/name --t5 owner/name".split())
    call(sample_dit, f"{job}/local")
    assert np.abs(pngs(tmp_path / "named") - pngs(tmp_path / "local")).max() <= 1
    assert {name.split("/")[0] for name in hub.downloads if name.endswith(".safetensors")} == {"vae", "text_encoder"}


def test_a_lora_in_a_repository_of_several(hub, sdxl_kin, tmp_path):
    hub.files.update({name: (sdxl_kin / name).read_bytes() for name in ("ink.safetensors", "pixel.safetensors")})
    job = f"--model {sdxl_kin}/sdxl --prompt cat --steps 2 --height 32 --width 32 --out {tmp_path}"
    assert "holds 2 files" in run(hub, "sample_sdxl.py", *f"{job} --lora owner/name".split(), status=1)
    run(hub, "sample_sdxl.py", *f"{job}/named --lora owner/name/pixel.safetensors:9".split())
    call(sample_sdxl, f"{job}/local --lora {sdxl_kin}/pixel.safetensors:9")
    assert hub.downloads == ["pixel.safetensors"]
    assert np.abs(pngs(tmp_path / "named") - pngs(tmp_path / "local")).max() <= 1


DRAW = "--prompt cat --height 32 --width 32 --steps 2"
TRANSFORMER = "transformer/diffusion_pytorch_model.safetensors"
LORA = save({f"x_embedder.lora_{half}.weight": torch.ones(shape) for half, shape in (("A", (1, 16)), ("B", (32, 1)))})


def test_what_is_no_pipeline_is_refused_before_any_weights_move(hub, families, tmp_path):
    transformer = served(families("flux"))[TRANSFORMER]
    for files, name, cure in [
        ({"a/flux.safetensors": transformer}, "owner/name/a/flux.safetensors", "--transformer owner/name/a/flux."),
        ({"flux-Q4.gguf": b"", "flux-Q8.gguf": b""}, "owner/name", "flux-Q4.gguf, flux-Q8.gguf"),
        ({"flux-Q4.gguf": b""}, "owner/name/flux-Q4.gguf", "--transformer owner/name/flux-Q4.gguf"),
        ({"style.safetensors": LORA}, "owner/name", "is a LoRA"),
        (served(families("z-image") / "text_encoder"), "owner/name", "is no pipeline"),
    ]:
        hub.files, hub.commit = files, hashlib.sha1(cure.encode()).hexdigest()
        assert cure in run(hub, "train_dit.py", "--init", name, "--dry-run", status=1)
    assert not weights_fetched(hub)


def test_no_weights_are_fetched_that_a_file_replaces(hub, families, tmp_path):
    folder, src = families("flux"), write_pictures(tmp_path / "src", [(32, 32)])
    hub.files = served(folder)
    hub.files["one/flux.safetensors"] = hub.files[TRANSFORMER]
    flags = "owner/name --transformer owner/name/one/flux.safetensors"
    flags += f" --vae {folder}/vae/diffusion_pytorch_model.safetensors"
    flags += "".join(f" --text-encoder {folder}/text_encoder{n}/model.safetensors" for n in ("", "_2"))
    run(hub, "train_dit.py", *f"--init {flags} --dry-run".split())
    assert not weights_fetched(hub)
    run(hub, "prep_latents.py", *f"--model {flags} --src {src} --size 32 --out {tmp_path}/data".split())
    for mistake in ("--lora owner/name/typo.safetensors", "--vae a/typo.safetensors"):
        assert "typo" in run(
            hub, "sample_dit.py", *f"--model owner/name {mistake} {DRAW} --out {tmp_path}".split(), status=1
        )
    assert not weights_fetched(hub)
    run(
        hub,
        "train_dit.py",
        *f"--init {flags} --data {tmp_path}/data --lora-rank 1 --steps 1 --out {tmp_path}/run".split(),
    )
    run(hub, "sample_dit.py", *f"--model {tmp_path}/run {DRAW} --out {tmp_path}/a".split())
    run(hub, "sample_dit.py", *f"--model {flags} {DRAW} --out {tmp_path}/b".split())
    assert weights_fetched(hub) == ["one/flux.safetensors"]


def test_ranks_ask_once_and_a_busy_or_silent_hub_leaves_the_cache(hub, families, tmp_path):
    hub.files, hub.busy = served(families("flux")), 1
    job = f"--model owner/name {DRAW} --out {tmp_path}"
    (tmp_path / "ranks.py").write_text(
        "import os, sys, sample_dit\n"
        "child = os.fork()\n"
        "os.environ.update(RANK=str(int(not child)), WORLD_SIZE='2', MASTER_ADDR='127.0.0.1')\n"
        f"os.environ['MASTER_PORT'] = '{free_port()}'\n"
        "sample_dit.main(sys.argv[1:])\n"
        "os._exit(child and os.wait()[1])"
    )
    run(hub, tmp_path / "ranks.py", *f"{job}/first".split())
    assert len([path for path in hub.requests if path.startswith("/api/models")]) == 2  # the first got the 429

    (tmp_path / "quick.py").write_text(
        "import sample_dit; from common.models import hub; hub.TIME_LIMIT, hub.PAUSES = 0.5, (0, 0); sample_dit.main()"
    )
    for hub.busy, hub.silent, requests in [(99, False, 3), (0, True, 1)]:
        hub.requests = []
        done = hub.run([str(tmp_path / "quick.py"), *f"{job}/{requests}".split()])
        assert "is taken from the cache" in done.stderr and len(hub.requests) == requests
        assert np.abs(pngs(tmp_path / str(requests)) - pngs(tmp_path / "first")).max() <= 1


def test_a_hub_that_serves_only_lists_or_only_files_does_not_stop_a_job(hub, families, tmp_path):
    (tmp_path / "quick.py").write_text(
        "import sample_dit; from common.models import hub; hub.PAUSES = (); sample_dit.main()"
    )
    hub.files, job = served(families("flux")), f"--model owner/name {DRAW} --out {tmp_path}"
    run(hub, "train_dit.py", "--init", "owner/name", "--dry-run")
    hub.busy = 99
    run(hub, tmp_path / "quick.py", *f"{job}/busy".split())
    hub.busy, hub.commit, hub.gated = 0, "b" * 40, "auto"
    run(hub, "sample_dit.py", *f"{job}/gated".split())
    assert np.array_equal(pngs(tmp_path / "busy"), pngs(tmp_path / "gated"))


def test_resumed_work_keeps_its_commit(hub, families, tmp_path):
    hub.files, src = served(families("flux")), write_pictures(tmp_path / "src", [(32, 32)])
    jobs = [
        f"prep_latents.py --model owner/name --src {src} --size 32 --out {tmp_path}/data",
        f"train_dit.py --init owner/name --data {tmp_path}/data --lora-rank 1 --out {tmp_path}/run --steps N",
        f"sample_dit.py --model owner/name {DRAW} --out {tmp_path}/drawn --per-prompt N",
    ]
    for job in jobs:
        run(hub, *job.replace(" N", " 1").split())
    hub.earlier, hub.commit, hub.files = {COMMIT: hub.files}, "b" * 40, {"README.md": b"withdrawn"}
    shutil.rmtree(hub.home)
    for job in [*jobs, f"sample_dit.py --model {tmp_path}/run {DRAW} --out {tmp_path}/tuned"]:
        run(hub, *job.replace(" N", " 2").split())
    assert "has no pipeline" in run(hub, *jobs[2].replace(" N", " 1 --overwrite").split(), status=1)


def test_what_fetch_models_has_fetched_runs_offline(hub, families, sdxl, tmp_path):
    (tmp_path / "offline.py").write_text(
        "import importlib, sys, huggingface_hub; huggingface_hub.constants.HF_HUB_OFFLINE = True\n"
        "importlib.import_module(sys.argv[1]).main(sys.argv[2:])"
    )
    job = f"sample_dit --model owner/flux --lora owner/style {DRAW} --out {tmp_path}/a".split()
    hub.files = served(families("flux"))
    run(hub, "train_dit.py", "--init", "owner/flux", "--dry-run")
    said = run(hub, tmp_path / "offline.py", *job[:3], *job[5:], status=1)
    assert "lacks weights in vae" in said and "fetch_models.py" in said
    hub.files["style.safetensors"] = LORA
    run(hub, "fetch_models.py", "--model", "owner/flux", "--lora", "owner/style")
    hub.files, hub.downloads = served(sdxl) | {"sd_xl.safetensors": b"", "unet/diffusion_pytorch_model.bin": b""}, []
    run(hub, "fetch_models.py", "--model", "owner/sdxl")
    assert len(weights_fetched(hub)) == 4
    hub.commit, hub.files = "b" * 40, served(families("flux"))  # a later commit's configs must not hide the weights
    run(hub, "train_dit.py", "--init", "owner/flux", "--dry-run")
    hub.requests = []
    run(hub, tmp_path / "offline.py", *job)
    run(hub, tmp_path / "offline.py", *f"sample_sdxl --model owner/sdxl {DRAW} --out {tmp_path}/b".split())
    assert not hub.requests


def test_an_unaccepted_licence_is_named(hub, families, tmp_path):
    hub.files, hub.gated = served(families("flux")), "auto"
    for script in ("sample_dit.py", "sample_sdxl.py"):
        said = run(hub, script, *f"--model owner/name {DRAW} --out {tmp_path}".split(), status=1)
        assert "accept its licence at https://huggingface.co/owner/name" in said and "network" not in said
