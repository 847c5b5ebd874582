"""Draws pictures or clips with a DiT from train_dit.py, and draws or edits pictures with JoyAI-Image.

    python sample_dit.py --model run/model --prompt "a red fox in snow"
    python sample_dit.py --model jdopensource/JoyAI-Image-Edit-Diffusers --image fox.jpg --prompt "make it summer"
    torchrun --nproc-per-node 8 sample_dit.py --model run/model --prompts prompts.txt    # prompts over 8 GPUs
    torchrun --nproc-per-node 8 sample_dit.py --model big --prompt "a fox" --shard       # weights over 8 GPUs
    python sample_dit.py --model run/model --prompt "a fox" --engine engines             # after build_trt.py

Leaves 00000.png, ... (.mp4 for clips) and a labelled sheet.png. docs/sample-dit.md has the details.
"""

import argparse
import collections
import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from common import cli
from common.console import log, progress, warn
from common.errors import UserError, require
from common.media.pictures import read_picture
from common.models import joyai
from common.models.dit import DiT
from common.models.dit_files import Weights, read_settings, sharding
from common.pixels import contact_sheet, save_mp4, save_png, to_pil
from common.runtime import ranks
from common.runtime.graphs import Graphed, default_capture, prepare_compiler
from common.sampling import prompts
from common.sampling.pipeline import DiTPipeline, length_class, load_pipeline
from common.trt.engines import Engine, engine_dtype, load_engine

SHEET_PICTURES = 64
BATCH = 8
BATCH_VALUES = 2**26  # tokens times width in a default batch: about 4.5 GiB of activations in bf16


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="samples")
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, metavar="NAME|DIR", help="a model or pipeline folder, a weights file, or a hub name")
    add("--config", metavar="PRESET|CONFIG.json", help="for weights that have no config.json beside them")
    for name in ("vae", "t5", "clip"):
        add(f"--{name}", metavar="NAME|DIR", help="if the model doesn't name its own, or it has moved")
    add("--vae-config", metavar="NAME|DIR", help="the model that a bare --vae file is for, if not this one")
    add("--t5-len", type=cli.number(int, 2, 8192), help="tokens kept of a prompt; as in training by default")
    add("--shift", type=cli.number(float, 0.01), help="sigma shift; as in training by default")
    add = parser.add_argument_group("editing").add_argument
    add("--image", type=Path, action="append", default=[], metavar="FILE", help="a reference; repeat it for Edit-Plus")
    add = parser.add_argument_group("memory").add_argument
    add("--cpu-offload", action="store_true", help="keep the weights in host memory: the 16B model on a 24 GB GPU")
    add("--shard", action="store_true", help="spread the weights over the ranks, for a model too large for one GPU")
    add("--hsdp-shard-dim", type=cli.positive, help="--shard over this many ranks, such as a node, and replicate")
    for part, words in (("dit", "the DiT"), ("text", "the text encoder"), ("vae", "the VAE")):
        add(f"--{part}-dtype", choices=list(cli.DTYPES), help=f"the precision of {words}; --dtype by default")
    add = parser.add_argument_group("clips").add_argument
    add("--frames", type=cli.number(int, 1, 1024), help="above 1 makes MP4s; as in training by default")
    add("--fps", type=cli.number(float, 0.01, 1000), help="playback rate; as in training, or 16")
    prompts.add_flags(parser, steps=30, guidance=4.0, batch=None)
    return parser


def is_sharded(args: argparse.Namespace) -> bool:
    return bool(args.shard or args.hsdp_shard_dim)


def open_engine(args: argparse.Namespace, world: ranks.World) -> Engine:
    for flag in ("shard", "hsdp_shard_dim", "cpu_offload", "compile", "image"):
        if getattr(args, flag):
            raise UserError(f"--engine runs the model as it was built: leave out --{flag.replace('_', '-')}")
    flags = cli.as_flags({"dit": args.model, "config": args.config, "vae": args.vae, "vae_config": args.vae_config})
    weights = Weights(args.model)
    engine_dtype(args.engine, "dit", args.runtime, args.dit_dtype or args.dtype, flags)
    digest = weights.digest(weights.config(args.config))
    return load_engine(args.engine, "dit", args.runtime, world.device, digest, flags)


def load(args: argparse.Namespace, world: ranks.World) -> DiTPipeline:
    engine = open_engine(args, world) if args.engine else None
    dit_dtype = cli.pick_dtype(args.dit_dtype or args.dtype, world.device)
    pipeline = load_pipeline(
        args.model,
        args.config,
        device=world.device,
        dit_dtype=dit_dtype,
        vae_dtype=cli.pick_dtype(args.vae_dtype or args.dtype, world.device),
        text_dtype=cli.pick_dtype(args.text_dtype or args.dtype, world.device),
        shard=sharding(world.device, dit_dtype, args.hsdp_shard_dim, args.cpu_offload) if is_sharded(args) else None,
        dit=engine,
        cpu_offload=args.cpu_offload,
        **{name: getattr(args, name) for name in ("vae", "vae_config", "t5", "t5_len", "clip", "shift")},
    )
    if args.compile and isinstance(pipeline.dit, DiT):
        prepare_compiler()
        for block in pipeline.dit.double_blocks:
            block.compile(fullgraph=True, dynamic=False)
    return pipeline


def read_references(args: argparse.Namespace) -> list[Image.Image]:
    """Before the model is loaded, which takes minutes."""
    if args.image:
        joyai.is_plus(read_settings(args.model).editing, len(args.image))
    for flag in ("frames", "t5_len"):
        if args.image and (getattr(args, flag) or 1) > 1:
            raise UserError(f"--{flag.replace('_', '-')} does not apply to an edit: leave it out")
    return [read_picture(path) for path in args.image]


def check_prompts(pipeline: DiTPipeline, texts: Sequence[str]) -> None:
    tokenizer = pipeline.text_encoder.tokenizer
    truncated = unknown = 0
    for start in range(0, len(texts), 1024):
        tokens = tokenizer(texts[start : start + 1024], trim=True)
        truncated, unknown = truncated + tokens.truncated, unknown + tokens.unknown
    if truncated:
        warn(f"{truncated} prompts are cut to {tokenizer.length} tokens: shorten them, or raise --t5-len")
    if unknown:
        warn(f"{unknown} prompts hold characters that the text encoder does not know")


def count_tokens(pipeline: DiTPipeline, texts: Sequence[str]) -> dict[str, int]:
    distinct, lengths = list(set(texts)), []
    for start in range(0, len(distinct), 1024):
        lengths += pipeline.text_encoder.tokenizer.lengths(distinct[start : start + 1024])
    return dict(zip(distinct, lengths))


def default_batch(pipeline: DiTPipeline, shape: Sequence[int], pictures: Sequence[Image.Image], text: int) -> int:
    """A very large picture fills a GPU alone, and more of them would only take its memory."""
    if not isinstance(pipeline.dit, DiT):
        return BATCH
    frames, height, width = shape
    pixels = (1 + (frames - 1) // pipeline.vae.temporal) * height * width
    pixels += sum(picture.height * picture.width for picture in pipeline.fit_references(pictures, shape))
    tokens = pixels // pipeline.vae.spatial**2 // math.prod(pipeline.dit.config.patch_size) + text
    return min(max(BATCH_VALUES // (tokens * pipeline.dit.config.hidden_size), 1), BATCH)


def plan_rounds(lengths: Sequence[int], size: int) -> list[list[int]]:
    """Picture numbers in rounds of up to `size`, so that no short prompt is padded to a long one's length."""
    classes = collections.defaultdict(list)
    for number, length in enumerate(lengths):
        classes[length_class(length)].append(number)
    return [numbers[start : start + size] for numbers in classes.values() for start in range(0, len(numbers), size)]


def write_sheet(out: Path, texts: Sequence[str]) -> None:
    tiles = []
    for i in range(min(len(texts), SHEET_PICTURES)):
        with Image.open(out / f"{i:05d}.png") as image:
            image.thumbnail((256, 256))
            tiles.append(image.copy())
    save_png(out / "sheet.png", contact_sheet(tiles, texts))


def draw_pictures(
    args: argparse.Namespace,
    pipeline: DiTPipeline,
    texts: Sequence[str],
    shape: Sequence[int],
    world: ranks.World,
    pictures: Sequence[Image.Image] = (),
) -> None:
    """Draws and saves every `world.size`-th picture of each round."""
    frames, height, width = shape
    tokens = count_tokens(pipeline, [*texts, args.negative_prompt or ""])
    batch = args.batch or default_batch(pipeline, shape, pictures, max(tokens.values()))
    rounds = plan_rounds([tokens[text] for text in texts], batch * world.size)
    if isinstance(pipeline.dit, Engine):
        text_len = pipeline.padded_length(max(tokens.values()))
        for size in {len(numbers[world.rank :: world.size]) for numbers in rounds} - {0}:
            pipeline.dit.admit(batch=size, frames=frames, height=height, width=width, text_len=text_len)
    # FSDP's gathers and ONNX Runtime's host calls can't be captured.
    graphs = not (
        args.no_cuda_graph or is_sharded(args) or args.cpu_offload or (args.engine and args.runtime == "onnx")
    )
    pipeline.dit = graphed = Graphed(pipeline.dit, default_capture(world.device, graphs))
    notes = {name: getattr(args, name) for name in ("model", "negative_prompt", "steps", "guidance")}
    notes["shift"] = pipeline.settings.shift
    if args.image:
        notes["images"] = [str(path) for path in args.image]

    with contextlib.closing(graphed), progress(total=len(rounds) * args.steps, unit="step") as bar:
        for numbers in rounds:
            mine = numbers[world.rank :: world.size]
            if not mine and not is_sharded(args):
                continue
            drawn = mine or numbers[:1]  # with --shard, an idle rank still has to hand out its weights
            words, seeds = [texts[i] for i in drawn], [args.seed + i for i in drawn]
            pixels = pipeline(
                words, seeds, shape, args.steps, args.guidance, args.negative_prompt, bar.update, pictures
            )
            for i, clip in zip(mine, pixels):  # (3, T, H, W)
                path, about = Path(args.out) / f"{i:05d}", {"prompt": texts[i], "seed": args.seed + i} | notes
                if frames == 1:
                    save_png(path.with_suffix(".png"), to_pil(clip[:, 0]), about)
                else:
                    save_mp4(path.with_suffix(".mp4"), clip, args.fps or pipeline.settings.fps or 16, about)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = make_parser().parse_args(argv)
    texts = prompts.read_prompts(args)
    out = prompts.claim_output(args, len(texts))
    pictures = read_references(args)
    with ranks.launch(args.device) as world:
        pipeline = load(args, world)
        shape = pipeline.choose_shape(pictures, args.frames, args.height, args.width)
        if clips := shape[0] > 1:
            require("av")
        if not pictures:  # an edit's prompt is not cut
            check_prompts(pipeline, list({*texts, args.negative_prompt or ""}))
        ranks.barrier()  # every rank has seen --out empty
        draw_pictures(args, pipeline, texts, shape, world, pictures)
        ranks.barrier()
        if world.rank == 0 and not clips:
            write_sheet(out, texts)
        log(f"{len(texts)} {'clips' if clips else 'pictures'} in {out}")


if __name__ == "__main__":
    main()
