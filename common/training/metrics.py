"""What a training run reports: metrics.jsonl, and a GPU's utilisation and memory."""

import json
import math
import resource
from collections.abc import Mapping
from pathlib import Path

import torch

from ..console import is_main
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


class MetricsFile:
    """One JSON line a step, from rank 0. Lines after `step`, from a run that was killed, are dropped."""

    def __init__(self, path: Path, step: int) -> None:
        self.path = path
        if is_main():
            with atomic(path) as draft, open(draft, "w") as kept:
                for line in path.read_text(errors="replace").splitlines(keepends=True) if path.exists() else ():
                    if line.startswith("{") and line.endswith("}\n") and json.loads(line)["step"] <= step:
                        kept.write(line)

    def write(self, values: Mapping[str, float]) -> None:
        if is_main():
            with open(self.path, "a") as file:  # NaN is not JSON
                print(json.dumps({k: v if math.isfinite(v) else None for k, v in values.items()}), file=file)
