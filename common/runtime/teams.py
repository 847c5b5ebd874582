"""Teams: the ranks that work on one picture."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..errors import UserError
from . import ranks


@dataclass(frozen=True)
class Team:
    """One rank's view of its team. The default is a rank alone."""

    rank: int = 0
    size: int = 1
    group: Any = None  # None with several ranks: all that there are
    half: "Team | None" = None  # of an even team: the half that this rank is in

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, which have one shape: (size, *shape)."""
        if self.size == 1:
            return x[None]
        whole = x.new_empty(self.size, *x.shape)
        if self.size == 2:  # a swap, which needs no staging buffer
            whole[self.rank] = x
            rows = [self.rank, 1 - self.rank]  # for rank 0 and for rank 1
            dist.all_to_all_single(whole[1 - self.rank, None], x[None].contiguous(), rows, rows, group=self.group)
        else:
            dist.all_gather(list(whole), x.contiguous(), group=self.group)
        return whole

    def trade(self, x: Tensor) -> Tensor:
        """x[i] goes to rank i, and entry i of the result is from rank i."""
        received = x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=self.group)
        return received


def check_team_size(size: int) -> None:
    _, count = ranks.position()
    if size < 1 or count % size:
        cure = "choose a divisor, or start more ranks with torchrun"
        raise UserError(f"--ranks-per-picture {size} must divide the number of ranks, which is {count}: {cure}")


def _neighbours(size: int, half: Team | None = None) -> Team:
    rank, count = ranks.position()
    group = ranks.subgroup(size) if 1 < size < count else None
    return Team(rank % size, size, group, half)


def form_teams(size: int) -> Team:
    """Cuts the ranks into runs of `size`, which keeps a team within a node where it can. All ranks call it."""
    check_team_size(size)
    return _neighbours(size, None if size % 2 else _neighbours(size // 2))
