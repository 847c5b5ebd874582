"""Previews and trackers, which must never end a run or hold it up."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..console import is_main, warn
from ..errors import UserError, one_line
from ..models.settings import DEFAULT_FPS
from ..sample_logger import SampleLogger

BACKLOG = 10_000  # reports that may wait for a tracker
UPLOAD_SECONDS = 120  # that a tracker gets at the end of a run
HURRIED_SECONDS = 3  # and when the run was told to stop


class Reporter(SampleLogger):
    """Writes the files itself, and leaves the trackers to a thread: their services die with a job's signals."""

    def __init__(self, out: Path, trackers: Sequence[str], fps: float = DEFAULT_FPS) -> None:
        super().__init__(out, fps=fps)
        self.hurried = False
        self._calls_to_make: queue.Queue[Callable[[SampleLogger], object]] = queue.Queue(BACKLOG)
        self._done = threading.Event()
        if not (trackers and is_main()):
            self._done.set()
            return
        try:
            tracked = SampleLogger(out, trackers=trackers, fps=fps)
        except UserError:  # not installed, which is better known now than after the run
            raise
        except Exception as error:
            self._give_up(one_line(error))
            return
        threading.Thread(target=self._serve, args=(tracked,), daemon=True).start()

    def _give_up(self, cause: str) -> None:
        warn(f"--tracker gets no more reports; metrics.jsonl has them all [{cause}]")
        self._done.set()

    def _serve(self, tracked: SampleLogger) -> None:
        while not self._done.is_set():
            try:
                self._calls_to_make.get()(tracked)
            except Exception as error:
                self._give_up(one_line(error))

    def _send(self, call: Callable[[SampleLogger], object]) -> None:
        if self._done.is_set():
            return
        try:
            self._calls_to_make.put_nowait(call)
        except queue.Full:
            self._give_up("it does not answer")

    def log(self, *args: Any, **kwargs: Any) -> Path | None:
        path = super().log(*args, **kwargs)
        self._send(lambda tracked: tracked.log(*args, **kwargs))
        return path

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self._send(lambda tracked: tracked.scalars(values, step))

    def close(self) -> None:
        self._send(SampleLogger.close)
        self._send(lambda _: self._done.set())
        if not self._done.wait(HURRIED_SECONDS if self.hurried else UPLOAD_SECONDS):
            self._give_up("it does not answer")
