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


def interleave(function: Callable[[T], Iterator[U]], items: Iterable[T], workers: int, window: int) -> Iterator[U]:
    """All that each `function(item)` yields, computed on `workers` threads.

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
