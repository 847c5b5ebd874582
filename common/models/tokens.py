"""Texts to token ids, and finding an encoder's tokenizer."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ..errors import UserError, loading
from . import hub

ORIGINAL_ENCODER = "JoyAI-Image-Und"
ENCODER_FOLDERS = ("text_encoder", ORIGINAL_ENCODER)  # within a pipeline's folder
MARKER = re.compile(r"(<\|\w+\|>)")  # a special token in a chat template
T5_END = 1  # the id of </s> in every T5 vocabulary


def _within_pipeline(name: str) -> str:
    return next((str(Path(name, part)) for part in ENCODER_FOLDERS if hub.has_part(str(name), part)), str(name))


def encoder_folder(name: str, weights: bool = True) -> str:
    """Returns a path or name that transformers can load, for an encoder's name or its pipeline's folder."""
    return hub.locate(_within_pipeline(name), weights)


def companion_folder(name: str, kind: str) -> str:
    """Returns where an encoder's "tokenizer" or "processor" is. A diffusers pipeline keeps them beside the encoder."""
    name = _within_pipeline(name)
    beside = re.sub(r"(?<![^/])text_encoder(_\d)?/?$", rf"{kind}\1", name)
    if (remote := hub.split(beside)) and not hub.repository(remote[0]).within(remote[1]):
        beside = name
    has_its_own = Path(name, "tokenizer_config.json").exists() and not Path(beside).exists()
    if not has_its_own and Path(name).exists() and not Path(beside).exists():
        raise UserError(f"{beside} is missing, which the text encoder beside it needs: fetch it again")
    return hub.locate(name if has_its_own else beside, weights=False)


def round_length(tokens: int) -> int:
    """Rounds up to 16, 24, 32, 48, 64, 96, ...: few shapes to compile and capture, and under a third of padding."""
    power = max(16, 1 << (tokens - 1).bit_length())
    return power * 3 // 4 if 16 < tokens <= power * 3 // 4 else power


def spare_keys(keys: int) -> int:
    """Returns how many more masked keys make a length that every attention kernel of a GPU takes with a mask.

    Compiled, the memory-efficient kernel needs a multiple of 8. cuDNN's can give NaN gradients at 64 over a multiple
    of 128 (pytorch/pytorch#196678).
    """
    spare = -keys % 8
    return spare + 8 if (keys + spare) % 128 == 64 else spare


class Tokens(NamedTuple):
    ids: np.ndarray  # (N, length) int64
    mask: np.ndarray  # (N, length) bool
    truncated: int  # how many texts lost their end
    unknown: int  # how many hold a token outside the vocabulary


class Tokenizer:
    """Turns texts into ids of one length, padded on the right."""

    dropped = 0  # leading tokens that the encoder reads and the DiT doesn't; `length` counts those after them

    def __init__(self, name: str, length: int) -> None:
        from transformers import AutoTokenizer

        with loading("tokenizer", name, "--t5 or --clip"):
            # split_special_tokens: a caption that contains "</s>" is text, not an end marker.
            self.inner = AutoTokenizer.from_pretrained(companion_folder(name, "tokenizer"), split_special_tokens=True)
        if len(self.inner) <= len(self.inner.all_special_ids) + 1:
            raise UserError(f"'{name}' has no tokenizer files: save the tokenizer beside the model")
        self.length = length

    def rows(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's ids, uncut."""
        return self.inner(list(texts), verbose=False).input_ids

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """Returns how many tokens of each text the DiT gets."""
        return [min(max(len(row) - self.dropped, 1), self.length) for row in self.rows(texts)]

    def length_to_fit(self, texts: Sequence[str]) -> int:
        """Returns the least `length` that cuts none of the texts."""
        return max(map(len, self.rows(texts))) - self.dropped

    def __call__(self, texts: Sequence[str], trim: bool = False) -> Tokens:
        """Tokenises and pads the texts. With `trim`, the padding ends at the longest text's `round_length`."""
        inner, rows = self.inner, self.rows(texts)
        pad = next((i for i in (inner.pad_token_id, inner.eos_token_id) if i is not None), 0)
        needed = round_length(max(map(len, rows)) - self.dropped) if trim else self.length
        width = self.dropped + min(needed, self.length)
        ids = np.full((len(texts), width), pad, dtype=np.int64)
        mask = np.zeros(ids.shape, dtype=bool)
        truncated = unknown = 0
        for i, row in enumerate(rows):
            closed = bool(row) and row[-1] == inner.eos_token_id
            unknown += inner.unk_token_id in row[: len(row) - closed]  # CLIP's unknown token is its end token
            if len(row) > width:
                truncated += 1
                row = row[: width - closed] + row[len(row) - closed :]
            row = row or [pad]  # a decoder's tokenizer gives nothing for "", and attention needs one token
            ids[i, : len(row)], mask[i, : len(row)] = row, True
        return Tokens(ids, mask, truncated, unknown)

    def could_have_made(self, rows: Sequence[list[int]]) -> bool:
        """Returns whether ids that came without their texts look like this tokenizer's."""
        if self.dropped or max(max(row, default=0) for row in rows) >= len(self.inner) + 128:  # T5 has spare ids
            return False
        if self.inner.eos_token_id == T5_END and self.rows([""]) == [[T5_END]]:
            return True
        again = self.rows(self.inner.batch_decode(rows, skip_special_tokens=True))
        return 2 * sum(row == other and row[-1:] != [T5_END] for row, other in zip(rows, again)) > len(rows)


class ChatTokenizer(Tokenizer):
    """Puts each text where a chat template has {}. Only the template's markers become special tokens."""

    def __init__(self, name: str, length: int, template: str, dropped: int = 0) -> None:
        super().__init__(name, length)
        self.dropped = dropped
        self._added = self.inner.get_added_vocab()
        if missing := [marker for marker in MARKER.findall(template) if marker not in self._added]:
            raise UserError(f"the tokenizer of '{name}' has no {missing[0]}: the model's template needs Qwen's")
        pieces: list[str] = MARKER.split(template)
        slot = next(i for i, piece in enumerate(pieces) if "{}" in piece)
        self._head = self._template_ids(pieces[:slot])
        self._tail = self._template_ids(pieces[slot + 1 :])
        self._before, self._after = pieces[slot].split("{}")  # plain text, whose tokens may merge with the prompt's

    @classmethod
    def with_own_template(cls, name: str, length: int, **options: bool) -> Self:
        """Returns a tokenizer with the template that its own files hold, for a single message of the user's."""
        with loading("chat template", name):
            message = {"role": "user", "content": "{}"}
            apply = Tokenizer(name, length).inner.apply_chat_template
            return cls(name, length, apply([message], tokenize=False, add_generation_prompt=True, **options))

    def _plain(self, texts: Sequence[str]) -> list[list[int]]:
        return self.inner(list(texts), add_special_tokens=False, verbose=False).input_ids

    def _template_ids(self, pieces: Sequence[str]) -> list[int]:
        rows = [[self._added[piece]] if piece in self._added else self._plain([piece])[0] for piece in pieces]
        return [token for row in rows for token in row]

    def rows(self, texts: Sequence[str]) -> list[list[int]]:
        middles = self._plain([self._before + text + self._after for text in texts])
        return [self._head + middle + self._tail for middle in middles]

    def marker_ids(self, markers: Sequence[str]) -> list[int]:
        return [self._added[marker] for marker in markers]

    def row_after(self, pictures: Sequence[list[int]], text: str, label: str = "", is_cut: bool = False) -> list[int]:
        """Returns the ids of a text that follows those of some pictures, within the template.

        label: goes before each picture, with its number for {}. is_cut: the text keeps at most `length` tokens.
        """
        labels = [self._before * (number == 1) + label.format(number) for number in range(1, len(pictures) + 1)]
        *befores, words = self._plain([*labels, text + self._after])
        shown = [token for before, picture in zip(befores, pictures) for token in (*before, *picture)]
        return [*self._head, *shown, *(words[: self.length] if is_cut else words), *self._tail]
