"""Textual inversion: words that stand for trained vectors in the two text encoders.

The vocabularies stay as they are. A new token would outrank the end token, by whose number CLIP finds what to pool.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import UserError, loading
from ..models.adapter_files import find_files, read_tensors

ENCODERS = {"clip_l": "text_encoder", "clip_g": "text_encoder_2"}
OTHER_KEYS = {"text_encoders_0": "clip_l", "text_encoders_1": "clip_g"}  # Replicate's trainer uses these


class Embeddings:
    """The textual inversions that a pipeline has loaded."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.words: dict[str, dict[str, Tensor]] = {}  # lower-case word -> encoder's key -> (vectors, width)

    def add_all(self, words: Mapping[str, Mapping[str, Tensor]], where: str) -> None:
        """Adds all of the words, or none if one is refused."""
        checked = {word.lower(): self._check(word, vectors, where) for word, vectors in words.items()}
        for word, vectors in checked.items():
            self.words[word] = self.words.get(word, {}) | vectors

    def _check(self, word: str, vectors: Mapping[str, Tensor], where: str) -> dict[str, Tensor]:
        found = {OTHER_KEYS.get(key, key): value for key, value in vectors.items()}
        if not word.strip() or not found or not set(found) <= set(ENCODERS):
            held = ", ".join(list(found)[:4])
            raise UserError(f"the embedding '{where}' holds {held}, not clip_l and clip_g: use one made for SDXL")
        for key, value in found.items():
            encoder = getattr(self.stock, ENCODERS[key])
            found[key] = value = value.reshape(-1, value.shape[-1])
            if encoder is None or value.shape[1] != encoder.config.hidden_size:
                raise UserError(f"the embedding '{where}' has a {key} of {value.shape[1]}, which fits no encoder here")
            if key in self.words.get(word.lower(), {}):
                raise UserError(f"the word {word!r} has an embedding already: give '{where}' another, as PATH:WORD")
        return found

    def load(self, name: str, word: str | None = None) -> None:
        """Loads an embedding's file. Its word is the file's name by default."""
        with loading("embedding", name):
            (path,) = find_files(name)
            self.add_all({word or path.stem: read_tensors(path)[0]}, name)

    def load_flag(self, text: str) -> None:
        """Loads an embedding that is given as PATH[:WORD]."""
        name, _, word = text.rpartition(":")
        self.load(*((name, word) if name and not Path(text).exists() else (text,)))

    def remove(self, words: Iterable[str]) -> None:
        for word in words:
            self.words.pop(word.lower(), None)

    def split(self, text: str) -> list[str]:
        """Splits a text into plain pieces and embedding words in turn. Only whole words count, in any letter case."""
        if not self.words:
            return [text]
        longest_first = "|".join(map(re.escape, sorted(self.words, key=len, reverse=True)))
        return re.split(rf"(?<!\w)({longest_first})(?!\w)", text.lower())

    def vectors(self, word: str, key: str) -> Tensor:
        if {len(vectors) for vectors in self.words[word].values()} != {len(self.words[word].get(key, ()))}:
            raise UserError(f"the embedding {word!r} needs as many vectors for clip_l as for clip_g: load both")
        return self.words[word][key]
