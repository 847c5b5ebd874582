"""A model as the folder that diffusers loads."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import UserError, loading
from ..files import read_json, write_json
from ..models.adapters import merge
from ..models.experts import EXPERTS, of_expert
from ..models.family import make_scheduler
from ..models.load import Model
from ..models.save import write_tensors
from ..models.stored import EXPORTED, FORMAT_VERSION
from ..models.text import T5_KINDS, load_clip, load_frozen, text_config
from ..models.tokens import companion_folder
from ..models.vae import VAE

# The spec's fields that a diffusers pipeline has no place for. The export's config.json keeps them.
KEPT_SETTINGS: tuple[str, ...] = ("shape", "fps", "t5_len", "step", "steps", "sigmas", "text_only")
KEPT_SETTINGS += ("guidance", "guidance_2", "guidance_rule", "negative_prompt")


class Exported(NamedTuple):
    model: Model
    vae: VAE
    dtype: torch.dtype
    pipeline: str | None  # diffusers' class. It has none for a DiT that was trained here from scratch.
    transformer: str


def _our_record(exported: Exported) -> dict[str, Any]:
    """Returns what lets our own scripts take the folder back."""
    stored = exported.model.spec.stored()
    if exported.pipeline:
        kept = {name: stored[name] for name in KEPT_SETTINGS}
        return {"format_version": FORMAT_VERSION, "pipeline": kept, "parts": {}}
    parts = {"t5": "text_encoder"} | ({} if exported.vae.model is None else {"vae": "vae"})
    kept = stored | dict.fromkeys([*parts, "vae_config", "t5_file", "clip", "clip_file", "dino", "commits"])
    prediction = exported.model.config.prediction
    return {"format_version": FORMAT_VERSION, "pipeline": kept, "parts": parts, "prediction": prediction}


def write_transformers(folder: Path, exported: Exported) -> None:
    for part, expert in zip(exported.model.family.denoisers, EXPERTS):
        names = {name: name for name in exported.model.weights.shapes}
        _write_transformer(folder / part, exported, of_expert(names, expert))


def _write_transformer(folder: Path, exported: Exported, own: dict[str, str]) -> None:
    """Writes the weights, with a file's worth in memory at a time.

    own: each tensor's name within this transformer -> its name in the whole model, which may have two.
    """
    import diffusers

    family, weights, config = exported.model.family, exported.model.weights, exported.model.config
    fields = family.exported_config(config)
    names = {family.exported_name(name): ours for name, ours in own.items()}
    in_fp32 = set(getattr(diffusers, exported.transformer)._keep_in_fp32_modules or ())
    dtypes = {name: exported.dtype if in_fp32.isdisjoint(name.split(".")) else torch.float32 for name in names}

    def read(name: str) -> torch.Tensor:
        tensor = weights.read(names[name], slice(None)).to(dtypes[name])
        if not tensor.isfinite().all():
            raise UserError(f"{name} is not finite in this precision: use --dtype bf16 or fp32")
        return tensor

    folder.mkdir()
    sizes = {name: math.prod(weights.shapes[ours]) * dtypes[name].itemsize for name, ours in names.items()}
    write_tensors(folder, "diffusion_pytorch_model", sizes, read, family.exported_header(config))
    write_json(folder / "config.json", {"_class_name": exported.transformer, **fields, EXPORTED: _our_record(exported)})


def _load_encoder(field: str, exported: Exported) -> Any:
    """Loads the text encoder that a field of the spec names, as the class that a pipeline expects."""
    import transformers

    spec, dtype = exported.model.spec, exported.dtype
    config = text_config(getattr(spec, field))
    if field == "clip":
        encoder = load_clip(spec, dtype)
    elif config.model_type in T5_KINDS:
        safe = torch.bfloat16 if dtype == torch.float16 else dtype  # T5's activations overflow fp16
        encoder = load_frozen(transformers.AutoModelForTextEncoding, "text encoder", str(spec.t5), safe, spec.t5_file)
    else:
        kind = getattr(transformers, config.architectures[0]) if exported.pipeline else transformers.AutoModel
        encoder = load_frozen(kind, "text encoder", str(spec.t5), dtype, spec.t5_file)
    merge(exported.model.weights.merger.for_encoder(field, encoder))
    return encoder


def _without_paths(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    paths = {key for key, value in config.items() if key.endswith(("_path", "_file")) and str(value).startswith("/")}
    return {key: _without_paths(value) for key, value in config.items() if key not in paths}


def write_parts(folder: Path, exported: Exported) -> None:
    """Writes all but the transformer, one at a time. The VAE stays in fp32, since it is small and may overflow."""
    from transformers import AutoTokenizer

    family, spec = exported.model.family, exported.model.spec
    index: dict[str, Any] = {"_class_name": exported.pipeline}
    index |= {part: ["diffusers", exported.transformer] for part in family.denoisers}

    def save(name: str, part: Any) -> None:
        part.save_pretrained(folder / name)
        index[name] = [type(part).__module__.partition(".")[0], type(part).__name__]

    if exported.vae.model is not None:
        save("vae", exported.vae.model)
    for field, name in family.encoders.items():
        save(name, _load_encoder(field, exported))
        with loading("tokenizer", getattr(spec, field)):
            tokenizer = AutoTokenizer.from_pretrained(companion_folder(getattr(spec, field), "tokenizer"))
        save(name.replace("text_encoder", "tokenizer"), tokenizer)
    if exported.pipeline:
        save("scheduler", make_scheduler(spec))
        write_json(folder / "model_index.json", index | family.export_parts(spec, folder))
    # The libraries note in a part's configs where it was loaded from, and an export is made to be published.
    for file in folder.glob("*/*config.json"):
        write_json(file, _without_paths(read_json(file)))
