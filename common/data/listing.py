"""A folder's samples, cut into parts that are kept in --out: one process lists, and each reads only its own parts."""

import contextlib
import gzip
import hashlib
import itertools
import json
import math
import os
import posixpath
import sqlite3
import stat
import time
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..console import warn
from ..errors import UserError, one_line
from ..files import atomic, read_json, write_json
from ..media import pictures, video
from ..runtime import locks
from .captions import CAPTION_SUFFIXES, TABLES, Sample, pair, read_table
from .members import TAR, Member, Skip, is_litter, plain_name, suffix, walk
from .open_files import readers, stamp

Listing = tuple[list[Sample], list[Skip]]

LAYOUT = 1  # listings are only a cache: those of another layout get another folder
KNOWN_SUFFIXES = {*CAPTION_SUFFIXES, *pictures.SUFFIXES, *video.SUFFIXES, ""}
PAIRED_AT_ONCE = 4096
SETTLED_NS = 2 * 10**9  # a folder that changed more recently could change again within one tick of its clock


@dataclass
class Summary:
    parts: list[tuple[str, int]] = field(default_factory=list)  # fingerprint, bytes
    tars: list[str] = field(default_factory=list)
    watched: dict[str, Any] = field(default_factory=dict)  # stamps of what decides which file is in which part
    failed: list[str] = field(default_factory=list)  # paths that could not be looked at
    settled: bool = True


def _stamp_or_error(path: str) -> Any:
    try:
        return stamp(path)
    except OSError as error:
        return error.errno


def _still_fails(path: str) -> bool:
    try:
        if stat.S_ISDIR(os.stat(path).st_mode):
            os.scandir(path).close()
    except OSError:
        return True
    return False


def _blob(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # a file's name need not be text


def _family(name: str) -> bytes:
    """Files that could be paired have the same: their name without its known suffixes."""
    while True:
        stem, extension = posixpath.splitext(name)
        if not extension or suffix(name) not in KNOWN_SUFFIXES:
            return _blob(name.lower())
        name = stem


def _place(path: str) -> bytes:
    """Sorts as a walk does that takes each folder's entries by name."""
    return _blob(path.replace("/", "\0"))


def _sample(key: str, media: list[Any], sidecars: list[list[Any]], listed: str | None) -> Sample:
    return Sample(key, Member(*media), tuple(Member(*sidecar) for sidecar in sidecars), listed)


def _row(sample: Sample) -> list[Any]:
    return [sample.key, sample.media, sample.sidecars, sample.listed_caption]


class _Lister:
    """Sorts in a temporary database on the disk, so that memory does not grow with the folder."""

    def __init__(self, folder: Path, fields: tuple[str, ...]) -> None:
        self.folder = folder
        self.fields = fields
        self.summary = Summary()
        self.skips: list[Skip] = []
        self.unpaired: list[tuple[tuple[Any, ...], Skip]] = []  # each with its rank: a fingerprint has their order
        self.has_pictures = False
        self.database = sqlite3.connect("")
        self.database.execute("create table files (family blob, place blob, row text)")
        self.database.execute("create table samples (place blob, row text)")

    def _watch(self, path: str) -> None:
        self.summary.watched[path] = found = _stamp_or_error(path)
        if isinstance(found, list) and abs(time.time_ns() - found[1]) < SETTLED_NS:
            self.summary.settled = False

    def _files(self, ignore: Path) -> Iterator[tuple[bytes, bytes, str]]:
        tables = []
        for found in walk(self.folder, ignore, on_folder=self._watch):
            if isinstance(found, Skip):
                if TAR.search(found.name):
                    raise UserError(f"cannot read {self.folder / found.name} ({found.reason}): restore or remove it")
                if found.detail:  # an error, which may pass
                    self.summary.failed.append(str(self.folder / found.name))
                self.skips.append(found)
            elif is_litter(found.name):
                continue
            elif TAR.search(found.name):
                self.summary.tars.append(found.path)
            elif posixpath.basename(plain_name(found.name)).lower() in TABLES:
                tables.append(found._replace(name=plain_name(found.name)))
            else:
                yield _family(plain_name(found.name)), _place(found.path), json.dumps(found)
        self.summary.tars.sort(key=_place)
        self.skips.sort(key=lambda skip: _place(skip.name))
        for table in sorted(tables, key=lambda table: _place(table.path)):
            self._watch(table.path)
            skips: list[Skip] = []
            for name, caption in read_table(table, self.fields, skips).items():
                yield _family(name), b"", json.dumps({name: caption})
            self.unpaired += [((0, _place(table.path)), skip) for skip in skips]

    def _pair_some(self, rows: list[tuple[bytes, bytes, int, str]]) -> list[Sample]:
        members = []
        listed: dict[str, str] = {}
        places: dict[str, bytes] = {}
        lines: dict[str, int] = {}
        for _, place, number, text in rows:
            if place:
                members.append(Member(*json.loads(text)))
                places.setdefault(plain_name(members[-1].name), place)
            else:
                listed |= (entry := json.loads(text))
                lines.setdefault(next(iter(entry)), number)
        samples, skips = pair([members], self.fields, listed)
        firsts = {name.lower(): place for name, place in reversed(places.items())}
        for skip in skips:  # in the order that `pair` gives for a whole folder
            if skip.reason != "no picture":
                self.unpaired.append(((0, places[skip.name]), skip))
            else:
                self.unpaired.append(((2, lines[skip.name]) if skip.detail else (1, firsts[skip.name.lower()]), skip))
        return samples

    def _paired(self) -> Iterator[tuple[bytes, str]]:
        rows = self.database.execute("select family, place, rowid, row from files order by family, place, rowid")
        families = itertools.groupby(rows, key=lambda row: row[0])
        while some := [row for _, family in itertools.islice(families, PAIRED_AT_ONCE) for row in family]:
            for sample in self._pair_some(some):
                self.has_pictures |= bool(suffix(sample.media.name) or sample.sidecars or sample.listed_caption)
                yield _place(sample.media.path), json.dumps(_row(sample))
        self.skips += [skip for _, skip in sorted(self.unpaired, key=lambda entry: entry[0])]

    def parts(self, ignore: Path, size: int) -> Iterator[Listing]:
        """The first has all the skips."""
        self.database.executemany("insert into files values (?, ?, ?)", self._files(ignore))
        self.database.executemany("insert into samples values (?, ?)", self._paired())
        rows = self.database.execute("select row from samples order by place")
        samples = (_sample(*json.loads(row)) for (row,) in rows)
        if not self.has_pictures:
            if others := [skip.name for skip in self.skips] + [sample.media.name for sample in samples]:
                warn(f"{len(others)} files of {self.folder} are neither pictures nor tars: {', '.join(others[:10])}")
            return
        skips = self.skips
        while part := list(itertools.islice(samples, size)):
            yield part, skips
            skips = []


def _fingerprint(samples: list[Sample], skips: list[Skip]) -> str:
    state = [([(m.name, m.size, m.modified) for m in (s.media, *s.sidecars)], s.listed_caption) for s in samples]
    return hashlib.sha256(ascii((state, skips)).encode()).hexdigest()[:24]


def part_path(store: Path, number: int, fingerprint: str) -> Path:
    return store / f"{number}-{fingerprint}.json.gz"


def read_part(path: Path) -> Listing:
    try:
        samples, skips = json.loads(gzip.decompress(path.read_bytes()))
    except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        cause = "has changed since this job listed it, or the list is damaged"
        raise UserError(f"the source folder {cause}: run the command again [{one_line(error)}]") from error
    return [_sample(*row) for row in samples], [Skip(*skip) for skip in skips]


def part_is_current(path: Path) -> bool:
    """A file that is edited in place leaves its folder's stamp as it was."""
    try:
        members = [member for sample in read_part(path)[0] for member in (sample.media, *sample.sidecars)]
        return all(stamp(member.path)[:2] == [member.size, member.modified] for member in members)
    except (UserError, OSError):
        return False


def _list(folder: Path, out: Path, size: int, fields: tuple[str, ...], store: Path) -> Summary:
    lister = _Lister(folder, fields)
    written = {store / "summary.json"}
    try:
        for number, (samples, skips) in enumerate(
            lister.parts(store.parent if out.resolve() == folder.resolve() else out, size)
        ):
            fingerprint = _fingerprint(samples, skips)
            lister.summary.parts.append((fingerprint, sum(sample.media.size for sample in samples)))
            written.add(path := part_path(store, number, fingerprint))
            with atomic(path) as draft:
                text = json.dumps([[_row(sample) for sample in samples], skips])
                draft.write_bytes(gzip.compress(text.encode(), compresslevel=1))
    except sqlite3.OperationalError as error:
        raise UserError(f"cannot sort the files of {folder} ({error}): set TMPDIR to a disk with room") from error
    finally:
        lister.database.close()
    write_json(store / "summary.json", asdict(lister.summary))
    for stale in {*store.glob("*.json.gz")} - written:
        stale.unlink(missing_ok=True)
    return lister.summary


def _stored(store: Path) -> Summary | None:
    """Unless a file has been added, removed or renamed since, or a table of captions has changed."""
    with contextlib.suppress(UserError, FileNotFoundError, TypeError):
        summary = Summary(**read_json(store / "summary.json"))
        stamps = readers().map(_stamp_or_error, summary.watched)
        unchanged = summary.settled and list(stamps) == list(summary.watched.values())
        if unchanged and all(map(_still_fails, summary.failed)):
            return summary
    return None


def list_once(folder: Path, out: Path, size: int, fields: tuple[str, ...], reuse: bool) -> tuple[Path, Summary]:
    """-> where the parts are, and their summary. With `reuse`, check the parts that matter with `part_is_current`."""
    folder = folder.absolute()
    name = hashlib.sha256(ascii((LAYOUT, os.fspath(folder), size, fields)).encode()).hexdigest()[:16]
    store = out / "listings" / name
    with locks.hold(store / ".lock", folder, patience=math.inf):
        summary = (_stored(store) if reuse else None) or _list(folder, out, size, fields, store)
    return store, summary
