"""The flags, prompts, noise and output names that the two samplers share."""

import argparse
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import cli
from ..console import warn
from ..errors import UserError
from ..files import read_text
from ..models.settings import MAX_SIDE
from ..runtime import locks, ranks

MAX_PROMPT_CHARS = 20_000
MAX_PICTURES = 10_000_000


@dataclass(frozen=True)
class SamplerFlags:
    """What every parser has, and what `add_flags` adds."""

    out: str
    device: str
    dtype: str

    prompt: Sequence[str] | None
    prompts: Path | None
    negative_prompt: str | None
    per_prompt: int
    height: int | None
    width: int | None
    steps: int
    guidance: float
    seed: int
    overwrite: bool

    batch: int | None
    no_cuda_graph: bool
    compile: bool
    engine: Path | None
    runtime: str


def add_flags(parser: argparse.ArgumentParser, steps: int, guidance: float, batch: int | None) -> None:
    group = parser.add_argument_group("what to draw")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", action="append", metavar="TEXT", help="repeat it for more pictures")
    source.add_argument("--prompts", type=Path, metavar="FILE", help="one prompt a line")
    add = group.add_argument
    side = cli.number(int, 1, MAX_SIDE)
    add("--negative-prompt", metavar="TEXT", help="what guidance steers away from")
    add("--per-prompt", type=cli.number(int, 1, 100_000), default=1, help="pictures for each prompt")
    add("--height", type=side, help="in pixels; the model's own by default")
    add("--width", type=side, help="in pixels; the model's own by default")
    add("--steps", type=cli.number(int, 1, 1000), default=steps, help="denoising steps")
    add("--guidance", type=cli.number(float, 0), default=guidance, help="1 or below turns guidance off")
    add("--seed", type=cli.seed, default=0, help="picture i uses seed + i")
    add("--overwrite", action="store_true", help="replace the pictures that --out holds")
    add = parser.add_argument_group("speed").add_argument
    by_size = "" if batch else "; by default 8, or fewer of very large ones"
    add("--batch", type=cli.positive, default=batch, help=f"pictures denoised together{by_size}")
    add("--no-cuda-graph", action="store_true", help="launch kernels one by one")
    add("--compile", action="store_true", help="fuse kernels with torch.compile; the first start is slower")
    add("--engine", type=Path, metavar="DIR", help="run what build_trt.py left in DIR")
    add("--runtime", choices=["tensorrt", "onnx"], default="tensorrt", help="onnx runs DIR's export in ONNX Runtime")


def read_prompts(args: SamplerFlags) -> list[str]:
    """One prompt for each picture of the run."""
    lines = read_text(args.prompts, 64 << 20).split("\n") if args.prompts and not args.prompt else []
    prompts = args.prompt or [" ".join(words) for line in lines if (words := line.split())]  # as prep does captions
    if not prompts:
        raise UserError(f"{args.prompts} holds no prompts: write one on each line")
    if len(prompts) * args.per_prompt > MAX_PICTURES:
        job = f"{len(prompts):,} prompts times --per-prompt {args.per_prompt:,}"
        raise UserError(f"{job} is over the limit of {MAX_PICTURES:,} pictures: split the job")
    for prompt in [*prompts, args.negative_prompt or ""]:
        if len(prompt) > MAX_PROMPT_CHARS:
            raise UserError(f"the prompt {prompt[:40]!r}... is over {MAX_PROMPT_CHARS} characters: shorten it")
        if prompt.encode(errors="replace").decode() != prompt:
            raise UserError(f"the prompt {prompt[:40]!r} is not valid UTF-8: set the terminal to UTF-8")
    if args.negative_prompt and args.guidance <= 1:
        warn("--negative-prompt is not applied: it needs a --guidance above 1")
    return [prompt for prompt in prompts for _ in range(args.per_prompt)]


def claim_output(args: SamplerFlags, count: int | None = None) -> Path:
    """--out, unless it holds pictures and --overwrite is not given. `count`: how many this run will write."""
    out = Path(args.out)
    out.mkdir(parents=True, exist_ok=True)
    earlier = sorted(p for p in out.iterdir() if p.stem.isdecimal() and p.suffix in (".png", ".mp4"))
    if earlier and not args.overwrite:
        raise UserError(f"{earlier[0]} is from an earlier run: choose another --out, or pass --overwrite")
    if kept := [path for path in earlier if count is not None and int(path.stem) >= count]:
        warn(f"{len(kept)} files of an earlier run, from {kept[0]} on, stay beside the new ones")
    return out


@contextlib.contextmanager
def own_output(flags: SamplerFlags, count: int) -> Iterator[Path]:
    """`claim_output`, and no other sampler writes there meanwhile. All ranks call it."""
    with locks.alone_in(Path(flags.out), "sampling"):
        yield ranks.on_first(lambda: claim_output(flags, count))
        ranks.barrier()  # until every rank has written


def make_generators(seeds: Sequence[int]) -> list[torch.Generator]:
    return [torch.Generator("cpu").manual_seed(seed) for seed in seeds]


def draw_noise(shape: Sequence[int], generators: Sequence[torch.Generator]) -> torch.Tensor:
    """(len(generators), *shape) on the CPU, so that a picture depends on neither its batch nor the device."""
    return torch.stack([torch.randn(tuple(shape), generator=generator) for generator in generators])
