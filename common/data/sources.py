"""From --src to numbered source shards: parts of a folder, tars, and tars on the hub."""

import abc
import contextlib
import fnmatch
import glob
import re
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from braceexpand import braceexpand

from ..console import warn
from ..errors import UserError, one_line
from . import tars
from .captions import pair
from .listing import Listing, list_once, part_is_current, part_path, read_part
from .members import TAR, Skip

DEFAULT_SOURCE = "hf://datasets/undefined443/cc12m-wds-coco-recaptioned/cc12m-coco-{0000..0597}.tar"
MAX_SOURCES = 1_000_000
DOWNLOAD_TRIES = 5
BRACE_TOKEN = re.compile(r"\{(-?\w+)\.\.(-?\w+)(?:\.\.-?(\d+))?\}|[{},]")


@dataclass
class SourceShard(abc.ABC):
    """What becomes one output shard."""

    name: str
    fingerprint: str  # changes when the content does
    size: int

    slow_to_open: ClassVar[bool] = True  # worth a process of its own

    @abc.abstractmethod
    def open(self, scratch: Path, fields: tuple[str, ...]) -> Listing:
        """Lists the samples. Downloads and unpacked copies go to `scratch`, which the caller removes."""

    def is_current(self) -> bool:
        """Whether the fingerprint still holds."""
        return True

    def can_read_any(self, names: Collection[str]) -> bool:
        """Whether another try might get samples that were unreadable."""
        return True


@dataclass
class FolderPart(SourceShard):
    """Some samples of a folder, as `listing` stored them."""

    path: Path

    slow_to_open = False

    @property
    def listing(self) -> Listing:
        return read_part(self.path)

    def open(self, scratch: Path, fields: tuple[str, ...]) -> Listing:
        return self.listing

    def is_current(self) -> bool:
        return part_is_current(self.path)

    def can_read_any(self, names: Collection[str]) -> bool:
        for sample in self.listing[0]:
            if sample.media.name in names:
                with contextlib.suppress(OSError):
                    for member in (sample.media, *sample.sidecars):
                        member._replace(size=0).read()
                    return True
        return False


@dataclass
class Tar(SourceShard):
    """A tar on the disk, whose name is its path."""

    def open(self, scratch: Path, fields: tuple[str, ...]) -> Listing:
        return _read_tar(Path(self.name), self.name, scratch, fields)


class HubFile(NamedTuple):
    repository: str
    file: str
    commit: str


@dataclass
class HubTar(SourceShard):
    hub: HubFile

    def open(self, scratch: Path, fields: tuple[str, ...]) -> Listing:
        return _read_tar(_download(*self.hub, scratch), self.name, scratch, fields)


def _read_tar(path: Path, name: str, scratch: Path, fields: tuple[str, ...]) -> Listing:
    damage = None
    opener = tars.opener(path)
    if opener:  # a sample's members may lie far apart, and only a plain tar can be read out of order
        scratch.mkdir(parents=True, exist_ok=True)
        damage = tars.unpack(path, opener, name, scratch / "unpacked")
        path = scratch / "unpacked"
    archives, skips = tars.list_tar(path, name)
    if damage:  # the cause, in place of the symptom that list_tar sees
        skips = [Skip(name, "cut-off tar", one_line(damage)), *(skip for skip in skips if skip.name != name)]
    samples, unpaired = pair(archives, fields)
    return samples, skips + unpaired


def _download(repo: str, file: str, commit: str, scratch: Path) -> Path:
    from huggingface_hub import hf_hub_download

    for attempt in range(DOWNLOAD_TRIES):
        try:
            return Path(hf_hub_download(repo, file, repo_type="dataset", revision=commit, local_dir=scratch))
        except Exception as error:
            problem = one_line(error)
            if attempt + 1 < DOWNLOAD_TRIES:
                warn(f"downloading {file} failed, trying again [{problem}]")
                time.sleep(2**attempt)
    raise UserError(f"cannot download {file} of {repo}: run the command again to continue [{problem}]")


def _range_length(first: str, last: str, step: str | None) -> int:
    ends = [int(end) if end.lstrip("-").isdecimal() else ord(end[0]) for end in (first, last)]
    return abs(ends[1] - ends[0]) // max(int(step or 1), 1) + 1


def _count_names(pattern: str) -> int:
    """Without expanding it, which braceexpand does whole before it gives the first name."""
    finished, current = [0], [1]  # for each open brace: the names of its past choices, and of the present one
    for token in BRACE_TOKEN.finditer(pattern):
        if token[1]:
            current[-1] *= _range_length(*token.groups())
        elif token[0] == "{":
            finished.append(0)
            current.append(1)
        elif len(current) > 1 and token[0] == ",":
            finished[-1] += current[-1]
            current[-1] = 1
        elif len(current) > 1:
            names = finished.pop() + current.pop()
            current[-1] *= names
    return max(current)


def _braces(pattern: str) -> list[str]:
    if _count_names(pattern) > MAX_SOURCES:
        raise UserError(f"{pattern} names over the limit of {MAX_SOURCES:,} files: narrow the range")
    try:
        return list(braceexpand(pattern))
    except ValueError:  # unbalanced braces are part of the name
        return [pattern]


def _hub_sources(url: str) -> list[SourceShard]:
    from huggingface_hub import HfApi

    if not (match := re.fullmatch(r"hf://datasets/([^/]+/[^/]+)(?:/(.*))?", url)):
        raise UserError(f"{url}: write a hub dataset as hf://datasets/OWNER/NAME/PATTERN")
    repo = match[1]
    try:
        info = HfApi().dataset_info(repo, files_metadata=True, timeout=60)
    except Exception as error:
        cure = "check the name, the network and `hf auth login`, or give local data with --src"
        raise UserError(f"cannot list the dataset {repo}: {cure} [{one_line(error, 200)}]") from error
    files = {file.rfilename: file for file in info.siblings or () if TAR.search(file.rfilename)}
    sources: list[SourceShard] = []
    for pattern in _braces(match[2] or "*"):
        names = [pattern] if pattern in files else sorted(fnmatch.filter(files, pattern))
        if not names:
            raise UserError(f"the dataset {repo} has no tar that matches {pattern}")
        for name in names:
            hub = HubFile(repo, name, str(info.sha))
            sources.append(HubTar(f"hf://datasets/{repo}/{name}", str(files[name].blob_id), files[name].size or 0, hub))
    return sources


def _tar_source(path: Path) -> SourceShard:
    if not path.is_file():
        raise UserError(f"cannot read {path} (not a regular file): restore or remove it")
    stat = path.stat()
    return Tar(str(path.absolute()), f"{stat.st_size}-{stat.st_mtime_ns}", stat.st_size)


def _folder_sources(
    folder: Path, out: Path, shard_size: int, fields: tuple[str, ...], reuse: bool
) -> list[SourceShard]:
    store, summary = list_once(folder, out, shard_size, fields, reuse)
    sources = [_tar_source(Path(path)) for path in summary.tars]
    for number, (fingerprint, size) in enumerate(summary.parts):
        sources.append(
            FolderPart(f"{folder.resolve()}#{number}", fingerprint, size, part_path(store, number, fingerprint))
        )
    return sources


def find_sources(
    patterns: Sequence[str], out: Path, shard_size: int, fields: tuple[str, ...], only: slice | None = None
) -> list[SourceShard]:
    """The source shards, in an order that every rank and array job agrees on. Folders' listings are kept in `out`.

    only: the sources that this job makes. An earlier listing is then used, unless it is wrong about those.
    """
    if only:
        sources = _find(patterns, out, shard_size, fields, reuse=True)
        if all(source.is_current() for source in sources[only]):
            return sources
    return _find(patterns, out, shard_size, fields, reuse=False)


def _find(
    patterns: Sequence[str], out: Path, shard_size: int, fields: tuple[str, ...], reuse: bool
) -> list[SourceShard]:
    sources: list[SourceShard] = []
    for pattern in patterns:
        if pattern.startswith("hf://"):
            sources += _hub_sources(pattern)
            continue
        for name in [pattern] if Path(pattern).exists() else _braces(pattern):
            paths = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))
            if not paths:
                raise UserError(f"--src {name} matches no file or folder")
            for path in map(Path, paths):
                if not (path.is_dir() or TAR.search(path.name)):
                    raise UserError(f"--src {path} is not a folder or a .tar, .tar.gz, .tar.bz2 or .tar.xz file")
                sources += (
                    _folder_sources(path, out, shard_size, fields, reuse) if path.is_dir() else [_tar_source(path)]
                )
    if not sources:
        raise UserError(f"no pictures, videos or tars in {' '.join(patterns)}")
    return list({source.name: source for source in sources}.values())
