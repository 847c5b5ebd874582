"""The trainer runs a model that shares no name with the DiT, through its `Family` alone."""

from dataclasses import dataclass

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from torch import nn

import train_dit
from common.console import is_main
from common.models.family import Family
from common.models.settings import Settings
from common.runtime import fsdp, ranks
from common.training.dry_run import print_plan
from common.training.loop import train
from common.training.results import save_model
from common.training.setup import resume, set_up
from testbed.local_ranks import run_ranks
from tests.helpers import error, flags_of, metric, weights


@dataclass
class Shape:
    channels: int
    hidden_size: int = 16
    patch_size: tuple = (1, 1, 1)
    prediction: str = "velocity"

    def flops(self, tokens, text, kept=None):
        return 4 * self.hidden_size**2 * tokens

    def saved_widths(self):
        return 2


class Pointwise(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.enter = nn.Linear(shape.channels, shape.hidden_size)
        self.words = nn.Linear(32, shape.hidden_size)
        self.stack = nn.ModuleList(nn.Linear(shape.hidden_size, shape.hidden_size) for _ in range(2))
        self.leave = nn.Linear(shape.hidden_size, shape.channels)

    def forward(self, *, cells, sigma, words):
        x = self.enter(cells) * sigma[:, None, None, None, None] + self.words(words)[:, None, None, None]
        for layer in self.stack:
            x = x + layer(x).tanh()
        return self.leave(x)


def predict(model, latents, timestep, text, mask):
    return model(cells=latents.movedim(1, -1), sigma=timestep / 1000, words=text[:, 0]).movedim(-1, 1)


def save(folder, shape, tensors, settings):
    whole = {name: fsdp.gather(tensor).contiguous() for name, tensor in tensors.items()}
    if is_main():
        folder.mkdir(exist_ok=True)
        save_file(whole, folder / "model.safetensors")


POINTWISE = Family(
    configure=lambda request, settings: Shape(settings.channels),
    build=Pointwise,
    blocks=lambda model: list(model.stack),
    load=lambda model, init, seed, device: fsdp.fill(model, fsdp.seeded_weights(seed, device)),
    read_settings=lambda init: Settings(),
    fingerprint=str,
    load_text_encoder=lambda settings, shape, device, dtype: settings.load_text_encoder(False, device, dtype),
    predict=predict,
    save=save,
)


def fit(latents, out, steps):
    recipe = "--batch 6 --lr 0.05 --warmup-steps 0 --decay 0 --repa 0 --val-samples 2 --preview-every 30"
    with ranks.launch("cpu") as world:
        run = set_up(flags_of(train_dit, f"--data {latents} --out {out} --steps {steps} {recipe}"), POINTWISE, world)
        assert train(run, *resume(run))
        save_model(run)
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


def test_a_dry_run_plans_another_family(latents, capsys):
    print_plan(flags_of(train_dit, f"--data {latents} --dry-run"), POINTWISE)
    assert f"{sum(p.numel() for p in Pointwise(Shape(4)).parameters()):,} parameters" in capsys.readouterr().out
