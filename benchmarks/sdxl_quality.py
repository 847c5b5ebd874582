"""What each mode costs in picture quality, on a trained model: random weights can't show a seam.

    python -m benchmarks.sdxl_quality                  # trains a small one on Fashion-MNIST first, and keeps it
    python -m benchmarks.sdxl_quality --model stabilityai/stable-diffusion-xl-base-1.0

Prints the PSNR against the unsplit picture, and leaves a side-by-side sheet. The ranks share one device.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from benchmarks.time_to_quality import CLASSES, read_split
from common import cli
from common.console import progress
from common.pixels import contact_sheet, psnr, save_png, to_float
from common.runtime import ranks
from common.sdxl.denoiser import Options
from common.sdxl.files import load_sdxl
from common.sdxl.pipeline import SDXLPipeline
from common.tensors import resize_and_crop
from testbed import models
from testbed.local_ranks import run_ranks
from testbed.peer import distrifuser

STEPS, GUIDANCE = 30, 3.0
OURS: dict[str, dict[str, Any]] = {
    "exact": {"sync": "exact"},
    "stale": {},
    "naive": {"parallelism": "naive_patch"},
    "cache 3": {"sync": "exact", "cache_interval": 3},
    "stale, cache 3": {"cache_interval": 3},
}
PEERS = {"distrifuser sync": "full_sync", "distrifuser stale": "corrected_async_gn"}


def fit(model: torch.nn.Module, steps: int, loss: Any) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 1.5e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / 40, 1, 2 * (1 - i / steps)))
    for _ in progress(range(steps)):
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def train(folder: Path) -> None:
    """A VAE that halves 32 px pictures, then a three-level UNet on its 16 x 16 latents."""
    began, pipe = time.process_time(), models.sdxl("tiny")
    data, labels = read_split("train", 4000)
    pixels = to_float(resize_and_crop(torch.from_numpy(data)[:, None], 32)).expand(-1, 3, -1, -1)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = models.sdxl_vae("tiny", block_out_channels=(16, 16), mid_block_add_attention=False, sample_size=32, **blocks)

    def reconstruction() -> torch.Tensor:
        x = pixels[torch.randint(len(pixels), (8,))]
        posterior = vae.encode(x).latent_dist
        return F.mse_loss(vae.decode(posterior.sample()).sample, x) + 1e-6 * posterior.kl().mean()

    fit(vae, 400, reconstruction)
    with torch.no_grad():
        latents = torch.cat([vae.encode(x).latent_dist.mean for x in pixels.split(100)])
        vae.register_to_config(scaling_factor=1 / float(latents.std()))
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
    print(f"trained in {(time.process_time() - began) / 60:.1f} CPU-minutes")


def draw(model: str, prompts: list[str]) -> dict[str, np.ndarray]:
    """Pictures in every mode, with each rank a band."""
    found, job = {}, {"num_inference_steps": STEPS, "guidance_scale": GUIDANCE}
    with ranks.launch() as world:
        dtype = cli.pick_dtype("auto", world.device, half=torch.float16)
        stock = load_sdxl(model, dtype)
        for name, options in OURS.items() if world.size > 1 else [("unsplit", {})]:
            with SDXLPipeline(stock, world, Options(split_batch=False, **options)) as pipe:
                found[name] = np.concatenate([pipe(p, seed=i, **job).images for i, p in enumerate(prompts)])  # type: ignore[arg-type]
        for name, mode in PEERS.items() if world.size > 1 else ():
            peer, images = (distrifuser(load_sdxl(model, dtype).to(world.device), pipe.native, pipe.native, mode), [])
            peer.set_progress_bar_config(disable=True)
            for i, prompt in enumerate(prompts):
                noise = torch.randn(
                    1, 4, *[stock.unet.config.sample_size] * 2, generator=torch.Generator().manual_seed(i)
                )
                latents = peer(prompt, latents=noise.to(dtype), output_type="latent", **job).images
                peer.pipeline.unet.comm_manager.clear()
                images.append(((pipe.decode(latents)[0].permute(1, 2, 0) + 1) * 127.5).round().byte().cpu().numpy())
            found[name] = np.stack(images)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--out", type=Path, default=Path("out/bench/sdxl-quality"))
    args = parser.parse_args()
    if not args.model and not (args.out / "model/model_index.json").exists():
        torch.set_num_threads(1)
        train(args.out / "model")
    model = args.model or str(args.out / "model")
    prompts = [f"a studio photograph of a {name}" if args.model else name for name in CLASSES]
    found = {count: run_ranks(count, draw, model, prompts, timeout=7200)[0] for count in (1, 2, 4)}
    whole = to_float(torch.from_numpy(found[1]["unsplit"]))
    for name in found[2]:
        scores = [psnr(to_float(torch.from_numpy(found[count][name])), whole) for count in (2, 4)]
        print(f"| {name} | {' | '.join(f'{score:.1f}' for score in scores)} |")
    columns = found[1] | found[4]
    tiles = [(Image.fromarray(pictures[i]), name) for i in (0, 3, 4, 9) for name, pictures in columns.items()]
    save_png(args.out / "sheet.png", contact_sheet([t for t, _ in tiles], [name for _, name in tiles], len(columns)))


if __name__ == "__main__":
    main()
