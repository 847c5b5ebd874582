"""What a transformer that only samples can spare: separate products for q, k and v, and layers that nothing reads."""

import re
from collections.abc import Mapping

import torch
from torch import nn

from .attention import JOINED
from .family import Family


def fuse(family: Family, model: nn.Module, in_fp8: Mapping[str, torch.dtype]) -> dict[str, list[str]]:
    """Changes a model on the meta device. Returns, for each new parameter, the stored ones whose rows it holds.

    Layers are joined only if a file's FP8 holds all of them or none.
    """
    last = family.blocks(model)[-1]
    for name in [name for name, _ in last.named_modules() if re.fullmatch(family.unused_layers or "(?!)", name)]:
        last.set_submodule(name, nn.Identity())
    stored: dict[str, list[str]] = {}
    for path, attention in list(model.named_modules()):
        for joined, names in JOINED.items() if getattr(attention, "is_fusable", False) else ():
            parts = [getattr(attention, name, None) for name in names]
            if not (parts[0] and len({in_fp8.get(f"{path}.{name}.weight") for name in names}) == 1):
                continue
            rows, has_bias = len(parts) * parts[0].out_features, parts[0].bias is not None
            layer = nn.Linear(parts[0].in_features, rows, has_bias, "meta", parts[0].weight.dtype)
            attention.add_module(joined, layer.requires_grad_(False))
            for name in names:
                delattr(attention, name)
            for kind, _ in layer.named_parameters():
                stored[f"{path}.{joined}.{kind}"] = [f"{path}.{name}.{kind}" for name in names]
    return stored


def pieces(parts: list[str], each: int, rows: slice) -> list[tuple[str, slice]]:
    """Returns where some rows of a joined parameter are stored. Its `parts` have `each` rows."""
    start, stop, _ = rows.indices(each * len(parts))
    spans = (slice(max(start - i * each, 0), min(stop - i * each, each)) for i in range(len(parts)))
    return [(part, span) for part, span in zip(parts, spans) if span.start < span.stop]
