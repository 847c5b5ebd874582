"""Editing pairs in two parallel folders: a result's reference has its name, with any picture's suffix."""

import functools
import os
import posixpath
from pathlib import Path

from ..media import pictures
from .members import Member, plain_name, suffix


def file_member(name: str, path: str) -> Member | None:
    if not os.path.isfile(path):
        return None
    found = os.stat(path)
    return Member(name, path, 0, found.st_size, found.st_mtime_ns)


class ParallelFolder:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._by_stem = functools.cache(self._list)

    def _list(self, folder: str) -> dict[str, list[str]]:
        stems: dict[str, list[str]] = {}
        for name in os.listdir(self._root / folder) if (self._root / folder).is_dir() else ():
            if suffix(name) in pictures.SUFFIXES:
                stems.setdefault(posixpath.splitext(plain_name(name))[0].lower(), []).append(name)
        return stems

    def find(self, name: str) -> Member | None:
        """None also if two could be meant."""
        folder, base = posixpath.split(name)
        found = self._by_stem(folder).get(posixpath.splitext(base)[0].lower(), [])
        found = [base] if base in found else found
        return (
            file_member(posixpath.join(folder, found[0]), str(self._root / folder / found[0]))
            if len(found) == 1
            else None
        )
