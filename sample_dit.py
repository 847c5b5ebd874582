"""Draws pictures or clips with a DiT from train_dit.py, and draws or edits pictures with JoyAI-Image.

    python sample_dit.py --model run/model --prompt "a red fox in snow"
    python sample_dit.py --model jdopensource/JoyAI-Image-Edit-Diffusers --image fox.jpg --prompt "make it summer"
    torchrun --nproc-per-node 8 sample_dit.py --model run/model --prompts prompts.txt    # prompts over 8 GPUs
    torchrun --nproc-per-node 8 sample_dit.py --model big --prompt "a fox" --shard       # weights over 8 GPUs
    python sample_dit.py --model run/model --prompt "a fox" --engine engines             # after build_trt.py

Leaves 00000.png, ... (.mp4 for clips) and a labelled sheet.png. docs/sample-dit.md has the details.
"""

import collections
import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from common import cli
from common.compat.imports import keep_released_helpers
from common.console import log, progress, warn
from common.errors import UserError, require
from common.media.pictures import read_picture
from common.models import joyai
from common.models.dit import DiT
from common.models.dit_files import Weights, read_settings, sharding
from common.models.tokens import companion_folder
from common.pixels import contact_sheet, save_mp4, save_png, to_pil
from common.runtime import ranks, slurm
from common.runtime.graphs import Graphed, default_capture, prepare_compiler
from common.sampling import prompts
from common.sampling.pipeline import DiTPipeline, length_class, load_pipeline
from common.trt.engines import Engine, engine_dtype, load_engine

SHEET_PICTURES = 64
BATCH = 8
BATCH_VALUES = 2**26  # tokens times width in a default batch: about 4.5 GiB of activations in bf16


@dataclass(frozen=True)
class Flags(prompts.SamplerFlags):
    model: str
    config: str | None
    vae: str | None
    vae_config: str | None
    t5: str | None
    t5_len: int | None
    clip: str | None
    shift: float | None
    image: Sequence[Path]
    editing: str | None
    cpu_offload: bool
    shard: bool
    hsdp_shard_dim: int | None
    dit_dtype: str | None
    text_dtype: str | None
    vae_dtype: str | None
    frames: int | None
    fps: float | None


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
    add("--editing", choices=list(joyai.PIPELINES.values()), help="which model it is, if its layout doesn't say")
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


def is_sharded(flags: Flags) -> bool:
    return bool(flags.shard or flags.hsdp_shard_dim)


def open_engine(flags: Flags, folder: Path, world: ranks.World) -> Engine:
    for flag in ("shard", "hsdp_shard_dim", "cpu_offload", "compile", "image"):
        if getattr(flags, flag):
            raise UserError(f"--engine runs the model as it was built: leave out --{flag.replace('_', '-')}")
    source = cli.as_flags(
        {"dit": flags.model, "config": flags.config, "vae": flags.vae, "vae_config": flags.vae_config}
    )
    weights = Weights(flags.model)
    engine_dtype(folder, "dit", flags.runtime, flags.dit_dtype or flags.dtype, source)
    digest = weights.digest(weights.config(flags.config))
    return load_engine(folder, "dit", flags.runtime, world.device, digest, source)


def load(flags: Flags, world: ranks.World) -> DiTPipeline:
    engine = open_engine(flags, flags.engine, world) if flags.engine else None
    dit_dtype = cli.pick_dtype(flags.dit_dtype or flags.dtype, world.device)
    pipeline = load_pipeline(
        flags.model,
        flags.config,
        device=world.device,
        dit_dtype=dit_dtype,
        vae_dtype=cli.pick_dtype(flags.vae_dtype or flags.dtype, world.device),
        text_dtype=cli.pick_dtype(flags.text_dtype or flags.dtype, world.device),
        shard=sharding(world.device, dit_dtype, flags.hsdp_shard_dim, flags.cpu_offload) if is_sharded(flags) else None,
        dit=engine,
        cpu_offload=flags.cpu_offload,
        **{name: getattr(flags, name) for name in ("vae", "vae_config", "t5", "t5_len", "clip", "shift", "editing")},
    )
    if flags.compile and isinstance(pipeline.dit, DiT):
        prepare_compiler()
        for block in pipeline.dit.double_blocks:
            block.compile(fullgraph=True, dynamic=False)
    return pipeline


def read_references(flags: Flags) -> list[Image.Image]:
    """Before the model is loaded, which takes minutes."""
    if flags.image:
        settings = read_settings(flags.model).with_flags(t5=flags.t5, editing=flags.editing)
        joyai.is_plus(settings.editing, len(flags.image))
        companion_folder(str(settings.t5), "processor")
    for flag in ("frames", "t5_len"):
        if flags.image and (getattr(flags, flag) or 1) > 1:
            raise UserError(f"--{flag.replace('_', '-')} does not apply to an edit: leave it out")
    return [read_picture(path) for path in flags.image]


def check_prompts(pipeline: DiTPipeline, texts: Sequence[str]) -> None:
    tokenizer = pipeline.text_encoder.tokenizer
    truncated = unknown = 0
    for start in range(0, len(texts), 1024):
        tokens = tokenizer(texts[start : start + 1024], trim=True)
        truncated += tokens.truncated
        unknown += tokens.unknown
    if truncated:
        warn(f"{truncated} prompts are cut to {tokenizer.length} tokens: shorten them, or raise --t5-len")
    if unknown:
        warn(f"{unknown} prompts hold characters that the text encoder does not know")


def count_tokens(pipeline: DiTPipeline, texts: Sequence[str]) -> dict[str, int]:
    distinct = list(set(texts))
    lengths = []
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
    flags: Flags,
    pipeline: DiTPipeline,
    texts: Sequence[str],
    shape: Sequence[int],
    world: ranks.World,
    pictures: Sequence[Image.Image] = (),
) -> None:
    """Draws and saves every `world.size`-th picture of each round."""
    frames, height, width = shape
    tokens = count_tokens(pipeline, [*texts, flags.negative_prompt or ""])
    batch = flags.batch or default_batch(pipeline, shape, pictures, max(tokens.values()))
    rounds = plan_rounds([tokens[text] for text in texts], batch * world.size)
    if isinstance(pipeline.dit, Engine):
        text_len = pipeline.padded_length(max(tokens.values()))
        for size in {len(numbers[world.rank :: world.size]) for numbers in rounds} - {0}:
            pipeline.dit.admit(batch=size, frames=frames, height=height, width=width, text_len=text_len)
    # FSDP's gathers and ONNX Runtime's host calls can't be captured.
    graphs = not (
        flags.no_cuda_graph or is_sharded(flags) or flags.cpu_offload or (flags.engine and flags.runtime == "onnx")
    )
    pipeline.dit = graphed = Graphed(pipeline.dit, default_capture(world.device, graphs))
    notes = {name: getattr(flags, name) for name in ("model", "negative_prompt", "steps", "guidance")}
    notes["shift"] = pipeline.settings.shift
    if flags.image:
        notes["images"] = [str(path) for path in flags.image]

    with contextlib.closing(graphed), progress(total=len(rounds) * flags.steps, unit="step") as bar:
        for numbers in rounds:
            mine = numbers[world.rank :: world.size]
            if not mine and not is_sharded(flags):
                continue
            drawn = mine or numbers[:1]  # with --shard, an idle rank still has to hand out its weights
            words = [texts[i] for i in drawn]
            seeds = [flags.seed + i for i in drawn]
            pixels = pipeline(
                words, seeds, shape, flags.steps, flags.guidance, flags.negative_prompt, bar.update, pictures
            )
            for i, clip in zip(mine, pixels):  # (3, T, H, W)
                path = Path(flags.out) / f"{i:05d}"
                about = {"prompt": texts[i], "seed": flags.seed + i} | notes
                if frames == 1:
                    save_png(path.with_suffix(".png"), to_pil(clip[:, 0]), about)
                else:
                    save_mp4(path.with_suffix(".mp4"), clip, flags.fps or pipeline.settings.fps or 16, about)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    slurm.take_ranks()
    flags = Flags(**vars(make_parser().parse_args(argv)))
    texts = prompts.read_prompts(flags)
    pictures = read_references(flags)
    with ranks.launch(flags.device) as world, prompts.own_output(flags, len(texts)) as out:
        pipeline = load(flags, world)
        shape = pipeline.choose_shape(pictures, flags.frames, flags.height, flags.width)
        clips = shape[0] > 1
        if clips:
            require("av")
        elif flags.fps:
            warn("--fps is not applied: it needs --frames above 1")
        if not pictures:  # an edit's prompt is not cut
            check_prompts(pipeline, list({*texts, flags.negative_prompt or ""}))
        draw_pictures(flags, pipeline, texts, shape, world, pictures)
        ranks.barrier()
        if world.rank == 0 and not clips:
            write_sheet(out, texts)
        log(f"{len(texts)} {'clips' if clips else 'pictures'} in {out}")


if __name__ == "__main__":
    main()
else:
    keep_released_helpers("sample_dit", globals())
