"""Two jobs in one folder."""

import errno
import fcntl
import os
import signal
import threading
import time

import pytest

import build_trt
import sample_dit
import sample_sdxl
from common.runtime import locks
from testbed.local_ranks import run_ranks
from tests.helpers import call, pngs, prep, refusal, running, train, wait_for, write_pictures


def sample(script, flags):
    call({"dit": sample_dit, "sdxl": sample_sdxl}[script], flags)


def test_a_second_training_is_refused_by_name_and_a_killed_one_blocks_nobody(latents, tmp_path, capsys):
    with running(2, train, latents, tmp_path, "--steps 100000 --save-every 2") as (processes, _):
        wait_for((tmp_path / "checkpoints/step_000000002").exists)
        assert f"{tmp_path} is in use by process {processes[0].pid} on " in refusal(capsys, train, latents, tmp_path)
    steps = len((tmp_path / "metrics.jsonl").read_text().splitlines()) + 1
    train(latents, tmp_path, f"--steps {steps}")
    assert (tmp_path / "model").exists() and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("first", ["dit", "sdxl"])
def test_a_second_sampler_is_refused_even_with_overwrite(first, trained, sdxl, tmp_path, capsys):
    models, job = {"dit": trained, "sdxl": sdxl}, f"--prompt a --steps 2 --out {tmp_path} --overwrite"
    with running(1, sample, first, f"--model {models[first]} {job} --per-prompt 9999"):
        wait_for((tmp_path / "00000.png").exists)
        for script, model in models.items():
            assert "is in use by process" in refusal(capsys, sample, script, f"--model {model} {job}")


def test_an_export_that_is_being_made_is_left_alone(trained, tmp_path, capsys):
    with locks.hold(tmp_path / ".dit.lock", tmp_path):
        said = refusal(capsys, call, build_trt, f"--dit {trained} --export-only --out {tmp_path}")
    assert "dit.plan is in use" in said and not list(tmp_path.iterdir())


def test_a_requeued_job_waits_for_the_one_that_it_replaces(latents, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    predecessor = locks.Lock(tmp_path / ".training.lock")
    assert predecessor.take()
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    assert "is in use" in refusal(capsys, train, latents, tmp_path)  # told to stop, it waits no longer
    threading.Timer(1, predecessor.release).start()
    train(latents, tmp_path, "--steps 1")
    assert f"waiting for process {os.getpid()}" in capsys.readouterr().out


def count_up(folder):
    for _ in range(150):
        lock = locks.Lock(folder / ".lock")
        while not lock.take():
            pass
        count = int((folder / "count").read_text())
        time.sleep(0)
        (folder / "count").write_text(str(count + 1))
        lock.release()


def test_a_lock_has_one_holder_although_its_file_comes_and_goes(tmp_path):
    (tmp_path / "count").write_text("0")
    run_ranks(4, count_up, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["600"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_still_works(code, t5, tmp_path, monkeypatch, capsys):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    data = prep(write_pictures(tmp_path / "src", [(32, 32)] * 2), tmp_path / "data", t5).out
    (tmp_path / "run").mkdir()
    (tmp_path / "run/.training.lock").write_text("a job that was killed")
    train(data, tmp_path / "run", "--steps 1")
    sample("dit", f"--model {tmp_path}/run --prompt a --steps 1 --out {tmp_path}/samples")
    assert len(pngs(tmp_path / "samples")) == 1 and f"{tmp_path}/run has no locks" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.lock"))


def test_a_lock_on_a_file_that_was_just_taken_away_does_not_count(tmp_path, monkeypatch):
    """NFS renames a file that is removed while it is open."""

    def flock(*args, flock=fcntl.flock):
        if not (tmp_path / ".nfs0001").exists():
            (tmp_path / ".lock").rename(tmp_path / ".nfs0001")
        flock(*args)

    monkeypatch.setattr(fcntl, "flock", flock)
    first, second = locks.Lock(tmp_path / ".lock"), locks.Lock(tmp_path / ".lock")
    assert first.take() and not second.take()
