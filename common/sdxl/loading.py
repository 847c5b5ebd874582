"""`from_pretrained`'s keyword arguments, the script's flags and diffusers' own, and the model that they give."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .. import cli
from ..errors import UserError
from ..files import read_json
from ..models.adapter_files import split_scale
from ..models.notices import relayed
from ..models.vae import VAE
from ..runtime.devices import dtype_name, pick_dtype
from ..runtime.hashes import hash_tensors
from ..trt.engines import Engine, engine_dtype, load_engine
from .call import INSTEAD, Call
from .controlnet import load_controlnet
from .denoiser import Options
from .files import HUB_OPTIONS, hash_before_own_merge, load_sdxl
from .schedules import MULTISTEP, choose_scheduler

COMPONENTS = ("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")
FOR_DIFFUSERS = (*HUB_OPTIONS, *COMPONENTS, "variant", "use_safetensors", "low_cpu_mem_usage")
FOR_DIFFUSERS += ("force_zeros_for_empty_prompt",)  # type: ignore[assignment]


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
class Model:
    stock: Any
    engines: dict[str, Engine]
    controlnets: list[Any]
    control_scales: list[float]
    hashes: dict[str, str]


def listed(value: Any) -> list[Any]:
    """One, several, or diffusers' MultiControlNetModel."""
    value = getattr(value, "nets", value)
    return list(value) if isinstance(value, list | tuple | torch.nn.ModuleList) else [value]


def sort_arguments(name: str | Path, arguments: Mapping[str, Any]) -> tuple[Sources, Options]:
    given = {key: value for key, value in arguments.items() if value is not None or key in COMPONENTS}
    if "torch_dtype" in given:
        given["dtype"] = given.pop("torch_dtype")
    for flag in ("no_split_batch", "no_cuda_graph"):
        if given.pop(flag, False):
            given[flag.removeprefix("no_")] = False
    if given.get("engine") and given.get("runtime") == "onnx":
        given["cuda_graph"] = False  # it runs on the host
    if given.get("add_watermarker") is False:
        del given["add_watermarker"]

    def take(names: Any) -> dict[str, Any]:
        return {key: given.pop(key) for key in list(given) if key in names}

    options = Options(**take({each.name for each in dataclasses.fields(Options)}))
    for_diffusers = take(FOR_DIFFUSERS)
    link = r"https://(?:huggingface|hf)\.co/([^/]+/[^/]+)/(?:blob|resolve)/main/"  # as from_single_file is given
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


def _load_engines(sources: Sources, model: Model, parts: dict[str, Any], device: torch.device, flags: Any) -> None:
    folder = Path(sources.engine or "")
    hashes = dict(model.hashes)
    record = folder / "unet.json"
    if parts["lora"] and record.is_file() and read_json(record).get("source_hash") != hashes["unet"]:
        unet = model.stock.unet
        hashes["unet"] = hash_before_own_merge(unet, sources.name, unet.dtype, **parts) or hashes["unet"]
    for part in ("unet", "vae"):
        model.engines[part] = load_engine(folder, part, sources.runtime, device, hashes[part], flags)


@relayed()
def load_model(sources: Sources, device: torch.device) -> Model:
    vae = sources.vae.model if isinstance(sources.vae, VAE) else sources.vae  # another pipeline's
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

    model = Model(stock, {}, [], [], hashes)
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
