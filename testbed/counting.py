"""Running full-size models on the meta device, to count what they would take on a GPU."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


def storages(tree: Any) -> set[Any]:
    return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}


class Tally:
    """The bytes of the storages that it watches and that are still alive, and their peak."""

    def __init__(self, rounded: Callable[[int], int] = int) -> None:
        self._rounded = rounded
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
            self.alive += self._rounded(size) - self._sizes[id(storage)]
            self._sizes[id(storage)] = self._rounded(size)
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

    def __enter__(self) -> Any:
        """FSDP frees a storage by resizing it, which is no operation."""
        resize = self._resize = torch.UntypedStorage.resize_

        def counted(storage: Any, size: int) -> Any:
            self.resize(storage, size)
            return resize(storage, size)

        torch.UntypedStorage.resize_ = counted  # type: ignore[assignment, method-assign]
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        torch.UntypedStorage.resize_ = self._resize  # type: ignore[method-assign]
        super().__exit__(*error)


class FusedAttention(torch.overrides.TorchFunctionMode):
    """The meta device would spell attention out as a full matrix, which no GPU kernel holds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            inputs = args[:3] or [kwargs[name] for name in ("query", "key", "value")]
            return aten._scaled_dot_product_flash_attention(*inputs)[0]
        return func(*args, **kwargs)


class RealIntegers(TorchDispatchMode):
    """Keeps ids, masks and grids on the CPU, where code can read them. Any other question gets the answer True."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        on_meta = [leaf.is_meta for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if func is aten._local_scalar_dense.default and any(on_meta):
            return True
        if any(on_meta) and func is not aten.index.Tensor and not func._schema.is_mutable:
            args = tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args)
        result = func(*args, **kwargs)
        knowable = not any(on_meta) or func is aten.new_ones.default
        if knowable and isinstance(result, Tensor) and result.is_meta and not result.is_floating_point():
            if func is aten.new_ones.default:
                return torch.ones(result.shape, dtype=result.dtype)
            return func(*args, **kwargs | {"device": torch.device("cpu")})
        return result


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
        return func(*args, **kwargs or {})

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
            each_way = size * (2 if summing else 1) * (ranks - 1) // ranks
            self.sent += each_way
            self.received += each_way
        else:
            raise NotImplementedError(f"the traffic of {operation} is not counted")
