"""Merging a LoRA as the weights are read: the formula, for the cost of one product, on the model's device."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

from common.models import adapters, lora
from common.models.adapter_files import read_adapter
from common.models.families.flux import FLUX
from common.models.lora import Merger
from testbed.local_ranks import run_ranks
from tests.helpers import error, on_pretend_gpu, seeded

PARTS = {"attn.to_q": 6, "attn.to_k": 6, "attn.to_v": 6, "proj_mlp": 24}  # the rows of kohya's one matrix
WIDTH, RANK = 6, 2


@given(st.sampled_from(list(PARTS)), st.integers(0, 5), st.integers(1, 24), st.booleans())
def test_any_rows_of_a_fused_layer_equal_the_formula_and_cost_one_product(part, start, count, dora):
    generator, total = seeded(), sum(PARTS.values())
    weight, bias, up, down, up_bias, lengths = (
        torch.randn(shape, generator=generator)
        for shape in [(total, WIDTH), (total,), (total, RANK), (RANK, WIDTH), (total,), (total, 1)]
    )
    tensors = {"lora_up.weight": up, "lora_down.weight": down, "lora_B.bias": up_bias, "alpha": torch.tensor(3.0)}
    tensors |= {"dora_scale": lengths} if dora else {}
    adapter = read_adapter({f"lora_unet_single_blocks_0_linear1.{key}": value for key, value in tensors.items()})
    merged = weight + 3 / RANK * up @ down
    merged = merged * lengths / merged.norm(dim=1, keepdim=True) if dora else merged

    def by_name(weight, bias):
        return {
            f"single_transformer_blocks.0.{name}.{kind}": rows
            for kind, whole in (("weight", weight), ("bias", bias))
            for name, rows in zip(PARTS, whole.split(list(PARTS.values())))
        }

    stored, wanted = (
        by_name(weight.clone(), bias.clone()),
        by_name(weight.lerp(merged, 0.5), bias + 0.5 * 3 / RANK * up_bias),
    )
    merger = Merger([(adapter, 0.5)], {name: tuple(x.shape) for name, x in stored.items()}, FLUX.original_names)
    rows = slice(start, min(start + count, PARTS[part]))
    products = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=products) as counter:
        for kind in ("weight", "bias"):
            name = f"single_transformer_blocks.0.{part}.{kind}"
            assert (
                error(merger.read(lambda name, rows: stored[name][rows], name, rows, "cpu"), wanted[name][rows]) < 1e-5
            )
    assert counter.get_total_flops() == 2 * (total if dora else rows.stop - rows.start) * RANK * WIDTH
    assert all(torch.equal(stored[name], rows) for name, rows in by_name(weight, bias).items())


def devices_of_merges(folder, commands):
    devices, copy = [], adapters.add_update

    def watched(total, *args):
        devices.append(total.device.type)
        copy(total, *args)

    adapters.add_update = lora.add_update = watched
    on_pretend_gpu(folder, commands)
    return devices


def test_both_samplers_merge_on_the_gpu(families, sdxl_kin, tmp_path):
    layer = "transformer.transformer_blocks.0.attn.to_q"
    save_file(
        {f"{layer}.lora_A.weight": torch.ones(2, 32), f"{layer}.lora_B.weight": torch.ones(32, 2)},
        tmp_path / "a.safetensors",
    )
    job = "--prompt cat --height 32 --width 32 --steps 1"
    commands = [
        ("sample_dit", f"{job} --model {families('flux')} --t5-len 16 --lora a.safetensors:0.01 --out flux"),
        ("sample_sdxl", f"{job} --model {sdxl_kin}/sdxl --lora {sdxl_kin}/ink.safetensors --out sdxl"),
    ]
    assert run_ranks(1, devices_of_merges, tmp_path, commands) == [["cuda", "cuda"]]
