"""Draws pictures with SDXL, each one spread over all the ranks.

    python sample_sdxl.py --prompt "a lighthouse at dusk" --compile
    torchrun --nproc-per-node 2 sample_sdxl.py --prompt "a lighthouse at dusk"        # one guidance branch each
    torchrun --nproc-per-node 8 sample_sdxl.py --prompt "a harbour" --height 2160 --width 3840 --two-pass
    torchrun --nproc-per-node 8 sample_sdxl.py --prompts prompts.csv --ranks-per-picture 2 --fast

Leaves 00000.png, ..., index.jsonl and a labelled sheet.png. Run the same command again to draw what is missing.
docs/sdxl.md says which mode to choose.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from common import cli
from common.compat.imports import keep_released_helpers
from common.errors import UserError
from common.runtime import ranks, slurm
from common.runtime.hashes import combine
from common.sampling import prompts
from common.sampling.inputs import check_own_size
from common.sampling.jobs import Job, open_job
from common.sampling.requests import Request, read_requests
from common.sampling.rounds import group_by, plan_rounds
from common.sdxl import files as sdxl_files
from common.sdxl.denoiser import CHOICES
from common.sdxl.files import DEFAULT_SDXL, SCHEDULERS
from common.sdxl.pipeline import SDXLPipeline
from common.sdxl.text import count_windows

MODEL_FLAGS = ("config", "vae", "lora", "linfusion", "scheduler", "karras")
MODE_FLAGS = ("parallelism", "sync", "warmup_steps", "split_scheme", "cache_interval")
# The other flags that shape every picture, which its notes keep too.
NOTED = "model compile engine no_split_batch steps guidance forecast guidance_interval two_pass"


@dataclass(frozen=True)
class Flags(prompts.SamplerFlags):
    model: str
    config: str | None
    vae: str | None
    lora: Sequence[str]
    linfusion: str | None
    scheduler: str | None
    karras: bool
    batch: int
    init_image: Path | None
    two_pass: bool
    strength: float
    parallelism: str
    sync: str
    warmup_steps: int
    split_scheme: str
    no_split_batch: bool
    cache_interval: int


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="samples")
    add = parser.add_argument_group("model").add_argument
    add("--model", default=DEFAULT_SDXL, metavar="NAME|DIR|FILE", help="hub name, folder or .safetensors")
    sdxl_files.add_flags(add)
    add("--scheduler", choices=list(SCHEDULERS), help="the model's own by default")
    add("--karras", action="store_true", help="Karras sigmas, for euler, dpmpp_2m and unipc")
    prompts.add_flags(parser, steps=50, guidance=5.0, batch=1)
    add = parser.add_argument_group("starting from a picture").add_argument
    add("--init-image", type=Path, metavar="FILE", help="its size is the default size")
    add("--two-pass", action="store_true", help="compose at the native size, then refine; for 2K and up")
    add("--strength", type=cli.fraction, default=0.4, help="how much of the picture is redrawn")
    add = parser.add_argument_group("dividing the work").add_argument
    add("--parallelism", choices=CHOICES["parallelism"], default="patch", help="naive_patch bands don't see each other")
    add("--sync", choices=CHOICES["sync"], default="stale", help="stale reads other bands a step late; exact waits")
    add("--warmup-steps", type=cli.count, default=4, help="synchronous steps after the first")
    add("--split-scheme", choices=CHOICES["split_scheme"], default="row", help="how naive_patch cuts")
    add("--no-split-batch", action="store_true", help="keep both guidance branches on every rank")
    add("--cache-interval", type=cli.positive, default=1, metavar="N", help="run the deep layers every N-th step only")
    return parser


def settle_solver(given: Flags) -> Flags:
    """--fast and --solver as the other flags that they stand for."""
    if given.solver and given.scheduler:
        raise UserError("--solver stands for a --scheduler: give one of the two")
    chosen = given.scheduler or given.karras or given.solver == "euler"
    flags = prompts.settle_shortcuts(given, keeps_solver=bool(chosen))
    if flags.solver == "multistep":
        return replace(flags, scheduler="unipc", karras=True)
    return replace(flags, scheduler=flags.solver or flags.scheduler)


def choose_size(request: Request, job: Job) -> Request:
    """With the size of its --init-image, where it has none of its own."""
    if (request.height or 0) % 8 or (request.width or 0) % 8:
        size = f"{request.width or 'any'}x{request.height or 'any'}"
        raise UserError(f"--height and --width must be multiples of 8, not {size} as for {request.prompt[:40]!r}")
    if not request.init_image or (request.height and request.width):
        return request
    image = job.inputs.seen[request.init_image]
    height = request.height or max(image.height // 8, 1) * 8
    width = request.width or max(image.width // 8, 1) * 8
    check_own_size(height, width)
    return request._replace(height=height, width=width)


def load(flags: Flags) -> SDXLPipeline:
    chosen = {name: getattr(flags, name) for name in (*MODEL_FLAGS, *MODE_FLAGS, "dtype", "compile")}
    pipe = SDXLPipeline.from_pretrained(
        flags.model,
        device=flags.device,
        split_batch=not flags.no_split_batch,
        cuda_graph=not flags.no_cuda_graph,
        engine=flags.engine,
        runtime=flags.runtime,
        ranks_per_picture=flags.ranks_per_picture,
        hashed=True,
        **chosen,
    )
    pipe.set_progress_bar_config(disable=True)  # the job counts pictures
    return pipe


def settle(flags: Flags, pipe: SDXLPipeline, job: Job) -> None:
    """Gives the job what only the model knows: its own size, and the notes that identify it."""
    job.requests = [r._replace(height=r.height or pipe.native, width=r.width or pipe.native) for r in job.requests]
    job.settle(
        model_hash=combine(pipe.hashes.values())[:16],
        dtype=cli.dtype_name(pipe.stock.unet.dtype),
        runtime=flags.runtime if flags.engine else None,
        sampler=sdxl_files.sampler_name(pipe.scheduler),
        ranks=pipe.team.size,
        ranks_per_picture=pipe.team.size,
    )


def draw(flags: Flags, pipe: SDXLPipeline, job: Job, world: ranks.World) -> None:
    guided = flags.guidance > 1
    windows = functools.cache(functools.partial(count_windows, pipe.stock))

    def kind_of(number: int) -> tuple[Request, int]:
        """A batch's prompts need as many text windows: padding a short one would change its picture."""
        request = job.request(number)
        return request._replace(prompt="", seed=0), windows(request.prompt, request.negative_prompt if guided else None)

    def draw_batch(_: int, batch: list[Request], on_step: Callable[[], object]) -> list[Image.Image]:
        first = batch[0]
        return pipe(
            [request.prompt for request in batch],
            negative_prompt=first.negative_prompt,
            height=first.height,
            width=first.width,
            num_inference_steps=flags.steps,
            guidance_scale=flags.guidance,
            seed=[request.seed for request in batch],
            image=job.inputs.read_optional(first.init_image),
            strength=first.strength or 0,
            two_pass=flags.two_pass,
            forecast=flags.forecast,
            guidance_interval=flags.guidance_interval,
            on_step=on_step,
        ).images

    kinds = group_by(job.missing, kind_of)
    rounds = plan_rounds([(numbers, flags.batch) for numbers in kinds.values()], world.size, [pipe.team.size])
    for size, (request, count) in {(len(batch), kind_of(batch[0])) for each in rounds for batch in each.batches}:
        pipe.check(size, *request.shape[1:], guided, count)
    job.draw(rounds, draw_batch)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    slurm.take_ranks()
    flags = settle_solver(Flags(**vars(make_parser().parse_args(argv))))
    requests = read_requests(flags)
    noted = [*MODEL_FLAGS, *MODE_FLAGS, *NOTED.split()]
    with ranks.launch(flags.device) as world, open_job("sample_sdxl.py", flags, requests, noted) as job:
        job.requests = [choose_size(request, job) for request in requests]
        with load(flags) as pipe:
            settle(flags, pipe, job)
            draw(flags, pipe, job, world)


if __name__ == "__main__":
    main()
else:
    keep_released_helpers("sample_sdxl", globals())
