"""Hashes of files and tensors, which tell whether two models are the same."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from ..errors import UserError
from ..files import read_json, write_json
from . import devices

REMEMBERED_BYTES = 64 << 20
CLOCK_TICK = 2  # seconds, within which a file system may give two writes the same time


def combine(digests: Iterable[str], extra: object = None) -> str:
    """Returns one hash of several digests and of `extra`, which is any JSON value."""
    return hashlib.sha256(json.dumps([list(digests), extra], sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remembered_digest(path: Path) -> str:
    """Returns a file's digest. That of a large file is kept in the user's cache until the file changes.

    Every write moves a file's change time, and unlike the modification time no program can set it back.
    """
    status = path.stat()
    if status.st_size < REMEMBERED_BYTES or time.time() - status.st_ctime < CLOCK_TICK:
        return _file_digest(path)
    stamp = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    cache_file = devices.cache_folder() / "digests" / f"{combine([str(path.resolve())])}.json"
    with contextlib.suppress(OSError, UserError):
        if (known := read_json(cache_file)).get("stamp") == stamp:
            return known["sha256"]
    digest = _file_digest(path)
    with contextlib.suppress(OSError):  # a home that can't be written to only costs the time again
        write_json(cache_file, {"stamp": stamp, "sha256": digest})
    return digest


def hash_files(paths: Iterable[Path]) -> str:
    with ThreadPoolExecutor() as pool:
        return combine(pool.map(_file_digest, paths))


def hash_weights(paths: Iterable[Path], extra: object = None) -> str:
    """Returns what `hash_files` would, but from a cache for large files. So it can't notice a failing disk."""
    with ThreadPoolExecutor() as pool:
        return combine(pool.map(_remembered_digest, paths), extra)


def hash_tensors(tensors: Mapping[str, Tensor], extra: object = None) -> str:
    def digest(name: str) -> str:
        return name + hashlib.sha256(tensors[name].cpu().flatten().view(torch.uint8).numpy().data).hexdigest()

    with ThreadPoolExecutor() as pool:
        return combine(pool.map(digest, sorted(tensors)), extra)
