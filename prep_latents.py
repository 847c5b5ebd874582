"""Encodes captioned pictures or videos into latent shards for train_dit.py.

    python prep_latents.py --src photos/ --out latents
    python prep_latents.py --src photos/ --model jdopensource/JoyAI-Image-Edit-Diffusers --size 1024
    python prep_latents.py --src animals/ --caption 'a photo of a {folder}' --out latents
    python prep_latents.py --src after/ --references before/ --model Qwen/Qwen-Image-Edit-2511 --size 1024
    python prep_latents.py --src clips/ --model Wan-AI/Wan2.2-I2V-A14B-Diffusers --frames 33 --fps 16 --size 480
    python prep_latents.py --src 'data/part-{000..099}.tar' --size 512 --buckets --out latents
    torchrun --nproc-per-node 8 prep_latents.py --out latents        # CC12M from the hub, on 8 GPUs
    python prep_latents.py --start 0 --end 50 --out latents          # one job of an array

Run the same command again to finish an interrupted job, or to take in new files. docs/prep.md has the details.
"""

import argparse
import contextlib
import string
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from PIL import ImageColor

from common import cli
from common.defaults import (
    CAPTION_FIELDS,
    DEFAULT_CLIP,
    DEFAULT_DINO,
    DEFAULT_SOURCE,
    DEFAULT_T5,
    DEFAULT_VAE,
    MAX_FRAMES,
)


def colour(text: str) -> list[int]:
    return list(ImageColor.getrgb(text)[:3])


def template(text: str) -> str:
    try:
        for _, name, style, conversion in string.Formatter().parse(text):
            if name not in (None, "folder", "name", "caption") or style or conversion:
                raise ValueError(f"{{{name}}} is not {{folder}}, {{name}} or {{caption}}")
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}; a brace that is text is written twice") from error
    return text


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="latents")
    add = parser.add_argument_group("sources").add_argument
    kinds = "folders, tars, zips, parquet files, patterns, hf://datasets/..."
    add("--src", nargs="+", action=cli.Accumulate, default=[DEFAULT_SOURCE], metavar="PATH", help=kinds)
    add("--start", type=cli.count, default=0, help="first source shard; it also numbers the output")
    add("--end", type=cli.count, help="stop before this source shard")
    add("--shard-size", type=cli.positive, default=4096, help="samples of a folder, zip or parquet file in a shard")
    add("--image-column", metavar="NAME", help="of a parquet file that has several with pictures")
    add("--tmp", type=Path, metavar="DIR", help="for downloads and unpacked archives; inside --out by default")
    add("--verify", action="store_true", help="compare the shards with their sources' bytes, and mend them")
    add = parser.add_argument_group("captions").add_argument
    add("--caption", type=template, metavar="TEMPLATE", help="for pictures without one: 'a {folder}', or {name}")
    add("--captions", type=Path, metavar="TABLE", help="a CSV, JSONL, JSON or parquet file of file names and captions")
    add("--caption-field", metavar="NAME", help=f"the field or column to use, in place of {', '.join(CAPTION_FIELDS)}")
    add("--first-line", action="store_const", const=True, help="take only the first line of each caption")
    add("--encoding", type=cli.encoding, metavar="NAME", help="of files that are not Unicode, such as cp1252 or gbk")
    add("--repeats", action=argparse.BooleanOptionalAction, help="read a folder 10_fox as kohya does; on by default")
    pairs = parser.add_argument_group("editing pairs, whose results are in --src")
    add = pairs.add_mutually_exclusive_group().add_argument
    add("--references", type=Path, metavar="DIR", help="the pictures before the edit, under the same names")
    add("--reference-field", metavar="NAME", help="the column of a table or parquet file that has them")
    add = parser.add_argument_group("pictures and clips").add_argument
    add("--size", type=cli.number(int, 1, 8192), nargs="+", default=[256], help="side of the square crop, or several")
    add("--mirror", action="store_true", help="add a mirrored copy of each picture")
    add("--pad", action="store_true", help="keep the whole picture, on --background, in place of the centre crop")
    add("--masks", action="store_true", help="a.mask.png, a_mask.png or a-masklabel.png weights the loss on a.jpg")
    add("--buckets", action="store_true", help="keep aspect ratios, in shapes of about size x size pixels")
    add("--min-size", type=cli.positive, help="skip pictures with a shorter side; a quarter of --size by default")
    add("--background", type=colour, default="white", help="what shows through transparency")
    add("--exact-decode", action="store_true", help="decode JPEGs and videos at full size, at under half the speed")
    add("--frames", type=cli.number(int, 1, MAX_FRAMES), default=1, help="frames in a clip; above 1 takes videos too")
    add("--fps", type=cli.number(float, 0.01, 1000), help="resample videos to this rate")
    add("--pad-clips", action="store_true", help="keep a video's last, short clip, filled by reflection")
    add = parser.add_argument_group("models").add_argument
    add("--model", metavar="NAME|DIR", help="the model to fine-tune; its VAE and encoders become the defaults below")
    cli.add_file_flags(add)
    add("--vae", default=DEFAULT_VAE, metavar="NAME|DIR|FILE|pixels", help="pixels stores RGB")
    add("--vae-config", metavar="NAME|DIR", help="the model that --vae is for: it sets the latents' scale")
    add("--t5", default=DEFAULT_T5, metavar="NAME|DIR", help="a T5, or a decoder model such as Qwen")
    add("--clip", default=DEFAULT_CLIP, metavar="NAME|DIR|none", help="for pooled conditioning")
    add("--dino", nargs="?", const=DEFAULT_DINO, metavar="NAME|DIR", help="store features that speed up training")
    add("--t5-len", type=cli.number(int, 2, 8192), default=32, help="tokens kept of a caption")
    add("--clip-len", type=cli.number(int, 2, 77), default=40, help="CLIP tokens kept of a caption")
    add = parser.add_argument_group("speed").add_argument
    add("--batch", type=cli.positive, help="frames encoded together; by default as many as take 5 to 8 GiB")
    add("--prefetch", type=cli.number(int, 0, 256), default=2, help="source shards fetched ahead")
    add("--workers", type=cli.number(int, 1, 512), help="decoding processes; by default a rank's cores, up to 16")
    return parser


cli.check_flags_first(__name__, make_parser)

from common.cli import Flags
from common.console import log, warn
from common.errors import UserError, memory_advice, require
from common.models import hub
from common.models.families import text_family
from common.models.load import open_model
from common.models.migrations import former_defaults
from common.models.spec import ModelSpec
from common.models.vae import VAE
from common.prep.batches import read_batches, start_workers
from common.prep.claims import Claims
from common.prep.decode import SampleDecoder, make_buckets
from common.prep.encode import LatentEncoder, encode_all, wanted_dtype
from common.prep.resume import ShardFolder, folder_settings
from common.runtime import ranks, slurm
from common.runtime.devices import dtype_name
from common.runtime.workers import prefetch
from common.sources.captions import CaptionRules
from common.sources.find import SourceShard, find_sources, local_folders
from common.sources.table_match import index_table
from common.sources.tables import EDIT_FIELDS


def parse_flags(argv: Sequence[str] | None) -> tuple[Flags, ModelSpec | None]:
    """Returns the flags and the spec of --model, over whose defaults they are then read a second time."""
    parser = make_parser()
    flags = parser.parse(argv)
    sizes = sorted(set(flags.size), reverse=True)
    derived = {"size": sizes[0], "sizes": sizes, "min_size": flags.min_size or max(sizes[0] // 4, 1), "template": None}
    derived |= {"pairs": bool(flags.references or flags.reference_field), "first_frame": False, "patch": 1}
    begun = folder_settings(Path(flags.out))
    hub.pin(begun.get("commits"))
    if not flags.model:
        if flags.transformer or flags.text_encoder:
            raise UserError("--transformer and --text-encoder need --model, which gives their configs")
        return flags.replace(**derived), None
    # Prep runs neither the transformer nor a text encoder, but an all-in-one checkpoint also brings its VAE.
    model = open_model(flags.model, **flags.pick("transformer text_encoder"))
    model.check_files()
    spec = model.recorded
    if begun.get("t5_len") == former_defaults(spec.text_family).get("t5_len", 0):
        spec = spec.replace(t5_len=begun["t5_len"])
    if not (spec.vae and spec.t5):
        raise UserError(f"'{flags.model}' does not record its VAE and text encoder: give --vae and --t5 instead")
    model.family.check_frames(flags.frames)
    parser.set_defaults(vae=model.spec.vae, t5=spec.t5, t5_len=spec.t5_len)
    parser.set_defaults(clip=spec.clip or "none", clip_len=spec.clip_len or flags.clip_len)
    flags = parser.parse(argv)
    derived |= {"template": spec.text_family, "vae_config": spec.with_flags(**flags.pick("vae vae_config")).vae_config}
    derived |= {
        "first_frame": spec.first_frame == "beside",
        "patch": 1 if model.family.is_dit else model.family.patch_side,
    }
    return flags.replace(**derived), spec


def check_other_vae(flags: Flags, model: ModelSpec, vae: VAE) -> None:
    """Compares --vae with the VAE of --model. Training would find a difference only after the whole pass."""
    if flags.vae == model.vae and model.vae_digest not in (None, vae.digest):
        model.load_vae()  # this reports that the VAE has been replaced
    is_spared = model.is_spared_by(model.replace(**flags.pick("vae vae_config")))
    if flags.vae == model.vae or hub.is_gone(str(model.vae)) or model.vae_digest == vae.digest or is_spared:
        return
    own = model.load_vae()
    if own.channels != vae.channels:
        raise UserError(f"--model takes {own.channels} latent channels and --vae gives {vae.channels}: leave out --vae")
    if not own.agrees_with(vae):
        warn(f"--vae gives other latents than '{model.vae}': a fine-tune has to learn them anew")


def make_decoder(flags: Flags, vae: VAE, rules: CaptionRules) -> SampleDecoder:
    align = vae.spatial * max(vae.patch, flags.patch)
    for size in flags.sizes:
        vae.latent_shape(1, size, size)
        if flags.buckets and size % align:
            raise UserError(f"--buckets needs a --size that is a multiple of {align}, not {size}")
    shapes, *smaller = (make_buckets(size, align) if flags.buckets else [(size, size)] for size in flags.sizes)
    red, green, blue = flags.background
    usual = (shapes, flags.min_size, flags.exact_decode, (red, green, blue), flags.frames, flags.fps, flags.pad_clips)
    return SampleDecoder(*usual, rules, smaller, flags.mirror, flags.pad, takes_stills=not flags.first_frame)


def describe(flags: Flags, vae: VAE, tiles: bool) -> dict[str, Any]:
    """Returns all the settings that decide the arrays. Later stages read the models' names from them."""
    settings = flags.pick("size buckets min_size background exact_decode frames fps pad_clips")
    settings |= flags.pick("caption_field t5_len clip_len template")
    settings |= {name: cli.model_name(given) for name, given in flags.pick("vae vae_config t5 clip dino").items()}
    settings |= {"pairs": True} if flags.pairs else {}
    settings |= {name: True for name in ("mirror", "pad", "masks") if getattr(flags, name)}
    settings |= {"first_frame": "beside"} if flags.first_frame else {}
    settings |= {"sizes": flags.sizes} if flags.sizes[1:] else {}
    settings |= {"tiles": True} if tiles else {}
    settings |= {"vae_digest": vae.digest} if vae.digest else {}
    commits = (folder_settings(Path(flags.out)) or {"commits": hub.commits()}).get("commits")
    settings |= {"commits": commits} if commits else {}
    return settings | {"spatial": vae.spatial, "temporal": vae.temporal, "patch": vae.patch}


def check_pairs(flags: Flags, model: ModelSpec | None) -> None:
    if flags.pairs and flags.frames > 1:
        raise UserError("editing pairs are pictures: leave out --frames")
    if flags.first_frame and flags.frames == 1:
        raise UserError(f"'{flags.model}' continues a first frame, and so learns only from clips: give --frames")
    if flags.frames > 1 and (flags.mirror or flags.masks or flags.sizes[1:]):
        raise UserError("--mirror, --masks and several sizes are for pictures: leave them out, or --frames")
    if flags.masks and (flags.pairs or len(local_folders(flags.src)) < len(flags.src)):
        raise UserError("--masks needs folders as --src, and no editing pairs")
    if flags.references and not flags.references.is_dir():
        raise UserError(f"--references {flags.references} is no folder")
    if flags.references and flags.references.resolve() in [folder.resolve() for folder in local_folders(flags.src)]:
        raise UserError("--references is --src itself: give the pictures before the edit, and --src those after it")
    if flags.pairs and model and not model.editing:
        raise UserError(f"'{flags.model}' can't learn from editing pairs: give a model that edits as --model")
    if model and model.editing and not flags.pairs and text_family(model).needs_reference(model):
        raise UserError(f"'{flags.model}' learns only from editing pairs: give --references or --reference-field")


def caption_rules(flags: Flags) -> CaptionRules:
    usual = EDIT_FIELDS if flags.pairs else CAPTION_FIELDS
    fields = (flags.caption_field,) if flags.caption_field else usual
    table = None
    if flags.captions:
        folders = local_folders(flags.src)
        table = index_table(flags.captions, Path(flags.out), fields, flags.encoding, folders, flags.reference_field)
    return CaptionRules(
        fields,
        flags.encoding,
        flags.caption,
        table,
        flags.repeats is not False,
        flags.image_column,
        flags.references and flags.references.absolute(),
        flags.reference_field,
        bool(flags.first_line),
        flags.masks,
    )


def caption_flags(flags: Flags) -> dict[str, Any]:
    """Returns the caption flags that were given. A table's content is covered by the sources' fingerprints."""
    given = flags.pick("caption caption_field encoding repeats image_column reference_field first_line")
    given["captions"] = flags.captions and "TABLE"
    return {name: value for name, value in given.items() if value is not None}


def log_rate(encoder: LatentEncoder, seconds: float) -> None:
    """Logs the samples and throughput of the whole job. All ranks call it."""
    encoded, kept = map(sum, zip(*ranks.gather((encoder.encoded, encoder.kept))))
    again = f", and kept the latents of {kept:,}" if kept else ""
    log(f"encoded {encoded:,} samples in {seconds:,.1f} s, {encoded / seconds:,.1f} a second{again}")


def choose_sources(flags: Flags, rules: CaptionRules) -> tuple[list[SourceShard], range]:
    """Returns all the source shards, and the numbers of those that this job makes."""
    chosen = slice(flags.start, flags.end)
    is_part = flags.start > 0 or flags.end is not None
    sources = find_sources(flags.src, Path(flags.out), flags.shard_size, rules, chosen if is_part else None)
    wanted = range(len(sources))[chosen]
    if not wanted:
        raise UserError(f"--start and --end select none of the {len(sources)} source shards, which count from 0")
    if flags.image_column and not any(".parquet" in source.name.lower() for source in sources):
        warn("--image-column is not applied: no source is a parquet file")
    gigabytes = sum(sources[i].size for i in wanted) / 1e9
    log(f"{len(wanted)} of {len(sources)} source shards, {gigabytes:,.2f} GB, from {' '.join(flags.src[:3])}")
    return sources, wanted


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    slurm.take_ranks()
    flags = make_parser().parse(argv)
    if flags.frames > 1:
        require("av")
    with (
        contextlib.closing(Claims(Path(flags.out), flags.tmp)) as claims,
        contextlib.closing(start_workers(flags)) as workers,
        ranks.launch(flags.device, timeout=timedelta(days=7)) as world,  # ranks may finish hours apart
    ):
        ranks.announce(world.device, dtype_name(wanted_dtype(flags, world.device)))
        flags, model = parse_flags(argv)  # within the ranks' group, where one rank asks the hub for all
        check_pairs(flags, model)
        rules = ranks.on_rank_zero(lambda: caption_rules(flags))
        sources, wanted = ranks.on_rank_zero(lambda: choose_sources(flags, rules))
        encoder = LatentEncoder(flags, world.device)
        flags = flags.replace(batch=encoder.batch)
        if model:
            check_other_vae(flags, model, encoder.vae)
        decoder = make_decoder(flags, encoder.vae, rules)
        settings = describe(flags, encoder.vae, encoder.tiles)
        folder = ShardFolder(Path(flags.out), settings, len(sources), flags.verify, caption_flags(flags))
        pending = ranks.on_rank_zero(lambda: folder.pending(sources, wanted, encoder.vae.channels))
        folder.beside_plain = ranks.on_rank_zero(lambda: folder.beside_plain)
        if len(pending) < len(wanted):
            log(f"{len(wanted) - len(pending)} are done already")

        def claim(index: int) -> bool:
            return claims.take(index, lambda index: folder.is_needed(index, sources[index]))

        began = time.perf_counter()
        mine = pending[world.rank :: world.size]
        while mine:
            batches = read_batches(flags, {i: sources[i] for i in mine}, decoder, world.device, workers, claim)
            with memory_advice({f"try --batch {encoder.batch // 2} or less": encoder.batch > 1, "lower --size": True}):
                encode_all(prefetch(batches, 1), encoder, folder, len(mine), claims.release)
            mine = claims.wait_for_others()
        ranks.barrier()
        seconds = time.perf_counter() - began
        ranks.on_rank_zero(lambda: folder.summarise(wanted, rules.table))
        log_rate(encoder, seconds)


if __name__ == "__main__":
    main()
