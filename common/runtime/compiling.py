"""Compiling a transformer block by block, in few graphs, with activation checkpointing inside them."""

import functools
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.checkpoint import checkpoint

from ..console import warn
from . import devices
from .ranks import on_several_nodes
from .streaming import host_arena

STREAMS = 2  # a block's first two arguments hold the picture's tokens and the text's
FEWEST_TOKENS = 8  # a shorter axis is taken for a fixed one, such as the six modulations


def prepare_compiler() -> None:
    """Keeps compiled kernels where they outlive a reboot, and lets one function be compiled for many shapes."""
    cache = devices.cache_folder() / "inductor"
    if "SLURM_JOB_ID" in os.environ or on_several_nodes():
        cache /= socket.gethostname()  # in a shared home, nodes would replace files that others have open
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")
    if not chosen or Path(chosen).name.startswith("torchinductor_"):  # importing torch sets that default, in /tmp
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    torch._dynamo.config.recompile_limit = 256
    torch._dynamo.config.accumulated_recompile_limit = 2048


def can_compile(device: torch.device) -> bool:
    """Returns whether torch.compile can run here. If it can't, a warning says what to install."""
    problem = devices.why_not_compile(device)
    if problem:
        warn(f"going on uncompiled, which is slower, because {problem}")
    return problem is None


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)  # no block has dropout


class _InputsOnHost:
    """Recomputes a block, whose picture and text tokens wait on the host between the two passes."""

    def __init__(self, forward: Callable[..., Any], pin: bool) -> None:
        self._forward, self._pin = forward, pin
        self._homes: list[Tensor | None] = [None] * STREAMS  # every step uses them again

    def _park(self, number: int, x: Tensor) -> Tensor:
        home = self._homes[number]
        if home is None or len(home) < x.nbytes:
            if home is not None and x.is_cuda:
                torch.cuda.synchronize()  # a copy from the smaller home may still be queued
            home = self._homes[number] = host_arena(x.nbytes, pinned=self._pin and x.is_cuda)
        return home[: x.nbytes].data.view(x.dtype).view(x.shape).copy_(x, non_blocking=True)

    def __call__(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        leaves, layout = tree_flatten((args, kwargs))
        streams = {id(x): number for number, x in enumerate(leaves[:STREAMS]) if getattr(x, "ndim", 0) == 3}

        def run(*leaves: Any) -> Any:
            args, kwargs = tree_unflatten(leaves, layout)
            return self._forward(block, *args, **kwargs)

        def pack(x: Tensor) -> tuple[Tensor, torch.device]:
            return self._park(streams[id(x)], x.detach()) if id(x) in streams else x.detach(), x.device

        with saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1], non_blocking=True)):
            return recomputed(run, *leaves)


def _dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _mark_token_axes(x: Tensor, batch: int) -> None:
    """Lets the axes that count tokens have any length in the graph.

    `dynamic=True` would free the widths and the number of heads too, which compiles more slowly, to slower kernels.
    """
    is_mask = x.dtype == torch.bool or x.ndim == 1 or x.shape[1:3] == (1, 1)
    for axis, size in enumerate(x.shape if is_mask else x.shape[:-1]):
        if size >= FEWEST_TOKENS if axis else size not in (1, batch):
            torch._dynamo.maybe_mark_dynamic(x, axis)


def _compiled(forward: Callable[..., Any], sizes_vary: bool) -> Callable[..., Any]:
    """Compiles a block's forward pass so that the first block of a kind runs the same graph as those after it.

    A graph holds for one layout of its inputs, and for one choice of those that need a gradient. The first block's
    inputs are views, and under a LoRA they need none.
    """

    @torch.compile(fullgraph=True)
    def graph(*args: Any, **kwargs: Any) -> Any:
        return tree_map_only(Tensor, _dense_copy, forward(*args, **kwargs))  # Inductor fuses this copy away

    def run(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        learns = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in block.parameters())

        def as_output(x: object) -> object:
            """Gives an input the layout and the `requires_grad` that an earlier block's output would have."""
            if not (isinstance(x, Tensor) and x.is_floating_point()):  # a block of one stream has a mask here, or None
                return x
            if learns and not x.requires_grad:
                return _dense_copy(x.detach().requires_grad_())
            return _dense_copy(x) if x._is_view() or not x.is_contiguous() else x

        args = (*map(as_output, args[:STREAMS]), *args[STREAMS:])
        kwargs |= {name: as_output(kwargs[name]) for name in list(kwargs)[: max(STREAMS - len(args), 0)]}
        if sizes_vary:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            for tensor in tensors:
                _mark_token_axes(tensor, batch=len(tensors[0]))
        return graph(block, *args, **kwargs)

    return run


def wrap_blocks(
    blocks: Sequence[nn.Module],
    recompute: int,
    compile: bool,
    sizes_vary: bool,
    inputs_on_host: bool = False,
    pin: bool = True,
) -> None:
    """Gives the first `recompute` blocks of a model in training activation checkpointing, and compiles around that.

    Inside the graph, the compiler plans the recomputation with the rest. If `sizes_vary`, graphs take any size from
    the start. Otherwise they are tuned to the first sizes, and only those that then change become dynamic.
    """
    if compile:
        prepare_compiler()
        torch.fx.experimental._config.use_duck_shape = False  # otherwise sizes that start equal must stay equal
    for number, block in enumerate(blocks if compile else blocks[:recompute]):
        forward: Callable[..., Any] = type(block).forward
        if number < recompute and not inputs_on_host:
            forward = functools.partial(recomputed, forward)
        if compile:
            forward = _compiled(forward, sizes_vary)
        if number < recompute and inputs_on_host:
            forward = _InputsOnHost(forward, pin)
        block.forward = functools.partial(forward, block)
