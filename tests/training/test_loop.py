"""Training: any split equals one process, and a resumed run equals an uninterrupted one."""

import contextlib
import ctypes
import io
import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import train_dit
from common.models import save
from common.runtime import devices, fsdp, ranks
from common.sampling import load_pipeline
from common.training.checkpoints import Checkpoints
from common.training.setup import set_up
from testbed.local_ranks import run_ranks, start_ranks
from tests.helpers import (
    MICRO,
    call,
    error,
    flags_of,
    interrupted,
    metric,
    prep,
    refusal,
    refusal_on_a_full_disk,
    train,
    wait_for,
    weights,
    write_pictures,
)

EVERYTHING = "--repa 0.5 --token-drop 0.5 --pooled-clip --caption-dropout 0.3 --val-samples 3 --save-every 2"


@pytest.fixture(scope="module")
def whole(latents, tmp_path_factory):
    train(latents, out := tmp_path_factory.mktemp("whole"), EVERYTHING)
    return out


def assert_close(out, whole):
    for name in ("loss", "repa_loss", "grad_norm", "val_loss"):
        assert metric(out, name) == pytest.approx(metric(whole, name), rel=1e-4)
    assert error(weights(out), weights(whole)) < 1e-3


@pytest.mark.parametrize(
    ("count", "flags"),
    [
        (1, "--micro-batch 4 --activation-checkpointing"),
        (2, "--preview-every 3 --cpu-offload --micro-batch 2"),
        (2, "--hsdp-shard-dim 1 --micro-batch 2 --reshard-after-forward"),
        (3, "--hsdp-shard-dim 3 --reshard-after-forward"),
        (4, "--hsdp-shard-dim 2 --micro-batch 1"),
    ],
)
def test_any_split_gives_the_same_run(count, flags, latents, whole, tmp_path):
    run_ranks(count, train, latents, tmp_path / "run", f"{EVERYTHING} {flags}")
    assert_close(tmp_path / "run", whole)
    assert len(list(tmp_path.glob("run/previews/*.png"))) == 3 * ("preview" in flags)
    train(latents, resumed := interrupted(tmp_path / "run", tmp_path / "resumed"), EVERYTHING)
    assert_close(resumed, whole)


def test_resume_is_exact_and_works_on_more_ranks(latents, whole, tmp_path):
    assert [p.name[-1] for p in sorted(whole.glob("checkpoints/step_*"))] == ["4", "6", "8"]
    train(latents, same := interrupted(whole, tmp_path / "same"), EVERYTHING)
    assert metric(same) == metric(whole) and torch.equal(weights(same), weights(whole))
    run_ranks(2, train, latents, more := interrupted(whole, tmp_path / "more"), f"{EVERYTHING} --hsdp-shard-dim 2")
    assert_close(more, whole)


def test_encoding_captions_in_the_loop_equals_encoding_ahead(latents, whole, tmp_path, monkeypatch):
    monkeypatch.setattr("common.training.text_cache.MOST_SAMPLES", 0)
    train(latents, tmp_path, EVERYTHING)
    assert_close(tmp_path, whole)


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "record"])
def test_a_damaged_checkpoint_falls_back(damage, latents, whole, tmp_path, capsys):
    out = interrupted(whole, tmp_path / "run")
    file = next(out.glob("checkpoints/step_*6/" + ("*.json" if damage == "record" else "*.safetensors")))
    data = bytearray(file.read_bytes())
    data[-100] ^= 1
    file.unlink() if damage == "delete" else file.write_bytes(data if damage == "flip" else data[:-50])
    train(latents, out, EVERYTHING)
    said = capsys.readouterr()
    assert "step_000000006 is damaged" in said.err and "resuming after step 4" in said.out
    assert torch.equal(weights(out), weights(whole))


def test_kill_during_a_save_loses_nothing_that_was_saved(latents, whole, tmp_path):
    (process,), _results = start_ranks(1, train, latents, tmp_path, EVERYTHING)
    wait_for(lambda: (tmp_path / "checkpoints/step_000000002").exists() and (tmp_path / "checkpoints/.draft").exists())
    process.kill()
    process.join()
    assert not (tmp_path / "model").exists()
    train(latents, tmp_path, EVERYTHING)
    assert metric(tmp_path) == metric(whole) and torch.equal(weights(tmp_path), weights(whole))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_one_rank_saves_and_stops_all(number, latents, tmp_path):
    processes, results = start_ranks(2, train, latents, tmp_path, "--steps 100000")
    try:
        wait_for(lambda: (tmp_path / "metrics.jsonl").exists() and (tmp_path / "metrics.jsonl").stat().st_size)
        os.kill(processes[1].pid, number)
        assert [results.get(timeout=60)[1] for _ in processes] == [True, True]
    finally:
        for process in processes:
            process.kill()
    assert [int(p.name[5:]) for p in tmp_path.glob("checkpoints/*")] == metric(tmp_path, "step")[-1:]


def test_a_failed_save_is_an_error_and_keeps_the_checkpoints(latents, whole, tmp_path):
    out = interrupted(whole, tmp_path / "run")
    (said,) = run_ranks(1, refusal_on_a_full_disk, 100_000, train, latents, out, EVERYTHING)
    assert "cannot write a checkpoint" in said and "File too large" in said
    assert [p.name[-1] for p in sorted(out.glob("checkpoints/step_*"))] == ["4", "6"]
    train(latents, out, EVERYTHING)
    assert torch.equal(weights(out), weights(whole))


def bare_shard(folder, latents):
    folder.mkdir()
    ids = np.ones((len(latents), 4), np.int32)
    np.savez(
        folder / "shard_0000.npz",
        latents=latents.astype(np.float16),
        t5_ids=ids,
        t5_mask=ids.astype(np.int8),
        clip_ids=ids.astype(np.int64),
    )
    return folder


def test_bare_shards_train_and_a_nan_never_reaches_the_weights(t5, tmp_path, capsys):
    latents = np.random.default_rng(0).standard_normal((12, 4, 4, 4))
    latents[3] = np.nan
    train(bare_shard(tmp_path / "data", latents), tmp_path / "run", f"--t5 {t5}")
    assert metric(tmp_path / "run").count(None) == 4
    assert all(t.isfinite().all() for p in tmp_path.glob("run/**/*.safetensors") for t in load_file(p).values())
    settings = json.loads((tmp_path / "run/model/config.json").read_text())["pipeline"]
    assert (settings["vae"], settings["shape"]) == ("madebyollin/sdxl-vae-fp16-fix", [1, 32, 32])
    broken = bare_shard(tmp_path / "broken", latents * np.nan)
    assert "not finite" in refusal(capsys, train, broken, tmp_path / "other", f"--t5 {t5} --steps 30")


def test_a_diverged_model_is_not_saved(latents, whole, tmp_path, capsys):
    out = interrupted(whole, tmp_path / "run")
    assert "not finite at step 7" in refusal(capsys, train, latents, out, f"{EVERYTHING} --lr 1e30 --save-every 1")
    train(latents, out, EVERYTHING)
    assert torch.equal(weights(out), weights(whole))


def test_training_learns_pixels_and_init_continues(t5, tmp_path):
    data = prep(write_pictures(tmp_path / "src", [(32, 32)] * 4), tmp_path / "data", t5).out
    train(data, tmp_path / "a", "--steps 80 --lr 0.01")
    config, losses = json.loads((tmp_path / "a/model/config.json").read_text()), metric(tmp_path / "a")
    assert (config["patch_size"], config["prediction"], config["pipeline"]["least_shift"]) == ([1, 8, 8], "clean", 5)
    assert np.mean(losses[-10:]) < np.mean(losses[:10]) / 2
    train(data, tmp_path / "b", f"--init {tmp_path}/a --lr 0 --optimizer adamw --steps 2")
    assert torch.equal(weights(tmp_path / "b"), weights(tmp_path / "a"))
    flow = load_pipeline(tmp_path / "b").scheduler  # halfway, sigma is s / (1 + s)
    assert [flow.schedule(2, (1, side, side), "euler")[1] for side in (32, 1024)] == pytest.approx([5 / 6, 8 / 9])


def test_refusals(latents, whole, t5, tmp_path, capsys):
    out = interrupted(whole, tmp_path / "run")
    fewer = shutil.copytree(latents, tmp_path / "fewer", ignore=shutil.ignore_patterns("shard_0002.npz"))
    pixels = prep(write_pictures(tmp_path / "src", [(32, 32)]), tmp_path / "pixels", t5).out
    shutil.copy(pixels / "shard_0000.npz", shutil.copytree(latents, tmp_path / "mixed") / "z.npz")
    other_t5 = shutil.copytree(t5, tmp_path / "t5")
    save_file({k: -v for k, v in load_file(other_t5 / "model.safetensors").items()}, other_t5 / "model.safetensors")
    for data, flags, cause in [
        (fewer, "--data-as-is", "data was '22 samples"),
        (latents, "--model tiny", "hidden_size was 32, now 128"),
        (latents, "--seed 1", "seed was 0, now 1"),
        (latents, f"--t5 {other_t5}", "text encoder was"),
        (latents, f"--init {whole}", "--init was None"),
        (latents, "--model huge", "presets"),
        (latents, "--hsdp-shard-dim 2", "must divide"),
        (latents, "--val-samples 22", "leaves none"),
        (tmp_path / "mixed", "", "vae was"),
        (tmp_path / "src", "", "prep_latents.py"),
        (pixels, "", "--clip none"),
    ]:
        assert cause in refusal(capsys, train, data, out, f"{EVERYTHING} {flags}")
    for file in out.glob("checkpoints/*/*.safetensors"):
        file.write_bytes(b"")
    assert "every checkpoint" in refusal(capsys, train, latents, out, EVERYTHING)


def count_collectives(latents, flags):
    with ranks.launch("cpu") as world:
        run = set_up(flags_of(train_dit, f"--data {latents} --model {MICRO} --batch 6 {flags}"), world)
        batches = run.load(max(run.order.buckets, key=len)[:6], 1, run.recipe)
        with torch.profiler.profile() as profile:
            train_dit.train_step(run, 1, batches, stop=False)
    return {event.key: event.count for event in profile.key_averages() if event.key.startswith("c10d::")}


@pytest.mark.parametrize(
    ("flags", "collectives"),
    [
        ("--hsdp-shard-dim 2", ("_allgather_base_", "_reduce_scatter_base_")),
        ("--hsdp-shard-dim 1 --reshard-after-forward", ("allreduce_",)),
    ],
)
def test_micro_batches_share_gathers_and_sums(flags, collectives, latents, tmp_path):
    flags += f" --out {tmp_path}"
    one, three = (run_ranks(2, count_collectives, latents, f"{flags} --micro-batch {size}")[0] for size in (3, 1))
    assert all(one[f"c10d::{name}"] == three[f"c10d::{name}"] > 1 for name in collectives)


def test_dry_run_plans_the_16b_model(capsys):
    call(
        train_dit,
        "--model 16B --dry-run --world-size 64 --hsdp-shard-dim 8 --batch 1024 --micro-batch 4 --optimizer adamw",
    )
    said = capsys.readouterr().out
    assert "16,263,675,968 parameters" in said and "8 replicas of 8 shards" in said and "4 micro-batches of 4" in said
    assert f"{16_263_675_968 * 16 / 8 / 2**30:.1f} trained weights" in said


def resident_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def host_memory_of_a_save(out, free):
    """Returns how many copies of a 128 MiB state a save holds at its peak, and whether it is whole on return."""
    devices.free_memory = lambda: free
    ctypes.CDLL(None).mallopt(-3, 2**17)  # a fixed M_MMAP_THRESHOLD, or freed temporaries may stay resident
    with ranks.launch("cpu") as world:
        state = {f"ema.dit.{i}": torch.full((2**10, 2**8), float(i)) for i in range(128)}
        checkpoints = Checkpoints(out, fsdp.make_mesh(world), {}, keep=1)
        checkpoints.check_memory(state)
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        before = resident_bytes("VmRSS")
        checkpoints.save(1, state, {})
        blocked = (out / "step_000000001").exists()
        state["ema.dit.127"].zero_()  # as the next step would
        checkpoints.wait()
        copies = (resident_bytes("VmHWM") - before) / 2**27
        assert checkpoints.restore(state)["step"] == 1
        assert all(bool((tensor == i).all()) for i, tensor in enumerate(state.values()))
    return copies, blocked


def test_a_checkpoint_takes_its_size_once_or_nothing_if_that_does_not_fit(tmp_path):
    ((copies, _),) = run_ranks(1, host_memory_of_a_save, tmp_path / "roomy", 2**28)
    assert copies < 1.2
    ((copies, blocked),) = run_ranks(1, host_memory_of_a_save, tmp_path / "tight", 2**27)
    assert copies < 0.2 and blocked


def train_with_little_memory(latents, out, flags):
    devices.free_memory = lambda: 1000 if ranks.position()[0] == 3 else 2**40
    save.FILE_BYTES = 100_000
    with contextlib.redirect_stdout(io.StringIO()) as said:
        train(latents, out, flags)
    return said.getvalue()


def test_replicas_share_the_writing_of_a_checkpoint_in_several_files(latents, whole, tmp_path):
    said, *_ = run_ranks(4, train_with_little_memory, latents, tmp_path / "four", f"{EVERYTHING} --hsdp-shard-dim 2")
    assert said.count("training will wait while each checkpoint is written") == 1
    files, alone = (list(out.glob("checkpoints/step_*6/*.safetensors")) for out in (tmp_path / "four", whole))
    assert len({file.name[:11] for file in files}) == 4 < len(files)
    values = [sum(tensor.numel() for file in each for tensor in load_file(file).values()) for each in (files, alone)]
    assert values[0] == values[1]
    train(latents, resumed := interrupted(tmp_path / "four", tmp_path / "one"), EVERYTHING)
    assert metric(resumed) == pytest.approx(metric(whole), rel=1e-4)
