"""Loading SDXL with its UNet, VAE, LinFusion and LoRAs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..defaults import DEFAULT_SDXL
from ..errors import UserError, loading, require
from ..models import hub
from ..models.adapter_files import read_adapter, split_scale
from ..models.adapters import bind, merge
from ..models.notices import relayed
from ..models.vae_files import config_to_borrow, load_autoencoder, safe_dtype
from ..runtime.hashes import combine, hash_tensors
from .embeddings import Embeddings
from .linfusion import apply_linfusion
from .loras import PREFIXES, sdxl_layers
from .schedules import believe_file
from .unet import check_unet

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")


def _load_stock(name: str, config: str | None, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    from diffusers import StableDiffusionXLPipeline as Stock
    from diffusers.utils.logging import disable_progress_bar
    from huggingface_hub.utils import are_progress_bars_disabled

    if are_progress_bars_disabled():  # diffusers has a switch of its own
        disable_progress_bar()
    options = {"dtype": dtype, "add_watermarker": False, **options}
    variant = options.pop("variant", None)
    if Path(name).is_file() or name.lower().endswith((".safetensors", ".ckpt")):
        if not (Path(name).is_file() and name.lower().endswith(".safetensors")):
            raise UserError(f"'{name}' is not a .safetensors file: check the path, or convert the checkpoint")
        options.pop("use_safetensors", None)
        pipe = Stock.from_single_file(name, config=config, **options)
        believe_file(pipe, name)
        pipe.scheduler = options.get("scheduler", pipe.scheduler)
        return pipe
    if variant:
        return Stock.from_pretrained(name, variant=variant, **options)
    halved = dtype != torch.float32  # fp16 files halve the download
    return hub.either_variant(lambda variant: Stock.from_pretrained(name, variant=variant, **options), halved)


def _configs_of(name: str, config: str | None) -> str:
    """The folder or repository with the configs of the model's parts. A file's are where diffusers looks for them."""
    from diffusers.loaders import single_file_utils

    if not Path(name).is_file():
        return name
    state = single_file_utils.load_single_file_checkpoint(name)
    return config or single_file_utils.fetch_diffusers_config(state)["pretrained_model_name_or_path"]


def _load_unet(name: str, served: str, dtype: torch.dtype) -> Any:
    """A file takes its config from the model `served`."""
    from diffusers import UNet2DConditionModel as Stock

    with loading("UNet", name):
        path = hub.locate(name)
        if hub.is_weights_file(path):
            if not Path(path).is_file():
                raise UserError(f"there is no UNet at '{name}': give a folder, a file or a hub name")
            return Stock.from_single_file(path, config=served, subfolder="unet", dtype=dtype)
        options = {"dtype": dtype, "subfolder": "unet" if hub.has_part(path, "unet") else None}
        return hub.either_variant(lambda v: Stock.from_pretrained(path, variant=v, **options), dtype != torch.float32)


def _hashes(pipe: Any, loras: list[Any]) -> dict[str, str]:
    """Before the LoRAs are merged, whose rounding differs between machines."""
    encoders = torch.nn.ModuleList(filter(None, (pipe.text_encoder, pipe.text_encoder_2)))
    configs = (pipe.config, pipe.scheduler.config, pipe.vae.config)
    return {
        "unet": hash_tensors(pipe.unet.state_dict(), loras),
        "vae": hash_tensors(pipe.vae.state_dict()),
        "text": hash_tensors(encoders.state_dict()),
        "configs": combine([], [{key: value for key, value in c.items() if key[0] != "_"} for c in configs]),
    }


@relayed()
def load_sdxl(
    name: str = DEFAULT_SDXL,
    dtype: torch.dtype = torch.float32,
    *,
    config: str | None = None,
    vae: Any = None,
    lora: Sequence[str] = (),
    linfusion: str | None = None,
    hashes: dict[str, str] | None = None,
    unet: Any = None,
    options: Mapping[str, Any] | None = None,
    device: torch.device | str = "cpu",
) -> Any:
    """The stock diffusers pipeline, with LinFusion applied and LoRAs merged into its weights.

    Its `embeddings` are those that came with the LoRAs.
    vae, unet: a name or a model.
    hashes: if given, receives what identifies its parts; "unet" and "vae" do so to an engine.
    options: for diffusers' loader.
    device: where the UNet and the text encoders go, before the LoRAs are merged into them.
    """
    name = hub.locate(str(name)) if hub.is_weights_file(str(name)) and not Path(name).exists() else str(name)
    scaled = [(read_adapter(path, PREFIXES), scale) for path, scale in map(split_scale, map(str, lora))]
    with loading("SDXL model", name):
        if isinstance(vae, str | Path):  # with the normalisation that the model was trained on
            vae = load_autoencoder(str(vae), dtype, config_to_borrow(str(vae), _configs_of(name, config)))
        if isinstance(unet, str | Path):
            unet = _load_unet(str(unet), _configs_of(name, config), dtype)
        parts = {part: model for part, model in (("vae", vae), ("unet", unet)) if model is not None}
        pipe = _load_stock(name, config, dtype, {**(options or {}), **parts})
    check_unet(pipe.unet)
    if pipe.vae.config.get("latent_channels") != pipe.unet.config.out_channels:
        raise UserError(
            f"the VAE does not have SDXL's {pipe.unet.config.out_channels} latent channels: use one that does"
        )
    torch.nn.Module.to(pipe.vae, safe_dtype(pipe.vae.config, dtype))
    if linfusion:
        apply_linfusion(pipe.unet, linfusion)
    if hashes is not None:
        hashes |= _hashes(pipe, [(hash_tensors(adapter.tensors), adapter.factors, scale) for adapter, scale in scaled])
    pipe.embeddings = Embeddings(pipe)
    for model in filter(None, (pipe.unet, pipe.text_encoder, pipe.text_encoder_2)):
        model.to(device)
    layers = sdxl_layers(pipe) if scaled else {}
    merge((layer, update, scale) for adapter, scale in scaled for layer, update in bind(adapter, layers))
    for adapter, _ in scaled:
        pipe.embeddings.add_all(adapter.embeddings, adapter.name)
    for model in (pipe.unet, pipe.vae):
        model.eval().requires_grad_(False)
    return pipe


def hash_before_own_merge(merged: Any, name: str, dtype: torch.dtype, lora: Sequence[str], **parts: Any) -> str | None:
    """The "unet" hash of engines that were built while diffusers merged our LoRAs.

    None if its merge differs from `merged`, our UNet: such an engine has the wrong weights.
    """
    require("peft")
    pipe = load_sdxl(name, dtype, **parts)
    paths, scales = zip(*map(split_scale, lora))
    names = [f"lora{i}" for i in range(len(paths))]
    try:
        for adapter, path in zip(names, paths):
            file = {"weight_name": Path(path).name} if Path(path).is_file() else {}
            pipe.load_lora_weights(str(Path(path).parent) if file else path, adapter_name=adapter, **file)
    except Exception:  # then no engine was built from it
        return None
    found = hash_tensors(pipe.unet.state_dict(), scales)
    pipe.set_adapters(names, list(scales))
    pipe.fuse_lora(adapter_names=names)
    pipe.unload_lora_weights()
    ours = merged.state_dict()
    close = 4 * max(torch.finfo(dtype).eps, 1e-5)
    same = all((ours[key].float() - x).norm() <= close * x.float().norm() for key, x in pipe.unet.state_dict().items())
    return found if same else None
