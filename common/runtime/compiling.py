"""Compiling a transformer block by block, in few graphs, with activation checkpointing inside them."""

import functools
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from ..console import warn
from . import host
from .ranks import on_several_nodes

STREAMS = 2  # a block's first tensors, which hold the picture's tokens and the text's


def prepare_compiler() -> None:
    """Keeps compiled kernels where they outlive a reboot, and lets one function meet many shapes."""
    cache = host.cache_folder() / "inductor"
    if "SLURM_JOB_ID" in os.environ or on_several_nodes():
        cache /= socket.gethostname()  # in a shared home, nodes would replace files that others have open
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "")
    if not chosen or Path(chosen).name.startswith("torchinductor_"):  # importing torch sets that default, in /tmp
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    torch._dynamo.config.recompile_limit = 256
    torch._dynamo.config.accumulated_recompile_limit = 2048


def can_compile(device: torch.device) -> bool:
    """Returns whether torch.compile can run here, and otherwise says what to install."""
    problem = host.why_not_compile(device)
    if problem:
        warn(f"going on uncompiled, which is slower, because {problem}")
    return problem is None


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)  # no block has dropout


def _dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _compiled(forward: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
    """Compiles a block's forward pass so that the first block of a kind runs the same graph as those after it.

    A graph holds for one layout of its inputs, and for one choice of those that need a gradient. The first block's
    are views, and under a LoRA they need none.
    """

    @torch.compile(fullgraph=True, dynamic=dynamic)
    def graph(*args: Any, **kwargs: Any) -> Any:
        return tree_map_only(Tensor, _dense_copy, forward(*args, **kwargs))  # Inductor writes there at once

    def run(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        learns = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in block.parameters())

        def as_output(x: Tensor) -> Tensor:
            if learns and not x.requires_grad:
                return _dense_copy(x.detach().requires_grad_())
            return _dense_copy(x) if x._is_view() or not x.is_contiguous() else x

        args = (*map(as_output, args[:STREAMS]), *args[STREAMS:])
        kwargs |= {name: as_output(kwargs[name]) for name in list(kwargs)[: max(STREAMS - len(args), 0)]}
        return graph(block, *args, **kwargs)

    return run


def wrap_blocks(blocks: Sequence[nn.Module], recompute: bool, compile: bool, sizes_vary: bool) -> None:
    """Gives each block of a model in training its activation checkpointing, and compiles around that.

    Inside the graph, the compiler plans the recomputation with the rest. If `sizes_vary`, graphs take any size from
    the start. Otherwise they are tuned to the first sizes, and only those that then change become dynamic.
    """
    if compile:
        prepare_compiler()
        torch.fx.experimental._config.use_duck_shape = False  # or sizes that happen to be equal must stay so
    for block in blocks if recompute or compile else ():
        forward: Callable[..., Any] = type(block).forward
        if recompute:
            forward = functools.partial(_recomputed, forward)
        if compile:
            forward = _compiled(forward, dynamic=sizes_vary or None)
        block.forward = functools.partial(forward, block)
