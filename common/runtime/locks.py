"""Keeping two jobs out of each other's files. The system drops a lock when its process dies, so none goes stale."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from ..console import log, warn_once
from ..errors import UserError
from . import ranks, slurm

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)
POLL_SECONDS = 0.2
PREDECESSOR_SECONDS = 600  # how long a requeued job waits for the one that it replaces


class Lock:
    """A lock between processes. The file `path` exists while the lock is held, and names the holder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.enforced = True  # false if the file system has no locks
        self._descriptor = -1
        # filelock's own fallback is a marker file, which a job that was killed on another node would leave for ever.
        self._lock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False, on_acquired=self._remember)

    def _remember(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def _is_current(self) -> bool:
        """Returns False if the last holder removed the file between our opening and our locking it."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), self.path.stat())
        except FileNotFoundError:
            return False

    def take(self) -> bool:
        """Tries to take the lock without waiting, and returns whether this job may go ahead."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                self._lock.acquire(blocking=False)
            except filelock.Timeout:
                return False
            except OSError as error:
                if error.errno not in NO_LOCKS:
                    raise
                cure = "see to it that no second job does the same work there"
                warn_once(f"the file system of {self.path.parent} has no locks: {cure}")
                self.path.unlink(missing_ok=True)
                self.enforced = False
                return True
            if self._is_current():
                job = os.environ.get("SLURM_JOB_ID")
                name = f"process {os.getpid()} on {socket.gethostname()}" + (f", Slurm job {job}" if job else "")
                os.pwrite(self._descriptor, name.ljust(200).encode(), 0)  # padding covers a killed holder's name
                return True
            self._lock.release()

    def holder(self) -> str:
        with contextlib.suppress(OSError):
            if name := self.path.read_text(errors="replace").strip():
                return name
        return "another process"

    def release(self) -> None:
        if self._lock.is_locked:
            self.path.unlink(missing_ok=True)
            self._lock.release()


@contextlib.contextmanager
def hold(path: Path, what: Path, patience: float = 0, signals: Sequence[int] = ()) -> Iterator[None]:
    """Holds the lock `path`, which guards `what`. Refuses if another job still has it after `patience` seconds.

    signals: a list that fills when this job is told to stop, which ends its patience.
    """
    lock = Lock(path)
    deadline = time.monotonic() + patience
    announced = False
    while not lock.take():
        if signals or time.monotonic() >= deadline:
            raise UserError(f"{what} is in use by {lock.holder()}: wait for that job, or use another --out")
        if not announced:
            log(f"waiting for {lock.holder()}, which is at work on {what}")
            announced = True
        time.sleep(POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def alone_in(folder: Path, stage: str, signals: Sequence[int] = ()) -> Iterator[None]:
    """Keeps other jobs of this stage out of `folder`. All ranks call it, and rank 0 holds the lock."""
    patience = PREDECESSOR_SECONDS if slurm.was_requeued() else 0
    with contextlib.ExitStack() as held:
        ranks.on_rank_zero(lambda: held.enter_context(hold(folder / f".{stage}.lock", folder, patience, signals)))
        yield
