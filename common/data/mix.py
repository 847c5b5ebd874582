"""From --data to sets of shards, each with its weight."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..console import warn
from ..errors import UserError

SHARDS = "[!.]*.npz"


class DataSet(NamedTuple):
    name: str
    folders: list[Path]  # those that hold shards: itself, or the ones below it
    weight: float | None  # None if it was given none


def _folders(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    if not folder.is_dir() or folder.resolve() in above:
        return []
    if any(folder.glob(SHARDS)):
        if hidden := next(folder.glob(f"[!.]*/{SHARDS}"), None):
            warn(f"{hidden.parent} is not used, since {folder} has shards of its own: name it in --data to have it")
        return [folder]
    return [found for inner in sorted(folder.glob("[!.]*")) for found in _folders(inner, above | {folder.resolve()})]


def _read_set(given: Path) -> DataSet:
    name, colon, number = str(given).rpartition(":")
    weight = None
    if colon and not given.exists() and Path(name).exists():
        try:
            weight = float(number)
        except ValueError:
            weight = math.nan
        if not 0 < weight < math.inf:
            raise UserError(f"--data {given}: a weight is a number above 0, as in {name}:3")
        given = Path(name)
    folders = _folders(given)
    if not given.exists():
        raise UserError(f"--data {given} is not a folder: it does not exist")
    if not folders:
        raise UserError(f"--data {given} is not a folder with .npz shards: make them with prep_latents.py")
    return DataSet(str(given), folders, weight)


def read_sets(given: Sequence[Path]) -> list[DataSet]:
    """Each is DIR or DIR:WEIGHT."""
    sets = [_read_set(Path(each)) for each in given]
    if len(sets) == 1 and sets[0].weight:
        warn(f"the weight of {sets[0].name} is not applied: there is no other set to weigh it against")
    seen = set()
    for folder in (folder for each in sets for folder in each.folders):
        if folder.resolve() in seen:
            raise UserError(f"--data has {folder} twice: name it once, with a weight such as {folder}:2")
        seen.add(folder.resolve())
    return sets
