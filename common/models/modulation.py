"""The blocks' modulation layers, computed ahead for many calls in one pass, so that their weights stay on the host.

They read only the timestep, the guidance and the pooled text, which are known before the latents are.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .quantize import widen
from .text import Condition

ROWS = 32  # of a pass. Fewer are padded to this, so that a row's rounding never depends on the others.
Call = tuple[Tensor, Condition]  # a batch's timestep and condition, of which the text is not read


class _Columns(nn.Module):
    """Stands in for a layer, and picks that layer's output from its block's."""

    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.start, self.stop = start, stop

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs[:, self.start : self.stop]


class ModulationAhead:
    """Takes the modulation layers out of a model's blocks, which then get those layers' outputs as their `temb`.

    A call brings them as `condition.modulation`. One that does not pays for a pass of its own.

    layers: as `Family.modulation_layers`. embed: gives the `temb` that the layers would have read.
    """

    def __init__(
        self, model: nn.Module, blocks: Sequence[nn.Module], layers: Mapping[str, str], embed: Callable[..., Tensor]
    ) -> None:
        self._embed = functools.partial(embed, model)
        self._layers: list[Any] = []
        self._current: Tensor | None = None
        self.width = 0
        for block in blocks:
            start, own = self.width, dict(block.named_modules())
            for name in filter(own.__contains__, layers):
                self._layers.append(own[name])
                first, self.width = self.width, self.width + own[name].out_features
                block.set_submodule(name, _Columns(first - start, self.width - start))
                block.set_submodule(layers[name], nn.Identity())
            block.register_forward_pre_hook(functools.partial(self._hand_over, start, self.width), with_kwargs=True)
        model.register_forward_pre_hook(self._begin)
        model.register_forward_hook(self._end)

    @torch.no_grad()
    def compute(self, calls: Sequence[Call]) -> Sequence[Tensor]:
        """Returns each call's outputs, (B, width), with one visit of each layer to the device."""
        embedded = [self._embed(*call) for call in calls]
        sizes = [len(each) for each in embedded]
        inputs = F.pad(F.silu(torch.cat(embedded)), (0, 0, 0, -sum(sizes) % ROWS))
        table = inputs.new_empty(len(inputs), self.width)
        for layer, columns in zip(self._layers, table.split([layer.out_features for layer in self._layers], dim=1)):
            weight = layer.weight.to(inputs.device, non_blocking=True)
            weight = widen(weight, getattr(layer, "scale", None), inputs.dtype)
            for rows, outputs in zip(inputs.split(ROWS), columns.split(ROWS)):
                outputs.copy_(F.linear(rows, weight, layer.bias))
            del weight  # before the next arrives
        return table[: sum(sizes)].split(sizes)

    def _begin(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        _, timestep, condition, _ = inputs
        self._current = (
            self.compute([(timestep, condition)])[0] if condition.modulation is None else condition.modulation
        )

    def _hand_over(self, start: int, stop: int, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        assert self._current is not None and "temb" in kwargs
        return args, kwargs | {"temb": self._current[:, start:stop].contiguous()}

    def _end(self, *_: object) -> None:
        self._current = None
