"""Captions without their padding: the text stream as runs of a few tokens, each of one sample.

A run is a batch row to the text's layers, with its sample's modulation. Only attention sees the padded layout.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

RUN = 4  # tokens. Shorter runs pad less, and have more copies of the modulation.
ALIGNED = 4  # runs, so that matrix products have a multiple of 16 rows
LEAST_SAVING = 0.02  # of all tokens, below which the copying would cost more


def _filler(length: int) -> int:
    """Returns the tokens that fill a caption's last run. It is never 0, which would be compiled apart."""
    return RUN - length % RUN


def _used(mask: Tensor) -> Tensor:
    """(B, L) -> (B, runs of a caption): those that hold any of it."""
    return F.pad(mask.bool(), (0, _filler(mask.shape[1]))).unflatten(1, (-1, RUN)).any(2)


def count_runs(mask: Tensor, picture_tokens: int) -> int | None:
    """How many runs to compute, or None if packing does not pay. Give it a mask on the host, which needs no wait."""
    batch, length = mask.shape
    used = _used(mask)
    runs = max(int(used.sum()), 1)
    runs += -runs % ALIGNED
    saved = batch * length - runs * RUN
    return runs if saved >= LEAST_SAVING * batch * (picture_tokens + length) else None


class Packing(NamedTuple):
    vec: Tensor  # (runs, 6, D)
    places: Tensor  # (runs,), among all runs of the padded layout
    mask: Tensor  # (B, L)

    def pack(self, x: Tensor) -> Tensor:
        """(B, L, D) -> (runs, RUN, D)."""
        whole_runs = F.pad(x, (0, 0, 0, _filler(x.shape[1])))
        return whole_runs.reshape(-1, RUN, x.shape[2]).index_select(0, self.places)

    def spread(self, x: Tensor) -> Tensor:
        """(runs, RUN, ...) -> (B, L, ...), with zeros where nothing is computed."""
        batch, length = self.mask.shape
        room = x.new_zeros(batch * (length // RUN + 1), *x.shape[1:])
        return room.index_copy(0, self.places, x).view(batch, -1, *x.shape[2:])[:, :length]


def make_packing(mask: Tensor, vec: Tensor, runs: int) -> Packing:
    """runs: at least as many as are used. The rest are padding, which attention masks as ever."""
    used = _used(mask)
    places = used.flatten().byte().argsort(descending=True, stable=True)[:runs]
    return Packing(vec.index_select(0, places // used.shape[1]), places, mask)
