"""Classifier-free guidance, as a function around a model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# (x, noise level, step number) -> a prediction. The level is a sigma or a timestep, as the solver counts it.
Model = Callable[[Tensor, Any, int], Tensor]
# The same -> the negative prompt's prediction and the prompt's; without guidance, the prompt's alone.
Branches = Callable[[Tensor, Any, int], Sequence[Tensor]]


def lerp_as_diffusers(without: Tensor, with_text: Tensor, scale: float) -> Tensor:
    """torch.lerp rounds differently, which would change the last bits of SDXL's pictures."""
    return without + scale * (with_text - without)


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
