"""The real hub client against a server on loopback."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from urllib.parse import urlparse

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import sample_dit
import sample_sdxl
from tests.helpers import ROOT, call, encoded, picture, pngs, write_pictures, write_tar

COMMIT = "a" * 40


@pytest.fixture
def hub():
    """Serves `hub.files` as every repository, and fails the first download of each name in `hub.flaky`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, headers = urlparse(self.path).path, 200, {"X-Repo-Commit": COMMIT}
            sums = {name: hashlib.sha1(data).hexdigest() for name, data in server.files.items()}
            if "/tree/" in path:
                body = json.dumps(
                    [{"type": "file", "path": n, "size": len(d), "oid": sums[n]} for n, d in server.files.items()]
                ).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": n, "size": len(d), "blobId": sums[n]} for n, d in server.files.items()]
                body = json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": siblings}).encode()
            else:
                name = path.partition("/resolve/")[2].partition("/")[2]  # after the revision
                if name not in server.files:
                    status, headers["X-Error-Code"] = 404, "EntryNotFound"
                body, headers["ETag"] = server.files.get(name, b""), f'"{sums.get(name)}"'
                if self.command == "GET" and status == 200:
                    server.downloads.append(name)
                    server.on_download()
                    status = 403 if name in server.flaky and server.downloads.count(name) == 1 else 200
            self.send_response(status)
            for key, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.downloads, server.flaky, server.on_download = {}, [], set(), lambda: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()


def run(hub, tmp_path, *command, status=0):
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HUB_OFFLINE": "0",
        "HF_HOME": str(tmp_path / "home"),
    }
    done = subprocess.run(
        [sys.executable, *map(str, command)], env=os.environ | environment, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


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
    assert run(hub, tmp_path, "prep_latents.py", *flags.split()).startswith("6 of 598 source shards, 0.00 GB")
    assert [np.load(tmp_path / f"out/shard_{n:04d}.npz")["keys"].tolist() for n in range(2, 8)] == [
        [str(n)] for n in range(2, 8)
    ]
    assert sorted(hub.downloads) == sorted([*names[2:8], names[3]]) and max(held) <= 1
    assert [p.read_text() for p in scratch.iterdir()] == ["the user's own"]

    hub.files[names[5]], hub.downloads = tar(50), []
    run(hub, tmp_path, "prep_latents.py", *flags.split())
    assert hub.downloads == [names[5]] and np.load(tmp_path / "out/shard_0005.npz")["keys"].tolist() == ["50"]


def test_an_error_does_not_wait_for_a_download(hub, t5, tmp_path):
    tar = write_tar(tmp_path / "t.tar", [("a.png", encoded(picture(0))), ("a.txt", b"cat")]).read_bytes()
    hub.files, over, gave_up = {"0.tar": tar, "1.tar": tar}, threading.Event(), []
    hub.on_download = lambda: len(hub.downloads) == 1 or over.wait(8) or gave_up.append(True)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/reports").touch()  # in the way of the first shard's report
    flags = f"--src hf://datasets/owner/name --out {tmp_path}/out --vae pixels --size 32 --t5 {t5} --clip none"
    assert "reports" in run(hub, tmp_path, "prep_latents.py", *flags.split(), status=1) and not gave_up
    over.set()


def test_a_dit_loads_by_hub_name(hub, trained, tmp_path):
    hub.files = {path.name: path.read_bytes() for path in trained.iterdir()}
    code = "from diffusion_stages.models import load_dit; print(load_dit('owner/name').proj_out.bias.tolist())"
    found = json.loads(run(hub, tmp_path, "-c", code).splitlines()[-1])
    assert torch.equal(torch.tensor(found), load_file(trained / "model.safetensors")["proj_out.bias"])


@pytest.mark.parametrize("layout", ["joyai", "original"])
def test_joyai_loads_by_hub_name_and_prep_fetches_only_its_vae(layout, hub, tmp_path, request):
    folder = request.getfixturevalue(layout)
    hub.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    src = write_pictures(tmp_path / "src", [(32, 32)])
    run(hub, tmp_path, "prep_latents.py", *f"--model owner/name --src {src} --size 32 --out {tmp_path}/data".split())
    assert {name.split("/")[0] for name in hub.downloads if name.endswith((".safetensors", ".pth"))} == {"vae"}

    job = f"--prompt cat --image {src}/000.png --height 32 --steps 2 --out {tmp_path}"
    run(hub, tmp_path, "sample_dit.py", *f"--model owner/name {job}/named".split())
    call(sample_dit, f"--model {folder} {job}/local")
    assert np.abs(pngs(tmp_path / "named") - pngs(tmp_path / "local")).max() <= 1


def test_a_pipelines_name_serves_as_its_vae_and_its_text_encoder(hub, joyai, tmp_path):
    hub.files = {str(path.relative_to(joyai)): path.read_bytes() for path in joyai.rglob("*.*")}
    job = f"--model {joyai} --prompt cat --height 32 --width 32 --steps 2 --out {tmp_path}"
    run(hub, tmp_path, "sample_dit.py", *f"{job}/named --vae owner/name --t5 owner/name".split())
    call(sample_dit, f"{job}/local")
    assert np.abs(pngs(tmp_path / "named") - pngs(tmp_path / "local")).max() <= 1
    assert {name.split("/")[0] for name in hub.downloads if name.endswith(".safetensors")} == {"vae", "text_encoder"}


def test_a_lora_in_a_repository_of_several(hub, sdxl_kin, tmp_path):
    hub.files.update({name: (sdxl_kin / name).read_bytes() for name in ("ink.safetensors", "pixel.safetensors")})
    job = f"--model {sdxl_kin}/sdxl --prompt cat --steps 2 --height 32 --width 32 --out {tmp_path}"
    assert "holds 2 files" in run(hub, tmp_path, "sample_sdxl.py", *f"{job} --lora owner/name".split(), status=1)
    run(hub, tmp_path, "sample_sdxl.py", *f"{job}/named --lora owner/name/pixel.safetensors:9".split())
    call(sample_sdxl, f"{job}/local --lora {sdxl_kin}/pixel.safetensors:9")
    assert hub.downloads == ["pixel.safetensors"]
    assert np.abs(pngs(tmp_path / "named") - pngs(tmp_path / "local")).max() <= 1
