"""Reading many small pieces of many files, where each open and each read may take milliseconds."""

import functools
import os
import resource
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

READERS = 128  # threads


def stamp(path: Path | str) -> list[int]:
    """Returns what changes when a file does: its size, mtime and ctime."""
    found = os.stat(path)
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(READERS)


def readers() -> ThreadPoolExecutor:
    return _pool(os.getpid())  # a fork has none of its parent's threads


def allow_open_files(count: int) -> None:
    """Raises `ulimit -n`, as far as the hard limit allows, so that `count` files can be kept open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * count if hard == resource.RLIM_INFINITY else min(2 * count, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class OpenFile:
    """A file descriptor that is closed when the last thread has let go of it."""

    number = -1

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # `os` may be gone when the program ends
        if self.number >= 0:
            close(self.number)

    def read(self, offset: int, size: int) -> bytes:
        """Reads `size` bytes at `offset`, and fewer only if the file ends."""
        data = os.pread(self.number, size, offset)
        while len(data) < size and (more := os.pread(self.number, size - len(data), offset + len(data))):
            data += more
        return data


class KeptFile:
    """A file that is opened at its first use, and kept open as long as that leaves half of `ulimit -n` free."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._kept: OpenFile | None = None

    def __reduce__(self) -> tuple[type["KeptFile"], tuple[Path]]:
        return KeptFile, (self.path,)

    def open(self) -> OpenFile:
        file = self._kept or OpenFile(self.path)
        # The OS gives out the lowest free descriptor, so its number tells how many files are open.
        if self._kept is None and file.number < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            self._kept = file
            if hasattr(os, "posix_fadvise"):  # without it, readahead may fetch megabytes around each piece
                os.posix_fadvise(file.number, 0, 0, os.POSIX_FADV_RANDOM)
        return file
