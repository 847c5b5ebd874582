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
BESIDE_THE_WEIGHT = {"alpha", "up_bias", "diff_bias"}


class _OtherShape(ValueError):
    """An update that was made for a layer of another size."""


def layer_names(
    model: nn.Module, prefixes: Iterable[str], spellings: Callable[[str], Iterable[str]] = lambda name: [name]
) -> dict[str, nn.Module]:
    """Returns `Layers` for each module with a weight, under each prefix and each spelling of its name."""
    modules = [(name, module) for name, module in model.named_modules() if hasattr(module, "weight")]
    names = [(spelling, module) for name, module in modules for spelling in spellings(name)]
    return {(prefix + name).replace(".", "_"): module for prefix in prefixes for name, module in names}


def _product(up: Tensor, down: Tensor, core: Tensor | None) -> Tensor:
    """Returns up @ down as (out, in * kernel).

    With a Tucker `core` (r, r, *kernel), `up` is (r, out) and the result is (out, in, *kernel).
    """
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
    """Returns a weight's unscaled change, and the rank that divides alpha. It pops what it uses from `parts`."""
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


def _apply_dora(weight: Tensor, parts: dict[str, Tensor]) -> Tensor:
    """Rescales the weight to DoRA's trained lengths. PEFT's are per output; LyCORIS's shape tells their axis."""
    if "magnitude" in parts:
        lengths = parts.pop("magnitude").reshape(-1, *[1] * (weight.ndim - 1))
    elif "dora_scale" in parts:
        lengths = parts.pop("dora_scale")
        lengths = lengths.reshape(*lengths.shape, *[1] * (weight.ndim - lengths.ndim))
    else:
        return weight
    others = [axis for axis in range(weight.ndim) if lengths.shape[axis] == 1]
    return weight * lengths / (torch.linalg.vector_norm(weight, dim=others, keepdim=True) + 1e-7)


def _factor(update: Update, rank: int | None) -> float:
    alpha = float(update.parts.get("alpha", 0))
    return alpha / rank if alpha and rank else update.factor or 1.0  # kohya reads an alpha of 0 as the rank


def _weight_change(update: Update, weight: Tensor) -> Tensor:
    """Returns what the update adds, at a scale of 1, to the whole fp32 `weight`."""
    parts = {name: part.to(weight) for name, part in update.parts.items() if name not in BESIDE_THE_WEIGHT}
    is_whole = "whole" in parts
    made, rank = (parts.pop("whole"), None) if is_whole else _difference(parts)
    if len(made) != len(weight) or made.numel() != weight.numel():
        raise _OtherShape(f"it makes {tuple(made.shape)} for a weight of {tuple(weight.shape)}")
    made = made.reshape(weight.shape)
    change = _apply_dora(made if is_whole else weight + _factor(update, rank) * made, parts) - weight
    if parts:
        raise ValueError(f"{', '.join(parts)} is left over")
    return change


def _bias_change(update: Update) -> Tensor | None:
    if "up_bias" in update.parts and "diff_bias" not in update.parts:
        return _factor(update, len(update.parts["down"])) * update.parts["up_bias"].float()
    return update.parts.get("diff_bias")


def changes_kind(update: Update, kind: str) -> bool:
    """Returns whether the update changes its layer's parameter of that name, such as "weight" or "bias"."""
    if kind == "weight":
        return update.parts.keys() != {"diff_bias"}
    return _bias_change(update) is not None


def add_update(
    total: Tensor, kind: str, rows: slice, update: Update, scale: float, read_weight: Callable[[], Tensor]
) -> None:
    """Adds an update to `total`, a contiguous fp32 copy of some `rows` of its layer's "weight" or "bias".

    A plain LoRA takes one product for those rows alone. Its relatives are rebuilt whole, from `read_weight()`.
    """
    parts = update.parts
    if kind == "bias":
        bias = _bias_change(update)
        assert bias is not None
        total.add_(bias[rows].to(total), alpha=scale)
    elif parts.keys() - BESIDE_THE_WEIGHT == {"up", "down"}:
        up, down = parts["up"][rows].flatten(1).to(total), parts["down"].flatten(1).to(total)
        total.view(len(total), -1).addmm_(up, down, alpha=scale * _factor(update, len(down)))
    else:
        total.add_(_weight_change(update, read_weight().to(total.device).float())[rows], alpha=scale)


def factors(update: Update, layer: str) -> tuple[Tensor, Tensor, float]:
    """Returns a plain LoRA's fp32 matrices up and down, and the scale of their product. Refuses its relatives."""
    if update.parts.keys() - BESIDE_THE_WEIGHT != {"up", "down"}:
        kinds, cure = "a DoRA, a LoHa, a LoKr or a whole matrix", "merge it with export_model.py, and start from that"
        raise UserError(f"the result must be a plain LoRA, and the given one has {kinds} for {layer}: {cure}")
    up, down = (update.parts[name].flatten(1).float() for name in ("up", "down"))
    return up, down, _factor(update, len(down))


def only_bias(update: Update) -> Update:
    """Returns an update without its change to the weight."""
    bias = _bias_change(update)
    return Update({} if bias is None else {"diff_bias": bias})


def fp32_copy(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Returns a contiguous fp32 copy on `device`. It converts after the move, so that half as many bytes travel."""
    return tensor.to(device).to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _check_fits(update: Update, layer: Any) -> None:
    if changes_kind(update, "weight"):
        _weight_change(update, torch.empty(layer.weight.shape, device="meta"))  # shapes only
    bias = _bias_change(update)
    if bias is not None and getattr(layer.bias, "shape", None) != bias.shape:
        raise _OtherShape("it changes a bias that the layer doesn't have")
    # A LoKr of two whole factors does not use its alpha, which ai-toolkit sets beyond what fp16 holds.
    unused = {"alpha"} if update.parts.keys() >= {"lokr_w1", "lokr_w2"} else set()
    if not all(part.float().isfinite().all() for name, part in update.parts.items() if name not in unused):
        raise ValueError("it holds NaN or infinity")


def bind(adapter: Adapter, layers: Layers) -> Bound:
    """Finds each update's layer. Refuses the whole adapter, before anything has changed, if any part doesn't fit."""
    bound = []
    other_shapes, unknown, damaged = [], [], []
    for name, update in adapter.updates.items():
        layer = layers.get(name.replace(".", "_"))
        if layer is None:
            unknown.append(f"{name} (it matches no layer)")
            continue
        try:
            _check_fits(update, layer)
            bound.append((layer, update))
        except _OtherShape as error:
            other_shapes.append(f"{name} ({error})")
        except KeyError as error:
            damaged.append(f"{name} (it lacks {error})")
        except (ValueError, RuntimeError) as error:
            damaged.append(f"{name} ({error})")
    if problems := other_shapes + unknown + damaged:
        cause = "it is damaged, or of a kind that can't be merged"
        if other_shapes:  # only a shape proves that it is another model's
            cause = "use one made for this model"
        elif unknown:
            cause = "it is for another model, or has names that can't be read here"
        share = f"{len(problems)} of its {len(adapter.updates)} layers"
        raise UserError(f"the LoRA '{adapter.name}' doesn't fit in {share}: {cause}. {'; '.join(problems[:3])}")
    return bound


@torch.no_grad()
def merge(scaled: Iterable[tuple[Any, Update, float]], originals: dict[Tensor, Tensor] | None = None) -> None:
    """Adds each (layer, update, scale). All start from the layer's present weight, so their order doesn't matter.

    originals: receives a host copy of each parameter that it doesn't have yet.
    """
    by_parameter: dict[tuple[Any, str], list[tuple[Update, float]]] = {}
    for layer, update, scale in scaled:
        for kind in ("weight", "bias"):
            if changes_kind(update, kind):
                by_parameter.setdefault((layer, kind), []).append((update, scale))
    for (layer, kind), updates in by_parameter.items():
        parameter = getattr(layer, kind)
        if originals is not None and parameter not in originals:
            originals[parameter] = parameter.to("cpu", copy=True)
        total = fp32_copy(parameter, parameter.device)
        for update, scale in updates:
            add_update(total, kind, slice(None), update, scale, layer.weight.detach)
        parameter.copy_(total)


class Merged:
    """A set of merged adapters that can change. The original weights are kept on the host, so unmerging is exact."""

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
        """Makes the present merge permanent, and frees the original weights."""
        self._originals = {}
        self._present = []
