"""Compiled training with buckets: its losses are the eager ones, and it needs few graphs."""

import pytest
import torch
from torch._dynamo.utils import counters

import prep_latents
import train_dit
from testbed import family_models
from testbed.local_ranks import run_ranks
from tests.helpers import call, metric, slow, write_pictures

SIZES = [(64, 64), (48, 96), (64, 64), (110, 44), (48, 96), (64, 64)]


def train_compiled_and_eager(flags, out, backend):
    """For `run_ranks`, since the compiler keeps state. Returns the number of graphs."""
    with torch.compiler.set_stance(force_backend=backend):
        call(train_dit, f"{flags} --preview-every 0 --compile --out {out}/compiled")
    call(train_dit, f"{flags} --preview-every 0 --out {out}/eager")
    for name in ("loss", "grad_norm"):
        assert metric(out / "compiled", name) == pytest.approx(metric(out / "eager", name), rel=1e-3)
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("name", "backend", "graphs"), [("flux", None, 2), slow("qwen-image", "eager", 2), slow("wan", "eager", 1)]
)
def test_a_loras_blocks_compile_once_for_each_kind(name, backend, graphs, families, tmp_path):
    """FLUX goes through Inductor itself. Qwen-Image's last block is a kind of its own, since part of it is unused."""
    model = tmp_path / "model" if name == "flux" else families(name)
    if name == "flux":
        family_models.flux(num_layers=2).save_pretrained(model)
    pictures = write_pictures(tmp_path / "src", SIZES)
    call(prep_latents, f"--model {model} --src {pictures} --size 64 --buckets --out {tmp_path}/data")
    flags = f"--init {model} --data {tmp_path}/data --lora-rank 2 --t5-len 16 --lr 0.02 --steps 4"
    flags += " --micro-batch 1 --activation-checkpointing"  # as a model of full size gets by default
    assert run_ranks(1, train_compiled_and_eager, flags, tmp_path, backend, timeout=600) == [graphs]


def test_the_dit_compiles_at_most_six_graphs(t5, vae, tmp_path):
    """The last block or another, with no padding, with padding, or with the padding left out."""
    pictures = write_pictures(tmp_path / "src", SIZES * 3)
    call(prep_latents, f"--src {pictures} --vae {vae} --t5 {t5} --clip none --size 64 --buckets --out {tmp_path}/data")
    flags = f"--data {tmp_path}/data --model tiny --batch 2 --steps 12 --lr 0.003"
    assert run_ranks(1, train_compiled_and_eager, flags, tmp_path, "eager")[0] <= 6
