"""Latent shards as a training set. Every batch follows from the seed and the step alone."""

import collections
import hashlib
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError, differences
from ..models.encoders import DEFAULT_T5
from ..models.settings import Settings, upgrade
from ..models.vae import DEFAULT_VAE
from .index import list_shards
from .open_files import READERS, readers
from .shards import Array, Shard

Piece = tuple[list[int], dict[str, np.ndarray]]  # places in a batch, and their rows

# What a shard with only the four arrays is taken for.
BARE = Settings(vae=DEFAULT_VAE, t5=DEFAULT_T5, spatial=8, temporal=1, patch=2)


def _settings(shard: Shard, arrays: dict[str, Array]) -> Settings:
    recorded = upgrade(shard.meta.get("settings", {}))
    settings = BARE.but(**{key: value for key, value in recorded.items() if key in BARE})
    return settings.but(
        channels=arrays["latents"].shape[1],
        t5_len=settings.t5_len if settings.template else arrays["t5_ids"].shape[1],  # a template's rows are unpadded
        clip_len=arrays["clip_ids"].shape[1] if "clip_ids" in arrays else 0,
        dino_dim=arrays["dino"].shape[-1] if "dino" in arrays else 0,
    )


class Dataset:
    """All shards of a folder. Samples are numbered in file order; a bucket holds those of one latent shape."""

    def __init__(self, folder: Path, shards: Sequence[Shard] | None = None) -> None:
        """`shards` are the folder's, if they are open already."""
        shards = shards or [Shard(path) for path in list_shards(folder)]
        self._groups: list[tuple[Shard, str]] = []
        starts = [0]
        ranges = collections.defaultdict(list)
        digest = hashlib.sha256()
        for shard in shards:
            for group, arrays in shard.groups.items():
                count, _, *extent = arrays["latents"].shape
                settings = _settings(shard, arrays)
                if not self._groups:
                    self.settings: Settings = settings
                elif changed := differences(self.settings, settings):
                    raise UserError(
                        f"{shard.path} was not made like {shards[0].path.name} ({changed}): keep them apart"
                    )
                ranges[(1, *extent)[-3:]].append((starts[-1], starts[-1] + count))
                self._groups.append((shard, group))
                starts.append(starts[-1] + count)
                digest.update(repr([(arrays[name].shape, arrays[name].crc) for name in ("latents", "t5_ids")]).encode())
        self._starts = np.array(starts)
        if not len(self):
            raise UserError(f"the shards in {folder} are empty")
        buckets = {extent: np.concatenate([np.arange(*ends) for ends in ranges[extent]]) for extent in sorted(ranges)}
        self.buckets = {extent: ids for extent, ids in buckets.items() if len(ids)}
        self.bare = not any(shard.meta for shard, _ in self._groups)  # no shard says how it was made
        self.captioned = all(shard.has_captions(group) for shard, group in self._groups)
        self.fingerprint = f"{len(self)} samples, {digest.hexdigest()[:12]}"

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _pieces(self, ids: np.ndarray, names: Sequence[str]) -> Iterator[Piece]:
        """The rows of `ids`, which threads wait for side by side."""
        order = np.argsort(ids, kind="stable")  # neighbours in a file are read at once
        groups = np.searchsorted(self._starts, ids[order], side="right") - 1
        wanted = list(zip(groups.tolist(), order.tolist(), (ids[order] - self._starts[groups]).tolist()))
        size = max(math.ceil(len(ids) / READERS), 1)

        def read_share(start: int) -> list[Piece]:
            pieces = []
            for number, run in itertools.groupby(wanted[start : start + size], key=operator.itemgetter(0)):
                shard, group = self._groups[number]
                _, places, rows = zip(*run)
                pieces.append((list(places), shard.read(group, names, rows)))
            return pieces

        return itertools.chain.from_iterable(readers().map(read_share, range(0, len(ids), size)))

    def _read(self, ids: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        out = {"captions": np.empty(len(ids), object)} if "captions" in names else {}
        for places, arrays in self._pieces(ids, names):
            for name, rows in arrays.items():
                rows = rows[:, :, None] if name == "latents" and rows.ndim == 4 else rows
                if name not in out:
                    out[name] = np.empty((len(ids), *rows.shape[1:]), rows.dtype)
                out[name][places] = rows
        return out

    def captions(self, ids: np.ndarray) -> list[str]:
        return self._read(ids, ["captions"])["captions"].tolist()

    def read(self, ids: np.ndarray, names: Sequence[str]) -> dict[str, Tensor]:
        """The named arrays of samples from one bucket. Latents are (B, C, T, H, W)."""
        return {name: torch.from_numpy(array) for name, array in self._read(ids, names).items()}

    def read_with_captions(self, ids: np.ndarray, names: Sequence[str]) -> tuple[dict[str, Tensor], list[str]]:
        """`read` and `captions`, in one visit to each file."""
        arrays = self._read(ids, [*names, "captions"])
        captions = arrays.pop("captions").tolist()
        return {name: torch.from_numpy(array) for name, array in arrays.items()}, captions


class Order:
    """Which samples make each global batch. An epoch shows each once, so a bucket's last batch may be short."""

    def __init__(self, dataset: Dataset, batch: int, seed: int, held_out: int) -> None:
        if held_out >= len(dataset):
            raise UserError(f"--val-samples {held_out} leaves none of the {len(dataset)} samples to train on")
        held = np.zeros(len(dataset), dtype=bool)
        held[np.random.default_rng(0).choice(len(dataset), held_out, replace=False)] = True  # alike for all seeds
        self.batch, self.seed = batch, seed
        self.buckets = [ids[~held[ids]] for ids in dataset.buckets.values()]
        self.validation = [b for ids in dataset.buckets.values() for b in self._cut(ids[held[ids]])]
        self.steps_per_epoch = sum(math.ceil(len(ids) / batch) for ids in self.buckets)
        self._epoch, self._batches = -1, list[np.ndarray]()

    def _cut(self, ids: np.ndarray) -> list[np.ndarray]:
        return [ids[i : i + self.batch] for i in range(0, len(ids), self.batch)]

    def __getitem__(self, step: int) -> np.ndarray:
        """The samples of a step, counted from 0."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            rng = np.random.default_rng([self.seed, epoch])
            batches = [b for ids in self.buckets for b in self._cut(rng.permutation(ids))]
            self._epoch, self._batches = epoch, [batches[i] for i in rng.permutation(len(batches))]
        return self._batches[position]


def split_batch(ids: np.ndarray, rank: int, ranks: int, micro: int, pad: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """A rank's micro-batches, as (samples, weights that sum to 1 over all ranks).

    All ranks get the same number, since each is a round of collectives: a rank with nothing left repeats a
    sample at weight 0. With `pad` every micro-batch is full, which spares a compiled model new shapes.
    """
    mine, parts = ids[rank::ranks], []
    for start in range(0, math.ceil(len(ids) / ranks), micro):
        part = mine[start : start + micro]
        size = micro if pad else max(len(part), 1)
        weights = (np.arange(size) < len(part)) / len(ids)
        parts.append((np.concatenate([part, ids[:1].repeat(size - len(part))]), weights.astype(np.float32)))
    return parts
