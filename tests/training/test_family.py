"""The trainer runs a model that shares no name with the DiT, through its `Family` alone."""

from dataclasses import dataclass

import numpy as np
import pytest
from safetensors.torch import load_file
from torch import nn

import train_dit
from common.models.families.dit import DiTFamily
from common.runtime import fsdp, ranks
from common.training.setup import set_up
from testbed.local_ranks import run_ranks
from tests.helpers import error, flags_of, metric, weights


@dataclass
class Shape:
    out_channels: int
    text_dim: int = 32
    pooled_dim: int = 0
    hidden_size: int = 16
    patch_size: tuple = (1, 1, 1)
    prediction: str = "velocity"

    def flops(self, tokens, text, kept=None):
        return 4 * self.hidden_size**2 * tokens


class Pointwise(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.enter = nn.Linear(shape.out_channels, shape.hidden_size)
        self.words = nn.Linear(32, shape.hidden_size)
        self.stack = nn.ModuleList(nn.Linear(shape.hidden_size, shape.hidden_size) for _ in range(2))
        self.leave = nn.Linear(shape.hidden_size, shape.out_channels)

    def forward(self, *, cells, sigma, words):
        x = self.enter(cells) * sigma[:, None, None, None, None] + self.words(words)[:, None, None, None]
        for layer in self.stack:
            x = x + layer(x).tanh()
        return self.leave(x)


class PointwiseFamily(DiTFamily):
    """It takes only the DiT's text encoding and sigmas."""

    training_flags = ()
    block_lists = ("stack",)
    is_dit = False

    def new_config(self, shape, spec, widths, local_start):
        return Shape(spec.channels, **widths)

    def check_spec(self, name, config, spec):
        pass

    def build(self, config):
        return Pointwise(config)

    def initialise(self, model, seed, device, local_start):
        fsdp.fill(model, fsdp.seeded_weights(seed, device))
        return ()

    def predict(self, model, x, timestep, condition, share=None):
        return model(cells=x.movedim(1, -1), sigma=timestep / 1000, words=condition.text[:, 0]).movedim(-1, 1)


def fit(latents, out, steps):
    recipe = "--batch 6 --lr 0.05 --warmup-steps 0 --decay 0 --val-samples 2 --preview-every 30"
    flags = flags_of(train_dit, f"--data {latents} --out {out} --steps {steps} {recipe}")
    with ranks.launch("cpu") as world:
        run = set_up(flags, world, new_family=PointwiseFamily())
        assert train_dit.fit(run, [])
        return sorted(name for name in run.optimizer.parameters if f"variance.{name}" not in run.optimizer.state)


def test_another_family_learns_resumes_and_shards(latents, tmp_path):
    assert fit(latents, tmp_path / "one", 30) == ["dit.stack.0.weight", "dit.stack.1.weight"]  # these take Muon
    losses = metric(tmp_path / "one")
    assert np.mean(losses[-10:]) < np.mean(losses[:3]) / 2
    assert load_file(tmp_path / "one/model/model.safetensors").keys() == Pointwise(Shape(4)).state_dict().keys()
    assert (tmp_path / "one/previews/preview_0000030.png").exists()

    fit(latents, tmp_path / "two", 10)
    run_ranks(2, fit, latents, tmp_path / "two", 30)
    assert metric(tmp_path / "two") == pytest.approx(losses, rel=1e-3)
    assert error(weights(tmp_path / "two"), weights(tmp_path / "one")) < 1e-3


def test_the_step_descends_the_loss_that_it_is_given(latents, tmp_path):
    def towards_one(flow, models, batch):
        output = flow.family.predict(models["dit"], batch["noise"], 1000 * batch["sigma"], batch["condition"])
        return {"loss": (output - 1).square().flatten(1).mean(1)}

    flags = f"--data {latents} --out {tmp_path} --steps 30 --batch 6 --lr 0.1 --preview-every 0"
    with ranks.launch("cpu") as world:
        train_dit.fit(set_up(flags_of(train_dit, flags), world, towards_one, PointwiseFamily()), [])
    assert metric(tmp_path)[-1] < 0.15 < 0.5 < metric(tmp_path)[0]
