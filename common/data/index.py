"""Opening a folder's shards for a run, and refusing a folder that is incomplete or has misread captions.

The ranks share the reading of the headers, and cache them in an index, so that a restart reads one file.
"""

import contextlib
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..console import log
from ..errors import UserError
from ..files import atomic, read_json
from ..pixels import SHEET_NAMES
from ..runtime import ranks
from ..runtime.hashes import hash_tensors
from .open_files import allow_open_files, readers, stamp
from .shards import (
    CAPTION_RULES,
    FROM_TEMPLATE,
    REMAKE,
    ROW_USED_TWICE,
    SHARDS,
    Shard,
    check_shapes,
    is_sound,
    read_contents,
    read_texts,
    report_path,
)

GARBLED = re.compile("[\x80-\xff]{3}")  # what Cyrillic or Chinese text looks like when read as cp1252

HEADERS = "headers-3.json.gz"  # only a cache: another layout takes another name
Contents = dict[str, Any]


def why_misread(path: Path, meta: dict[str, Any]) -> str | None:
    """Returns the reason to doubt a shard, from its report and, where that is too old to tell, its captions."""
    if "index" not in meta or meta["caption_rules"] >= CAPTION_RULES:
        return None
    report: dict[str, Any] = {}
    with contextlib.suppress(FileNotFoundError, UserError):
        report = read_json(report_path(path.parent, meta["index"]))
    notes = report.get("notes", {})
    if "not UTF-8" in notes:
        return "has captions that were not UTF-8, and were guessed to be cp1252"
    if "UTF-8 despite --encoding" in notes:
        return "has captions that were read as UTF-8 despite --encoding"
    if any(SHEET_NAMES.fullmatch(Path(name).name) for name in notes.get(FROM_TEMPLATE, ())):
        return "took a contact sheet for a picture"
    if any("quote" in str(skip[2:]) for skip in report.get("skipped", ())):
        return "has captions from a table whose quotes were misread"
    if report and report.get("reading") is None:  # reports of the first releases have none of the notes above
        if meta["settings"].get("frames", 1) > 1:
            return "has clips, which it read differently"
        if meta["settings"].get("caption_field"):
            return "may have captions from text files in place of --caption-field"
    if report.get("reading") is None or "captions" in report["reading"]:  # no release noted them for --captions
        captions = itertools.chain.from_iterable(read_texts(path, "captions").values())
        return "has captions that look garbled" if any(map(GARBLED.search, captions)) else None
    return None


def list_shards(folder: Path) -> list[Path]:
    paths = sorted(folder.glob(SHARDS)) if folder.is_dir() else []
    if not paths:
        raise UserError(f"--data {folder} is not a folder with .npz shards: make them with prep_latents.py")
    return paths


def _checksums_path(index: Path, contents: Contents) -> Path:
    return index / f"{hash_tensors({}, list(contents['arrays'].items()))[:24]}.checksums"


def _cached_headers(folder: Path, index: Path) -> dict[str, Contents | None]:
    """Returns each shard's headers from the index, or None where they have to be read again."""
    paths = list_shards(folder)
    try:
        known = json.loads(gzip.decompress((index / HEADERS).read_bytes()))
    except (OSError, EOFError, ValueError, zlib.error):
        known = {}

    def if_unchanged(path: Path) -> Contents | None:
        contents = known.get(path.name)
        if not contents or contents["stamp"] != stamp(path):
            return None
        return contents if not contents["scanned"] or _checksums_path(index, contents).exists() else None

    return {path.name: contents for path, contents in zip(paths, readers().map(if_unchanged, paths))}


def _read_headers(paths: Sequence[Path], index: Path) -> dict[str, Contents]:
    """Reads the shards' headers. A shard without row checksums is read whole, once, to write them to the index."""
    found = dict(zip((path.name for path in paths), readers().map(read_contents, paths)))
    unscanned = []
    for path in paths:
        contents = found[path.name]
        shard = Shard(path, contents)
        check_shapes(shard)
        contents["misread"] = why_misread(path, contents["meta"])
        contents["scanned"] = not shard.has_checksums
        if contents["scanned"] and not _checksums_path(index, contents).exists():
            unscanned.append(shard)
    if sum(found[shard.path.name]["stamp"][0] for shard in unscanned) > 1e9:
        log("the shards have no checksums for their rows, so this run reads them once to make some")
    damaged = []
    for shard in unscanned:
        if not is_sound(shard.path):
            damaged.append(str(shard.path))
            continue
        with atomic(_checksums_path(index, found[shard.path.name])) as draft:
            draft.write_bytes(shard.compute_checksums())
    if damaged:
        raise UserError(f"{', '.join(damaged[:10])} is damaged: {REMAKE}")
    return found


def _write_index(index: Path, known: dict[str, Any]) -> None:
    with atomic(index / HEADERS) as draft:
        draft.write_bytes(gzip.compress(json.dumps(known).encode(), compresslevel=3))


def _as_ranges(numbers: Sequence[int]) -> str:
    """Formats sorted numbers as ranges: [1, 2, 3, 7] -> '1-3, 7'."""
    present = set(numbers)
    starts = [n for n in numbers if n - 1 not in present]
    ends = [n for n in numbers if n + 1 not in present]
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends))


def _check_complete(folder: Path, known: dict[str, Any]) -> None:
    """Refuses a folder with shards that are missing or misread."""
    cure = "run its prep_latents.py command again, or pass --data-as-is if that is meant"
    for name, contents in known.items():
        if contents["misread"]:
            raise UserError(f"{folder / name} is from an earlier release, and {contents['misread']}: {cure}")
    skips = folder / "skipped.jsonl"
    if skips.is_file() and f'"reason": "{ROW_USED_TWICE}"'.encode() in skips.read_bytes():
        raise UserError(f"some rows of --captions went to several pictures in {folder}, as {skips.name} lists: {cure}")
    numbers = {int(match[1]) for name in known if (match := re.fullmatch(r"shard_(\d{4,6})\.npz", name))}
    if not numbers:
        return
    newest = max(known.values(), key=lambda contents: contents["stamp"][1])
    total = max(newest["meta"].get("sources", 0), max(numbers) + 1)
    missing = set(range(total)) - numbers
    for report in folder.glob("reports/shard_*.json") if missing else ():
        with contextlib.suppress(ValueError, OSError):
            number = int(report.stem[6:])
            if number in missing and read_json(report).get("samples") == 0:  # its source had no usable sample
                missing.remove(number)
    if missing:
        numbered = _as_ranges(sorted(missing))
        raise UserError(f"{len(missing)} of {total} shards are missing from {folder} ({numbered}): {cure}")


def open_shards(folder: Path, index: Path, beside: int = 0, as_is: bool = False) -> list[Shard]:
    """Opens all shards of `folder`, each with checksums. All ranks call it.

    beside: how many shards are open already. as_is: accept missing or misread shards.
    """
    rank, size = ranks.position()
    known: dict[str, Any] = ranks.on_rank_zero(lambda: _cached_headers(folder, index))
    unread = [folder / name for name, contents in known.items() if contents is None]
    if unread:
        for part in ranks.gather(ranks.all_or_raise(lambda: _read_headers(unread[rank::size], index))):
            known |= part
        ranks.on_rank_zero(lambda: _write_index(index, known))
    if not as_is:
        ranks.on_rank_zero(lambda: _check_complete(folder, known))
    allow_open_files(2 * (len(known) + beside) + 256)  # a shard, and perhaps its checksums
    shards = []
    for name, contents in known.items():
        shards.append(Shard(folder / name, contents))
        if contents["scanned"]:
            shards[-1].use_checksums(_checksums_path(index, contents))
    return shards
