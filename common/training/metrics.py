"""What a training run reports: metrics.jsonl, and a GPU's utilisation and memory."""

import json
import math
import resource
from collections.abc import Mapping
from pathlib import Path

import torch

from ..console import is_main, warn
from ..files import atomic, not_ours, own_line

METRICS_FILE = "metrics.jsonl"
OWN_KEYS = ("step", "loss", "lr", "grad_norm", "samples_per_second")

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


def _is_torn(line: bytes) -> bool:
    """Returns whether this is the start of a line of ours, at which a run was killed."""
    return not line.endswith((b"\n", b"}")) and b'{"step": '.startswith(line[:9])


def check_metrics_file(path: Path) -> None:
    """Refuses a file that another tool began."""
    if path.exists():
        with open(path, "rb") as file:
            first = file.readline()
        if not (_is_torn(first) or own_line(first, OWN_KEYS)):
            raise not_ours(path)


class MetricsFile:
    """One JSON line a step, from rank 0. Our torn lines and those after `step` are dropped, and others' lines stay."""

    def __init__(self, path: Path, step: int) -> None:
        self.path = path
        self._last_start = 0
        self._working = is_main()
        if self._working:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            with atomic(path) as draft, open(draft, "wb") as kept, open(path, "rb") as earlier:
                for line in earlier:
                    if not _is_torn(line) and own_line(line, OWN_KEYS).get("step", 0) <= step:
                        kept.write(line.removesuffix(b"\n") + b"\n")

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
