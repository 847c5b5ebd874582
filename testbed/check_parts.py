"""Runs the parts of a check in processes that warm up together and then take turns. The report is always up to date."""

import contextlib
import os
import pkgutil
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import connection, parent_process
from pathlib import Path
from typing import Any

import psutil
import pytest

from common.files import write_json
from testbed.local_ranks import CONTEXT

UNFINISHED = {"failed": "it did not finish"}


class Seat:
    """What a part is given. Calling it waits for the part's turn."""

    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        self._pipe.send(None)
        self._pipe.recv()
        yield

    def tell(self, result: dict[str, Any]) -> None:
        self._pipe.send(result)


class _Outcomes:
    """A pytest plug-in. pytest keeps the reasons until its end, which a check that is cut off never reaches."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self.tests: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.tests[report.nodeid] = report.outcome if report.passed else f"{report.outcome}: {report.longrepr}"
            print(f"{report.nodeid} {self.tests[report.nodeid]}", flush=True)
            self.seat.tell(UNFINISHED | self.tests)


def run_tests(seat: Seat, arguments: list[str]) -> dict[str, Any]:
    outcomes = _Outcomes(seat)
    status = pytest.main(["-qq", "--tb=short", "--no-summary", *arguments], [outcomes])
    return outcomes.tests | ({"failed": f"pytest's status is {int(status)}"} if status else {})


def _end_with_the_check() -> None:
    """A part that outlived it would keep the GPU's memory."""
    parent: Any = parent_process()
    parent.join()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    os.kill(os.getpid(), signal.SIGKILL)


def _run_part(function: str, pipe: Any) -> None:
    threading.Thread(target=_end_with_the_check, daemon=True).start()
    seat = Seat(pipe)
    try:
        seat.tell(pkgutil.resolve_name(function)(seat))
    except Exception:
        seat.tell({"failed": traceback.format_exc()})


def run_parts(parts: Mapping[str, str], path: Path, header: Mapping[str, Any]) -> dict[str, Any]:
    """parts: a name -> "module:function", which takes a `Seat` and returns its results."""
    began = time.monotonic()
    report = {**header, **dict.fromkeys(parts, UNFINISHED)}
    pipes, processes = {}, {}
    for name, function in parts.items():
        pipes[name], theirs = CONTEXT.Pipe()
        processes[name] = CONTEXT.Process(target=_run_part, args=(function, theirs))
        processes[name].start()
        theirs.close()
    waiting: set[str] = set()

    def receive(name: str) -> None:
        try:
            result = pipes[name].recv()
        except EOFError:
            del pipes[name]
            processes[name].join()  # its memory must be free before the next turn
            print(f"{name} has ended after {time.monotonic() - began:.0f} s", flush=True)
            status = processes[name].exitcode
            result = report[name] | ({"failed": f"exit status {status}"} if status else {})
        if result is None:
            waiting.add(name)
        else:
            report[name] = result

    def listen(until: Callable[[], bool]) -> None:
        while True:
            write_json(path, report | {"seconds": time.monotonic() - began})
            if until():
                return
            heard = connection.wait(pipes.values())
            for name in [name for name, pipe in pipes.items() if pipe in heard]:
                receive(name)

    listen(lambda: waiting >= set(pipes))
    while pipes:
        current = next(iter(pipes))
        pipes[current].send("go")
        listen(lambda: current not in pipes)  # noqa: B023
    return report
