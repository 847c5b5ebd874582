"""What a pipeline keeps between calls and must free in order: its CUDA graphs, and then its ranks."""

import atexit
import contextlib
import copy
from typing import Any, Self

from ..runtime.graphs import default_capture
from ..runtime.ranks import World
from .denoiser import Denoiser, Options


class Lifetime:
    stock: Any
    world: World
    options: Options

    def _begin(self) -> None:
        self._denoisers: dict[tuple[Any, ...], Denoiser] = {}
        self._resources = contextlib.ExitStack()
        self.capture = default_capture(self.world.device, self.options.cuda_graph)
        atexit.register(self._release_graphs)

    def _share(self) -> None:
        """For a shallow copy, which has graphs and assigned parts of its own, and leaves the ranks to the original."""
        self.stock = copy.copy(self.stock)
        self._begin()

    def _release_graphs(self) -> None:
        while self._denoisers:
            self._denoisers.popitem()[1].model.close()
            if not self._denoisers and self.world.device.type == "cuda":  # a memory pool ends with its last graph
                self.capture = default_capture(self.world.device, self.options.cuda_graph)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        if failure[0] is None or self.world.size == 1:  # after a failure the GPU may be waiting for a peer
            self._release_graphs()
        atexit.unregister(self._release_graphs)
        self._resources.__exit__(*failure)

    def close(self) -> None:
        """Frees the graphs, and then the process group if `from_pretrained` made it. The other order hangs."""
        self.__exit__(None, None, None)
