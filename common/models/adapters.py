"""Merging LoRA, LoCon, DoRA, LoHa and LoKr into any model's weights, in place, and taking them out again.

Merged, an adapter costs nothing in a step, and captured graphs stay valid.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from .adapter_files import Adapter, Update

Layers = Mapping[str, nn.Module]  # under every name that a file may use, with underscores for dots
Bound = list[tuple[Any, Update]]  # an adapter's updates, each with its layer


def layer_names(
    model: nn.Module, prefixes: Iterable[str], spellings: Callable[[str], Iterable[str]] = lambda name: [name]
) -> dict[str, nn.Module]:
    """`Layers` for each module with a weight, under each prefix and each spelling of its name."""
    modules = [(name, module) for name, module in model.named_modules() if hasattr(module, "weight")]
    names = [(spelling, module) for name, module in modules for spelling in spellings(name)]
    return {(prefix + name).replace(".", "_"): module for prefix in prefixes for name, module in names}


def _product(up: Tensor, down: Tensor, core: Tensor | None) -> Tensor:
    """(out, in * kernel) or, with a Tucker `core` (r, r, *kernel) and `up` as (r, out), (out, in, *kernel)."""
    if core is None:
        return up.flatten(1) @ down.flatten(1)
    return torch.einsum("ij...,io,jn->on...", core, up.flatten(1), down.flatten(1))


def _lokr(parts: dict[str, Tensor]) -> tuple[Tensor, int | None]:
    factors, rank = [], None
    for name, core in (("lokr_w1", None), ("lokr_w2", parts.pop("lokr_t2", None))):
        if name in parts:
            factors.append(parts.pop(name).flatten(1))
        else:
            rank = len(parts[f"{name}_b"])
            factors.append(_product(parts.pop(f"{name}_a"), parts.pop(f"{name}_b"), core).flatten(1))
    return torch.kron(*(factor.contiguous() for factor in factors)), rank


def _difference(parts: dict[str, Tensor]) -> tuple[Tensor, int | None]:
    """The unscaled change of a weight, and the rank that divides alpha. It takes what it uses out of `parts`."""
    if "down" in parts:
        up, down, core = parts.pop("up"), parts.pop("down"), parts.pop("mid", None)
        return _product(up if core is None else up.flatten(1).T, down, core), len(down)
    if "table_down" in parts:
        down = parts.pop("table_down")
        return (parts.pop("table_up") @ down).T, len(down)
    if "hada_w1_b" in parts:
        rank = len(parts["hada_w1_b"])
        first, second = (
            _product(parts.pop(f"hada_w{i}_a"), parts.pop(f"hada_w{i}_b"), parts.pop(f"hada_t{i}", None)) for i in "12"
        )
        return first * second, rank
    if "diff" in parts:
        return parts.pop("diff"), None
    return _lokr(parts)


def _decomposed(weight: Tensor, parts: dict[str, Tensor]) -> Tensor:
    """DoRA: the weight with the lengths that were trained. PEFT's are of outputs; LyCORIS's shape tells their axis."""
    if "magnitude" in parts:
        lengths = parts.pop("magnitude").reshape(-1, *[1] * (weight.ndim - 1))
    elif "dora_scale" in parts:
        lengths = parts.pop("dora_scale")
        lengths = lengths.reshape(*lengths.shape, *[1] * (weight.ndim - lengths.ndim))
    else:
        return weight
    others = [axis for axis in range(weight.ndim) if lengths.shape[axis] == 1]
    return weight * lengths / (torch.linalg.vector_norm(weight, dim=others, keepdim=True) + 1e-7)


def changes(update: Update, weight: Tensor) -> dict[str, Tensor]:
    """What the update adds, at a scale of 1, to the fp32 `weight` and to its bias."""
    parts = {name: part.to(weight) for name, part in update.parts.items()}
    alpha = float(update.parts["alpha"]) if parts.pop("alpha", None) is not None else 0
    difference, rank = _difference(parts)
    factor = alpha / rank if alpha and rank else update.factor or 1.0  # kohya reads an alpha of 0 as the rank
    if len(difference) != len(weight) or difference.numel() != weight.numel():
        raise ValueError(f"it makes {tuple(difference.shape)} for a weight of {tuple(weight.shape)}")
    found = {"weight": _decomposed(weight + factor * difference.reshape(weight.shape), parts) - weight}
    if "up_bias" in parts:
        found["bias"] = factor * parts.pop("up_bias")
    if "diff_bias" in parts:
        found["bias"] = parts.pop("diff_bias")
    if parts:
        raise ValueError(f"{', '.join(parts)} is left over")
    return found


def _check(update: Update, layer: Any) -> None:
    found = changes(update, torch.empty(layer.weight.shape, device="meta"))  # shapes only
    if "bias" in found and getattr(layer.bias, "shape", None) != found["bias"].shape:
        raise ValueError("it changes a bias that the layer doesn't have")
    if not all(part.float().isfinite().all() for part in update.parts.values()):
        raise ValueError("it holds NaN or infinity")


def bind(adapter: Adapter, layers: Layers) -> Bound:
    """Finds each update's layer. Refuses the whole adapter, before anything has changed, if any part doesn't fit."""
    bound, problems = [], []
    for name, update in adapter.updates.items():
        layer = layers.get(name.replace(".", "_"))
        try:
            if layer is None:
                raise ValueError("it matches no layer")
            _check(update, layer)
            bound.append((layer, update))
        except KeyError as error:
            problems.append(f"{name} (it lacks {error})")
        except (ValueError, RuntimeError) as error:
            problems.append(f"{name} ({error})")
    if problems:
        share = f"{len(problems)} of its {len(adapter.updates)} layers"
        listed = "; ".join(problems[:3])
        raise UserError(f"the LoRA '{adapter.name}' doesn't fit in {share}: use one made for this model. {listed}")
    return bound


@torch.no_grad()
def merge(scaled: Iterable[tuple[Any, Update, float]], originals: dict[Tensor, Tensor] | None = None) -> None:
    """Adds each (layer, update, scale). All start from the layer's present weight, so their order doesn't matter.

    originals: receives a host copy of each parameter that it doesn't have yet.
    """
    by_layer: dict[Any, list[tuple[Update, float]]] = {}
    for layer, update, scale in scaled:
        by_layer.setdefault(layer, []).append((update, scale))
    for layer, updates in by_layer.items():
        weight = layer.weight.float()
        total: dict[str, Tensor] = {}
        for update, scale in updates:
            for name, change in changes(update, weight).items():
                total[name] = total.get(name, 0) + scale * change
        for name, change in total.items():
            parameter = getattr(layer, name)
            if originals is not None and parameter not in originals:
                originals[parameter] = parameter.to("cpu", copy=True)
            parameter.copy_(parameter.float() + change)


class Merged:
    """Adapters that come and go. The weights that they change are kept in host memory, so taking out is exact."""

    def __init__(self) -> None:
        self._originals: dict[Tensor, Tensor] = {}
        self._present: list[tuple[Any, Update, float]] = []

    @torch.no_grad()
    def set(self, scaled: Sequence[tuple[Any, Update, float]]) -> None:
        if [(id(update), scale) for _, update, scale in scaled] == [(id(u), s) for _, u, s in self._present]:
            return
        for parameter, original in self._originals.items():
            parameter.copy_(original)
        merge(scaled, self._originals)
        self._present = list(scaled)
        if not scaled:
            self._originals = {}

    def keep(self) -> None:
        """What is merged now stays for good."""
        self._originals = {}
        self._present = []
