"""The GPU tests and benchmarks: offline, on random weights, for an 80 GB GPU, 16 cores and 30 GB of free disk.

    python -m benchmarks.gpu_check [--report FILE] [--only PART ...]

All parts compile and warm up together. Then each benchmark has the GPU to itself, in turn. The report is written
after every test and part, so a check that is cut off keeps what it has found, and --only runs the rest.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import show
from testbed.check_parts import Seat, run_parts, run_tests

PARTS = {
    "tests": "benchmarks.gpu_check:gpu_tests",
    "sdxl": "benchmarks.sdxl_one_device:measure",
    "sdxl-compiled-peer": "benchmarks.sdxl_one_device:measure_compiled_peer",
    "prep": "benchmarks.prep_speed:measure_gpu",
    "train": "benchmarks.dit_step:measure",
    "dit": "benchmarks.dit_sampling:measure",
    # These come last, since they need the memory that the others hold while they wait.
    "flux": "benchmarks.flux_one_device:measure",
    "joyai": "benchmarks.joyai_one_device:measure",
    "pictures": "benchmarks.family_step:measure",
    "lora-step": "benchmarks.lora_step:measure",
    "small-gpu": "benchmarks.small_gpu:measure",
}


def gpu_tests(seat: Seat) -> dict[str, Any]:
    return run_tests(seat, ["-n", "7", "--dist", "worksteal", str(Path(__file__).parents[1] / "tests/test_gpu.py")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("out/gpu-check.json"))
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: the GPU check needs a CUDA device, and PyTorch sees none")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", DIFFUSERS_VERBOSITY="error")
    args.report.parent.mkdir(parents=True, exist_ok=True)
    parts = {name: function for name, function in PARTS.items() if name in args.only}
    header = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cores": os.cpu_count()}
    report = run_parts(parts, args.report, header)
    show(report)
    if failed := [name for name in parts if "failed" in report[name]]:
        sys.exit(f"error: {', '.join(failed)} failed: see {args.report}")


if __name__ == "__main__":
    main()
