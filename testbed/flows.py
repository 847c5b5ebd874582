"""Flows and denoisers for models that come without a pipeline."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from common.models.dit import DiTConfig
from common.models.families.dit import DIT
from common.models.spec import ModelSpec
from common.sampling.flow import Denoiser, Flow


def dit_flow(prediction: str = "velocity", patch_size: tuple[int, ...] = (1, 2, 2), **spec: Any) -> Flow:
    """Returns the flow of a DiT that was trained from scratch. `spec` has fields of its `ModelSpec`."""
    return Flow(DIT, DiTConfig(64, 2, 1, patch_size=patch_size, prediction=prediction), ModelSpec(**spec))


def as_denoiser(model: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Denoiser:
    """Returns a denoiser for a function of the latents, the timestep and the text."""
    return lambda x, timestep, condition, share: model(x, timestep, condition.text)
