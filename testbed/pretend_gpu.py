"""A strict stand-in for CUDA, with which a machine without a GPU takes the GPU's branches and defaults.

    python -m testbed.pretend_gpu [--gib N] SCRIPT FLAGS...
    torchrun --nproc-per-node 2 -m testbed.pretend_gpu SCRIPT FLAGS...

Tensors stay on the CPU, so autograd, FSDP2 and gloo run as ever, but Python sees them on "cuda" and `cuda_rules`
refuses what CUDA would. At the end it lists the waits for the device and the peak memory. It patches torch for good,
so it needs a process of its own. It can't show races between streams, NCCL itself, kernels or compiling.
"""

import argparse
import contextlib
import functools
import os
import runpy
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

# These ask for CUDA's libraries, or keep torch's functions, when they are imported. So they come before any patch.
import diffusers.models.transformers.transformer_flux  # noqa: F401
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint
import torch.distributed.fsdp
import transformers.modeling_utils  # noqa: F401
from torch import Tensor
from torch.utils._device import _device_constructors

from testbed.cuda_rules import Gpu, Place, Record, Strict, find_storage, place_of
from testbed.recorder import Recorder

RAW: Any = torch._C.TensorBase  # has the methods of Tensor as they were before the patches
FROM_PYTHON_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
DEFAULT_GIB = 80


def _is_gpu(device: Any) -> bool:
    return device is not None and (isinstance(device, int) or torch.device(device).type == "cuda")


def _factory(gpu: Gpu, stock: Any, follows_input: bool = False) -> Callable[..., Tensor]:
    """Wraps a function that makes a tensor on a device, such as torch.zeros."""

    @functools.wraps(stock)
    def make(*args: Any, device: Any = None, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        given = args[0] if args and isinstance(args[0], Tensor) else None
        if given is not None and stock.__name__ in ("as_tensor", "asarray"):
            return given.to(device or given.device, kwargs.get("dtype"))
        on_gpu = _is_gpu(device) or (device is None and follows_input and given is not None and given.is_cuda)
        if on_gpu and stock.__name__ in FROM_PYTHON_DATA:
            gpu.wait("upload")
        gpu.check_generator(kwargs.get("generator"), on_gpu, stock.__name__)
        if device is not None:
            kwargs["device"] = "cpu" if on_gpu else device
        place: Place = "gpu" if on_gpu else "pinned" if pin_memory else "host"
        with gpu.placing(None):
            made = stock(*args, **kwargs)
        return made if "out" in kwargs else gpu.mark(made, place)

    return make


def _patch_factories(gpu: Gpu, own_device: torch.device) -> None:
    constructors: Any = _device_constructors()
    for stock in constructors:
        if vars(torch).get(stock.__name__, 0) is stock:
            setattr(torch, stock.__name__, _factory(gpu, stock))
    for kind in ("empty", "zeros", "ones", "full", "rand", "randn"):
        setattr(torch, f"{kind}_like", _factory(gpu, getattr(torch, f"{kind}_like"), follows_input=True))
    for name in ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"):
        setattr(Tensor, name, _factory(gpu, getattr(RAW, name), follows_input=True))

    class Generator(torch.Generator):
        _cdata: int  # its address in C++

        def __new__(cls, device: Any = "cpu") -> Any:
            made = super().__new__(cls)
            return gpu.generators.setdefault(made._cdata, made) if _is_gpu(device) else made

        def __init__(self, device: Any = "cpu") -> None:
            pass

        @property
        def device(self) -> torch.device:  # type: ignore[override]
            return own_device if self._cdata in gpu.generators else torch.device("cpu")

    vars(torch)["Generator"] = Generator


def _patch_tensors(gpu: Gpu, own_device: torch.device) -> None:
    def to(x: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        device = args[0].device if args and isinstance(args[0], Tensor) else device
        options = {"dtype": dtype or x.dtype, "memory_format": layout or torch.preserve_format}
        if device is None or device.type == "meta" or x.is_meta:
            return RAW.to(x, device="cpu" if _is_gpu(device) else device, copy=copy, **options)
        target: Place = "gpu" if _is_gpu(device) else "pinned" if non_blocking else "host"
        if place_of(x) is None:
            return gpu.mark(RAW.to(x, copy=copy, **options), target)
        if x.is_cuda == _is_gpu(device):
            return RAW.to(x, copy=copy, **options)
        gpu.transfer(place_of(x), target, non_blocking)
        with gpu.placing(target):
            return RAW.to(x, copy=True, **options)

    def numpy(x: Tensor, force: bool = False) -> Any:
        if x.is_cuda and not force:
            gpu.refuse("numpy() of a cuda tensor")
        return RAW.numpy(x.cpu(), force=force)

    def tolist(x: Tensor) -> Any:
        if x.is_cuda:
            gpu.wait("read")
        return RAW.tolist(x)

    def pin_memory(x: Tensor) -> Tensor:
        if x.is_cuda:
            gpu.refuse("pinning a cuda tensor")
        with gpu.placing("pinned"):
            return x if x.is_pinned() else x.clone()

    methods = {
        "to": to,
        "numpy": numpy,
        "tolist": tolist,
        "pin_memory": pin_memory,
        "cpu": lambda x: to(x, "cpu"),
        "cuda": lambda x, *_, non_blocking=False: to(x, own_device, non_blocking=non_blocking),
        "type_as": lambda x, other: to(x, other),
        "is_pinned": lambda x: place_of(x) == "pinned",
        "record_stream": lambda x, stream: None,
        "is_cuda": property(lambda x: place_of(x) == "gpu"),
        "is_cpu": property(lambda x: RAW.is_cpu.__get__(x) and not x.is_cuda),
        "device": property(lambda x: own_device if x.is_cuda else RAW.device.__get__(x)),
    }
    for name, method in methods.items():
        setattr(Tensor, name, method)

    resize = torch.UntypedStorage.resize_

    def counted_resize(storage: Any, size: int) -> Any:
        """FSDP frees and refills a storage by resizing it, which is no operation."""
        gpu.memory.resize(storage, size)
        gpu.check_capacity()
        return resize(storage, size)

    torch.UntypedStorage.resize_ = counted_resize  # type: ignore[assignment, method-assign]


def _patch_graphs(gpu: Gpu) -> None:
    class Pool:
        """Graphs that share one hold as much memory as the largest of them needs."""

        size = 0

        def nbytes(self) -> int:
            return self.size

    class Graph:
        recorder: Recorder
        pool: Pool
        is_ahead = True  # unlike CUDA's, this capture runs what it records, so the first replay has been done

        def replay(self) -> None:
            gpu.replays += 1
            if not self.is_ahead:
                with gpu.placing(None):
                    self.recorder.replay()
            self.is_ahead = False

    @contextlib.contextmanager
    def capture(graph: Graph, pool: Pool | None = None, **_: Any) -> Iterator[None]:
        gpu.wait("synchronize")
        gpu.thread.capturing = True
        try:
            with Recorder() as graph.recorder:
                yield
        finally:
            gpu.thread.capturing = False
        graph.pool = pool or Pool()
        graph.pool.size = max(graph.pool.size, graph.recorder.peak_bytes())
        gpu.memory.watch(graph.pool)
        gpu.check_capacity()

    vars(torch.cuda).update(CUDAGraph=Graph, graph=capture, graph_pool_handle=Pool)


def _patch_cuda(gpu: Gpu, own_device: torch.device) -> None:
    class Stream:
        """Also an event. All work is done at once and in order, so only the host's waits mean anything."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            pass

        def synchronize(self) -> None:
            gpu.wait("synchronize")

        def __getattr__(self, name: str) -> Callable[..., Any]:
            return Stream

    storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # those whose address is known

    def data_ptr(x: Tensor) -> int:
        if (storage := find_storage(x)) is not None:
            storages[storage.data_ptr()] = storage
        return RAW.data_ptr(x)

    def register(address: int, size: int, flags: int) -> int:
        """Pins the storage that holds these bytes, without the rounding of torch's allocator."""
        (storage,) = (each for start, each in storages.items() if start <= address <= start + each.nbytes() - size)
        storage.place = "pinned"
        gpu.pinned.watch(storage, rounded=False)
        return 0

    Tensor.data_ptr = data_ptr  # type: ignore[assignment, method-assign]
    constants = {
        "cudart": types.SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=lambda address: 0),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("init", "set_device", "empty_cache", "manual_seed_all", "set_per_process_memory_fraction")),
        **dict.fromkeys(("device", "stream"), contextlib.nullcontext()),
        "device_count": 8,
        "current_device": own_device.index,
        "current_stream": Stream(),
        "get_device_name": "Pretend H100",
        "get_device_capability": (9, 0),
        "get_rng_state": torch.get_rng_state(),
        "set_rng_state": None,
    }
    answers: dict[str, Any] = {name: lambda *_, value=value, **__: value for name, value in constants.items()}
    answers |= {
        "Stream": Stream,
        "Event": Stream,
        "synchronize": lambda *_: gpu.wait("synchronize"),
        "is_current_stream_capturing": lambda: gpu.thread.capturing,
        "mem_get_info": lambda *_: (gpu.capacity - gpu.memory.alive, gpu.capacity),
        "memory_allocated": lambda *_: gpu.memory.alive,
        "max_memory_allocated": lambda *_: gpu.memory.peak,
        "reset_peak_memory_stats": lambda *_: setattr(gpu.memory, "peak", gpu.memory.alive),
    }
    vars(torch.cuda).update(answers)
    torch.accelerator.current_stream = answers["current_stream"]


def _patch_libraries(gpu: Gpu) -> None:
    """Keeps the parts of torch that would go to a real GPU behind Python's back on the CPU."""
    join, finish, fused = dist.init_process_group, dist.Work.wait, torch._fused_adamw_
    start_thread = vars(threading.Thread)["_bootstrap_inner"]

    def fused_adamw(*args: Any, grad_scale: Tensor | None = None, **options: Any) -> None:
        """Its caller has moved the scale to the device that C++ reports, which is the CPU."""
        fused(*args, grad_scale=grad_scale if grad_scale is None else gpu.mark(grad_scale, None), **options)

    def finish_collective(work: Any, *timeout: Any) -> bool:
        """gloo copies out of buffers of its own here, which NCCL does not."""
        with gpu.placing(None):
            return finish(work, *timeout)

    def strict_thread(thread: threading.Thread) -> None:
        with Strict(gpu):
            start_thread(thread)

    vars(torch)["compile"] = lambda function=None, **_: function or (lambda decorated: decorated)
    vars(dist)["init_process_group"] = lambda backend, **options: join("gloo", **options)
    vars(torch.onnx)["export"] = mock.patch("torch.cuda.is_available", lambda: False)(torch.onnx.export)
    vars(torch)["_fused_adamw_"] = fused_adamw
    dist.Work.wait = finish_collective  # type: ignore[assignment, method-assign]
    threading.Thread._bootstrap_inner = strict_thread  # type: ignore[attr-defined]


@contextlib.contextmanager
def pretend_gpu(gib: float = DEFAULT_GIB) -> Iterator[Gpu]:
    """Runs the block as if on a GPU of `gib`, and fails at its end if anything was refused. Once in a process."""
    gpu = Gpu(gib * 2**30)
    own_device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    _patch_factories(gpu, own_device)
    _patch_tensors(gpu, own_device)
    _patch_graphs(gpu)
    _patch_cuda(gpu, own_device)
    _patch_libraries(gpu)
    with Strict(gpu):
        yield gpu
    if gpu.faults:
        raise RuntimeError(f"CUDA would have refused: {'; '.join(gpu.faults)}")


def describe(record: Record) -> list[str]:
    lines = [f"{count:,} waits: {where}" for where, count in record.waits.most_common()]
    for call, count in record.attention.most_common():
        mask = "masked" if call.masked else "unmasked"
        lines.append(f"{count:,} attentions: {call.keys} {mask} keys in {call.dtype} at {call.caller}")
    peaks = f"{record.gpu_bytes:,} bytes on the GPU and {record.pinned_bytes:,} pinned"
    return [*lines, f"{record.replays:,} graph replays; at most {peaks}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gib", type=float, default=DEFAULT_GIB, help="the GPU's memory")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script and its flags")
    flags = parser.parse_args()
    if not flags.command:
        parser.error("name the script to run")
    sys.argv = flags.command
    with pretend_gpu(flags.gib) as gpu:
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        finally:
            for line in describe(gpu.take_record()) if os.environ.get("RANK", "0") == "0" else ():
                print(f"pretend-gpu: {line}", file=sys.stderr)


if __name__ == "__main__":
    main()
