"""The samples of a folder or a zip, listed in parts that are cached in --out. One process lists for all the others."""

import collections
import contextlib
import gzip
import hashlib
import itertools
import json
import math
import os
import sqlite3
import stat
import time
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..console import warn
from ..data.open_files import readers, stamp
from ..errors import UserError, one_line
from ..files import atomic, read_json, write_json
from ..runtime import locks
from .archives import ZipMember, walk_zip
from .captions import CaptionRules, Sample
from .history import History
from .members import NOTES, Member, Skip, archive_kind, as_blob, is_litter, pairing_key, plain_name, suffix, walk
from .pairing import is_table, pair, table_rows
from .tables import Row

Listing = tuple[list[Sample], list[Skip]]

PAIRED_AT_ONCE = 8192  # files
SETTLED_NS = 2 * 10**9  # a folder that changed more recently could change again within one tick of its clock

LAYOUT = 4  # listings are only a cache: those of another layout get another folder


@dataclass
class Summary:
    """What a listing found, and what is needed to tell whether it is still valid."""

    parts: list[tuple[int, str, int]] = field(default_factory=list)  # number, fingerprint, bytes
    archives: list[str] = field(default_factory=list)
    watched: dict[str, Any] = field(default_factory=dict)  # path -> stamp, of the folders, zips and tables read
    failed: list[str] = field(default_factory=list)  # paths that could not be looked at
    settled: bool = True  # False if one of those changed too recently for its stamp to be trusted
    flags: str = ""  # the shard size and caption rules that it was made with


def stamp_or_error(path: str) -> list[int] | int | None:
    """Returns the path's `stamp`, or the errno if it can't be read."""
    try:
        return stamp(path)
    except OSError as error:
        return error.errno


def _sort_key(path: str) -> bytes:
    """Returns a key that sorts paths as a depth-first walk does that takes each folder's entries by name."""
    return as_blob(path.replace("/", "\0"))


def _member_sort_key(member: Member) -> bytes:
    return _sort_key(member.name if isinstance(member, ZipMember) else member.path)


def _normal(member: Member) -> bytes:
    return as_blob(os.path.realpath(member.path))


def sample_of(kind: type[Member], key: str, media: list[Any], sidecars: list[list[Any]], *rest: Any) -> Sample:
    """Rebuilds a sample from the JSON row that `row_of` made."""
    listed, label, row, reference, is_reference = rest
    sidecar_members = tuple(kind(*sidecar) for sidecar in sidecars)
    reference = reference and Member(*reference)
    return Sample(key, kind(*media), sidecar_members, listed, label, row, reference, is_reference=is_reference)


def row_of(sample: Sample) -> list[Any]:
    return [
        sample.key,
        sample.media,
        sample.sidecars,
        sample.listed_caption,
        sample.label,
        sample.row,
        sample.reference,
        sample.is_reference,
    ]


class Lister:
    """The listing of a folder or zip. It sorts in a temporary SQLite file, so memory doesn't grow with the folder."""

    def __init__(self, root: Path, rules: CaptionRules) -> None:
        self.root = root
        self.rules = rules
        self.kind = Member if root.is_dir() else ZipMember
        if self.kind is ZipMember and rules.reference_field and not rules.table:
            raise UserError(f"--reference-field can't find pictures within {root}: unpack it")
        self.summary = Summary()
        self.skips: list[Skip] = []
        self.unpaired: list[tuple[tuple[int, bytes | int], Skip]] = []  # with sort keys, as fingerprints need an order
        self.archives: dict[str | None, list[str]] = collections.defaultdict(list)
        self.has_pictures = False
        self.zipped: set[str] = set()
        self.database = sqlite3.connect("")
        self.database.execute("create table files (family blob, place blob, row text)")
        self.database.execute("create table samples (place blob, key blob, name blob, row text)")
        self.database.execute("create table named (path blob primary key)")  # the references that tables name
        self.database.execute("create table taken (is_key int, text blob, part int, primary key (is_key, text))")

    def _watch(self, path: str) -> None:
        self.summary.watched[path] = found = stamp_or_error(path)
        if isinstance(found, list) and abs(time.time_ns() - found[1]) < SETTLED_NS:
            self.summary.settled = False

    def _walk(self, ignore: Path) -> Iterator[Member | Skip]:
        if self.kind is Member:
            return walk(self.root, ignore, on_folder=self._watch)
        self._watch(str(self.root))
        return walk_zip(self.root, self.rules)

    def _exists(self, name: str) -> bool:
        inside = not os.path.isabs(name) and not name.startswith("../")
        return name in self.zipped or (inside and os.path.isfile(os.path.join(self.root, name)))

    def _files(self, ignore: Path) -> Iterator[tuple[bytes, bytes, str]]:
        """Yields (pairing key, sort key, JSON) for each file, and for each table row, whose sort key is empty."""
        tables = []
        for found in self._walk(ignore):
            archive = archive_kind(found.name) if self.kind is Member else None
            if isinstance(found, Skip):
                if archive == "tar":
                    raise UserError(f"cannot read {self.root / found.name} ({found.reason}): restore or remove it")
                if found.detail:  # an OS error, which may be temporary
                    self.summary.failed.append(str(self.root / found.name))
                self.skips.append(found)
                continue
            name = plain_name(found.name)
            if is_litter(name):
                continue
            if self.kind is ZipMember:
                self.zipped.add(name)
            if is_table(name):
                tables.append(found._replace(name=name))
                continue
            if archive:
                self.archives[archive].append(found.path)
            if archive != "tar":
                yield pairing_key(name), _member_sort_key(found), json.dumps(found)
        self.skips.sort(key=lambda skip: _sort_key(skip.name))
        for table in sorted(tables, key=_member_sort_key):
            self._watch(table.path)
            skips: list[Skip] = []
            for row in table_rows(table, self.rules, skips, self._exists):
                yield pairing_key(row.path), b"", json.dumps(row)
            self.unpaired += [((0, _member_sort_key(table)), skip) for skip in skips]

    def _pair_chunk(self, entries: list[tuple[bytes, bytes, int, str]]) -> list[Sample]:
        members = []
        listed = []
        places: dict[str, bytes] = {}
        lines: dict[str, int] = {}
        for _, place, number, text in entries:
            if place:
                members.append(self.kind(*json.loads(text)))
                places.setdefault(plain_name(members[-1].name), place)
            else:
                listed.append(Row(*json.loads(text)))
                lines.setdefault(listed[-1].name, number)
        samples, skips = pair([members], self.rules, listed, str(self.root))
        firsts = {name.lower(): place for name, place in reversed(places.items())}
        for skip in skips:  # in the order that `pair` gives for a whole folder
            if skip.detail:
                self.unpaired.append(((2, lines[skip.name]), skip))
            elif skip.reason == "no picture":
                self.unpaired.append(((1, firsts[skip.name.lower()]), skip))
            else:
                self.unpaired.append(((0, places[skip.name]), skip))
        return samples

    def _chunks(self) -> Iterator[list[tuple[bytes, bytes, int, str]]]:
        """Yields the entries in chunks that never split those with the same `pairing_key`."""
        entries = self.database.execute("select family, place, rowid, row from files order by family, place, rowid")
        chunk: list[tuple[bytes, bytes, int, str]] = []
        for _, members in itertools.groupby(entries, key=lambda entry: entry[0]):
            chunk += members
            if len(chunk) >= PAIRED_AT_ONCE:
                yield chunk
                chunk = []
        yield chunk

    def _paired(self) -> Iterator[tuple[bytes, bytes, bytes, str]]:
        for sample in itertools.chain.from_iterable(map(self._pair_chunk, self._chunks())):
            self.has_pictures |= bool(suffix(sample.media.name) or sample.sidecars or sample.listed_caption)
            if sample.reference and self.rules.reference_field:
                self.database.execute("insert or ignore into named values (?)", [_normal(sample.reference)])
            yield (
                _member_sort_key(sample.media),
                as_blob(sample.key),
                as_blob(sample.media.name),
                json.dumps(row_of(sample)),
            )
        self.skips += [skip for _, skip in sorted(self.unpaired, key=lambda entry: entry[0])]

    def _choose_archives(self) -> None:
        """Picks one kind of archive: beside pictures or tars, a zip is often their origin and parquet metadata."""
        kinds = ["tar"] if self.has_pictures else ["tar", "parquet", "zip"]
        chosen = next((self.archives[kind] for kind in kinds if self.archives[kind]), [])
        self.summary.archives = sorted(chosen, key=_sort_key)
        if others := sorted(path for paths in self.archives.values() if paths is not chosen for path in paths):
            warn(
                f"{len(others)} zip or parquet files such as {others[0]} are not read: name them in --src to have them"
            )

    def _warn_of_strays(self, samples: Iterator[Sample]) -> None:
        """Warns of the unused files in a folder without pictures, which has no report to list them in."""
        names = [skip.name for skip in self.skips if skip.reason not in NOTES]
        names += [sample.media.name for sample in samples]
        if strays := [name for name in names if not archive_kind(name) or self.kind is ZipMember]:
            listed = any(skip.detail == "listed in the metadata" for skip in self.skips) and self.summary.archives
            hint = "; give the table as --captions to apply it to the archives" if listed else ""
            warn(
                f"{len(strays)} names in {self.root} are neither pictures nor archives: {', '.join(strays[:10])}{hint}"
            )

    def _marked(self, sample: Sample) -> Sample:
        """Finds whether a sample is a reference, whose result may have been paired in another chunk."""
        if self.rules.reference_field:
            found = self.database.execute("select 1 from named where path = ?", [_normal(sample.media)])
            sample.is_reference = bool(found.fetchone())
        return sample

    def _numbered(self, size: int) -> Iterator[tuple[int, list[Sample]]]:
        """Yields (part number, samples). A file that a shard has dealt with keeps its part; others fill free ones."""
        rows = self.database.execute(
            """select coalesce(by_key.part, by_name.part) as number, row from samples
            left join taken by_key on by_key.is_key = 1 and by_key.text = key
            left join taken by_name on by_name.is_key = 0 and by_name.text = name
            order by number nulls last, place"""
        )
        used = set()
        for number, group in itertools.groupby(rows, key=lambda row: row[0]):
            samples = (self._marked(sample_of(self.kind, *json.loads(row))) for _, row in group)
            if number is not None:
                used.add(number)
                yield number, list(samples)
                continue
            free = (number for number in itertools.count() if number not in used)
            while part := list(itertools.islice(samples, size)):
                yield next(free), part

    def parts(self, ignore: Path, size: int, history: History) -> Iterator[tuple[int, Listing]]:
        """Yields (part number, listing) for each part. The part with the lowest number holds all the skips."""
        self.database.executemany("insert into files values (?, ?, ?)", self._files(ignore))
        self.database.executemany("insert into samples values (?, ?, ?, ?)", self._paired())
        self._choose_archives()
        if not self.has_pictures:
            self._warn_of_strays(sample for _, samples in self._numbered(size) for sample in samples)
            return
        taken = ((is_key, as_blob(text), part) for is_key, text, part in history.taken(str(self.root.resolve())))
        self.database.executemany("insert or ignore into taken values (?, ?, ?)", taken)
        parts = self._numbered(size)
        lowest = next(parts)
        for part in parts:
            lowest, other = sorted((lowest, part), key=lambda each: each[0])
            yield other[0], (other[1], [])
        yield lowest[0], (lowest[1], self.skips)


def _fingerprint(samples: list[Sample], skips: list[Skip], rules: CaptionRules) -> str:
    files = [([(m.name, m.size, m.modified) for m in (s.media, *s.sidecars)], s.listed_caption) for s in samples]
    rows = [sample.row for sample in samples if sample.row]
    labels = list(filter(rules.label_counts, dict.fromkeys(sample.folder for sample in samples)))
    references = [(each.size, each.modified) for each in (sample.reference for sample in samples) if each]
    # Empty lists are left out, so that the fingerprints in shards of earlier releases still match.
    state = (files, skips, *filter(None, (rows, labels, references)))
    return hashlib.sha256(ascii(state).encode()).hexdigest()[:24]


def part_path(store: Path, number: int, fingerprint: str) -> Path:
    return store / f"{number}-{fingerprint}.json.gz"


def read_part(path: Path) -> Listing:
    try:
        zipped, samples, skips = json.loads(gzip.decompress(path.read_bytes()))
    except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        cause = "has changed since this job listed it, or the list is damaged"
        raise UserError(f"the source folder {cause}: run the command again [{one_line(error)}]") from error
    return [sample_of(ZipMember if zipped else Member, *row) for row in samples], [Skip(*skip) for skip in skips]


def part_is_current(path: Path) -> bool:
    """Returns whether a part's files are unchanged. An edit in place does not show in the folder's stamp."""
    try:
        members = [each for sample in read_part(path)[0] for each in (sample.media, *sample.sidecars, sample.reference)]
        files = [each for each in members if each and not isinstance(each, ZipMember)]  # the zip itself is watched
        return all(stamp(member.path)[:2] == [member.size, member.modified] for member in files)
    except (UserError, OSError):
        return False


def _write_listing(folder: Path, out: Path, size: int, rules: CaptionRules, store: Path, history: History) -> Summary:
    """Lists the folder afresh, writes its parts and summary to `store`, and removes stale parts."""
    lister = Lister(folder, rules)
    written = {store / "summary.json"}
    ignore = store.parent if out.resolve() == folder.resolve() else out
    lister.summary.flags = ascii((size, rules))
    try:
        for number, (samples, skips) in lister.parts(ignore, size, history):
            fingerprint = _fingerprint(samples, skips, rules)
            lister.summary.parts.append((number, fingerprint, sum(sample.media.size for sample in samples)))
            written.add(path := part_path(store, number, fingerprint))
            with atomic(path) as draft:
                text = json.dumps([lister.kind is ZipMember, [row_of(sample) for sample in samples], skips])
                draft.write_bytes(gzip.compress(text.encode(), compresslevel=1))
    except sqlite3.OperationalError as error:
        raise UserError(f"cannot sort the files of {folder} ({error}): set TMPDIR to a disk with room") from error
    finally:
        lister.database.close()
    lister.summary.parts.sort()
    write_json(store / "summary.json", asdict(lister.summary))
    for stale in {*store.glob("*.json.gz")} - written:
        stale.unlink(missing_ok=True)
    return lister.summary


def _still_fails(path: str) -> bool:
    try:
        if stat.S_ISDIR(os.stat(path).st_mode):
            os.scandir(path).close()
    except OSError:
        return True
    return False


def _cached_summary(store: Path, size: int, rules: CaptionRules) -> Summary | None:
    """Returns the cached summary, unless a file has been added, removed or renamed, or a table or flag has changed."""
    with contextlib.suppress(UserError, FileNotFoundError, TypeError):
        summary = Summary(**read_json(store / "summary.json"))
        stamps = readers().map(stamp_or_error, summary.watched)
        unchanged = summary.settled and list(stamps) == list(summary.watched.values())
        if unchanged and summary.flags == ascii((size, rules)) and all(map(_still_fails, summary.failed)):
            return summary
    return None


def list_once(
    folder: Path, out: Path, size: int, rules: CaptionRules, reuse: bool, history: History
) -> tuple[Path, Summary]:
    """Lists a folder under a lock, and returns where its parts are stored, and their summary.

    With `reuse` a cached listing may be returned, so check the parts that matter with `part_is_current`.
    """
    folder = Path(os.path.abspath(folder))
    # A folder has one store whatever the flags: a second listing would not know of the shards that were made since.
    name = hashlib.sha256(ascii((LAYOUT, os.fspath(folder))).encode()).hexdigest()[:16]
    store = out / "listings" / name
    with locks.hold(store / ".lock", folder, patience=math.inf):
        cached = _cached_summary(store, size, rules) if reuse and not rules.pairs else None
        summary = cached or _write_listing(folder, out, size, rules, store, history)
    return store, summary
