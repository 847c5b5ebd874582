"""Draws pictures with SDXL, each one spread over all the ranks.

    python sample_sdxl.py --prompt "a lighthouse at dusk" --compile
    torchrun --nproc-per-node 2 sample_sdxl.py --prompt "a lighthouse at dusk"        # one guidance branch each
    torchrun --nproc-per-node 8 sample_sdxl.py --prompt "a harbour" --height 2160 --width 3840 --two-pass

Leaves 00000.png, ... docs/sdxl.md says which mode to choose.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps

from common import cli
from common.console import log
from common.errors import UserError
from common.media.pictures import Unusable, open_picture
from common.pixels import save_png
from common.runtime import ranks, slurm
from common.sampling import prompts
from common.sdxl import files as sdxl_files
from common.sdxl.denoiser import CHOICES
from common.sdxl.files import DEFAULT_SDXL, SCHEDULERS
from common.sdxl.pipeline import SDXLPipeline
from common.sdxl.text import count_windows

MODEL_FLAGS = ("config", "vae", "lora", "linfusion", "scheduler", "karras")
MODE_FLAGS = ("parallelism", "sync", "warmup_steps", "split_scheme", "cache_interval")
MAX_OWN_PIXELS = 8192 * 8192  # of a picture whose size --init-image sets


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
    add("--karras", action="store_true", help="Karras sigmas, for euler and dpmpp_2m")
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


def read_image(path: Path) -> Image.Image:
    try:
        return ImageOps.exif_transpose(open_picture(path)[0])
    except (Unusable, OSError) as error:
        raise UserError(f"cannot use --init-image {path} ({error})") from error


def choose_size(flags: Flags, image: Image.Image | None) -> tuple[int | None, int | None]:
    """(height, width); None for the model's own."""
    if (flags.height or 0) % 8 or (flags.width or 0) % 8:
        raise UserError("--height and --width must be multiples of 8")
    if image is None:
        return flags.height, flags.width
    height = flags.height or max(image.height // 8, 1) * 8
    width = flags.width or max(image.width // 8, 1) * 8
    too_large = height * width > MAX_OWN_PIXELS or max(height, width) > prompts.MAX_SIDE
    if too_large and not (flags.height and flags.width):
        limit = f"{MAX_OWN_PIXELS / 1e6:.0f} megapixels or {prompts.MAX_SIDE:,} a side"
        raise UserError(f"--init-image makes a picture of {width}x{height}, over {limit}: give --height and --width")
    return height, width


def batches(pipe: SDXLPipeline, texts: Sequence[str], negative: str | None, size: int) -> Iterator[range]:
    """Runs of pictures whose prompts need as many text windows: padding a short prompt would change its picture."""
    windows = {text: count_windows(pipe.stock, text, negative) for text in set(texts)}
    for _, run in itertools.groupby(range(len(texts)), key=lambda i: windows[texts[i]]):
        numbers = list(run)
        yield from (range(i, min(i + size, numbers[-1] + 1)) for i in numbers[::size])


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    slurm.take_ranks()
    flags = Flags(**vars(make_parser().parse_args(argv)))
    texts = prompts.read_prompts(flags)
    image = read_image(flags.init_image) if flags.init_image else None
    height, width = choose_size(flags, image)
    chosen = {name: getattr(flags, name) for name in (*MODEL_FLAGS, *MODE_FLAGS, "dtype", "compile")}

    with (
        ranks.launch(flags.device),
        prompts.own_output(flags, len(texts)) as out,
        SDXLPipeline.from_pretrained(
            flags.model,
            device=flags.device,
            split_batch=not flags.no_split_batch,
            cuda_graph=not flags.no_cuda_graph,
            engine=flags.engine,
            runtime=flags.runtime,
            **chosen,
        ) as pipe,
        ThreadPoolExecutor(1) as writer,  # a PNG is compressed while the next picture is drawn
    ):
        names = ("model", "negative_prompt", "steps", "guidance", "two_pass", "strength")
        notes = chosen | {name: getattr(flags, name) for name in names} | {"ranks": pipe.world.size}

        def save(numbers: range, images: list[Image.Image], seconds: float) -> None:
            for i, picture in zip(numbers, images):
                save_png(path := out / f"{i:05d}.png", picture, {"prompt": texts[i], "seed": flags.seed + i} | notes)
                log(f"{path}: {seconds:.2f} s")

        saving: Future[None] | None = None
        for numbers in batches(pipe, texts, flags.negative_prompt, flags.batch):
            began = time.perf_counter()
            images = pipe(
                [texts[i] for i in numbers],
                negative_prompt=flags.negative_prompt,
                height=height,
                width=width,
                num_inference_steps=flags.steps,
                guidance_scale=flags.guidance,
                seed=flags.seed + numbers[0],
                image=image,
                strength=flags.strength,
                two_pass=flags.two_pass,
            ).images
            if saving:
                saving.result()
            if pipe.world.rank == 0:
                saving = writer.submit(save, numbers, images, (time.perf_counter() - began) / len(numbers))
        if saving:
            saving.result()


if __name__ == "__main__":
    main()
