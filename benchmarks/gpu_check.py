"""The GPU tests and benchmarks: offline, on random weights, planned for 10 minutes on an 80 GB GPU, 16 cores.

    python -m benchmarks.gpu_check [--report FILE] [--only PART ...]

All parts compile and warm up together. Then each benchmark has the GPU to itself, in turn.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import queue
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import Turn, show

PARTS = {
    "tests": "gpu_check.run_tests",
    "sdxl": "sdxl_one_device.measure",
    "sdxl-compiled-peer": "sdxl_one_device.measure_compiled_peer",
    "prep": "prep_speed.measure_gpu",
    "train": "dit_step.measure",
    "dit": "dit_sampling.measure",
    "joyai": "joyai_one_device.measure",  # last, since it needs the memory that the others hold while they wait
}


def run_tests(turn: Turn) -> dict[str, Any]:
    command = [sys.executable, *"-m pytest -v -n 7 --dist worksteal --tb=short -rfEs tests/test_gpu.py".split()]  # noqa: SIM905
    lines = []
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True) as tests:
        for line in tests.stdout or ():  # as they come, so that a check that is cut off still names its failures
            print(line, end="", flush=True)
            lines.append(line.strip())
    if tests.returncode:
        raise RuntimeError([line for line in lines if line.startswith(("FAILED", "ERROR"))] or lines[-1:])
    return {"summary": lines[-1].strip("= "), "skipped": [line for line in lines if line.startswith("SKIP")]}


def run_part(name: str, ready: Any, go: Any, results: Any) -> None:
    @contextlib.contextmanager
    def turn() -> Iterator[None]:
        ready.set()
        go.wait()
        yield

    module, function = PARTS[name].split(".")
    try:
        results.put(getattr(importlib.import_module(f"benchmarks.{module}"), function)(turn))
    except Exception:
        results.put({"failed": traceback.format_exc()})
    ready.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("out/gpu-check.json"))
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: the GPU check needs a CUDA device, and PyTorch sees none")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", DIFFUSERS_VERBOSITY="error")
    context, began = multiprocessing.get_context("spawn"), time.monotonic()
    report: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "cores": os.cpu_count()}
    parts = {name: (context.Event(), context.Event(), context.Queue()) for name in PARTS if name in args.only}
    processes = {name: context.Process(target=run_part, args=(name, *part)) for name, part in parts.items()}
    for process in processes.values():
        process.start()
    for name, (ready, _, _) in parts.items():
        while processes[name].is_alive() and not ready.wait(1):
            pass
        print(f"{name} is ready after {time.monotonic() - began:.0f} s", flush=True)
    args.report.parent.mkdir(parents=True, exist_ok=True)
    for name, (_, go, results) in parts.items():
        go.set()
        while name not in report:
            alive = processes[name].is_alive()
            try:
                report[name] = results.get(timeout=1)
            except queue.Empty:
                report |= {} if alive else {name: {"failed": f"exit status {processes[name].exitcode}"}}
        processes[name].join()  # its memory must be free before the next turn
        report["seconds"] = time.monotonic() - began
        args.report.write_text(json.dumps(report, indent=1) + "\n")
    show(report)
    if failed := [name for name in parts if "failed" in report[name]]:
        sys.exit(f"error: {', '.join(failed)} failed: see {args.report}")


if __name__ == "__main__":
    main()
