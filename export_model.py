"""Writes a run, a checkpoint or a model with its LoRAs as a folder that plain diffusers loads.

    python export_model.py --model run --out my-model
    python export_model.py --model run/checkpoints/step_000004000 --dtype fp16 --out my-model
    python export_model.py --model black-forest-labs/FLUX.1-dev --lora lora/lora.safetensors:0.8 --out merged

The folder's README.md is its model card, with the code that draws a picture. docs/export.md has the details.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from common import cli
from common.console import log, warn
from common.errors import UserError
from common.export.cards import write_card
from common.export.folders import Exported, check_expressible, write_parts, write_transformer
from common.files import atomic_folder, sweep
from common.models.descriptions import read_settings
from common.models.dit_files import Weights
from common.models.family import Request
from common.models.stock_family import choose_family
from common.runtime import locks, ranks

TRANSFORMER = "transformer"


@dataclass(frozen=True)
class Flags:
    out: str
    device: str
    dtype: str

    model: str
    lora: Sequence[str]
    vae: str | None
    vae_config: str | None
    t5: str | None
    clip: str | None
    other_encoders: bool

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == "auto" else self.dtype


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="exported", dtype_help="of the files; auto is bf16")
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, metavar="NAME|DIR", help="a run, a checkpoint, a pipeline or a hub name")
    add("--lora", action="append", default=[], metavar="PATH[:SCALE]", help="merged in; repeat it for more")
    for name in ("vae", "t5", "clip"):
        add(f"--{name}", metavar="NAME|DIR", help="if the model doesn't name its own, or it has moved")
    add("--vae-config", metavar="NAME|DIR", help="the model that a bare --vae file is for, if not this one")
    add("--other-encoders", action="store_true", help="take a --vae, --t5 or --clip that is not the model's own")
    return parser


def open_model(flags: Flags) -> Exported:
    family = choose_family(flags.model)
    weights = Weights(flags.model, flags.lora)  # first: it notices if training replaces the model from here on
    recorded = read_settings(flags.model)
    settings = recorded.with_flags(vae=flags.vae, vae_config=flags.vae_config, t5=flags.t5, clip=flags.clip)
    config = family.configure(Request(flags.model, None), None)
    if weights.family and not settings.scheduler:
        raise UserError(f"'{flags.model}' lacks its pipeline's files: give the whole folder, with model_index.json")
    if not (settings.vae and settings.t5):
        raise UserError(f"'{flags.model}' does not record its VAE and text encoder: give --vae and --t5")
    with torch.device("meta"):
        weights.check_fits(family.build(config))
    vae = settings.load_vae()
    settings = settings.measured(vae)
    settings.check_fits(config)
    if not flags.other_encoders:
        encoder = settings.load_text_encoder(bool(config.pooled_dim), torch.device("cpu"), torch.bfloat16)
        recorded.check_encoders(flags.model, settings, encoder)
    return Exported(weights, config, settings, vae, cli.DTYPES[flags.precision])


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
            if any(path.name != lock.name for path in out.iterdir()):
                raise UserError(f"{out} is not empty: choose another --out")
            with atomic_folder(out, last=TRANSFORMER) as draft:
                yield draft
    finally:
        if is_new:
            with contextlib.suppress(OSError):  # it is empty only after a failure
                lock.parent.rmdir()


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    flags = Flags(**vars(make_parser().parse_args(argv)))
    out = Path(flags.out).absolute()
    if flags.device == "cuda":
        warn("--device is not applied: an export needs no GPU")
    with new_folder(out) as draft:
        ranks.announce(torch.device("cpu"), flags.precision)
        model = open_model(flags)
        check_expressible(model)
        write_transformer(draft / TRANSFORMER, model)
        write_parts(draft, model)
        write_card(draft, out.name, model)
    log(f"the model is in {out}, in {flags.precision}: its README.md shows how to load it")


if __name__ == "__main__":
    main()
