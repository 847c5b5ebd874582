"""Work in the background: in threads, with a bound on how far ahead, and in processes, which share no lock."""

import collections
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")


def prefetch(items: Iterable[T], ahead: int) -> Iterator[T]:
    """Yields `items`, of which a thread makes up to `ahead` before they are asked for."""
    source, end = iter(items), object()
    pool = ThreadPoolExecutor(1)
    try:
        waiting: collections.deque[Future[Any]] = collections.deque()
        while True:
            waiting.extend(pool.submit(next, source, end) for _ in range(ahead + 1 - len(waiting)))
            if (item := waiting.popleft().result()) is end:
                return
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def interleave(function: Callable[[T], Iterator[U]], items: Iterable[T], workers: int, window: int) -> Iterator[U]:
    """Yields all that each `function(item)` yields, computed on `workers` threads.

    `window` generators take turns of two values, so an hour of video needs no more memory than a minute. The
    order depends on `window` and not on `workers`; generators of one value keep the order of `items`.
    """

    def turn(generator: Iterator[U]) -> tuple[list[U], Iterator[U]]:
        return list(itertools.islice(generator, 2)), generator

    generators = map(function, items)
    pool = ThreadPoolExecutor(workers)
    try:
        waiting = collections.deque(pool.submit(turn, g) for g in itertools.islice(generators, window))
        while waiting:
            values, generator = waiting.popleft().result()
            if (following := generator if len(values) == 2 else next(generators, None)) is not None:
                waiting.append(pool.submit(turn, following))
            yield from values
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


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


_generators: dict[int, Iterator[object]] = {}  # the generators that `Workers.iterate` has started in this process


def _start(number: int, function: Callable[..., Iterator[object]], *args: object) -> None:
    _generators[number] = function(*args)


def _advance(number: int) -> list[Any]:
    """Returns a list of the generator's next value, or an empty list at its end."""
    generator = _generators.pop(number)
    values = list(itertools.islice(generator, 1))
    if values:
        _generators[number] = generator
    return values


@dataclass(eq=False)
class _Worker:
    connection: Connection
    process: BaseProcess
    busy: bool = False
    generators: int = 0


class Workers:
    """A pool of `count` forked processes, which any thread may call. Make it before threads or CUDA are started.

    Each has a pipe of its own. ProcessPoolExecutor's share one, so it hangs if one is killed in mid-answer, and
    it can't abandon a call. With a count of 0, or where this process can't fork, a call runs in the caller's thread.
    """

    def __init__(self, count: int) -> None:
        self._workers: list[_Worker] = []
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        for _ in range(count if sys.platform == "linux" and not multiprocessing.current_process().daemon else 0):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self._workers.append(_Worker(ours, process))

    def _ask(self, among: list[_Worker], function: Callable[..., T], *args: object) -> T:
        with self._changed:
            worker = self._changed.wait_for(lambda: next((each for each in among if not each.busy), None))
            assert worker
            worker.busy = True
        try:
            worker.connection.send((function, args))
            value, error = worker.connection.recv()
        except (EOFError, OSError):
            worker.process.join(1)
            raise ChildProcessError(f"a worker process died with status {worker.process.exitcode}") from None
        finally:
            with self._changed:
                worker.busy = False
                self._changed.notify_all()
        if error:
            raise error
        return value

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Runs `function(*args)` in an idle process. Raises its error, or ChildProcessError if the process dies."""
        return self._ask(self._workers, function, *args) if self._workers else function(*args)

    def iterate(self, function: Callable[..., Iterator[T]], *args: object) -> Iterator[T]:
        """Yields what `function(*args)` yields. The generator stays in one process, which is free between values.

        The first of several processes is left to `call`, so that a long call holds no generator up.
        """
        if not self._workers:
            yield from function(*args)
            return
        with self._changed:
            number = next(self._numbers)
            worker = min(self._workers[1:] or self._workers, key=lambda each: each.generators)
            worker.generators += 1
        try:
            self._ask([worker], _start, number, function, *args)
            while values := self._ask([worker], _advance, number):
                yield values.pop()
        finally:
            with self._changed:
                worker.generators -= 1

    def close(self) -> None:
        """Ends the processes at once, and with them the calls in progress."""
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.process.join()
