"""Reading many small pieces of many files, where each open and each read may take milliseconds."""

import functools
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

READERS = 128  # threads


def stamp(path: Path | str) -> list[int]:
    """What changes when a file does: its size, and the times of its content and of its inode."""
    found = os.stat(path)
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(READERS)


def readers() -> ThreadPoolExecutor:
    return _pool(os.getpid())  # a fork has none of its parent's threads


def allow_open_files(count: int) -> None:
    """Raises `ulimit -n`, as far as it may go, so that so many can be kept."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * count if hard == resource.RLIM_INFINITY else min(2 * count, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class OpenFile:
    """Closed when the last thread has let go of it."""

    number = -1

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)

    def __del__(self, close: Any = os.close) -> None:  # `os` may be gone when the program ends
        if self.number >= 0:
            close(self.number)

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes only if the file ends."""
        data = os.pread(self.number, size, offset)
        while len(data) < size and (more := os.pread(self.number, size - len(data), offset + len(data))):
            data += more
        return data


class KeptFile:
    """Opened at its first use, and kept open while that leaves half of `ulimit -n` to others."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._kept: OpenFile | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptFile, (self.path,)

    def open(self) -> OpenFile:
        file = self._kept or OpenFile(self.path)
        # The system gives the lowest free number, which therefore counts the open files.
        if self._kept is None and file.number < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            self._kept = file
            if hasattr(os, "posix_fadvise"):  # or the system may read megabytes around each piece
                os.posix_fadvise(file.number, 0, 0, os.POSIX_FADV_RANDOM)
        return file
