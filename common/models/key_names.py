"""The names that other tools give a model's layers, and reading weights under them. One table serves LoRAs too."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import UserError
from .tensor_files import ALL, TensorFile

Shapes = Mapping[str, tuple[int, ...]]
VAE_PREFIXES = ("vae.", "first_stage_model.")
OTHER_PARTS = (*VAE_PREFIXES, "text_encoders.", "cond_stage_model.", "conditioner.")  # of an all-in-one checkpoint


class Rule(NamedTuple):
    """Another spelling of some layers' names. Layers that get one name are, in their rules' order, one matrix."""

    pattern: str
    replacement: str
    swapped: bool = False  # whether the two halves of the rows change places


def rules(names: Mapping[str, str]) -> list[Rule]:
    return [Rule(*pair) for pair in names.items()]


def within_blocks(ours: str, theirs: str, layers: Mapping[str, str]) -> list[Rule]:
    """Returns the rules for a list of blocks, and for the layers in them."""
    return [Rule(rf"{ours}\.(\d+)\.{layer}", rf"{theirs}.\1.{original}") for layer, original in layers.items()]


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def split_name(parameter: str) -> tuple[str, str]:
    """Returns a parameter's layer, and "weight" or "bias". Any other parameter counts as a layer's weight itself."""
    layer, _, kind = parameter.rpartition(".")
    return (layer, kind) if kind in ("weight", "bias") else (parameter, "weight")


class Layer:
    """A layer as a file has it. Its rows are those of the model's layers in `parts`, one after the other."""

    def __init__(self, name: str, parts: Mapping[str, Mapping[str, str]], shapes: Shapes, swapped: bool) -> None:
        """parts: for each of the model's layers, the names of its "weight" and any "bias"."""
        self.name, self.parts, self.swapped = name, parts, swapped
        self._rows = {part: shapes[kinds["weight"]][0] for part, kinds in parts.items()}
        first, rows = next(iter(parts.values())), sum(self._rows.values())
        self.weight = torch.empty(rows, *shapes[first["weight"]][1:], device="meta")
        self.bias = torch.empty(rows, device="meta") if "bias" in first else None

    @property
    def is_own(self) -> bool:
        return list(self.parts) == [self.name]

    def spans(self, part: str, rows: slice) -> list[slice]:
        """Returns where some rows of one of the parts are in this layer, in their order."""
        start, stop, _ = rows.indices(self._rows[part])
        if self.swapped:
            half = self._rows[part] // 2
            moved = [slice(start + half, min(stop, half) + half), slice(max(start, half) - half, stop - half)]
            return [span for span in moved if span.start < span.stop]
        first = sum(list(self._rows.values())[: list(self._rows).index(part)])
        return [slice(first + start, first + stop)]


def layers_of(shapes: Shapes, names: Iterable[Rule]) -> list[Layer]:
    """Returns a model's layers under their own names, and then under the other spellings."""
    own: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for parameter in shapes:
        layer, kind = split_name(parameter)
        own[layer][kind] = parameter
    own = {layer: kinds for layer, kinds in own.items() if shapes.get(kinds.get("weight", ""))}
    others: dict[tuple[str, bool], dict[str, dict[str, str]]] = collections.defaultdict(dict)
    for rule in names:
        for match in filter(None, map(re.compile(rule.pattern).fullmatch, own)):
            others[match.expand(rule.replacement), rule.swapped][match[0]] = own[match[0]]
    found = [Layer(layer, {layer: kinds}, shapes, False) for layer, kinds in own.items()]
    return found + [Layer(name, parts, shapes, swapped) for (name, swapped), parts in others.items()]


def _endings(kind: str) -> tuple[str, ...]:
    """Returns how a layer's key may end in a file. FLUX calls a norm's weight `scale`."""
    return (".weight", ".scale", "") if kind == "weight" else (".bias",)


def _prefix(keys: Iterable[str], known: set[str]) -> str:
    """Returns the prefix, such as "model.diffusion_model.", under which most of the keys are known."""
    starts = ((key, match.end()) for key in keys for match in re.finditer(r"^|\.", key))
    counts = collections.Counter(key[:start] for key, start in starts if key[start:] in known)
    return max(counts, key=counts.__getitem__, default="")


def _squeezed(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]  # GGUF files drop such axes


def index_keys(files: Iterable[TensorFile]) -> dict[str, TensorFile]:
    """Returns the file that holds each key."""
    places: dict[str, TensorFile] = {}
    for file in files:
        for key in file.shapes:
            if places.setdefault(key, file) is not file:
                raise UserError(f"{key} is in {file.path} and in {places[key].path}: give one file")
    return places


class Renamed:
    """The tensors of some files, under a model's own names.

    unread: a pattern for keys that the files may have and the model does not need.
    prefix: of the model's keys. By default it is found.
    """

    def __init__(
        self, files: Sequence[TensorFile], shapes: Shapes, names: Iterable[Rule], unread: str = "", prefix: str = ""
    ) -> None:
        self.shapes = dict(shapes)
        self._files = index_keys(files)
        layers = layers_of(shapes, names)
        endings = (*_endings("weight"), *_endings("bias"))
        prefix = prefix or _prefix(self._files, {layer.name + ending for layer in layers for ending in endings})
        self._places: dict[str, tuple[str, Layer, torch.Size]] = {}
        for layer in layers:
            for kinds in layer.parts.values():
                for kind, parameter in kinds.items():
                    keys = (prefix + layer.name + ending for ending in _endings(kind))
                    if key := next(filter(self._files.__contains__, keys), None):
                        shape = torch.Size(shapes[parameter]) if layer.is_own else getattr(layer, kind).shape
                        self._places.setdefault(parameter, (key, layer, shape))
        wanted = {key: tuple(shape) for key, _, shape in self._places.values()}
        found = {key: file.shapes[key] for key, file in self._files.items() if key.startswith(prefix)}
        spare = [key for key in found if key not in wanted and not key.removeprefix(prefix).startswith(OTHER_PARTS)]
        self.problems = [
            *(
                f"{key} is {found[key]} in the file and {shape} in the model"
                for key, shape in wanted.items()
                if _squeezed(found[key]) != _squeezed(shape)
            ),
            *(f"{parameter} is absent from the file" for parameter in shapes if parameter not in self._places),
            *(f"{key} is absent from the model" for key in spare if not (unread and re.search(unread, key))),
        ]

    def check(self, name: object, what: str) -> None:
        """Refuses files that lack a tensor, have another shape of it, or have one that would go unread."""
        if self.problems:
            cure = "give the file's own model, or a file that was made for this one"
            listed = "; ".join(self.problems[:4])
            raise UserError(f"'{name}' does not fit the {what} in {len(self.problems)} tensors: {cure}. {listed}")

    def read(self, name: str, rows: slice = ALL) -> Tensor:
        key, layer, shape = self._places[name]
        file, spans = self._files[key], layer.spans(split_name(name)[0], rows)
        if file.shapes[key] != shape:
            parts = [file.read(key).reshape(shape)[span] for span in spans]
        else:
            parts = [file.read(key, span) for span in spans]
        return torch.cat(parts) if parts[1:] else parts[0]

    @property
    def in_fp8(self) -> dict[str, torch.dtype]:
        """Returns the type of each tensor that is stored in FP8."""
        stored = {name: self._files[key].in_fp8.get(key) for name, (key, _, _) in self._places.items()}
        return {name: dtype for name, dtype in stored.items() if dtype}

    def read_fp8(self, name: str, rows: slice) -> tuple[Tensor, Tensor]:
        """Returns some rows of a block's matrix as they are stored, and their scales. No block's halves are swapped."""
        key, layer, _ = self._places[name]
        (span,) = layer.spans(split_name(name)[0], rows)
        return self._files[key].read_fp8(key, span)
