"""Counting the memory of code that runs on the meta device, where it takes none."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def tensors_in(value: Any) -> list[Tensor]:
    """Returns the tensors among an operation's arguments or results. pytree would take longer than the operation."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def storages(value: Any) -> set[Any]:
    return {tensor.untyped_storage() for tensor in tensors_in(value)}


class Tally:
    """The bytes of the storages that it watches and that are still alive, and their peak."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}  # by the storage's id
        self.alive = 0
        self.peak = 0

    def watch(self, storage: Any) -> None:
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = 0
            weakref.finalize(storage, self._forget, id(storage))
        self.resize(storage, storage.nbytes())

    def resize(self, storage: Any, size: int) -> None:
        if id(storage) in self._sizes:
            self.alive += size - self._sizes[id(storage)]
            self._sizes[id(storage)] = size
            self.peak = max(self.peak, self.alive)

    def _forget(self, key: int) -> None:
        self.alive -= self._sizes.pop(key)


class Memory(Tally, TorchDispatchMode):
    """Tallies what the operations within it make."""

    def __init__(self) -> None:
        Tally.__init__(self)
        TorchDispatchMode.__init__(self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for storage in storages(result) - storages(args):
            self.watch(storage)
        return result


class FusedAttention(torch.overrides.TorchFunctionMode):
    """The meta device would spell attention out as a full matrix, which no GPU kernel holds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            inputs = args[:3] or [kwargs[name] for name in ("query", "key", "value")]
            return torch.ops.aten._scaled_dot_product_flash_attention(*inputs)[0]
        return func(*args, **kwargs)
