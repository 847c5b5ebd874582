"""Loading SDXL with its VAE, LinFusion and LoRAs, and choosing a scheduler."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..errors import UserError, loading, require
from ..models import hub
from ..models.vae_files import config_to_borrow, load_autoencoder, safe_dtype
from ..runtime.hashes import hash_tensors
from .linfusion import DEFAULT_LINFUSION, apply_linfusion
from .unet import check_unet

DEFAULT_SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "ddim": ("DDIMScheduler", {"clip_sample": False}),
    "dpmpp_2m": ("DPMSolverMultistepScheduler", {"algorithm_type": "dpmsolver++", "solver_order": 2}),
    "unipc": ("UniPCMultistepScheduler", {}),
}
A1111_NAMES = {"EulerDiscrete": "Euler", "EulerAncestralDiscrete": "Euler a"}
A1111_NAMES |= {"DPMSolverMultistep": "DPM++ 2M", "UniPCMultistep": "UniPC"}


def add_flags(add: Any) -> None:
    """The flags that change an SDXL model, for the sampler and the engine builder."""
    add("--config", metavar="NAME|DIR", help="configs and tokenizers for a single-file checkpoint; SDXL's by default")
    add("--vae", metavar="NAME|DIR", help="another VAE, such as madebyollin/sdxl-vae-fp16-fix")
    add("--lora", action="append", default=[], metavar="PATH[:SCALE]", help="repeat it for more")
    add("--linfusion", nargs="?", const=DEFAULT_LINFUSION, metavar="NAME|DIR", help="linear attention, for 2K and up")


def _split_scale(lora: str) -> tuple[str, float]:
    path, _, scale = lora.rpartition(":")
    if not path or Path(lora).exists():
        return lora, 1.0
    try:
        if math.isfinite(float(scale)):
            return path, float(scale)
    except ValueError:
        pass
    raise UserError(f"--lora {lora}: write the scale as a number, such as {path}:0.8")


def _load_stock(name: str, config: str | None, dtype: torch.dtype, parts: dict[str, Any]) -> Any:
    from diffusers import StableDiffusionXLPipeline as Stock
    from diffusers.utils.logging import disable_progress_bar
    from huggingface_hub.utils import are_progress_bars_disabled

    if are_progress_bars_disabled():  # diffusers has a switch of its own
        disable_progress_bar()
    options = {"dtype": dtype, "add_watermarker": False, **parts}
    if Path(name).is_file() or name.lower().endswith((".safetensors", ".ckpt")):
        if not (Path(name).is_file() and name.lower().endswith(".safetensors")):
            raise UserError(f"'{name}' is not a .safetensors file: check the path, or convert the checkpoint")
        return Stock.from_single_file(name, config=config, **options)
    halved = dtype != torch.float32  # fp16 files halve the download
    return hub.either_variant(lambda variant: Stock.from_pretrained(name, variant=variant, **options), halved)


def _load_vae(vae: str, name: str, config: str | None, dtype: torch.dtype) -> Any:
    """The VAE `vae`, with the normalisation that the model `name` was trained on."""
    from diffusers.loaders import single_file_utils

    served = name
    if Path(name).is_file():  # its configs are where diffusers looks for those of its other parts
        state = single_file_utils.load_single_file_checkpoint(name)
        served = config or single_file_utils.fetch_diffusers_config(state)["pretrained_model_name_or_path"]
    return load_autoencoder(vae, dtype, config_to_borrow(vae, served))


def load_sdxl(
    name: str = DEFAULT_SDXL,
    dtype: torch.dtype = torch.float32,
    *,
    config: str | None = None,
    vae: str | None = None,
    lora: Sequence[str] = (),
    linfusion: str | None = None,
    hashes: dict[str, str] | None = None,
) -> Any:
    """The stock diffusers pipeline on the CPU, with LinFusion applied and LoRAs merged into its weights.

    hashes: if given, receives what identifies the "unet", the "vae" and the "text" encoders.
    """
    loras = [_split_scale(text) for text in lora]
    if loras:
        require("peft")
    with loading("SDXL model", name):
        parts = {"vae": _load_vae(str(vae), str(name), config, dtype)} if vae else {}
        pipe = _load_stock(str(name), config, dtype, parts)
    check_unet(pipe.unet)
    unet = pipe.unet.config
    sizes = unet.projection_class_embeddings_input_dim - pipe.text_encoder_2.config.projection_dim
    if sizes != 6 * unet.addition_time_embed_dim:
        raise UserError(f"'{name}' is conditioned like the refiner: use a text-to-image SDXL model")
    if pipe.vae.config.get("latent_channels") != unet.in_channels:
        raise UserError(
            f"the VAE '{vae or name}' does not have SDXL's {unet.in_channels} latent channels: use one that does"
        )
    pipe.vae.to(safe_dtype(pipe.vae.config, dtype))
    if linfusion:
        apply_linfusion(pipe.unet, linfusion)
    names, scales = [f"lora{i}" for i in range(len(loras))], [scale for _, scale in loras]
    for adapter, (path, _) in zip(names, loras):
        with loading("LoRA", path):
            file = {"weight_name": Path(path).name} if Path(path).is_file() else {}
            pipe.load_lora_weights(str(Path(path).parent) if file else path, adapter_name=adapter, **file)
        if not any(adapter in adapters for adapters in pipe.get_list_adapters().values()):
            raise UserError(f"the LoRA '{path}' matches no layer of this model: use one made for SDXL")
    if hashes is not None:  # before the merge, whose rounding differs between machines
        hashes |= {"unet": hash_tensors(pipe.unet.state_dict(), scales), "vae": hash_tensors(pipe.vae.state_dict())}
        encoders = torch.nn.ModuleList(filter(None, (pipe.text_encoder, pipe.text_encoder_2)))
        hashes["text"] = hash_tensors(encoders.state_dict(), scales)
    if loras:
        pipe.set_adapters(names, scales)
        pipe.fuse_lora(adapter_names=names)
        pipe.unload_lora_weights()
    for model in (pipe.unet, pipe.vae):
        model.eval().requires_grad_(False)
    return pipe


def choose_scheduler(own: Any, name: str | None, karras: bool) -> Any:
    """`name` or the model's own scheduler, on the model's noise schedule."""
    import diffusers

    if name is not None and name not in SCHEDULERS:
        raise UserError(f"the scheduler must be one of {', '.join(SCHEDULERS)}, not {name!r}")
    kind, settings = (getattr(diffusers, SCHEDULERS[name][0]), SCHEDULERS[name][1]) if name else (type(own), {})
    if karras and "use_karras_sigmas" not in kind._get_init_keys(kind):
        raise UserError(f"{kind.__name__} has no Karras sigmas: use --scheduler euler, dpmpp_2m or unipc")
    return kind.from_config(own.config, **settings, **({"use_karras_sigmas": True} if karras else {}))


def sampler_name(scheduler: Any) -> str:
    """As A1111 calls it, where it has a name there."""
    kind = type(scheduler).__name__.removesuffix("Scheduler")
    return A1111_NAMES.get(kind, kind) + (" Karras" if scheduler.config.get("use_karras_sigmas") else "")


def adds_noise(scheduler: Any) -> bool:
    """Whether each step draws fresh noise."""
    name = f"{type(scheduler).__name__} {scheduler.config.get('algorithm_type')}".lower()
    return any(word in name for word in ("ancestral", "sde", "ddpm", "lcm", "tcd"))
