"""Teams, which are the ranks that work on one sample together, and the lock that gives threads turns in a pipeline."""

import functools
import hashlib
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor

from ..errors import UserError
from . import ranks

P = ParamSpec("P")
T = TypeVar("T")

ROUNDING = 0.05  # the relative difference up to which two ranks' tensors count as the same


@dataclass(frozen=True)
class Team:
    """One rank's view of its team. The default is a rank alone."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None  # in a team of several ranks, None stands for all the ranks
    half: "Team | None" = None  # the half that this rank is in, if the team's size is even

    def gather(self, x: Tensor) -> Tensor:
        """Returns every rank's `x`, stacked as (size, *x.shape). The ranks' shapes must be equal."""
        if self.size == 1:
            return x[None]
        if x.requires_grad or x.is_meta:
            return _exchange(x, self._name, self.size, True)
        whole = x.new_empty(self.size, *x.shape)
        if self.size == 2:  # two ranks swap, which needs no staging buffer
            whole[self.rank] = x
            rows = [self.rank, 1 - self.rank]  # how many rows are exchanged with rank 0 and with rank 1
            dist.all_to_all_single(whole[1 - self.rank, None], x[None].contiguous(), rows, rows, group=self.group)
        else:
            dist.all_gather(list(whole), x.contiguous(), group=self.group)
        return whole

    def all_to_all(self, x: Tensor) -> Tensor:
        """Sends x[i] to rank i, and returns a tensor whose entry i is from rank i."""
        if x.requires_grad or x.is_meta:
            return _exchange(x, self._name, self.size, False)
        received = x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=self.group)
        return received

    @property
    def _name(self) -> str:
        return "" if self.group is None else self.group.group_name

    def place(self) -> tuple[int, int]:
        """Returns this team's number, and how many teams there are."""
        rank, count = ranks.position()
        return rank // self.size, count // self.size

    def check_same_call(self, arguments: Mapping[str, object]) -> None:
        """Fails on all ranks unless they were given the same arguments, since each draws a share of the picture."""
        if self.size == 1:
            return
        everyone: list[Any] = [None] * self.size
        dist.all_gather_object(everyone, {name: _outline(value) for name, value in arguments.items()}, self.group)
        first = everyone[0]
        if names := [name for name in first if not all(_agree(first[name], other[name]) for other in everyone)]:
            raise UserError(f"the ranks of a team draw one picture, and were given different {', '.join(names)}")


@torch.library.custom_op("diffusion_stages::exchange", mutates_args=())
def _exchange(x: Tensor, group: str, size: int, gathers: bool) -> Tensor:
    """Is `Team.gather` or `Team.all_to_all` as one operation, which has a gradient, compiles, and can be counted."""
    ranks_of = dist.distributed_c10d._resolve_process_group(group) if group else None  # type: ignore[arg-type]
    team = Team(dist.get_rank(ranks_of), size, ranks_of)
    return team.gather(x.detach()) if gathers else team.all_to_all(x.detach())


@_exchange.register_fake
def _exchanged_shape(x: Tensor, group: str, size: int, gathers: bool) -> Tensor:
    return x.new_empty((size, *x.shape) if gathers else x.shape)


def _exchange_gradients(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
    """An all-to-all is its own adjoint, and a gather's is the sum of what it brings."""
    group, size, gathers = context.how
    received = _exchange(gradient, group, size, False)
    return received.sum(0) if gathers else received, None, None, None


_exchange.register_autograd(
    _exchange_gradients, setup_context=lambda ctx, inputs, output: setattr(ctx, "how", inputs[1:])
)


def _outline(value: object) -> object:
    """Returns what ranks compare of an argument. A tensor gives a few values, since GPUs may round differently."""
    if isinstance(value, Tensor):
        return [list(value.shape), value.detach().flatten()[:: value.numel() // 64 | 1].float().cpu()]
    if isinstance(value, Image.Image | np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, list | tuple | range):
        return [_outline(each) for each in value]
    return None if callable(value) or isinstance(value, torch.Generator) else value


def _agree(a: object, b: object) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_agree, a, b))
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return bool((a - b).norm() <= ROUNDING * b.norm())
    return a == b


class Turn:
    """The lock of a pipeline. A deep copy or a pickle of it is a new lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Turn, ()


def taking_turns(method: Callable[P, T]) -> Callable[P, T]:
    """Lets one thread at a time into a pipeline's method, since calls share tokenizers, schedulers and buffers."""

    @functools.wraps(method)
    def in_turn(*args: P.args, **kwargs: P.kwargs) -> T:
        with args[0].turn.lock:  # type: ignore[attr-defined]
            return method(*args, **kwargs)

    return in_turn


def check_team_size(size: int, flag: str = "--ranks-per-picture", count: int = 0) -> None:
    count = count or ranks.position()[1]
    if size < 1 or count % size:
        cure = "choose a divisor, or start more ranks with torchrun"
        raise UserError(f"{flag} {size} must divide the number of ranks, which is {count}: {cure}")


def _neighbours(size: int, half: Team | None = None) -> Team:
    rank, count = ranks.position()
    group = ranks.subgroup(size) if 1 < size < count else None
    return Team(rank % size, size, group, half)


def form_teams(size: int) -> Team:
    """Divides the ranks into teams of `size` neighbours, and returns this rank's team. All ranks must call it.

    Taking neighbours keeps a team within one node where it can.
    """
    check_team_size(size)
    return _neighbours(size, None if size % 2 else _neighbours(size // 2))
