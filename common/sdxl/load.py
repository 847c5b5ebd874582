"""Loading SDXL with its UNet, VAE, LinFusion and LoRAs, from the script's flags or `from_pretrained`'s arguments."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .. import cli
from ..console import relayed
from ..defaults import DEFAULT_SDXL
from ..errors import UserError, loading, require
from ..files import read_json
from ..models import hub
from ..models.adapter_files import read_adapter, split_scale
from ..models.adapters import bind, merge
from ..models.vae import VAE
from ..models.vae_files import config_to_borrow, load_autoencoder, safe_dtype
from ..runtime.devices import dtype_name, pick_dtype
from ..runtime.hashes import combine, hash_tensors
from ..trt.engine import Engine, engine_dtype, load_engine
from .call import INSTEAD, Call
from .controlnet import load_controlnet
from .denoiser import Options
from .embeddings import Embeddings
from .linfusion import apply_linfusion
from .lora import PREFIXES, sdxl_layers
from .schedules import MULTISTEP, apply_file_settings, choose_scheduler
from .unet import check_unet

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")

COMPONENTS = ("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")
FOR_DIFFUSERS: tuple[str, ...] = (*HUB_OPTIONS, *COMPONENTS, "variant", "use_safetensors", "low_cpu_mem_usage")
FOR_DIFFUSERS += ("force_zeros_for_empty_prompt",)


def _load_stock(name: str, config: str | None, dtype: torch.dtype, options: dict[str, Any]) -> Any:
    from diffusers import StableDiffusionXLPipeline as Stock
    from diffusers.utils.logging import disable_progress_bar
    from huggingface_hub.utils import are_progress_bars_disabled

    if are_progress_bars_disabled():  # diffusers has a switch of its own
        disable_progress_bar()
    options = {"dtype": dtype, "add_watermarker": False, **options}
    # With any of the hub's own options, fetching is left to diffusers.
    fetches = options.keys().isdisjoint((*HUB_OPTIONS, "variant", "use_safetensors"))
    variant = options.pop("variant", None)
    if Path(name).is_file() or name.lower().endswith((".safetensors", ".ckpt")):
        if not (Path(name).is_file() and name.lower().endswith(".safetensors")):
            raise UserError(f"'{name}' is not a .safetensors file: check the path, or convert the checkpoint")
        options.pop("use_safetensors", None)
        config = hub.locate_pipeline(configs_of(name, config), weights=False) if fetches else config
        pipe = Stock.from_single_file(name, config=config, **options)
        apply_file_settings(pipe, name)
        pipe.scheduler = options.get("scheduler", pipe.scheduler)
        return pipe
    if variant:
        return Stock.from_pretrained(name, variant=variant, **options)
    halved = dtype != torch.float32  # fp16 files halve the download
    name = hub.locate_pipeline(name, prefer_fp16=halved, given=options) if fetches else name
    return hub.either_variant(lambda variant: Stock.from_pretrained(name, variant=variant, **options), halved)


def configs_of(name: str, config: str | None) -> str:
    """Returns the folder or repository with the model's configs. A single file's are where diffusers looks for them."""
    from diffusers.loaders import single_file_utils

    if not Path(name).is_file():
        return name
    if config:
        return config
    state = single_file_utils.load_single_file_checkpoint(name)
    return single_file_utils.fetch_diffusers_config(state)["pretrained_model_name_or_path"]


def _load_unet(name: str, served: str, dtype: torch.dtype) -> Any:
    """Loads a UNet from a folder, a hub name or a single file, which takes its config from the model `served`."""
    from diffusers import UNet2DConditionModel as Stock

    with loading("UNet", name):
        part = f"{name}/unet" if hub.is_repository(name) and hub.has_part(name, "unet") else name
        path = hub.locate(part, prefer_fp16=dtype != torch.float32)
        if hub.is_weights_file(path):
            if not Path(path).is_file():
                raise UserError(f"there is no UNet at '{name}': give a folder, a file or a hub name")
            return Stock.from_single_file(
                path, config=hub.locate_pipeline(served, weights=False), subfolder="unet", dtype=dtype
            )
        options = {"dtype": dtype, "subfolder": "unet" if hub.has_part(path, "unet") else None}
        return hub.either_variant(lambda v: Stock.from_pretrained(path, variant=v, **options), dtype != torch.float32)


def _hashes(pipe: Any, loras: Sequence[object]) -> dict[str, str]:
    """Hashes the model's parts. Call it before the LoRAs are merged, whose rounding differs between machines."""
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
    """Loads the stock diffusers pipeline, with LinFusion applied and LoRAs merged into its weights.

    Its `embeddings` are those that came with the LoRAs.
    vae, unet: a name or a model.
    hashes: if given, receives a hash of each part. An engine is checked against those of "unet" and "vae".
    options: arguments for diffusers' loader.
    device: where the UNet and the text encoders go, before the LoRAs are merged into them.
    """
    name = hub.locate(str(name)) if hub.is_weights_file(str(name)) and not Path(name).exists() else str(name)
    scaled = [(read_adapter(path, PREFIXES), scale) for path, scale in map(split_scale, map(str, lora))]
    with loading("SDXL model", name):
        if isinstance(vae, str | Path):  # it takes the normalisation that the model was trained on
            vae = load_autoencoder(str(vae), dtype, config_to_borrow(str(vae), configs_of(name, config)))
        if isinstance(unet, str | Path):
            unet = _load_unet(str(unet), configs_of(name, config), dtype)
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
    """Returns the "unet" hash that an engine has if diffusers, and not our code, merged its LoRAs.

    Returns None if diffusers' merge differs from `merged`, our UNet, since such an engine has the wrong weights.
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


@dataclass(frozen=True, kw_only=True)
class Sources:
    """What the model is made of. A part may be a name or a diffusers object."""

    name: str
    dtype: str | torch.dtype = "auto"
    config: str | None = None
    unet: Any = None
    vae: Any = None
    lora: Sequence[str] = ()
    linfusion: str | None = None
    embedding: Sequence[str] = ()
    controlnet: Any = ()
    scheduler: Any = None
    solver: str | None = None
    karras: bool = False
    spacing: str | None = None
    prediction: str | None = None
    engine: Path | None = None
    runtime: str = "tensorrt"
    hashed: bool = False
    for_diffusers: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class SDXLModel:
    stock: Any
    engines: dict[str, Engine]
    controlnets: list[Any]
    control_scales: list[float]
    hashes: dict[str, str]


def listed(value: Any) -> list[Any]:
    """Returns one value, several, or the nets of diffusers' MultiControlNetModel, as a list."""
    value = getattr(value, "nets", value)
    return list(value) if isinstance(value, list | tuple | torch.nn.ModuleList) else [value]


def sort_arguments(name: str | Path, arguments: Mapping[str, Any]) -> tuple[Sources, Options]:
    """Sorts `from_pretrained`'s arguments into what to load and how to run it, and refuses the rest."""
    given = {key: value for key, value in arguments.items() if value is not None or key in COMPONENTS}
    if "torch_dtype" in given:
        given["dtype"] = given.pop("torch_dtype")
    for flag in ("no_split_batch", "no_cuda_graph"):
        if given.pop(flag, False):
            given[flag.removeprefix("no_")] = False
    if given.get("engine") and given.get("runtime") == "onnx":
        given["cuda_graph"] = False  # ONNX Runtime runs on the host
    if given.get("add_watermarker") is False:
        del given["add_watermarker"]

    def take(names: Collection[str]) -> dict[str, Any]:
        return {key: given.pop(key) for key in list(given) if key in names}

    options = Options(**take({each.name for each in dataclasses.fields(Options)}))
    for_diffusers = take(FOR_DIFFUSERS)
    link = r"https://(?:huggingface|hf)\.co/([^/]+/[^/]+)/(?:blob|resolve)/main/"  # from_single_file takes such links
    fields = take({each.name for each in dataclasses.fields(Sources)})
    sources = Sources(name=re.sub(link, r"\1/", str(name)), for_diffusers=for_diffusers, **fields)
    if given:
        of_calls = [key for key in given if key in INSTEAD or key in {each.name for each in dataclasses.fields(Call)}]
        hint = f": give {', '.join(of_calls)} to the call" if of_calls else ". docs/sdxl-python.md lists what is"
        raise UserError(f"not supported in from_pretrained: {', '.join(given)}{hint}")
    if sources.solver and sources.scheduler:
        raise UserError("--solver stands for a --scheduler: give one of the two")
    if sources.engine and (options.compile or options.cache_interval > 1 or sources.controlnet):
        raise UserError(
            "--engine runs the UNet as it was built: leave out --compile, --cache-interval and --controlnet"
        )
    return sources, options


def _load_engines(
    sources: Sources, model: SDXLModel, parts: dict[str, Any], device: torch.device, flags: list[str]
) -> None:
    folder = Path(sources.engine or "")
    hashes = dict(model.hashes)
    record = folder / "unet.json"
    if parts["lora"] and record.is_file() and read_json(record).get("source_hash") != hashes["unet"]:
        unet = model.stock.unet
        hashes["unet"] = hash_before_own_merge(unet, sources.name, unet.dtype, **parts) or hashes["unet"]
    for part in ("unet", "vae"):
        model.engines[part] = load_engine(folder, part, sources.runtime, device, hashes[part], flags)


@relayed()
def load_model(sources: Sources, device: torch.device) -> SDXLModel:
    vae = sources.vae.model if isinstance(sources.vae, VAE) else sources.vae  # unwrap another pipeline's VAE
    parts = {"config": sources.config, "unet": sources.unet, "vae": vae, "linfusion": sources.linfusion}
    parts["lora"] = [str(each) for each in listed(sources.lora)]
    named = {key: value for key, value in parts.items() if not isinstance(value, torch.nn.Module)}
    flags = cli.as_flags({"sdxl": sources.name, **named})
    dtype = sources.dtype if isinstance(sources.dtype, str) else dtype_name(sources.dtype)
    if sources.engine:
        dtype = engine_dtype(Path(sources.engine), "unet", sources.runtime, dtype, flags)
    precision = pick_dtype(dtype, device, half=torch.float16)

    hashes: dict[str, str] = {}
    wanted = hashes if sources.engine or sources.hashed else None
    home = "cpu" if sources.engine else device  # an engine holds the UNet's weights itself
    stock = load_sdxl(sources.name, precision, hashes=wanted, options=sources.for_diffusers, device=home, **parts)
    by_name = sources.scheduler is None or isinstance(sources.scheduler, str)
    own, name = (stock.scheduler, sources.scheduler) if by_name else (sources.scheduler, None)
    name = MULTISTEP if sources.solver == "multistep" else sources.solver or name
    if name or sources.karras or sources.spacing or sources.prediction:
        own = choose_scheduler(own, name, sources.karras, sources.spacing, sources.prediction)
    stock.scheduler = own
    for text in listed(sources.embedding):
        stock.embeddings.load_flag(str(text))

    model = SDXLModel(stock, {}, [], [], hashes)
    for net in listed(sources.controlnet):
        path, scale = split_scale(str(net), "--controlnet") if isinstance(net, str | Path) else (None, 1.0)
        model.controlnets.append(load_controlnet(path, precision) if path else net)
        model.control_scales.append(scale)
    if sources.hashed:
        vectors = {word + key: x for word, own in stock.embeddings.words.items() for key, x in own.items()}
        hashes["extras"] = hash_tensors(vectors, [hash_tensors(net.state_dict()) for net in model.controlnets])
    if sources.engine:
        _load_engines(sources, model, parts, device, flags)
    return model
