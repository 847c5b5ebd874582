"""Our models' exports against PyTorch, and their engines."""

import json
import re
import shlex

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto

import build_trt
import sample_dit
import sample_sdxl
from common.errors import UserError
from common.export.onnx import PRODUCTS, Export, _InFp32, export_checked
from common.export.onnx_models import dit_export
from common.models.load import load_dit
from common.sampling.load import EditingEngine
from common.trt.engine import Engine
from common.trt.ranges import Span
from testbed import models
from testbed.local_ranks import run_ranks
from tests.helpers import (
    MICRO,
    build,
    call,
    error,
    needs_rtx,
    picture,
    pngs,
    record,
    refusal,
    seeded,
    train,
    write_lora,
)


def sdxl_sample(flags):
    call(sample_sdxl, flags)


def sample(flags):
    call(sample_dit, flags)


@pytest.fixture(scope="module")
def shallow(latents, tmp_path_factory):
    """An export takes seconds for each block. Two are a usual one and the last."""
    out = tmp_path_factory.mktemp("shallow")
    (out / "shape.json").write_text(json.dumps(json.loads(MICRO.read_text()) | {"num_layers": 2}))
    train(latents, out, f"--model {out}/shape.json --steps 12 --lr 0.02 --ema 0 --pooled-clip")
    return out / "model"


def save_shallow_sdxl(folder):
    """Its UNet, which is returned, has two levels and one transformer."""
    pipe = models.sdxl("tiny")
    pipe.unet = models.sdxl_unet(
        "tiny",
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        transformer_layers_per_block=1,
        attention_head_dim=2,
    )
    pipe.save_pretrained(folder)
    return pipe.unet


@needs_rtx
def test_dit_engine_and_its_export_in_the_sampler(shallow, latents, tmp_path, capsys):
    engines = tmp_path / "engines"
    build(flags := f"--dit {shallow} --out {engines} --batch 1:2:2 --frames 1:1:3")
    made = record(engines / "dit.plan")
    assert made["bytes"] == (engines / "dit.plan").stat().st_size > 100_000 and made["targets"] == ["sm89"]
    assert made["inputs"]["latents"]["max"] == [4, 4, 3, 6, 6] and made["multiples"] == {"height": 16, "width": 16}
    assert max(entry["error"] for entry in made["onnx_check"]["errors"].values()) < 1e-5
    capsys.readouterr()
    build(flags)
    assert capsys.readouterr().out.count("is up to date") == 2

    job = f"--model {shallow} --prompt cat --prompt dog --prompt red --batch 2 --steps 4 --height 48"
    job += f" --device cpu --out {tmp_path}"
    call(sample_dit, f"{job}/torch")
    call(sample_dit, f"{job}/onnx --engine {engines} --runtime onnx")
    fast = "--fast --guidance-interval 0:0.7 --device cpu"
    call(sample_dit, f"{job}/fast {fast}")
    run_ranks(2, sample, f"{job}/pair {fast} --engine {engines} --runtime onnx --ranks-per-picture 2")
    assert np.abs(pngs(tmp_path / "pair") - pngs(tmp_path / "fast")).max() <= 1
    assert np.abs(pngs(tmp_path / "torch") - pngs(tmp_path / "onnx")).max() <= 1

    train(latents, tmp_path / "other", f"--model {shallow.parent}/shape.json --steps 1 --pooled-clip")
    job += f"/refused --engine {engines}"
    for extra, cause in {
        "": "needs a GPU",
        "--runtime onnx --height 40": "multiple of 16",
        "--runtime onnx --dtype fp16": "is fp32, not fp16",
        f"--model {tmp_path}/other": "other weights",
        f"--engine {tmp_path}": "missing",
    }.items():
        assert cause in refusal(capsys, call, sample_dit, f"{job} {extra}")
    (engines / "dit.plan").write_bytes(b"cut")
    assert "damaged" in refusal(capsys, call, sample_dit, job)
    command = refusal(capsys, call, sample_dit, job := f"{job} --runtime onnx --width 80").partition(
        "python build_trt.py "
    )[2]
    build_trt.main(shlex.split(command))
    call(sample_dit, job)
    assert pngs(tmp_path / "refused").shape == (3, 48, 80, 3)


@pytest.mark.slow
def test_the_default_batch_is_within_the_engines_range(shallow, tmp_path):
    build(f"--dit {shallow} --out {tmp_path} --batch 9 --height 32 --width 32 --export-only")
    job = f"--model {shallow} --prompt cat --per-prompt 9 --steps 1 --device cpu"
    call(sample_dit, f"{job} --engine {tmp_path} --runtime onnx --out {tmp_path}/drawn")
    assert len(pngs(tmp_path / "drawn")) == 9


def test_a_text_that_is_too_long_is_advised_a_wider_range():
    inputs = {"text": {"min": [1, 1, 4], "max": [1, 8, 4]}}
    engine = Engine({"inputs": inputs, "ranges": {"text_len": [1, 4, 8]}, "multiples": {}})
    with pytest.raises(UserError, match="--text-len 1:4:9"):
        engine(torch.zeros(1, 9, 4))


@pytest.mark.slow
@needs_rtx
def test_an_engine_edits_and_draws(joyai, trained, tmp_path, capsys):
    picture(0, 40, 56).save(tmp_path / "a.png")
    rows = [{"prompt": "a red cat", "image": "a.png"}, {"prompt": "dog"}, {"prompt": "cat"}]  # more than its batch
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    build(f"--dit {joyai} --out {tmp_path} --batch 1 --height 32 --width 48 --references 1 --text-len 1:64:127")
    job = f"--model {joyai} --prompts {tmp_path}/p.jsonl --height 32 --width 48 --fast --device cpu --out {tmp_path}"
    sample(f"{job}/torch")
    engine = f"--engine {tmp_path} --runtime onnx"
    run_ranks(2, sample, f"{job}/onnx {engine} --ranks-per-picture 2")
    assert np.abs(pngs(tmp_path / "torch") - pngs(tmp_path / "onnx")).max() <= 1
    wordy = f"--model {joyai} --prompt '{'a cat ' * 50}' --image {tmp_path}/a.png --height 32 --width 48 --device cpu"
    problem, command = refusal(capsys, sample, f"{wordy} {engine} --out {tmp_path}/long").split("python build_trt.py")
    assert re.search(r"text_len 1[3-9]\d is outside the engine's 1:64:127", problem)
    assert "--references 1" in command and "--text-len" not in command  # the default fits every later prompt too

    made = record(tmp_path / "dit.plan")
    with pytest.raises(UserError, match=r"takes 1 references, not 3.* --references 1:1:3"):
        Engine(made).admit_references(3)
    del made["ranges"]["references"]
    with pytest.raises(UserError, match=r"takes 0 references, not 1.* --references 1$"):
        Engine(made).admit_references(1)
    assert "not trained to edit" in refusal(capsys, build, f"--dit {trained} --references 1 --out {tmp_path}")


def test_references_of_several_sizes_reach_the_export_as_they_reach_the_dit(trained):
    dit, generator = load_dit(trained).requires_grad_(False), seeded()
    ranges = dict.fromkeys(["batch", "frames", "text_len", "references"], Span(1, 1, 1))
    export = dit_export(dit, ranges | dict.fromkeys(["height", "width"], Span(32, 32, 32)), 8, 1)
    engine = Engine(None)
    engine.run = lambda inputs: [export.run(*inputs)]
    shapes = [(2, 4, 1, 4, 6), (2,), (2, 5, dit.config.text_dim), (1, 4, 1, 6, 2), (1, 4, 1, 3, 4)]
    x, timestep, text, *references = (torch.randn(shape, generator=generator) for shape in shapes)
    inputs = (x, timestep, text, torch.arange(5) < torch.tensor([[5], [2]]), torch.ones(2, dit.config.pooled_dim))
    found = [EditingEngine(engine, dit.config)(*inputs, references=references[:count]) for count in (0, 2)]
    assert error(found[0], dit(*inputs)) < 1e-5 < error(found[0], found[1])
    assert error(found[1], dit(*inputs, references=references)) < 1e-5


@pytest.mark.slow
@needs_rtx
@pytest.mark.parametrize(("dtype", "checked"), [("fp16", "the fp16 export"), ("bf16", "an fp32 export")])
def test_half_precision_dit_keeps_norms_and_timesteps_wide(dtype, checked, shallow, tmp_path):
    build(f"--dit {shallow} --out {tmp_path} --dtype {dtype} --height 32 --width 32 --text-len 8")
    assert record(tmp_path / "dit.plan")["onnx_check"]["checked"].startswith(checked)
    graph = onnx.load(tmp_path / "onnx/dit/model.onnx").graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    found = {
        op: {types[n.output[0]] for n in graph.node if n.op_type == op}
        for op in ("LayerNormalization", "Sin", "MatMul")
    }
    half = TensorProto.FLOAT16 if dtype == "fp16" else TensorProto.BFLOAT16
    assert found == {"LayerNormalization": {TensorProto.FLOAT}, "Sin": {TensorProto.FLOAT}, "MatMul": {half}}


@pytest.mark.slow
@needs_rtx
def test_sdxl_engines_and_their_exports_in_the_sampler(tmp_path, capsys):
    save_shallow_sdxl(sdxl := tmp_path / "sdxl")
    write_lora(lora := tmp_path / "ink.safetensors", "mid_block.attentions.0.proj_out", 0)
    build(f"--sdxl {sdxl} --lora {lora}:4 --out {tmp_path} --height 40:128:168 --width 40:128:168")
    job = f"--model {sdxl} --prompt {'x' * 90} --steps 3 --height 168 --width 72 --device cpu --out {tmp_path}"
    sdxl_sample(f"{job}/plain")
    sdxl_sample(f"{(job := f'--lora {lora}:4 {job}')}/torch")
    assert np.abs(pngs(tmp_path / "torch") - pngs(tmp_path / "plain")).max() > 5
    job = job.replace("--out", f"--engine {tmp_path} --runtime onnx --out")
    run_ranks(2, sdxl_sample, f"{job}/onnx")
    assert np.abs(pngs(tmp_path / "torch") - pngs(tmp_path / "onnx")).max() <= 1
    assert "--height 40:128:256" in refusal(capsys, sdxl_sample, f"{job}/large --height 256")
    with pytest.raises(RuntimeError, match="can't run in bands"):
        run_ranks(2, load_in_bands, sdxl, tmp_path, f"{lora}:4")


def load_in_bands(model, engine, lora):
    options = dict(device="cpu", lora=lora, engine=engine, runtime="onnx", split_batch=False)
    sample_sdxl.SDXLPipeline.from_pretrained(model, **options)("a cat")


@pytest.mark.slow
@needs_rtx
def test_fp16_sdxl_with_linfusion_builds(tmp_path, capsys):
    sdxl, linfusion = tmp_path / "sdxl", tmp_path / "linfusion"
    models.add_linfusion(save_shallow_sdxl(sdxl), 8, linfusion)
    build(f"--sdxl {sdxl} --linfusion {linfusion} --dtype fp16 --out {tmp_path} --height 64 --width 64 --text-len 77")
    assert [record(tmp_path / f"{name}.plan")["precision"] for name in ("unet", "vae")] == ["fp16", "fp32"]
    job = f"--model {sdxl} --prompt a --engine {tmp_path} --runtime onnx --device cpu --out {tmp_path}/s"
    assert "other weights" in refusal(capsys, sdxl_sample, job)


def test_an_export_that_differs_is_not_kept(tmp_path):
    model = torch.nn.Linear(3, 3)
    export = Export(model, lambda x: model(x) + torch.compiler.is_exporting(), {"x": [2, 3]}, lambda _: 0)
    with pytest.raises(UserError, match="differs from PyTorch"):
        export_checked(export, tmp_path / "x/model.onnx", {}, torch.device("cpu"))
    assert not list(tmp_path.iterdir())


def test_a_large_export_keeps_what_decides_shapes_in_its_graph(tmp_path, monkeypatch):
    monkeypatch.setattr("common.export.onnx.ONE_FILE_BYTES", 0)
    sizes = [1, 2] * 70  # as many as full-size SDXL's text keys and values
    model = torch.nn.Linear(64, sum(sizes))
    export = Export(model, lambda x: torch.cat(model(x).split(sizes, 1)[::-1], 1), {"x": [2, 64]}, lambda _: 0)
    export_checked(export, tmp_path / "x/model.onnx", {}, torch.device("cpu"))
    assert (tmp_path / "x/model.onnx.data").stat().st_size >= model.weight.nbytes


def test_the_reference_multiplies_in_fp32_and_leaves_a_mask_as_it_is():
    x = torch.randn(1, 2, 5, 8).half()
    mask = torch.ones(5, 5).tril().bool()
    attend = torch.nn.functional.scaled_dot_product_attention
    with _InFp32(PRODUCTS):
        found = attend(query=x, key=x, value=x.float(), attn_mask=mask)  # torch alone refuses mixed types
    assert torch.equal(found, attend(x.float(), x.float(), x.float(), is_causal=True).half())
    assert found.dtype == torch.float16
