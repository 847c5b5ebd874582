"""Changing the LoRAs of a loaded DiT pipeline. The weights keep their addresses, so its graphs stay valid."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..models.adapter_files import adapter_scales, joined_source, loaded_names, new_adapter_name
from ..models.adapters import Merged
from ..models.frozen import Frozen
from ..models.load import Model, with_student
from ..models.text import TextEncoder
from ..models.weights import Lora, read_lora
from ..runtime.teams import taking_turns
from .flow import Flow


class Swapper:
    """Merges other LoRAs into a loaded model. A changed tensor is read from its file again, so no error builds up."""

    def __init__(self, model: Model, encoder: TextEncoder) -> None:
        self._model, self._encoder, self._merged = model, encoder, Merged()
        self._weights = model.weights
        self._present: list[Lora] = []
        self.frozen: Frozen | None = None  # an engine has none
        self._merged.set(self._weights.merger.for_encoders(encoder.model, encoder.clip))

    def use(self, loras: Sequence[Lora]) -> None:
        """Makes these the LoRAs beside the model's own. A refusal leaves the model as it was."""
        if [(id(each.adapter), each.scale) for each in loras] == [(id(x.adapter), x.scale) for x in self._present]:
            return
        if not self.frozen:
            raise UserError("an engine's weights are fixed: give the LoRA to build_trt.py, and as --lora")
        weights, encoder = self._model.weights.with_loras(loras), self._encoder
        weights.merger.check_clip(encoder.clip is not None)
        in_encoders = weights.merger.for_encoders(encoder.model, encoder.clip)
        if encoder.is_released and (in_encoders or self._weights.merger.changes_text):
            raise UserError("a LoRA changes the text encoder, which has left: load the pipeline without `texts`")
        changed = {
            name for name in weights.shapes if weights.merger.changes(name) or self._weights.merger.changes(name)
        }
        self.frozen.refill(changed, weights, encoder.device)
        self._merged.set(in_encoders)
        self._weights, self._present = weights, list(loras)


class LoraMethods:
    """The part of `DiTPipeline` with diffusers' LoRA methods. With several ranks, all make the same calls."""

    model: Model
    scheduler: Flow
    swapper: Swapper
    _adapters: dict[str, Lora]
    _active: list[str]

    def use_loras(self, loras: Sequence[Lora]) -> None:
        """Merges these LoRAs in place of those of earlier calls. A distilled one brings its steps and guidance."""
        spec = with_student(self.model.spec, [each.record for each in loras])
        with torch.no_grad():
            self.swapper.use(loras)
        self.scheduler = Flow(self.model.family, self.model.config, spec)

    @taking_turns
    def load_lora_weights(
        self,
        source: str | Path | Mapping[str, Tensor],
        adapter_name: str | None = None,
        *,
        weight_name: str | None = None,
        subfolder: str | None = None,
    ) -> None:
        """Loads a LoRA from a file, folder, hub name or tensors. As in diffusers, it becomes the one active adapter."""
        name = new_adapter_name(adapter_name, self._adapters)
        lora = read_lora(joined_source(source, subfolder, weight_name))
        self.use_loras([lora])
        self._adapters[name], self._active = lora, [name]

    @taking_turns
    def set_adapters(self, adapter_names: str | Sequence[str], adapter_weights: Any = 1.0) -> None:
        names = loaded_names(adapter_names, self._adapters)
        scales = adapter_scales(adapter_weights, len(names))
        loras = [self._adapters[name]._replace(scale=float(scale)) for name, scale in zip(names, scales)]
        self.use_loras(loras)
        self._adapters |= zip(names, loras)
        self._active = names

    def get_active_adapters(self) -> list[str]:
        return list(self._active)

    @taking_turns
    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        gone = loaded_names(adapter_names, self._adapters)
        self._active = [name for name in self._active if name not in gone]
        self.use_loras([self._adapters[name] for name in self._active])
        self._adapters = {name: lora for name, lora in self._adapters.items() if name not in gone}

    def unload_lora_weights(self) -> None:
        """Removes every adapter of `load_lora_weights`. Those that the pipeline was loaded with stay."""
        self.delete_adapters(list(self._adapters))
