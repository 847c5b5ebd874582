"""Whatever stops a run, and whatever fails beside it, the work so far is saved."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

import train_dit
from common.models.dit_block import Block
from common.runtime import ranks
from common.sample_logger import SampleLogger
from common.training import evaluate, reporting
from common.training.evaluate import Evaluator
from common.training.setup import set_up
from testbed.local_ranks import run_ranks
from tests.helpers import (
    MICRO,
    ROOT,
    error_of,
    flags_of,
    interrupted,
    metric,
    refusal,
    running,
    saved_steps,
    spec_of,
    train,
    wait_for,
    weights,
)

PLAIN = "--save-every 2 --val-samples 3 --val-every 2 --preview-every 2"


@pytest.fixture(scope="module")
def whole(latents, tmp_path_factory):
    train(latents, out := tmp_path_factory.mktemp("whole"), PLAIN)
    return out


def has_stepped(out):
    return (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").stat().st_size


def train_with_broken_forwards(latents, out):
    """The second block fails whenever the EMA is in place, which leaves FSDP in the middle of a pass."""
    forward, averaged, inside = Block.forward, evaluate.validation_loss, []

    def failing(self, *inputs):
        if inside and self.last:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(self, *inputs)

    def marked(method):
        def call(*args):
            inside.append(1)
            try:
                return method(*args)
            finally:
                inside.clear()

        return call

    Block.forward, evaluate.validation_loss, evaluate.preview = failing, marked(averaged), marked(evaluate.preview)
    train(latents, out, f"{PLAIN} --hsdp-shard-dim {os.environ['WORLD_SIZE']}")


@pytest.mark.parametrize("count", [1, 2])
def test_failed_validations_and_previews_change_nothing(count, latents, whole, tmp_path):
    run_ranks(count, train_with_broken_forwards, latents, tmp_path)
    assert metric(tmp_path) == pytest.approx(metric(whole), rel=1e-5) and not metric(tmp_path, "val_loss")
    assert torch.allclose(weights(tmp_path), weights(whole), atol=1e-4 * (count - 1))


def train_until_killed_in(method, latents, out):
    setattr(Evaluator, method, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    train(latents, out, PLAIN)


@pytest.mark.parametrize("method", ["validate", "preview"])
def test_the_checkpoint_is_whole_before_a_validation_or_a_preview_begins(method, latents, whole, tmp_path):
    with pytest.raises(RuntimeError, match=r"exit codes \[-9\]"):
        run_ranks(1, train_until_killed_in, method, latents, tmp_path)
    assert saved_steps(tmp_path) == metric(tmp_path, "step")[-1:] == [2]
    train(latents, tmp_path, PLAIN)
    assert metric(tmp_path) == metric(whole)


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_tracker_can_neither_end_nor_hold_a_run(fault, latents, whole, tmp_path, monkeypatch, capsys):
    over = threading.Event()
    monkeypatch.setattr(SampleLogger, "scalars", lambda *_: over.wait() if fault == "hangs" else 1 / 0)
    monkeypatch.setattr(reporting, "UPLOAD_SECONDS", 0.1)
    train(latents, tmp_path, f"{PLAIN} --tracker tensorboard")
    over.set()
    assert capsys.readouterr().err.count("--tracker gets no more reports") == 1
    assert torch.equal(weights(tmp_path), weights(whole)) and len(list(tmp_path.glob("previews/*.png"))) == 4


def test_a_tracker_gets_every_step(latents, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(latents, tmp_path, f"{PLAIN} --tracker tensorboard")
    events = EventAccumulator(str(tmp_path / "previews/tensorboard")).Reload()
    for name in ("loss", "val_loss"):
        assert [event.value for event in events.Scalars(name)] == pytest.approx(metric(tmp_path, name))
    assert [event.step for event in events.Images("preview")] == [2, 4, 6, 8]


def command(latents, out, flags=""):
    words = f"{sys.executable} {ROOT}/train_dit.py --data {latents} --out {out} --model {MICRO} --batch 4 {flags}"
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}  # another test's
    return psutil.Popen(words.split(), env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.slow
def test_pre_emption_saves_although_it_kills_wandbs_service_too(latents, tmp_path):
    process = command(latents, tmp_path, "--tracker wandb")
    try:
        wait_for(lambda: has_stepped(tmp_path))
        services = process.children(recursive=True)
        for service in services:
            service.kill()
        seen = len(metric(tmp_path))
        wait_for(
            lambda: process.poll() is not None or len((tmp_path / "metrics.jsonl").read_text().split("\n")) > seen + 5
        )
        process.terminate()
        said, _ = process.communicate(timeout=100)
    finally:
        process.poll() is None and process.kill()
    assert services and process.returncode == 0 and saved_steps(tmp_path) == metric(tmp_path, "step")[-1:], said


def test_a_signal_during_the_imports_is_a_clean_stop(latents, tmp_path):
    process = command(latents, tmp_path)
    wait_for(lambda: any("libtorch" in mapping.path for mapping in process.memory_maps()))
    process.send_signal(signal.SIGUSR1)
    said, _ = process.communicate(timeout=100)
    assert (process.returncode, said.strip()) == (
        0,
        "stopped by a signal before the first step: run the same command again",
    )


def train_with_a_signal_in(function, number, latents, out):
    original = getattr(train_dit, function)

    def signalled(*args, **options):
        if ranks.position()[0] == 1:
            os.kill(os.getpid(), number)
        return original(*args, **options)

    setattr(train_dit, function, signalled)
    train(latents, out, PLAIN)


def test_a_signal_during_set_up_or_the_final_save_is_a_clean_stop(latents, whole, tmp_path):
    run_ranks(2, train_with_a_signal_in, "set_up", signal.SIGTERM, latents, tmp_path)
    assert not saved_steps(tmp_path) and not (tmp_path / "model").exists()
    run_ranks(2, train_with_a_signal_in, "save_model", signal.SIGINT, latents, tmp_path)
    assert torch.allclose(weights(tmp_path), weights(whole), atol=1e-4)


def train_into_a_collective_that_hangs(latents, out):
    if os.environ["RANK"] == "1":
        train_dit.train_step = lambda *_, **__: (out / "stuck").touch() or time.sleep(100)
    train(latents, out)


def test_a_second_ctrl_c_leaves_at_once_even_inside_a_collective(latents, tmp_path):
    with running(2, train_into_a_collective_that_hangs, latents, tmp_path) as ((first, _), _):
        wait_for((tmp_path / "stuck").exists)
        time.sleep(0.5)
        os.kill(first.pid, signal.SIGINT)
        first.join(0.3)
        assert first.is_alive()
        os.kill(first.pid, signal.SIGINT)
        first.join(20)
        assert first.exitcode == 130


def fit_until_the_data_fails(data, out, change):
    flags = flags_of(train_dit, f"--data {data} --out {out} --model {MICRO} --batch 4 --preview-every 0")
    step = train_dit.train_step

    def changing(self, number, *args, **options):
        if number == 3 and self.world.rank == 1:
            if change == "cut":
                os.truncate(data / "shard_0001.npz", 100)
            else:  # on this rank alone, as when its node loses the file system
                self.texts.dataset.read = lambda *_: (data / "shard_0009.npz").read_bytes()
        return step(self, number, *args, **options)

    train_dit.train_step = changing
    with ranks.launch("cpu") as world:
        return error_of(train_dit.fit, set_up(flags, world), [])


@pytest.mark.parametrize(("change", "named"), [("cut", "shard_0001.npz"), ("gone", "shard_0009.npz")])
def test_when_one_ranks_data_fails_all_save_and_stop(change, named, latents, tmp_path):
    data = shutil.copytree(latents, tmp_path / "data")
    said = run_ranks(2, fit_until_the_data_fails, data, tmp_path / "run", change)
    (step,) = saved_steps(tmp_path / "run")
    assert step == metric(tmp_path / "run", "step")[-1] >= 3
    assert all(f"stopped and saved step {step}" in line and named in line for line in said)


def test_an_earlier_step_gives_that_steps_model_or_a_refusal(latents, whole, tmp_path, capsys):
    flags = f"{PLAIN} --decay 0"
    train(latents, tmp_path / "short", f"{flags} --steps 6")
    train(latents, out := tmp_path / "long", flags)
    assert spec_of(out).step == 8
    assert "(4, 6, 8)" in refusal(capsys, train, latents, out, f"{flags} --steps 7")
    train(latents, out, f"{flags} --steps 6")
    assert spec_of(out).step == 6 and torch.equal(weights(out), weights(tmp_path / "short"))
    assert saved_steps(out) == [4, 6, 8] and metric(out, "step")[-1] == 8


@pytest.mark.parametrize("torn", [b'{"step": 7, "lo{"step": 8, "loss": 1}\n', b"\0\0\xff\n", b'{"st'])
def test_a_torn_line_of_metrics_does_not_block_a_resume(torn, latents, whole, tmp_path):
    out = interrupted(whole, tmp_path / "run")
    with open(out / "metrics.jsonl", "ab") as file:
        file.write(torn)
    train(latents, out, PLAIN)
    assert metric(out) == metric(whole) and metric(out, "val_loss") == metric(whole, "val_loss")
    assert metric(out, "step") == list(range(1, 9))


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_an_unreadable_checkpoint_is_not_called_damaged(pattern, latents, whole, tmp_path, capsys):
    out = shutil.copytree(whole, tmp_path / "run")
    file = next(out.glob(f"checkpoints/step_*8/{pattern}"))
    kept = file.rename(tmp_path / "kept")
    file.symlink_to(file.name)  # an error that even root gets
    said = refusal(capsys, train, latents, out, f"{PLAIN} --steps 9")
    assert "step_000000008" in said and "damaged" not in said and saved_steps(out) == [4, 6, 8]
    kept.replace(file)
    train(latents, out, f"{PLAIN} --steps 9")
    assert "resuming after step 8" in capsys.readouterr().out


def test_fewer_steps_end_at_a_kept_checkpoint_or_are_refused(latents, whole, tmp_path, capsys):
    out = shutil.copytree(whole, tmp_path / "run")
    assert "past --steps 3" in refusal(capsys, train, latents, out, f"{PLAIN} --steps 3")
    assert "another run (seed" in refusal(capsys, train, latents, out, f"{PLAIN} --steps 3 --seed 5")
    train(latents, out, f"{PLAIN} --steps 4")
    assert json.loads((out / "model/config.json").read_text())["pipeline"]["step"] == 4
    assert list(out.glob("checkpoints/step_*8"))
