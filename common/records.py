"""The JSON records beside exports and engines, and the hashes that tie them to their source."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.files import check_version, read_json

FORMAT_VERSION = 1


def _combine(digests: Iterable[str], extra: Any) -> str:
    return hashlib.sha256(json.dumps([list(digests), extra], sort_keys=True).encode()).hexdigest()


def hash_files(paths: Iterable[Path], extra: Any = None) -> str:
    def digest(path: Path) -> str:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return _combine(pool.map(digest, paths), extra)


def hash_tensors(tensors: Mapping[str, Tensor], extra: Any = None) -> str:
    def digest(name: str) -> str:
        return name + hashlib.sha256(tensors[name].cpu().flatten().view(torch.uint8).numpy().data).hexdigest()

    with ThreadPoolExecutor() as pool:
        return _combine(pool.map(digest, sorted(tensors)), extra)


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
