"""Where a model is, and what it says about itself, without reading its weights."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..cli import model_name
from ..console import warn
from ..errors import UserError, differences, loading
from ..files import check_version, header_json, read_json
from . import hub, joyai, known
from .checkpoint_files import checkpoint_record, is_checkpoint
from .dit import PRESETS, DiTConfig
from .lora_weights import LORA_FILE, lora_record
from .settings import Settings

FORMAT_VERSION = 3  # the earlier ones lack settings, which then have their defaults
EXPORTED = "_diffusion_stages"  # in an export's config.json, where diffusers passes it over: what its class can't hold
FIELDS = {field.name for field in dataclasses.fields(DiTConfig)}
CONFIG_KEY = "diffusion_stages.config"  # in the header of a model's weights, which people copy without config.json


def config_fields(spec: str) -> dict[str, Any]:
    """The fields that a preset or a JSON file sets."""
    presets = {name.lower(): fields for name, fields in PRESETS.items()}
    if spec.lower() in presets:
        return dict(presets[spec.lower()])
    if not Path(spec).is_file():
        raise UserError(f"'{spec}' is neither a JSON file nor one of the presets {', '.join(PRESETS)}")
    record = read_json(Path(spec))
    check_version(record, FORMAT_VERSION, spec)
    if record.pop("rope_type", "rope") != "rope":
        raise UserError(f"{spec}: only rope_type 'rope' is supported")
    if unknown := [key for key in record if key not in {*FIELDS, "format_version", "pipeline"} and key[:1] != "_"]:
        raise UserError(f"{spec} has the unknown key '{unknown[0]}': the keys are {', '.join(sorted(FIELDS))}")
    record |= record.get(EXPORTED, {})
    return {key: value for key, value in record.items() if key in FIELDS and value is not None}


def make_config(fields: Mapping[str, Any]) -> DiTConfig:
    try:
        return DiTConfig(**fields)
    except TypeError as error:
        raise UserError(f"bad model config: {error}") from error


def fetch(name: str | Path, **patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    if Path(name).exists():
        return Path(name)
    if not hub.is_repository(str(name)):
        raise UserError(f"there is no model at '{name}': give train_dit.py's --out, a file or a hub name")
    return Path(snapshot_download(str(name), **patterns))  # type: ignore[call-overload]


def weights_folder(path: Path) -> Path:
    if not path.is_dir():
        return path.parent
    return next((path / sub for sub in ("model", "transformer") if (path / sub).is_dir()), path)


def trained_lora(path: Path) -> Path:
    return path / LORA_FILE if path.is_dir() else path


def own_record(path: Path) -> dict[str, Any] | None:
    """Of a checkpoint, or of a run that trained a LoRA. If it has `base`, its tensors are a LoRA of that model."""
    record = checkpoint_record(path) if is_checkpoint(path) else lora_record(trained_lora(path))
    check_version(record or {}, FORMAT_VERSION, path)
    return record


def read_config_file(path: Path) -> dict[str, Any]:
    record = read_json(path) if path.exists() else {}
    check_version(record, FORMAT_VERSION, path)
    return record


def config_header(fields: Mapping[str, Any]) -> dict[str, str]:
    """One key: safetensors writes several in any order, so equal weights would get different digests."""
    return {CONFIG_KEY: json.dumps({"format_version": FORMAT_VERSION, **fields})}


def header_fields(file: Path) -> dict[str, Any]:
    """The DiTConfig that a weights file holds, if it has a `config_header`."""
    record = header_json(file, CONFIG_KEY)
    check_version(record, FORMAT_VERSION, file)
    return {key: value for key, value in record.items() if key in FIELDS}


def fields_beside(config: Path, weights: Path) -> dict[str, Any]:
    """A config.json has the last word, since people edit it. It may also be that of other weights in the folder."""
    fields = config_fields(str(config))
    saved = {key: value for key, value in header_fields(weights).items() if key in fields}
    if changed := differences(saved, {key: fields[key] for key in saved}):
        warn(f"{config} overrides the config that {weights.name} was saved with: {changed}")
    return fields


def fetch_description(name: str | Path) -> tuple[Path, dict[str, Any]]:
    """The folder of the weights, and their record."""
    with loading("DiT", name):
        configs = [f"{folder}config.json" for folder in ("", "model/", "transformer/")]
        path = fetch(name, allow_patterns=[*configs, *joyai.DESCRIBING_FILES])
        folder = weights_folder(path)
        return folder, own_record(path) or read_config_file(folder / "config.json")


def read_record(name: str | Path) -> dict[str, Any]:
    """A model's config.json, or what stands for it. No weights are fetched or read."""
    return fetch_description(name)[1]


def read_settings(name: str | Path) -> Settings:
    """What a model of train_dit.py or a published pipeline says about itself. No weights are fetched or read."""
    folder, record = fetch_description(name)
    if "pipeline" in record:
        return Settings.read(record["pipeline"], folder / "config.json")
    folder = Path(os.path.abspath(folder))
    root = folder.parent if folder.name == "transformer" else folder
    place = str(name if hub.is_repository(str(name)) else model_name(str(root)))
    published = known.describe(root, place) or {}
    if EXPORTED in record:
        check_version(record[EXPORTED], FORMAT_VERSION, name)
        parts = {setting: f"{place}/{part}" for setting, part in record[EXPORTED]["parts"].items()}
        published |= record[EXPORTED]["pipeline"] | parts
    return Settings.read({"clip": None, "vae_config": None} | published, name) if published else Settings()
