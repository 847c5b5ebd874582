"""What the kernels share: registration as custom operators, launching, and loads in fp32."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch._subclasses.fake_tensor import is_fake

WARPS = 8


def operator(function: Callable[..., Any]) -> Any:
    """Registers `function` as a custom operator, which torch.compile leaves whole.

    `function` must allocate its results and call `launch`, so that on fake tensors it gives their shapes.
    """
    made = torch.library.custom_op(f"diffusion_stages::{function.__name__.lstrip('_')}", function, mutates_args=())
    made.register_fake(function)
    return made


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: int) -> None:
    """Launches a kernel, unless the compiler is only tracing it with fake tensors."""
    if not is_fake(arguments[0]):
        kernel[grid](*arguments, **constants, num_warps=WARPS)


def tiles(count: int, size: int) -> int:
    return (count + size - 1) // size


@triton.jit
def load(places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(places, inside, other=0.0).to(tl.float32)
