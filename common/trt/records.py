"""The JSON records beside exports and engines, and what they say is up to date."""

import json
import math
from pathlib import Path
from typing import Any

from ..console import log
from ..errors import UserError
from ..files import NewerFormat, check_version, not_ours, read_json
from ..runtime.hashes import hash_files

FORMAT_VERSION = 1
RECORD_START = b'{"format_version":'


def onnx_path(folder: Path, name: str) -> Path:
    return folder / "onnx" / name / "model.onnx"


def record_path(path: Path) -> Path:
    """model.onnx and dit.plan have model.json and dit.json."""
    return path.with_suffix(".json")


def read_record(path: Path) -> dict[str, Any] | None:
    """The record of an export or an engine; None unless both exist."""
    if not (path.is_file() and record_path(path).is_file()):
        return None
    record = read_json(record_path(path))
    check_version(record, FORMAT_VERSION, record_path(path))
    return record


def check_own_files(path: Path) -> None:
    """Refuses an engine or an export that another tool made, and another tool's JSON under its record's name."""
    record = record_path(path)
    if record.exists():
        with open(record, "rb") as file:  # a record that was cut short is still ours
            if not RECORD_START.startswith(b"".join(file.read(64).split())[: len(RECORD_START)]):
                raise not_ours(record)
    elif path.exists():
        raise not_ours(path)


def stale(path: Path, wanted: dict[str, Any], force: bool) -> bool:
    """Whether `path` has to be made, saying why or why not."""
    check_own_files(path)
    try:
        record = read_record(path)
    except NewerFormat:
        raise
    except UserError:
        record = None
    if record is None:
        if path.exists():
            log(f"{path} is made again: it has no readable record")
        return True
    wanted = json.loads(json.dumps(wanted))
    if record.get("workspace_gib", math.inf) <= wanted.get("workspace_gib", 0):
        del wanted["workspace_gib"]  # an engine that was built within less is within this limit too
    changed = [key.replace("_", " ") for key in wanted if record.get(key) != wanted[key]]
    if "engine_hash" in record and not changed and record["engine_hash"] != hash_files([path]):
        changed = ["file"]
    reason = "--force" if force else f"its {' and '.join(changed)} changed" if changed else None
    log(f"{path} is made again: {reason}" if reason else f"{path} is up to date")
    return bool(reason)
