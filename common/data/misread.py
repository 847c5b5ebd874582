"""Shards whose captions or clips an earlier release may have misread. Prep mends them, and training refuses them."""

import contextlib
import itertools
import re
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import read_json
from ..pixels import SHEET_NAMES
from .history import report_path
from .members import CAPTION_RULES, FROM_TEMPLATE
from .shards import read_texts

GARBLED = re.compile("[\x80-\xff]{3}")  # as Cyrillic or Chinese is, if it is read as cp1252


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
    if report and report.get("reading") is None:  # the first releases noted none of that
        if meta["settings"].get("frames", 1) > 1:
            return "has clips, which it read differently"
        if meta["settings"].get("caption_field"):
            return "may have captions from text files in place of --caption-field"
    if report.get("reading") is None or "captions" in report["reading"]:  # nor did any release note it of --captions
        captions = itertools.chain.from_iterable(read_texts(path, "captions").values())
        return "has captions that look garbled" if any(map(GARBLED.search, captions)) else None
    return None
