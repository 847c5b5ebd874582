"""What a training run reports: metrics.jsonl, and a GPU's utilisation and memory."""

import json
import math
import resource
from collections.abc import Mapping
from pathlib import Path

import torch

from ..console import is_main, warn
from ..files import atomic

# Dense bf16 TFLOP/s from NVIDIA's datasheets. The first name found in the GPU's own decides.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops * 1e12 for known, tflops in PEAK_TFLOPS.items() if known in name), None)


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _step_of(line: bytes) -> float:
    """Infinite for a line that a killed run tore."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, TypeError, KeyError):
        return math.inf


class MetricsFile:
    """One JSON line a step, from rank 0. Torn lines, and those after `step`, are dropped."""

    def __init__(self, path: Path, step: int) -> None:
        self.path = path
        self._last_start = 0
        self._working = is_main()
        if self._working:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            with atomic(path) as draft, open(draft, "wb") as kept, open(path, "rb") as earlier:
                kept.writelines(line for line in earlier if _step_of(line) <= step)

    def write(self, values: Mapping[str, float]) -> None:
        self._append(values, replace=False)

    def replace_last(self, values: Mapping[str, float]) -> None:
        self._append(values, replace=True)

    def _append(self, values: Mapping[str, float], replace: bool) -> None:
        if not self._working:
            return
        line = json.dumps({name: value if math.isfinite(value) else None for name, value in values.items()})  # no NaN
        try:
            with open(self.path, "a") as file:
                if replace:
                    file.truncate(self._last_start)
                else:
                    self._last_start = file.tell()
                print(line, file=file)
        except OSError as error:  # the next checkpoint may still succeed
            warn(f"{self.path} gets no more lines: {error}")
            self._working = False
