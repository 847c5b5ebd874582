"""Weights that wait on the host, or in shards on several GPUs, and reach the GPU just before their use."""

import contextlib
import functools
import mmap
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.utils._pytree import tree_leaves

from ..errors import UserError

SLOTS = 2  # blocks on the GPU at a time: one computes while the next arrives
Copy = tuple[Tensor, Tensor]  # some bytes at their home, or this rank's shard of them, and their place in a slot


def host_arena(size: int, pinned: bool) -> Tensor:
    """Returns `size` bytes of host memory. PyTorch's own pinned allocator would round 38 GiB up to 64."""
    whole = torch.empty(size + 2 * mmap.PAGESIZE, dtype=torch.uint8)
    if not (pinned and size):
        return whole[:size]
    start = -whole.data_ptr() % mmap.PAGESIZE  # a page can be pinned only once, so the arena shares none
    address, runtime = whole.data_ptr() + start, torch.cuda.cudart()
    if int(runtime.cudaHostRegister(address, size, 0)):
        cure = "free some, use --quantize for smaller weights, or train with --no-pin-memory"
        raise UserError(f"CUDA can't pin {size / 2**30:.1f} GiB of host memory: {cure}")
    weakref.finalize(whole.untyped_storage(), runtime.cudaHostUnregister, address).atexit = False
    return whole[start : start + size]


class Streamer:
    """Fills each block's slot on a side stream while the blocks before it compute. Nothing is ever copied back.

    Block i's weights are views of slot i % SLOTS. Their addresses never change, so CUDA graphs, compiled code and
    the tensors that autograd has saved all stay valid. With a `group`, all its ranks must make the same calls.

    blocks: those of each model, in the order of `copies`. The models share the slots, and run one at a time.
    """

    def __init__(
        self,
        blocks: Mapping[nn.Module, Sequence[nn.Module]],
        copies: Sequence[Sequence[Copy]],
        device: torch.device,
        group: dist.ProcessGroup | None,
    ) -> None:
        self._copies, self._device, self._group = copies, device, group
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._held: list[int | None] = [None] * SLOTS
        self._arrivals: list[Any] = [None] * SLOTS
        self._owners: list[nn.Module] = []
        for model, own in blocks.items():
            model.register_forward_pre_hook(functools.partial(self._begin, len(self._owners)))
            for number, block in enumerate(own, start=len(self._owners)):
                block.register_forward_pre_hook(functools.partial(self._enter, number, 1))
                block.register_forward_hook(functools.partial(self._await_backward, number))
            self._owners += [model] * len(own)

    def _begin(self, first: int, *_: object) -> None:
        if not torch.is_grad_enabled():  # a graph must hold every copy, and its replays go unseen here
            self._held = [None] * SLOTS
        self._fetch(first)

    def _fetch(self, number: int) -> None:
        if self._held[number % SLOTS] == number:
            return
        self._held[number % SLOTS] = number
        if self._side:
            self._side.wait_stream(torch.cuda.current_stream())  # the slot's last user is queued there
        with torch.cuda.stream(self._side) if self._side else contextlib.nullcontext():
            for home, place in self._copies[number]:
                if self._group:
                    dist.all_gather_into_tensor(place, home.to(self._device, non_blocking=True), self._group)
                else:
                    place.copy_(home, non_blocking=True)
        if self._side:
            self._arrivals[number % SLOTS] = self._side.record_event()

    def _enter(self, number: int, direction: int, *_: object) -> None:
        self._fetch(number)
        if self._side:
            torch.cuda.current_stream().wait_event(self._arrivals[number % SLOTS])
        if 0 <= number + direction < len(self._owners) and self._owners[number + direction] is self._owners[number]:
            self._fetch(number + direction)

    def _await_backward(self, number: int, block: nn.Module, inputs: object, outputs: object) -> None:
        if tensors := [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.requires_grad]:
            register_multi_grad_hook(tensors, functools.partial(self._enter, number, -1), mode="any")


class Turns:
    """GPU memory that holds one of several models' weights at a time. Each has a whole copy on the host."""

    def __init__(self, homes: Sequence[Tensor], device: torch.device) -> None:
        self._homes = homes
        self.memory = torch.empty(max(map(len, homes)), dtype=torch.uint8, device=device)
        self.held: int | None = None

    def bring(self, number: int) -> None:
        """Copies a model's weights there, unless they are. A CUDA graph must be replayed after it, and not hold it."""
        if self.held != number:
            self.memory[: len(self._homes[number])].copy_(self._homes[number], non_blocking=True)
            self.held = number


def inner_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the members of a model's outermost lists of layers."""
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [layer for child in model.children() for layer in inner_layers(child)]


@contextlib.contextmanager
def visiting(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Runs a model from the host: each layer is on `device` only while it computes, and the rest within the block.

    It suits a text encoder, which runs too seldom to deserve pinned memory.
    """
    homes = {tensor: tensor.data for tensor in (*model.parameters(), *model.buffers())}
    layers = {layer: [*layer.parameters(), *layer.buffers()] for layer in inner_layers(model)}

    def put(tensors: Any, away: bool, *_: object) -> None:
        for tensor in tensors:
            tensor.data = homes[tensor].to(device) if away else homes[tensor]

    with contextlib.ExitStack() as stack:
        stack.callback(put, homes, False)
        put(homes.keys() - {tensor for tensors in layers.values() for tensor in tensors}, True)
        for layer, tensors in layers.items():
            stack.enter_context(layer.register_forward_pre_hook(functools.partial(put, tensors, True)))
            stack.enter_context(layer.register_forward_hook(functools.partial(put, tensors, False)))
        yield
