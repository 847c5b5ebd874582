"""The training loop: when it validates, previews, saves and stops."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from ..cli import pick_dtype
from ..console import is_main, log, progress, warn
from ..errors import UserError
from ..models.vae import VAE
from ..sample_logger import SampleLogger
from .checkpoints import Checkpoints
from .metrics import MetricsFile
from .objective import DENOISER
from .run import Run
from .settings import follows_init

MAX_BAD_STEPS = 10


@contextlib.contextmanager
def stop_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    before = {s: signal.signal(s, lambda number, _: caught.append(number)) for s in (signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def preview_vae(run: Run) -> VAE | None:
    if run.flags.preview_every and is_main():
        try:
            return run.settings.load_vae(run.world.device, pick_dtype(run.flags.dtype, run.world.device))
        except UserError as error:
            warn(f"training without previews: {error}")
    return None


def train(run: Run, checkpoints: Checkpoints, start: int) -> bool:
    """Steps from `start`. Returns False if a signal stopped it early."""
    flags = run.flags
    out = Path(flags.out)
    vae = preview_vae(run)
    steps = range(start + 1, flags.steps + 1)
    loader = run.loader(steps)
    metrics_file = MetricsFile(out / "metrics.jsonl", start)
    lasting = {"least_shift": run.objective.flow.least_shift, "follows_init": follows_init(flags)}
    bad_steps = 0
    good_batches = None
    with (
        contextlib.closing(SampleLogger(out / "previews", trackers=flags.tracker)) as logger,
        stop_signals() as signals,
        progress(steps, initial=start, total=flags.steps, unit="step") as bar,
    ):
        for step in bar:
            last = step == flags.steps
            began = time.perf_counter()
            samples, batches = next(loader)
            waited = time.perf_counter() - began
            metrics, stopping = run.step(step, batches, stop=bool(signals))
            seconds = time.perf_counter() - began

            metrics |= run.speed(batches, samples, seconds) | {"seconds": seconds, "data_seconds": waited}
            if run.plan.val_samples and (last or step % flags.val_every == 0):
                metrics["val_loss"] = run.validate()
            if flags.preview_every and (last or step % flags.preview_every == 0):
                run.preview(step, vae, logger)
            metrics_file.write(metrics)
            logger.scalars(metrics, step)
            bar.set_postfix(loss=f"{metrics['loss']:.4f}", refresh=False)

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
                checkpoints.save(step, run.optimizer.state_dict(), lasting | {"updates": run.optimizer.updates})
            checkpoints.wait(block=last or stopping)
            if stopping and not last:
                log(f"stopped by a signal and saved step {step}: run the same command to resume")
                return False
    return True


def save_model(run: Run) -> None:
    """The EMA, with the settings that sampling needs."""
    folder = Path(run.flags.out) / "model"
    settings = run.settings.but(least_shift=run.objective.flow.least_shift)
    run.family.save(folder, run.config, run.optimizer.average(f"{DENOISER}."), settings)
    log(f"the model is in {folder}")
