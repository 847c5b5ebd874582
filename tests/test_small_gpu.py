"""The planner: against the peak that the stand-in for CUDA counts, and on the published models at full size."""

import dataclasses
import math
import os
import re
import shlex

import numpy as np
import pytest

import prep_latents
import sample_dit
import train_dit
from common.models import planner
from common.models.planner import GIB, Budget
from common.prep.resume import folder_settings
from common.runtime import devices, ranks
from testbed import family_models, full_size
from testbed.local_ranks import run_ranks
from tests.helpers import call, error, metric, pngs, refusal, slow, write_pictures


def on_ever_smaller_gpus(folder, script, flags, shares):
    """Runs a command on a large GPU, and on those with some shares of what that took. None may run out of memory."""
    from testbed.pretend_gpu import pretend_gpu

    os.chdir(folder)
    main, describe, plans, found = {"train": train_dit, "sample": sample_dit}[script].main, planner.describe, [], []
    planner.describe = lambda plan, usage, *rest: plans.append((plan, usage)) or describe(plan, usage, *rest)
    with pretend_gpu() as gpu, ranks.launch():
        for share in (None, *shares):
            gpu.capacity = share * found[0][1].gpu_bytes / 0.85 if share else gpu.capacity
            main(shlex.split(f"{flags} --out {share}"))
            found.append((*plans[-1], gpu.take_record()))
    return found


def check_figures(found, over=0.1):
    for plan, usage, record in found:
        unused = usage.stages[usage.fullest].get("modulation", 0) / 2  # these runs are too short for a second table
        assert 0.9 < (usage.gpu_bytes - unused) / record.gpu_bytes < 1 + over, (plan, usage)
        assert usage.host.get("frozen weights", usage.host.get("weights", 0)) <= record.pinned_bytes


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A FLUX with enough blocks for their weights to matter, and its shards."""
    folder = tmp_path_factory.mktemp("deep")
    family_models.flux(num_attention_heads=8, num_layers=3, num_single_layers=5).save_pretrained(folder / "flux")
    write_pictures(folder / "src", [(64, 64)] * 4)
    call(prep_latents, f"--model {folder}/flux --src {folder}/src --size 64 --out {folder}/data")
    return folder


def test_a_lora_trains_on_ever_smaller_gpus_within_a_tenth_of_its_plan(deep, tmp_path):
    flags = f"--init {deep}/flux --data {deep}/data --lora-rank 4 --steps 1 --batch 2 --t5-len 96 --preview-every 0"
    shares = (0.7, 0.5, 0.4)
    (found,) = run_ranks(1, on_ever_smaller_gpus, tmp_path, "train", flags, shares)
    check_figures(found)
    roomy, halved, recomputing, streaming = (plan for plan, _, _ in found)
    assert (roomy.batch, roomy.recomputed, roomy.placement.ahead, halved.batch) == (2, 0, False, 1)
    assert 0 < recomputing.recomputed < 8 and recomputing.placement.ahead and not recomputing.placement.streamed
    assert streaming.recomputed >= 7 and 0 < streaming.placement.streamed < 8
    norms = [metric(tmp_path / str(share), "grad_norm")[0] for share in (None, *shares)]
    assert norms == pytest.approx([norms[0]] * 4, rel=0.01)


def test_pictures_are_drawn_on_ever_smaller_gpus_within_a_tenth_of_their_plan(deep, tmp_path):
    flags = f"--model {deep}/flux --prompt cat --prompt dog --height 64 --width 64 --steps 3 --t5-len 96"
    (found,) = run_ranks(1, on_ever_smaller_gpus, tmp_path, "sample", flags, (0.75, 0.45))
    check_figures(found)
    assert [(plan.batch, bool(plan.placement.streamed)) for plan, _, _ in found] == [(2, False), (1, False), (1, True)]
    assert [bool(record.replays) for _, _, record in found] == [plan.graphs for plan, _, _ in found]
    assert found[0][0].graphs and not found[2][0].graphs
    assert np.array_equal(pngs(tmp_path / "0.45"), pngs(tmp_path / "0.75"))
    assert np.abs(pngs(tmp_path / "0.45") - pngs(tmp_path / "None")).mean() < 1  # in bf16, the batch affects rounding


def test_ranks_share_the_frozen_weights_that_one_gpu_can_not_hold(deep, tmp_path):
    flags = f"--init {deep}/flux --data {deep}/data --lora-rank 1 --steps 1 --batch 2 --t5-len 16 --preview-every 0"
    for found in run_ranks(2, on_ever_smaller_gpus, tmp_path, "train", flags, (0.6,)):
        check_figures(found)
        assert [plan.placement.shards for plan, _, _ in found] == [1, 2]
    assert metric(tmp_path / "0.6") == pytest.approx(metric(tmp_path / "None"), rel=0.005)


@pytest.mark.slow
def test_a_clips_inputs_wait_on_the_host(tmp_path):
    family_models.wan(num_layers=40).save_pretrained(tmp_path / "wan")
    write_pictures(tmp_path / "src", [(192, 192)] * 2)
    call(prep_latents, f"--model {tmp_path}/wan --src {tmp_path}/src --size 192 --frames 1 --out {tmp_path}/data")
    flags = "--init wan --data data --lora-rank 1 --lora-targets attn1.to_v --steps 1 --batch 1"
    flags += " --t5-len 8 --preview-every 0"
    (found,) = run_ranks(1, on_ever_smaller_gpus, tmp_path, "train", f"{flags} --activation-checkpointing", (0.51,))
    check_figures(found)
    assert found[1][0].inputs_on_host and metric(tmp_path / "0.51", "grad_norm") == metric(
        tmp_path / "None", "grad_norm"
    )


@pytest.mark.slow
def test_a_whole_model_trains_on_ever_smaller_gpus(deep, tmp_path):
    flags = f"--init {deep}/flux --data {deep}/data --steps 1 --batch 4 --t5-len 96 --preview-every 0"
    (found,) = run_ranks(1, on_ever_smaller_gpus, tmp_path, "train", flags, (0.2,))
    check_figures(found, over=0.2)  # the plan has FSDP gather the next block at the peak
    assert [plan.offload for plan, _, _ in found] == [False, True]
    assert metric(tmp_path / "0.2", "grad_norm") == pytest.approx(metric(tmp_path / "None", "grad_norm"), rel=0.01)


@pytest.mark.slow
def test_offloading_gives_back_the_batch(capsys):
    call(train_dit, "--model XL --dry-run --gpu-memory 8")
    batch, taken = re.search(r"plan: micro-batches of (\d+).*\n  GPU: (\S+)", capsys.readouterr().out).groups()
    assert int(batch) >= 32 and float(taken) > 3


def test_a_text_encoder_that_does_not_fit_is_streamed(deep, tmp_path):
    stock = family_models.flux()
    config = stock.text_encoder_2.config
    config.update({"num_layers": 12, "d_ff": 2048})
    stock.text_encoder_2 = type(stock.text_encoder_2)(config)
    stock.save_pretrained(tmp_path / "flux")
    flags = "--model flux --prompt cat --height 32 --width 32 --steps 2 --t5-len 16"
    (found,) = run_ranks(1, on_ever_smaller_gpus, tmp_path, "sample", flags, (0.3,))
    assert found[1][0].encoder_streams and np.array_equal(pngs(tmp_path / "0.3"), pngs(tmp_path / "None"))


def prepared_on(folder, flags, shares):
    from testbed.pretend_gpu import pretend_gpu

    with pretend_gpu() as gpu:
        call(prep_latents, f"{flags} --out {folder}/None")
        peak = gpu.take_record().gpu_bytes
        for share in shares:
            gpu.capacity = share * peak
            call(prep_latents, f"{flags} --out {folder}/{share}")


@pytest.mark.slow
def test_prep_lowers_its_batch_and_then_works_in_tiles(vae, t5, tmp_path):
    src = write_pictures(tmp_path / "src", [(1024, 1024)] * 2)
    run_ranks(
        1, prepared_on, tmp_path, f"--src {src} --size 1024 --vae {vae} --t5 {t5} --clip none --dtype fp32", (0.4,)
    )
    whole, tiled = (
        np.load(tmp_path / f"{share}/shard_0000.npz")["latents"].astype(np.float32) for share in (None, 0.4)
    )
    assert 0 < error(tiled, whole) < 0.5
    assert [folder_settings(tmp_path / str(share)).get("tiles") for share in (None, 0.4)] == [None, True]


@pytest.mark.slow
def test_what_does_not_fit_is_refused_before_loading_with_the_size_that_would(deep, tmp_path, capsys, monkeypatch):
    draw = f"--model {deep}/flux --prompt cat --height 64 --width 64 --steps 1 --t5-len 16 --out {tmp_path}/drawn"
    train = f"--init {deep}/flux --data {deep}/data --lora-rank 2 --steps 1 --t5-len 16 --preview-every 0"
    train += f" --out {tmp_path}/run"
    for script, flags in ((sample_dit, draw), (train_dit, train)):
        with monkeypatch.context() as patch:
            patch.setattr("common.models.text.TextEncoder.__init__", None)
            said = refusal(capsys, call, script, f"{flags} --gpu-memory 0.001")
            enough = float(re.search(r"needs a GPU of (\S+) GiB", said)[1]) * 1.05
            patch.setattr(devices, "free_memory", lambda: 1000)
            assert "--quantize int8" in refusal(capsys, call, script, f"{flags} --gpu-memory {enough}")
        call(script, f"{flags} --gpu-memory {enough}")


@pytest.mark.parametrize(
    ("name", "gib"), [("flux", 8), slow("qwen-image", 12), slow("z-image", 8), slow("klein", 8), slow("wan", 24)]
)
def test_the_published_models_fit_their_cards(name, gib, tmp_path, capsys):
    shape = (81, 480, 832) if name == "wan" else (1, 1024, 1024)
    folder = full_size.save_outline(name, tmp_path / "model")
    case = full_size.Case(folder, shape, 512, "--quantize int8" * (name == "qwen-image"))
    budget, training = Budget(gib * GIB, 26 * GIB if name != "wan" else math.inf), case.planner()
    assert (
        training.usage(training.choose(budget, encoder_stays=False)).fits(budget)
        and not case.plan_sampling(budget).tiles
    )
    if name == "flux":
        large = Budget(23 * GIB, math.inf)
        assert training.choose(large, False).placement.streamed == case.plan_sampling(large).placement.streamed == 0
        call(sample_dit, f"--model {folder} {' '.join(f'--prompt {n}' for n in range(8))} --dry-run --gpu-memory 11.6")
        capsys.readouterr()
        call(sample_dit, f"--model {folder} --prompt cat --dry-run --cpu-offload --out {tmp_path}/none")
        gpu, host = map(float, re.findall(r"(?:GPU|host): (\S+)", capsys.readouterr().out))
        assert gpu < 5 and host == pytest.approx(22.2, abs=0.3) and not (tmp_path / "none").exists()


@pytest.mark.slow
def test_a_clip_that_fits_no_gpu_is_cut_over_several(tmp_path):
    case = full_size.Case(full_size.save_outline("wan", tmp_path), (81, 720, 1280), 512, "--batch 8")
    budget, training = Budget(22 * GIB, math.inf), case.planner(8)
    plan = training.choose(budget, encoder_stays=False)
    assert plan.team > 1 and training.usage(plan).fits(budget)
    assert not training.usage(dataclasses.replace(plan, team=1)).fits(budget)
