"""Several LoRAs as one, with their matrices side by side."""

import collections
import re
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

TRANSFORMER = "transformer"


class PlainLora:
    """Low-rank changes of a transformer's layers and its encoders', and whole differences of its small parameters."""

    def __init__(self) -> None:
        self._factors: dict[tuple[str, str], list[tuple[Tensor, Tensor]]] = collections.defaultdict(list)
        self.differences: dict[tuple[str, str], Tensor] = {}  # by layer, and "weight" or "bias"

    def add(self, layer: str, up: Tensor, down: Tensor, model: str = TRANSFORMER) -> None:
        """Adds up @ down to a layer of the transformer, or of the encoder "t5" or "clip"."""
        self._factors[model, layer].append((up, down))

    @property
    def suits_diffusers(self) -> bool:
        """Returns False if diffusers' loader would silently drop a part."""
        return not self.differences and all(model != "t5" for model, _ in self._factors)

    def tensors(self, rename: Callable[[str], str], encoders: Mapping[str, str]) -> dict[str, Tensor]:
        """Returns a file's tensors. `rename` names a layer of the transformer, and `encoders` are a family's.

        Alpha is the rank. A model's layers are padded to one rank, since diffusers would give them all one alpha.
        """
        ranks: dict[str, int] = collections.defaultdict(int)
        for (model, _), pairs in self._factors.items():
            ranks[model] = max(ranks[model], sum(len(down) for _, down in pairs))
        found = {}
        for (model, layer), pairs in self._factors.items():
            layer = re.sub(r"^(text_model\.)?", "text_model.", layer) if model == "clip" else layer
            name = rename(layer) if model == TRANSFORMER else f"{encoders.get(model, 'text_encoder')}.{layer}"
            up, down = (torch.cat(halves, dim=axis) for halves, axis in zip(zip(*pairs), (1, 0)))
            found[f"{name}.lora_A.weight"] = F.pad(down, (0, 0, 0, ranks[model] - len(down)))
            found[f"{name}.lora_B.weight"] = F.pad(up, (0, ranks[model] - len(down)))
        endings = {"weight": "diff", "bias": "diff_b"}
        return found | {f"{rename(layer)}.{endings[kind]}": each for (layer, kind), each in self.differences.items()}
