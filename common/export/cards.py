"""The README.md of an export or a distilled LoRA, whose code draws what sample_dit.py draws for seed 0."""

import inspect
import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch

from ..cli import model_name
from ..console import warn
from ..files import atomic, elided
from ..models import hub
from ..models.adapter_files import LORA_FILE
from ..models.experts import EXPERTS
from ..models.families import text_family
from ..models.family import Family
from ..models.load import Model
from ..models.lora import expert_file
from ..models.spec import ModelSpec
from ..models.text import T5_KINDS, text_config
from ..runtime.devices import dtype_name
from ..runtime.hashes import combine
from ..sampling.flow import Flow
from .diffusers import Exported

SIGNATURE = "<!-- unedited "  # and a hash of all before it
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
pipe = diffusers.{pipeline}.from_pretrained({source}, dtype={dtypes}).to(device)
{changes}result = pipe(prompt=prompt, generator=generator, {arguments})
"""
LOOP = """\
model = diffusers.{transformer}.from_pretrained(folder, subfolder="transformer", dtype=dtype).to(device)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder, subfolder="tokenizer")
encoder = transformers.{encoder}.from_pretrained(folder, subfolder="text_encoder").to(device)
{trim}torch.set_grad_enabled(False)


def encode(text):
    ids = tokenizer(text, truncation=True, max_length={length}).input_ids or [tokenizer.pad_token_id]
    return encoder(input_ids=torch.tensor([ids], device=device)).last_hidden_state.to(dtype)


texts = {texts}
x = torch.randn(1, *{latent}, generator=generator).to(device)
{sigmas}
for sigma, following in zip(sigmas, sigmas[1:]):
    timestep = torch.tensor([1000 * sigma], device=device)
    outputs = [model({inputs}.to(dtype), timestep, text)[0].float() for text in texts]
    output = {output}
    x = x + (following - sigma) * {velocity}
{decode}
result = diffusers.video_processor.VideoProcessor().postprocess_video(x, "pil")[0]
result[0].save("picture.png")
"""
SHIFTED = """\
sigmas = torch.linspace(1, 0, {steps} + 1)
sigmas = ({shift} * sigmas / (1 + ({shift} - 1) * sigmas)).tolist()"""
DECODE = """\
vae = diffusers.{kind}.from_pretrained(folder, subfolder="vae").to(device)
mean, scale = (torch.tensor(values, device=device).view(-1, 1, 1, 1) for values in ({mean}, {scale}))
x = x / scale + mean
x = {call}"""


def _pipeline_code(family: Family, spec: ModelSpec, pipeline: str, source: str = "folder", changes: str = "") -> str:
    """Returns the code that loads a pipeline from the expression `source`, makes some `changes`, and draws."""
    import diffusers

    _, height, width = spec.shape
    basics = {"height": height, "width": width, "num_inference_steps": spec.usual_steps}
    arguments = basics | family.call_arguments(spec)
    if spec.sigmas:
        changes += "pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()  # it leaves the sigmas as they are\n"
        if "sigmas" in inspect.signature(getattr(diffusers, pipeline).__call__).parameters:
            arguments["sigmas"] = spec.sigmas[:-1]
        else:
            changes += "set_timesteps = pipe.scheduler.set_timesteps\n"
            changes += (
                f"pipe.scheduler.set_timesteps = lambda _, device: set_timesteps(None, device, {spec.sigmas[:-1]})\n"
            )
    save = 'result.images[0].save("picture.png")\n'
    if "num_frames" in arguments:
        save = 'result.frames[0][0].save("picture.png")  # diffusers.utils.export_to_video takes them all\n'
    listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    if family.needs_reference(spec):
        changes += 'image = diffusers.utils.load_image("input.png")\n'
        listed += ", image=image"
    dtypes = '{"default": dtype, "vae": torch.float32}' if family.vae_in_fp32 else "dtype"
    return PIPELINE.format(pipeline=pipeline, source=source, dtypes=dtypes, changes=changes, arguments=listed) + save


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
    shift = Flow(exported.model.family, config, spec).shift_at(latent[1:])
    return LOOP.format(
        transformer=exported.transformer,
        encoder="AutoModelForTextEncoding" if is_t5 else "AutoModel",
        trim="" if is_t5 else 'getattr(encoder, "language_model", encoder).norm = torch.nn.Identity()\n',
        length=spec.t5_len,
        latent=latent,
        texts="[encode(prompt)]" if spec.sigmas else '[encode(""), encode(prompt)]',
        sigmas=f"sigmas = {spec.sigmas}" if spec.sigmas else SHIFTED.format(steps=spec.usual_steps, shift=shift),
        inputs=f"torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 0, 0, {spare}))" if spare else "x",
        output="outputs[0]" if spec.sigmas else f"torch.lerp(*outputs, {spec.usual_guidance})",
        velocity="(x - output) / sigma" if config.prediction == "clean" else "output",
        decode=_decode_code(exported),
    )


def _card(name: str, spec: ModelSpec, origin: str | None, words: str, facts: Mapping[str, object], code: str) -> str:
    """Returns a card. `origin` is named only if it is on the hub, since local paths stay out of what is published."""
    frames, height, width = spec.shape
    source = "image" if text_family(spec).needs_reference(spec) else "text"
    header = {"library_name": "diffusers", "pipeline_tag": f"{source}-to-{'video' if frames > 1 else 'image'}"}
    header |= {"base_model": origin} if origin and hub.is_repository(origin) else {}
    size = f"{width} x {height}" + (f", {frames} frames" if frames > 1 else "")
    sigmas = spec.sigmas and f"{', '.join(map(str, spec.sigmas))}: take exactly these steps, with no negative prompt"
    rows = [f"| {key} | {value} |" for key, value in {**facts, "Size": size, "Sigmas": sigmas}.items() if value]
    front = [f"{key}: {json.dumps(value)}" for key, value in header.items()]
    return "\n".join(["---", *front, "---", "", f"# {name}", "", words, "", "| | |", "|---|---|", *rows, "", code, ""])


def write_card(folder: Path, name: str, exported: Exported) -> None:
    """Writes an export's README.md."""
    model, spec, pipeline = exported.model, exported.model.spec, exported.pipeline
    facts = {
        "Transformer": f"`{exported.transformer}`, in {dtype_name(exported.dtype)}",
        "Pipeline": f"`{pipeline}`" if pipeline else "None in diffusers: the code below is the whole sampler",
        "Training steps": spec.step,
        "LoRAs merged": len(model.weights.lora_digests),
    }
    # A pipeline runs all its parts in one precision, and text encoders overflow fp16.
    dtype = torch.bfloat16 if pipeline and exported.dtype == torch.float16 else exported.dtype
    code = START.format(folder=name, dtype=dtype)
    code += _pipeline_code(model.family, spec, pipeline) if pipeline else _loop_code(exported)
    words = (
        "A rectified-flow transformer, exported from diffusion-stages. The licences of its base model, its VAE and its"
    )
    words += "\ntext encoders apply to it."
    origin = str(spec.t5).rpartition("/")[0] if pipeline else None
    card = _card(name, spec, origin, words, facts, f"```python\n{code}```")
    (folder / "README.md").write_text(card, encoding="utf-8")


def _signed(card: str) -> str:
    return f"{card}\n{SIGNATURE}{combine([card])[:12]} -->\n"


def write_lora_card(folder: Path, teacher: Model, spec: ModelSpec) -> None:
    """Writes a distilled LoRA's README.md. One that the user wrote or edited is left as it is."""
    family, name = teacher.family, folder.resolve().name
    base = "` and `".join(elided(str(model_name(each))) for each in teacher.bases)
    origin = None if family.is_dit else elided(str(teacher.recorded.t5).rpartition("/")[0])  # the pipeline's name
    words = f"A LoRA that draws in {spec.steps} steps, from diffusion-stages. Its base model's licence applies to it."
    facts = {"Base": f"`{base}`", "LoRAs that it holds": len(teacher.weights.lora_marks)}
    code = f"diffusers can't load all of this LoRA, so merge it first: `export_model.py --model {name}`."
    if origin and teacher.weights.as_plain_lora().suits_diffusers:
        loading = f'pipe.load_lora_weights(folder, weight_name="{LORA_FILE}")\n'
        if family.has_experts:
            high, low = (expert_file(Path(LORA_FILE), each) for each in EXPERTS)
            loading = f'pipe.load_lora_weights(folder, weight_name="{high}")\n'
            loading += f'pipe.load_lora_weights(folder, weight_name="{low}", load_into_transformer_2=True)\n'
        pipeline = str(family.exported_classes(spec)[0])
        code = START.format(folder=name, dtype=torch.bfloat16) + f"base = {origin!r}\n"
        code = f"```python\n{code}{_pipeline_code(family, spec, pipeline, 'base', loading)}```"
        code += f"\n\nGive that pipeline the transformer in `{base}`, which the LoRA is for." * (base != origin)
    path = folder / "README.md"
    present = path.read_text("utf-8", "replace") if path.is_file() else ""
    if not os.path.lexists(path) or present == _signed(present.rpartition(f"\n{SIGNATURE}")[0]):
        with atomic(path, follow=True) as draft:
            draft.write_text(_signed(_card(name, spec, origin, words, facts, code)), encoding="utf-8")
    elif (sigmas := ", ".join(map(str, spec.sigmas or ()))) not in present:
        warn(f"{path} is left as you wrote it, and lacks the LoRA's sigmas: {sigmas}")
