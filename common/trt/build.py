"""Building a strongly typed engine from an ONNX file, with TensorRT 10, 11 or TensorRT-RTX, and checking it."""

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..console import log, progress
from ..errors import UserError, one_line
from ..files import atomic
from .engine import TOLERANCE, TensorRTEngine, gpu_architecture, import_tensorrt, make_logger, relative_error, start
from .ranges import POINTS

# Only the kind of error is matched: the size that TensorRT-RTX reports is the limit plus the weights, not the need.
WORKSPACE_ERROR = re.compile("workspace|insufficient memory|OutOfMemory", re.IGNORECASE)

Runner = Callable[[Sequence[Tensor]], list[Tensor]]
# A reference returns example inputs, a function that gives the right outputs for them, and that function's name.
Reference = Callable[[], tuple[list[Tensor], Runner, str]]


def _monitor(trt: Any, bar: Any) -> Any:
    class Monitor(trt.IProgressMonitor):
        """A progress monitor that shows the build's outermost phase on the bar."""

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.phase = ""

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            if not parent:
                self.phase, bar.total, bar.n = name, steps, 0

        def step_complete(self, name: str, step: int) -> bool:
            bar.update(step + 1 - bar.n if name == self.phase else 0)
            return True

        def phase_finish(self, name: str) -> None:
            pass

    return Monitor()


class Builder:
    """A TensorRT builder for this machine's GPU, or a TensorRT-RTX one for the `targets`."""

    def __init__(self, device: torch.device, targets: Sequence[str], workspace_gib: float, opt_level: int) -> None:
        gpu = device.type == "cuda"
        self.trt = trt = import_tensorrt(None if gpu and not targets else "tensorrt_rtx")
        self.rtx = trt.__name__ == "tensorrt_rtx"
        local_targets = [gpu_architecture(device)] if gpu else []
        if self.rtx:
            known = [name.lower() for name in trt.ComputeCapability.__members__ if name.startswith("SM")]
            # Left to itself, TensorRT-RTX builds for all its architectures from Ampere on.
            self.chosen = bool(targets or local_targets)
            self.targets = list(targets or local_targets or [n for n in known if n != "sm75"])
            if unknown := [target for target in self.targets if target not in known]:
                raise UserError(
                    f"TensorRT-RTX builds for {', '.join(known)}, not {unknown[0]}: for that, pip install tensorrt"
                )
        elif not gpu or (targets and list(targets) != local_targets):
            raise UserError(
                "TensorRT builds only for the GPU it runs on: pip install tensorrt-rtx, or use --export-only"
            )
        else:
            self.chosen, self.targets = False, local_targets
        # A change in these settings makes an engine stale, as one in its source does.
        self.settings = {"library": trt.__name__, "tensorrt": trt.__version__, "targets": self.targets}
        self.settings |= {"workspace_gib": workspace_gib, "opt_level": opt_level}
        self.platform = {
            "gpu": torch.cuda.get_device_name(device) if gpu else None,
            "compute_capability": "{}.{}".format(*torch.cuda.get_device_capability(device)) if gpu else None,
            "cuda": torch.version.cuda,
        }

    def build(self, onnx: Path, inputs: dict[str, Any], plan: Path, timing_cache: Path, graphed: bool) -> None:
        """Builds the engine at `plan`.

        inputs: those of a record, each with min, opt and max shapes. graphed: it will run under a CUDA graph.
        """
        trt, logger = self.trt, make_logger(self.trt)
        builder = start(trt.Builder, logger)
        typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        network = builder.create_network(0 if typed is None else 1 << int(typed))
        parser = trt.OnnxParser(network, logger)
        if not parser.parse_from_file(str(onnx)):  # by path, so that external data is found
            errors = [str(parser.get_error(i)) for i in range(parser.num_errors)] or logger.errors
            raise UserError(f"TensorRT cannot parse {onnx}: " + "; ".join(errors))

        config = builder.create_builder_config()
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, int(self.settings["workspace_gib"] * 2**30))
        config.builder_optimization_level = self.settings["opt_level"]
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            if tensor.is_shape_tensor:
                raise UserError(f"the values of input '{tensor.name}' decide shapes in {onnx}: export it as a constant")
            if -1 in tuple(tensor.shape):
                profile.set_shape(tensor.name, *(inputs[tensor.name][point] for point in POINTS))
        config.add_optimization_profile(profile)
        if self.rtx and graphed:  # the engine may otherwise allocate while it runs, which a graph capture forbids
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        if self.chosen:
            config.num_compute_capabilities = len(self.targets)
            for i, target in enumerate(self.targets):
                if not config.set_compute_capability(getattr(trt.ComputeCapability, target.upper()), i):
                    raise UserError(f"TensorRT-RTX refuses --target {target}: {'; '.join(logger.errors)}")
        if not self.rtx:  # TensorRT-RTX times no kernels
            saved = timing_cache.read_bytes() if timing_cache.exists() else b""
            cache = config.create_timing_cache(saved)
            if cache is None or not config.set_timing_cache(cache, False):  # it is from another GPU or version
                config.set_timing_cache(cache := config.create_timing_cache(b""), False)

        with contextlib.closing(progress(desc=plan.name, miniters=0)) as bar:
            config.progress_monitor = monitor = _monitor(trt, bar)  # noqa: F841 (TensorRT holds no reference)
            engine = builder.build_serialized_network(network, config)
        if engine is None:
            messages = "; ".join(logger.errors)
            cure = f", perhaps for want of a --workspace-gib above {self.settings['workspace_gib']:g}"
            raise UserError(
                f"TensorRT cannot build {onnx}{cure if WORKSPACE_ERROR.search(messages) else ''}: {messages}"
            )
        plan.write_bytes(engine)
        if not self.rtx:
            with atomic(timing_cache) as draft:
                draft.write_bytes(config.get_timing_cache().serialize())


def verify(plan: Path, record: dict[str, Any], reference: Reference, device: torch.device) -> dict[str, Any]:
    """Compares and times the engine against its reference at the opt shape. Returns the record's `engine_check`."""
    if device.type != "cuda" or gpu_architecture(device) not in record["targets"]:
        return {"skipped": "it needs a GPU of its target architecture"}

    def timed(run: Runner, repeats: int) -> tuple[list[Tensor], float]:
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
