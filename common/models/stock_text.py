"""A published family's text encoding, by its own pipeline's `encode_prompt`."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..errors import UserError, loading
from .encoders import TextEncoder, load_frozen, text_config
from .joyai_text import ChatTokenizer
from .published import Published
from .tokens import Tokenizer, companion_folder


def _pipeline(family: Published, **parts: Any) -> Any:
    """With only these parts."""
    import diffusers

    kind = getattr(diffusers, family.pipeline)
    required = [name for name, each in inspect.signature(kind).parameters.items() if each.default is each.empty]
    return kind(**dict.fromkeys(required) | parts)


def _stock_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with loading("tokenizer", name):
        return AutoTokenizer.from_pretrained(companion_folder(name, "tokenizer"))


def stock_tokenizer(family: Published, name: str, length: int) -> Tokenizer:
    """It counts a text's tokens, and gives shards their ids. The pipeline tokenises for itself."""
    bare = _pipeline(family)
    if hasattr(bare, "prompt_template_encode"):
        if length > bare.tokenizer_max_length:
            raise UserError(f"{family.name} reads at most {bare.tokenizer_max_length} tokens: lower --t5-len")
        return ChatTokenizer(name, length, (bare.prompt_template_encode, bare.prompt_template_encode_start_idx))
    return Tokenizer(name, length)


class StockEncoder(TextEncoder):
    takes_ids = False

    def __init__(self, family: Published, t5: str, t5_len: int, clip: str | None, *others: Any) -> None:
        self._family = family
        self.tokenizer_class = functools.partial(stock_tokenizer, family)  # type: ignore[assignment]
        super().__init__(t5, t5_len, clip, *others)
        parts = {}
        for setting, name, model in (("t5", t5, self.model), ("clip", clip, self.clip)):
            if folder := family.encoders.get(setting):
                parts[folder] = model
                parts[folder.replace("text_encoder", "tokenizer")] = _stock_tokenizer(str(name))
        self._pipe = _pipeline(family, **parts)

    def _load(self, dtype: torch.dtype) -> Any:
        import transformers

        if text_config(self.name).model_type in ("t5", "umt5"):
            return super()._load(dtype)
        # Without its head, whose logits nothing reads, and without its vision tower.
        whole = load_frozen(transformers.AutoModel, "text encoder", self.name, dtype)
        if hasattr(whole, "visual"):
            del whole.visual
        whole.config.get_text_config().use_cache = False
        return whole

    def _encode(self, texts: Sequence[str], pictures: Sequence[Image.Image]) -> tuple[Tensor, ...]:
        if pictures:
            raise UserError(f"the text encoder '{self.name}' can't look at pictures")
        return self._family.encode(self._pipe, texts, self.tokenizer.length, self.device)
