"""Reading many small pieces of many files, where each open and each read may take milliseconds."""

import functools
import os
import resource
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

READERS = 64  # threads
_kept: weakref.WeakSet["_Descriptor"] = weakref.WeakSet()


def stamp(path: Path | str) -> list[int]:
    """What changes when a file does: its size, and the times of its content and of its inode."""
    found = os.stat(path)
    return [found.st_size, found.st_mtime_ns, found.st_ctime_ns]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(READERS)


def readers() -> ThreadPoolExecutor:
    return _pool(os.getpid())  # a fork has none of its parent's threads


class _Descriptor:
    """Closed when the last thread has let go of it."""

    def __init__(self, path: Path) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number)
        if hasattr(os, "posix_fadvise"):  # or the system would read megabytes around each piece
            os.posix_fadvise(self.number, 0, 0, os.POSIX_FADV_RANDOM)


class KeptFile:
    """Opened at its first read, and kept open while that leaves half of `ulimit -n` to others."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: _Descriptor | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptFile, (self.path,)

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes only if the file ends."""
        descriptor = self._descriptor or _Descriptor(self.path)
        if self._descriptor is None and len(_kept) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            self._descriptor = descriptor
            _kept.add(descriptor)
        data = os.pread(descriptor.number, size, offset)
        while len(data) < size and (more := os.pread(descriptor.number, size - len(data), offset + len(data))):
            data += more
        return data
