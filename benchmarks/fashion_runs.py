"""Runs of train_dit.py on Fashion-MNIST as pixels, on one CPU thread each."""

import json
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import torch

import prep_latents
import train_dit
from benchmarks.fashion import CLASSES, write_pictures
from common.files import read_json, write_json
from common.runtime.ranks import own_cores

OUT = Path("out/bench/fashion")
PICTURES = 10_000
HEAD = 32

Scores = dict[str, float]


@dataclass(frozen=True)
class Trial:
    flags: str
    steps: int
    size: int  # in pixels, 8 to a token
    width: int = 128
    layers: int = 4

    @property
    def folder(self) -> Path:
        words = f"{self.size} {self.width} {self.layers} {self.steps} {self.flags.replace('--', '')}".split()
        return OUT / "_".join(words)

    @property
    def aligns(self) -> bool:
        return "--repa" in self.flags

    @property
    def data(self) -> Path:
        return OUT / f"latents_{self.size}{'_dino' if self.aligns else ''}"


def prepare(trials: Sequence[Trial]) -> None:
    for trial in trials:
        if not (trial.data / "skipped.jsonl").exists():
            pictures = write_pictures(OUT / "pictures", PICTURES, CLASSES)
            flags = f"--src {pictures} --out {trial.data} --vae pixels --size {trial.size} --device cpu"
            flags += " --t5 google/flan-t5-small --t5-len 8 --clip none" + (" --dino" if trial.aligns else "")
            prep_latents.main(flags.split())


def train(trial: Trial) -> list[Scores]:
    """From the start. Returns each step's metrics."""
    torch.set_num_threads(1)
    shutil.rmtree(trial.folder, ignore_errors=True)
    trial.folder.mkdir(parents=True)
    shape = {"hidden_size": trial.width, "num_attention_heads": trial.width // HEAD, "num_layers": trial.layers}
    write_json(trial.folder / "shape.json", shape)
    flags = f"--data {trial.data} --model {trial.folder}/shape.json --out {trial.folder} --device cpu --batch 32"
    flags += f" --steps {trial.steps} --preview-every 0 --val-samples 256 --val-every {trial.steps} {trial.flags}"
    train_dit.main(flags.split())
    if not (trial.folder / "model").exists():  # its scores must not be kept as those of a whole run
        raise RuntimeError(f"{trial.folder} was stopped early: run the benchmark again")
    shutil.rmtree(trial.folder / "checkpoints")
    return [json.loads(line) for line in (trial.folder / "metrics.jsonl").read_text().splitlines()]


def kept(path: Path, measure: Callable[[], Scores]) -> Scores:
    """So that a benchmark that was stopped goes on where it was."""
    if not path.exists():
        write_json(path, measure())
    return read_json(path)


def on_all_cores() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(own_cores(), get_context("spawn"))
