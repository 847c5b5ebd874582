"""The training loop: when it saves, validates, previews and stops."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from ..console import is_main, log, progress, warn, warn_from_any_rank
from ..errors import UserError, explain, one_line
from ..models.settings import DEFAULT_FPS
from ..models.vae import VAE
from ..runtime import ranks
from .checkpoints import Checkpoints
from .metrics import METRICS_FILE, MetricsFile
from .objective import Batch
from .quality import Judge
from .reports import Reporter
from .results import describe_model
from .run import Run
from .signals import stop_signals

T = TypeVar("T")

MAX_BAD_STEPS = 10
PROGRESS = "loss {loss:.4f}, {samples_per_second:,.1f} samples/s, {memory_gib:.1f} GiB"


def preview_vae(run: Run) -> VAE | None:
    if run.flags.preview_every and is_main():
        try:
            return run.settings.load_vae(run.world.device, run.settings.vae_dtype(run.flags.dtype, run.world.device))
        except Exception as error:
            warn(f"training without previews: {explain(error) or one_line(error)}")
    return None


class _Feed:
    """Reads one step ahead, so that a rank whose data fails can tell the others during the step before."""

    def __init__(self, loader: Iterator[tuple[int, list[Batch]]]) -> None:
        self._loader = loader
        self._coming = ranks.together(lambda: next(loader))
        self.failure: Exception | None = None

    def take(self) -> tuple[int, list[Batch]]:
        current = self._coming
        try:
            self._coming = next(self._loader, current)
        except Exception as error:
            self.failure = error
        return current

    def raise_failure(self, step: int) -> None:
        if self.failure:
            cause = explain(self.failure)
            raise UserError(f"stopped and saved step {step}, because {cause}") if cause else self.failure


def _attempt(run: Run, what: str, work: Callable[[], T], batches: list[Batch]) -> T | None:
    """`work` on all ranks. Its failure is a warning."""

    def told_at_once() -> T:
        try:
            return work()
        except Exception as error:  # the other ranks may be inside a collective, and never hear of it
            warn_from_any_rank(f"no {what}: {explain(error) or one_line(error)}")
            raise

    with contextlib.suppress(Exception):
        return ranks.together(told_at_once)
    run.is_sound(batches)  # a whole forward pass frees the EMA's gathered weights, which a broken one leaves in place
    return None


def _validate(run: Run, judge: Judge | None, step: int, batches: list[Batch]) -> dict[str, float]:
    found = {"val_loss": _attempt(run, "validation", run.validate, batches)}
    if judge:
        found["val_kid"] = _attempt(run, "quality", judge, batches)
    scores = {name: value for name, value in found.items() if value is not None}
    if scores:
        log(f"step {step}: " + ", ".join(f"{name} {value:.4f}" for name, value in scores.items()))
    return scores


def told_to_stop(signals: list[int]) -> bool:
    """During start-up. All ranks call it."""
    stopping = any(ranks.gather(bool(signals)))
    if stopping:
        log("stopped by a signal before the first step: run the same command again")
    return stopping


def train(run: Run, checkpoints: Checkpoints, start: int) -> bool:
    """Steps from `start`. Returns False if a signal stopped it early."""
    steps = range(start + 1, run.flags.steps + 1)
    if not steps:
        return True
    with stop_signals() as signals:
        if told_to_stop(signals):
            return False
        rate = run.settings.fps or DEFAULT_FPS
        reporter = ranks.together(lambda: Reporter(Path(run.flags.out) / "previews", run.flags.tracker, rate))
        with contextlib.closing(reporter):
            return _run_steps(run, checkpoints, steps, reporter, signals)


def _run_steps(run: Run, checkpoints: Checkpoints, steps: range, reporter: Reporter, signals: list[int]) -> bool:
    flags = run.flags
    vae = preview_vae(run)
    judge = Judge(run) if flags.quality else None
    shifts = sorted(
        {f"{run.objective.flow.shift_at(extent):.3g}" for extent in run.objective.dataset.buckets}, key=float
    )
    log(f"{flags.timesteps} timesteps, shifted by {' to '.join(dict.fromkeys([shifts[0], shifts[-1]]))}")
    feed = _Feed(run.loader(steps))
    metrics_file = MetricsFile(Path(flags.out) / METRICS_FILE, steps.start - 1)
    record: dict[str, Any] = {"least_shift": run.objective.flow.least_shift, "model": describe_model(run)}
    record |= run.lasting.to_record(run.settings, run.config.hidden_size) | {"recipe": run.adjustable_flags()}
    bad_steps = 0
    good_batches: list[Batch] = []
    with progress(steps, initial=steps.start - 1, total=flags.steps, unit="step") as bar:
        for step in bar:
            last = step == flags.steps
            began = time.perf_counter()
            samples, batches = feed.take()
            waited = time.perf_counter() - began
            metrics, stopping = run.step(step, batches, stop=bool(signals or feed.failure))
            seconds = time.perf_counter() - began
            metrics |= run.speed(batches, samples, seconds) | {"seconds": seconds, "data_seconds": waited}
            metrics_file.write(metrics)
            bar.set_postfix_str(PROGRESS.format(**metrics), refresh=False)

            # One bad sample must not stop a save, so the weights are judged on the last batch that was good.
            if math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                bad_steps = 0
                good_batches = batches
            else:
                bad_steps += 1
            saving = last or stopping or step % flags.save_every == 0
            if bad_steps == MAX_BAD_STEPS or (saving and not run.is_sound(good_batches or batches)):
                checkpoints.wait()
                cure = "lower --lr, or check the shards"
                raise UserError(f"the loss is not finite at step {step}, which is not saved: {cure}")
            if saving:
                checkpoints.save(step, run.optimizer.state_dict(), record | {"updates": run.optimizer.updates})

            validating = not stopping and run.plan.val_samples and (last or step % flags.val_every == 0)
            previewing = not stopping and flags.preview_every and (last or step % flags.preview_every == 0)
            checkpoints.wait(block=bool(last or stopping or validating or previewing))
            if validating:
                metrics |= _validate(run, judge, step, batches)
                metrics_file.replace_last(metrics)
            if previewing:
                _attempt(run, "preview", functools.partial(run.preview, step, vae, reporter), batches)
            reporter.scalars(metrics, step)

            reporter.hurried = stopping or bool(signals)
            if stopping and not last:
                ranks.together(functools.partial(feed.raise_failure, step))
                log(f"stopped by a signal and saved step {step}: run the same command to resume")
                return False
    return True
