"""Reading a VAE from a folder, a pipeline, the hub or a bare file, with the config that gives its latents meaning."""

import re
from pathlib import Path
from typing import Any

import torch

from ..console import log, relayed, warn
from ..errors import UserError, loading, one_line
from ..files import read_json
from . import hub
from .key_names import VAE_PREFIXES
from .tensor_files import open_tensors
from .tokens import ORIGINAL_ENCODER

CLASSES = (
    "AutoencoderKL",
    "AutoencoderTiny",
    "AutoencoderDC",
    "AutoencoderKLWan",
    "AutoencoderKLQwenImage",
    "AutoencoderKLFlux2",
)
NORMALISATION = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")
# Tiny works on latents that are normalised already, and FLUX.2's statistics are among its weights.
SELF_NORMALISED = ("AutoencoderTiny", "AutoencoderKLFlux2")
WAN_FILE = "vae/Wan2.1_VAE.pth"
WAN_KEY = "decoder.middle.0.residual.0.gamma"  # in Wan's own spelling, not in diffusers'
WAN_22_LAYER = r"(\w+)\.(down|up)samples\.(\d)\.\2samples\.(\d)\."
WAN_RESNET = {"shortcut": "conv_shortcut", "residual.0": "norm1", "residual.2": "conv1"}
WAN_RESNET |= {"residual.3": "norm2", "residual.6": "conv2"}


def locate_vae(name: str, weights: bool) -> str:
    """Returns the local folder or file of a VAE, which may be a pipeline's. A file is fetched in any case."""
    if hub.is_repository(name) and hub.has_part(name, ORIGINAL_ENCODER):
        name = f"{name}/{WAN_FILE}"
    elif hub.is_repository(name) and hub.has_part(name, "vae"):
        name = f"{name}/vae"
    path = hub.locate(name, weights)
    return str(Path(path, WAN_FILE)) if Path(path, WAN_FILE).is_file() else path


def _read_file(path: str) -> dict[str, torch.Tensor]:
    """Returns a VAE's tensors, also from an all-in-one checkpoint."""
    if not Path(path).is_file():
        raise UserError(f"there is no VAE at '{path}'")
    file = open_tensors(Path(path))
    inner = {key.partition(".")[2]: key for key in file.shapes if key.startswith(VAE_PREFIXES)}
    if not inner and not any(re.match(r"decoder\.(conv|layers|\d)", key) for key in file.shapes):
        raise UserError(f"'{path}' holds no VAE: check which file is which")
    return {name: file.read(key) for name, key in (inner or {key: key for key in file.shapes}).items()}


def _folder_config(path: str) -> tuple[dict[str, Any], str | None]:
    """Returns the config of a VAE's or a pipeline's folder, and the subfolder that it is in."""
    from diffusers import AutoencoderKL

    try:
        return AutoencoderKL.load_config(path), None
    except OSError:
        return AutoencoderKL.load_config(path, subfolder="vae"), "vae"


def _file_config(path: str) -> dict[str, Any]:
    """Returns a bare file's config, or refuses to guess: SD 1.5's and SDXL's have the same shapes and other scales."""
    state = _read_file(path)
    beside = Path(path).with_name("config.json")
    if beside.is_file() and (config := read_json(beside)).get("_class_name") in CLASSES:
        return config
    if WAN_KEY in state and state["conv2.weight"].shape[0] == 16:  # Wan 2.1, whose statistics are the class's defaults
        return {"_class_name": "AutoencoderKLWan", "base_dim": state["encoder.conv1.weight"].shape[0]}
    cure = "give --vae-config the model that it is for, or put its config.json beside it"
    raise UserError(f"the file '{path}' does not say how its latents are scaled: {cure}")


def read_config(name: str) -> dict[str, Any]:
    """Returns the whole config of a VAE, of a pipeline's VAE, or in a JSON file."""
    import diffusers

    with loading("VAE", name, "--vae"):
        path = locate_vae(name, weights=False)
        config = _file_config(path) if hub.is_weights_file(path) else _folder_config(path)[0]
    # The config decides: a Tiny checkpoint loads into AutoencoderKL without an error, and without weights.
    kind = config.get("_class_name")
    if kind not in CLASSES:
        raise UserError(f"the VAE '{name}' is a {kind}: use one of {', '.join(CLASSES)}")
    with torch.device("meta"):
        defaults = getattr(diffusers, kind).from_config(config).config
    return dict(defaults) | config


def _normalisation(config: dict[str, Any]) -> dict[str, Any]:
    return {key: config.get(key) for key in NORMALISATION} | {"scaling_factor": config.get("scaling_factor", 1.0)}


def _channels(config: dict[str, Any]) -> int:
    return config.get("latent_channels") or config["z_dim"]


def config_to_borrow(name: str, served: str | None) -> str | None:
    """Returns `served`, a model or its VAE, if the VAE `name` needs its config to stand in for it, and else None."""
    if served in (None, name) or "pixels" in (name, served):
        return None
    try:
        theirs = read_config(str(served))
    except UserError:
        warn(f"the VAE of '{served}' can't be read, so '{name}' is not checked against its normalisation")
        return None
    if hub.is_weights_file(name):
        return served
    own = read_config(name)
    if {own["_class_name"], theirs["_class_name"]} & {*SELF_NORMALISED} or _channels(own) != _channels(theirs):
        return None
    if _normalisation(own) == _normalisation(theirs):
        return None
    log(f"the latents of '{name}' are normalised as '{served}' does it")
    return served


def _wan_22_name(key: str, config: dict[str, Any]) -> str:
    """Renames a layer in the nested blocks of Wan 2.2's VAE, which diffusers' converter does not know."""
    match: Any = re.match(WAN_22_LAYER, key)
    half, way, block, place = match.groups()
    is_resnet = int(place) < config["num_res_blocks"] + (way == "up")
    rest = re.sub(r"^(residual\.\d|shortcut)", lambda old: WAN_RESNET[old[0]], key[match.end() :])
    return f"{half}.{way}_blocks.{block}.{f'resnets.{place}' if is_resnet else f'{way}sampler'}.{rest}"


def _in_diffusers_names(state: dict[str, torch.Tensor], config: dict[str, Any]) -> dict[str, torch.Tensor]:
    from diffusers.loaders import single_file_utils

    if WAN_KEY in state:
        nested = {_wan_22_name(key, config): state.pop(key) for key in list(state) if re.match(WAN_22_LAYER, key)}
        return single_file_utils.convert_wan_vae_to_diffusers(state) | nested
    if not any("decoder.mid.block_1" in key for key in state):
        return state
    # FLUX.2 keeps two layers within the encoder and the decoder, and has the latents' statistics in `bn`.
    state = {re.sub(r"^(en|de)coder\.(?=(post_)?quant_conv)", "", key): value for key, value in state.items()}
    statistics = {key: value for key, value in state.items() if key.startswith("bn.")}
    return single_file_utils.convert_ldm_vae_checkpoint(state, config) | statistics


def _load_file(path: str, config: dict[str, Any]) -> Any:
    import diffusers

    kind, state = config["_class_name"], _read_file(path)
    with torch.device("meta"):
        model = getattr(diffusers, kind).from_config(config)
    try:
        model.load_state_dict(_in_diffusers_names(state, config), assign=True)
    except (KeyError, RuntimeError) as error:
        cure = "give the VAE that was made for this model"
        raise UserError(f"'{path}' does not fit the model's {kind}: {cure} [{one_line(error)}]") from error
    return model


def _load_folder(name: str, path: str, kind: str, dtype: torch.dtype) -> Any:
    import diffusers

    subfolder = _folder_config(path)[1]
    options = {"subfolder": subfolder, "dtype": dtype, "output_loading_info": True}
    load = getattr(diffusers, kind).from_pretrained
    files = list(Path(path, subfolder or "").glob("diffusion_pytorch_model*"))
    only_fp16 = bool(files) and all(".fp16" in file.name for file in files)  # diffusers would log an error first
    model, report = hub.either_variant(lambda variant: load(path, variant=variant, **options), only_fp16)
    if report["missing_keys"]:
        raise UserError(f"the VAE '{name}' lacks weights such as {sorted(report['missing_keys'])[0]}: fetch it again")
    return model


@relayed()
def load_autoencoder(name: str, dtype: torch.dtype, config: str | None = None) -> Any:
    """Loads the diffusers model in `name` or its `vae` folder, in fp32 if it would overflow in fp16.

    config: a model, a VAE or a JSON file. A bare file takes its whole config, and a folder its normalisation.
    """
    with loading("VAE", name, "--vae"):
        path = locate_vae(name, weights=False)
        if hub.is_weights_file(path):
            own = read_config(config or name)
            return torch.nn.Module.to(_load_file(path, own), safe_dtype(own, dtype))
        own = read_config(name)
        model = _load_folder(name, locate_vae(name, weights=True), own["_class_name"], safe_dtype(own, dtype))
    if config:
        theirs = read_config(config)
        if own["_class_name"] in SELF_NORMALISED or _channels(own) != _channels(theirs):
            raise UserError(f"the VAE '{name}' can't take the normalisation of '{config}': they are of other kinds")
        model.register_to_config(**_normalisation(theirs))
    return model


def safe_dtype(config: Any, dtype: torch.dtype) -> torch.dtype:
    """Returns fp32 in place of fp16 for a VAE that its config marks so, and for Wan's, whose makers run it in fp32."""
    marked = config.get("force_upcast") or config.get("_class_name") == "AutoencoderKLWan"
    return torch.float32 if dtype == torch.float16 and marked else dtype
