"""Draws pictures with SDXL, each one spread over all the ranks.

    python sample_sdxl.py --prompt "a lighthouse at dusk" --compile
    torchrun --nproc-per-node 2 sample_sdxl.py --prompt "a lighthouse at dusk"        # one guidance branch each
    torchrun --nproc-per-node 8 sample_sdxl.py --prompt "a harbour" --height 2160 --width 3840 --two-pass
    torchrun --nproc-per-node 8 sample_sdxl.py --prompts prompts.csv --ranks-per-picture 2 --fast

Leaves 00000.png, ..., index.jsonl and a labelled sheet.png. Run the same command again to draw what is missing.
docs/sdxl.md says which mode to choose.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from common import cli, defaults
from common.defaults import BAND_CHOICES

STEPS, REFINE_AT = 50, 0.8


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="samples")
    add = parser.add_argument_group("model").add_argument
    add("--model", default=defaults.DEFAULT_SDXL, metavar="NAME|DIR|FILE", help="hub name, folder or .safetensors")
    cli.add_sdxl_flags(add)
    add("--embedding", action="append", default=[], metavar="PATH[:WORD]", help="textual inversion; repeat it for more")
    add("--prediction", choices=list(defaults.PREDICTIONS), help="what the UNet gives; by default what its file says")
    add("--refiner", nargs="?", const=defaults.DEFAULT_REFINER, metavar="NAME|DIR|FILE", help="takes the last steps")
    add("--refine-at", type=cli.fraction, help=f"the share of the noise that is gone by then; {REFINE_AT} by default")
    add = parser.add_argument_group("schedule").add_argument
    add("--scheduler", choices=list(defaults.SCHEDULERS), help="the model's own by default")
    add("--karras", action="store_true", help="Karras sigmas")
    add("--spacing", choices=defaults.SPACINGS, help="trailing starts from pure noise, as Lightning and Turbo need")
    add("--timesteps", metavar="T,T,...", help="in place of --steps, such as 999,749,499,249")
    add("--guidance-rescale", type=cli.fraction, default=0.0, help="0.7 keeps v-prediction models from burning out")
    cli.add_sampler_flags(parser, steps=STEPS, guidance=5.0, batch=1)
    add = parser.add_argument_group("reading prompts").add_argument
    add("--prompt-weights", action="store_true", help="read (word:1.2), (word), [word] and BREAK as A1111 does")
    add("--clip-skip", type=cli.count, default=0, help="further CLIP layers left out; A1111's 2 is 0 here")
    add = parser.add_argument_group("starting from a picture").add_argument
    add("--init-image", type=Path, metavar="FILE", help="its size is the default size")
    add("--strength", type=cli.fraction, help="how much of it is redrawn; by default 0.4, or 1 within a --mask")
    add("--mask", type=Path, metavar="FILE", help="white is redrawn, and black is kept")
    add("--controlnet", action="append", default=[], metavar="PATH[:SCALE]", help="repeat it for more")
    add("--control-image", type=Path, action="append", default=[], metavar="FILE", help="one for each --controlnet")
    add("--two-pass", action="store_true", help="compose at the native size, then refine; for 2K and up")
    add("--first-pass-size", metavar="WIDTHxHEIGHT", help="by default the picture's aspect at the native area")
    add("--second-pass-steps", type=cli.positive, metavar="N", help="by default --steps times --strength")
    add = parser.add_argument_group("dividing the work").add_argument
    add(
        "--parallelism",
        choices=BAND_CHOICES["parallelism"],
        default="patch",
        help="naive_patch bands don't see each other",
    )
    add("--sync", choices=BAND_CHOICES["sync"], default="auto", help="stale reads other bands a step late; exact waits")
    add("--warmup-steps", type=cli.count, default=4, help="synchronous steps after the first")
    add("--split-scheme", choices=BAND_CHOICES["split_scheme"], default="row", help="how naive_patch cuts")
    add("--no-split-batch", action="store_true", help="keep both guidance branches on every rank")
    add("--cache-interval", type=cli.positive, default=1, metavar="N", help="run the deep layers every N-th step only")
    add("--compress-kv", action="store_true", help="stale bands send under a third of the bytes; for PCIe and nodes")
    return parser


cli.check_flags_first(__name__, make_parser)

import torch
from PIL import Image

from common.cli import Flags
from common.console import warn
from common.errors import UserError, memory_advice
from common.pixels import to_pil
from common.runtime import ranks, slurm
from common.runtime.compiling import can_compile
from common.runtime.devices import dtype_name, pick_dtype
from common.runtime.hashes import combine
from common.sampling import img2img
from common.sampling.img2img import check_own_size
from common.sampling.job import Job, open_job, take_up
from common.sampling.prompts import Request, check_guidance, naming, read_requests
from common.sampling.rounds import group_by, plan_rounds
from common.sampling.shortcuts import resolve_shortcuts
from common.sdxl import schedules
from common.sdxl.call import Call, default_strength
from common.sdxl.pipeline import SDXLPipeline
from common.sdxl.text import Reading, count_windows

# These flags shape every picture, so its metadata records them.
MODEL_FLAGS = "config unet vae lora linfusion embedding controlnet prediction"
SCHEDULE_FLAGS = "scheduler solver karras spacing"
MODE_FLAGS = "parallelism sync warmup_steps split_scheme no_split_batch cache_interval compress_kv"
CALL_FLAGS = "guidance_rescale guidance_interval clip_skip prompt_weights two_pass"
OTHER_FLAGS = "model compile engine timesteps first_pass_size second_pass_steps refiner refine_at"
REFINER_SEEDS = 1_000_003  # added to a picture's seed, so that no noise is used twice


def whole_numbers(flags: Flags, name: str, separator: str, count: int | None = None) -> list[int] | None:
    """Parses the flag `name` as whole numbers between separators. Returns None if it is not given."""
    text = getattr(flags, name)
    if text is None:
        return None
    words = text.lower().strip("[] ").replace(separator, " ").split()
    if not words or not all(word.isdecimal() for word in words) or count not in (None, len(words)):
        example = separator.join(["1024", "768"] if count else ["999", "499"])
        raise UserError(f"--{name.replace('_', '-')} must be whole numbers such as {example}, not {text!r}")
    return [int(word) for word in words]


def resolve_flags(flags: Flags) -> Flags:
    timesteps = whole_numbers(flags, "timesteps", ",")
    if timesteps and flags.steps not in (STEPS, len(timesteps)):
        warn("--steps is not applied: --timesteps gives the steps")
    if flags.refine_at is not None and not flags.refiner:
        warn("--refine-at is not applied: it needs --refiner")
    flags = flags.replace(steps=len(timesteps)) if timesteps else flags
    chosen = flags.scheduler or flags.karras or flags.spacing or timesteps or flags.solver == "euler"
    return resolve_shortcuts(flags, keeps_solver=bool(chosen))


def resolve_request(flags: Flags, request: Request, job: Job) -> Request:
    """Fills in a request's strength and, if it has no size, that of its --init-image or first --control-image."""
    seen = job.inputs.seen
    if (request.height or 0) % 8 or (request.width or 0) % 8:
        raise UserError("--height and --width must be multiples of 8")
    if flags.timesteps and request.steps != flags.steps:
        raise UserError("--timesteps gives the steps: remove the column `steps`, or leave out --timesteps")
    if len(request.control_image) != len(flags.controlnet):
        counts = f"{len(request.control_image)} for {len(flags.controlnet)}"
        raise UserError(f"give a --control-image for each --controlnet, not {counts}")
    if request.mask:
        img2img.check_mask(seen[request.mask], seen.get(request.init_image))
    if request.strength is None:
        request = request._replace(strength=default_strength(bool(request.mask)))
    followed = request.init_image or next(iter(request.control_image), None)
    if not followed or (request.height and request.width):
        return request
    height = request.height or max(seen[followed].height // 8, 1) * 8
    width = request.width or max(seen[followed].width // 8, 1) * 8
    check_own_size(height, width, "--init-image" if request.init_image else "--control-image")
    return request._replace(height=height, width=width)


@contextlib.contextmanager
def load(flags: Flags) -> Iterator[list[SDXLPipeline]]:
    """Yields the model's pipeline and, if there is one, the refiner's."""
    how = flags.pick(f"{SCHEDULE_FLAGS} {MODE_FLAGS} device dtype compile no_cuda_graph ranks_per_picture")
    how |= {"hashed": True}
    own = flags.pick(f"{MODEL_FLAGS} engine runtime")
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(SDXLPipeline.from_pretrained(flags.model, **how, **own))]
        if flags.refiner:
            pipes.append(stack.enter_context(SDXLPipeline.from_pretrained(flags.refiner, vae=pipes[0].vae, **how)))
            pipes[1].scheduler = schedules.for_refiner(pipes[0].scheduler, pipes[1].scheduler)
        for pipe in pipes:
            pipe.set_progress_bar_config(disable=True)  # the job counts pictures
        yield pipes


def resolve_job(flags: Flags, pipes: list[SDXLPipeline], job: Job) -> None:
    """Gives the job what only the model knows: its own size, and the metadata that identifies it."""
    pipe = pipes[0]
    job.requests = [r._replace(height=r.height or pipe.native, width=r.width or pipe.native) for r in job.requests]
    texts = {text for request in job.requests for text in (request.prompt, request.negative_prompt or "")}
    used = {word for text in texts for word in pipe.embeddings.split(text)[1::2]}
    if unused := sorted(set(pipe.embeddings.words) - used):
        warn(f"no prompt has the word of the embedding {', '.join(unused)}, so it is not applied")
    least_guidance = min(request.guidance for request in job.requests)
    bands = pipe.bands(pipe.is_guided(least_guidance) and not flags.guidance_interval)
    if flags.compress_kv and bands == 1:
        warn("--compress-kv is not applied: these ranks make no bands")
    job.resolve(
        model_hash=combine(digest for each in pipes for digest in each.hashes.values())[:16],
        dtype=dtype_name(pipe.dtype),
        runtime=flags.runtime if flags.engine else None,
        sampler=schedules.sampler_name(pipe.scheduler),
        ranks=pipe.team.size,
        bands=bands if flags.sync != "exact" or flags.parallelism != "patch" else None,
        naive_bands=bands if flags.parallelism == "naive_patch" else None,  # their number changes the picture
    )


def arguments(flags: Flags, batch: Sequence[Request], read: Callable[[Path], Image.Image]) -> dict[str, Any]:
    """Returns the arguments of the pipeline's call for a batch."""
    first = batch[0]
    controls = [read(path) for path in first.control_image]
    size = whole_numbers(flags, "first_pass_size", "x", 2)
    return flags.pick(f"{CALL_FLAGS} second_pass_steps") | {
        "prompt": [request.prompt for request in batch],
        "seed": [request.seed for request in batch],
        "negative_prompt": first.negative_prompt,
        "height": first.height,
        "width": first.width,
        "num_inference_steps": first.steps,
        "timesteps": whole_numbers(flags, "timesteps", ","),
        "guidance_scale": first.guidance,
        "forecast": first.forecast,
        "image": first.init_image and read(first.init_image),
        "strength": first.strength if first.init_image or flags.two_pass else None,
        "mask_image": first.mask and read(first.mask),
        "control_image": controls[0] if len(controls) == 1 else controls or None,
        "first_pass_size": size and (size[1], size[0]),
        "denoising_end": (REFINE_AT if flags.refine_at is None else flags.refine_at) if flags.refiner else None,
        "output_type": "latent",
    }


def for_refiner(call: dict[str, Any], latents: torch.Tensor) -> dict[str, Any]:
    """Returns the arguments with which the refiner takes over from `latents`, with no shortcut and no ControlNet."""
    same = "prompt negative_prompt height width num_inference_steps timesteps guidance_scale prompt_weights output_type"
    same += " guidance_rescale clip_skip"
    return {name: call[name] for name in same.split()} | {
        "seed": [seed + REFINER_SEEDS for seed in call["seed"]],
        "latents": latents,
        "denoising_start": call["denoising_end"],
        "image": call["image"] if call["mask_image"] else None,
        "mask_image": call["mask_image"],
    }


def draw(flags: Flags, pipes: list[SDXLPipeline], job: Job, world: ranks.World) -> None:
    """Checks that every batch can be drawn, and then draws the job's missing pictures."""
    pipe = pipes[0]
    reading = Reading(flags.prompt_weights, pipe.embeddings)
    windows = functools.cache(functools.partial(count_windows, pipe.stock, reading=reading))

    def kind_of(number: int) -> tuple[Request, int]:
        """Returns what a batch must share. That includes its text windows, since padding would change a picture."""
        request = job.request(number)
        negative = request.negative_prompt if pipe.is_guided(request.guidance) else None
        return request._replace(prompt="", seed=0), windows(request.prompt, negative)

    def draw_batch(_: int, batch: list[Request], on_step: Callable[[], object]) -> list[Image.Image]:
        call = arguments(flags, batch, job.inputs.read)
        latents = pipe(**call, on_step=on_step).latents
        for refiner in pipes[1:]:
            latents = refiner(**for_refiner(call, latents), on_step=on_step).latents
        pixels = pipe.decode(latents)
        if call["mask_image"]:
            pixels = img2img.paste(pixels[:, :, None], call["image"], call["mask_image"])[:, :, 0]
        return [to_pil(picture) for picture in pixels]

    kinds = group_by(job.missing, kind_of)
    rounds = plan_rounds([(numbers, flags.batch) for numbers in kinds.values()], world.size, [pipe.team.size])
    distinct_batches = {(len(batch), kind_of(batch[0])): batch for each in rounds for batch in each.batches}
    for (_, (_, count)), numbers in distinct_batches.items():  # no request may stop the job halfway
        batch = [job.request(number) for number in numbers]
        with naming(batch[0]):
            for call, size in pipe.passes(Call.read(arguments(flags, batch, lambda _: Image.new("RGB", (8, 8))))):
                pipe.check(len(batch), *size, pipe.is_guided(call.guidance_scale), count)
                pipe.plan_steps(call)
    job.draw(rounds, draw_batch)


def memory_cures(flags: Flags) -> dict[str, bool]:
    """Returns the ways to take less memory on a GPU, and whether each is still open."""
    return {
        "try --batch 1": flags.batch > 1,
        "decode in half precision with --vae madebyollin/sdxl-vae-fp16-fix": not flags.vae,
        "add --no-cuda-graph": not flags.no_cuda_graph,
        "spread the picture over more GPUs with torchrun": not flags.engine,
        "lower --height and --width": True,
    }


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    slurm.take_ranks()
    flags = resolve_flags(make_parser().parse(argv))
    requests = read_requests(flags)
    check_guidance(flags, requests, lambda request: request.guidance > 1, "it needs a --guidance above 1")
    if flags.strength is not None and not (flags.two_pass or any(request.init_image for request in requests)):
        warn("--strength is not applied: it needs --init-image or --two-pass")
    recorded_flags = f"{MODEL_FLAGS} {SCHEDULE_FLAGS} {MODE_FLAGS} {CALL_FLAGS} {OTHER_FLAGS}"
    with ranks.launch(flags.device) as world, open_job("sample_sdxl.py", flags, requests, recorded_flags) as job:
        dtype = dtype_name(pick_dtype(flags.dtype, world.device, half=torch.float16))
        ranks.announce(world.device, "the engine's precision" if flags.engine else dtype)
        take_up(flags)
        flags = flags.replace(compile=flags.compile and can_compile(world.device))
        for i, request in enumerate(requests):
            with naming(request):
                job.requests[i] = resolve_request(flags, request, job)
        with memory_advice(memory_cures(flags)), load(flags) as pipes:
            resolve_job(flags, pipes, job)
            draw(flags, pipes, job, world)


if __name__ == "__main__":
    main()
