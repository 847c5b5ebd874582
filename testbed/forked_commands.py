"""Runs Python commands as forks of one process that has done the slow imports, in an environment of its own."""

import contextlib
import importlib
import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

Run = Callable[[Sequence[str]], subprocess.CompletedProcess[str]]
STREAMS = {1: "stdout", 2: "stderr"}


@contextlib.contextmanager
def forked_commands(environment: Mapping[str, str]) -> Iterator[Run]:
    """Yields a function that takes a script and its arguments. The libraries read `environment` when imported."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "testbed.forked_commands", folder]
        pipes = subprocess.PIPE
        root = Path(__file__).parents[1]
        with subprocess.Popen(command, stdin=pipes, stdout=pipes, cwd=root, env=environment, text=True) as parent:

            def run(argv: Sequence[str]) -> subprocess.CompletedProcess[str]:
                assert parent.stdin and parent.stdout
                print(json.dumps(argv), file=parent.stdin, flush=True)
                status = int(parent.stdout.readline())
                stdout, stderr = (Path(folder, name).read_text() for name in STREAMS.values())
                return subprocess.CompletedProcess(argv, status, stdout, stderr)

            yield run


def _serve(folder: Path) -> None:
    importlib.import_module("testbed.preload")
    for line in sys.stdin:
        if os.fork() == 0:
            for descriptor, name in STREAMS.items():
                os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
            sys.argv = json.loads(line)
            runpy.run_path(sys.argv[0], run_name="__main__")
            return
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
