"""From --src to numbered source shards: parts of a folder, tars, and tars on the hub."""

import abc
import bz2
import fnmatch
import glob
import gzip
import hashlib
import itertools
import lzma
import posixpath
import re
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from braceexpand import braceexpand

from ..console import warn
from ..errors import UserError, one_line
from .captions import Sample, pair
from .members import Skip, is_litter, list_folder, list_tar

DEFAULT_SOURCE = "hf://datasets/undefined443/cc12m-wds-coco-recaptioned/cc12m-coco-{0000..0597}.tar"
MAX_SOURCES = 1_000_000
DOWNLOAD_TRIES = 5
TAR = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2|txz)$", re.IGNORECASE)
OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


Listing = tuple[list[Sample], list[Skip]]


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


@dataclass
class FolderPart(SourceShard):
    """Some samples of a folder, which was listed in order to cut it into parts."""

    listing: Listing

    slow_to_open = False

    def open(self, scratch: Path, fields: tuple[str, ...]) -> Listing:
        return self.listing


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


def _opener(path: Path) -> Callable[..., Any] | None:
    """What decompresses the tar; None for a plain one, whose first name may begin like a signature."""
    with open(path, "rb") as file:
        head = file.read(262)
    if head[257:] == b"ustar":
        return None
    return next((opener for magic, opener in OPENERS.items() if head.startswith(magic)), None)


def _unpack(packed: Any, path: Path) -> Exception | None:
    """Writes all that can be read. Returns what stopped the reading early."""
    with open(path, "wb") as plain:
        while True:
            try:
                chunk = packed.read1(1 << 20)
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                return error
            if not plain.write(chunk):
                return None


def _read_tar(path: Path, name: str, scratch: Path, fields: tuple[str, ...]) -> Listing:
    damage = None
    opener = _opener(path)
    if opener:  # a sample's members may lie far apart, and only a plain tar can be read out of order
        scratch.mkdir(parents=True, exist_ok=True)
        with opener(path) as packed:
            path = scratch / "unpacked"
            damage = _unpack(packed, path)
    archives, skips = list_tar(path, name)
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


def _braces(pattern: str) -> list[str]:
    try:
        names = list(itertools.islice(braceexpand(pattern), MAX_SOURCES + 1))
    except ValueError:  # unbalanced braces are part of the name
        return [pattern]
    if len(names) > MAX_SOURCES:
        raise UserError(f"{pattern} names over {MAX_SOURCES:,} files: narrow the range")
    return names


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
    stat = path.stat()
    return Tar(str(path.absolute()), f"{stat.st_size}-{stat.st_mtime_ns}", stat.st_size)


def _folder_sources(folder: Path, out: Path, shard_size: int, fields: tuple[str, ...]) -> list[SourceShard]:
    members, skips = list_folder(folder, ignore=out)
    if lost := next((skip for skip in skips if TAR.search(skip.name)), None):
        raise UserError(f"cannot read {folder / lost.name} ({lost.reason}): restore or remove it")
    samples, unpaired = pair([[m for m in members if not TAR.search(m.name)]], fields)
    sources = [_tar_source(Path(m.path)) for m in members if TAR.search(m.name) and not is_litter(m.name)]
    if not any(posixpath.splitext(s.media.name)[1] or s.sidecars or s.listed_caption for s in samples):
        if others := [skip.name for skip in skips + unpaired] + [sample.media.name for sample in samples]:
            warn(f"{len(others)} files of {folder} are neither pictures nor tars: {', '.join(others[:10])}")
        return sources
    for start in range(0, len(samples), shard_size):
        part = samples[start : start + shard_size]
        left_out = [] if start else skips + unpaired
        state = [([(m.name, m.size, m.modified) for m in (s.media, *s.sidecars)], s.listed_caption) for s in part]
        fingerprint = hashlib.sha256(ascii((state, left_out)).encode()).hexdigest()[:24]
        name = f"{folder.resolve()}#{start // shard_size}"
        sources.append(FolderPart(name, fingerprint, sum(s.media.size for s in part), (part, left_out)))
    return sources


def find_sources(patterns: Sequence[str], out: Path, shard_size: int, fields: tuple[str, ...]) -> list[SourceShard]:
    """The source shards, in an order that every rank and array job agrees on."""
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
                sources += _folder_sources(path, out, shard_size, fields) if path.is_dir() else [_tar_source(path)]
    if not sources:
        raise UserError(f"no pictures, videos or tars in {' '.join(patterns)}")
    return list({source.name: source for source in sources}.values())
