"""Running what build_trt.py made, through TensorRT or ONNX Runtime, once its JSON record says that it fits the job."""

import importlib
import json
import math
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..cli import as_flags
from ..console import log, warn
from ..errors import UserError, one_line, require
from ..files import NewerFormat, check_version, not_ours, read_json
from ..runtime.hashes import hash_files
from .ranges import Span

FORMAT_VERSION = 1
RECORD_START = b'{"format_version":'

TOLERANCE = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1}  # relative error that counts as a mismatch
NO_DRIVER = re.compile(r"error:? 35\b", re.IGNORECASE)  # CUDA's error for a driver that is missing or too old
TYPES = {
    "float": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "double": torch.float64,
    "bool": torch.bool, "int8": torch.int8, "uint8": torch.uint8, "int32": torch.int32, "int64": torch.int64,
}  # fmt: skip


def onnx_path(folder: Path, name: str) -> Path:
    return folder / "onnx" / name / "model.onnx"


def record_path(path: Path) -> Path:
    """Returns the path of a file's JSON record: model.json for model.onnx, and dit.json for dit.plan."""
    return path.with_suffix(".json")


def read_record(path: Path) -> dict[str, Any] | None:
    """Returns the record of an export or an engine, or None unless both the file and its record exist."""
    if not (path.is_file() and record_path(path).is_file()):
        return None
    record = read_json(record_path(path))
    check_version(record, FORMAT_VERSION, record_path(path))
    return record


def check_own_files(path: Path) -> None:
    """Refuses an engine or an export that another tool made, and another tool's JSON under its record's name."""
    record = record_path(path)
    if record.exists():
        with open(record, "rb") as file:  # a record that was cut short is still ours
            if not RECORD_START.startswith(b"".join(file.read(64).split())[: len(RECORD_START)]):
                raise not_ours(record)
    elif path.exists():
        raise not_ours(path)


def stale(path: Path, wanted: dict[str, Any], force: bool) -> bool:
    """Returns whether `path` has to be made to match the record `wanted`, and logs why or why not."""
    check_own_files(path)
    try:
        record = read_record(path)
    except NewerFormat:
        raise
    except UserError:
        record = None
    if record is None:
        if path.exists():
            log(f"{path} is made again: it has no readable record")
        return True
    wanted = json.loads(json.dumps(wanted))
    if record.get("workspace_gib", math.inf) <= wanted.get("workspace_gib", 0):
        del wanted["workspace_gib"]  # an engine that was built with a smaller workspace meets this limit too
    changed = [key.replace("_", " ") for key in wanted if record.get(key) != wanted[key]]
    if "engine_hash" in record and not changed and record["engine_hash"] != hash_files([path]):
        changed = ["file"]
    reason = "--force" if force else f"its {' and '.join(changed)} changed" if changed else None
    log(f"{path} is made again: {reason}" if reason else f"{path} is up to date")
    return bool(reason)


def relative_error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.double().cpu(), expected.double().cpu()
    if found.shape != expected.shape:
        return float("inf")
    return float((found - expected).norm() / expected.norm().clamp(min=1e-12))


def import_tensorrt(prefer: str | None = None) -> Any:
    for name in [prefer] * (prefer in ("tensorrt", "tensorrt_rtx")) + ["tensorrt", "tensorrt_rtx"]:
        try:
            return importlib.import_module(str(name))
        except ImportError:
            continue
    raise UserError("this needs TensorRT: pip install tensorrt, or tensorrt-rtx to build without a GPU")


def make_logger(trt: Any) -> Any:
    """Returns a TensorRT logger that keeps the errors, since most failures are otherwise a bare None."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.driver = ""  # the message about a missing or old driver, which TensorRT logs only once

        def log(self, severity: Any, message: str) -> None:
            if NO_DRIVER.search(message):  # without a GPU, TensorRT-RTX logs this even when it succeeds
                self.driver = message
            elif int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)

    if not hasattr(trt, "_kept_logger"):  # TensorRT holds on to the first logger of a process
        trt._kept_logger = Logger()
    trt._kept_logger.errors.clear()
    return trt._kept_logger


def start(kind: Any, logger: Any) -> Any:
    """Creates a trt.Builder or trt.Runtime. If CUDA can't start, they raise TypeError and tell only the logger why."""
    try:
        return kind(logger)
    except TypeError as error:
        raise _cannot_start(logger, one_line(error)) from error


def _cannot_start(logger: Any, fallback: str = "") -> UserError:
    messages = "; ".join(filter(None, [logger.driver, *logger.errors])) or fallback
    cure = "update the NVIDIA driver, or install a TensorRT for the CUDA version that nvidia-smi shows"
    return UserError(f"TensorRT cannot start: {cure} [{messages}]")


def torch_type(kind: Any) -> torch.dtype:
    """Returns the torch dtype of a trt.DataType. It may differ from the ONNX file's, since TensorRT has no double."""
    name = {"HALF": "float16", "BF16": "bfloat16"}.get(kind.name, kind.name.lower())
    if name not in TYPES:
        raise NotImplementedError(f"an input or output is of type {kind.name}")
    return TYPES[name]


class Engine:
    """A callable from tensors, in the record's order, to the first output. `flags` name the model to build_trt.py."""

    def __init__(self, record: dict[str, Any] | None, flags: Sequence[str] = ()) -> None:
        self.record, self.flags = record or {}, list(flags)

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def __call__(self, *inputs: Tensor) -> Tensor:
        entries = self.record.get("inputs", {})
        for (name, entry), x in zip(entries.items(), inputs, strict=bool(entries)):
            in_range = all(low <= size <= high for low, size, high in zip(entry["min"], x.shape, entry["max"]))
            if x.ndim != len(entry["min"]) or not in_range:
                if name == "text" and "ranges" in self.record:  # an edit's length is known only once it is encoded
                    self.admit(text_len=x.shape[1])
                problem = f"input '{name}' is {list(x.shape)} and the engine takes {entry['min']} to {entry['max']}"
                raise mismatch(problem, self.flags, self.record)
        return self.run([x.to(TYPES[e["type"]]) for x, e in zip(inputs, entries.values())] if entries else inputs)[0]

    def admit(self, **sizes: int) -> None:
        """Checks a job in the user's terms (batch, frames, height, width, text_len) before any work is done."""
        ranges = {name: Span(*values) for name, values in self.record["ranges"].items()}
        for name, size in sizes.items():
            if size % (multiple := self.record["multiples"].get(name, 1)):
                raise UserError(f"this engine needs a {name} that is a multiple of {multiple}, not {size}")
        if outside := [name for name, size in sizes.items() if not ranges[name].min <= size <= ranges[name].max]:
            problem = ", ".join(f"{name} {sizes[name]} is outside the engine's {ranges[name]}" for name in outside)
            for name in outside:
                built = ranges[name]
                ranges[name] = Span(min(built.min, sizes[name]), built.opt, max(built.max, sizes[name]))
            if "text_len" in outside and "references" in ranges:
                del ranges["text_len"]  # a later edit may be longer still, which the default allows for
            raise mismatch(problem, self.flags, self.record | {"ranges": ranges})

    def admit_references(self, count: int) -> None:
        """Refuses an edit with more reference pictures than the engine takes."""
        ranges = self.record["ranges"]
        _, usual, most = ranges.get("references", (0, count, 0))
        if count > most:
            wanted = ranges | {"references": Span(1, usual, count)}
            if not most:
                del wanted["text_len"]  # an edit's text holds its pictures too, which the default allows for
            problem = f"the engine takes {most} references, not {count}"
            raise mismatch(problem, self.flags, self.record | {"ranges": wanted})


class OnnxEngine(Engine):
    def __init__(self, path: Path, record: dict[str, Any] | None = None, flags: Sequence[str] = ()) -> None:
        super().__init__(record, flags)
        runtime = require("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        try:
            self.session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            if "NOT_IMPLEMENTED" in str(error) or "bfloat16" in str(error):
                raise NotImplementedError(one_line(error)) from error
            raise UserError(f"ONNX Runtime cannot load {path}: {one_line(error, 1000)}") from error

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        feed = {entry.name: x.contiguous().cpu().numpy() for entry, x in zip(self.session.get_inputs(), inputs)}
        return [torch.from_numpy(y).to(inputs[0].device) for y in self.session.run(None, feed)]


class TensorRTEngine(Engine):
    """An engine that works on torch's GPU memory, in order with its current stream, so a CUDA graph can capture it."""

    def __init__(self, path: Path, record: dict[str, Any], flags: Sequence[str] = ()) -> None:
        super().__init__(record, flags)
        trt = import_tensorrt(record["library"])
        self.logger = make_logger(trt)
        self.runtime = start(trt.Runtime, self.logger)
        self.engine = self.runtime.deserialize_cuda_engine(path.read_bytes())
        if self.engine is None and self.logger.driver:  # TensorRT-RTX starts CUDA only now
            raise _cannot_start(self.logger)
        if self.engine is None:
            raise mismatch(f"TensorRT cannot load {path} ({'; '.join(self.logger.errors)})", flags, record)
        names = (*record["inputs"], *record["outputs"])
        self._types = {name: torch_type(self.engine.get_tensor_dtype(name)) for name in names}
        # A captured graph holds a context's state, so each set of shapes has its own. They run one at a time
        # and share one block of working memory.
        self._context_config = shared = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if record["library"] == "tensorrt_rtx":  # if it specialised lazily, a graph would capture its slow kernels
            self._context_config = self.engine.create_runtime_config()
            self._context_config.set_execution_context_allocation_strategy(shared)
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            self._context_config.dynamic_shapes_kernel_specialization_strategy = eager
        self._stream = torch.cuda.Stream()  # on the default stream, TensorRT would synchronise the device
        self._memory = torch.empty(max(self.engine.device_memory_size_v2, 1), dtype=torch.uint8, device="cuda")
        self._contexts: dict[tuple[torch.Size, ...], Any] = {}

    def _expect(self, success: object, what: str) -> None:
        if not success:
            raise UserError(f"TensorRT could not {what}: {'; '.join(self.logger.errors)}")

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        inputs = [x.to(self._types[name]).contiguous() for name, x in zip(self.record["inputs"], inputs)]
        # TensorRT also needs each input aligned to 256 bytes.
        tensors = {name: x.clone() if x.data_ptr() % 256 else x for name, x in zip(self.record["inputs"], inputs)}
        if (shapes := tuple(x.shape for x in inputs)) not in self._contexts:
            context = self.engine.create_execution_context(self._context_config)
            self._expect(context, "make an execution context")
            for name, x in tensors.items():
                self._expect(context.set_input_shape(name, tuple(x.shape)), f"set the shape of '{name}'")
            context.set_device_memory(self._memory.data_ptr(), self._memory.numel())
            self._contexts[shapes] = context
        context = self._contexts[shapes]
        outputs = {}
        for name in self.record["outputs"]:
            shape = tuple(context.get_tensor_shape(name))
            if min(shape, default=0) < 0:
                raise NotImplementedError(f"the shape of '{name}' depends on the data")
            outputs[name] = self._memory.new_empty(shape, dtype=self._types[name])
        for name, tensor in (tensors | outputs).items():
            self._expect(context.set_tensor_address(name, tensor.data_ptr()), f"bind '{name}'")
        self._stream.wait_stream(torch.cuda.current_stream())
        self._expect(context.execute_async_v3(self._stream.cuda_stream), "run the engine")
        torch.cuda.current_stream().wait_stream(self._stream)
        return list(outputs.values())


def mismatch(problem: str, flags: Sequence[str], record: dict[str, Any]) -> UserError:
    """Returns an error that states the problem and the command that builds a fitting engine."""
    ranges = {name: str(Span(*values)) for name, values in record.get("ranges", {}).items()}
    command = ["python", "build_trt.py", *flags, *as_flags({"dtype": record.get("dtype"), **ranges})]
    return UserError(f"{problem}; to build it: {shlex.join(command)}")


def _locate(folder: Path, name: str, runtime: str, flags: Sequence[str]) -> tuple[Path, dict[str, Any], list[str]]:
    path = onnx_path(Path(folder), name) if runtime == "onnx" else Path(folder) / f"{name}.plan"
    flags = [*flags, "--out", str(folder), *(["--export-only"] if runtime == "onnx" else [])]
    record = read_record(path)
    if record is None or "ranges" not in record:
        raise mismatch(f"{path} or its record is missing", flags, {})
    return path, record, flags


def engine_dtype(folder: Path, name: str, runtime: str, wanted: str, flags: Sequence[str]) -> str:
    """Returns the --dtype that the engine was built with, and refuses a `wanted` that is neither that nor auto."""
    path, record, flags = _locate(folder, name, runtime, flags)
    if wanted not in ("auto", record["dtype"]):
        raise mismatch(f"{path} is {record['dtype']}, not {wanted}", flags, record | {"dtype": wanted})
    return record["dtype"]


def platform_problem(record: dict[str, Any], library: str, version: str, capability: str) -> str | None:
    """Returns why an engine can't run with this TensorRT on this GPU, or None if it can."""
    if (record["library"], record["tensorrt"]) != (library, version):
        return f"it was built with {record['library']} {record['tensorrt']} and this is {library} {version}"
    if capability not in record["targets"]:
        return f"it is for {', '.join(record['targets'])} and this GPU is {capability}"
    return None


def gpu_architecture(device: torch.device) -> str:
    return "sm{}{}".format(*torch.cuda.get_device_capability(device))


def load_engine(
    folder: Path, name: str, runtime: str, device: torch.device, source: str, flags: Sequence[str]
) -> Engine:
    """Loads the engine `name` of a build_trt.py folder, if it was made from the weights whose hash is `source`."""
    path, record, flags = _locate(folder, name, runtime, flags)
    if record["source_hash"] != source:
        raise mismatch(f"{path} was made from other weights", flags, record)
    if runtime == "onnx":
        try:
            return OnnxEngine(path, record, flags)
        except NotImplementedError as error:
            in_fp32 = record | {"dtype": "fp32"}
            raise mismatch(f"ONNX Runtime can't run {record['precision']}", flags, in_fp32) from error
    if hash_files([path]) != record["engine_hash"]:
        raise mismatch(f"{path} is damaged, or not the file that its record describes", flags, record)
    if device.type != "cuda":
        raise UserError("a TensorRT engine needs a GPU: on a CPU, --runtime onnx runs the export")
    trt = import_tensorrt(record["library"])
    if problem := platform_problem(record, trt.__name__, trt.__version__, gpu_architecture(device)):
        raise mismatch(f"{path} can't run here: {problem}", flags, record)
    if "skipped" in record["engine_check"]:
        warn(f"{path} has never been compared with PyTorch: run its build_trt.py command again on this GPU")
    return TensorRTEngine(path, record, flags)
