"""The table that --captions names, read once into a database in --out, where every source looks up its own rows."""

import contextlib
import hashlib
import json
import math
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..errors import UserError
from ..files import atomic
from ..runtime import locks
from .members import CAPTION_RULES, ROW_USED_TWICE, Member, Skip, as_blob, family, plain_name
from .table_paths import anchor
from .tables import Row, read_table


def row_mark(row: Row) -> int:
    """What a report keeps of a row that it used. It stays the same when other rows come and go."""
    return int.from_bytes(hashlib.sha256(as_blob(row.path)).digest()[:6])


@dataclass(frozen=True)
class TableIndex:
    database: Path
    digest: str  # of the table's bytes

    def _query(self, sql: str, arguments: Iterable[tuple[object, ...]] = ((),)) -> Iterator[str]:
        # Immutable, since SQLite's locks don't work on every cluster's file system.
        with contextlib.closing(sqlite3.connect(f"{self.database.as_uri()}?immutable=1", uri=True)) as connection:
            for values in arguments:
                yield from (text for (text,) in connection.execute(sql, values))

    def rows_near(self, names: Iterable[str]) -> list[Row]:
        """All that could mean one of these files."""
        families = ((each,) for each in dict.fromkeys(map(family, names)))
        return [Row(*json.loads(text)) for text in self._query("select row from rows where family = ?", families)]

    def bad_rows(self) -> list[Skip]:
        return [Skip(*json.loads(text)) for text in self._query("select skip from skips")]

    def misused_rows(self, uses: Mapping[int, int], complete: bool) -> Iterator[Skip]:
        """uses: of each mark. complete: whether they are those of all the sources."""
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
        store.executemany("insert into rows values (?, ?)", ((family(row.path), json.dumps(row)) for row in rows))
        store.executemany("insert into skips values (?)", ((json.dumps(skip),) for skip in skips))
        store.execute("create index by_family on rows (family)")
        store.commit()


def _anchor(rows: list[Row], roots: list[str]) -> list[Row]:
    """The paths may start at the table, at each source folder, or at the folder that holds them all."""

    def is_in_a_source(name: str) -> bool:
        if not os.path.isabs(name):
            return any(os.path.isfile(os.path.join(root, name)) for root in roots)
        return name.startswith(tuple(f"{root}/" for root in roots)) and os.path.isfile(name)

    parents = {os.path.dirname(root) for root in roots}
    rows = anchor(rows, [rows[0].folder, "", *(parents if len(parents) == 1 else ())], is_in_a_source)
    elsewhere = not rows[0].anchored and not os.path.isabs(rows[0].path) and os.path.isfile(rows[0].name)
    return [row._replace(shared=0) for row in rows] if elsewhere else rows  # train/1.jpg is there, and is not val/1.jpg


def index_table(
    path: Path,
    out: Path,
    fields: tuple[str, ...],
    encoding: str | None,
    folders: list[Path],
    reference_field: str | None,
) -> TableIndex:
    """folders: those among the sources."""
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
                rows = read_table(
                    Member(str(path), str(path), 0, path.stat().st_size), fields, encoding, skips, reference_field
                )
            except UserError:
                raise
            except ValueError as error:
                raise UserError(f"cannot use --captions {path}: {error}") from error
            _write(database, _anchor(rows, roots), skips)
    return TableIndex(database, digest)
