"""A model as an ONNX file with dynamic shapes, which is compared with PyTorch before it is kept."""

import contextlib
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..console import log
from ..errors import UserError, one_line, require
from ..files import atomic_folder
from ..runtime.devices import dtype_name
from ..trt.engine import FORMAT_VERSION, TOLERANCE, OnnxEngine, record_path, relative_error
from ..trt.ranges import POINTS, Span, describe_interface, read_graph

ONE_FILE_BYTES = 3 << 29  # of weights. Protobuf's limit is 2 GB.
INLINE_BYTES = 1 << 14  # ONNX Runtime can't infer shapes from another file, and a Split's sizes grow with the layers
NORMS = (F.layer_norm, F.group_norm)  # a strongly typed engine does what the graph says, and a variance overflows fp16
PRODUCTS = (F.linear, F.conv2d, F.scaled_dot_product_attention)  # most CPUs have no fast ones in half precision


class Axis(NamedTuple):
    """A dynamic dimension, whose size is `multiple` times a number in `units`."""

    name: str
    units: Span
    multiple: int = 1


@dataclass
class Export:
    """A model, the function of it to export, and that function's inputs."""

    model: nn.Module
    run: Callable[..., Tensor]
    inputs: dict[str, list[int | Axis]]
    attention: Callable[[dict[str, int]], int]  # units of each axis -> entries of the largest attention matrix

    def units(self, point: str) -> dict[str, int]:
        """Returns each axis's size in units at `point`, which is "min", "opt" or "max"."""
        return {d.name: getattr(d.units, point) for dims in self.inputs.values() for d in dims if isinstance(d, Axis)}

    def shape(self, name: str, units: dict[str, int]) -> list[int]:
        return [units[d.name] * d.multiple if isinstance(d, Axis) else d for d in self.inputs[name]]

    def example(self, units: dict[str, int]) -> list[Tensor]:
        """Returns seeded inputs like those of sampling. Floats are fp32 whatever the precision inside."""
        generator, tensors = torch.Generator().manual_seed(0), []
        for name in self.inputs:
            x = torch.randn(self.shape(name, units), generator=generator)
            if name in ("timestep", "time_ids"):
                x = x.sigmoid() * 1000
            tensors.append((x < 1).index_fill(1, torch.tensor(0), True) if name.endswith("mask") else x)
        return tensors


class _InFp32(TorchFunctionMode):
    """A mode in which `functions` compute in fp32, and return the dtype of their first argument."""

    def __init__(self, functions: Sequence[Callable[..., Tensor]]) -> None:
        self.functions = functions

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in self.functions:
            return func(*args, **kwargs)

        def to_fp32(value: object) -> object:
            return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

        first = next(iter([*args, *kwargs.values()]))
        return func(*map(to_fp32, args), **{key: to_fp32(value) for key, value in kwargs.items()}).to(first.dtype)


class _Wrapper(nn.Module):
    def __init__(self, export: Export) -> None:
        super().__init__()
        self.model, self.run = export.model, export.run

    def forward(self, *inputs: Tensor) -> Tensor:
        with _InFp32(NORMS):
            return self.run(*inputs).float()


def _write(export: Export, path: Path) -> None:
    axes = {d.name: d for dims in export.inputs.values() for d in dims if isinstance(d, Axis)}
    free = {name: axis for name, axis in axes.items() if axis.units.min < axis.units.max}
    dims = {name: torch.export.Dim(name) for name in free}
    dims = {name: dim if free[name].multiple == 1 else free[name].multiple * dim for name, dim in dims.items()}
    dynamic = tuple(
        {i: dims[d.name] for i, d in enumerate(shape) if isinstance(d, Axis) and d.name in dims}
        for shape in export.inputs.values()
    )
    # The trace uses small sizes, above 1 at every level and all different: a 1 or a tie would be frozen into the graph.
    units = export.units("opt") | {name: 2 if name == "batch" else 9 + 4 * i for i, name in enumerate(free)}
    example = tuple(export.example(units))
    for name in ("torch.onnx", "onnxscript", "onnx_ir", "torch.export"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _Wrapper(export).eval(), example, input_names=list(export.inputs), output_names=["output"],
            dynamic_shapes=(dynamic,), opset_version=20, verbose=False,
        )  # fmt: skip
    assert program is not None
    # Each node notes its Python stack, which has this machine's paths.
    require("onnx_ir.passes.common", "onnx_ir").ClearMetadataAndDocStringPass()(program.model)
    weights = [value.const_value for value in program.model.graph.initializers.values()]
    size = sum(weight.nbytes for weight in weights if weight is not None)
    data_file = f"{path.name}.data" if size > ONE_FILE_BYTES else None
    require("onnx_ir").save(program.model, path, external_data=data_file, size_threshold_bytes=INLINE_BYTES)


def _compare(export: Export, path: Path, tolerance: float, device: torch.device) -> dict[str, Any]:
    """Returns the relative errors at the min, opt and max shapes, each shrunk until its attention fits in memory."""
    session, errors = OnnxEngine(path), {}
    memory_budget = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 4
    smallest = export.units("min")
    for point in POINTS:
        units = export.units(point)
        while export.attention(units) * 8 > memory_budget and units != smallest:
            name = next(n for n in sorted(units, key=lambda n: (n != "batch", -units[n])) if units[n] > smallest[n])
            units[name] = max(smallest[name], units[name] * 3 // 4)
        shape = "x".join(map(str, export.shape(next(iter(export.inputs)), units)))
        if export.attention(units) * 8 > memory_budget:
            raise UserError(
                f"the smallest shape, {shape}, is too large to check in this machine's memory: lower the minimum"
            )
        inputs = export.example(units)
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 alone is 2e-3 off
            export.model.to(device)
            with _InFp32(PRODUCTS if device.type == "cpu" else ()):
                expected = export.run(*(x.to(device) for x in inputs))
        error = relative_error(session(*inputs), expected)
        if not error <= tolerance:
            raise UserError(
                f"the export differs from PyTorch by {error:.1e} at {shape} (limit {tolerance}): try --dtype fp32"
            )
        errors[point] = {"shape": shape, "error": error}
    return errors


@contextlib.contextmanager
def _in_fp32(model: nn.Module) -> Iterator[None]:
    dtype = next(model.parameters()).dtype
    try:
        nn.Module.to(model, "cpu", torch.float32)
        yield
    finally:
        nn.Module.to(model, dtype)  # exact, since the values came from it


def export_checked(export: Export, path: Path, record: dict[str, Any], device: torch.device) -> None:
    """Writes the folder of `path` with the export and its record, or nothing if the two models disagree."""
    for package in ("onnxscript", "onnxruntime"):
        require(package)
    dtype = dtype_name(next(export.model.parameters()).dtype)
    record_name = record_path(path).name
    with atomic_folder(path.parent, record_name, rf"{record_name}|{path.name}(\.data)?") as folder:
        _write(export, draft := folder / path.name)
        try:
            check = {"checked": f"the {dtype} export", "errors": _compare(export, draft, TOLERANCE[dtype], device)}
        except NotImplementedError as error:
            fp32_path = folder.parent / "fp32.onnx"
            log(f"ONNX Runtime can't run {dtype} here [{one_line(error, 120)}]")
            with _in_fp32(export.model):
                _write(export, fp32_path)
                errors = _compare(export, fp32_path, TOLERANCE["fp32"], torch.device("cpu"))
            check = {"checked": f"an fp32 export of the same weights, not the {dtype} one", "errors": errors}
        spans = {
            name: [Span(*sizes) for sizes in zip(*(export.shape(name, export.units(p)) for p in POINTS))]
            for name in export.inputs
        }
        record = {"format_version": FORMAT_VERSION, **record, "precision": dtype, "onnx_check": check}
        interface = describe_interface(read_graph(draft), spans)
        record_path(draft).write_text(json.dumps(record | interface, indent=1) + "\n")
    found = ", ".join(f"{entry['error']:.1e} at {entry['shape']}" for entry in check["errors"].values())  # type: ignore[attr-defined]
    log(f"ONNX Runtime against PyTorch, on {check['checked']}: {found}")
