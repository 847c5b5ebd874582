"""Classifier-free guidance, as a function around a model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..cli import interval_bounds
from ..errors import UserError

# (x, noise level, step number) -> a prediction. The level is a sigma or a timestep, as the solver counts it.
Predictor = Callable[[Tensor, Any, int], Tensor]
# From the same arguments: the negative prompt's prediction and the prompt's, or without guidance the prompt's alone.
Branches = Callable[[Tensor, Any, int], Sequence[Tensor]]
Mix = Callable[[Tensor, Tensor, float], Tensor]  # (negative, positive, scale) -> the guided prediction
Interval = str | Sequence[float]  # "START:STOP" or the pair, as shares of the steps


def guided_steps(steps: int, interval: Interval | None) -> range:
    """Returns the steps of a guidance interval (arXiv 2404.07724), counted as by diffusers' guiders."""
    start, stop = (int(share * steps) for share in interval_bounds(interval or (0, 1)))
    if start == stop:
        raise UserError(f"--guidance-interval holds none of the {steps} steps: widen it, or leave it out")
    return range(start, stop)


def classifier_free(negative: Tensor, positive: Tensor, scale: float, rescale: float = 0.0) -> Tensor:
    """Returns the usual mix, moved by `rescale` towards the deviation of `positive` (arXiv 2305.08891)."""
    mixed = negative + scale * (positive - negative)  # torch.lerp would round differently from diffusers
    if not rescale:
        return mixed
    wanted, found = (x.std(dim=list(range(1, x.ndim)), keepdim=True) for x in (positive, mixed))
    return torch.lerp(mixed, mixed * (wanted / found), rescale)


def guide(branches: Branches, scale: float, mix: Mix = classifier_free) -> Predictor:
    """Returns a model that mixes two branches' predictions, and passes a single one on."""

    def guided(x: Tensor, level: Any, step: int) -> Tensor:
        first, *others = branches(x, level, step)
        return mix(first, others[0], scale) if others else first

    return guided
