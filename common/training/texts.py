"""Captions encoded as the sampler encodes prompts: from their text, and with an edit's picture."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.dataset import Dataset
from ..models.encoders import Conditioning, TextEncoder
from ..models.tokens import round_length

KEPT_BYTES = 4 << 30  # on each rank's host
MOST_KEPT = 10_000  # samples

Encoded = tuple[Tensor, ...]  # one text's states (L, D), mask (L,), and any pooled ones
Key = tuple[str, int | None]  # a caption, and the sample whose reference goes with it


def _stack(texts: Sequence[Encoded], limit: int) -> Conditioning:
    """Makes a batch. Texts of one length need no mask, and others are padded to one of a few lengths."""
    states, masks, *pooled = zip(*texts)
    longest = max(map(len, masks))
    if min(map(len, masks)) == longest:
        return [torch.stack(states), None, *map(torch.stack, pooled)]
    length = max(min(round_length(longest), limit), longest + -longest % 64 * (longest > limit))
    padded = [
        pad_sequence([*rows, rows[0].new_zeros(length, *rows[0].shape[1:])], True)[:-1] for rows in (states, masks)
    ]
    return [*padded, *map(torch.stack, pooled)]


def _without_padding(encoded: Sequence[Tensor]) -> list[Encoded]:
    """Splits what an encoder gives into its texts, with one wait for the device. The padding is on the right."""
    lengths = encoded[1].sum(1).tolist()
    return [(states[:n], mask[:n], *pooled) for n, states, mask, *pooled in zip(lengths, *encoded)]


def encode_alone(encoder: TextEncoder, text: str, pictures: Sequence[Image.Image]) -> Conditioning:
    return _stack(_without_padding(encoder.encode([text], pictures)), encoder.tokenizer.length)


class Texts:
    """A small set's are encoded at the start and kept on the host, so that the encoder can leave the GPU."""

    def __init__(self, dataset: Dataset, encoder: TextEncoder, uncaptioned: np.ndarray) -> None:
        """uncaptioned: the samples that may also be needed with the empty caption."""
        self._dataset = dataset
        self._encoder = encoder
        self._kept: dict[Key, Encoded] = {}
        if len(dataset) <= MOST_KEPT:
            self._encode_ahead(uncaptioned)

    @property
    def are_kept(self) -> bool:
        return bool(self._kept)

    def _keys(self, ids: np.ndarray, captions: Sequence[str]) -> list[Key]:
        samples = (ids % len(self._dataset)).tolist()
        return [(caption, sample if self._dataset.edits else None) for caption, sample in zip(captions, samples)]

    def pictures(self, sample: int | None) -> list[Image.Image]:
        """What the encoder sees beside a caption of this sample."""
        if sample is None or not self._dataset.edits:
            return []
        return [Image.fromarray(self._dataset.read(np.array([sample]), ["references"])["references"][0].numpy())]

    def _encode(self, key: Key) -> Encoded:
        caption, sample = key
        return _without_padding(self._encoder.encode([caption], self.pictures(sample)))[0]

    def _encode_ahead(self, uncaptioned: np.ndarray) -> None:
        everyone = np.arange(len(self._dataset))
        keys = dict.fromkeys(self._keys(everyone, self._dataset.captions(everyone)))
        keys |= dict.fromkeys(self._keys(uncaptioned, [""] * len(uncaptioned)))
        size = 0
        for count, key in enumerate(keys, start=1):
            self._kept[key] = tuple(part.to("cpu", copy=True) for part in self._encode(key))
            size += self._kept[key][0].nbytes
            if count >= min(16, len(keys)) and size / count * len(keys) > KEPT_BYTES:
                self._kept = {}
                return

    def request(self, ids: np.ndarray, captions: Sequence[str]) -> dict[str, Any]:
        """What a batch holds for `states`. The loader's thread calls it, and must leave the GPU alone."""
        keys = self._keys(ids, captions)
        if all(key in self._kept for key in keys):
            return {"text": _stack([self._kept[key] for key in keys], self._encoder.tokenizer.length)}
        return {"texts": keys}

    def states(self, batch: dict[str, Any]) -> Conditioning:
        if "text" in batch:
            return batch["text"]
        keys = batch["texts"]
        if self._dataset.edits:
            return _stack([self._encode(key) for key in keys], self._encoder.tokenizer.length)
        texts = _without_padding(self._encoder.encode([caption for caption, _ in keys]))
        return _stack(texts, self._encoder.tokenizer.length)
