"""CUDA-graph replay of a denoiser, for both samplers."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import UserError, one_line

Replay = Callable[[], object]
Capture = Callable[[Callable[[], Tensor]], tuple[Replay, Tensor]]


class CudaCapture:
    """Records a function, runs it once, and returns what repeats it and the tensor that it fills."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()  # graphs run one at a time, so they share their memory

    def __call__(self, function: Callable[[], Tensor]) -> tuple[Replay, Tensor]:
        graph = torch.cuda.CUDAGraph()
        # thread_local: NCCL's watchdog polls events from its own thread, which would void a global capture.
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            output = function()
        graph.replay()
        return graph.replay, output


def default_capture(device: torch.device, enabled: bool = True) -> Capture | None:
    return CudaCapture() if enabled and device.type == "cuda" else None


class Graphed:
    """`function(*tensors, **options)`, with one graph for each set of shapes and options. An argument may hold tensors.

    The first call runs eagerly, which picks kernels, connects NCCL peers and creates any lasting buffers. The
    second is captured and later ones replay it. Each call runs the function exactly once, so it may keep state
    in tensors that it updates in place. It must not read from the device, and all ranks must call alike.
    """

    def __init__(self, function: Callable[..., Tensor], capture: Capture | None) -> None:
        self.function, self.capture = function, capture
        self._seen: set[Hashable] = set()
        self.graphs: dict[Hashable, tuple[list[Any], Replay, Tensor]] = {}

    @torch.no_grad()
    def __call__(self, *tensors: Any, **options: Any) -> Tensor:
        options = dict(sorted(options.items()))
        leaves = tree_leaves((tensors, options))
        key = (*options, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves))
        if self.capture is None or key not in self._seen:
            self._seen.add(key)
            return self.function(*tensors, **options)
        if key in self.graphs:
            inputs, replay, output = self.graphs[key]
            for static, leaf in zip(inputs, leaves):
                if isinstance(static, Tensor):
                    static.copy_(leaf)
            replay()
        else:
            tensors, options = tree_map_only(Tensor, Tensor.clone, (tensors, options))
            try:
                replay, output = self.capture(lambda: self.function(*tensors, **options))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise UserError(f"CUDA graph capture failed: run with --no-cuda-graph [{one_line(error)}]") from error
            self.graphs[key] = tree_leaves((tensors, options)), replay, output
        return output.clone()  # the next replay overwrites it

    def close(self) -> None:
        """Call this before the process group ends: NCCL waits for ever on a graph that holds its kernels."""
        if self.graphs and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.graphs.clear()
