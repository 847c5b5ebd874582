"""A model as the folder that diffusers loads, with a card whose code draws what sample_dit.py draws for seed 0."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import UserError, loading
from ..files import read_json, write_json
from ..models import hub
from ..models.family import make_scheduler
from ..models.load import Model
from ..models.save import write_tensors
from ..models.stored import EXPORTED, FORMAT_VERSION
from ..models.text import T5_KINDS, load_clip, load_frozen, text_config
from ..models.tokens import companion_folder
from ..models.vae import VAE
from ..runtime.devices import dtype_name
from ..sampling.flow import Flow

# A pipeline's own files lack these.
KEPT_SETTINGS = ("shape", "fps", "t5_len", "step", "steps", "guidance", "negative_prompt")

START = """\
import diffusers
import torch
import transformers

folder = {folder!r}
prompt = "a red cat"
device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = {dtype}
generator = torch.Generator().manual_seed(0)
"""
PIPELINE = """\
pipe = diffusers.{pipeline}.from_pretrained(folder, dtype={dtypes}).to(device)
result = pipe(prompt=prompt, generator=generator, {arguments})
"""
LOOP = """\
model = diffusers.{transformer}.from_pretrained(folder, subfolder="transformer", dtype=dtype).to(device)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder, subfolder="tokenizer")
encoder = transformers.{encoder}.from_pretrained(folder, subfolder="text_encoder").to(device)
{trim}torch.set_grad_enabled(False)


def encode(text):
    ids = tokenizer(text, truncation=True, max_length={length}).input_ids or [tokenizer.pad_token_id]
    return encoder(input_ids=torch.tensor([ids], device=device)).last_hidden_state.to(dtype)


texts = [encode(""), encode(prompt)]
x = torch.randn(1, *{latent}, generator=generator).to(device)
sigmas = torch.linspace(1, 0, {steps} + 1)
sigmas = ({shift} * sigmas / (1 + ({shift} - 1) * sigmas)).tolist()
for sigma, following in zip(sigmas, sigmas[1:]):
    timestep = torch.tensor([1000 * sigma], device=device)
    without, with_text = (model({inputs}.to(dtype), timestep, text)[0].float() for text in texts)
    output = torch.lerp(without, with_text, {guidance})
    x = x + (following - sigma) * {velocity}
{decode}
result = diffusers.video_processor.VideoProcessor().postprocess_video(x, "pil")[0]
result[0].save("picture.png")
"""
DECODE = """\
vae = diffusers.{kind}.from_pretrained(folder, subfolder="vae").to(device)
mean, scale = (torch.tensor(values, device=device).view(-1, 1, 1, 1) for values in ({mean}, {scale}))
x = x / scale + mean
x = {call}"""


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


def write_transformer(folder: Path, exported: Exported) -> None:
    """Writes the weights, with a file's worth of tensors in memory at a time."""
    import diffusers

    family, weights, config = exported.model.family, exported.model.weights, exported.model.config
    fields = family.exported_config(config)
    names = {family.exported_name(name): name for name in weights.shapes}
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
    exported.model.weights.merger.merge_into_encoder(field, encoder)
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
    index: dict[str, Any] = {"_class_name": exported.pipeline, "transformer": ["diffusers", exported.transformer]}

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


def _pipeline_code(exported: Exported) -> str:
    family, spec = exported.model.family, exported.model.spec
    _, height, width = spec.shape
    basics = {"height": height, "width": width, "num_inference_steps": spec.usual_steps}
    arguments = basics | family.call_arguments(spec)
    save = 'result.images[0].save("picture.png")\n'
    if "num_frames" in arguments:
        save = 'result.frames[0][0].save("picture.png")  # diffusers.utils.export_to_video takes them all\n'
    listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    dtypes = '{"default": dtype, "vae": torch.float32}' if family.vae_in_fp32 else "dtype"
    return PIPELINE.format(pipeline=exported.pipeline, dtypes=dtypes, arguments=listed) + save


def _decode_code(exported: Exported) -> str:
    vae = exported.vae
    if vae.model is None:
        return ""
    frames = "x[0].transpose(0, 1)" if vae.fold == 1 else f"torch.pixel_shuffle(x[0].transpose(0, 1), {vae.fold})"
    call = "vae.decode(x)[0]" if vae.temporal > 1 else f"vae.decode({frames})[0].transpose(0, 1)[None]"
    mean, scale = vae.normalisation()
    return DECODE.format(kind=vae.kind, mean=mean, scale=scale, call=call)


def _loop_code(exported: Exported) -> str:
    spec, config = exported.model.spec, exported.model.own_dit()
    latent = exported.vae.latent_shape(*spec.shape)
    is_t5 = text_config(str(spec.t5)).model_type in T5_KINDS
    spare = config.in_channels - config.out_channels
    return LOOP.format(
        transformer=exported.transformer,
        encoder="AutoModelForTextEncoding" if is_t5 else "AutoModel",
        trim="" if is_t5 else 'getattr(encoder, "language_model", encoder).norm = torch.nn.Identity()\n',
        length=spec.t5_len,
        latent=latent,
        steps=spec.usual_steps,
        shift=Flow(exported.model.family, config, spec).shift_at(latent[1:]),
        inputs=f"torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 0, 0, {spare}))" if spare else "x",
        guidance=spec.usual_guidance,
        velocity="(x - output) / sigma" if config.prediction == "clean" else "output",
        decode=_decode_code(exported),
    )


def _base_repository(exported: Exported) -> str | None:
    """Returns the hub repository that holds the text encoder. Local paths stay out of a card, which is published."""
    repository = str(exported.model.spec.t5).rpartition("/")[0]
    return repository if exported.pipeline and hub.is_repository(repository) else None


def write_card(folder: Path, name: str, exported: Exported) -> None:
    """Writes README.md: the model card, with code that draws a picture."""
    spec = exported.model.spec
    frames, height, width = spec.shape
    origin = _base_repository(exported)
    header = {"library_name": "diffusers", "pipeline_tag": "text-to-video" if frames > 1 else "text-to-image"}
    header |= {"base_model": origin} if origin else {}
    no_pipeline = "None in diffusers: the code below is the whole sampler"
    facts = {
        "Transformer": f"`{exported.transformer}`, in {dtype_name(exported.dtype)}",
        "Pipeline": f"`{exported.pipeline}`" if exported.pipeline else no_pipeline,
        "Size": f"{width} x {height}" + (f", {frames} frames" if frames > 1 else ""),
        "Training steps": spec.step,
        "LoRAs merged": len(exported.model.weights.lora_digests),
    }
    # A pipeline runs all its parts in one precision, and text encoders overflow fp16.
    dtype = torch.bfloat16 if exported.pipeline and exported.dtype == torch.float16 else exported.dtype
    code = START.format(folder=name, dtype=dtype) + (_pipeline_code if exported.pipeline else _loop_code)(exported)
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in header.items()),
        "---",
        "",
        f"# {name}",
        "",
        "A rectified-flow transformer, exported from diffusion-stages. The licences of its base model, its VAE and its",
        "text encoders apply to it.",
        "",
        "| | |",
        "|---|---|",
        *(f"| {key} | {value} |" for key, value in facts.items() if value),
        "",
        f"```python\n{code}```",
    ]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
