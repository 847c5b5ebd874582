"""The frozen encoders: captions through T5, a decoder model or CLIP, and pictures through DINOv2."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..errors import UserError, loading
from ..runtime.hashes import hash_tensors
from ..runtime.placement import moved
from .tokens import Tokenizer, encoder_folder

DEFAULT_T5 = "google/flan-t5-base"
DEFAULT_CLIP = "openai/clip-vit-base-patch32"
DEFAULT_DINO = "facebook/dinov2-small"
FINGERPRINT_VALUES = 1 << 16  # of each matrix
T5_KINDS = ("t5", "mt5", "umt5")
# What follows the timestep in a model's call: the text's states, its mask or None if nothing is padded, and any others.
Conditioning = Sequence[Any]
SELF_FEEDING = ("bart", "mbart", "mvp", "plbart")  # encoder-decoders that make their decoder's input themselves


def load_frozen(loader: Any, what: str, name: str, dtype: torch.dtype) -> Any:
    with loading(what, name):
        model, report = loader.from_pretrained(encoder_folder(name), dtype=dtype, output_loading_info=True)
    if report["missing_keys"]:
        raise UserError(f"'{name}' is not a complete {what}: it lacks {sorted(report['missing_keys'])[0]}")
    return model.eval().requires_grad_(False)


def text_config(name: str) -> Any:
    from transformers import AutoConfig

    with loading("text encoder", name, "--t5"):
        return AutoConfig.from_pretrained(encoder_folder(name, weights=False))


def text_width(name: str) -> int:
    return text_config(name).get_text_config().hidden_size


def check_text_encoder(name: str, length: int) -> None:
    """Refuses, from its config alone, a model that can't turn `length` tokens into a feature for each."""
    from transformers import MODEL_MAPPING

    config = text_config(name)
    if config.model_type in T5_KINDS:
        return
    kind = MODEL_MAPPING.get(type(config), None)
    needs_pictures = hasattr(kind, "get_text_features") or getattr(kind, "main_input_name", None) != "input_ids"
    if needs_pictures or (config.is_encoder_decoder and config.model_type not in SELF_FEEDING):
        cure = "use a T5, or a decoder model such as Qwen"
        raise UserError(f"the text encoder '{name}' is a {config.model_type}, which can't be run as --t5: {cure}")
    positions = getattr(config.get_text_config(), "max_position_embeddings", length)
    if length > positions:
        raise UserError(f"the text encoder '{name}' takes at most {positions} tokens: lower --t5-len")


class TextEncoder:
    """Token ids -> the DiT's conditioning: a feature for each token and, with `clip`, a pooled one.

    With `offload` the weights stay in host memory, and visit the device for each `encode`.
    """

    tokenizer_class = Tokenizer
    _digest: str | None = None
    takes_ids = True  # or else only `encode` gives what the model was trained on

    def __init__(
        self,
        t5: str,
        t5_len: int,
        clip: str | None,
        clip_len: int,
        device: torch.device,
        dtype: torch.dtype,
        offload: bool = False,
    ) -> None:
        import transformers

        self.name, self.device = t5, device
        self.tokenizer = self.tokenizer_class(t5, t5_len)
        self.model = self._load(dtype).to("cpu" if offload else device)
        self.clip = load_frozen(transformers.CLIPTextModel, "CLIP model", clip, dtype).to(device) if clip else None
        self.clip_tokenizer = Tokenizer(clip, clip_len) if clip else None
        self._offload = offload

    def _load(self, dtype: torch.dtype) -> Any:
        import transformers

        if text_config(self.name).model_type in T5_KINDS:
            safe = torch.float32 if dtype == torch.float16 else dtype  # T5's activations overflow fp16
            return load_frozen(transformers.AutoModelForTextEncoding, "text encoder", self.name, safe)
        return self._trim(load_frozen(transformers.AutoModel, "text encoder", self.name, dtype))

    def _trim(self, whole: Any) -> Any:
        language = getattr(whole, "language_model", whole)
        language.config.use_cache = False
        if hasattr(language, "norm"):
            language.norm = torch.nn.Identity()  # JoyAI-Image reads Qwen's last layer before this norm
        return self._part_to_keep(whole, language)

    def _part_to_keep(self, whole: Any, language: Any) -> Any:
        return language

    def release(self) -> None:
        """Frees the weights. Only the tokenizers and `digest` work afterwards."""
        self._digest = self.digest()
        self.model.to("meta")

    def digest(self) -> str:
        """Of a few embeddings, alike in fp32 and bf16. Checkpoints of every version record it."""
        if self._digest:
            return self._digest
        tables = [model.get_input_embeddings().weight for model in (self.model, self.clip) if model is not None]
        return hash_tensors({str(i): table[:64].bfloat16() for i, table in enumerate(tables)})[:12]

    def fingerprint(self) -> str:
        """Tells encoders apart, also from their fine-tunes, by signs in every matrix: no precision changes those."""
        weights = [weight for model in (self.model, self.clip) if model is not None for weight in model.parameters()]
        signs = [weight.flatten()[:FINGERPRINT_VALUES].signbit() for weight in weights if weight.ndim > 1]
        return hash_tensors({}, sorted(hash_tensors({"": part}) for part in signs))[:12]  # names may change

    def tokenize(self, texts: Sequence[str], trim: bool = False) -> dict[str, Tensor]:
        """The arrays of a shard: `t5_ids`, `t5_mask` and, with CLIP, `clip_ids`."""
        tokens = self.tokenizer(texts, trim)
        arrays = {"t5_ids": tokens.ids, "t5_mask": tokens.mask}
        if self.clip_tokenizer:
            arrays["clip_ids"] = self.clip_tokenizer(texts).ids
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _pooled(self, tokens: dict[str, Tensor]) -> tuple[Tensor, ...]:
        if self.clip is None:
            return ()
        return (self.clip(input_ids=tokens["clip_ids"].to(self.device).long()).pooler_output,)

    def _attention_mask(self, mask: Tensor) -> Tensor:
        """Gives T5 a finished bias. With a plain mask, transformers waits for the GPU to see if it hides anything."""
        if self.model.config.model_type not in T5_KINDS:
            return mask
        dtype = self.model.dtype
        return torch.where(mask, 0.0, torch.finfo(dtype).min).to(dtype)[:, None, None]

    @torch.no_grad()
    def __call__(self, tokens: dict[str, Tensor]) -> tuple[Tensor, ...]:
        """-> text (B, L, D), mask (B, L) and, with CLIP, pooled (B, P)."""
        ids, mask = tokens["t5_ids"].to(self.device).long(), tokens["t5_mask"].to(self.device).bool()
        text = self.model(input_ids=ids, attention_mask=self._attention_mask(mask)).last_hidden_state
        start = self.tokenizer.dropped
        return text[:, start:], mask[:, start:], *self._pooled(tokens)

    @torch.no_grad()
    def encode(self, texts: Sequence[str], pictures: Sequence[Image.Image] = ()) -> tuple[Tensor, ...]:
        """As a call, from texts, and padded little. Every text is read together with all the `pictures`."""
        with moved(self.model, self.device) if self._offload else contextlib.nullcontext():
            return self._encode(texts, pictures)

    def _encode(self, texts: Sequence[str], pictures: Sequence[Image.Image]) -> tuple[Tensor, ...]:
        if pictures:
            raise UserError(f"the text encoder '{self.name}' can't look at pictures")
        return self(self.tokenize(texts, trim=True))


def check_teacher(name: str) -> None:
    """Before long work, and without its weights."""
    from transformers import AutoConfig

    with loading("DINOv2 model", name):
        AutoConfig.from_pretrained(name)


class Teacher:
    """DINOv2 patch features, the target of representation alignment (REPA, arXiv 2410.06940)."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AutoModel

        self.model = load_frozen(AutoModel, "DINOv2 model", name, dtype).to(device)
        if not self.model.config.model_type.startswith("dinov2"):
            raise UserError(f"'{name}' is a {self.model.config.model_type}: --dino needs a DINOv2 model")
        self._mean = torch.tensor([0.485, 0.456, 0.406], device=device).view(3, 1, 1)  # ImageNet's
        self._std = torch.tensor([0.229, 0.224, 0.225], device=device).view(3, 1, 1)

    def _read(self, frames: Tensor, size: Sequence[int]) -> Tensor:
        """(B, 3, H, W) -> (B, tokens, D), of which the first is the class token."""
        frames = F.interpolate(frames, list(size), mode="bicubic", antialias=True)
        frames = ((frames + 1) / 2 - self._mean) / self._std
        return self.model(frames.to(self.model.dtype)).last_hidden_state

    @torch.no_grad()
    def summarise(self, pixels: Tensor) -> Tensor:
        """(B, 3, T, H, W) in [-1, 1] -> (B, D): the class token at 224 px, averaged over up to four frames."""
        frames = pixels[:, :, :: math.ceil(pixels.shape[2] / 4)].transpose(1, 2)
        return self._read(frames.flatten(0, 1), (224, 224))[:, 0].float().unflatten(0, frames.shape[:2]).mean(1)

    @torch.no_grad()
    def __call__(self, pixels: Tensor, grid: Sequence[int]) -> Tensor:
        """(B, 3, T, H, W) in [-1, 1] -> (B, T, h, w, D), one feature for each cell of grid = (h, w)."""
        size = [n * self.model.config.patch_size for n in grid]
        features = self._read(pixels.transpose(1, 2).flatten(0, 1), size)[:, -grid[0] * grid[1] :]
        return features.reshape(len(pixels), -1, *grid, features.shape[-1])
