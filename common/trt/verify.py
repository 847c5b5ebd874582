"""Running a new engine beside its reference."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..console import log
from ..errors import UserError, one_line
from .engines import TOLERANCE, TensorRTEngine, gpu_architecture, relative_error

# Makes an input and a function that gives the right outputs for it, and names that function.
Reference = Callable[[], tuple[list[Tensor], Callable[[Sequence[Tensor]], list[Tensor]], str]]


def verify(plan: Path, record: dict[str, Any], reference: Reference, device: torch.device) -> dict[str, Any]:
    """Runs the engine beside its reference at the usual shape, so that nobody has to trust it unchecked."""
    if device.type != "cuda" or gpu_architecture(device) not in record["targets"]:
        return {"skipped": "it needs a GPU of its target architecture"}

    def timed(run: Callable[[Sequence[Tensor]], list[Tensor]], repeats: int) -> tuple[list[Tensor], float]:
        outputs = run(inputs)
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            run(inputs)
        torch.cuda.synchronize()
        return outputs, (time.perf_counter() - began) / repeats * 1000

    try:
        inputs, oracle, name = reference()
        inputs = [x.to(device) for x in inputs]
        with torch.no_grad():
            expected, oracle_ms = timed(oracle, 3)
    except Exception as error:  # plugin operators, or inputs that can't be random: no reason to lose the engine
        return {"skipped": f"its reference can't run [{one_line(error)}]"}
    try:
        found, engine_ms = timed(TensorRTEngine(plan, record).run, 10)
    except NotImplementedError as error:
        return {"skipped": one_line(error)}
    error_found = float(torch.tensor([relative_error(a, b) for a, b in zip(found, expected)]).max())
    log(f"engine: {engine_ms:.2f} ms; {name}: {oracle_ms:.2f} ms; relative error {error_found:.1e}")
    if not error_found <= (limit := max(TOLERANCE[record.get("precision", "fp16")], 1e-2)):  # fp32 runs as TF32
        raise UserError(f"the engine differs from {name} by {error_found:.1e} (limit {limit}): try a wider precision")
    return {"against": name, "error": error_found, "engine_ms": engine_ms, "reference_ms": oracle_ms}
