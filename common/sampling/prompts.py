"""The flags and the noise that the two samplers share."""

import math
from collections.abc import Sequence

import torch

from ..cli import Flags
from .shortcuts import Shortcuts

MAX_PROMPT_CHARS = 20_000
MAX_PICTURES = 10_000_000
FAST_STEPS = 8  # evaluations, below which --fast does not go


def fast_steps(steps: int) -> int:
    """Returns the evaluations that --fast takes in place of so many steps."""
    return max(math.ceil(steps / 3), min(steps, FAST_STEPS))


def fast_forecast(steps: int) -> float:
    """Returns the share of so many steps that --fast forecasts."""
    return round(1 - fast_steps(steps) / steps, 4)


def settle_shortcuts(flags: Flags, keeps_solver: bool) -> Flags:
    """Checks them, and spells --fast as other flags, so that a picture's notes outlive a better --fast.

    keeps_solver: the user has chosen one. Its steps then stay, and two thirds of them are forecast.
    """
    if flags.fast:
        if (keeps_solver and flags.solver != "multistep") or flags.forecast:
            flags = flags.replace(forecast=flags.forecast or fast_forecast(flags.steps))
        else:
            flags = flags.replace(solver="multistep", steps=fast_steps(flags.steps))
    Shortcuts(flags.solver, flags.forecast, flags.guidance_interval)  # which refuses what doesn't go together
    return flags


def make_generators(seeds: Sequence[int]) -> list[torch.Generator]:
    return [torch.Generator("cpu").manual_seed(seed) for seed in seeds]


def draw_noise(shape: Sequence[int], generators: Sequence[torch.Generator]) -> torch.Tensor:
    """(len(generators), *shape) on the CPU, so that a picture depends on neither its batch nor the device."""
    return torch.stack([torch.randn(tuple(shape), generator=generator) for generator in generators])
