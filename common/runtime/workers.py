"""Calls that run in other processes, so that they don't queue for the interpreter lock of the one that feeds a GPU."""

import gc
import multiprocessing
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

T = TypeVar("T")


def _serve(connection: Connection) -> None:
    def follow_the_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    gc.freeze()  # a collection would copy the pages that are shared with the parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_the_parent, daemon=True).start()
    while True:
        function, args = connection.recv()
        try:
            answer = function(*args), None
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer = None, error  # type: ignore[assignment]
        connection.send(answer)


class Workers:
    """`count` forked processes, which any thread may call. Make them before threads or CUDA are started.

    Each has a pipe of its own. ProcessPoolExecutor's share one, so it hangs if one is killed in mid-answer, and
    it can't abandon a call. With a count of 0, or where this process can't fork, a call runs in its own thread.
    """

    def __init__(self, count: int) -> None:
        self._processes: list[Any] = []
        self._idle: queue.SimpleQueue[tuple[Connection, Any]] = queue.SimpleQueue()
        for _ in range(count if sys.platform == "linux" and not multiprocessing.current_process().daemon else 0):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._idle.put((ours, process))

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """`function(*args)` in an idle process. Raises what it raises, or ChildProcessError if the process dies."""
        if not self._processes:
            return function(*args)
        connection, process = worker = self._idle.get()
        try:
            connection.send((function, args))
            value, error = connection.recv()
        except (EOFError, OSError):
            process.join(1)
            raise ChildProcessError(f"a worker process died with status {process.exitcode}") from None
        finally:
            self._idle.put(worker)
        if error:
            raise error
        return value

    def close(self) -> None:
        """Ends the processes at once, and with them the calls in progress."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
