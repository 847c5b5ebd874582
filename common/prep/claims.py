"""Locks on the source shards that this process is working on, so that overlapping jobs in one folder share the work."""

import hashlib
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from ..console import log
from ..files import sweep
from ..runtime.locks import POLL_SECONDS, Lock

_TOKEN = uuid.uuid4().hex[:8]


def _scratch_stem(out: Path, index: int) -> str:
    return f".prep-{hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:8]}-{index:04d}"


def scratch_folder(out: Path, tmp: Path | None, index: int) -> Path:
    """Returns a folder for a source's download or unpacked copy, unique to this process even where locks don't work."""
    return (tmp or out) / f"{_scratch_stem(out, index)}-{_TOKEN}-{os.getpid()}"


class Claims:
    """A lock for each shard, held from the start of its fetch until it is written. Any thread may use it."""

    def __init__(self, out: Path, tmp: Path | None) -> None:
        self.out = out
        self.tmp = tmp
        self._held: dict[int, Lock] = {}
        self._elsewhere: dict[int, Lock] = {}
        self._closed = False
        self._mutex = threading.RLock()

    def take(self, index: int, is_needed: Callable[[int], bool]) -> bool:
        """Claims a shard. Returns False if another job is making it, or has just made it."""
        lock = Lock(self.out / f".shard_{index:04d}.lock")
        with self._mutex:
            if self._closed:
                return False
            if not lock.take():
                self._elsewhere[index] = lock
                return False
            self._held[index] = lock
        if not is_needed(index):
            self.release(index)
            return False
        if lock.enforced:  # no other job can be at work on it, so any drafts are a killed job's
            sweep(self.out / f"shard_{index:04d}.npz")
            stem = _scratch_stem(self.out, index)
            for folder in [(self.tmp or self.out) / stem, *(self.tmp or self.out).glob(f"{stem}-*")]:
                shutil.rmtree(folder, ignore_errors=True)
        return True

    def release(self, index: int) -> None:
        with self._mutex:
            shutil.rmtree(scratch_folder(self.out, self.tmp, index), ignore_errors=True)
            if index in self._held:
                self._held.pop(index).release()

    def wait_for_others(self) -> list[int]:
        """Waits until a shard that another job held is free, and returns all such shards: that job may have failed."""
        locks, self._elsewhere = self._elsewhere, {}
        if locks:
            first = min(locks)
            log(f"waiting for {len(locks)} shards that other jobs are making: {first} by {locks[first].holder()}")
        while locks:
            for lock in locks.values():
                if lock.take():
                    lock.release()
                    return sorted(locks)
            time.sleep(POLL_SECONDS)
        return []

    def close(self) -> None:
        with self._mutex:
            self._closed = True
            for index in list(self._held):
                self.release(index)
