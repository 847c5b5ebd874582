"""What surrounds `make gpu-check`, on parts that need no GPU."""

import json
import os
import time
from pathlib import Path

import psutil

from testbed.check_parts import UNFINISHED, run_parts, run_tests
from testbed.local_ranks import CONTEXT

SAMPLE = """
import os, time
def test_good(): open("pid", "w").write(str(os.getpid()))
def test_bad(): assert 1 == 2, "the reason"
def test_endless(): time.sleep(300)
"""


def timed(seat):
    ready = time.time()
    with seat():
        began = time.time()
        time.sleep(0.2)
    return {"ready": ready, "began": began, "ended": time.time()}


def raises(seat):
    raise ValueError("the cause")


def dies(seat):
    with seat():
        os._exit(3)


def sample_tests(seat):
    return run_tests(seat, ["-n", "1", "test_sample.py"])


def check_in(folder):
    os.chdir(folder)
    run_parts({"tests": f"{__name__}:sample_tests", "later": f"{__name__}:timed"}, Path("report.json"), {})


def test_parts_take_turns_and_a_failure_costs_only_itself(tmp_path):
    functions = {"first": "timed", "raises": "raises", "dies": "dies", "last": "timed"}
    run_parts({name: f"{__name__}:{each}" for name, each in functions.items()}, tmp_path / "report.json", {"gpu": "x"})
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["last"]["ready"] < report["first"]["began"] and report["first"]["ended"] < report["last"]["began"]
    assert "the cause" in report["raises"]["failed"] and report["dies"] == {"failed": "exit status 3"}


def test_a_killed_check_keeps_each_result_and_leaves_no_process(tmp_path):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    path = tmp_path / "report.json"
    check = CONTEXT.Process(target=check_in, args=(tmp_path,))
    check.start()
    deadline = time.monotonic() + 120
    while not (path.exists() and "test_bad" in path.read_text()) and check.is_alive() and time.monotonic() < deadline:
        time.sleep(0.2)
    check.kill()
    report = json.loads(path.read_text())
    assert report["tests"]["test_sample.py::test_good"] == "passed" and report["later"] == UNFINISHED
    assert "the reason" in report["tests"]["test_sample.py::test_bad"] and "failed" in report["tests"]
    worker = int((tmp_path / "pid").read_text())
    while psutil.pid_exists(worker) and psutil.Process(worker).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.2)
