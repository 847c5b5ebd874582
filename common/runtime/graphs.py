"""CUDA-graph replay of a denoiser, for both samplers."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import UserError, one_line

KEPT, KEPT_BYTES = 8, 128 << 20  # graphs, and their inputs. A memory plan's slack has room for those.
Replay = Callable[[], object]
Capture = Callable[[Callable[[], Tensor]], tuple[Replay, Tensor]]


class CudaCapture:
    """A recorder of CUDA graphs."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()  # graphs run one at a time, so they share their memory

    def __call__(self, function: Callable[[], Tensor]) -> tuple[Replay, Tensor]:
        """Captures a function and runs it once. Returns what replays it, and the tensor that each replay fills."""
        graph = torch.cuda.CUDAGraph()
        # The capture is thread-local, since NCCL's watchdog polls events from its own thread and would void it.
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            output = function()
        graph.replay()
        return graph.replay, output


def default_capture(device: torch.device, enabled: bool = True) -> Capture | None:
    return CudaCapture() if enabled and device.type == "cuda" else None


class Graphed:
    """A function of tensors that is replayed from CUDA graphs, with one graph for each set of shapes and options.

    It is called as `function(*tensors, **options)`, where an argument may also be a container of tensors.
    The first call runs eagerly, which picks kernels, connects NCCL peers and creates any persistent buffers. The
    second is captured and later ones replay it. Each call runs the function exactly once, so it may keep state
    in tensors that it updates in place. It must not read from the device, and all ranks must call alike.
    """

    def __init__(self, function: Callable[..., Tensor], capture: Capture | None, is_bounded: bool = False) -> None:
        """is_bounded: only the graphs that were used last are kept."""
        self.function, self.capture, self._is_bounded = function, capture, is_bounded
        self._seen: set[Hashable] = set()
        self.graphs: dict[Hashable, tuple[list[object], Replay, Tensor]] = {}

    @torch.no_grad()
    def __call__(self, *tensors: object, **options: object) -> Tensor:
        options = dict(sorted(options.items()))
        leaves = tree_leaves((tensors, options))
        key = (*options, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves))
        if self.capture is None or key not in self._seen:
            self._seen.add(key)
            return self.function(*tensors, **options)
        if key in self.graphs:
            inputs, replay, output = self.graphs[key] = self.graphs.pop(key)  # it is now the last
            for static, leaf in zip(inputs, leaves):
                if isinstance(static, Tensor):
                    static.copy_(leaf)
            replay()
        else:
            self._make_room()
            tensors, options = tree_map_only(Tensor, Tensor.clone, (tensors, options))
            try:
                replay, output = self.capture(lambda: self.function(*tensors, **options))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise UserError(f"CUDA graph capture failed: run with --no-cuda-graph [{one_line(error)}]") from error
            self.graphs[key] = tree_leaves((tensors, options)), replay, output
        return output.clone()  # the next replay overwrites it

    def _make_room(self) -> None:
        """Frees the oldest graphs. They share their working memory, but each has its own inputs."""
        while self._is_bounded and self.graphs:
            older = [leaf for inputs, _, _ in list(self.graphs.values())[:-1] for leaf in inputs]
            if len(self.graphs) < KEPT and sum(x.nbytes for x in older if isinstance(x, Tensor)) <= KEPT_BYTES:
                return
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            del self.graphs[next(iter(self.graphs))]

    def close(self) -> None:
        """Frees the graphs. Call it before the process group ends, or NCCL waits for ever on their kernels."""
        if self.graphs and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.graphs.clear()
