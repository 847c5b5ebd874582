"""Trains a diffusion transformer on the shards of prep_latents.py, with rectified flow and FSDP2.

    python train_dit.py --data latents --model B --out run
    torchrun --nproc-per-node 8 train_dit.py --data latents --model XL --batch 1024 --micro-batch 64 --out run
    torchrun --nproc-per-node 8 train_dit.py --data more --init run/model --out tuned
    python train_dit.py --data latents --init black-forest-labs/FLUX.1-dev --lora-rank 16 --out lora
    python train_dit.py --data photos drawings:3 --out mixed
    python train_dit.py --model 16B --dry-run --world-size 64 --gpu-memory 80

Run the same command again to resume. Ctrl-C, SIGTERM or SIGUSR1 saves and exits. docs/train.md has the details.
"""

import argparse
import collections
import contextlib
import math
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import cli
from common.defaults import DEFAULT_DINO, DEFAULT_FPS, PRESETS, TRACKERS

# These suit a few dozen pictures. Without a caption, those would teach the model to draw their subject unasked.
LORA_DEFAULTS = {"steps": 1000, "batch": 4, "optimizer": "adamw", "caption_dropout": 0}
LORA_DEFAULTS |= dict.fromkeys(("save_every", "val_every", "preview_every"), 250)


def pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"no regular expression: {error}") from error


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="run")
    switch = argparse.BooleanOptionalAction
    lora = " ".join(cli.as_flags(LORA_DEFAULTS))
    amount = cli.number(float, 0)
    add = parser.add_argument_group("data and model").add_argument
    add("--data", nargs="+", action="extend", type=Path, metavar="DIR[:WEIGHT]", help="latent shards, or sets to mix")
    add("--data-as-is", action="store_true", help="train although shards are missing, or prep may have misread them")
    add("--model", metavar="PRESET|CONFIG.json", help=f"{', '.join(PRESETS)}; by default B, or the shape of --init")
    add("--init", metavar="PATH", help="start from this model: a run, a checkpoint, a pipeline, weights or a hub name")
    cli.add_file_flags(add)
    add("--lora-rank", type=cli.number(int, 1, 1024), metavar="N", help=f"train only a LoRA, by default with {lora}")
    add("--lora-targets", type=pattern, metavar="REGEX", help="of the blocks' layers; by default attention and MLP")
    add("--pooled-clip", action="store_true", help="also condition on CLIP's pooled caption")
    add("--vae", metavar="NAME|DIR|FILE", help="for shards that don't name theirs, or if it has moved")
    add("--vae-config", metavar="NAME|DIR", help="the model that a bare --vae file is for")
    for name in ("t5", "clip"):
        add(f"--{name}", metavar="NAME|DIR", help="by default that of --init, or else the one that the shards name")
    add("--t5-len", type=cli.number(int, 2, 8192), help="tokens kept of a caption; as in prep by default")
    add = parser.add_argument_group("recipe").add_argument
    add("--steps", type=cli.positive, default=100_000, help="raise it later to train on")
    add("--batch", type=cli.positive, default=256, help="samples a step, over all ranks")
    add("--seed", type=cli.seed, default=0, help="decides the weights, data order, noise and dropout")
    add("--optimizer", choices=["muon", "adamw"], default="muon", help="muon leaves the embeddings to AdamW")
    add("--lr", type=amount, help="by default from the width, --steps and the optimizer; far lower with --init")
    add("--warmup-steps", type=cli.count, help="by default 5%% of --steps, at most 1000")
    add("--decay", type=cli.fraction, default=0.3, help="last share of the steps, over which the rate falls to 0")
    add("--weight-decay", type=amount, default=0.01, help="on matrices")
    add("--grad-clip", type=amount, default=1.0, help="largest gradient norm; 0 for no limit")
    add("--ema", type=cli.fraction, default=0.9999, help="decay of the average that is saved and sampled")
    add("--timesteps", choices=["logit-normal", "uniform"], default="logit-normal", help="how sigma is drawn")
    add("--shift", type=cli.number(float, 0.01), help="that of --init, or sqrt(tokens / 256): at least 1, 5 for pixels")
    add("--caption-dropout", type=cli.fraction, default=0.1, help="needed for guidance")
    add("--repa", type=amount, metavar="WEIGHT", help="align with DINOv2; by default 0.5 if the shards have --dino")
    add("--token-drop", type=cli.number(float, 0, 0.95), default=0.0, help="share that skips the middle blocks")
    add("--plain-start", action="store_true", help="Xavier's weights and RoPE's theta of 10,000; slower to learn")
    add = parser.add_argument_group("memory and speed").add_argument
    cli.add_memory_flags(add)
    add("--micro-batch", type=cli.positive, help="samples a rank takes at once; by default as many as fit")
    add("--activation-checkpointing", action="store_true", help="recompute every block, and not only as many as needed")
    add("--hsdp-shard-dim", type=cli.positive, help="shard over this many ranks, such as a node, and replicate")
    add("--reshard-after-forward", action=switch, help="saves memory, costs traffic; on above 2B parameters")
    add("--cpu-offload", action="store_true", help="keep weights and optimizer in host memory")
    add("--pin-memory", action=switch, default=True, help="for batches and offloaded weights; on by default")
    add("--compile", action=switch, help="torch.compile each block; on by default on a GPU")
    add("--fused-kernels", action="store_true", help="Triton kernels in the DiT's blocks; never run on a GPU so far")
    add("--fp8", action="store_true", help="the blocks' matrix products in 8 bits, by torchao; emulated on a CPU")
    add("--deterministic", action="store_true", help="repeat bit for bit on a GPU too, at some cost in speed")
    add("--world-size", type=cli.positive, default=1, help="ranks that --dry-run plans for")
    add = parser.add_argument_group("checkpoints and reports").add_argument
    add("--save-every", type=cli.positive, default=1000, help="steps between checkpoints")
    add("--keep", type=cli.positive, default=3, help="checkpoints kept")
    add("--new-data", action="store_true", help="resume although the data, its mix or --batch has changed")
    add("--requeue", action="store_true", help="under Slurm: requeue the job after SIGUSR1 or pre-emption")
    add("--val-samples", type=cli.count, help="held out; by default 1%% of a set of 1000 or more, at most 1024")
    add("--val-every", type=cli.positive, default=1000, help="steps between validations")
    add("--preview-every", type=cli.count, default=1000, help="steps between sample sheets; 0 for none")
    add("--preview-prompt", action="append", default=[], metavar="TEXT", help="also draw this; repeat it for more")
    add("--quality", nargs="?", const=DEFAULT_DINO, metavar="DINO", help="at each validation, score samples: val_kid")
    add("--tracker", action="append", choices=TRACKERS, default=[], help="also report there")
    return parser


cli.check_flags_first(__name__, make_parser)
if cli.is_running(__name__):  # a stop signal during the imports waits until `main` can handle it
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT))

from common.cli import Flags
from common.console import log, progress, warn
from common.errors import UserError, memory_advice
from common.runtime import locks, ranks, slurm
from common.runtime.devices import dtype_name, pick_dtype
from common.training.checkpoints import Checkpoints
from common.training.dry_run import print_plan
from common.training.evaluate import Evaluator
from common.training.objective import flow_loss
from common.training.plan import learning_rate
from common.training.reporting import METRICS_FILE, MetricsFile, Reporter, speed
from common.training.results import check_out, describe_run, is_saved, save_model
from common.training.run import Feed, Run
from common.training.setup import log_start, resume, set_up
from common.training.signals import stop_signals
from common.training.text_cache import Batch

MAX_BAD_STEPS = 10  # the run ends after so many steps in a row with a loss that is not finite
PROGRESS = "loss {loss:.4f}, {samples_per_second:,.1f} samples/s, {memory_gib:.1f} GiB"


def parse_flags(argv: Sequence[str] | None) -> Flags:
    parser = make_parser()
    if parser.parse(argv).lora_rank:
        parser.set_defaults(**LORA_DEFAULTS)
    flags = parser.parse(argv)
    trains = not flags.dry_run
    mistakes = {
        "--lora-targets needs --lora-rank": flags.lora_targets and not flags.lora_rank,
        "--preview-prompt needs a --preview-every above 0": flags.preview_prompt and not flags.preview_every,
        "--plain-start does not apply: the weights come from --init": flags.plain_start and flags.init,
        "--transformer needs --init, the model that gives its config": flags.transformer and not flags.init,
        "--quantize needs --lora-rank: only frozen weights can be quantised": flags.quantize and not flags.lora_rank,
        "--fp8 has its own 8-bit products: leave out it or --quantize": flags.quantize and flags.fp8,
        "--lora-rank needs --init, the model to adapt": trains and flags.lora_rank and not flags.init,
        "--data is required: the folder that prep_latents.py wrote": trains and not flags.data,
        "gradients underflow in fp16: train with --dtype bf16 or fp32": trains and flags.dtype == "fp16",
    }
    for message in filter(mistakes.get, mistakes):
        raise UserError(message)
    if trains and flags.requeue:
        slurm.job_id()  # this refuses to requeue outside Slurm
    return flags


def train_step(run: Run, step: int, batches: list[Batch], stop: bool) -> tuple[dict[str, float], bool]:
    """Updates the weights once. Returns the step's metrics, and whether any rank was told to stop."""
    flags, optimizer = run.flags, run.optimizer
    weights = {"loss": 1.0, "repa_loss": run.plan.repa}
    sums: dict[str, Any] = collections.defaultdict(float)
    for batch in run.accumulating(batches):
        losses = run.losses(batch)
        total: Any = sum(weights[name] * loss for name, loss in losses.items())
        (total * run.world.size).backward()  # FSDP averages the gradients over the ranks
        for name, loss in losses.items():
            sums[name] += loss.detach()

    metrics = ranks.add_up(sums | {"norm": optimizer.collect_gradients(), "stop": stop}, run.world.device)
    norm, stopping = math.sqrt(metrics.pop("norm")), bool(metrics.pop("stop"))
    lr = learning_rate(flags, run.plan, step)
    if math.isfinite(metrics["loss"] + norm):
        optimizer.step(lr, flags.grad_clip / norm if norm > flags.grad_clip > 0 else 1, flags.ema)
    else:
        optimizer.skip()
        warn(f"step {step} is skipped: its loss or gradient is not finite")
    return {"step": step, **metrics, "lr": lr, "grad_norm": norm}, stopping


def train(run: Run, checkpoints: Checkpoints, start: int, reporter: Reporter, signals: list[int]) -> bool:
    """Takes the steps after `start`. Returns False if a signal stopped it early."""
    flags, steps = run.flags, range(start + 1, run.flags.steps + 1)
    evaluator, feed = Evaluator(run), Feed(run, steps)
    metrics_file = MetricsFile(Path(flags.out) / METRICS_FILE, start)
    bad_steps = 0
    good_batches: list[Batch] = []
    with progress(steps, initial=start, total=flags.steps, unit="step") as bar:
        for step in bar:
            began = time.perf_counter()
            samples, batches = feed.take()
            waited = time.perf_counter() - began
            metrics, stopping = train_step(run, step, batches, stop=bool(signals or feed.failure))
            metrics |= speed(run, batches, samples, time.perf_counter() - began) | {"data_seconds": waited}
            metrics_file.write(metrics)
            bar.set_postfix_str(PROGRESS.format(**metrics), refresh=False)

            # One bad sample must not stop a save, so the weights are judged on the last batch that was good.
            if math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                bad_steps, good_batches = 0, batches
            else:
                bad_steps += 1
            last = step == flags.steps
            saving = last or stopping or step % flags.save_every == 0
            if bad_steps == MAX_BAD_STEPS or (saving and not run.is_sound(good_batches or batches)):
                checkpoints.wait()
                cure = "lower --lr, or check the shards"
                raise UserError(f"the loss is not finite at step {step}, which is not saved: {cure}")
            if saving:
                checkpoints.save(step, run.optimizer.state_dict(), describe_run(run))

            validating = not stopping and run.plan.val_samples and (last or step % flags.val_every == 0)
            previewing = not stopping and flags.preview_every and (last or step % flags.preview_every == 0)
            checkpoints.wait(block=bool(last or stopping or validating or previewing))
            if validating:
                metrics |= evaluator.validate(step, batches)
                metrics_file.replace_last(metrics)
            if previewing:
                evaluator.preview(step, batches, reporter)
            reporter.scalars(metrics, step)

            reporter.hurried = stopping or bool(signals)
            if stopping and not last:
                feed.raise_failure(step)
                log(f"stopped by a signal and saved step {step}: run the same command to resume")
                return False
    return True


def cures_for_weights(flags: Flags, world: ranks.World) -> dict[str, bool]:
    """Returns the ways to keep fewer weights on a GPU, and whether each is still open."""
    return {
        "give a smaller --gpu-memory": True,
        "raise --hsdp-shard-dim": (flags.hsdp_shard_dim or world.size) < world.size and not flags.cpu_offload,
        "add --cpu-offload": not flags.cpu_offload,
        "shard the model over more GPUs with torchrun": not flags.cpu_offload,
    }


def cures_for_steps(run: Run) -> dict[str, bool]:
    """Returns the ways to take less memory in a step, the cheapest first, and whether each is still open."""
    memory = run.memory
    return {
        f"try --micro-batch {memory.batch // 2}": memory.batch > 1,
        "add --activation-checkpointing": not run.flags.activation_checkpointing,
        "add --reshard-after-forward": not (memory.reshard or run.flags.lora_rank),
        "prepare the data at a smaller --size": memory.batch == 1 and run.flags.activation_checkpointing,
    }


def told_to_stop(signals: list[int]) -> bool:
    """Returns whether any rank has had a signal before the first step."""
    stopping = any(ranks.gather(bool(signals)))
    if stopping:
        log("stopped by a signal before the first step: run the same command again")
    return stopping


def start_run(flags: Flags, world: ranks.World) -> Run:
    """Opens the data and builds the model, at step 0."""
    ranks.announce(world.device, dtype_name(pick_dtype(flags.dtype, world.device)))
    ranks.on_rank_zero(lambda: check_out(flags))
    with memory_advice(cures_for_weights(flags, world)):
        return set_up(flags, world, loss=flow_loss)


def fit(run: Run, signals: list[int]) -> bool:
    """Resumes, trains, and saves the model. Returns False if a signal stopped the run."""
    flags = run.flags
    checkpoints, start = resume(run)
    if start < flags.steps:
        log_start(run)
        if told_to_stop(signals):
            return False
        fps = run.flow.spec.fps or DEFAULT_FPS
        reporter = ranks.all_or_raise(lambda: Reporter(Path(flags.out) / "previews", flags.tracker, fps))
        with contextlib.closing(reporter), memory_advice(cures_for_steps(run) | cures_for_weights(flags, run.world)):
            if not train(run, checkpoints, start, reporter, signals):
                return False
    if start < flags.steps or not ranks.on_rank_zero(lambda: is_saved(run)):
        save_model(run)
    return True


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    slurm.take_ranks()
    with stop_signals() as signals:
        flags = parse_flags(argv)
        if flags.dry_run:
            print_plan(flags)
            return
        with ranks.launch(flags.device) as world, locks.alone_in(Path(flags.out), "training", signals):
            finished = not told_to_stop(signals) and fit(start_run(flags, world), signals)
            warned = any(ranks.gather(signal.SIGUSR1 in signals))
        if flags.requeue and not finished and world.rank == 0:
            slurm.requeue(warned)


if __name__ == "__main__":
    main()
