"""CUDA-graph semantics on a CPU: operations are recorded once and replayed into the same tensors, without Python.

`pretend_gpu` makes its graphs of this. `capture` serves tests that stay on the CPU, in their own process.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.runtime.counting import Tally, storages

ILLEGAL = (
    torch.ops.aten._local_scalar_dense.default,
    torch.ops.aten.lift_fresh.default,
    torch.ops.aten.nonzero.default,
)


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tape: list[tuple[Any, ...]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in ILLEGAL:
            raise RuntimeError(f"{func} is not permitted while capturing")
        result = func(*args, **kwargs or {})
        self.tape.append((func, args, kwargs or {}, result))
        return result

    def replay(self) -> None:
        travelling = []
        for func, args, kwargs, recorded in self.tape:
            if func.namespace == "c10d":  # waits are not operations, so collectives end before the next arithmetic
                travelling.append(tree_leaves(func(*args, **kwargs))[-1])
                continue
            while travelling:
                torch.distributed.Work.unbox(travelling.pop()).wait()
            for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs))):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        for work in travelling:
            torch.distributed.Work.unbox(work).wait()

    def peak_bytes(self) -> int:
        """Returns the memory that a graph would reserve, which frees each result after its last use."""
        last_use = {storage: i for i, (_, *used) in enumerate(self.tape) for storage in storages(used)}
        tally = Tally()
        for i, (_, args, kwargs, result) in enumerate(self.tape):
            for storage in storages(result) - storages((args, kwargs)):
                tally.watch(storage)
            for storage in storages((args, kwargs, result)):
                if last_use[storage] == i:
                    tally.resize(storage, 0)
        return tally.peak


def capture(function: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
    with Recorder() as recorder:
        output = function()
    return recorder.replay, output
