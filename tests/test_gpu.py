"""What only a GPU can show. Ranks share one GPU and talk through NCCL over loopback."""

import importlib

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionXLPipeline

import build_trt
import distill_dit
import prep_latents
import sample_dit
import sample_sdxl
import train_dit
from common.models.quantize import FIRST_FP8_GPU
from common.runtime import ranks
from common.runtime.graphs import Graphed, default_capture
from common.sdxl.pipeline import SDXLPipeline
from testbed.fp8 import find_torchao
from testbed.local_ranks import run_ranks
from tests.helpers import (
    call,
    compare_fused_block,
    error,
    interrupted,
    metric,
    picture,
    pngs,
    prep,
    train,
    weights,
    write_pictures,
)

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
JOB = dict(height=168, width=104, num_inference_steps=8)


def draw(model, cases):
    """For each case, the latents of a first and a second prompt, the second's pixels, and the graph count."""
    torch.backends.cudnn.allow_tf32 = False
    results = []
    with ranks.launch("cuda"):
        for options in cases:
            with SDXLPipeline.from_pretrained(model, **{"dtype": "fp32", "warmup_steps": 2} | options) as pipe:
                first, second = pipe("a dog", seed=5, **JOB), pipe("a cat", **JOB)
                graphs = sum(len(denoiser.model.graphs) for denoiser in pipe._denoisers.values())
                results.append((first.latents, second.latents, np.asarray(second.images[0]).astype(int), graphs))
    return results


def run_script(name, flags):
    call(importlib.import_module(name), flags)


def stock(model):
    pipe, generator = StableDiffusionXLPipeline.from_pretrained(model), torch.Generator().manual_seed(0)
    return pipe("a cat", generator=generator, output_type="latent", **JOB).images


def test_sdxl_on_one_gpu_equals_diffusers(sdxl):
    graphed, eager, half = run_ranks(1, draw, sdxl, [{}, {"cuda_graph": False}, {"dtype": "auto"}])[0]
    assert (graphed[3], eager[3]) == (1, 0)
    assert error(graphed[1], eager[1]) < 1e-6 and error(graphed[1], stock(sdxl)) < 1e-4
    assert 0 < error(half[1], eager[1]) < 2e-2


@pytest.mark.parametrize("count", [2, 3, 4])
def test_nccl_graphs_equal_eager(count, sdxl, linfusion):
    modes = [
        {"sync": "exact"},
        {"split_batch": count == 4},
        {"linfusion": str(linfusion), "cache_interval": 2, "split_batch": False},
    ]
    modes = modes[: 2 + (count == 2)]
    results = run_ranks(count, draw, sdxl, [m | {"cuda_graph": g} for m in modes for g in (True, False)], timeout=200)
    assert error(results[0][0][1], stock(sdxl)) < 1e-4
    assert [case[3] for case in results[0][::2]] == [1, 2, 4][: len(modes)]
    for graphed, eager in zip(results[0][::2], results[-1][1::2]):
        assert error(graphed[0], eager[0]) < 1e-5 and error(graphed[1], eager[1]) < 1e-5
        assert np.abs(graphed[2] - eager[2]).max() <= 1


def steered(at):
    torch.backends.cudnn.allow_tf32 = False
    how = dict(controlnet=at / "canny", dtype="fp32", split_batch=False, warmup_steps=2, compress_kv=True)
    found = []
    with ranks.launch("cuda"):
        for graphs in (True, False):
            with SDXLPipeline.from_pretrained(at / "sdxl", cuda_graph=graphs, **how) as pipe:
                pipe.prepare(JOB["height"], JOB["width"])
                pipe.load_lora_weights(at / "ink.safetensors")
                found.append(pipe("a cat", image=picture(0), mask_image=picture(1), control_image=picture(2), **JOB)[1])
    return found


def test_a_controlnet_a_mask_and_a_late_lora_under_graphs(sdxl_kin):
    assert error(*run_ranks(2, steered, sdxl_kin, timeout=200)[0]) < 1e-4


def test_compiled_bands_equal_eager(sdxl):
    cases = [{"split_batch": False, "compile": compiled} for compiled in (True, False)]
    compiled, eager = run_ranks(2, draw, sdxl, cases, timeout=240)[0]
    assert error(compiled[1], eager[1]) < 1e-4 and np.abs(compiled[2] - eager[2]).max() <= 1


def capture_a_host_read():
    graphed = Graphed(lambda x: x * x.sum().item(), default_capture(torch.device("cuda")))
    for _ in range(2):
        graphed(torch.ones(2, device="cuda"))


def test_a_failed_capture_names_the_flag():
    with pytest.raises(RuntimeError, match=r"UserError: .*--no-cuda-graph"):
        run_ranks(1, capture_a_host_read)


def test_dit_graphs_equal_eager_and_the_cpu(trained, tmp_path):
    modes = {
        "graph": "",
        "eager": "--no-cuda-graph",
        "compiled": "--compile",
        "cpu": "--device cpu",
        "shard": "--shard",
    }
    for name, flags in modes.items():
        call(
            sample_dit,
            f"--model {trained} --prompt cat --prompt dog --per-prompt 2 --batch 2 --out {tmp_path / name} {flags}",
        )
    assert np.array_equal(pngs(tmp_path / "graph"), pngs(tmp_path / "eager"))
    for name in ("compiled", "cpu", "shard"):
        assert np.abs(pngs(tmp_path / name) - pngs(tmp_path / "eager")).mean() < 3


def sample(flags):
    torch.backends.cudnn.allow_tf32 = False
    call(sample_dit, flags)


@pytest.mark.parametrize(("count", "flags"), [(2, "--compile"), (3, ""), (4, "--shard")])
def test_a_dit_team_over_nccl_equals_one_gpu(count, flags, joyai, tmp_path):
    job = f"--model {joyai} --prompt cat --height 64 --width 48 --steps 8 --guidance-interval 0:0.5 --dtype fp32"
    run_ranks(1, sample, f"{job} --out {tmp_path}/one")
    run_ranks(count, sample, f"{job} {flags} --out {tmp_path}/team", timeout=240)
    assert np.abs(pngs(tmp_path / "team") - pngs(tmp_path / "one")).max() <= 1


@pytest.mark.parametrize("edit", [False, True])
def test_joyai_under_graphs_and_offloaded_equals_the_cpu(edit, joyai, tmp_path):
    picture(0).save(tmp_path / "photo.png")
    job = f"--model {joyai} --prompt cat --prompt dog --batch 1 --height 32 --width 48 --steps 4 --dtype fp32"
    job += f" --image {tmp_path}/photo.png" * edit
    sample(f"{job} --device cpu --out {tmp_path}/cpu")
    for name, flags in {"graph": "", "offload": "--cpu-offload"}.items():
        run_ranks(1, sample, f"{job} {flags} --out {tmp_path / name}")
        assert np.abs(pngs(tmp_path / name) - pngs(tmp_path / "cpu")).max() <= 1


@pytest.mark.parametrize(("count", "flags"), [(1, "--cpu-offload"), (2, "--hsdp-shard-dim 2"), (2, "--cpu-offload")])
def test_a_streamed_quantised_base_equals_a_resident_one(count, flags, families, tmp_path):
    model, pictures = families("flux"), write_pictures(tmp_path / "src", [(64, 64)] * 4)
    call(prep_latents, f"--model {model} --src {pictures} --size 64 --out {tmp_path}/data")
    job = f"--init {model} --data {tmp_path}/data --lora-rank 2 --steps 4 --lr 0.02 --quantize int8 --dtype fp32"
    draw = f"--model {tmp_path}/plain --prompt cat --height 32 --width 48 --steps 6 --quantize fp8 --dtype fp32"
    for way, ranks_of_way, more in (("plain", 1, ""), ("away", count, flags)):
        run_ranks(ranks_of_way, run_script, "train_dit", f"{job} {more} --out {tmp_path / way}", timeout=600)
        run_ranks(ranks_of_way, sample, f"{draw} {more} --out {tmp_path / way}/drawn")
    assert metric(tmp_path / "away") == pytest.approx(metric(tmp_path / "plain"), rel=1e-3)
    assert np.abs(pngs(tmp_path / "away/drawn") - pngs(tmp_path / "plain/drawn")).max() <= 1


@pytest.mark.parametrize("name", ["flux", "qwen-image", "wan"])
def test_a_familys_compiled_lora_and_its_picture_follow_the_cpu(name, families, tmp_path):
    model, pictures = families(name), write_pictures(tmp_path / "src", [(64, 64), (48, 96)] * 2)
    call(prep_latents, f"--model {model} --src {pictures} --size 64 --buckets --out {tmp_path}/data")
    flags = f"--init {model} --data {tmp_path}/data --lora-rank 2 --steps 4 --activation-checkpointing --dtype fp32"
    job = f"--model {tmp_path}/cuda --prompt cat --height 32 --width 48 --frames 1 --steps 4 --dtype fp32"
    for device in ("cuda", "cpu"):
        run_ranks(1, train_with, f"{flags} --device {device} --out {tmp_path / device}")
        run_ranks(1, sample, f"{job} --device {device} --out {tmp_path / device}/drawn")
    assert metric(tmp_path / "cuda") == pytest.approx(metric(tmp_path / "cpu"), rel=1e-2)
    assert np.abs(pngs(tmp_path / "cuda/drawn") - pngs(tmp_path / "cpu/drawn")).max() <= 1


def train_with(flags):
    call(train_dit, flags)


def test_prep_on_a_gpu_equals_the_cpu(t5, vae, dino, tmp_path):
    src = write_pictures(tmp_path / "src", [(40, 50)] * 9)
    gpu, cpu = (
        prep(src, tmp_path / d, t5, f"--vae {vae} --dino {dino} --batch 2 --device {d}").shards[0]
        for d in ("cuda", "cpu")
    )
    assert error(gpu["latents"], cpu["latents"]) < 1e-2 and error(gpu["dino"], cpu["dino"]) < 1e-2


def train_twice(data, folder, flags):
    train(data, folder / "whole", flags)
    interrupted(folder / "whole", folder / "resumed")
    train(data, folder / "resumed", flags)


def test_compiled_training_follows_the_cpu_and_resumes_exactly(t5, dino, tmp_path):
    data = prep(write_pictures(tmp_path / "src", [(40, 40)] * 10), tmp_path / "data", t5, f"--dino {dino}").out
    flags = "--deterministic --save-every 4 --repa 0.5 --val-samples 2 --preview-every 4"
    run_ranks(1, train_twice, data, tmp_path, flags)
    assert torch.equal(weights(tmp_path / "whole"), weights(tmp_path / "resumed"))
    # The two devices start from different random weights, so the comparison starts from the same trained ones.
    for device in ("cuda", "cpu"):
        train(data, tmp_path / device, f"--init {tmp_path}/whole --no-compile --device {device}")
    assert metric(tmp_path / "cuda") == pytest.approx(metric(tmp_path / "cpu"), rel=0.02)


@pytest.mark.parametrize(
    "extra", ["--micro-batch 2", "--hsdp-shard-dim 1 --micro-batch 2", "--cpu-offload --preview-every 4"]
)
def test_nccl_training_equals_one_rank(extra, latents, tmp_path):
    flags = "--no-compile --dtype fp32 --token-drop 0.5 --activation-checkpointing"
    train(latents, tmp_path / "one", flags)
    run_ranks(2, train, latents, tmp_path / "two", f"{flags} {extra}")
    assert metric(tmp_path / "two") == pytest.approx(metric(tmp_path / "one"), rel=1e-3)
    assert error(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-2


@pytest.mark.parametrize("compiled", [False, True])
def test_the_fused_block_equals_autograd(compiled):
    shape = dict(tokens=200, text=24, heads=9, head=128, device="cuda")
    assert max(compare_fused_block(**shape, compiled=compiled).values()) < 1e-4
    plain = compare_fused_block(**shape, dtype=torch.bfloat16, fused=False)
    assert max(compare_fused_block(**shape, dtype=torch.bfloat16, compiled=compiled).values()) < 2 * max(plain.values())


def train_in_fp8(data, out, flags):
    if found := find_torchao():
        train(data, out, f"{flags} --fp8")
    return found


def test_compiled_fp8_follows_bf16(latents, trained, tmp_path):
    if torch.cuda.get_device_capability() < FIRST_FP8_GPU:
        pytest.skip("this GPU has no FP8")
    flags = f"--init {trained} --batch 3"  # so that the tokens are no multiple of 16
    if not run_ranks(1, train_in_fp8, latents, tmp_path / "fp8", flags)[0]:
        pytest.skip("needs torchao")
    train(latents, tmp_path / "plain", f"{flags} --no-compile")
    assert metric(tmp_path / "fp8") == pytest.approx(metric(tmp_path / "plain"), rel=0.05)


def draw_in_fp8(flags):
    if found := find_torchao():
        call(sample_dit, f"{flags} --fp8 --compile")
    return found


def test_fp8_and_another_attention_draw_nearly_the_same(families, tmp_path):
    job = f"--model {families('flux')} --prompt cat --height 64 --width 64 --steps 4 --out {tmp_path}"
    call(sample_dit, f"{job}/plain")
    call(sample_dit, f"{job}/flash --attention _native_flash")
    assert np.abs(pngs(tmp_path / "flash") - pngs(tmp_path / "plain")).mean() < 2
    if torch.cuda.get_device_capability() >= FIRST_FP8_GPU and run_ranks(1, draw_in_fp8, f"{job}/fp8")[0]:
        assert np.abs(pngs(tmp_path / "fp8") - pngs(tmp_path / "plain")).mean() < 8


def test_compiled_distilling_follows_the_cpu(trained, tmp_path):
    (tmp_path / "prompts.txt").write_text("a red cat\ndog")
    for device in ("cuda", "cpu"):
        call(
            distill_dit,
            f"--model {trained} --prompts {tmp_path}/prompts.txt --steps 6 --device {device} --out {tmp_path}/{device}",
        )
    assert metric(tmp_path / "cuda") == pytest.approx(metric(tmp_path / "cpu"), rel=0.1)


def test_engines_give_pytorchs_pictures(trained, sdxl, tmp_path):
    pytest.importorskip("tensorrt")
    for script, kind, model in ((sample_dit, "dit", trained), (sample_sdxl, "sdxl", sdxl)):
        call(build_trt, f"--{kind} {model} --out {tmp_path}/engines")
        for name, flags in (("torch", ""), ("engine", f"--engine {tmp_path}/engines")):
            call(script, f"--model {model} --prompt cat --steps 6 --out {tmp_path / kind / name} {flags}")
        assert np.abs(pngs(tmp_path / kind / "torch") - pngs(tmp_path / kind / "engine")).mean() < 3
