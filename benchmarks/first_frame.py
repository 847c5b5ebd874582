"""Does an image-to-video model continue from the frame that it is given? A small Wan 2.2 A14B on moving discs.

    python -m benchmarks.first_frame        # seven CPU-minutes; leaves the frames in out/bench/first-frame/sheet.png

It trains a small VAE of Wan's class, and then the scripts train both experts from random weights. The discs of the
test start where none of the training did.
"""

import json
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

import prep_latents
import sample_dit
import train_dit
from benchmarks.motion import WAYS
from common.pixels import contact_sheet, save_mp4, save_png
from testbed.videos import read_frames

OUT, SIZE, FRAMES, SPEED = Path("out/bench/first-frame"), 32, 5, 2.5
GRID = np.mgrid[:SIZE, :SIZE]


def disc(rng: np.random.Generator, way: str) -> tuple[np.ndarray, torch.Tensor]:
    """Returns a disc's centres (T, 2), and its clip (3, T, H, W) in [-1, 1]."""
    centres = rng.uniform(9, 22, 2) + np.outer(np.arange(FRAMES) - FRAMES // 2, WAYS[way]) * SPEED
    shape = (5 - np.linalg.norm(GRID - centres[:, :, None, None], axis=1)).clip(0, 1)
    return centres, torch.tensor(shape * 2 - 1).float().expand(3, -1, -1, -1)


def trained_vae(rng: np.random.Generator) -> diffusers.AutoencoderKLWan:
    vae = diffusers.AutoencoderKLWan(base_dim=8, dim_mult=[1, 2, 2, 2], z_dim=8, num_res_blocks=1)
    optimizer = torch.optim.Adam(vae.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=600)
    for _ in range(schedule.total_steps):
        clips = torch.stack([disc(rng, way)[1] for way in WAYS])
        latents = vae.encode(clips).latent_dist.mode()
        noisy = latents + 0.1 * latents.std() * torch.randn_like(latents)
        (vae.decode(noisy).sample - 0.9 * clips).square().mean().backward()  # the decoder clamps, with no gradient
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        latents = vae.encode(torch.stack([disc(rng, way)[1] for way in [*WAYS] * 8])).latent_dist.mode()
    deviation, mean = torch.std_mean(latents, dim=(0, 2, 3, 4))
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=deviation.tolist())
    return vae


def save_model(folder: Path, rng: np.random.Generator) -> None:
    shape = {"num_attention_heads": 4, "attention_head_dim": 32, "num_layers": 3, "ffn_dim": 256, "text_dim": 512}
    high, low = (diffusers.WanTransformer3DModel(in_channels=20, out_channels=8, **shape) for _ in range(2))
    diffusers.WanImageToVideoPipeline(
        tokenizer=transformers.AutoTokenizer.from_pretrained("google/flan-t5-small"),
        text_encoder=transformers.T5EncoderModel.from_pretrained("google/flan-t5-small"),
        vae=trained_vae(rng),
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0
        ),
        transformer=high,
        transformer_2=low,
        boundary_ratio=0.9,
    ).save_pretrained(folder)


def main() -> None:
    torch.manual_seed(0)
    if not (OUT / "start").exists():
        save_model(OUT / "start", np.random.default_rng(0))
    rng = np.random.default_rng(1)
    for i, way in enumerate([*WAYS] * 64 if not (OUT / "clips").exists() else ()):
        save_mp4(OUT / f"clips/moving {way}/{i}.mp4", disc(rng, way)[1], 4)
    size = f"--size {SIZE} --frames {FRAMES} --caption {{folder}}"
    prep_latents.main(f"--model {OUT}/start --src {OUT}/clips {size} --out {OUT}/latents".split())
    recipe = "--steps 1200 --batch 16 --lr 0.004 --t5-len 4"
    train_dit.main(f"--init {OUT}/start --data {OUT}/latents {recipe} --out {OUT}/run".split())

    ways, rng = [*WAYS] * 16, np.random.default_rng(2)
    truth, rows = [disc(rng, way) for way in ways], []
    for i, (way, (_, clip)) in enumerate(zip(ways, truth)):
        Image.fromarray(np.uint8((clip[0, 0].numpy() + 1) * 127.5)).save(OUT / f"{i}.png")
        rows.append(json.dumps({"prompt": f"moving {way}", "image": f"{i}.png", "negative_prompt": ""}))
    (OUT / "prompts.jsonl").write_text("\n".join(rows))
    job = f"--model {OUT}/run --prompts {OUT}/prompts.jsonl --guidance 1.5 --steps 20 --overwrite"
    sample_dit.main(f"{job} --out {OUT}/samples".split())
    found, tiles, labels = [], [], []
    for i, way in enumerate(ways):
        with open(OUT / f"samples/{i:05d}.mp4", "rb") as file:
            frames = list(read_frames(file, None))
        mass = np.stack([np.asarray(frame.convert("L")) for frame in frames]) > 128
        found.append((mass[:, None] * GRID).sum((2, 3)) / mass.sum((1, 2)).clip(1)[:, None])
        if i < 8:
            tiles += [Image.open(OUT / f"{i}.png").convert("RGB"), *frames]
            labels += [f"given: {way}", *(f"frame {t}" for t in range(FRAMES))]
    save_png(OUT / "sheet.png", contact_sheet(tiles, labels, 2 * (FRAMES + 1)))
    paths = np.stack([centres for centres, _ in truth])
    for name, expected in {"its own frame": paths, "another clip's frame": np.roll(paths, len(WAYS), 0)}.items():
        distances = np.linalg.norm(np.stack(found) - expected, axis=2)
        within = (distances.max(1) < 2).sum()
        print(f"from the path of {name}: {distances.mean():.2f} px, and within 2 px throughout in {within} of 64")


if __name__ == "__main__":
    main()
