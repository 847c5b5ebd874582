"""Where a model is, and what it says about itself, without reading its weights."""

import json
import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError, differences, loading
from ..files import ELIDED, check_version, header_json, read_json
from . import hub
from .adapter_files import LOCAL_RECORD, LORA_FILE
from .checkpoint_files import checkpoint_record, is_checkpoint
from .lora import holds_lora, lora_record, names_in
from .tensor_files import is_gguf, open_tensors
from .tokens import ORIGINAL_ENCODER

FORMAT_VERSION = 3  # earlier versions lack fields of the spec, which then have their defaults
EXPORTED = "_diffusion_stages"  # a key of an export's config.json, which diffusers ignores: what its class can't hold
WEIGHT_FOLDERS = ("model", "transformer")  # within a run and within a pipeline
INDEX = ".safetensors.index.json"
STEMS = ("model", "diffusion_pytorch_model")  # of the weights' files: ours and diffusers'
CONFIG_KEY = "diffusion_stages.config"  # in the header of a model's weights, which people copy without config.json


def _no_model(name: object) -> UserError:
    return UserError(f"there is no model at '{name}': give train_dit.py's --out, a file or a hub name")


def _remote_weights(source: hub.Repository, part: str) -> list[str]:
    """Returns the files of the transformer that OWNER/NAME/PART names. A pipeline's repository holds much else."""
    if part in source.files:
        return [part]
    folders = (posixpath.join(part, sub).rstrip("/") for sub in (*WEIGHT_FOLDERS, ""))
    return source.weights(next(filter(source.within, folders), part))


def fetch_weights(name: str | Path) -> Path:
    """Returns the local file or folder of a transformer, with its weights."""
    if Path(name).exists():
        return Path(name)
    if not (remote := hub.split(str(name))):
        raise _no_model(name)
    source, part = hub.repository(remote[0]), remote[1]
    files = _remote_weights(source, part)
    if not files:
        raise source.lacks(part or "transformer")
    if part not in files and not all(re.search(r"-\d+-of-\d+", file) for file in files[1:]):
        raise UserError(f"'{name}' holds several models: name one, as in {remote[0]}/{files[0]}{source.suggestion()}")
    beside = [file for file in source.within(posixpath.dirname(files[0])) if file.endswith(("config.json", INDEX))]
    return source.fetch(files + beside) / (part if part in files else posixpath.dirname(files[0]))


def peek(name: str | Path) -> list[str] | None:
    """Returns the keys in the first file of a model's weights, without fetching any, or None if it can't."""
    path = Path(name)
    if remote := hub.split(str(name)):
        source = hub.repository(remote[0])
        if not (files := _remote_weights(source, remote[1])):
            raise source.lacks(remote[1] or "pipeline")
        if not (path := source.root / files[0]).exists():
            return source.keys_in(files[0]) if path.suffix == ".safetensors" else [] if is_gguf(path) else None
    local = model_files(weights_folder(path)) if path.is_dir() else [path]
    return list(open_tensors(local[0]).shapes) if local else None


def weights_folder(path: Path) -> Path:
    if not path.is_dir():
        return path.parent
    return next((path / sub for sub in WEIGHT_FOLDERS if (path / sub).is_dir()), path)


def model_files(folder: Path) -> list[Path]:
    """Returns the files of the weights in a folder, in which people also keep LoRAs and backups."""
    for stem in STEMS:
        if (folder / f"{stem}{INDEX}").exists():
            return _indexed(folder / f"{stem}{INDEX}")
        if (file := folder / f"{stem}.safetensors").exists():
            return [file]
    if index := next(folder.glob(f"*{INDEX}"), None):
        return _indexed(index)
    files = sorted(file for file in folder.glob("[!.]*.safetensors") if not holds_lora(file))
    return files or sorted(file for suffix in ("pt", "pth", "gguf") for file in folder.glob(f"[!.]*.{suffix}"))


def _indexed(index: Path) -> list[Path]:
    return [index.parent / Path(file).name for file in sorted(set(read_json(index)["weight_map"].values()))]


def trained_lora(path: Path) -> Path:
    return path / LORA_FILE if path.is_dir() else path


def _holds_model(folder: Path) -> bool:
    """Tells a model's folder from a LoRA's run. People keep their own files in both."""
    if weights_folder(folder) != folder or any(any(folder.glob(f"{stem}.safetensors*")) for stem in STEMS):
        return True
    is_run = (folder / LOCAL_RECORD).exists() or (folder / "checkpoints").is_dir()
    return not is_run and ((folder / "config.json").exists() or bool(model_files(folder)))


def own_record(path: Path) -> dict[str, Any] | None:
    """Returns the record of a checkpoint or of a LoRA's run. With `base`, its tensors are a LoRA of that model."""
    if is_checkpoint(path):
        record: dict[str, Any] | None = checkpoint_record(path)
    elif path.is_dir() and _holds_model(path):
        record = None  # a model's folder, whatever LoRA lies in it
    else:
        record = lora_record(trained_lora(path))
    check_version(record or {}, FORMAT_VERSION, path)
    return record


def read_config_file(path: Path) -> dict[str, Any]:
    record = read_json(path) if path.exists() else {}
    check_version(record, FORMAT_VERSION, path)
    return record


def config_header(fields: Mapping[str, Any]) -> dict[str, str]:
    """Returns a header of one key, since safetensors writes several in any order, which would change the digest."""
    return {CONFIG_KEY: json.dumps({"format_version": FORMAT_VERSION, **fields})}


def check_config(config: Path, weights: Path) -> None:
    """Refuses a config.json that contradicts the weights' header. It may be that of other weights in the folder."""
    record = read_config_file(config)
    record |= record.get(EXPORTED, {})
    saved = header_json(weights, CONFIG_KEY)
    shared = [key for key in saved if key != "format_version" and record.get(key) is not None]
    if changed := differences({key: saved[key] for key in shared}, {key: record[key] for key in shared}):
        cure = "restore it, or move the weights away from it. --config changes a field on purpose"
        raise UserError(f"{config} contradicts the config that {weights.name} was saved with ({changed}): {cure}")


def fetch_description(name: str | Path) -> tuple[Path, dict[str, Any]]:
    """Returns the folder of the weights, and their config.json or what stands for it. No weights are fetched."""
    path = Path(name)
    if remote := hub.split(str(name)):
        source, part = hub.repository(remote[0]), remote[1]
        folders = ("", *WEIGHT_FOLDERS, ORIGINAL_ENCODER, part, posixpath.dirname(part))
        configs = [posixpath.join(folder, "config.json") for folder in folders]
        path = source.fetch([*configs, "model_index.json", "scheduler/scheduler_config.json"]) / part
    elif not path.exists():
        raise _no_model(name)
    with loading("DiT", name):
        folder = weights_folder(path)
        record = own_record(path) or read_config_file(folder / "config.json")
    for base in (base for base in names_in(record.get("base") or ()) if base.startswith(ELIDED)):
        cure = "give that model as --model, and this as --lora"
        if hub.is_weights_file(base):
            cure = "give that file as --transformer, its base model as --model, and this as --lora"
        raise UserError(f"'{name}' is a LoRA of '{base}', and does not say where that is: {cure}")
    return folder, record
