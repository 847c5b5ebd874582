"""Draws pictures or clips with a DiT from train_dit.py.

    python sample_dit.py --model run/model --prompt "a red fox in snow"
    torchrun --nproc-per-node 8 sample_dit.py --model run/model --prompts prompts.txt    # prompts over 8 GPUs
    torchrun --nproc-per-node 8 sample_dit.py --model big --prompt "a fox" --shard       # weights over 8 GPUs
    python sample_dit.py --model run/model --prompt "a fox" --engine engines             # after build_trt.py

Leaves 00000.png, ... (.mp4 for clips) and a labelled sheet.png. docs/sample-dit.md has the details.
"""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from common import cli, fsdp, prompts, ranks
from common.cli import UserError, log, warn
from common.dit import DiT
from common.dit_files import Weights
from common.dit_pipeline import DiTPipeline, load_pipeline
from common.engines import Engine, engine_dtype, load_engine
from common.graphs import Graphed, default_capture, prepare_compiler
from common.pictures import contact_sheet, save_png, to_pil
from common.video import save_mp4

SHEET_PICTURES = 64


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="samples")
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, metavar="DIR", help="a model folder, a .safetensors or .pt file, or a hub name")
    add("--config", metavar="PRESET|CONFIG.json", help="for weights that have no config.json beside them")
    for name in ("vae", "t5", "clip"):
        add(f"--{name}", metavar="NAME|DIR", help="if the model doesn't name its own, or it has moved")
    add("--t5-len", type=cli.number(int, 2, 8192), help="tokens kept of a prompt; as in training by default")
    add("--shift", type=cli.number(float, 0.01), help="sigma shift; as in training by default")
    add("--shard", action="store_true", help="spread the weights over the ranks, for a model too large for one GPU")
    add = parser.add_argument_group("clips").add_argument
    add("--frames", type=cli.number(int, 1, 1024), help="above 1 makes MP4s; as in training by default")
    add("--fps", type=cli.number(float, 0.01, 1000), help="playback rate; as in training, or 16")
    prompts.add_flags(parser, steps=30, guidance=4.0, batch=8)
    return parser


def load(args: argparse.Namespace, world: ranks.World) -> DiTPipeline:
    dtype, engine = cli.pick_dtype(args.dtype, world.device), None
    if args.engine:
        if args.shard or args.compile:
            raise UserError("--engine runs the model as it was built: leave out --shard and --compile")
        weights, flags = Weights(args.model), cli.as_flags({"dit": args.model, "config": args.config})
        engine_dtype(args.engine, "dit", args.runtime, args.dtype, flags)
        digest = weights.digest(weights.config(args.config))
        engine = load_engine(args.engine, "dit", args.runtime, world.device, digest, flags)

    def shard(model: DiT) -> None:
        fsdp.shard(model, model.double_blocks, fsdp.make_mesh(world), dtype)

    pipeline = load_pipeline(
        args.model,
        args.config,
        device=world.device,
        dit_dtype=dtype,
        vae_dtype=dtype,
        text_dtype=dtype,
        shard=shard if args.shard else None,
        dit=engine,
        **{name: getattr(args, name) for name in ("vae", "t5", "t5_len", "clip", "shift")},
    )
    if args.compile and isinstance(pipeline.dit, DiT):
        prepare_compiler()
        for block in pipeline.dit.double_blocks:
            block.compile(fullgraph=True, dynamic=False)
    return pipeline


def check_prompts(pipeline: DiTPipeline, texts: Sequence[str]) -> None:
    tokenizer = pipeline.text_encoder.tokenizer
    truncated = unknown = 0
    for start in range(0, len(texts), 1024):
        tokens = tokenizer(texts[start : start + 1024])
        truncated, unknown = truncated + tokens.truncated, unknown + tokens.unknown
    if truncated:
        warn(f"{truncated} prompts are cut to {tokenizer.length} tokens: shorten them, or raise --t5-len")
    if unknown:
        warn(f"{unknown} prompts hold characters that the text encoder does not know")


def write_sheet(out: Path, texts: Sequence[str]) -> None:
    tiles = []
    for i in range(min(len(texts), SHEET_PICTURES)):
        with Image.open(out / f"{i:05d}.png") as image:
            image.thumbnail((256, 256))
            tiles.append(image.copy())
    save_png(out / "sheet.png", contact_sheet(tiles, texts))


def draw_pictures(
    args: argparse.Namespace, pipeline: DiTPipeline, texts: Sequence[str], shape: Sequence[int], world: ranks.World
) -> None:
    """Draws and saves every `world.size`-th picture."""
    mine, (frames, height, width) = range(world.rank, len(texts), world.size), shape
    if isinstance(pipeline.dit, Engine):
        tokens = pipeline.text_encoder.tokenizer.length
        for batch in {min(args.batch, len(mine)), len(mine) % args.batch} - {0}:  # a full batch, and the last one
            pipeline.dit.admit(batch=batch, frames=frames, height=height, width=width, text_len=tokens)
    # FSDP's gathers and ONNX Runtime's host calls can't be captured.
    graphs = not (args.no_cuda_graph or args.shard or (args.engine and args.runtime == "onnx"))
    pipeline.dit = graphed = Graphed(pipeline.dit, default_capture(world.device, graphs))
    notes = {name: getattr(args, name) for name in ("model", "negative_prompt", "steps", "guidance")}
    notes["shift"] = pipeline.settings["shift"]

    starts = range(0, -(-len(texts) // world.size), args.batch)
    with contextlib.closing(graphed), cli.progress(total=len(starts) * args.steps, unit="step") as bar:
        for start in starts:
            numbers = mine[start : start + args.batch]
            if not numbers and not args.shard:
                break
            drawn = numbers or [0]  # with --shard, an idle rank still has to hand out its weights
            words, seeds, negative = [texts[i] for i in drawn], [args.seed + i for i in drawn], args.negative_prompt
            pixels = pipeline(words, seeds, shape, args.steps, args.guidance, negative or "", bar.update)
            for i, clip in zip(numbers, pixels):  # (3, T, H, W)
                path, about = Path(args.out) / f"{i:05d}", {"prompt": texts[i], "seed": args.seed + i} | notes
                if frames == 1:
                    save_png(path.with_suffix(".png"), to_pil(clip[:, 0]), about)
                else:
                    save_mp4(path.with_suffix(".mp4"), clip, args.fps or pipeline.settings["fps"] or 16, about)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = make_parser().parse_args(argv)
    texts = prompts.read_prompts(args)
    out = prompts.claim_output(args, len(texts))
    with ranks.launch(args.device) as world:
        pipeline = load(args, world)
        given = (args.frames, args.height, args.width)
        shape = [size or own for size, own in zip(given, pipeline.settings["shape"])]
        if clips := shape[0] > 1:
            cli.require("av")
        check_prompts(pipeline, list({*texts, args.negative_prompt or ""}))
        ranks.barrier()  # every rank has seen --out empty
        draw_pictures(args, pipeline, texts, shape, world)
        ranks.barrier()
        if world.rank == 0 and not clips:
            write_sheet(out, texts)
        log(f"{len(texts)} {'clips' if clips else 'pictures'} in {out}")


if __name__ == "__main__":
    main()
