"""Captions without their padding: the text stream as runs of a few tokens, each of one sample.

A run is a batch row to the text's layers, with its sample's modulation. Only attention sees the padded layout.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

RUN = 4  # tokens in a run. Shorter runs pad less, and have more copies of the modulation.
ALIGNED = 4  # the number of runs is a multiple of this, so that matrix products have a multiple of 16 rows
LEAST_SAVING = 0.02  # the share of all tokens below which the copying would cost more than it saves


def _filler(length: int) -> int:
    """Returns the tokens that fill a caption's last run. It is never 0, which would be compiled apart."""
    return RUN - length % RUN


def _used_runs(mask: Tensor) -> Tensor:
    """Turns a mask (B, L) into (B, runs of a caption), true for the runs that hold any of the caption."""
    return F.pad(mask.bool(), (0, _filler(mask.shape[1]))).unflatten(1, (-1, RUN)).any(2)


def count_runs(mask: Tensor, picture_tokens: int) -> int | None:
    """Returns how many runs to compute, or None if packing does not pay. A mask on the host spares a GPU sync."""
    batch, length = mask.shape
    used = _used_runs(mask)
    runs = max(int(used.sum()), 1)
    runs += -runs % ALIGNED
    saved = batch * length - runs * RUN
    return runs if saved >= LEAST_SAVING * batch * (picture_tokens + length) else None


class Packing(NamedTuple):
    vec: Tensor  # (runs, 6, D)
    places: Tensor  # (runs,), among all runs of the padded layout
    mask: Tensor  # (B, L)

    def pack(self, x: Tensor) -> Tensor:
        """Packs (B, L, D) into (runs, RUN, D)."""
        whole_runs = F.pad(x, (0, 0, 0, _filler(x.shape[1])))
        return whole_runs.reshape(-1, RUN, x.shape[2]).index_select(0, self.places)

    def spread(self, x: Tensor) -> Tensor:
        """Spreads (runs, RUN, ...) out to (B, L, ...), with zeros where nothing is computed."""
        batch, length = self.mask.shape
        room = x.new_zeros(batch * (length // RUN + 1), *x.shape[1:])
        return room.index_copy(0, self.places, x).view(batch, -1, *x.shape[2:])[:, :length]


def make_packing(mask: Tensor, vec: Tensor, runs: int) -> Packing:
    """Returns a packing into `runs` runs, at least as many as are used. The rest are padding, which attention masks."""
    used = _used_runs(mask)
    places = used.flatten().byte().argsort(descending=True, stable=True)[:runs]
    return Packing(vec.index_select(0, places // used.shape[1]), places, mask)
