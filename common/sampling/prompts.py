"""The flags and the noise that the two samplers share."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from .. import cli
from ..console import warn
from ..models.settings import MAX_SIDE
from .guidance import interval_flag
from .shortcuts import SOLVERS, Shortcuts

MAX_PROMPT_CHARS = 20_000
MAX_PICTURES = 10_000_000
MAX_STEPS = 1000
FAST_STEPS = 8  # evaluations, below which --fast does not go


@dataclass(frozen=True)
class SamplerFlags:
    """What every parser has, and what `add_flags` adds."""

    out: str
    device: str
    dtype: str

    prompt: Sequence[str] | None
    prompts: Path | None
    encoding: str | None
    negative_prompt: str | None
    per_prompt: int
    height: int | None
    width: int | None
    steps: int
    guidance: float
    seed: int
    overwrite: bool

    fast: bool
    solver: str | None
    forecast: float
    guidance_interval: str | None

    ranks_per_picture: int | None
    batch: int | None
    no_cuda_graph: bool
    compile: bool
    engine: Path | None
    runtime: str


Flags = TypeVar("Flags", bound=SamplerFlags)


def add_flags(parser: argparse.ArgumentParser, steps: int, guidance: float, batch: int | None) -> None:
    group = parser.add_argument_group("what to draw")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", action="append", metavar="TEXT", help="repeat it for more pictures")
    source.add_argument("--prompts", type=Path, metavar="FILE", help="one prompt a line, or a .jsonl or .csv table")
    add = group.add_argument
    side = cli.number(int, 1, MAX_SIDE)
    add("--encoding", type=cli.encoding, metavar="NAME", help="of a --prompts file that is not Unicode, such as cp1252")
    add("--negative-prompt", metavar="TEXT", help="what guidance steers away from")
    add("--per-prompt", type=cli.number(int, 1, 100_000), default=1, help="pictures for each prompt")
    add("--height", type=side, help="in pixels; the model's own by default")
    add("--width", type=side, help="in pixels; the model's own by default")
    add("--steps", type=cli.number(int, 1, MAX_STEPS), default=steps, help="denoising steps")
    add("--guidance", type=cli.number(float, 0), default=guidance, help="1 or below turns guidance off")
    add("--seed", type=cli.seed, default=0, help="picture i uses seed + i")
    add("--overwrite", action="store_true", help="draw all again, and replace an earlier job's pictures")
    add = parser.add_argument_group("fewer evaluations, which changes the picture").add_argument
    add("--fast", action="store_true", help="a third of the evaluations of --steps, in the best way measured")
    add("--solver", choices=SOLVERS, help="multistep needs about a third of euler's steps")
    add("--forecast", type=cli.fraction, default=0.0, metavar="SHARE", help="of the steps, which then skip the model")
    add("--guidance-interval", type=interval_flag, metavar="START:STOP", help="guide on these shares of the steps only")
    add = parser.add_argument_group("speed").add_argument
    add("--ranks-per-picture", type=cli.positive, metavar="N", help="teams of N ranks, each with its own pictures")
    by_size = "" if batch else "; by default 8, or fewer of very large ones"
    add("--batch", type=cli.positive, default=batch, help=f"pictures denoised together{by_size}")
    add("--no-cuda-graph", action="store_true", help="launch kernels one by one")
    add("--compile", action="store_true", help="fuse kernels with torch.compile; the first start is slower")
    add("--engine", type=Path, metavar="DIR", help="run what build_trt.py left in DIR")
    add("--runtime", choices=["tensorrt", "onnx"], default="tensorrt", help="onnx runs DIR's export in ONNX Runtime")


def fast_steps(steps: int) -> int:
    """Returns the evaluations that --fast takes in place of so many steps."""
    return max(math.ceil(steps / 3), min(steps, FAST_STEPS))


def settle_shortcuts(flags: Flags, keeps_solver: bool) -> Flags:
    """Checks them, and spells --fast as other flags, so that a picture's notes outlive a better --fast.

    keeps_solver: the user has chosen one. Its steps then stay, and two thirds of them are forecast.
    """
    if flags.fast:
        evaluations = fast_steps(flags.steps)
        if (keeps_solver and flags.solver != "multistep") or flags.forecast:
            flags = replace(flags, forecast=flags.forecast or round(1 - evaluations / flags.steps, 4))
        else:
            flags = replace(flags, solver="multistep", steps=evaluations)
    Shortcuts(flags.solver, flags.forecast, flags.guidance_interval).phases(flags.steps, flags.guidance)
    if flags.guidance_interval and flags.guidance <= 1:
        warn("--guidance-interval is not applied: it needs a --guidance above 1")
    return flags


def make_generators(seeds: Sequence[int]) -> list[torch.Generator]:
    return [torch.Generator("cpu").manual_seed(seed) for seed in seeds]


def draw_noise(shape: Sequence[int], generators: Sequence[torch.Generator]) -> torch.Tensor:
    """(len(generators), *shape) on the CPU, so that a picture depends on neither its batch nor the device."""
    return torch.stack([torch.randn(tuple(shape), generator=generator) for generator in generators])
