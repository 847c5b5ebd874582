"""A model as the folders that diffusers' and transformers' `from_pretrained` load."""

import dataclasses
import math
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import UserError, loading
from ..files import read_json, write_json
from ..models import joyai
from ..models.descriptions import EXPORTED, FORMAT_VERSION, config_header
from ..models.dit_files import Weights
from ..models.encoders import T5_KINDS, load_frozen, text_config
from ..models.known import EULER
from ..models.model_writer import write_tensors
from ..models.settings import Settings
from ..models.tokens import companion_folder
from ..models.vae import VAE

# All that Qwen3-VL's processor reads. Its folder may also hold weights, a .git and the user's own files.
PROCESSOR_FILES = (
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json"),
)


class Exported(NamedTuple):
    weights: Weights
    config: Any  # its family's
    settings: Settings
    vae: VAE
    dtype: torch.dtype

    @property
    def pipeline(self) -> str | None:
        """diffusers' class. It has none for a DiT that was trained here from scratch."""
        if self.weights.family:
            return self.weights.family.pipeline
        if self.settings.template != joyai.TEMPLATE:
            return None
        return "JoyImageEditPlusPipeline" if self.settings.editing == "edit-plus" else "JoyImageEditPipeline"

    @property
    def transformer(self) -> str:
        if self.weights.family:
            return self.weights.family.transformer
        return (self.pipeline or "JoyImageEditPipeline").replace("Pipeline", "Transformer3DModel")


def check_expressible(model: Exported) -> None:
    name = model.weights.name
    if not model.weights.family and model.config.pooled_dim:
        why = f"it was trained with --pooled-clip, and {model.transformer} has no input for a pooled caption"
        raise UserError(f"diffusers can't express '{name}': {why}")
    if model.weights.merger.for_clip and not model.config.pooled_dim:
        raise UserError(f"a LoRA changes a CLIP, and '{name}' has none")


def _our_record(model: Exported) -> dict[str, Any]:
    """What lets our own scripts take the folder back. A pipeline's own files say most of it."""
    settings = model.settings
    if model.pipeline:
        kept = {name: settings[name] for name in ("shape", "fps", "t5_len", "step")}
        return {"format_version": FORMAT_VERSION, "pipeline": kept, "parts": {}}
    parts = {"t5": "text_encoder"} | ({} if model.vae.model is None else {"vae": "vae"})
    kept = settings | dict.fromkeys([*parts, "vae_config", "clip", "dino"])
    return {"format_version": FORMAT_VERSION, "pipeline": kept, "parts": parts, "prediction": model.config.prediction}


def write_transformer(folder: Path, model: Exported) -> None:
    """A file's worth of tensors at a time."""
    import diffusers

    weights = model.weights
    if weights.family:
        fields = model.config.fields
        names = {name: name for name in weights.shapes}
        header = None
    else:
        fields = dataclasses.asdict(model.config)
        header = config_header(fields) | {"format": "pt"}  # accelerate refuses a header without it
        del fields["pooled_dim"], fields["prediction"]
        names = {re.sub(r"\.(img|txt)_attn_", r".attn.\1_attn_", name): name for name in weights.shapes}

    in_fp32 = set(getattr(diffusers, model.transformer)._keep_in_fp32_modules or ())
    dtypes = {name: model.dtype if in_fp32.isdisjoint(name.split(".")) else torch.float32 for name in names}

    def read(name: str) -> torch.Tensor:
        tensor = weights.read(names[name], slice(None)).to(dtypes[name])
        if not tensor.isfinite().all():
            raise UserError(f"{name} is not finite in this precision: use --dtype bf16 or fp32")
        return tensor

    folder.mkdir()
    sizes = {name: math.prod(weights.shapes[ours]) * dtypes[name].itemsize for name, ours in names.items()}
    write_tensors(folder, "diffusion_pytorch_model", sizes, read, header)
    write_json(folder / "config.json", {"_class_name": model.transformer, **fields, EXPORTED: _our_record(model)})


def _encoder(setting: str, model: Exported) -> Any:
    import transformers

    name = model.settings[setting]
    config = text_config(name)
    if setting == "clip":
        clip = load_frozen(transformers.CLIPTextModel, "CLIP model", name, model.dtype)
        model.weights.merger.merge_into_clip(clip)
        return clip
    if config.model_type in T5_KINDS:
        safe = torch.bfloat16 if model.dtype == torch.float16 else model.dtype  # T5's activations overflow fp16
        return load_frozen(transformers.AutoModelForTextEncoding, "text encoder", name, safe)
    kind = getattr(transformers, config.architectures[0]) if model.pipeline else transformers.AutoModel
    return load_frozen(kind, "text encoder", name, model.dtype)


def _scheduler(settings: Settings) -> Any:
    import diffusers

    config = settings.scheduler or {"_class_name": EULER}
    if settings.shift:
        key = "shift" if config["_class_name"] == EULER else "flow_shift"
        config = config | {"use_dynamic_shifting": False, key: settings.shift}
    return getattr(diffusers, config["_class_name"]).from_config(config)


def _without_paths(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    paths = {key for key, value in config.items() if key.endswith(("_path", "_file")) and str(value).startswith("/")}
    return {key: _without_paths(value) for key, value in config.items() if key not in paths}


def _remove_paths(part: Path) -> None:
    """The libraries note in a part's configs where it was loaded from, and an export is made to be published."""
    for file in part.glob("*config.json"):
        write_json(file, _without_paths(read_json(file)))


def write_parts(folder: Path, model: Exported) -> None:
    """All but the transformer, one at a time. The VAE stays in fp32, since it is small and may overflow."""
    from transformers import AutoTokenizer

    settings = model.settings
    index: dict[str, Any] = {"_class_name": model.pipeline, "transformer": ["diffusers", model.transformer]}

    def save(name: str, part: Any) -> None:
        part.save_pretrained(folder / name)
        _remove_paths(folder / name)
        index[name] = [type(part).__module__.partition(".")[0], type(part).__name__]

    if model.vae.model is not None:
        save("vae", model.vae.model)
    for setting, name in (model.weights.family.encoders if model.weights.family else {"t5": "text_encoder"}).items():
        save(name, _encoder(setting, model))
        with loading("tokenizer", settings[setting]):
            tokenizer = AutoTokenizer.from_pretrained(companion_folder(settings[setting], "tokenizer"))
        save(name.replace("text_encoder", "tokenizer"), tokenizer)
    if not model.pipeline:
        return
    save("scheduler", _scheduler(settings))
    if settings.template == joyai.TEMPLATE:
        processor = companion_folder(str(settings.t5), "processor")  # copied, since loading it needs torchvision
        (folder / "processor").mkdir()
        for file in filter(Path.is_file, (Path(processor, name) for name in PROCESSOR_FILES)):
            shutil.copyfile(file, folder / "processor" / file.name)
        _remove_paths(folder / "processor")
        index |= {"processor": ["transformers", "Qwen3VLProcessor"], "text_token_max_length": settings.t5_len}
    write_json(folder / "model_index.json", index)
