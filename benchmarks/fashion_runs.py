"""Runs of train_dit.py on Fashion-MNIST as pixels, on one CPU thread each."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

import prep_latents
import train_dit
from benchmarks.fashion import CLASSES, read_split
from common.files import write_json

OUT = Path("out/bench/fashion")
PICTURES = 10_000
HEAD = 32

Scores = dict[str, float]


@dataclass(frozen=True)
class Trial:
    flags: str
    steps: int
    width: int = 128
    layers: int = 4

    @property
    def folder(self) -> Path:
        words = f"{self.width} {self.layers} {self.steps} {self.flags.replace('--', '')}".split()
        return OUT / "_".join(words)


def prepare(out: Path = OUT) -> None:
    if (out / "latents/skipped.jsonl").exists():
        return
    (out / "pictures").mkdir(parents=True, exist_ok=True)
    for i, (pixels, label) in enumerate(zip(*read_split("train", PICTURES))):
        Image.fromarray(pixels).save(out / f"pictures/{i:05d}.png")
        (out / f"pictures/{i:05d}.txt").write_text(CLASSES[label])
    flags = "--vae pixels --size 32 --t5 google/flan-t5-small --t5-len 8 --clip none --dino --device cpu"
    prep_latents.main(["--src", str(out / "pictures"), "--out", str(out / "latents"), *flags.split()])


def train(trial: Trial) -> list[Scores]:
    """From the start. Returns each step's metrics."""
    torch.set_num_threads(1)
    shutil.rmtree(trial.folder, ignore_errors=True)
    trial.folder.mkdir(parents=True)
    shape = {"hidden_size": trial.width, "num_attention_heads": trial.width // HEAD, "num_layers": trial.layers}
    write_json(trial.folder / "shape.json", shape)
    flags = f"--data {OUT}/latents --model {trial.folder}/shape.json --out {trial.folder} --device cpu --batch 32"
    flags += f" --steps {trial.steps} --preview-every 0 --val-samples 512 --repa 0 {trial.flags}"
    train_dit.main(flags.split())
    shutil.rmtree(trial.folder / "checkpoints")
    return [json.loads(line) for line in (trial.folder / "metrics.jsonl").read_text().splitlines()]
