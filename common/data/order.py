"""The order of training: which samples make each batch. It follows from the seed and the step alone."""

import math
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from .dataset import Dataset

LEAST_MIXED_EPOCH = 4096  # samples, so that rounding hardly moves a set's share


class _Pool(NamedTuple):
    """The training samples of one set in one bucket, each as often as it is repeated."""

    ids: np.ndarray
    quota: int  # how many an epoch takes
    set_number: int

    def draw(self, seed: int, epoch: int) -> np.ndarray:
        """Returns an epoch's ids: whole passes, then the next stretch of one fixed shuffle, so all get equal turns."""
        passes, rest = divmod(self.quota, len(self.ids))
        if not rest:
            return np.tile(self.ids, passes)
        shuffled = np.random.default_rng([seed, self.set_number, 2]).permutation(self.ids)
        return np.concatenate([np.tile(self.ids, passes), np.roll(shuffled, -epoch * rest)[:rest]])


def _number_copies(ids: np.ndarray, samples: int) -> np.ndarray:
    """Renumbers the k-th repeat of a sample as id + k * samples, so that it gets noise of its own."""
    order = np.argsort(ids, kind="stable")
    copies = np.empty_like(ids)
    copies[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return ids + copies * samples


class Order:
    """The batch of each step.

    An epoch shows each sample once, or as its repeats and its set's weight ask. A bucket's last batch may be short.
    """

    def __init__(
        self, dataset: Dataset, batch: int, seed: int, held_out: int | np.ndarray, least_draws: int = 0
    ) -> None:
        """held_out: the samples that are left out of training, or how many to choose.

        least_draws: validation repeats them, each time with other noise, until it has so many.
        """
        if isinstance(held_out, int):
            if held_out >= len(dataset):
                raise UserError(f"--val-samples {held_out} leaves none of the {len(dataset)} samples to train on")
            held_out = np.random.default_rng(0).choice(len(dataset), held_out, replace=False)  # alike for all seeds
        held = np.zeros(len(dataset), dtype=bool)
        held[held_out] = True
        self.batch, self.seed = batch, seed
        self.buckets = [ids[~held[ids]] for ids in dataset.buckets.values()]
        self.extents = list(dataset.buckets)
        self.held_out = int(held.sum())
        copies = len(dataset) * np.arange(max(math.ceil(least_draws / max(self.held_out, 1)), 1))[:, None]
        drawn = ((ids[held[ids]] + copies).flatten() for ids in dataset.buckets.values())
        self.validation = [batch for ids in drawn for batch in self._into_batches(ids)]
        self._dataset = dataset
        self._pools = self._make_pools()
        self.bucket_draws = [sum(pool.quota for pool in pools) for pools in self._pools]  # in an epoch
        self.steps_per_epoch = sum(math.ceil(draws / batch) for draws in self.bucket_draws)
        self._epoch, self._batches = -1, list[np.ndarray]()

    def _make_pools(self) -> list[list[_Pool]]:
        """Returns, for each bucket, a pool for each set that has samples in it."""
        dataset = self._dataset
        starts = [part.samples.start for part in dataset.parts[1:]]
        by_bucket = [np.split(ids, np.searchsorted(ids, starts)) for ids in map(dataset.repeated, self.buckets)]
        sizes = np.array([[len(ids) for ids in by_set] for by_set in by_bucket]).sum(0)
        scales = np.ones(len(sizes))
        if dataset.weighted:
            if not sizes.all():
                raise UserError(f"--val-samples leaves nothing of {dataset.parts[sizes.argmin()].name}: lower it")
            weights = np.array([part.weight or 1 for part in dataset.parts])
            scales = weights / weights.sum() * max(sizes.sum(), LEAST_MIXED_EPOCH) / sizes
        return [
            [_Pool(ids, max(round(len(ids) * scales[n]), 1), n) for n, ids in enumerate(by_set) if len(ids)]
            for by_set in by_bucket
        ]

    def _into_batches(self, ids: np.ndarray) -> list[np.ndarray]:
        return [ids[i : i + self.batch] for i in range(0, len(ids), self.batch)]

    def __getitem__(self, step: int) -> np.ndarray:
        """Returns the sample ids of a step, counted from 0. `Dataset` reads an id modulo its length."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            rng = np.random.default_rng([self.seed, epoch])
            drawn = (np.concatenate([pool.draw(self.seed, epoch) for pool in pools]) for pools in self._pools if pools)
            batches = [b for ids in drawn for b in self._into_batches(rng.permutation(ids))]
            self._epoch, self._batches = epoch, [batches[i] for i in rng.permutation(len(batches))]
        return _number_copies(self._batches[position], len(self._dataset))

    def describe_mix(self, steps: int) -> list[str]:
        """Returns a line on each folder's share of training, or none for a single folder without repeats."""
        dataset = self._dataset
        total = sum(self.bucket_draws)
        folders = {folder: count for part in dataset.parts for folder, count in part.folders.items()}
        if len(folders) == 1 and total <= len(dataset):
            return []
        draws = np.zeros(len(dataset))  # in an epoch
        for pool in (pool for pools in self._pools for pool in pools):
            np.add.at(draws, pool.ids, pool.quota / len(pool.ids))
        lines = []
        for folder, own in zip(folders, np.split(draws, np.cumsum(list(folders.values())))):
            passes = own.sum() * steps / self.steps_per_epoch / max(np.count_nonzero(own), 1)
            lines.append(
                f"  {folder}: {len(own):,} samples, {own.sum() / total:.1%} of the mix, each seen {passes:,.1f} times"
            )
        return lines


def split_batch(ids: np.ndarray, rank: int, ranks: int, micro: int, pad: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns a rank's micro-batches, as (samples, weights that sum to 1 over all ranks). A team counts as one rank.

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
