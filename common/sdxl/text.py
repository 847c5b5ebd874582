"""SDXL's two CLIP encoders, for prompts of any length up to a limit."""

from typing import Any

import torch
from torch import Tensor

from ..errors import UserError

MAX_WINDOWS = 8


def _encoders(pipe: Any) -> list[tuple[Any, Any]]:
    pairs = [(pipe.tokenizer, pipe.text_encoder), (pipe.tokenizer_2, pipe.text_encoder_2)]
    return [pair for pair in pairs if pair[1] is not None]


def _pieces(tokenizer: Any, text: str) -> list[list[int]]:
    ids, room = tokenizer(text, add_special_tokens=False, verbose=False).input_ids, tokenizer.model_max_length - 2
    if len(ids) > MAX_WINDOWS * room:
        raise UserError(f"the prompt {text[:40]!r}... has {len(ids)} tokens: shorten it to {MAX_WINDOWS * room}")
    return [ids[i : i + room] for i in range(0, len(ids), room)]


def count_windows(pipe: Any, *texts: str | None) -> int:
    """How many windows of 77 tokens the longest of `texts` needs."""
    return max(len(_pieces(tokenizer, text or "")) or 1 for tokenizer, _ in _encoders(pipe) for text in texts)


def encode_prompt(pipe: Any, text: str | None, windows: int) -> tuple[Tensor, Tensor]:
    """-> features (1, windows * 77, D) and the first window's pooled feature (1, P). None: no negative prompt."""
    features = []
    for tokenizer, encoder in _encoders(pipe):
        pieces, length = _pieces(tokenizer, text or ""), tokenizer.model_max_length
        rows = [[tokenizer.bos_token_id, *ids, tokenizer.eos_token_id] for ids in (pieces + [[]] * windows)[:windows]]
        ids = torch.tensor([row + [tokenizer.pad_token_id] * (length - len(row)) for row in rows])
        output = encoder(ids.to(encoder.device), output_hidden_states=True)
        features.append(output.hidden_states[-2].flatten(0, 1))
    pair = torch.cat(features, dim=-1)[None], output.text_embeds[:1]
    if text is None and pipe.config.force_zeros_for_empty_prompt:
        return torch.zeros_like(pair[0]), torch.zeros_like(pair[1])
    return pair
