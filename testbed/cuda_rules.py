"""CUDA's rules, applied to CPU tensors: what it refuses, when the host waits for it, and how much memory it holds.

Each storage carries a mark that says where it would be. `pretend_gpu` makes Python believe those marks.
"""

import collections
import contextlib
import gc
import math
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

from common.runtime.counting import Tally, tensors_in

# None is for what C++ makes from another tensor's options, which Python never sees. It suits either device.
Place = Literal["gpu", "host", "pinned"] | None

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2, aten.unique_dim}
READS |= {aten.unique_consecutive, aten.bincount, aten.repeat_interleave, aten.allclose, aten._linalg_check_errors}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
COPIES = {aten.copy_, aten._foreach_copy_}
PRODUCTS = {
    op.default for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward)
}
PROJECT = os.path.dirname(os.path.dirname(__file__))
NOT_CALLERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), os.path.dirname(__file__), "<")


class AttentionCall(NamedTuple):
    dtype: torch.dtype
    keys: int
    masked: bool
    caller: str


class Record(NamedTuple):
    """What happened on the GPU over some time."""

    waits: collections.Counter[str]  # by their kind and line
    attention: collections.Counter[AttentionCall]
    replays: int
    gpu_bytes: int  # at the peak
    pinned_bytes: int


class _ThreadState(threading.local):
    capturing = False
    forced: tuple[Place] | None = None  # set within `Gpu.placing`


def find_storage(x: Tensor) -> Any:
    """Returns the storage that carries the mark, or None for a tensor without data."""
    while type(x) is not Tensor and is_traceable_wrapper_subclass(x):  # a DTensor, or one in FP8
        x = getattr(x, x.__tensor_flatten__()[0][0])
    return None if isinstance(x, FakeTensor) or x.is_meta else x.untyped_storage()


def place_of(x: Tensor) -> Place:
    storage = find_storage(x)
    return None if storage is None else getattr(storage, "place", "host")


def _caller() -> str:
    """Returns the innermost line of the project that is running."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(NOT_CALLERS):
        frame = frame.f_back
    return f"{os.path.relpath(frame.f_code.co_filename, PROJECT)}:{frame.f_lineno}"


def _is_dense(x: Tensor) -> bool:
    return x.permute(sorted(range(x.ndim), key=x.stride().__getitem__, reverse=True)).is_contiguous()


class _Pinned(Tally):
    def watch(self, storage: Any, rounded: bool = True) -> None:
        """Counts a storage as torch's pinned allocator would, which rounds up to a power of two."""
        super().watch(storage)
        if rounded and (size := storage.nbytes()):
            self.resize(storage, 1 << (size - 1).bit_length())


class Gpu:
    """The record of one process's pretended GPU, which has `capacity` bytes."""

    def __init__(self, capacity: float = math.inf) -> None:
        self.capacity = capacity
        self.memory = Tally()
        self.pinned = _Pinned()
        self.faults: list[str] = []  # kept as well as raised, since previews and validation swallow their errors
        self.waits: collections.Counter[str] = collections.Counter()
        self.attention: collections.Counter[AttentionCall] = collections.Counter()
        self.replays = 0
        self.generators: dict[int, torch.Generator] = {}  # those on the GPU, by their address in C++
        self.thread = _ThreadState()

    def take_record(self) -> Record:
        """Returns what has happened since the last call, and starts counting anew."""
        record = Record(self.waits, self.attention, self.replays, self.memory.peak, self.pinned.peak)
        self.waits, self.attention, self.replays = collections.Counter(), collections.Counter(), 0
        gc.collect()
        for tally in (self.memory, self.pinned):
            tally.peak = tally.alive
        return record

    def refuse(self, what: str) -> NoReturn:
        self.faults.append(f"{what} at {_caller()}")
        raise RuntimeError(self.faults[-1])

    def wait(self, why: str) -> None:
        """Notes that the host would wait for the GPU here."""
        if self.thread.capturing:
            self.refuse(f"{why} during graph capture")
        self.waits[f"{why} at {_caller()}"] += 1

    def transfer(self, source: Place, target: Place, non_blocking: bool) -> None:
        """Notes the wait of a copy between the devices. Only one with pinned memory can avoid it."""
        crosses = source and target and (source == "gpu") != (target == "gpu")
        if crosses and not (non_blocking and "pinned" in (source, target)):
            self.wait("upload" if target == "gpu" else "download")

    def mark(self, x: Tensor, place: Place) -> Tensor:
        storage = find_storage(x)
        if storage is None:
            return x
        storage.place = place
        if place == "pinned":
            self.pinned.watch(storage)
        elif place == "gpu" and not self.thread.capturing:  # a graph's memory is counted when its capture ends
            self.memory.watch(storage)
            self.check_capacity()
        return x

    def check_capacity(self) -> None:
        if self.memory.alive > self.capacity:
            sizes = f"{self.memory.alive:,} bytes are wanted, and there are {self.capacity:,.0f}"
            raise torch.OutOfMemoryError(f"CUDA out of memory. {sizes}")

    @contextlib.contextmanager
    def placing(self, place: Place) -> Iterator[None]:
        """Suspends the checks for the stand-in's own operations, and marks what they make with `place`."""
        before, self.thread.forced = self.thread.forced, (place,)
        try:
            yield
        finally:
            self.thread.forced = before

    def check_generator(self, generator: Any, on_gpu: bool, operation: object) -> None:
        if generator is not None and on_gpu != (generator._cdata in self.generators):
            self.refuse(f"{operation} has a generator of another device")

    def _check_devices(self, func: Any, args: Sequence[Any], tensors: list[Tensor]) -> None:
        """Refuses host tensors in an operation on the GPU. CUDA takes them only as indices and as single numbers."""
        operation = func.overloadpacket
        hosts = [x for x in tensors if place_of(x) in ("host", "pinned")]
        if not hosts and operation not in INDEXING:
            return
        if operation in INDEXING and place_of(args[0]) == "gpu":
            indices = [index for index in args[1] if index is not None]
            if any(index.dtype == torch.bool or place_of(index) == "host" for index in indices):
                self.wait("indexing by a mask or from the host")
            hosts = [x for x in hosts if not any(x is index for index in indices)]
        takes_numbers = torch.Tag.pointwise in func.tags or operation in INDEXING or "fill" in operation.__name__
        writes_to_host = func._schema.is_mutable and hosts and hosts[0] is tensors[0]
        if writes_to_host or any(x.ndim or not takes_numbers for x in hosts):
            self.refuse(f"{func} mixes cuda and cpu tensors {[tuple(x.shape) for x in hosts]}")

    def check(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Place:
        """Applies the rules to one operation, and returns the place of its results."""
        operation = func.overloadpacket
        places = {place_of(x) for x in tensors} - {None}
        if places:
            self.check_generator(kwargs.get("generator"), "gpu" in places, func)
        if "gpu" not in places:
            return "host" if places else None
        if operation in COPIES:
            for target, source in zip(tree_leaves(args[0]), tree_leaves(args[1])):
                self.transfer(place_of(source), place_of(target), any(args[2:]) or kwargs.get("non_blocking", False))
            return "gpu"
        self._check_devices(func, args, tensors)
        if operation in READS and kwargs.get("output_size") is None:
            self.wait("read")
        if func.namespace == "c10d" and operation.__name__ != "allgather_" and not all(map(_is_dense, tensors)):
            self.refuse(f"NCCL's {func} needs dense tensors")
        if operation is aten._scaled_dot_product_flash_attention_for_cpu:
            masked = kwargs.get("attn_mask") is not None
            self.attention[AttentionCall(args[0].dtype, args[1].shape[2], masked, _caller())] += 1
        return "gpu"


def _run(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operation. A product in half precision sums in fp32, as on a GPU, which a CPU does many times faster."""
    if func not in PRODUCTS or args[0].itemsize != 2 or args[0].is_meta or len({x.dtype for x in tensors_in(args)}) > 1:
        return func(*args, **kwargs)
    result = func(*(x.float() if isinstance(x, Tensor) else x for x in args), **kwargs)
    return tree_map_only(Tensor, lambda x: x.to(args[0].dtype), result)


class Strict(TorchDispatchMode):
    """Puts every operation of the thread that enters it to `gpu`."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper unwraps itself, and comes back
        kwargs = kwargs or {}
        tensors = tensors_in((args, *kwargs.values()))
        (place,) = self.gpu.thread.forced or (self.gpu.check(func, args, kwargs, tensors),)
        result = _run(func, args, kwargs)
        given = {find_storage(x) for x in tensors}
        for x in tensors_in(result):
            # What had no place, such as pad_sequence's buffer, takes that of the values that are written into it.
            if find_storage(x) not in given or (place == "gpu" and not place_of(x)):
                self.gpu.mark(x, place)
        return result
