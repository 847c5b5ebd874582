"""Solvers: plain functions that take a model from noise to a sample."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .guidance import Model


def euler(velocity: Model, x: Tensor, sigmas: Sequence[float], on_step: Callable[[], object] = lambda: None) -> Tensor:
    """Follows dx / dsigma from the first of `sigmas` to the last."""
    for step, (sigma, following) in enumerate(itertools.pairwise(sigmas)):
        x = x + (following - sigma) * velocity(x, sigma, step)
        on_step()
    return x


def follow_scheduler(
    model: Model, x: Tensor, scheduler: Any, timesteps: Iterable[Tensor], generators: Sequence[torch.Generator]
) -> Tensor:
    """Any diffusers scheduler, whose timesteps are set. One that adds noise draws it from each picture's generator."""
    adds_noise = "generator" in inspect.signature(scheduler.step).parameters
    options = {"generator": generators} if adds_noise else {}
    for step, timestep in enumerate(timesteps):
        prediction = model(scheduler.scale_model_input(x, timestep), timestep, step)
        x = scheduler.step(prediction, timestep, x, **options, return_dict=False)[0]
    return x
