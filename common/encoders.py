"""The frozen encoders: captions through T5, a decoder model or CLIP, and pictures through DINOv2."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.cli import UserError, loading
from common.records import hash_tensors

DEFAULT_T5 = "google/flan-t5-base"
DEFAULT_CLIP = "openai/clip-vit-base-patch32"


class Tokens(NamedTuple):
    ids: np.ndarray  # (N, length) int64
    mask: np.ndarray  # (N, length) bool
    truncated: int  # how many texts lost their end
    unknown: int  # how many hold a token outside the vocabulary


class Tokenizer:
    """Texts -> ids of one length, padded on the right."""

    def __init__(self, name: str, length: int) -> None:
        from transformers import AutoTokenizer

        with loading("tokenizer", name):
            # split_special_tokens: a caption that contains "</s>" is text, not an end marker.
            self.inner = AutoTokenizer.from_pretrained(name, split_special_tokens=True)
        if len(self.inner) <= len(self.inner.all_special_ids) + 1:
            raise UserError(f"'{name}' has no tokenizer files: save the tokenizer beside the model")
        self.length = length

    def __call__(self, texts: Sequence[str]) -> Tokens:
        inner = self.inner
        pad = next((i for i in (inner.pad_token_id, inner.eos_token_id) if i is not None), 0)
        ids = np.full((len(texts), self.length), pad, dtype=np.int64)
        mask = np.zeros(ids.shape, dtype=bool)
        truncated = unknown = 0
        for i, row in enumerate(inner(list(texts), verbose=False).input_ids):
            closed = bool(row) and row[-1] == inner.eos_token_id
            unknown += inner.unk_token_id in row[: len(row) - closed]  # CLIP's unknown token is its end token
            if len(row) > self.length:
                truncated += 1
                row = row[: self.length - closed] + row[len(row) - closed :]
            row = row or [pad]  # a decoder's tokenizer gives nothing for "", and attention needs one token
            ids[i, : len(row)], mask[i, : len(row)] = row, True
        return Tokens(ids, mask, truncated, unknown)


def _frozen(loader: Any, what: str, name: str, dtype: torch.dtype) -> Any:
    with loading(what, name):
        model, report = loader.from_pretrained(name, dtype=dtype, output_loading_info=True)
    if report["missing_keys"]:
        raise UserError(f"'{name}' is not a complete {what}: it lacks {sorted(report['missing_keys'])[0]}")
    return model.eval().requires_grad_(False)


def text_config(name: str) -> Any:
    from transformers import AutoConfig

    with loading("text encoder", name):
        return AutoConfig.from_pretrained(name)


def text_width(name: str) -> int:
    return text_config(name).get_text_config().hidden_size


class TextEncoder:
    """Token ids -> the DiT's conditioning: a feature for each token and, with `clip`, a pooled one."""

    def __init__(
        self, t5: str, t5_len: int, clip: str | None, clip_len: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        import transformers

        self.device, self.tokenizer = device, Tokenizer(t5, t5_len)
        if text_config(t5).model_type in ("t5", "mt5", "umt5"):
            safe = torch.float32 if dtype == torch.float16 else dtype  # T5's activations overflow fp16
            self.model = _frozen(transformers.AutoModelForTextEncoding, "text encoder", t5, safe)
        else:
            model = _frozen(transformers.AutoModel, "text encoder", t5, dtype)
            self.model = getattr(model, "language_model", model)
            self.model.config.use_cache = False
            if hasattr(self.model, "norm"):
                self.model.norm = torch.nn.Identity()  # JoyAI-Image reads Qwen's last layer before this norm
        self.model.to(device)
        self.clip = _frozen(transformers.CLIPTextModel, "CLIP model", clip, dtype).to(device) if clip else None
        self.clip_tokenizer = Tokenizer(clip, clip_len) if clip else None

    def digest(self) -> str:
        """Tells encoders apart by a little of their weights, whatever their path and precision."""
        tables = [model.get_input_embeddings().weight for model in (self.model, self.clip) if model is not None]
        return hash_tensors({str(i): table[:64].bfloat16() for i, table in enumerate(tables)})[:12]

    def tokenize(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """The arrays of a shard: `t5_ids`, `t5_mask` and, with CLIP, `clip_ids`."""
        tokens = self.tokenizer(texts)
        arrays = {"t5_ids": tokens.ids, "t5_mask": tokens.mask}
        if self.clip_tokenizer:
            arrays["clip_ids"] = self.clip_tokenizer(texts).ids
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    @torch.no_grad()
    def __call__(self, tokens: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """-> text (B, L, D), mask (B, L) and, with CLIP, pooled (B, P)."""
        ids, mask = tokens["t5_ids"].to(self.device).long(), tokens["t5_mask"].to(self.device).bool()
        text = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        if self.clip is None:
            return text, mask
        return text, mask, self.clip(input_ids=tokens["clip_ids"].to(self.device).long()).pooler_output


class Teacher:
    """DINOv2 patch features, the target of representation alignment (REPA, arXiv 2410.06940)."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoModel

        self.model = _frozen(AutoModel, "DINOv2 model", name, dtype).to(device)
        if not self.model.config.model_type.startswith("dinov2"):
            raise UserError(f"'{name}' is a {self.model.config.model_type}: --dino needs a DINOv2 model")
        self._mean = torch.tensor([0.485, 0.456, 0.406], device=device).view(3, 1, 1)  # ImageNet's
        self._std = torch.tensor([0.229, 0.224, 0.225], device=device).view(3, 1, 1)

    @torch.no_grad()
    def __call__(self, pixels: Tensor, grid: Sequence[int]) -> Tensor:
        """(B, 3, T, H, W) in [-1, 1] -> (B, T, h, w, D), one feature for each cell of grid = (h, w)."""
        size = [n * self.model.config.patch_size for n in grid]
        frames = F.interpolate(pixels.transpose(1, 2).flatten(0, 1), size, mode="bicubic", antialias=True)
        frames = ((frames + 1) / 2 - self._mean) / self._std
        features = self.model(frames.to(self.model.dtype)).last_hidden_state[:, -grid[0] * grid[1] :]
        return features.reshape(len(pixels), -1, *grid, features.shape[-1])
