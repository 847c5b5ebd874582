"""Finding the file that each row of a table means, although tools write paths from other folders and machines.

The table that --captions names is read once into a database in --out, where every source looks up its own rows.
"""

import collections
import contextlib
import hashlib
import json
import math
import os
import posixpath
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..data.shards import CAPTION_RULES, ROW_USED_TWICE
from ..errors import UserError
from ..files import atomic
from ..runtime import locks
from .members import Member, Skip, as_blob, pairing_key, plain_name
from .tables import Row, read_table

ROWS_TRIED = 1000


def _path_endings(path: str) -> Iterator[tuple[int, str]]:
    """Yields (n, the path in lower case without its first n folders) for n = 0, 1, 2, ..."""
    parts = path.lower().split("/")
    return ((cut, "/".join(parts[cut:])) for cut in range(len(parts)))


def _by_ending(names: Iterable[str], root: str) -> dict[str, list[str]]:
    """Maps each ending of the files' paths, with and without the extension, to the files that have it."""
    found = collections.defaultdict(list)
    for name in names:
        path = posixpath.join(root, name)
        for spelling in dict.fromkeys((path, posixpath.splitext(path)[0])):
            for _, end in _path_endings(spelling):
                found[end].append(name)
    return found


def _candidates(row: Row, by_ending: dict[str, list[str]]) -> list[str]:
    """Returns the files whose path ends as the row's does.

    Only folders that all rows share may be dropped, and what remains must include all of the file's own folders.
    Otherwise cats/1.jpg would be taken for dogs/1.jpg.
    """
    inside = not posixpath.isabs(row.folder)  # a table within the source describes only what lies below it
    below = f"{row.folder}/" if inside and row.folder else ""
    foreign = False
    for cut, end in _path_endings(row.path):
        names = [name for name in by_ending.get(end, ()) if name.startswith(below)]
        if foreign:
            names = [name for name in names if name.removeprefix(below).count("/") <= end.count("/")]
        if names:
            return names
        is_folder = end.partition("/")[0] not in ("", "..")
        if is_folder and cut >= row.shared:
            break
        foreign |= is_folder
    return []


def anchor(rows: list[Row], folders: Iterable[str], exists: Callable[[str], bool]) -> list[Row]:
    """Anchors the rows to the first of `folders` from which some of their paths lead to files.

    An anchored row whose path leads nowhere has lost its file, and is not matched to another.
    """
    tried = rows[:: len(rows) // ROWS_TRIED + 1]
    for folder in folders:
        if any(exists(row._replace(folder=folder).name) for row in tried):
            return [row._replace(folder=folder, anchored=True) for row in rows]
    return rows


def _match_whole_paths(listed: dict[str, Row], names: list[str], root: str) -> dict[str, Row]:
    """Matches files to rows by their whole paths, first in the same letter case and then in any."""
    matched: dict[str, Row] = {}
    for spell in (str, str.lower):
        used = set(matched.values())
        free = {spell(name): row for name, row in listed.items() if row not in used}
        for name in names:
            row = free.get(spell(name)) or free.get(spell(plain_name(posixpath.join(root, name))))
            if row:
                matched.setdefault(name, row)
    return matched


def match_rows(rows: Iterable[Row], names: Iterable[str], root: str) -> tuple[dict[str, Row], list[Skip]]:
    """Returns each file's row, and a skip for each row that got no file. `names` are relative to `root`."""
    listed = {row.name: row for row in rows}
    if not listed:
        return {}, []
    names = list(dict.fromkeys(names))
    matched = _match_whole_paths(listed, names, root)
    used = set(matched.values())
    rest = [row for row in listed.values() if row not in used]
    by_ending = _by_ending(names, root) if not all(row.anchored for row in rest) else {}
    skips = []
    for row in sorted(rest, key=lambda row: -row.path.count("/")):  # the row with the deepest path chooses first
        found = [] if row.anchored else _candidates(row, by_ending)
        found = [row.path] if row.path in found else found
        if len(found) == 1 and found[0] not in matched:
            matched[found[0]] = row
        elif len(found) == 1:
            skips.append(Skip(row.name, "bad metadata line", f"a second caption for {found[0]}"))
        elif found:
            skips.append(Skip(row.name, "bad metadata line", f"it fits both {min(found)} and {max(found)}"))
        else:
            skips.append(Skip(row.name, "no picture", "listed in the metadata"))
    places = {name: place for place, name in enumerate(listed)}
    return matched, sorted(skips, key=lambda skip: places[skip.name])


def row_mark(row: Row) -> int:
    """Returns the id under which a report records a used row. It stays the same when other rows come and go."""
    return int.from_bytes(hashlib.sha256(as_blob(row.path)).digest()[:6])


@dataclass(frozen=True)
class TableIndex:
    """The --captions table, as an SQLite database whose rows are looked up by `pairing_key`."""

    database: Path
    digest: str  # of the table's bytes

    def _query(self, sql: str, arguments: Iterable[tuple[object, ...]] = ((),)) -> Iterator[str]:
        # Immutable, since SQLite's locks don't work on every cluster's file system.
        with contextlib.closing(sqlite3.connect(f"{self.database.as_uri()}?immutable=1", uri=True)) as connection:
            for values in arguments:
                yield from (text for (text,) in connection.execute(sql, values))

    def rows_near(self, names: Iterable[str]) -> list[Row]:
        """Returns all the rows that could refer to one of these files."""
        families = ((each,) for each in dict.fromkeys(map(pairing_key, names)))
        return [Row(*json.loads(text)) for text in self._query("select row from rows where family = ?", families)]

    def bad_rows(self) -> list[Skip]:
        return [Skip(*json.loads(text)) for text in self._query("select skip from skips")]

    def misused_rows(self, uses: Mapping[int, int], complete: bool) -> Iterator[Skip]:
        """Yields a skip for each row that was used twice, or never.

        uses: how often each `row_mark` was used. complete: whether that covers all sources, so unused rows are known.
        """
        for text in self._query("select row from rows"):
            row = Row(*json.loads(text))
            count = uses.get(row_mark(row), 0)
            if count > 1:
                yield Skip(row.path, ROW_USED_TWICE)
            elif complete and not count:
                yield Skip(row.path, "no picture", "listed in --captions, and fits no file, or several")


def _write(database: Path, rows: list[Row], skips: list[Skip]) -> None:
    with (
        atomic(database) as draft,
        contextlib.closing(sqlite3.connect(f"{draft.as_uri()}?nolock=1", uri=True)) as store,
    ):
        store.execute("create table rows (family blob, row text)")
        store.execute("create table skips (skip text)")
        store.executemany("insert into rows values (?, ?)", ((pairing_key(row.path), json.dumps(row)) for row in rows))
        store.executemany("insert into skips values (?)", ((json.dumps(skip),) for skip in skips))
        store.execute("create index by_family on rows (family)")
        store.commit()


def _anchor_to_sources(rows: list[Row], roots: list[str]) -> list[Row]:
    """Anchors the rows of --captions, whose paths may start at the table, at each source folder, or at their parent."""

    def is_in_a_source(name: str) -> bool:
        if not os.path.isabs(name):
            return any(os.path.isfile(os.path.join(root, name)) for root in roots)
        return name.startswith(tuple(f"{root}/" for root in roots)) and os.path.isfile(name)

    parents = {os.path.dirname(root) for root in roots}
    rows = anchor(rows, [rows[0].folder, "", *(parents if len(parents) == 1 else ())], is_in_a_source)
    elsewhere = not rows[0].anchored and not os.path.isabs(rows[0].path) and os.path.isfile(rows[0].name)
    # If the table's train/1.jpg exists outside the sources, it must not be matched to their val/1.jpg.
    return [row._replace(shared=0) for row in rows] if elsewhere else rows


def index_table(
    path: Path,
    out: Path,
    fields: tuple[str, ...],
    encoding: str | None,
    folders: list[Path],
    reference_field: str | None,
) -> TableIndex:
    """Reads the --captions table into a database in `out`, unless it is there. folders: the folders in --src."""
    path = Path(os.path.abspath(path))
    roots = [plain_name(os.path.abspath(folder)) for folder in folders]
    if not path.is_file():
        raise UserError(f"--captions {path} is not a file")
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    identity = ascii((CAPTION_RULES, str(path), digest, fields, encoding, roots, reference_field))
    name = hashlib.sha256(identity.encode()).hexdigest()[:16]
    database = out.absolute() / "listings" / "captions" / f"{name}.sqlite"
    with locks.hold(database.with_name(".lock"), path, patience=math.inf):
        if not database.exists():
            skips: list[Skip] = []
            try:
                table = Member(str(path), str(path), 0, path.stat().st_size)
                rows = read_table(table, fields, encoding, skips, reference_field)
            except UserError:
                raise
            except ValueError as error:
                raise UserError(f"cannot use --captions {path}: {error}") from error
            _write(database, _anchor_to_sources(rows, roots), skips)
    return TableIndex(database, digest)
