"""Downloads all that a job will need from the Hugging Face hub, for a cluster whose nodes have no network.

    python fetch_models.py --model black-forest-labs/FLUX.1-dev --lora OWNER/NAME
    python fetch_models.py --model black-forest-labs/FLUX.1-dev --transformer flux1-dev-fp8.safetensors
    python fetch_models.py --model stabilityai/stable-diffusion-xl-base-1.0 --also diffusers/controlnet-canny-sdxl-1.0
    python fetch_models.py --also facebook/dinov2-small       # and prep's default VAE and encoders

Give it the job's own model flags, with train_dit.py's --init as --model. The files go into the hub's cache, in HF_HOME.
docs/hub.md has the details.
"""

from collections.abc import Sequence
from pathlib import Path

from common import cli
from common.defaults import DEFAULT_T5, DEFAULT_VAE


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out=None)
    add = parser.add_argument
    cli.add_model_flags(add, required=False)
    add("--also", nargs="+", action="extend", default=[], metavar="NAME", help="DINOv2, ControlNets, a refiner, ...")
    return parser


cli.check_flags_first(__name__, make_parser)

from common.cli import Flags
from common.console import log
from common.errors import UserError
from common.models import hub
from common.models.adapter_files import find_files, path_of
from common.models.load import fetch_encoders, open_model, single_files
from common.models.spec import ModelSpec
from common.models.stored import peek
from common.models.vae_files import locate_vae
from common.sdxl.load import configs_of
from common.sdxl.lora import PREFIXES


def fetch(name: str) -> None:
    """Fetches a pipeline, a model or a file, in fp16 if it has that, as a GPU loads it."""
    remote = hub.split(name)
    files = hub.repository(remote[0]).files if remote and not remote[1] else []
    if "model_index.json" in files:
        hub.locate_pipeline(name, prefer_fp16=True)
    elif "config.json" in files or (remote and remote[1] and not hub.is_weights_file(name)):
        hub.locate(name, prefer_fp16=True)
    elif remote:
        find_files(name, PREFIXES)


def is_sdxl(name: str) -> bool:
    if hub.is_repository(name):
        return "unet/config.json" in hub.repository(name).files
    if hub.is_weights_file(name):
        return any(".input_blocks." in key for key in peek(name) or ())
    return Path(name, "unet").is_dir()


def fetch_sdxl(flags: Flags) -> None:
    name = hub.locate(flags.model) if hub.is_weights_file(flags.model) else flags.model
    hub.locate_pipeline(configs_of(name, None), weights=not Path(name).is_file(), prefer_fp16=True)
    if flags.vae:
        locate_vae(flags.vae, weights=True)


def fetch_defaults(flags: Flags) -> None:
    """Fetches the VAE and the encoders of a DiT that is trained from scratch."""
    given = {name: value for name, value in flags.pick("t5 clip").items() if value}
    files = single_files(None, flags.text_encoder, given)
    spec = ModelSpec(t5=DEFAULT_T5).with_flags(**given, **files)
    fetch_encoders(spec)
    locate_vae(flags.vae or DEFAULT_VAE, weights=True)
    if flags.vae_config:
        locate_vae(flags.vae_config, weights=False)


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    flags = make_parser().parse(argv)
    if flags.transformer and not flags.model:
        raise UserError("--transformer needs --model, which gives its config")
    if not flags.model:
        fetch_defaults(flags)
    elif is_sdxl(flags.model):
        fetch_sdxl(flags)
    else:
        open_model(flags.model, **flags.pick("lora transformer text_encoder vae vae_config t5 clip")).fetch()
    for name in [*map(path_of, flags.lora), *flags.also]:
        fetch(name)
    for name, commit in (hub.commits() or {}).items():
        log(f"{name} is in {hub.repository(name).root.parent.parent}, at commit {commit:.12}")
    log("all is fetched: run the job with the same HF_HOME, and with HF_HUB_OFFLINE=1")


if __name__ == "__main__":
    main()
