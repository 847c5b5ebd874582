"""The JSON records beside exports and engines."""

from pathlib import Path
from typing import Any

from ..files import check_version, read_json

FORMAT_VERSION = 1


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
