"""The signals that ask a run to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from ..console import is_main

STOP = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def _watch_interrupts(pipe: int) -> None:
    """Exits on a second Ctrl-C. It runs in a thread, since Python's handlers wait for a collective or a kernel."""
    with open(pipe, "rb", buffering=0) as numbers:
        interrupts = 0
        while number := numbers.read(1):
            if number[0] != signal.SIGINT:
                continue
            interrupts += 1
            if interrupts == 2:
                os._exit(130)
            if is_main():
                os.write(2, b"\nsaving and stopping; Ctrl-C again leaves at once\n")


@contextlib.contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Yields the list of the signals caught so far."""
    caught: list[int] = []
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    threading.Thread(target=_watch_interrupts, args=(reading,), daemon=True).start()
    earlier_pipe = signal.set_wakeup_fd(writing)
    handlers = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in STOP}
    held = signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP)  # the scripts hold them back during their imports
    try:
        yield caught
    finally:
        for number, handler in handlers.items():
            # A process that held them back is the command itself, and all that it has left to do is to exit.
            signal.signal(number, signal.SIG_IGN if number in held else handler)
        signal.set_wakeup_fd(earlier_pipe)
        os.close(writing)
