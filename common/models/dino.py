"""DINOv2, whose features training aligns with and judges samples by."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UserError, loading
from . import hub
from .text import load_frozen


def check_teacher(name: str) -> None:
    """Refuses a DINOv2 model whose config can't be loaded. It reads no weights, so it can precede long work."""
    from transformers import AutoConfig

    with loading("DINOv2 model", name):
        AutoConfig.from_pretrained(hub.locate(name, weights=False))


class Teacher:
    """DINOv2 patch features, the target of representation alignment (REPA, arXiv 2410.06940)."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoModel

        self.model = load_frozen(AutoModel, "DINOv2 model", name, dtype).to(device)
        if not self.model.config.model_type.startswith("dinov2"):
            raise UserError(f"'{name}' is a {self.model.config.model_type}: --dino needs a DINOv2 model")
        self._mean = torch.tensor([0.485, 0.456, 0.406], device=device).view(3, 1, 1)  # ImageNet's
        self._std = torch.tensor([0.229, 0.224, 0.225], device=device).view(3, 1, 1)

    def _features(self, frames: Tensor, size: Sequence[int]) -> Tensor:
        """Turns frames (B, 3, H, W) into features (B, tokens, D), of which the first is the class token."""
        frames = F.interpolate(frames, list(size), mode="bicubic", antialias=True)
        frames = ((frames + 1) / 2 - self._mean) / self._std
        return self.model(frames.to(self.model.dtype)).last_hidden_state

    @torch.no_grad()
    def summarise(self, pixels: Tensor) -> Tensor:
        """Returns the class token (B, D) of pixels (B, 3, T, H, W) in [-1, 1], at 224 px, averaged over 1-4 frames."""
        frames = pixels[:, :, :: math.ceil(pixels.shape[2] / 4)].transpose(1, 2)
        return self._features(frames.flatten(0, 1), (224, 224))[:, 0].float().unflatten(0, frames.shape[:2]).mean(1)

    @torch.no_grad()
    def __call__(self, pixels: Tensor, grid: Sequence[int]) -> Tensor:
        """Turns pixels (B, 3, T, H, W) in [-1, 1] into features (B, T, h, w, D), one for each cell of grid = (h, w)."""
        size = [n * self.model.config.patch_size for n in grid]
        features = self._features(pixels.transpose(1, 2).flatten(0, 1), size)[:, -grid[0] * grid[1] :]
        return features.reshape(len(pixels), -1, *grid, features.shape[-1])
