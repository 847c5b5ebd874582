"""An exported folder's model card, with code that draws what sample_dit.py draws for the seed 0."""

import json
from pathlib import Path

import torch

from ..models import hub
from ..models.text import T5_KINDS, text_config
from ..runtime.devices import dtype_name
from ..sampling.flow import Flow
from .folders import Exported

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


def _pipeline_code(exported: Exported) -> str:
    family, spec = exported.model.family, exported.model.spec
    _, height, width = spec.shape
    arguments = {"height": height, "width": width, "num_inference_steps": spec.usual_steps} | family.call_arguments(
        spec
    )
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


def _origin(exported: Exported) -> str | None:
    """The repository that its VAE is a part of. Local paths stay out of a card, which is made to be published."""
    repository = str(exported.model.spec.vae).rpartition("/")[0]
    return repository if exported.pipeline and hub.is_repository(repository) else None


def write_card(folder: Path, name: str, exported: Exported) -> None:
    spec = exported.model.spec
    frames, height, width = spec.shape
    origin = _origin(exported)
    header = {"library_name": "diffusers", "pipeline_tag": "text-to-video" if frames > 1 else "text-to-image"}
    header |= {"base_model": origin} if origin else {}
    facts = {
        "Transformer": f"`{exported.transformer}`, in {dtype_name(exported.dtype)}",
        "Pipeline": f"`{exported.pipeline}`"
        if exported.pipeline
        else "None in diffusers: the code below is the whole sampler",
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
