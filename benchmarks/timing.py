"""Timing rivals in turns, so that a drifting machine treats them alike."""

import contextlib
import gc
import json
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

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


def release() -> None:
    """Frees what the last rival held on the GPU, and forgets its peak."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def show(results: Any) -> None:
    print(json.dumps(json.loads(json.dumps(results), parse_float=lambda x: float(f"{float(x):.4g}")), indent=1))
