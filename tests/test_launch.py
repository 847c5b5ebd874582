"""The scripts as users start them: installed, copied elsewhere, and as two torchrun nodes."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil
import pytest

from testbed.local_ranks import free_port
from tests.helpers import MICRO, PNG, ROOT, SCRIPTS, pngs, slow, write_pictures, write_tar


def run(command, cwd):
    done = subprocess.run(
        command, shell=True, cwd=cwd, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


PIP = f"{sys.executable} -m pip --quiet"
BESIDE_THEIR_OWN = """
import common, diffusion_stages.sdxl
from diffusion_stages import sparse
from diffusion_stages.sampling import load_pipeline
assert common.OWNER == "the user" and load_pipeline.__module__.startswith("diffusion_stages.")
"""


def copy_of_the_project(folder):
    shutil.copytree(ROOT / "common", folder / "common", ignore=shutil.ignore_patterns("__pycache__"))
    for path in [ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("*.py")]:
        shutil.copy(path, folder)
    return folder


def install(package, folder):
    """Returns where its modules are."""
    run(f"{PIP} install --no-deps --no-build-isolation --no-index --prefix installed {package}", folder)
    assert sorted(p.name for p in folder.glob("installed/bin/*")) == sorted(s.replace("_", "-") for s in SCRIPTS)
    return Path(sysconfig.get_path("purelib", vars={"base": folder / "installed"}))


def write_own_common(folder):
    (folder / "common").mkdir()
    (folder / "common/__init__.py").write_text("OWNER = 'the user'")


@pytest.mark.slow
def test_the_wheel_is_whole_and_works_beside_a_users_own_common(t5, tmp_path):
    run(f"{PIP} wheel --no-deps --no-build-isolation -w .. .", copy_of_the_project(tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    site = install("*.whl", tmp_path)
    ours, theirs = ROOT / "common", site / "diffusion_stages"
    assert {p.relative_to(theirs) for p in theirs.rglob("*.py")} == {p.relative_to(ours) for p in ours.rglob("*.py")}

    write_own_common(tmp_path)
    start = f"PYTHONPATH={tmp_path}:{site}"
    run(f"{start} {sys.executable} -c {shlex.quote(BESIDE_THEIR_OWN)}", tmp_path)
    write_pictures(tmp_path / "src", [(16, 16)] * 2)
    run(f"{start} installed/bin/prep-latents --src src --vae pixels --size 16 --t5 {t5} --clip none", tmp_path)
    run(f"{start} installed/bin/train-dit --data latents --model {MICRO} --steps 2 --no-compile", tmp_path)
    run(f"{start} installed/bin/sample-dit --model run/model --prompt cat --steps 2", tmp_path)
    assert pngs(tmp_path / "samples").shape == (1, 16, 16, 3)


@pytest.mark.slow
def test_it_installs_from_git(trained, tmp_path):
    commit = "git init -q . && git add . && git -c user.name=test -c user.email=test@example.com commit -qm test"
    run(commit, copy_of_the_project(tmp_path / "source"))
    site = install(f"git+file://{tmp_path}/source", tmp_path)
    shutil.rmtree(tmp_path / "source")
    run(f"PYTHONPATH={site} installed/bin/sample-dit --model {trained} --prompt cat --steps 2", tmp_path)
    assert len(pngs(tmp_path / "samples")) == 1


def test_an_editable_install_has_the_librarys_name(tmp_path):
    site = install(f"-e {copy_of_the_project(tmp_path / 'source')}", tmp_path)
    start = f"import site; site.addsitedir({str(site)!r})"
    write_own_common(tmp_path)
    run(f"{sys.executable} -c {shlex.quote(start + BESIDE_THEIR_OWN)}", tmp_path)


def test_a_script_copied_with_common_runs_from_anywhere(trained, tmp_path):
    shutil.copytree(ROOT / "common", tmp_path / "job/common")
    shutil.copy(ROOT / "sample_dit.py", tmp_path / "job")
    run(f"{sys.executable} job/sample_dit.py --model {trained} --prompt cat --steps 2", tmp_path)
    assert len(pngs(tmp_path / "samples")) == 1


@pytest.mark.parametrize("stage", ["train", slow("prep"), slow("sdxl")])
def test_when_one_node_is_killed_the_other_exits_with_a_message(stage, t5, vae, latents, sdxl, tmp_path):
    write_tar(tmp_path / "0.tar", [("a.png", PNG), ("a.txt", b"cat")])
    write_tar(tmp_path / "1.tar", [(f"{i}.{k}", v) for i in range(2000) for k, v in (("png", PNG), ("txt", b"cat"))])
    script, flags, sign_of_work = {
        "prep": ("prep_latents", f"--src 0.tar 1.tar --vae {vae} --size 128 --t5 {t5} --clip none", "shard_0000.npz"),
        "train": (
            "train_dit",
            f"--data {latents} --model {MICRO} --batch 4 --save-every 3",
            "checkpoints/step_000000003",
        ),
        "sdxl": ("sample_sdxl", f"--model {sdxl} --prompt a --per-prompt 9999 --steps 8 --no-split-batch", "00000.png"),
    }[stage]
    launch = f"{sys.executable} -m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    environment, nodes, processes = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}, [], []
    try:
        for node in range(2):
            command = f"{launch} --node-rank {node} {ROOT / script}.py {flags} --device cpu --out out"
            with open(tmp_path / f"{node}.log", "w") as log:
                nodes.append(psutil.Popen(command.split(), cwd=tmp_path, env=environment, stdout=log, stderr=log))
        deadline = time.monotonic() + 180
        while not (tmp_path / "out" / sign_of_work).exists():
            assert time.monotonic() < deadline and nodes[0].poll() is None, (tmp_path / "0.log").read_text()
            time.sleep(0.05)
        processes = nodes[0].children(recursive=True)
        for process in [nodes[1], *nodes[1].children(recursive=True)]:
            process.kill()
        assert nodes[0].wait(timeout=60) != 0
    finally:
        for process in [*processes, *(p for n in nodes if n.poll() is None for p in [*n.children(recursive=True), n])]:
            if process.is_running():
                process.kill()
    assert "error: lost contact with another rank" in (tmp_path / "0.log").read_text()
