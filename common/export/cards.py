"""An exported folder's model card, with code that draws what sample_dit.py draws for the seed 0."""

import json
from pathlib import Path

import torch

from ..cli import dtype_name
from ..models import hub, joyai
from ..models.encoders import T5_KINDS, text_config
from ..sampling.stock_flow import make_flow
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


def _pipeline_code(model: Exported) -> str:
    settings = model.settings
    frames, height, width = settings.shape
    steps = settings.usual_steps
    arguments = {"height": height, "width": width, "num_inference_steps": steps}
    arguments["true_cfg_scale" if settings.guidance_rule == "patch-norm" else "guidance_scale"] = (
        settings.usual_guidance
    )
    if settings.negative_prompt:
        arguments["negative_prompt"] = settings.negative_prompt
    if settings.template == joyai.TEMPLATE:  # the original's schedule, which the scheduler would shift twice
        arguments["sigmas"] = [round(1 - step / steps, 6) for step in range(steps)]
    else:
        arguments["max_sequence_length"] = settings.t5_len
    save = 'result.images[0].save("picture.png")\n'
    if model.weights.family and model.weights.family.clips:
        arguments |= {"num_frames": frames, "output_type": "pil"}
        save = 'result.frames[0][0].save("picture.png")  # diffusers.utils.export_to_video takes them all\n'
    listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    wide_vae = model.weights.family and model.weights.family.vae_in_fp32
    dtypes = '{"default": dtype, "vae": torch.float32}' if wide_vae else "dtype"
    return PIPELINE.format(pipeline=model.pipeline, dtypes=dtypes, arguments=listed) + save


def _decode_code(model: Exported) -> str:
    vae = model.vae
    if vae.model is None:
        return ""
    frames = "x[0].transpose(0, 1)" if vae.fold == 1 else f"torch.pixel_shuffle(x[0].transpose(0, 1), {vae.fold})"
    call = "vae.decode(x)[0]" if vae.temporal > 1 else f"vae.decode({frames})[0].transpose(0, 1)[None]"
    mean, scale = vae.normalisation()
    return DECODE.format(kind=vae.kind, mean=mean, scale=scale, call=call)


def _loop_code(model: Exported) -> str:
    settings, config = model.settings, model.config
    latent = model.vae.latent_shape(*settings.shape)
    is_t5 = text_config(str(settings.t5)).model_type in T5_KINDS
    spare = config.in_channels - config.out_channels
    return LOOP.format(
        transformer=model.transformer,
        encoder="AutoModelForTextEncoding" if is_t5 else "AutoModel",
        trim="" if is_t5 else 'getattr(encoder, "language_model", encoder).norm = torch.nn.Identity()\n',
        length=settings.t5_len,
        latent=latent,
        steps=settings.usual_steps,
        shift=make_flow(config, settings).shift_at(latent[1:]),
        inputs=f"torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 0, 0, {spare}))" if spare else "x",
        guidance=settings.usual_guidance,
        velocity="(x - output) / sigma" if config.prediction == "clean" else "output",
        decode=_decode_code(model),
    )


def _origin(model: Exported) -> str | None:
    """The repository that its VAE is a part of. Local paths stay out of a card, which is made to be published."""
    repository = str(model.settings.vae).rpartition("/")[0]
    return repository if model.pipeline and hub.is_repository(repository) else None


def write_card(folder: Path, name: str, model: Exported) -> None:
    settings = model.settings
    frames, height, width = settings.shape
    origin = _origin(model)
    header = {"library_name": "diffusers", "pipeline_tag": "text-to-video" if frames > 1 else "text-to-image"}
    header |= {"base_model": origin} if origin else {}
    facts = {
        "Transformer": f"`{model.transformer}`, in {dtype_name(model.dtype)}",
        "Pipeline": f"`{model.pipeline}`"
        if model.pipeline
        else "None in diffusers: the code below is the whole sampler",
        "Size": f"{width} x {height}" + (f", {frames} frames" if frames > 1 else ""),
        "Training steps": settings.step,
        "LoRAs merged": len(model.weights.lora_digests),
    }
    # A pipeline runs all its parts in one precision, and text encoders overflow fp16.
    dtype = torch.bfloat16 if model.pipeline and model.dtype == torch.float16 else model.dtype
    code = START.format(folder=name, dtype=dtype) + (_pipeline_code if model.pipeline else _loop_code)(model)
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
