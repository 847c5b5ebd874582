"""The rows that a shard which is made again can keep: those of files whose bytes are as they were."""

import collections
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.history import is_of_clips, sample_key
from ..data.members import Skip
from ..data.shards import Shard, is_sound, read_texts

ENCODED = ("latents", "dino")


class Place(NamedTuple):
    group: str
    row: int


@dataclass
class Encoded:
    """What became of one sample."""

    digest: str
    rate: float | None
    rows: list[tuple[str, Place]] = field(default_factory=list)  # with their keys
    skips: list[Skip] = field(default_factory=list)  # of the rest of a video


class EarlierShard:
    """With no samples if there is none, if it is damaged, or if it has no digests."""

    def __init__(self, path: Path, skipped: list[Skip], media_keys: dict[str, str]) -> None:
        """skipped: those of its report. media_keys: today's samples' keys, by their media's names."""
        self.samples: dict[str, Encoded] = {}
        if not (path.exists() and is_sound(path)):
            return
        self._shard = Shard(path)
        keys = read_texts(path, "keys")
        for group, digests in read_texts(path, "digests").items():
            for row, (key, digest) in enumerate(zip(keys[group], digests)):
                owner = sample_key(key) if is_of_clips(group) else key
                encoded = self.samples.setdefault(owner, Encoded(digest, self._shard.meta.get("rate")))
                encoded.rows.append((key, Place(group, row)))
        skips = collections.defaultdict(list)
        for skip in skipped:
            skips[media_keys.get(skip.name) or sample_key(skip.name)].append(skip)
        for key, encoded in self.samples.items():
            if is_of_clips(encoded.rows[0][1].group):
                encoded.skips = skips[key]

    def read(self, place: Place) -> dict[str, np.ndarray]:
        """What the models made of it, as one row each."""
        names = [name for name in ENCODED if name in self._shard.groups[place.group]]
        return {name: rows[0] for name, rows in self._shard.read(place.group, names, [place.row]).items()}
