"""Using a frozen model for a while on another device, or in another precision."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn


@contextlib.contextmanager
def moved(model: nn.Module, target: torch.device | torch.dtype) -> Iterator[None]:
    """`model.to(target)` inside the block. The originals are kept, so the way back copies and rounds nothing."""
    originals = [tensor.data for tensor in (*model.parameters(), *model.buffers())]
    try:
        nn.Module.to(model, target)
        yield
    finally:
        for tensor, data in zip((*model.parameters(), *model.buffers()), originals):
            tensor.data = data
