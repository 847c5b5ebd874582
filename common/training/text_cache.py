"""The samples' captions as the model's conditioning: encoded once if they are few, and otherwise in each step."""

import itertools
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..data.dataset import Dataset
from ..models.text import TEXTS_AT_ONCE, Condition, TextEncoder, split_texts, stack_texts

Batch = dict[str, Any]  # a micro-batch's tensors, by name
Key = tuple[Any, int | None]  # a caption or its token ids, and the sample whose reference is read with it

MOST_SAMPLES = 100_000  # up to this many samples, the captions are compared at the start
MOST_TEXTS = 20_000
MOST_BYTES = 4 << 30  # on each rank's host
CHEAP_TOKENS = 32_768  # the most tokens that are worth encoding ahead, if the encoder may as well stay
SHUFFLES = 8  # orders of a caption's tags, which are few so that they can be encoded ahead
CHUNK = 64  # texts that an encoder of token ids takes at once


def shuffled(caption: str, kept: int | None, order: int) -> str:
    """Returns a caption with its tags after the first `kept` in one of their orders. Order 0 is its own."""
    tags = [tag.strip() for tag in caption.split(",") if tag.strip()]
    if not order or len(rest := tags[kept:]) < 2:
        return caption
    places = np.random.default_rng([zlib.crc32(caption.encode()), order]).permutation(len(rest))
    return ", ".join([*tags[: len(tags) - len(rest)], *(rest[place] for place in places)])


def encode_alone(encoder: TextEncoder, text: str, pictures: Sequence[Image.Image]) -> Condition:
    return stack_texts(split_texts(encoder.encode([text], pictures)), encoder.tokenizer.length)


class TextCache:
    """Gives each batch its `condition`. Encoded texts wait on the host, so that the encoder can leave the GPU."""

    def __init__(
        self,
        dataset: Dataset,
        encoder: TextEncoder,
        uncaptioned: np.ndarray,
        is_costly: bool,
        kept_tags: int | None = None,
        empty: str = "",
    ) -> None:
        """Encodes the captions ahead if they are few enough.

        uncaptioned: the samples that may be needed with the empty caption. is_costly: the encoder is a large one.
        kept_tags: if it is given, each caption also has SHUFFLES orders of the tags that follow so many.
        empty: what a sample has in place of a dropped caption.
        """
        self.dataset = dataset
        self.encoder = encoder
        self._kept_tags, self._no_caption = kept_tags, empty
        self._with_pictures = dataset.edits and encoder.sees_pictures
        self._empty = encoder.tokenize([""])
        self._limit = encoder.tokenizer.length
        self._kept: list[Condition] = []
        # (kinds, samples): the place in `_kept` of each sample's empty caption, and then of its tags' orders
        self._rows = np.empty(0, int)
        if len(dataset) <= MOST_SAMPLES:
            self._encode_ahead(uncaptioned, is_costly)

    @property
    def needs_encoder(self) -> bool:
        return not self._kept

    def pictures(self, sample: int | None) -> list[Image.Image]:
        """Returns what the encoder sees beside a caption of this sample."""
        if sample is None or not self._with_pictures:
            return []
        return [Image.fromarray(self.dataset.read(np.array([sample]), ["references"])["references"][0].numpy())]

    def _as_keys(self, tokens: dict[str, Tensor]) -> list[bytes]:
        return [row.tobytes() for row in torch.cat([tokens[name].long() for name in self._empty], dim=1).numpy()]

    def _as_tokens(self, keys: Sequence[bytes]) -> dict[str, Tensor]:
        rows = torch.from_numpy(np.stack([np.frombuffer(key, np.int64) for key in keys]))
        return dict(zip(self._empty, rows.split([empty.shape[1] for empty in self._empty.values()], dim=1)))

    def _keys(self, ids: np.ndarray, texts: Sequence[Any]) -> list[Key]:
        samples = (ids % len(self.dataset)).tolist()
        return [(text, sample if self._with_pictures else None) for text, sample in zip(texts, samples)]

    def _encode(self, keys: Sequence[Key]) -> list[Condition]:
        texts = [text for text, _ in keys]
        if self._with_pictures:
            return [split_texts(self.encoder.encode([text], self.pictures(sample)))[0] for text, sample in keys]
        return split_texts(
            self.encoder.encode(texts) if self.dataset.captioned else self.encoder(self._as_tokens(texts))
        )

    def _is_cheap(self, keys: Sequence[Key]) -> bool:
        if len(keys) > CHEAP_TOKENS // 8:
            return False
        texts = [text for text, _ in keys]
        tokens = self.encoder.tokenize(texts, trim=True) if self.dataset.captioned else self._as_tokens(texts)
        return tokens["t5_ids"].numel() <= CHEAP_TOKENS

    def _encode_ahead(self, uncaptioned: np.ndarray, is_costly: bool) -> None:
        """Encodes each distinct text, in a fixed order, unless they would take too much time or memory."""
        dataset, everyone = self.dataset, np.arange(len(self.dataset))
        texts: Sequence[Any] = dataset.captions(everyone) if dataset.captioned else ()
        texts = texts or self._as_keys(dataset.read(everyone, list(self._empty)))
        empty = self._no_caption if dataset.captioned else self._as_keys(self._empty)[0]
        own, without = self._keys(everyone, texts), self._keys(everyone, [empty] * len(dataset))
        orders = range(1, 1 + SHUFFLES) if self._kept_tags is not None else ()
        others = [
            self._keys(everyone, [shuffled(str(text), self._kept_tags, order) for text in texts]) for order in orders
        ]
        keys = list(
            dict.fromkeys(
                [*own, *(without[sample] for sample in uncaptioned % len(dataset)), *itertools.chain(*others)]
            )
        )
        if not (len(keys) <= MOST_TEXTS if is_costly else self._is_cheap(keys)):
            return
        kept: list[Condition] = []
        size, chunk = 0, (TEXTS_AT_ONCE if self.encoder.streams else 1) if is_costly else CHUNK
        for start in range(0, len(keys), chunk):
            for each in self._encode(keys[start : start + chunk]):
                kept.append(tree_map_only(Tensor, lambda part: part.to("cpu", copy=True), each))
                size += sum(x.nbytes for x in (each.text, *each.features().values()))
            if len(kept) >= min(16, len(keys)) and size / len(kept) * len(keys) > MOST_BYTES:
                return
        row_of = {key: row for row, key in enumerate(keys)}
        self._rows = np.array([[row_of.get(key, len(keys)) for key in side] for side in (without, own, *others)])
        self._kept, self._limit = kept, max(len(each.text) for each in kept)

    def read(self, ids: np.ndarray, names: list[str], dropped: np.ndarray, orders: np.ndarray | None = None) -> Batch:
        """Returns the samples' named arrays and their texts, with the empty one where `dropped`.

        orders: of each one's tags, as `shuffled` numbers them.

        The loader's thread calls it, and must leave the GPU alone. So a text that is not kept waits for `complete`.
        """
        dataset = self.dataset
        batch: Batch
        orders = np.zeros(len(ids), int) if orders is None else orders
        if self._kept:
            rows = self._rows[np.where(dropped, 0, 1 + orders), ids % len(dataset)]
            return dataset.read(ids, names) | {"condition": stack_texts([self._kept[row] for row in rows], self._limit)}
        if dataset.captioned:  # the shards' ids may be another encoder's
            batch, captions = dataset.read_with_captions(ids, names)
            captions = [shuffled(caption, self._kept_tags, order) for caption, order in zip(captions, orders.tolist())]
            captions = [self._no_caption if drop else caption for caption, drop in zip(captions, dropped)]
            if self._with_pictures or not self.encoder.takes_ids:
                return batch | {"texts": self._keys(ids, captions)}
            tokens = self.encoder.tokenize(captions, trim=True)
        else:
            batch, is_empty = dataset.read(ids, [*names, *self._empty]), torch.from_numpy(dropped)[:, None]
            tokens = {
                name: torch.where(is_empty, row, batch.pop(name).long()).long() for name, row in self._empty.items()
            }
        return batch | {"tokens": tokens, "is_padded": not tokens["t5_mask"].all()}

    def encode_together(self, batches: Sequence[Batch], at_once: int) -> None:
        """Gives batches with `texts` their `condition`, on the host. One journey of a streaming encoder serves many."""
        waiting = [batch for batch in batches if "texts" in batch and "condition" not in batch]
        keys = [key for batch in waiting for key in batch["texts"]]
        parts = (self._encode(keys[start : start + at_once]) for start in range(0, len(keys), at_once))
        encoded = (each for part in parts for each in on_host(part))
        for batch in waiting:
            batch["condition"] = stack_texts([next(encoded) for _ in batch["texts"]], self._limit)

    def mask(self, batch: Batch) -> Tensor | None:
        """Returns the mask of a batch's texts, if they have padding and it is known before they are encoded."""
        if "condition" in batch:
            return batch["condition"].mask
        return batch["tokens"]["t5_mask"][:, self.encoder.tokenizer.dropped :] if batch.get("is_padded") else None

    def length(self, batch: Batch) -> int:
        """Returns the text tokens that the model gets for each sample, or the most that it may get."""
        if "condition" in batch:
            return batch["condition"].text.shape[1]
        return batch["tokens"]["t5_ids"].shape[1] - self.encoder.tokenizer.dropped if "tokens" in batch else self._limit

    def complete(self, batch: Batch) -> Batch:
        """Returns a batch from `read` on the device, with its `condition`."""
        batch = on_device(batch, self.encoder.device)
        if "tokens" in batch:
            condition = self.encoder(batch["tokens"])
            condition = condition if batch["is_padded"] else replace(condition, mask=None)
        else:
            condition = batch.get("condition") or stack_texts(self._encode(batch["texts"]), self._limit)
        references = [batch["reference_latents"].float()] if "reference_latents" in batch else []
        return batch | {"condition": replace(condition, references=references)}


def on_host(batch: Any) -> Any:
    return tree_map_only(Tensor, Tensor.cpu, batch)


def on_device(batch: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)
