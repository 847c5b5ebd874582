"""What happens around a run's steps: resuming, feeding, reporting, saving, judging and stopping."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from ..cli import Flags
from ..console import log, progress
from ..defaults import DEFAULT_FPS
from ..errors import UserError, memory_advice
from ..runtime import locks, ranks, slurm
from ..runtime.devices import dtype_name, pick_dtype
from .evaluate import Evaluator
from .lora_files import check_step_files, step_file, write_lora
from .reporting import METRICS_FILE, MetricsFile, Reporter, speed
from .results import check_out, describe_model, describe_run
from .run import Feed, Run
from .setup import resume
from .text_cache import Batch

MAX_BAD_STEPS = 10  # the run ends after so many steps in a row with a loss that is not finite
PROGRESS = "loss {loss:.4f}, {samples_per_second:,.1f} samples/s, {memory_gib:.1f} GiB"


def _cures_for_weights(flags: Flags, world: ranks.World) -> dict[str, bool]:
    """Returns the ways to keep fewer weights on a GPU, and whether each is still open."""
    return {
        "give a smaller --gpu-memory": True,
        f"give --hsdp-shard-dim {world.size}": (flags.hsdp_shard_dim or 1) < world.size and not flags.cpu_offload,
        "add --cpu-offload": not flags.cpu_offload,
        "shard the model over more GPUs with torchrun": not flags.cpu_offload,
    }


def _cures_for_steps(run: Run) -> dict[str, bool]:
    """Returns the ways to take less memory in a step, the cheapest first, and whether each is still open."""
    memory = run.memory
    return {
        f"try --micro-batch {memory.batch // 2}": memory.batch > 1,
        "add --activation-checkpointing": not run.flags.activation_checkpointing,
        "add --reshard-after-forward": not (memory.reshard or run.flags.lora_rank),
        "raise --ranks-per-sample": run.team.size < run.world.size,
        "prepare the data at a smaller --size": memory.batch == 1
        and run.flags.activation_checkpointing
        and not run.teacher,
    }


def _told_to_stop(signals: list[int]) -> bool:
    """Returns whether any rank has had a signal before the first step."""
    stopping = any(ranks.gather(bool(signals)))
    if stopping:
        log("stopped by a signal before the first step: run the same command again")
    return stopping


class Loop:
    """The steps that a run has left. A script takes each one in `with loop.running(...)`, and calls `end_step`."""

    def __init__(self, run: Run, signals: list[int]) -> None:
        """Restores the newest checkpoint. `signals` grows when one arrives."""
        self._run, self._signals = run, signals
        self._checkpoints, start = resume(run)
        self.steps = range(start + 1, run.flags.steps + 1)
        self.is_stopped = False  # by a signal, before the last step
        if run.flags.lora_rank:
            run_id = describe_model(run)["run"]
            ranks.on_rank_zero(lambda: check_step_files(Path(run.flags.out), self.steps, run_id))
        self._bad_steps = 0
        self._good_batches: list[Batch] = []

    @contextlib.contextmanager
    def running(self, feed: Feed, evaluator: Evaluator) -> Iterator[Iterator[tuple[int, list[Batch]]]]:
        """Yields each step's number and micro-batches, until the last one or a signal."""
        run, out = self._run, Path(self._run.flags.out)
        self._feed, self._evaluator = feed, evaluator
        self.is_stopped = _told_to_stop(self._signals)
        fps = run.flow.spec.fps or DEFAULT_FPS
        self._reporter = ranks.all_or_raise(lambda: Reporter(out / "previews", run.flags.tracker, fps))
        cures = _cures_for_steps(run) | _cures_for_weights(run.flags, run.world)
        with contextlib.closing(self._reporter), memory_advice(cures), contextlib.closing(self._batches()) as batches:
            self._metrics_file = MetricsFile(out / METRICS_FILE, self.steps.start - 1)
            yield batches

    def _batches(self) -> Generator[tuple[int, list[Batch]], None, None]:
        with progress(self.steps, initial=self.steps.start - 1, total=self._run.flags.steps, unit="step") as self._bar:
            for step in self._bar:
                if self.is_stopped:
                    return
                self._began = time.perf_counter()
                self._samples, self._present = self._feed.take()
                self._waited = time.perf_counter() - self._began
                yield step, self._present

    @property
    def wants_to_stop(self) -> bool:
        """Returns whether this rank has had a signal, or has lost its data."""
        return bool(self._signals or self._feed.failure)

    def end_step(self, metrics: dict[str, float], stopping: bool) -> None:
        """Reports a step, and saves, validates and previews if it is time. `stopping` is the same on all ranks."""
        run, flags, batches, step = self._run, self._run.flags, self._present, int(metrics["step"])
        metrics |= speed(run, batches, self._samples, time.perf_counter() - self._began) | {
            "data_seconds": self._waited
        }
        self._metrics_file.write(metrics)
        self._bar.set_postfix_str(PROGRESS.format(**metrics), refresh=False)

        # One bad sample must not stop a save, so the weights are judged on the last batch that was good.
        if math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            self._bad_steps, self._good_batches = 0, batches
        else:
            self._bad_steps += 1
        last = step == flags.steps
        saving = last or stopping or step % flags.save_every == 0
        if self._bad_steps == MAX_BAD_STEPS or (saving and not run.is_sound(self._good_batches or batches)):
            self._checkpoints.wait()
            cure = "lower --lr" if run.teacher else "lower --lr, or check the shards"
            raise UserError(f"the loss is not finite at step {step}, which is not saved: {cure}")
        if saving and flags.lora_rank:  # before the checkpoint, so that no resumed run leaves a gap
            write_lora(run, step_file(Path(flags.out), step), describe_model(run), step)
        if saving:
            self._checkpoints.save(step, run.optimizer.state_dict(), describe_run(run))

        validating = not stopping and run.plan.val_samples and (last or step % flags.val_every == 0)
        previewing = not stopping and flags.preview_every and (last or step % flags.preview_every == 0)
        self._checkpoints.wait(block=bool(last or stopping or validating or previewing))
        if validating:
            metrics |= self._evaluator.validate(step, batches)
            self._metrics_file.replace_last(metrics)
        if previewing:
            self._evaluator.preview(step, batches, self._reporter)
        if saving or validating:
            self._metrics_file.plot()
        self._reporter.scalars(metrics, step)

        self._reporter.hurried = stopping or bool(self._signals)
        if stopping and not last:
            self._feed.raise_failure(step)
            log(f"stopped by a signal and saved step {step}: run the same command to resume")
            self.is_stopped = True


def launch(
    flags: Flags, signals: list[int], set_up: Callable[[Flags, ranks.World], Run], fit: Callable[[Run, list[int]], bool]
) -> None:
    """Runs a job on all ranks, alone in --out. `fit` returns False if a signal stopped it, and it may then requeue."""
    with ranks.launch(flags.device) as world, locks.alone_in(Path(flags.out), "training", signals):
        if finished := not _told_to_stop(signals):
            ranks.announce(world.device, dtype_name(pick_dtype(flags.dtype, world.device)))
            ranks.on_rank_zero(lambda: check_out(flags))
            with memory_advice(_cures_for_weights(flags, world)):
                run = set_up(flags, world)
            finished = fit(run, signals)
        warned = any(ranks.gather(signal.SIGUSR1 in signals))
    if flags.requeue and not finished and world.rank == 0:
        slurm.requeue(warned)
