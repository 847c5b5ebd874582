"""Does a clip's motion follow its prompt? Prep, training, sampling and distilling on MP4s of a moving disc.

python -m benchmarks.motion        # ten CPU-minutes; leaves the frames in out/bench/motion/run.png and student.png
"""

import itertools
from pathlib import Path

import numpy as np
import torch

import distill_dit
import prep_latents
import sample_dit
import train_dit
from common.pixels import contact_sheet, save_mp4, save_png
from testbed.videos import read_frames

OUT, SIZE, FRAMES = Path("out/bench/motion"), 24, 4
WAYS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}


def main() -> None:
    rng, grid = np.random.default_rng(0), np.mgrid[:SIZE, :SIZE]
    for i, (way, step) in zip(range(128), itertools.cycle(WAYS.items())):
        centres = rng.uniform(9, 14, 2) + np.outer(np.arange(FRAMES) - 1.5, step) * 3
        disc = (4.5 - np.linalg.norm(grid - centres[:, :, None, None], axis=1)).clip(0, 1)
        if not (OUT / f"clips/{i}.txt").exists():
            save_mp4(OUT / f"clips/{i}.mp4", torch.tensor(disc * 2 - 1)[None], 4)
            (OUT / f"clips/{i}.txt").write_text(f"moving {way}")
    encoders = "--vae pixels --t5 google/flan-t5-small --t5-len 4 --clip none"
    prep_latents.main(f"--src {OUT}/clips --out {OUT}/latents --size {SIZE} --frames {FRAMES} {encoders}".split())
    train_dit.main(f"--data {OUT}/latents --out {OUT}/run --model tiny --steps 700 --batch 16 --lr 0.012".split())
    (OUT / "prompts.txt").write_text("\n".join(f"moving {way}" for way in WAYS))
    score("run", "--guidance 2")
    distill_dit.main(
        f"--model {OUT}/run --prompts {OUT}/prompts.txt --guidance 2 --steps 300 --out {OUT}/student".split()
    )
    score("student")


def score(model: str, flags: str = "") -> None:
    samples, grid = OUT / f"{model}-samples", np.mgrid[:SIZE, :SIZE]
    job = f"--model {OUT / model} --prompts {OUT}/prompts.txt --out {samples} --per-prompt 16 --overwrite {flags}"
    sample_dit.main(job.split())
    hits, tiles, labels = 0, [], []
    for i, way in enumerate(way for way in WAYS for _ in range(16)):
        with open(samples / f"{i:05d}.mp4", "rb") as file:
            frames = list(read_frames(file, None))
        mass = np.stack([np.asarray(frame.convert("L")) for frame in frames]) > 128
        centres = (mass[:, None] * grid).sum((2, 3)) / mass.sum((1, 2)).clip(1)[:, None]
        hits += bool((np.diff(centres, axis=0) @ WAYS[way] > 1).all())  # the real disc moves 3 px a frame
        if i % 16 < 2:
            tiles += frames
            labels += [f"{way}, frame {t}" for t in range(FRAMES)]
    save_png(OUT / f"{model}.png", contact_sheet(tiles, labels, 2 * FRAMES))
    print(f"{model}: {hits} of 64 clips move the prompted way by over 1 px in every frame")


if __name__ == "__main__":
    main()
