"""A folder's or a zip's samples, in parts that are kept in --out. One process lists, and each reads only its own."""

import contextlib
import gzip
import hashlib
import json
import math
import os
import sqlite3
import stat
import zlib
from dataclasses import asdict
from pathlib import Path

from ..errors import UserError, one_line
from ..files import atomic, read_json, write_json
from ..runtime import locks
from .captions import CaptionRules, Sample
from .history import History
from .lister import Lister, Listing, Summary, row_of, sample_of, stamp_or_error
from .members import Member, Skip
from .open_files import readers, stamp
from .zips import ZipMember

LAYOUT = 3  # listings are only a cache: those of another layout get another folder


def _fingerprint(samples: list[Sample], skips: list[Skip], rules: CaptionRules) -> str:
    files = [([(m.name, m.size, m.modified) for m in (s.media, *s.sidecars)], s.listed_caption) for s in samples]
    rows = [sample.row for sample in samples if sample.row]
    labels = list(filter(rules.label_counts, dict.fromkeys(sample.folder for sample in samples)))
    references = [(each.size, each.modified) for each in (sample.reference for sample in samples) if each]
    state = (files, skips, *filter(None, (rows, labels, references)))  # as released, where these three don't apply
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
    """A file that is edited in place leaves its folder's stamp as it was."""
    try:
        members = [member for sample in read_part(path)[0] for member in (sample.media, *sample.sidecars)]
        files = [member for member in members if not isinstance(member, ZipMember)]  # the zip itself is watched
        return all(stamp(member.path)[:2] == [member.size, member.modified] for member in files)
    except (UserError, OSError):
        return False


def _list(folder: Path, out: Path, size: int, rules: CaptionRules, store: Path, history: History) -> Summary:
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


def _stored(store: Path, size: int, rules: CaptionRules) -> Summary | None:
    """Unless a file has been added, removed or renamed since, or a table of captions has changed."""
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
    """-> where the parts are, and their summary. With `reuse`, check the parts that matter with `part_is_current`."""
    folder = Path(os.path.abspath(folder))
    # One for a folder: a listing with other flags would not know of the shards that were made since.
    name = hashlib.sha256(ascii((LAYOUT, os.fspath(folder))).encode()).hexdigest()[:16]
    store = out / "listings" / name
    with locks.hold(store / ".lock", folder, patience=math.inf):
        summary = (_stored(store, size, rules) if reuse and not rules.pairs else None) or _list(
            folder, out, size, rules, store, history
        )
    return store, summary
