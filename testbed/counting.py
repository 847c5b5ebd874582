"""Counting what a model would take on a GPU beside its tensors: FSDP's gathers, and the traffic between ranks."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.runtime.counting import Memory


class MemoryUnderFsdp(Memory):
    """Also sees FSDP free a storage by resizing it, which is no operation."""

    def __enter__(self) -> Any:
        resize = self._resize = torch.UntypedStorage.resize_

        def counted(storage: Any, size: int) -> Any:
            self.resize(storage, size)
            return resize(storage, size)

        torch.UntypedStorage.resize_ = counted  # type: ignore[assignment, method-assign]
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        torch.UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        super().__exit__(*error)


class Traffic(TorchDispatchMode):
    """The bytes that this rank hands to torch.distributed, and gets from it. A sum goes round a ring."""

    def __init__(self) -> None:
        super().__init__()
        self.sent = 0
        self.received = 0
        self.collectives = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d":
            self._count(func.overloadpacket.__name__, args)
        elif func.name() == "diffusion_stages::exchange":
            x, _, ranks, gathers = args
            self.collectives += 1
            self._add(x.nbytes * (ranks - 1) // (1 if gathers else ranks))
        return func(*args, **kwargs or {})

    def _add(self, each_way: int) -> None:
        self.sent += each_way
        self.received += each_way

    def _count(self, operation: str, args: Any) -> None:
        self.collectives += 1
        size = sum(tensor.nbytes for tensor in tree_leaves(args[0]))
        if operation == "send":
            self.sent += size
        elif operation == "recv_":
            self.received += size
        elif operation == "alltoall_base_" and args[3]:  # with its own sizes, as a swap between two ranks
            self.sent += args[1].nbytes
            self.received += size
        elif operation in ("allgather_", "alltoall_base_", "allreduce_"):
            summing = operation == "allreduce_"
            ranks = torch.distributed.ProcessGroup.unbox(args[1 if summing else 2]).size()
            self._add(size * (2 if summing else 1) * (ranks - 1) // ranks)
        else:
            raise NotImplementedError(f"the traffic of {operation} is not counted")
