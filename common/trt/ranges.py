"""Shape ranges for an ONNX file's inputs, checked before TensorRT sees them: its builder accepts most mistakes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, one_line, require

POINTS = ("min", "opt", "max")


class Span(NamedTuple):
    min: int
    opt: int
    max: int

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}:{self.opt}:{self.max}"


def span(text: str) -> Span:
    """Parses 'N' or 'MIN:OPT:MAX'."""
    if not re.fullmatch(r"\s*\d{1,10}\s*(([:/]\s*\d{1,10}\s*){2})?", text):
        raise UserError(f"'{text}' is not N or MIN:OPT:MAX")
    sizes = [int(size) for size in re.split("[:/]", text)]
    result = Span(*(sizes * 3)[:3])
    if not 1 <= result.min <= result.opt <= result.max < 2**31:
        raise UserError(f"'{text}' must have 1 <= min <= opt <= max < 2^31")
    return result


class Graph(NamedTuple):
    """An ONNX file's interface. A dimension is a size, an axis's name, or None if it is dynamic and unnamed."""

    inputs: dict[str, dict[str, Any]]  # name -> {"type": ..., "shape": [...]}
    outputs: dict[str, dict[str, Any]]
    files: list[Path]  # the file and its external data


def read_graph(path: Path) -> Graph:
    onnx = require("onnx")
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        raise UserError(f"{path} is not an ONNX file [{one_line(error)}]") from error
    if not model.graph.output:
        raise UserError(f"{path} is empty: its graph has no outputs")

    def describe(value: Any) -> dict[str, Any]:
        tensor = value.type.tensor_type
        shape = [d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim]
        return {"type": onnx.TensorProto.DataType.Name(tensor.elem_type).lower(), "shape": shape}

    weights = {tensor.name for tensor in model.graph.initializer}
    tensors = [*model.graph.initializer, *(a.t for node in model.graph.node for a in node.attribute)]
    data = sorted({path.parent / e.value for tensor in tensors for e in tensor.external_data if e.key == "location"})
    if missing := [file for file in data if not file.is_file()]:
        raise UserError(f"{path} keeps its weights in {missing[0]}, which does not exist")
    inputs = {value.name: describe(value) for value in model.graph.input if value.name not in weights}
    return Graph(inputs, {value.name: describe(value) for value in model.graph.output}, [path, *data])


def _parse(kind: str, name: str, value: object) -> Span:
    try:
        return span(":".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
    except UserError as error:
        raise UserError(f"{kind} '{name}': {error}") from None


def resolve(graph: Graph, shapes: Mapping[str, object], axes: Mapping[str, object]) -> dict[str, list[Span]]:
    """Returns a span for every dimension of every input.

    shapes: input -> its dimensions, as a list or joined by "x" or commas; each is N or MIN:OPT:MAX.
    axes: the name of a dynamic axis -> N or MIN:OPT:MAX, for all the inputs that have it.
    """
    names = {d for entry in graph.inputs.values() for d in entry["shape"] if isinstance(d, str)}
    for kind, given, known in (("input", shapes, graph.inputs), ("axis", axes, names)):
        if unknown := [name for name in given if name not in known]:
            raise UserError(f"the model has no {kind} '{unknown[0]}': it has {', '.join(sorted(known)) or 'none'}")
    shared = {axis: (_parse("axis", axis, value), f"the axis '{axis}'") for axis, value in axes.items()}
    resolved: dict[str, list[Span]] = {}
    for name, value in shapes.items():
        dims = value if isinstance(value, list | tuple) else re.split("[xX,]", str(value).strip("()[] "))
        declared = graph.inputs[name]["shape"]
        resolved[name] = spans = [_parse("input", name, dim) for dim in dims]
        if len(spans) != len(declared):
            raise UserError(f"input '{name}' has {len(declared)} dimensions {declared}, and its range has {len(spans)}")
        for i, (dim, given_span) in enumerate(zip(declared, spans)):
            if isinstance(dim, int) and given_span != (dim, dim, dim):
                raise UserError(f"input '{name}': dimension {i} is fixed at {dim}, so it can't be {given_span}")
            if isinstance(dim, str):
                first_span, origin = shared.setdefault(dim, (given_span, f"input '{name}'"))
                if first_span != given_span:
                    raise UserError(
                        f"input '{name}' gives the shared axis '{dim}' {given_span}, and {origin} gives {first_span}"
                    )
    for name, entry in graph.inputs.items():
        if name not in resolved:
            if open_dims := [d for d in entry["shape"] if not isinstance(d, int) and d not in shared]:
                cure = f"give a shape for it{f' or a range for the axis {open_dims[0]!r}' if open_dims[0] else ''}"
                raise UserError(f"input '{name}' {entry['shape']} is dynamic and has no range: {cure}")
            resolved[name] = [Span(d, d, d) if isinstance(d, int) else shared[d][0] for d in entry["shape"]]
    return {name: resolved[name] for name in graph.inputs}


def describe_interface(graph: Graph, spans: Mapping[str, Sequence[Span]]) -> dict[str, Any]:
    """Returns the `inputs` and `outputs` of a record."""
    inputs = {
        name: entry | {point: [s[i] for s in spans[name]] for i, point in enumerate(POINTS)}
        for name, entry in graph.inputs.items()
    }
    return {"inputs": inputs, "outputs": graph.outputs}
