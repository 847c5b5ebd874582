"""Discovery of the numbered source shards in --src: parts of folders, zips and parquet files, tars, and hub files."""

import abc
import contextlib
import glob
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ..console import log
from ..errors import UserError, one_line
from ..media.images import Unusable
from ..runtime.hashes import combine
from . import archives, parquet
from .archives import walk_zip
from .captions import CaptionRules
from .history import History, Made
from .hub import HubFile, download, list_hub
from .listing import Listing, Summary, list_once, part_is_current, part_path, read_part
from .members import Skip, archive_kind, walk
from .pairing import pair, source_label
from .patterns import expand_braces


@dataclass
class SourceShard(abc.ABC):
    """A piece of the sources that becomes one output shard."""

    name: str
    fingerprint: str  # changes when the content does
    size: int

    slow_to_open: ClassVar[bool] = True  # if so, a worker process opens it
    known_by_hash: ClassVar[bool] = False  # if its fingerprint is a content hash, --verify need not read it

    @abc.abstractmethod
    def open(self, scratch: Path, rules: CaptionRules) -> Listing:
        """Lists the samples. Downloads and unpacked copies go to `scratch`, which the caller removes."""

    def is_current(self) -> bool:
        """Returns whether the fingerprint still matches the files."""
        return True

    def can_read_any(self, names: Collection[str]) -> bool:
        """Returns whether any of the named files, which were unreadable, might be readable now."""
        return True


@dataclass
class FolderPart(SourceShard):
    """Some samples of a folder or a zip, as `list_once` stored them in the file at `path`."""

    path: Path

    slow_to_open = False

    @property
    def listing(self) -> Listing:
        return read_part(self.path)

    def open(self, scratch: Path, rules: CaptionRules) -> Listing:
        return self.listing

    def is_current(self) -> bool:
        return part_is_current(self.path)

    def can_read_any(self, names: Collection[str]) -> bool:
        for sample in self.listing[0]:
            if sample.media.name in names:
                with contextlib.suppress(OSError, Unusable):
                    for member in (sample.media, *sample.sidecars):
                        with member.open():
                            member.head(0)
                    return True
        return False


@dataclass
class Tar(SourceShard):
    """A tar on the disk, whose name is its path."""

    def open(self, scratch: Path, rules: CaptionRules) -> Listing:
        return _read_tar(Path(self.name), self.name, scratch, rules)


@dataclass
class ParquetPart(SourceShard):
    """A run of row groups of a local parquet file."""

    path: Path
    groups: range | None

    def open(self, scratch: Path, rules: CaptionRules) -> Listing:
        return parquet.read_parquet(self.path, str(self.path), self.groups, scratch, rules)


@dataclass
class OnTheHub(SourceShard):
    """A tar, a parquet file or a zip on the Hugging Face hub."""

    hub: HubFile

    known_by_hash = True

    def can_read_any(self, names: Collection[str]) -> bool:
        return False  # another download would give the same bytes

    def open(self, scratch: Path, rules: CaptionRules) -> Listing:
        path = download(self.hub, scratch)
        if archive_kind(self.name) == "parquet":
            listing = parquet.read_parquet(path, self.name, None, scratch, rules)
            path.unlink()
            return listing
        if archive_kind(self.name) == "zip":
            members = sorted(walk_zip(path, rules), key=lambda member: member.name.split("/"))
            return pair([members], rules, root=self.name)
        return _read_tar(path, self.name, scratch, rules)


@dataclass
class Vacant(SourceShard):
    """A placeholder for a shard number whose source has gone."""

    slow_to_open = False

    def open(self, scratch: Path, rules: CaptionRules) -> Listing:
        return [], []


def _read_tar(path: Path, name: str, scratch: Path, rules: CaptionRules) -> Listing:
    damage = None
    opener = archives.opener(path)
    if opener:  # a sample's members may lie far apart, and only a plain tar can be read out of order
        scratch.mkdir(parents=True, exist_ok=True)
        damage = archives.unpack(path, opener, name, scratch / "unpacked")
        path = scratch / "unpacked"
    parts, skips = archives.list_tar(path, name)
    if damage:  # report the decompressor's error in place of the truncation that list_tar sees
        skips = [Skip(name, "cut-off tar", one_line(damage)), *(skip for skip in skips if skip.name != name)]
    samples, unpaired = pair(parts, rules, root=name)
    return samples, skips + unpaired


def _matching_paths(pattern: str) -> Iterator[Path]:
    """Yields the folders and archives that a --src pattern matches, after brace and glob expansion."""
    for name in [pattern] if Path(pattern).exists() else expand_braces(pattern):
        paths = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))
        if not paths:
            raise UserError(f"--src {name} matches no file or folder")
        for path in map(Path, paths):
            if not (path.is_dir() or archive_kind(path.name)):
                raise UserError(
                    f"--src {path} is not a folder, or a .tar, .tar.gz, .tar.bz2, .tar.xz, .zip or .parquet"
                )
            yield path


def local_folders(patterns: Sequence[str]) -> list[Path]:
    return [
        path
        for pattern in patterns
        if not pattern.startswith("hf://")
        for path in _matching_paths(pattern)
        if path.is_dir()
    ]


class _Finder:
    def __init__(self, out: Path, shard_size: int, rules: CaptionRules, reuse: bool) -> None:
        self.out = out
        self.shard_size = shard_size
        self.rules = rules
        self.reuse = reuse
        self.history = History(out)
        self._listings: dict[Path, tuple[Path, Summary]] = {}
        self._nested: set[Path] = set()
        self._taken: set[Path] = set()
        found = walk(rules.references, out) if rules.references else ()
        stamps = sorted((each.name, each.size, each.modified) for each in found if not isinstance(each, Skip))
        self._references = f"+{combine([], stamps)[:16]}" if stamps else ""

    def _fingerprint_suffix(self, name: str) -> str:
        """Returns a fingerprint suffix for the archive's label, the --captions table and the --references.

        Those count whole, since what an archive uses of them is known only once it is open.
        """
        table = f"+{self.rules.table.digest}" if self.rules.table else ""
        label = source_label(name)
        return table + self._references + (f"+{label}" if self.rules.label_counts(label) else "")

    def _list(self, root: Path) -> tuple[Path, Summary]:
        if root not in self._listings:
            self._listings[root] = list_once(root, self.out, self.shard_size, self.rules, self.reuse, self.history)
        return self._listings[root]

    def _find_nested(self, folders: Sequence[Path]) -> None:
        """Records the folders that lie within another one, whose pictures would otherwise be taken twice."""
        for outer in folders if len(folders) > 1 else ():
            if outer.resolve() not in self._nested:
                self._nested |= {Path(each).resolve() for each in self._list(outer)[1].watched} - {outer.resolve()}
        for folder in (folder for folder in folders if folder.resolve() in self._nested):
            log(f"{folder} lies within another folder of --src, so its pictures are read as part of that")

    def _folder_shards(self, root: Path) -> Iterator[SourceShard]:
        store, summary = self._list(root)
        for archive in summary.archives:
            yield from self._local_shards(Path(archive))
        for number, fingerprint, size in () if root.resolve() in self._nested else summary.parts:
            yield FolderPart(f"{root.resolve()}#{number}", fingerprint, size, part_path(store, number, fingerprint))

    def _local_shards(self, path: Path) -> Iterator[SourceShard]:
        if path.resolve() in self._taken:
            return
        self._taken.add(path.resolve())
        if not (path.is_dir() or path.is_file()):
            raise UserError(f"cannot read {path} (not a regular file): restore or remove it")
        if path.is_dir() or archive_kind(path.name) == "zip":
            yield from self._folder_shards(path)
        elif archive_kind(path.name) == "parquet":
            for number, (groups, size) in enumerate(parquet.split_parquet(path, self.shard_size)):
                fingerprint = parquet.fingerprint(path, groups) + self._fingerprint_suffix(path.name)
                yield ParquetPart(f"{path.absolute()}@{number}", fingerprint, size, path.absolute(), groups)
        else:
            stat = path.stat()
            fingerprint = f"{stat.st_size}-{stat.st_mtime_ns}{self._fingerprint_suffix(path.name)}"
            yield Tar(str(path.absolute()), fingerprint, stat.st_size)

    def _hub_shards(self, url: str) -> Iterator[SourceShard]:
        for hub, blob, size in list_hub(url):
            yield OnTheHub(
                f"hf://datasets/{hub.repository}/{hub.file}", blob + self._fingerprint_suffix(hub.file), size, hub
            )

    def find(self, patterns: Sequence[str]) -> list[SourceShard]:
        places = [
            each
            for pattern in patterns
            for each in ([pattern] if pattern.startswith("hf://") else _matching_paths(pattern))
        ]
        paths = [place for place in places if isinstance(place, Path)]
        self.history.follow_moves(
            [str(path.resolve()) for path in paths if path.is_dir() or archive_kind(path.name) == "zip"]
        )
        self._find_nested([path for path in paths if path.is_dir()])
        found = {}
        for place in places:
            for source in self._local_shards(place) if isinstance(place, Path) else self._hub_shards(place):
                found[os.path.normpath(source.name)] = source
        if not found:
            raise UserError(f"no pictures, videos or archives of them in {' '.join(patterns)}")
        numbers = self.history.numbers([Made(source.name, source.fingerprint) for source in found.values()])
        numbered = dict(zip(numbers, found.values()))
        return [numbered.get(number) or Vacant("", "", 0) for number in range(max(numbers) + 1)]


def find_sources(
    patterns: Sequence[str], out: Path, shard_size: int, rules: CaptionRules, only: slice | None = None
) -> list[SourceShard]:
    """Returns the source shards, in an order that all ranks and array jobs agree on. Caches folder listings in `out`.

    only: the sources that this job makes. A cached listing is then used, unless it is out of date for those.
    """
    if only:
        sources = _Finder(out, shard_size, rules, reuse=True).find(patterns)
        if all(source.is_current() for source in sources[only]):
            return sources
    return _Finder(out, shard_size, rules, reuse=False).find(patterns)
