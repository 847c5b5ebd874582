"""Finding an edit's reference on the disk, whatever the letter case or the Unicode form of its path."""

import functools
import os
import posixpath

from ..media import pictures
from .members import Member, plain_name, suffix


def _spelling(name: str) -> str:
    return plain_name(name).lower()


class Finder:
    """It lists a folder once, and only if a path's own spelling is not there."""

    def __init__(self) -> None:
        self._entries = functools.cache(self._list)

    @staticmethod
    def _list(folder: str) -> dict[str, list[str]]:
        """By spelling, and pictures also by their stem followed by a slash, which no name has."""
        entries: dict[str, list[str]] = {}
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            entries.setdefault(_spelling(name), []).append(name)
            if suffix(name) in pictures.SUFFIXES:
                entries.setdefault(posixpath.splitext(_spelling(name))[0] + "/", []).append(name)
        return entries

    def _within(self, folder: str, name: str, any_suffix: bool = False) -> str:
        """The path as it was written, if none or several fit."""
        written = os.path.join(folder, name)
        if os.path.exists(written):
            return written
        key = posixpath.splitext(_spelling(name))[0] + "/" if any_suffix else _spelling(name)
        found = self._entries(folder).get(key, [])
        return os.path.join(folder, found[0]) if len(found) == 1 else written

    def find(self, root: str, name: str, any_suffix: bool = False) -> Member | None:
        *folders, base = name.split("/")
        folder = functools.reduce(self._within, folders, "/" if posixpath.isabs(name) else root)
        path = self._within(folder, base, any_suffix)
        if not os.path.isfile(path):
            return None
        found = os.stat(path)
        return Member(path, path, 0, found.st_size, found.st_mtime_ns)
