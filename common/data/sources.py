"""From --src to numbered source shards: parts of a folder, tars, and tars on the hub."""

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
from typing import Any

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


@dataclass
class Source:
    """What becomes one output shard."""

    name: str
    fingerprint: str  # changes when the content does
    size: int
    listing: tuple[list[Sample], list[Skip]] | None = None  # a part of a folder
    hub: tuple[str, str, str] | None = None  # repository, file, commit

    def open(self, scratch: Path, fields: tuple[str, ...]) -> tuple[list[Sample], list[Skip]]:
        """Lists the samples. Downloads and unpacked copies go to `scratch`, which the caller removes."""
        if self.listing is not None:
            return self.listing
        path = _download(*self.hub, scratch) if self.hub else Path(self.name)
        with open(path, "rb") as file:
            head = file.read(262)
        opener = next((o for magic, o in OPENERS.items() if head.startswith(magic) and head[257:] != b"ustar"), None)
        damage = []
        if opener:  # a sample's members may lie far apart, and only a plain tar can be read out of order
            scratch.mkdir(parents=True, exist_ok=True)
            with opener(path) as packed, open(path := scratch / "unpacked", "wb") as plain:
                while True:
                    try:
                        chunk = packed.read1(1 << 20)
                    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                        damage, chunk = [Skip(self.name, "cut-off tar", one_line(error))], b""
                    if not plain.write(chunk):
                        break
        archives, skips = list_tar(path, self.name)
        samples, unpaired = pair(archives, fields)
        return samples, damage + [s for s in skips if not (damage and s.name == self.name)] + unpaired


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


def _hub_sources(url: str) -> list[Source]:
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
    sources = []
    for pattern in _braces(match[2] or "*"):
        names = [pattern] if pattern in files else sorted(fnmatch.filter(files, pattern))
        if not names:
            raise UserError(f"the dataset {repo} has no tar that matches {pattern}")
        for name in names:
            hub = (repo, name, str(info.sha))
            sources.append(
                Source(f"hf://datasets/{repo}/{name}", str(files[name].blob_id), files[name].size or 0, hub=hub)
            )
    return sources


def _tar_source(path: Path) -> Source:
    stat = path.stat()
    return Source(str(path.absolute()), f"{stat.st_size}-{stat.st_mtime_ns}", stat.st_size)


def _folder_sources(folder: Path, out: Path, shard_size: int, fields: tuple[str, ...]) -> list[Source]:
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
        part, left_out = samples[start : start + shard_size], [] if start else skips + unpaired
        state = [([(m.name, m.size, m.modified) for m in (s.media, *s.sidecars)], s.listed_caption) for s in part]
        fingerprint = hashlib.sha256(ascii((state, left_out)).encode()).hexdigest()[:24]
        name = f"{folder.resolve()}#{start // shard_size}"
        sources.append(Source(name, fingerprint, sum(s.media.size for s in part), (part, left_out)))
    return sources


def find_sources(patterns: Sequence[str], out: Path, shard_size: int, fields: tuple[str, ...]) -> list[Source]:
    """The source shards, in an order that every rank and array job agrees on."""
    sources = []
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
