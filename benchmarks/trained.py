"""Small models trained on Fashion-MNIST or on shapes at 32 px, since random weights say nothing about quality.

Each is trained on one thread when it is first asked for, and kept in out/bench/trained.
"""

from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

import prep_latents
import train_dit
from benchmarks.fashion import CLASSES, read_pixels, write_pictures
from common.console import progress
from testbed import models

HOME = Path("out/bench/trained")
PROMPTS = [name.replace("-", "").split()[-1] for name in CLASSES]  # one token each, for the DiTs
SHAPES = [f"{c} {s}" for c in ("red", "green", "blue", "yellow") for s in ("circle", "square", "triangle")]
DIT_PICTURES = 20_000
DIT_STEPS = 5000


def fit(model: torch.nn.Module, steps: int, loss: Any) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 1.5e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / 40, 1, 2 * (1 - i / steps)))
    for _ in progress(range(steps)):
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def fit_vae(pixels: Tensor, channels: tuple[int, ...], steps: int, kl: float) -> Any:
    """An AutoencoderKL that halves the pictures between each two of `channels`."""
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * len(channels)}
    blocks["up_block_types"] = ("UpDecoderBlock2D",) * len(channels)
    vae = models.sdxl_vae("tiny", block_out_channels=channels, mid_block_add_attention=False, sample_size=32, **blocks)

    def reconstruction() -> Tensor:
        x = pixels[torch.randint(len(pixels), (8,))]
        posterior = vae.encode(x).latent_dist
        return F.mse_loss(vae.decode(posterior.sample()).sample, x) + kl * posterior.kl().mean()

    fit(vae, steps, reconstruction)
    with torch.no_grad():
        latents = torch.cat([vae.encode(x).latent_dist.mean for x in pixels[:4000].split(100)])
    vae.register_to_config(scaling_factor=1 / float(latents.std()))
    return vae


def sdxl() -> Path:
    """SDXL's classes: a three-level UNet on 16 x 16 latents. Its prompts are CLASSES."""
    folder = HOME / "sdxl"
    if (folder / "model_index.json").exists():
        return folder
    torch.set_num_threads(1)
    pipe = models.sdxl("tiny")
    pixels, labels = read_pixels("train", 4000)
    vae = fit_vae(pixels, (16, 16), 400, 1e-6)
    with torch.no_grad():
        latents = torch.cat([vae.encode(x).latent_dist.mean for x in pixels.split(100)])
        text, _, pooled, _ = pipe.encode_prompt(CLASSES)
    unet = diffusers.UNet2DConditionModel.from_config(
        {**pipe.unet.config, "block_out_channels": (32, 48, 64), "_use_default_values": []}
    )
    noising = diffusers.DDPMScheduler.from_config(pipe.scheduler.config)
    time_ids = torch.tensor([[32.0, 32, 0, 0, 32, 32]]).expand(16, -1)

    def denoising() -> torch.Tensor:
        rows, t, kept = torch.randint(len(latents), (16,)), torch.randint(1000, (16,)), torch.rand(16, 1) > 0.1
        noise, classes = torch.randn(16, *latents.shape[1:]), labels[rows]
        noisy = noising.add_noise(latents[rows] * vae.config.scaling_factor, noise, t)
        extra = {"text_embeds": pooled[classes] * kept, "time_ids": time_ids}
        return F.mse_loss(unet(noisy, t, text[classes] * kept[..., None], added_cond_kwargs=extra).sample, noise)

    fit(unet, 2500, denoising)
    diffusers.StableDiffusionXLPipeline(**pipe.components | {"unet": unet, "vae": vae}).save_pretrained(folder)
    return folder


def shapes() -> Path:
    """`tiny` on twelve coloured shapes as pixels, which it memorises in 400 steps. Its prompts are SHAPES."""
    run = HOME / "shapes"
    if (run / "model").exists():
        return run / "model"
    torch.set_num_threads(1)
    (pictures := run / "pictures").mkdir(parents=True, exist_ok=True)
    for name in SHAPES:
        colour, shape = name.split()
        image = Image.new("RGB", (32, 32), "white")
        corners = {"circle": 64, "square": 4, "triangle": 3}[shape]
        ImageDraw.Draw(image).regular_polygon((16, 16, 12), corners, fill=colour)
        image.save(pictures / f"{name}.png")
    t5 = models.save_t5(run / "t5", words=" ".join(dict.fromkeys(" ".join(SHAPES).split())))
    flags = f"--src {pictures} --caption {{name}} --vae pixels --size 32 --t5 {t5} --t5-len 3 --clip none --device cpu"
    prep_latents.main(f"{flags} --out {run}/latents".split())
    flags = f"--data {run}/latents --out {run} --model tiny --batch 12 --steps 400 --preview-every 0 --device cpu"
    train_dit.main(flags.split())
    return run / "model"


def dit(kind: str) -> Path:
    """`tiny`, with 16 tokens a picture, from train_dit.py.

    "latent" predicts the velocity of 8 x 8 latents, with no shift. "pixel" predicts the picture, with a shift of 5.
    """
    run = HOME / kind
    if (run / "model").exists():
        return run / "model"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    vae = HOME / "vae" if kind == "latent" else "pixels"
    if isinstance(vae, Path) and not vae.exists():
        fit_vae(read_pixels("train", DIT_PICTURES)[0], (16, 16, 32), 1500, 1e-5).save_pretrained(vae)
    t5 = models.save_t5(run / "t5", words=" ".join(PROMPTS))
    shards = run / "latents"
    pictures = write_pictures(HOME / "pictures", DIT_PICTURES, PROMPTS)
    flags = f"--src {pictures} --out {shards} --vae {vae} --size 32 --t5 {t5} --t5-len 2 --clip none --device cpu"
    prep_latents.main(flags.split())
    flags = f"--data {shards} --out {run} --model tiny --batch 64 --steps {DIT_STEPS} --lr 0.012 --device cpu"
    train_dit.main(f"{flags} --plain-start --preview-every 0".split())
    return run / "model"
