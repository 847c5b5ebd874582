"""The record of what prep has already made in --out, which keeps shard numbers stable as a dataset grows.

A source keeps its shard's number, and a file keeps its shard. New ones take the free places in order. So jobs that
start at different moments of one run agree: whichever shards are finished by then, the rest get the same places.
"""

import collections
import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..data.open_files import readers
from ..data.shards import DamagedShard, read_contents, read_texts, report_path, shard_number, shard_path
from ..errors import UserError
from ..files import read_json
from .members import NOTES

BY_KEY = ("short clip", "non-finite latents")  # skips for these reasons name a sample's key, not its file
OF_NO_SAMPLE = ("no picture", "broken link", "not a regular file", "unknown file type", *NOTES)


def sample_key(key: str) -> str:
    """Returns the key of the video that a clip came from: 'a#2' -> 'a'."""
    return re.sub(r"#\d+$", "", key)


def is_of_clips(group: str) -> bool:
    return bool(group) and not group.startswith("1x")


class Made(NamedTuple):
    """The name and fingerprint of the source that a shard was made from."""

    source: str
    fingerprint: str


class History:
    def __init__(self, out: Path) -> None:
        self.out = out
        paths = itertools.chain(out.glob("shard_*.npz"), out.glob("reports/shard_*.json"))
        numbers = sorted({number for number in map(shard_number, paths) if number is not None})
        self.made = {number: made for number, made in zip(numbers, readers().map(self._made, numbers)) if made}
        self._parts: dict[str, dict[int, int]] = collections.defaultdict(dict)  # folder -> part -> shard
        for number, made in self.made.items():
            if match := re.fullmatch(r"(.*)#(\d+)", made.source, re.DOTALL):
                self._parts[match[1]][int(match[2])] = number

    def _report(self, number: int) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, UserError):
            return read_json(report_path(self.out, number))
        return {}

    def _made(self, number: int) -> Made | None:
        record = self._report(number)
        with contextlib.suppress(FileNotFoundError, DamagedShard):
            record = record or read_contents(shard_path(self.out, number), arrays=False)["meta"]
        return Made(record["source"], record["fingerprint"]) if "source" in record else None

    def follow_moves(self, folders: Sequence[str]) -> None:
        """Treats each new folder as a move of one that has gone. The shards' fingerprints later show whether it is."""
        gone = [folder for folder in self._parts if folder not in folders]
        for old, new in zip(gone, [folder for folder in folders if folder not in self._parts]):
            self._parts[new] = self._parts[old]

    def _taken_by(self, number: int) -> Iterator[tuple[bool, str]]:
        """Yields (is_key, key or file name) for each sample that a shard holds or has skipped."""
        report = self._report(number)
        try:
            groups = read_texts(shard_path(self.out, number), "keys")
        except (FileNotFoundError, DamagedShard):
            groups = {}
        if not groups and report.get("samples"):  # the shard is missing or damaged, and will be made again
            return
        for group, keys in groups.items():
            yield from ((True, sample_key(key) if is_of_clips(group) else key) for key in keys)
        for name, reason, *_ in report.get("skipped", ()):
            if reason in BY_KEY:
                yield from ((True, key) for key in {name, sample_key(name)})
            elif reason not in OF_NO_SAMPLE:
                yield False, name

    def taken(self, folder: str) -> Iterator[tuple[bool, str, int]]:
        """Yields (is_key, key or file name, part number) for each sample that the folder's shards hold or skipped."""
        for part, number in self._parts.get(folder, {}).items():
            yield from ((is_key, text, part) for is_key, text in self._taken_by(number))

    def numbers(self, sources: Sequence[Made]) -> list[int]:
        """Returns each source's shard number: its old one, found by name or else by fingerprint, or a free one."""
        by_name = {made.source: number for number, made in reversed(self.made.items())}
        numbers = [by_name.get(source.source) for source in sources]
        used = set(numbers)
        moved = collections.defaultdict(list)
        for number, made in reversed(self.made.items()):
            if number not in used:
                moved[made.fingerprint].append(number)
        for place, source in enumerate(sources):
            if numbers[place] is None and moved[source.fingerprint]:
                numbers[place] = moved[source.fingerprint].pop()
        used = set(numbers)
        free = (number for number in itertools.count() if number not in used)
        return [next(free) if number is None else number for number in numbers]
