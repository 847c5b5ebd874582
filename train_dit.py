"""Trains a diffusion transformer on the shards of prep_latents.py, with rectified flow and FSDP2.

    python train_dit.py --data latents --model B --out run
    torchrun --nproc-per-node 8 train_dit.py --data latents --model XL --batch 1024 --micro-batch 64 --out run
    torchrun --nproc-per-node 8 train_dit.py --data more --init run/model --out tuned
    python train_dit.py --data latents --init black-forest-labs/FLUX.1-dev --lora-rank 16 --out lora
    torchrun --nproc-per-node 8 train_dit.py --data clips --init wan --lora-rank 16 --ranks-per-sample 4 --out lora
    python train_dit.py --data photos drawings:3 --out mixed
    python train_dit.py --model 16B --dry-run --world-size 64 --gpu-memory 80

Run the same command again to resume. Ctrl-C, SIGTERM or SIGUSR1 saves and exits. docs/train.md has the details.
"""

import argparse
import collections
import functools
import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import cli
from common.defaults import DEFAULT_DINO, PRESETS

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
    add("--lora-alpha", type=cli.number(float, 1e-6), help="the LoRA counts alpha / rank times; the rank by default")
    continuing = "continue this LoRA of --init, with its own layers, ranks and alphas; twice for two experts"
    add("--init-lora", action="append", default=[], metavar="FILE", help=continuing)
    add("--pooled-clip", action="store_true", help="also condition on CLIP's pooled caption")
    add("--vae", metavar="NAME|DIR|FILE", help="for shards that don't name theirs, or if it has moved")
    add("--vae-config", metavar="NAME|DIR", help="the model that a bare --vae file is for")
    for name in ("t5", "clip"):
        add(f"--{name}", metavar="NAME|DIR", help="by default that of --init, or else the one that the shards name")
    add("--t5-len", type=cli.number(int, 2, 8192), help="tokens kept of a caption; as in prep by default")
    add = parser.add_argument_group("recipe").add_argument
    add("--steps", type=cli.positive, default=100_000, help="raise it later to train on")
    add("--epochs", type=cli.positive, help="passes over the data, in place of --steps")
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
    shuffling = "shuffle each caption's comma-separated tags, except the first KEEP"
    add("--shuffle-tags", type=cli.count, nargs="?", const=0, metavar="KEEP", help=shuffling)
    add("--repa", type=amount, metavar="WEIGHT", help="align with DINOv2; by default 0.5 if the shards have --dino")
    add("--token-drop", type=cli.number(float, 0, 0.95), default=0.0, help="share that skips the middle blocks")
    add("--plain-start", action="store_true", help="Xavier's weights and RoPE's theta of 10,000; slower to learn")
    cli.add_run_flags(parser, save_every=1000)
    add = parser.add_argument_group("speed of full training").add_argument
    add("--reshard-after-forward", action=switch, help="saves memory, costs traffic; on above 2B parameters")
    add("--fused-kernels", action="store_true", help="Triton kernels in the DiT's blocks; never run on a GPU so far")
    add = parser.add_argument_group("reports").add_argument
    add(
        "--val-samples",
        type=cli.count,
        help="held out; by default 1%% of 1000 or more, or for a LoRA 10%% of 20 or more",
    )
    add("--val-every", type=cli.positive, default=1000, help="steps between validations")
    add("--preview-every", type=cli.count, default=1000, help="steps between sample sheets; 0 for none")
    add("--preview-prompt", action="append", default=[], metavar="TEXT", help="also draw this; repeat it for more")
    add("--quality", nargs="?", const=DEFAULT_DINO, metavar="DINO", help="at each validation, score samples: val_kid")
    return parser


cli.check_flags_first(__name__, make_parser)
if cli.is_running(__name__):  # a stop signal during the imports waits until `main` can handle it
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT))

from common.cli import Flags
from common.errors import UserError
from common.runtime import ranks, slurm
from common.training.dry_run import print_plan
from common.training.evaluate import Evaluator
from common.training.loop import Loop, launch
from common.training.objective import flow_loss
from common.training.results import is_saved, save_model
from common.training.run import Feed, Run
from common.training.setup import log_start, set_up
from common.training.signals import stop_signals
from common.training.text_cache import Batch


def parse_flags(argv: Sequence[str] | None) -> Flags:
    parser = make_parser()
    parser.set_defaults(steps=None)
    given = parser.parse(argv)
    parser = make_parser()
    if given.lora_rank or given.init_lora:
        parser.set_defaults(**LORA_DEFAULTS)
    # The ranks of --init-lora are known once it is read into `lora_start`.
    flags = parser.parse(argv).replace(lora_start=None, lora_rank=given.lora_rank or (1 if given.init_lora else None))
    trains = not flags.dry_run
    mistakes = {
        "--epochs takes the place of --steps: leave out one": given.epochs and given.steps,
        "--epochs needs --data": flags.epochs and not flags.data,
        "--init-lora has its own layers, ranks and alphas: leave out --lora-rank, --lora-targets and --lora-alpha": (
            given.init_lora and (given.lora_rank or given.lora_targets or given.lora_alpha)
        ),
        "--init-lora needs --init, the model that it is for": flags.init_lora and not flags.init,
        "--lora-alpha needs --lora-rank": flags.lora_alpha and not flags.lora_rank,
        "--lora-targets needs --lora-rank": flags.lora_targets and not flags.lora_rank,
        "--preview-prompt needs a --preview-every above 0": flags.preview_prompt and not flags.preview_every,
        "--plain-start does not apply: the weights come from --init": flags.plain_start and flags.init,
        "--transformer needs --init, the model that gives its config": flags.transformer and not flags.init,
        "--quantize needs --lora-rank: only frozen weights can be quantised": flags.quantize and not flags.lora_rank,
        "--lora-rank needs --init, the model to adapt": trains and flags.lora_rank and not flags.init,
        "--data is required: the folder that prep_latents.py wrote": trains and not flags.data,
    }
    for message in filter(mistakes.get, mistakes):
        raise UserError(message)
    cli.check_run_flags(flags)
    if trains and flags.requeue:
        slurm.job_id()  # this refuses to requeue outside Slurm
    return flags


def train_step(run: Run, step: int, batches: list[Batch], stop: bool) -> tuple[dict[str, float], bool]:
    """Updates the weights once. Returns the step's metrics, and whether any rank was told to stop."""
    weights = {"loss": 1.0, "repa_loss": run.plan.repa}
    sums: dict[str, Any] = collections.defaultdict(float)
    for batch in run.accumulating(batches):
        losses = run.losses(batch)
        total: Any = sum(weights[name] * loss for name, loss in losses.items())
        (total * run.world.size).backward()  # FSDP averages the gradients over the ranks
        for name, loss in losses.items():
            sums[name] += loss.detach()
    return run.update(step, sums, stop)


def fit(run: Run, signals: list[int]) -> bool:
    """Resumes, trains, and saves the model. Returns False if a signal stopped the run."""
    loop = Loop(run, signals)
    if loop.steps:
        log_start(run)
        with loop.running(Feed(run, loop.steps), Evaluator(run)) as steps:
            for step, batches in steps:
                metrics, stopping = train_step(run, step, batches, loop.wants_to_stop)
                loop.end_step(metrics, stopping)  # this reports, saves, validates and previews
        if loop.is_stopped:
            return False
    if loop.steps or not ranks.on_rank_zero(lambda: is_saved(run)):
        save_model(run)
    return True


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    slurm.take_ranks()
    with stop_signals() as signals:
        flags = parse_flags(argv)
        if flags.dry_run:
            print_plan(flags)
        else:
            launch(flags, signals, functools.partial(set_up, loss=flow_loss), fit)


if __name__ == "__main__":
    main()
