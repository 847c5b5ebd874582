"""Reading a LoRA or one of its relatives, as kohya's scripts, LyCORIS, diffusers or PEFT saved it."""

import collections
import json
import math
import numbers
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from ..console import warn
from ..errors import UserError, loading
from ..files import read_json
from . import hub

LORA_FILE = "lora.safetensors"
LOCAL_RECORD = "lora.paths.json"  # in a run: its LoRAs' record, with the paths of this machine
PEFT_CONFIG, PEFT_PREFIX = "adapter_config.json", "base_model.model."
# The prefixes of the text encoders' layers: kohya's and OneTrainer's, diffusers', ComfyUI's and ai-toolkit's.
TEXT_PREFIX = r"lora_te\d?_|(text_encoder(_\d)?|text_encoders\.\w+\.transformer|lora_te)\."
# Maps the end of a key, after its layer's name, to our name for that part.
PARTS = {
    r"[._]lora(?:_linear_layer)?[._](?:down|A)(?:\.\w+)?\.weight": "down",
    r"[._]lora(?:_linear_layer)?[._](?:up|B)(?:\.\w+)?\.weight": "up",
    r"(?<=_lora[12])\.down\.weight": "down",  # XLabs numbers its two streams
    r"(?<=_lora[12])\.up\.weight": "up",
    r"\.lora_B(?:\.\w+)?\.bias": "up_bias",
    r"\.lora_mid\.weight": "mid",
    r"\.lora_embedding_A": "table_down",
    r"\.lora_embedding_B": "table_up",
    r"\.lora_magnitude_vector(?:\.\w+)*": "magnitude",
    r"(?:\.scale)?\.(?:diff|w_norm)": "diff",
    r"(?<=_norm)\.scale|\.set_weight": "whole",  # a trained weight that takes the place of the model's
    r"\.(?:diff_b|b_norm)": "diff_bias",
    r"\.(alpha|dora_scale|hada_(?:w[12]_[ab]|t[12])|lokr_(?:w[12](?:_[ab])?|t2))": None,  # these keep their names
}


@dataclass
class Update:
    """The tensors with which an adapter changes one layer."""

    parts: dict[str, Tensor] = field(default_factory=dict)
    factor: float | None = None  # alpha / rank, where a config gives it


@dataclass
class Adapter:
    name: str
    # The updates go by the file's own names for the layers.
    updates: dict[str, Update] = field(default_factory=lambda: collections.defaultdict(Update))
    embeddings: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # bundled ones, by word and then by encoder
    tensors: dict[str, Tensor] = field(default_factory=dict)  # all of the file's, for hashing
    expert: str | None = None  # what follows @ in its name

    @property
    def factors(self) -> list[float | None]:
        return [self.updates[name].factor for name in sorted(self.updates)]


def split_scale(text: str, flag: str = "--lora") -> tuple[str, float]:
    """Splits PATH[:SCALE] into the path and the scale, which is 1 by default."""
    path, _, scale = text.rpartition(":")
    if not path or Path(text).exists():
        return text, 1.0
    try:
        if math.isfinite(float(scale)):
            return path, float(scale)
    except ValueError:
        pass
    number, at, expert = scale.partition("@")
    example = f"{path}@{expert}:{number}" if at else f"{path}:0.8"
    raise UserError(f"{flag} {text}: write the scale as a number, and last, such as {example}")


def split_expert(name: str) -> tuple[str, str | None]:
    """Splits PATH[@high|@low|@both], which chooses among a model's two experts."""
    path, _, expert = name.rpartition("@")
    return (path, expert) if path and expert in ("high", "low", "both") and not Path(name).exists() else (name, None)


def path_of(lora: str) -> str:
    """Returns the path in PATH[@EXPERT][:SCALE]."""
    return split_expert(split_scale(lora)[0])[0]


def new_adapter_name(wanted: str | None, taken: Collection[str]) -> str:
    """Returns the name for an adapter that a pipeline loads. The default is diffusers'."""
    if wanted in taken:
        raise UserError(f"an adapter named {wanted!r} is loaded already: choose another adapter_name")
    return wanted or next(name for i in range(len(taken) + 1) if (name := f"default_{i}") not in taken)


def loaded_names(names: str | Sequence[str], loaded: Collection[str]) -> list[str]:
    """Returns some adapters' names as a list, and refuses one that a pipeline has not loaded."""
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in loaded]:
        raise UserError(f"no adapter is named {unknown[0]!r}: those loaded are {list(loaded)}")
    if len(set(names)) < len(names):
        raise UserError(f"an adapter is named twice in {names}")
    return names


def adapter_scales(weights: Any, count: int, parts: Collection[str] = ()) -> list[Any]:
    """Returns a scale for each of so many adapters: a number, or a number for some of a pipeline's `parts`."""
    scales = list(weights) if isinstance(weights, Sequence) else [weights] * count
    scales = [1.0 if scale is None else scale for scale in scales]
    by_part = [scale for scale in scales if parts and isinstance(scale, Mapping)]
    if any(key not in parts or isinstance(value, Mapping) for scale in by_part for key, value in scale.items()):
        raise UserError(f"weights by block are not supported: give a number for each of {', '.join(parts)}")
    values = [value for scale in scales for value in (scale.values() if scale in by_part else [scale])]
    if len(scales) != count or not all(isinstance(value, numbers.Real) and math.isfinite(value) for value in values):
        raise UserError(f"{count} adapters need as many numbers as their weights, not {weights!r}")
    return scales


def joined_source(source: Any, subfolder: str | None, weight_name: str | None) -> Any:
    """Returns the file that the arguments of diffusers' `load_lora_weights` name. Tensors pass through."""
    if isinstance(source, Mapping) or Path(str(source)).is_file():
        return source
    return "/".join(str(part) for part in (source, subfolder, weight_name) if part)


def _choose_files(name: str, files: Sequence[str], components: Iterable[str]) -> list[str]:
    """Picks a folder's only adapter file, or the file that PEFT saved for each component."""
    weights = [file for file in sorted(files) if hub.is_weights_file(file) and not Path(file).name.startswith(".")]
    weights = [file for file in weights if file.lower().endswith(".safetensors")] or weights
    own = [file for file in weights if "/" not in file]
    if LORA_FILE in own and not {LOCAL_RECORD, f"high_noise_{LORA_FILE}"}.isdisjoint(files):  # a run of ours
        return [LORA_FILE]
    if len(own) > 1:
        raise UserError(f"'{name}' holds {len(own)} files: name one, such as {name}/{own[0]} ({', '.join(own[:20])})")
    chosen = own or [file for file in weights if re.fullmatch(rf"({'|'.join(components)})/adapter_model\.\w+", file)]
    if not chosen:
        raise UserError(f"'{name}' holds no weights at its top: name the file")
    return chosen


def find_files(name: str, components: Iterable[str] = ()) -> list[Path]:
    """Returns the local adapter files for a file, a folder, OWNER/NAME or OWNER/NAME/FILE."""
    path = Path(name)
    if path.is_dir():
        inside = [str(file.relative_to(path)) for pattern in ("*", "*/*") for file in path.glob(pattern)]
        return [path / file for file in _choose_files(name, inside, components)]
    if remote := hub.split(name):
        source, file = hub.repository(remote[0]), remote[1]
        if file not in source.files and (file or not any(map(hub.is_weights_file, source.files))):
            raise source.lacks(file or "weights")
        files = [file] if file else _choose_files(name, source.files, components)
        root = source.fetch([*files, *(str(Path(file).with_name(PEFT_CONFIG)) for file in files)])
        return [root / file for file in files]
    if not path.is_file():
        raise UserError(f"there is no file '{name}': give a file, a folder, OWNER/NAME or OWNER/NAME/FILE")
    return [path]


def read_tensors(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns a file's contents, and the metadata in its header."""
    if path.suffix.lower() not in (".safetensors", ".sft"):
        return torch.load(path, map_location="cpu", weights_only=True), {}
    with safe_open(path, "pt") as opened:
        # Mapped, they would change or vanish with the file, while a pipeline still holds them.
        return {key: tensor.clone() for key, tensor in load_file(path).items()}, opened.metadata() or {}


def _peft_factor(config: Mapping[str, Any], layer: str) -> float:
    """Returns a layer's alpha / rank by PEFT's config, whose patterns match the end of a layer's name."""

    def setting(patterns: str, default: float) -> float:
        matches = (value for key, value in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", layer))
        return next(matches, default)

    rank = setting("rank_pattern", config["r"])
    alpha = setting("alpha_pattern", config.get("lora_alpha", config.get("alpha", rank)))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _peft_configs(path: Path, metadata: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Returns PEFT's config for the keys of each prefix. diffusers keeps these configs in the header."""
    configs: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key, value in json.loads(metadata.get("lora_adapter_metadata", "{}")).items():
        component, dot, setting = key.rpartition(".")
        configs[component + dot][setting] = value
    if not configs and path.with_name(PEFT_CONFIG).is_file():
        configs[PEFT_PREFIX] = read_json(path.with_name(PEFT_CONFIG))
    return configs


def add_tensors(
    adapter: Adapter, tensors: Mapping[str, Tensor], configs: Mapping[str, Mapping[str, Any]], component: str = ""
) -> None:
    """Sorts a file's tensors into the adapter. `component` is the model that they are for, if the keys don't say."""
    unknown = []
    for key, tensor in tensors.items():
        adapter.tensors[component + key] = tensor
        if bundled := re.fullmatch(r"bundle_emb\.(.+)\.(\w+)", key):
            adapter.embeddings.setdefault(bundled[1], {})[bundled[2]] = tensor
            continue
        key = re.sub(r"\.diff_m$", ".modulation.diff", key)  # LightX2V's name for the change of Wan's tables
        endings = ((re.search(f"{ending}$", key), part) for ending, part in PARTS.items())
        match, part = next(((match, part) for match, part in endings if match), (None, None))
        if match is None:
            unknown.append(key)
            continue
        layer = key[: match.start()]
        update = adapter.updates[
            component + layer.replace(PEFT_PREFIX, "").replace("_orig_mod.", "").replace(".processor.", ".")
        ]
        if update.parts.setdefault(part or match[1], tensor) is not tensor:
            unknown.append(key)  # a second adapter in the same file
        for prefix, config in configs.items():
            if layer.startswith(prefix):
                update.factor = _peft_factor(config, layer.removeprefix(prefix))
    if unknown:
        kinds = "LoRA, LoCon, DoRA, LoHa or LoKr"
        raise UserError(f"the LoRA '{adapter.name}' has {len(unknown)} tensors of no {kinds}: {', '.join(unknown[:4])}")
    if not configs and any(key.startswith(PEFT_PREFIX) for key in tensors):
        warn(f"'{adapter.name}' has no {PEFT_CONFIG} beside it, so its alpha is taken to be its rank")


def read_adapter(source: str | Path | Mapping[str, Tensor], components: Iterable[str] = ()) -> Adapter:
    """Reads an adapter for the models named in `components`. PEFT saves each one's in a folder of that name."""
    adapter = Adapter("the tensors given" if isinstance(source, Mapping) else str(source))
    with loading("LoRA", adapter.name):
        if isinstance(source, Mapping):
            add_tensors(adapter, source, {})
        else:
            for path in find_files(str(source), components):
                tensors, metadata = read_tensors(path)
                by_folder = path.parent.name in components and path.stem == "adapter_model"
                add_tensors(
                    adapter, tensors, _peft_configs(path, metadata), f"{path.parent.name}." if by_folder else ""
                )
    if not adapter.tensors:
        raise UserError(f"the LoRA '{adapter.name}' is empty")
    return adapter
