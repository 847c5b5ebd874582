"""`make slurm-check`: the example jobs under a real Slurm. Its name keeps it out of `make test`."""

import re
import subprocess
import time

import numpy as np
import pytest

import sample_sdxl
from testbed.local_slurm import cluster
from tests.helpers import (
    MICRO,
    ROOT,
    SCRIPTS,
    call,
    metric,
    pngs,
    prep,
    same_arrays,
    saved_steps,
    spec_of,
    train,
    wait_for,
    write_pictures,
)

SMALL = "--cpus-per-task=1 --gpus-per-node=0"
TRAIN = f"--model {MICRO} --batch 6 --lr 0.003 --hsdp-shard-dim 1 --preview-every 0 --decay 0 --warmup-steps 0"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("slurm")) as found:
        yield found | {"GLOO_SOCKET_IFNAME": "lo", "PER_JOB": "2"}


@pytest.fixture
def slurm(environment, tmp_path):
    for script in SCRIPTS:
        (tmp_path / f"{script}.py").symlink_to(ROOT / f"{script}.py")

    def run(command):
        return subprocess.check_output(command, shell=True, cwd=tmp_path, env=environment, text=True).strip()

    yield run
    run("scancel --me")
    wait_for(lambda: time.sleep(0.5) or not run("squeue -h"))
    print(*(path.read_text() for path in tmp_path.glob("slurm-*.out")))


def wait_until(slurm, job, **wanted):
    def matches():
        time.sleep(0.5)
        return wanted.items() <= dict(re.findall(r"(\w+)=(\S*)", slurm(f"scontrol show job {job}"))).items()

    wait_for(matches)


def steps_done(out):
    return (out / "metrics.jsonl").read_text().count("\n") if (out / "metrics.jsonl").exists() else 0


def submit_training(slurm, latents, out, options="", steps=100_000):
    """Returns once it has made a few steps."""
    before = steps_done(out)
    job = f"{ROOT}/examples/train.sbatch {TRAIN} --data {latents} --steps {steps}"
    number = slurm(f"sbatch --parsable --nodes=2 --ntasks-per-node=1 {SMALL} {options} {job}")
    wait_for(lambda: steps_done(out) > before + 2)
    return number


def assert_resumes(slurm, job, out):
    wait_until(slurm, job, JobState="PENDING", Restarts="1")
    stopped = saved_steps(out)[-1]
    assert stopped == metric(out, "step")[-1]
    wait_for(lambda: steps_done(out) > stopped + 2)
    assert f"resuming after step {stopped}" in (out.parent / f"slurm-{job}.out").read_text()


def test_an_array_of_preps_equals_one(slurm, t5, tmp_path):
    src = write_pictures(tmp_path / "src", [(32, 32)] * 6)
    flags = f"--src {src} --t5 {t5} --t5-len 8 --clip none --vae pixels --size 32 --shard-size 1"
    slurm(f"sbatch --wait --array=0-2 {SMALL} --mem=1G {ROOT}/examples/prep.sbatch {flags}")
    made = [dict(np.load(path)) for path in sorted(tmp_path.glob("latents/*.npz"))]
    assert same_arrays(made, prep(src, tmp_path / "one", t5, "--shard-size 1").shards)


def test_srun_gives_sdxl_its_ranks(slurm, sdxl, vae, tmp_path):
    (tmp_path / "prompts.txt").write_text("a cat")
    flags = f"--model {sdxl} --vae {vae} --height 256 --width 256 --steps 3"
    example = (ROOT / "examples/sdxl.sbatch").read_text().replace("--compile", "")  # minutes on a CPU
    (tmp_path / "sdxl.sbatch").write_text(example)
    job = slurm(f"sbatch --parsable --wait --ntasks-per-node=2 {SMALL} sdxl.sbatch {flags} --sync exact")
    call(sample_sdxl, f"{flags} --two-pass --prompt 'a cat' --out {tmp_path}/one")
    assert b"ranks\x002" in (tmp_path / f"samples/{job}/00000.png").read_bytes()
    assert np.abs(pngs(tmp_path / "samples" / job) - pngs(tmp_path / "one")).max() <= 1


def test_two_nodes_train_as_one_process_and_an_extended_run_is_requeued(slurm, latents, tmp_path):
    job = submit_training(slurm, latents, out := tmp_path / "run", steps=8)
    wait_until(slurm, job, JobState="COMPLETED", Restarts="0")
    train(latents, tmp_path / "one", TRAIN)
    assert metric(out) == pytest.approx(metric(tmp_path / "one"), rel=1e-4) and spec_of(out).step == 8
    assert len(list(out.glob("checkpoints/step_*8/*.safetensors"))) == 2

    job = submit_training(slurm, latents, out, "--time=2 --signal=USR1@60")  # Slurm sends it 0 to 60 s in
    assert_resumes(slurm, job, out)


def test_scancel_saves_and_the_job_stays_away(slurm, latents, tmp_path):
    job = submit_training(slurm, latents, out := tmp_path / "run")
    slurm(f"scancel {job}")
    wait_until(slurm, job, JobState="CANCELLED")
    time.sleep(5)
    wait_until(slurm, job, JobState="CANCELLED", Restarts="0")
    assert saved_steps(out) == metric(out, "step")[-1:]


@pytest.mark.parametrize("partition", ["low", "graceful"])
def test_a_pre_empted_job_saves_and_comes_back(partition, slurm, latents, tmp_path):
    job = submit_training(slurm, latents, out := tmp_path / "run", f"--partition={partition}")
    slurm("sbatch --partition=high --nodes=2 --exclusive --wrap true")
    assert_resumes(slurm, job, out)


def test_an_interactive_shell_is_one_process_and_its_srun_gives_ranks(slurm, tmp_path):
    code = "import os, sys; from common.runtime import slurm; slurm.take_ranks()\n"
    (tmp_path / "rank.py").write_text(code + "open(f'{sys.argv[1]}-{os.environ.get(\"RANK\")}.rank', 'w')")
    (tmp_path / "shell.sh").write_text(
        "[ $SLURM_PROCID = 0 ] || exit 0; python rank.py shell; srun --overlap -n2 python rank.py inner"
    )
    slurm(f"PYTHONPATH={ROOT} script -qec 'srun -n2 --pty bash shell.sh' /dev/null")  # `script` gives it a terminal
    assert sorted(path.stem for path in tmp_path.glob("*.rank")) == ["inner-0", "inner-1", "shell-None"]
