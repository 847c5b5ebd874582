"""Hashes of files and tensors, which tell whether two models are the same."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def combine(digests: Iterable[str], extra: Any = None) -> str:
    return hashlib.sha256(json.dumps([list(digests), extra], sort_keys=True).encode()).hexdigest()


def hash_files(paths: Iterable[Path], extra: Any = None) -> str:
    def digest(path: Path) -> str:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return combine(pool.map(digest, paths), extra)


def hash_tensors(tensors: Mapping[str, Tensor], extra: Any = None) -> str:
    def digest(name: str) -> str:
        return name + hashlib.sha256(tensors[name].cpu().flatten().view(torch.uint8).numpy().data).hexdigest()

    with ThreadPoolExecutor() as pool:
        return combine(pool.map(digest, sorted(tensors)), extra)
