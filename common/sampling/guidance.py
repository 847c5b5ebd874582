"""Classifier-free guidance, as a function around a model."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UserError

# (x, noise level, step number) -> a prediction. The level is a sigma or a timestep, as the solver counts it.
Model = Callable[[Tensor, Any, int], Tensor]
# The same -> the negative prompt's prediction and the prompt's; without guidance, the prompt's alone.
Branches = Callable[[Tensor, Any, int], Sequence[Tensor]]
Interval = str | Sequence[float]  # "START:STOP" or the pair, as shares of the steps


def _bounds(interval: Interval) -> tuple[float, float]:
    try:
        start, stop = map(float, interval.split(":") if isinstance(interval, str) else interval)
    except ValueError:
        start = stop = 0
    if not 0 <= start < stop <= 1:
        raise UserError(f"--guidance-interval must be START:STOP between 0 and 1, such as 0.1:0.7, not {interval!r}")
    return start, stop


def interval_flag(text: str) -> str:
    """An argparse type."""
    try:
        return "{:g}:{:g}".format(*_bounds(text))
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("--guidance-interval ")) from error


def guided_steps(steps: int, interval: Interval | None) -> range:
    """Guidance on an interval only (arXiv 2404.07724). The steps are counted as by diffusers' guiders."""
    start, stop = (int(share * steps) for share in _bounds(interval or (0, 1)))
    if start == stop:
        raise UserError(f"--guidance-interval holds none of the {steps} steps: widen it, or use --guidance 1")
    return range(start, stop)


def lerp_as_diffusers(without: Tensor, with_text: Tensor, scale: float) -> Tensor:
    """torch.lerp rounds differently, which would change the last bits of SDXL's pictures."""
    return without + scale * (with_text - without)


def rescaled(mix: Callable[..., Tensor], share: float, without: Tensor, with_text: Tensor, scale: float) -> Tensor:
    """`mix`, moved by `share` towards the deviation of the prompt's own prediction (arXiv 2305.08891)."""
    mixed = mix(without, with_text, scale)
    if not share:
        return mixed
    wanted, found = (x.std(dim=list(range(1, x.ndim)), keepdim=True) for x in (with_text, mixed))
    return torch.lerp(mixed, mixed * (wanted / found), share)


def keeping_patch_norm(without: Tensor, with_text: Tensor, scale: float) -> Tensor:
    """Qwen-Image's mix: each 2 x 2 patch of (B, C, T, H, W) has the length of the prompt's own prediction."""

    def lengths(x: Tensor) -> Tensor:
        sums = F.avg_pool2d(x.square().sum(1), 2, ceil_mode=True)
        return F.interpolate(sums.sqrt(), scale_factor=2)[:, None, :, : x.shape[3], : x.shape[4]]

    mixed = lerp_as_diffusers(without, with_text, scale)
    return mixed * (lengths(with_text) / lengths(mixed).clamp(min=1e-6))


def guide(branches: Branches, scale: float, keep_norm: bool = False, mix: Callable[..., Tensor] = torch.lerp) -> Model:
    """keep_norm: the result has the length, over the channels, of the prompt's own prediction."""

    def guided(x: Tensor, level: Any, step: int) -> Tensor:
        predictions = branches(x, level, step)
        if len(predictions) == 1:
            return predictions[0]
        without, with_text = predictions
        mixed = mix(without, with_text, scale)
        if not keep_norm:
            return mixed
        wanted = with_text.norm(dim=1, keepdim=True)
        found = mixed.norm(dim=1, keepdim=True).clamp(min=1e-6)
        return mixed * (wanted / found)

    return guided
