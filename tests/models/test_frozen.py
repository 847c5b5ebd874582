"""Streamed, sharded and quantised weights and modulation ahead of time, against the plain run and the formulas."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import prep_latents
import sample_dit
import train_dit
from common.models.frozen import Placement
from common.models.modulation import ModulationAhead
from common.models.planner import MemoryPlan
from common.models.quantize import KINDS, QuantizedLinear, quantize
from common.runtime import ranks
from common.runtime.graphs import Graphed
from common.sampling import load_pipeline
from common.training.memory import Planner
from testbed import recorder
from testbed.family_models import FAMILIES, MAKERS, run_upstream
from testbed.local_ranks import run_ranks
from testbed.single_files import FP8, save_scaled_fp8
from tests.helpers import call, error, interrupted, metric, pngs, refusal, seeded, write_pictures

JOB = (["a red cat", "dog"], [0, 1], (1, 32, 48))
RECIPE = "--lora-rank 2 --steps 4 --batch 3 --micro-batch 2 --lr 0.02 --t5-len 8 --caption-dropout 0.3 --save-every 2"


@given(st.integers(1, 70), st.data())
def test_streamed_blocks_are_as_many_as_asked_for_and_spread_evenly(blocks, data):
    count = data.draw(st.integers(1, blocks))
    chosen = [block for block in range(blocks) if Placement(count).is_streamed(block, blocks)]
    gaps = np.diff([-1, *chosen])
    assert len(chosen) == count and gaps.max() - gaps.min() <= 1


@pytest.mark.parametrize("name", FAMILIES)
def test_any_placement_draws_the_same_latents_also_under_a_graph(name, families):
    plain = load_pipeline(families(name), t5_len=16)
    expected, blocks = plain.denoise(*JOB, steps=4), len(plain.blocks)
    for streamed in (1, blocks):
        memory = MemoryPlan(placement=Placement(streamed, ahead=name in ("flux", "qwen-image")))
        pipeline = load_pipeline(
            families(name), t5_len=16, memory=memory, texts=[*JOB[0], plain.settings.negative_prompt or ""]
        )
        pipeline.denoiser = graphed = Graphed(pipeline.predict, recorder.capture)
        assert error(pipeline.denoise(*JOB, steps=4), expected) < 1e-5 and graphed.graphs
        assert next(pipeline.text_encoder.model.parameters()).is_meta


def count_passes(monkeypatch):
    passes, compute = [], ModulationAhead.compute
    monkeypatch.setattr(
        ModulationAhead, "compute", lambda self, calls: passes.append(len(calls)) or compute(self, calls)
    )
    return passes


def test_one_pass_over_the_modulation_layers_serves_many_steps(families, monkeypatch):
    plain, pipeline = (load_pipeline(families("flux"), t5_len=16, cpu_offload=each) for each in (False, True))
    passes = count_passes(monkeypatch)
    for options, expected in [
        ({"steps": 20}, [16, 4]),  # two prompts take two of a pass's 32 rows
        ({"steps": 12, "forecast": 0.5}, [6]),
        ({"steps": 6, "true_cfg_scale": 2, "guidance_interval": (0.5, 1), "solver": "multistep"}, [3, 3]),
    ]:
        passes.clear()
        assert error(pipeline.denoise(*JOB, **options), plain.denoise(*JOB, **options)) < 1e-5 and passes == expected
    assert not any("norm1.linear" in name for name, _ in pipeline.dit.named_parameters())


@pytest.fixture(scope="module")
def data(families, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    write_pictures(folder / "src", [(32, 32)] * 6)

    def prepared(name):
        call(prep_latents, f"--model {families(name)} --src {folder}/src --size 32 --out {folder}/{name}")
        return f"--init {families(name)} --data {folder}/{name}"

    return prepared


@pytest.mark.parametrize("name", FAMILIES)
def test_every_saving_trains_the_same_lora(name, data, tmp_path, monkeypatch):
    job, as_given = f"{data(name)} {RECIPE} --preview-every 0", Planner.as_given
    call(train_dit, f"{job} --out {tmp_path}/plain")
    expected = load_file(tmp_path / "plain/lora.safetensors")
    passes = count_passes(monkeypatch)
    for way, changes in {"some": {"recomputed": 1}, "all": {"recomputed": 99, "inputs_on_host": True}}.items():

        def forced(self, *args, changes=changes, **options):
            return dataclasses.replace(as_given(self, *args, **options), placement=self.frozen.offloaded(), **changes)

        monkeypatch.setattr(Planner, "as_given", forced)
        call(train_dit, f"{job} --out {tmp_path}/{way}")
        assert metric(tmp_path / way) == pytest.approx(metric(tmp_path / "plain"), rel=1e-5)
        found = load_file(tmp_path / way / "lora.safetensors")
        assert error(*(torch.cat([each[key].flatten() for key in expected]) for each in (found, expected))) < 1e-3
    assert passes == ([8, 8] if name in ("flux", "qwen-image") else [])  # four steps of two micro-batches


def test_captions_that_are_too_many_to_keep_are_encoded_and_modulated_ahead_too(data, tmp_path, monkeypatch):
    job = f"{data('flux')} {RECIPE} --preview-every 0"
    call(train_dit, f"{job} --out {tmp_path}/plain")
    monkeypatch.setattr("common.training.text_cache.MOST_TEXTS", 0)
    passes = count_passes(monkeypatch)
    call(train_dit, f"{job} --cpu-offload --out {tmp_path}/many")
    assert metric(tmp_path / "many") == pytest.approx(metric(tmp_path / "plain"), rel=1e-5) and passes == [8]


def test_a_lora_on_the_modulation_keeps_it_in_the_model(data, tmp_path, monkeypatch):
    passes = count_passes(monkeypatch)
    for way, flags in {"plain": "", "offloaded": "--cpu-offload"}.items():
        call(train_dit, f"{data('flux')} {RECIPE} --lora-targets 'norm1.linear|to_q' {flags} --out {tmp_path}/{way}")
    assert metric(tmp_path / "offloaded") == pytest.approx(metric(tmp_path / "plain"), rel=1e-5) and not passes


@pytest.mark.parametrize(("kind", "most"), [("int8", 1 / 254), ("fp8", 1 / 16)])
def test_a_quantised_layer_is_its_rounded_matrix_in_both_passes_and_keeps_no_wide_copy(kind, most):
    weight = torch.randn(24, 16, generator=seeded()) * torch.logspace(-4, 2, 24)[:, None]
    weight[0] = 0
    layer, x = QuantizedLinear(16, 24).requires_grad_(False), torch.randn(2, 5, 16, requires_grad=True)
    values, layer.scale = quantize(weight, KINDS[kind])
    layer.weight = torch.nn.Parameter(values, requires_grad=False)
    rounded = values.float() * layer.scale
    assert ((rounded - weight).abs() <= 1.001 * most * weight.abs().amax(1, keepdim=True)).all()
    expected = torch.nn.functional.linear(x, rounded, layer.bias)
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager_decomp_partition")):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x) or x, lambda x: x):
            found = run(x)
        assert not [each for each in saved if each.numel() == weight.numel() and each.itemsize > 1]
        assert error(found, expected) < 1e-6
        assert (
            error(*(torch.autograd.grad(y.square().sum(), x, retain_graph=True)[0] for y in (found, expected))) < 1e-6
        )


@pytest.mark.parametrize("kind", KINDS)
def test_a_quantised_model_equals_the_pipeline_with_rounded_matrices(kind, families):
    stock = MAKERS["flux"]()
    for name, layer in stock.transformer.named_modules():
        if "blocks" in name and isinstance(layer, torch.nn.Linear):
            scale = layer.weight.abs().amax(1, keepdim=True) / (127 if kind == "int8" else 448)
            layer.weight.data = (
                (layer.weight / scale).round() if kind == "int8" else (layer.weight / scale).to(FP8).float()
            ) * scale
    expected = run_upstream(stock, "dog", 0, JOB[2], "latent", num_inference_steps=3)
    for offload in (False, True):
        pipeline = load_pipeline(families("flux"), quantize=kind, cpu_offload=offload)
        assert error(pipeline.denoise("dog", [0], JOB[2], 3)[0], expected) < 1e-5
        assert pipeline.blocks[0].attn.to_qkv.weight.dtype == KINDS[kind]


def test_a_file_in_fp8_stays_so_except_where_a_lora_changes_it(families, tmp_path):
    values = save_scaled_fp8(MAKERS["flux"]().transformer.state_dict(), tmp_path / "fp8.safetensors", "tensor")
    save_file(values, tmp_path / "wide.safetensors")
    halves = {"A": torch.ones(1, 32) / 100, "B": torch.ones(32, 1) / 100}
    save_file({f"transformer_blocks.0.attn.to_q.lora_{k}.weight": x for k, x in halves.items()}, tmp_path / "a.sft")
    narrow, wide = (
        load_pipeline(
            families("flux"), transformer=tmp_path / f"{name}.safetensors", lora=tmp_path / "a.sft", t5_len=16
        )
        for name in ("fp8", "wide")
    )
    assert error(narrow.denoise(*JOB, steps=2), wide.denoise(*JOB, steps=2)) < 1e-6
    attention = narrow.blocks[0].attn
    assert (attention.to_q.weight.dtype, attention.to_k.weight.dtype) == (torch.float32, FP8)
    assert attention.to_added_qkv.weight.dtype == FP8


def run_all(commands):
    with ranks.launch("cpu"):
        for script, flags in commands:
            call({"train": train_dit, "sample": sample_dit}[script], flags)


def test_a_quantised_base_is_sharded_streamed_and_resumed(data, families, tmp_path):
    """Three ranks divide none of the matrices' rows."""
    job = f"{data('flux')} {RECIPE} --quantize int8 --preview-every 0 --out {tmp_path}"
    draw = f"--model {families('flux')} --quantize fp8 --prompt cat --per-prompt 4"
    draw += " --t5-len 8 --steps 2 --height 32 --width 32"
    call(train_dit, f"{job}/alone")
    call(sample_dit, f"{draw} --out {tmp_path}/drawn")
    interrupted(tmp_path / "alone", tmp_path / "again")
    commands = [("train", f"{job}/sharded"), ("train", f"{job}/again --cpu-offload")]
    run_ranks(3, run_all, [*commands, ("sample", f"{draw} --shard --cpu-offload --out {tmp_path}/shards")])
    for way in ("sharded", "again"):
        assert metric(tmp_path / way) == pytest.approx(metric(tmp_path / "alone"), rel=1e-4)
    assert np.abs(pngs(tmp_path / "shards") - pngs(tmp_path / "drawn")).max() <= 1


def test_quantising_is_refused_where_nothing_is_frozen(data, tmp_path, capsys):
    assert "needs --lora-rank" in refusal(capsys, call, train_dit, f"{data('flux')} --quantize int8 --out {tmp_path}")
