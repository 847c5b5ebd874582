"""Distils a model, with your LoRAs and its guidance, into a LoRA that draws in a few steps. It needs only prompts.

    python distill_dit.py --model run/model --prompts prompts.txt --out fast
    python distill_dit.py --model Qwen/Qwen-Image --lora mine.safetensors --prompts prompts.txt --out fast
    torchrun --nproc-per-node 8 distill_dit.py --model run/model --prompts prompts.txt --sample-steps 8 --out fast
    python sample_dit.py --model fast --prompt "a red fox in snow"

Leaves lora.safetensors, a README.md for it, and a report. Run the same command again to resume. Ctrl-C, SIGTERM or
SIGUSR1 saves and exits. docs/distill.md has the details.
"""

import functools
import itertools
import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import cli
from common.defaults import MAX_FRAMES, MAX_SIDE


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="distilled")
    add = parser.add_argument_group("the teacher").add_argument
    cli.add_model_flags(add, other_encoders=False)
    add("--guidance", type=cli.number(float, 0), help="what the student learns to draw with; the model's by default")
    cli.add_guidance_2(add)
    add("--negative-prompt", metavar="TEXT", help="what that guidance steers away from; the model's by default")
    add = parser.add_argument_group("what the student learns to draw").add_argument
    add("--prompts", required=True, type=Path, metavar="FILE", help="one prompt a line, or a .jsonl or .csv table")
    add("--encoding", type=cli.encoding, metavar="NAME", help="of a --prompts file that is not Unicode, such as cp1252")
    add("--sample-steps", type=cli.number(int, 1, 16), default=4, metavar="N", help="the only count that it draws in")
    for name, most in (("height", MAX_SIDE), ("width", MAX_SIDE), ("frames", MAX_FRAMES)):
        add(f"--{name}", type=cli.number(int, 1, most), help="the model's own by default")
    add = parser.add_argument_group("recipe").add_argument
    add("--steps", type=cli.positive, default=1000, help="of training; raise it later to train on")
    add("--batch", type=cli.positive, default=8, help="trajectories a step, over all ranks")
    add("--lora-rank", type=cli.number(int, 1, 1024), default=64, metavar="N", help="on every linear layer")
    add("--lr", type=cli.number(float, 0), help="by default from the model's width")
    add("--seed", type=cli.seed, default=0, help="decides the LoRA's first weights, the prompts' order and the noise")
    cli.add_run_flags(parser, save_every=250)
    add = parser.add_argument_group("the report").add_argument
    add("--val-samples", type=cli.count, help="prompts that are held out; by default one in 20, at most 8")
    add("--preview-every", type=cli.positive, default=250, help="steps between sheets of the teacher and the student")
    return parser


cli.check_flags_first(__name__, make_parser)
if cli.is_running(__name__):  # a stop signal during the imports waits until `main` can handle it
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT))

import torch
from torch import Tensor, nn

from common.cli import Flags
from common.distillation.report import Judge
from common.distillation.setup import FIXED, log_start, print_plan, set_up
from common.distillation.teacher import TeacherFeed
from common.export.cards import write_lora_card
from common.runtime import ranks, slurm
from common.sampling.flow import Flow
from common.training.loop import Loop, launch
from common.training.objective import DENOISER
from common.training.results import is_saved, save_model
from common.training.run import Run
from common.training.signals import stop_signals
from common.training.text_cache import Batch


def parse_flags(argv: Sequence[str] | None) -> Flags:
    flags = make_parser().parse(argv)
    cli.check_run_flags(flags)
    if flags.requeue and not flags.dry_run:
        slurm.job_id()  # this refuses to requeue outside Slurm
    return flags.replace(init=flags.model, **FIXED)


def step_losses(flow: Flow, models: nn.ModuleDict, batch: Batch) -> Iterator[Tensor]:
    """Draws as the sampler will, and yields each step's distance (B,) from the teacher's trajectory, as a velocity.

    A step starts where the student's own last step ended, so it learns to make up for that one's error. The distance
    is not squared, or the few trajectories that turn to another subject would drown the rest.
    """
    x, *targets = batch["states"].unbind(1)
    condition = flow.told(batch["condition"], flow.spec.usual_guidance)
    for (sigma, following), target in zip(itertools.pairwise(flow.spec.sigmas or ()), targets):
        timestep, condition = x.new_full((len(x),), 1000 * sigma), replace(condition, expert=flow.expert_at(sigma))
        output = flow.family.predict(models[DENOISER], x, timestep, condition, batch["share"])
        x = x + (following - sigma) * flow.as_velocity(output.float(), x, sigma)
        error = (x - target)[:, :, flow.given_frames(condition) :] / (sigma - following)
        yield (error.square().flatten(1).mean(1) + 1e-8).sqrt() / len(targets)
        x = x.detach()


def whole_loss(flow: Flow, models: nn.ModuleDict, batch: Batch) -> dict[str, Tensor]:
    return {"loss": torch.stack(list(step_losses(flow, models, batch))).sum(0)}


def distill_step(run: Run, step: int, batches: list[Batch], stop: bool) -> tuple[dict[str, float], bool]:
    """Updates the LoRA once. Returns the step's metrics, and whether any rank was told to stop."""
    total: Any = 0.0
    passes = [run.flow.expert_at(sigma) for sigma in (run.flow.spec.sigmas or [])[:-1]] * len(batches)
    for batch in map(run.texts.complete, batches):
        for distances in step_losses(run.flow, run.model, batch):  # one step's activations are held at a time
            loss = (distances * batch["weights"]).sum()
            run.defer(more=passes.pop(0) in passes)
            (loss * run.world.size).backward()  # FSDP averages the gradients over the ranks
            total += loss.detach()
    return run.update(step, {"loss": total}, stop)


def fit(run: Run, signals: list[int]) -> bool:
    """Resumes, trains, saves the LoRA and judges it. Returns False if a signal stopped the run."""
    assert run.teacher and run.init
    loop, judge = Loop(run, signals), Judge(run)
    if loop.steps:
        log_start(run.flags, run.order, run.flow, run.teacher)
        with loop.running(TeacherFeed(run, loop.steps), judge) as steps:
            for step, batches in steps:
                loop.end_step(*distill_step(run, step, batches, loop.wants_to_stop))
        if loop.is_stopped:
            return False
    if loop.steps or not ranks.on_rank_zero(lambda: is_saved(run)):
        save_model(run)
    ranks.on_rank_zero(functools.partial(write_lora_card, Path(run.flags.out), run.init, run.flow.spec))
    return judge.report(signals, is_new=bool(loop.steps))


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    slurm.take_ranks()
    with stop_signals() as signals:
        flags = parse_flags(argv)
        if flags.dry_run:
            print_plan(flags)
        else:
            launch(flags, signals, functools.partial(set_up, loss=whole_loss), fit)


if __name__ == "__main__":
    main()
