"""Dealing a job's pictures out to teams of ranks, a round of batches at a time."""

import collections
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)
SCALING = 0.75  # a team of n is taken to be n ** SCALING times as fast as a rank: 2.8x for 4


class Round(NamedTuple):
    team_size: int
    batches: list[list[int]]  # picture numbers for each team in turn; the last teams may have none


def group_by(numbers: Iterable[int], key: Callable[[int], Key]) -> dict[Key, list[int]]:
    groups = collections.defaultdict(list)
    for number in numbers:
        groups[key(number)].append(number)
    return groups


def _batches(numbers: list[int], limit: int, teams: int) -> Iterator[list[int]]:
    """Yields equal batches for all teams while there are enough pictures, and then single pictures."""
    start = 0
    while start < len(numbers):
        size = min(max((len(numbers) - start) // teams, 1), limit)
        stop = min(start + size * teams, len(numbers))
        yield from (numbers[i : i + size] for i in range(start, stop, size))
        start = stop


def _deal(batches: list[list[int]], ranks: int, team_size: int) -> list[Round]:
    teams = ranks // team_size
    return [Round(team_size, batches[i : i + teams]) for i in range(0, len(batches), teams)]


def plan_rounds(groups: Iterable[tuple[list[int], int]], ranks: int, team_sizes: Sequence[int]) -> list[Round]:
    """Deals batches out to teams. Each of `groups` has pictures that may share a batch, and the most that may.

    Teams have the first of `team_sizes`. Batches that don't fill a last round get whichever size ends them soonest.
    """
    teams = ranks // team_sizes[0]
    batches = [batch for numbers, limit in groups for batch in _batches(numbers, limit, teams)]
    spare = len(batches) % teams
    full = len(batches) - spare
    last_size = min(team_sizes, key=lambda size: math.ceil(spare * size / ranks) / size**SCALING)
    return _deal(batches[:full], ranks, team_sizes[0]) + _deal(batches[full:], ranks, last_size)
