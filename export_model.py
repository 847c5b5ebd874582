"""Writes a run, a checkpoint or a model with its LoRAs as a folder that plain diffusers loads.

    python export_model.py --model run --out my-model
    python export_model.py --model run/checkpoints/step_000004000 --dtype fp16 --out my-model
    python export_model.py --model black-forest-labs/FLUX.1-dev --lora lora/lora.safetensors:0.8 --out merged

The folder's README.md is its model card, with the code that draws a picture. docs/export.md has the details.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from common import cli


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="exported", dtype_help="of the files; auto is bf16")
    cli.add_model_flags(parser.add_argument_group("model").add_argument)
    return parser


cli.check_flags_first(__name__, make_parser)

import torch

from common.cli import Flags
from common.console import log, warn
from common.errors import UserError
from common.export.cards import write_card
from common.export.diffusers import Exported, write_parts, write_transformers
from common.files import atomic_folder, sweep
from common.models.key_names import shapes_of
from common.models.load import load_text_encoder, open_model
from common.runtime import locks, ranks
from common.runtime.devices import DTYPES

TRANSFORMER = "transformer"


def check_model(flags: Flags, dtype: torch.dtype) -> Exported:
    """Opens the model, and refuses it if its parts don't fit or diffusers can't express it."""
    model = open_model(flags.model, lora=flags.lora, **flags.pick("transformer text_encoder vae vae_config t5 clip"))
    family, weights, config = model.family, model.weights, model.config
    with torch.device("meta"):
        weights.check_fits(shapes_of(family.build(config)))
    family.exported_config(config)
    weights.merger.check_clip(bool(config.pooled_dim))
    if flags.other_encoders:
        model.spec = model.spec.replace(vae_digest=None)
    vae = model.load_vae()
    if not flags.other_encoders:
        model.check_encoders(
            load_text_encoder(model.spec, bool(config.pooled_dim), torch.device("cpu"), torch.bfloat16)
        )
    return Exported(model, vae, dtype, *family.exported_classes(model.spec))


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yields a draft of `out`, which must be new or empty, and keeps other exports out meanwhile."""
    is_new = not out.exists()
    if out.is_file():
        raise UserError(f"{out} is not empty: choose another --out")
    lock = out.resolve() / ".export.lock"
    try:
        with locks.hold(lock, out):
            sweep(out / TRANSFORMER)
            if any(path.name not in (lock.name, "lost+found") for path in out.iterdir()):
                raise UserError(f"{out} is not empty: choose another --out")
            with atomic_folder(out, last=TRANSFORMER) as draft:
                yield draft
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # it is empty only after a failure
                lock.parent.rmdir()


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    flags = make_parser().parse(argv)
    precision = "bf16" if flags.dtype == "auto" else flags.dtype
    out = Path(flags.out).absolute()
    if flags.device == "cuda":
        warn("--device is not applied: an export needs no GPU")
    with new_folder(out) as draft:
        ranks.announce(torch.device("cpu"), precision)
        exported = check_model(flags, DTYPES[precision])
        write_transformers(draft, exported)
        write_parts(draft, exported)
        write_card(draft, out.name, exported)
    log(f"the model is in {out}, in {precision}: its README.md shows how to load it")


if __name__ == "__main__":
    main()
