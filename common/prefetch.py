"""Running the next piece of work in the background, with a bound on how far ahead."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")


def prefetch(items: Iterable[T], ahead: int) -> Iterator[T]:
    """`items`, of which a thread makes up to `ahead` before they are asked for."""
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


def parallel_chain(function: Callable[[T], Iterator[U]], items: Iterable[T], workers: int) -> Iterator[U]:
    """All that `function(item)` yields, in order, computed on `workers` threads.

    A generator runs a few values at a time, so an hour of video needs no more memory than a minute.
    """
    burst = 4

    def advance(generator: Iterator[U]) -> tuple[list[U], Iterator[U]]:
        return list(itertools.islice(generator, burst)), generator

    generators = map(function, items)
    pool = ThreadPoolExecutor(workers)
    try:
        waiting = collections.deque(pool.submit(advance, g) for g in itertools.islice(generators, 4 * workers))
        while waiting:
            values, generator = waiting.popleft().result()
            if len(values) == burst:
                waiting.appendleft(pool.submit(advance, generator))
            elif (following := next(generators, None)) is not None:
                waiting.append(pool.submit(advance, following))
            yield from values
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
