"""Timing rivals in turns, so that a drifting machine treats them alike."""

import contextlib
import functools
import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from common.runtime import ranks
from testbed.local_ranks import CONTEXT, start_ranks

# Entered between a benchmark's warm-up and its timing. gpu_check.py uses it to give each the GPU alone.
Turn = Callable[[], contextlib.AbstractContextManager[Any]]


def race(
    rivals: Mapping[str, Callable[[], object]], rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """The median seconds of each."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, rival in rivals.items():
            began = clock()
            rival()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            seconds[name].append(clock() - began)
    return {name: statistics.median(values) for name, values in seconds.items()}


def _serve(make: Callable[..., Mapping[str, Callable[[], object]]], argument: object, pipes: list[Any]) -> None:
    """Is one rank. It says what it can do, and then does what its pipe names."""
    with ranks.launch("cpu") as world:
        works, pipe = make(argument, world), pipes[world.rank]
        pipe.send(list(works))
        for name in iter(pipe.recv, None):
            pipe.send(works[name]())


def _ask(pipes: list[Any], results: Any, name: str | None) -> Any:
    try:
        for pipe in pipes if name else ():
            pipe.send(name)
        return [pipe.recv() for pipe in pipes][0]  # noqa: RUF015
    except (EOFError, ConnectionError):
        raise RuntimeError(f"a rank failed:\n{results.get(timeout=10)[-1]}") from None


@contextlib.contextmanager
def on_one_and_two(make: Callable[..., Any], argument: object) -> Iterator[dict[str, Callable[[], Any]]]:
    """Starts one rank and a pair. Yields what has them do each work of `make(argument, world)`, as "NAME on 2"."""
    rivals: dict[str, Callable[[], Any]] = {}
    processes = []
    try:
        for count in (1, 2):
            mine, theirs = zip(*(CONTEXT.Pipe() for _ in range(count)))
            started, results = start_ranks(count, _serve, make, argument, theirs)
            processes += started
            for pipe in theirs:
                pipe.close()  # so that a rank's death ends the wait for it
            ask = functools.partial(_ask, list(mine), results)
            rivals |= {f"{name} on {count}": functools.partial(ask, name) for name in ask(None)}
        yield rivals
    finally:
        for process in processes:
            process.kill()


def release() -> None:
    """Frees what the last rival held on the GPU, and forgets its peak."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def show(results: Any) -> None:
    print(json.dumps(json.loads(json.dumps(results), parse_float=lambda x: float(f"{float(x):.4g}")), indent=1))
