"""What a training run reports: metrics.jsonl, its speed and memory, and previews and trackers, which never end it."""

import contextlib
import json
import math
import queue
import resource
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..console import is_main, warn
from ..defaults import DEFAULT_FPS
from ..errors import UserError, one_line
from ..files import atomic, not_ours, own_line
from ..models.packing import RUN
from ..sample_logger import SampleLogger
from .plot import write_plot
from .run import Run
from .text_cache import Batch

METRICS_FILE = "metrics.jsonl"
OWN_KEYS = ("step", "loss", "lr", "grad_norm", "samples_per_second")

# Dense bf16 TFLOP/s from NVIDIA's datasheets. The first name found in the GPU's own decides.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}

BACKLOG = 10_000  # reports that may wait for a tracker
UPLOAD_SECONDS = 120  # a tracker gets this long at the end of a run
HURRIED_SECONDS = 3  # and this long when the run was told to stop


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops * 1e12 for known, tflops in PEAK_TFLOPS.items() if known in name), None)


def peak_memory_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def speed(run: Run, batches: list[Batch], samples: int, seconds: float) -> dict[str, float]:
    """Returns a step's rate and memory and, on a known GPU, the share of its peak operations that was used."""
    values = {"samples_per_second": samples / seconds, "memory_gib": peak_memory_gib(run.world.device)}
    if (peak := peak_flops(run.world.device)) and not run.teacher:
        tokens, text = run.flow.tokens(batches[0]["latents"].shape[2:]), run.texts.length(batches[0])
        tokens *= 2 if run.texts.dataset.edits and run.flow.spec.editing else 1
        if runs := batches[0].get("text_runs"):  # padding that is left out is no work
            text = round(runs * RUN / len(batches[0]["latents"]))
        passes = 2 if run.flags.lora_rank else 3  # a frozen matrix needs no gradient of its own
        passes *= len(run.flow.family.denoisers)
        flops = passes * run.flow.config.flops(tokens, text, run.recipe.kept(tokens))
        values["mfu"] = flops * samples / seconds / (peak * run.world.size)
    return values | {"seconds": seconds}


def _is_torn(line: bytes) -> bool:
    """Returns whether this is a line of ours at which a run was killed, or the zeros that a power cut leaves."""
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(line)
        return False
    return line.startswith(b"\0") or b'{"step": '.startswith(line[:9])


def check_metrics_file(path: Path) -> None:
    """Refuses a file that another tool began."""
    if path.exists():
        with open(path, "rb") as file:
            first = file.readline()
        if not (_is_torn(first) or own_line(first, OWN_KEYS)):
            raise not_ours(path)


class MetricsFile:
    """One JSON line a step, from rank 0. Our torn lines and those after `step` are dropped, and others' lines stay."""

    def __init__(self, path: Path, step: int) -> None:
        self.path = path
        self._last_start = 0
        self._working = is_main()
        if self._working:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            with atomic(path, follow=True) as draft, open(draft, "wb") as kept, open(path, "rb") as earlier:
                for line in earlier:
                    if not _is_torn(line) and own_line(line, OWN_KEYS).get("step", 0) <= step:
                        kept.write(line.removesuffix(b"\n") + b"\n")

    def write(self, values: Mapping[str, float]) -> None:
        self._append(values, replace=False)

    def replace_last(self, values: Mapping[str, float]) -> None:
        self._append(values, replace=True)

    def plot(self) -> None:
        try:
            if self._working:
                write_plot(self.path)
        except OSError as error:
            warn(f"the plot of the losses is not written: {error}")

    def _append(self, values: Mapping[str, float], replace: bool) -> None:
        if not self._working:
            return
        line = json.dumps({name: value if math.isfinite(value) else None for name, value in values.items()})  # no NaN
        try:
            with open(self.path, "a") as file:
                if replace:
                    file.truncate(self._last_start)
                else:
                    self._last_start = file.tell()
                print(line, file=file)
        except OSError as error:  # the next checkpoint may still succeed
            warn(f"{self.path} gets no more lines: {error}")
            self._working = False


class Reporter(SampleLogger):
    """A logger that writes files itself, and leaves trackers to a thread: their services die with a job's signals."""

    def __init__(self, out: Path, trackers: Sequence[str], fps: float = DEFAULT_FPS) -> None:
        super().__init__(out, fps=fps)
        self.hurried = False
        self._calls_to_make: queue.Queue[Callable[[SampleLogger], object]] = queue.Queue(BACKLOG)
        self._done = threading.Event()
        if not (trackers and is_main()):
            self._done.set()
            return
        try:
            tracked = SampleLogger(out, trackers=trackers, fps=fps)
        except UserError:  # a tracker is not installed, which is better known now than after the run
            raise
        except Exception as error:
            self._give_up(one_line(error))
            return
        threading.Thread(target=self._serve, args=(tracked,), daemon=True).start()

    def _give_up(self, cause: str) -> None:
        warn(f"--tracker gets no more reports; metrics.jsonl has them all [{cause}]")
        self._done.set()

    def _serve(self, tracked: SampleLogger) -> None:
        while not self._done.is_set():
            try:
                self._calls_to_make.get()(tracked)
            except Exception as error:
                self._give_up(one_line(error))

    def _send(self, call: Callable[[SampleLogger], object]) -> None:
        if self._done.is_set():
            return
        try:
            self._calls_to_make.put_nowait(call)
        except queue.Full:
            self._give_up("it does not answer")

    def log(self, *args: Any, **kwargs: Any) -> Path | None:
        path = super().log(*args, **kwargs)
        self._send(lambda tracked: tracked.log(*args, **kwargs))
        return path

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self._send(lambda tracked: tracked.scalars(values, step))

    def close(self) -> None:
        self._send(SampleLogger.close)
        self._send(lambda _: self._done.set())
        if not self._done.wait(HURRIED_SECONDS if self.hurried else UPLOAD_SECONDS):
            self._give_up("it does not answer")
