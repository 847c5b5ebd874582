"""A model of two experts, as Wan 2.2 A14B is: one transformer for high noise, and one for low.

They are held as one module, with one set of weights, whose names begin with the expert's. So sharding, checkpoints and
the optimizer need not know of them. This file joins the experts' own files and LoRAs into that form.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..console import log
from ..errors import UserError
from .adapter_files import TEXT_PREFIX, Adapter
from .key_names import Renamed, Rule
from .tensor_files import ALL

EXPERTS = ("high_noise", "low_noise")


class Experts(nn.ModuleDict):
    """The two transformers. `bring` puts an expert's weights on the GPU, if they take turns there."""

    def __init__(self, build: Callable[[], nn.Module]) -> None:
        super().__init__({name: build() for name in EXPERTS})
        self.bring: Callable[[int], None] = lambda _: None


def experts_of(model: nn.Module) -> list[nn.Module]:
    """Returns a model's transformers, of which most have one."""
    return list(model.values()) if isinstance(model, Experts) else [model]


def ready(model: Any, expert: int) -> Any:
    """Returns the transformer that is to run now, with its weights in place."""
    if not isinstance(model, Experts):
        return model
    model.bring(expert)
    return model[EXPERTS[expert]]


def split_prefix(name: str) -> tuple[str, str]:
    """Splits a name into its expert's prefix, which may be empty, and the name within that expert."""
    first, dot, rest = name.partition(".")
    return (first + dot, rest) if first in EXPERTS else ("", name)


def of_expert(tensors: Mapping[str, Any], expert: str) -> dict[str, Any]:
    """Returns the entries that are not another expert's, under the names that they have within this one."""
    names = ((split_prefix(name), value) for name, value in tensors.items())
    return {rest: value for (prefix, rest), value in names if prefix in ("", f"{expert}.")}


def prefixed(names: Sequence[Rule]) -> list[Rule]:
    return [Rule(rf"{each}\.(?:{old})", f"{each}.{new}", swapped) for each in EXPERTS for old, new, swapped in names]


def named_in(file: str | Path, pattern: str = "{}[-_ .]?noise") -> str | None:
    """Returns the expert that a file's name or path tells, as those of Wan's makers and of ComfyUI do."""
    for name in (Path(file).name, str(file)):
        words = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
        found = [each for each in EXPERTS if re.search("(?<![a-z])" + pattern.format(each.split("_")[0]), words)]
        if len(found) == 1:
            return found[0]
    return None


def expert_of_weights(name: str) -> str | None:
    """Returns the expert that a transformer's path suggests. Unlike a LoRA's, its "low" is hardly about a style."""
    if "transformer_2" in Path(name).parts:
        return EXPERTS[1]
    return named_in(name) or named_in(Path(name).name, "{}(?![a-z])")


def for_experts(adapter: Adapter, recorded: str | None) -> Adapter:
    """Returns a LoRA with its expert's prefix on each layer. `recorded` is the expert that its header names."""
    if any(split_prefix(name)[0] for name in adapter.updates):
        if adapter.expert:
            raise UserError(f"the LoRA '{adapter.name}' holds both experts: leave out @{adapter.expert}")
        return adapter
    chosen = adapter.expert or recorded or named_in(adapter.name)
    if not chosen:
        cure = f"write {adapter.name}@high, @low or @both, before any scale"
        raise UserError(f"the LoRA '{adapter.name}' does not say which of the two experts it is for: {cure}")
    if not (adapter.expert or recorded):
        log(f"by its name, the LoRA '{adapter.name}' is for the {chosen.replace('_', ' ')}'s expert")
    experts = [each for each in EXPERTS if chosen == "both" or each.startswith(chosen)]

    def renamed(entries: Mapping[str, Any]) -> dict[str, Any]:
        pairs = ((name, each) for name in entries for each in experts)
        return {name if re.match(TEXT_PREFIX, name) else f"{each}.{name}": entries[name] for name, each in pairs}

    return replace(adapter, updates=renamed(adapter.updates), tensors=renamed(adapter.tensors), expert=None)


class ExpertTensors:
    """Both experts' tensors, which are read as those of one `Renamed` are."""

    def __init__(self, parts: Sequence[Renamed]) -> None:
        self._parts = {f"{expert}.": part for expert, part in zip(EXPERTS, parts, strict=True)}
        self.shapes = self._joined("shapes")
        self.in_fp8: dict[str, torch.dtype] = self._joined("in_fp8")

    def _joined(self, table: str) -> dict[str, Any]:
        return {start + name: x for start, part in self._parts.items() for name, x in getattr(part, table).items()}

    def read(self, name: str, rows: slice = ALL) -> Tensor:
        prefix, rest = split_prefix(name)
        return self._parts[prefix].read(rest, rows)

    def read_fp8(self, name: str, rows: slice) -> tuple[Tensor, Tensor]:
        prefix, rest = split_prefix(name)
        return self._parts[prefix].read_fp8(rest, rows)
