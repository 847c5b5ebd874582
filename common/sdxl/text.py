"""SDXL's two CLIP encoders, for prompts of any length up to a limit, with weights and embeddings."""

import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import UserError
from .embeddings import Embeddings

STEP = 1.1  # what round brackets multiply by, and square ones divide by
NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)"
MARK = re.compile(rf"(\\[\\()\[\]]|[(\[\]]|(?::\s*{NUMBER}\s*)?\)|\bBREAK\b)")
LOOKS_WEIGHTED = re.compile(rf":\s*{NUMBER}\s*\)|\bBREAK\b|\(\(")
Fragment = tuple[str, float]

MAX_WINDOWS = 8


def parse_emphasis(text: str) -> list[list[Fragment]]:
    """Returns the sections between BREAKs, each as texts with their weights. A bracket left open runs to the end."""
    texts: list[str | None] = []  # None for a BREAK
    weights: list[float] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}

    def multiply(start: int, factor: float) -> None:
        weights[start:] = [weight * factor for weight in weights[start:]]

    for i, piece in enumerate(MARK.split(text)):
        mark = piece if i % 2 else ""
        if mark in opened:
            opened[mark].append(len(texts))
        elif mark.endswith(")") and mark != "\\)" and opened["("]:
            multiply(opened["("].pop(), float(mark[1:-1]) if mark != ")" else STEP)
        elif mark == "]" and opened["["]:
            multiply(opened["["].pop(), 1 / STEP)
        elif piece:
            texts.append(None if mark == "BREAK" else piece[1:] if mark.startswith("\\") else piece)
            weights.append(1.0)
    for bracket, factor in (("(", STEP), ("[", 1 / STEP)):
        for start in opened[bracket]:
            multiply(start, factor)

    sections: list[list[Fragment]] = [[]]
    for (is_break, weight), run in itertools.groupby(zip(texts, weights), lambda pair: (pair[0] is None, pair[1])):
        pieces = [piece or "" for piece, _ in run]
        if is_break:
            sections += [[] for _ in pieces]
        else:
            sections[-1].append(("".join(pieces), weight))
    return sections


class Reading(NamedTuple):
    """How a prompt is read."""

    weights: bool = False  # whether weights in A1111's syntax are read
    embeddings: Embeddings | None = None
    clip_skip: int = 0  # layers left out, beyond the last, which SDXL always leaves out


PLAINLY = Reading()


class _Encoder(NamedTuple):
    key: str  # the encoder's key in an embedding's file
    tokenizer: Any
    model: Any


class _Token(NamedTuple):
    id: int
    weight: float = 1.0
    vector: Tensor | None = None  # an embedding's vector, which replaces the vocabulary's


def _encoders(pipe: Any) -> list[_Encoder]:
    both = [("clip_l", pipe.tokenizer, pipe.text_encoder), ("clip_g", pipe.tokenizer_2, pipe.text_encoder_2)]
    return [_Encoder(*parts) for parts in both if parts[2] is not None]


def _tokens(encoder: _Encoder, text: str, weight: float, embeddings: Embeddings | None) -> list[_Token]:
    tokens = []
    for i, piece in enumerate(embeddings.split(text) if embeddings else [text]):
        if embeddings and i % 2:
            tokens += [_Token(0, weight, vector) for vector in embeddings.vectors(piece, encoder.key)]
        else:
            ids = encoder.tokenizer(piece, add_special_tokens=False, verbose=False).input_ids
            tokens += [_Token(id_, weight) for id_ in ids]
    return tokens


def _windows(encoder: _Encoder, text: str, reading: Reading) -> list[list[_Token]]:
    room = encoder.tokenizer.model_max_length - 2
    windows = []
    for section in parse_emphasis(text) if reading.weights else [[(text, 1.0)]]:
        tokens = [token for fragment in section for token in _tokens(encoder, *fragment, reading.embeddings)]
        windows += [tokens[i : i + room] for i in range(0, max(len(tokens), 1), room)]
    if len(windows) > MAX_WINDOWS:
        size = f"{sum(map(len, windows))} tokens in {len(windows)} windows"
        raise UserError(f"the prompt {text[:40]!r}... has {size}: shorten it to {MAX_WINDOWS * room}, in {MAX_WINDOWS}")
    return windows


def count_windows(pipe: Any, *texts: str | None, reading: Reading = PLAINLY) -> int:
    """Returns how many windows of 77 tokens the longest of `texts` needs."""
    return max(len(_windows(encoder, text or "", reading)) for encoder in _encoders(pipe) for text in texts)


def _encode_windows(encoder: _Encoder, windows: list[list[_Token]], clip_skip: int) -> tuple[Tensor, Any]:
    """Encodes the windows, and returns their features (windows * 77, D) and the model's whole output."""
    tokenizer, model = encoder.tokenizer, encoder.model
    if not 0 <= clip_skip < model.config.num_hidden_layers:
        raise UserError(f"--clip-skip must be between 0 and {model.config.num_hidden_layers - 1}, not {clip_skip}")
    start, end, padding = (_Token(getattr(tokenizer, f"{name}_token_id")) for name in ("bos", "eos", "pad"))
    rows = [[start, *window, end] + [padding] * (tokenizer.model_max_length - 2 - len(window)) for window in windows]

    def put_vectors(module: nn.Module, inputs: object, vectors: Tensor) -> None:
        for place, token in enumerate(token for row in rows for token in row):
            if token.vector is not None:
                vectors.view(-1, vectors.shape[-1])[place] = token.vector.to(vectors)

    ids = torch.tensor([[token.id for token in row] for row in rows], device=model.device)
    with model.get_input_embeddings().register_forward_hook(put_vectors):
        output = model(ids, output_hidden_states=True)
    features = output.hidden_states[-2 - clip_skip]
    if any(token.weight != 1 for row in rows for token in row):
        weights = torch.tensor([[token.weight for token in row] for row in rows], device=model.device)
        plain = features.float()
        weighted = plain * weights[..., None]
        # As in A1111, each window is rescaled to the mean that it had before weighting.
        features = (weighted * plain.mean((1, 2), keepdim=True) / weighted.mean((1, 2), keepdim=True)).to(features)
    return features.flatten(0, 1), output


def encode_prompt(
    pipe: Any, text: str | None, windows: int, reading: Reading = PLAINLY, text_2: str | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the features (1, windows * 77, D) and the first window's pooled feature (1, P).

    text: the prompt, or None for an absent negative prompt.
    text_2: what the second encoder reads in place of `text`.
    """
    features = []
    for encoder, own in zip(_encoders(pipe), (text, text_2 or text)):
        filled = (_windows(encoder, own or "", reading) + [[]] * windows)[:windows]
        found, output = _encode_windows(encoder, filled, reading.clip_skip)
        features.append(found)
    pair = torch.cat(features, dim=-1)[None], output.text_embeds[:1]
    if text is None and text_2 is None and pipe.config.force_zeros_for_empty_prompt:
        return torch.zeros_like(pair[0]), torch.zeros_like(pair[1])
    return pair


def unread_syntax(texts: Iterable[str | None], weights: bool) -> dict[str, str]:
    """Returns a warning for each kind of prompt syntax that another tool would obey, and that we do not."""
    distinct = [text for text in dict.fromkeys(texts) if text]
    checks = {r"<(lora|lyco):": "names a LoRA, which is read as plain text: load it with --lora"}
    if weights:
        checks[r"\[[^\[\]]*(\||:\s*[\d.]+\s*\])"] = "changes from step to step in A1111, and here it does not"
    else:
        checks[LOOKS_WEIGHTED.pattern] = "looks weighted, and is read as plain text: pass --prompt-weights"
    hits = [(words, text) for pattern, words in checks.items() for text in distinct if re.search(pattern, text)]
    return {words: f"the prompt {text[:60]!r} {words}" for words, text in reversed(hits)}
