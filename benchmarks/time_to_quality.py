"""Training recipes on Fashion-MNIST (Zalando Research, MIT licence): quality against wall time, on one CPU thread.

    apt-get install dataset-fashion-mnist
    python -m benchmarks.time_to_quality        # about an hour; finished runs are kept in out/bench/fashion

The baseline (AdamW, uniform timesteps, no shift, the best of four learning rates) trains for --steps. Every
other recipe gets as many steps as fit in half of that time, by its own measured step time.
"""

import argparse
import json
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import train_dit
from benchmarks.fashion import CLASSES, SAMPLES, make_judge
from benchmarks.fashion_runs import OUT, prepare
from common.pixels import contact_sheet, save_png, to_pil
from common.sampling import load_pipeline

SEEDS = (0, 1)
BASELINE, RATES = "--optimizer adamw --timesteps uniform --shift 1", (0.002, 0.004, 0.008, 0.016)
RECIPES = {
    "Default": "",
    "Default, no shift": "--shift 1",
    "Default, uniform timesteps": "--timesteps uniform",
    "Default, AdamW": "--optimizer adamw",
    "Default + REPA": "--repa 0.5",
    "Default + token drop": "--token-drop 0.5",
    "Baseline": BASELINE,
}


def train(out: Path, run: Path, flags: str, steps: int, seed: int) -> list[dict[str, float]]:
    fixed = f"--model tiny --batch 64 --device cpu --preview-every 0 --val-samples 0 --steps {steps} --seed {seed}"
    train_dit.main(["--data", str(out / "latents"), "--out", str(run), *fixed.split(), "--repa", "0", *flags.split()])
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=OUT)
    args = parser.parse_args()
    prepare(args.out)
    torch.set_num_threads(1)
    path = args.out / "results.json"
    results: dict[str, Any] = json.loads(path.read_text()) if path.exists() else {}

    def cached(key: str, compute: Callable[[], Any]) -> Any:
        if key not in results:
            results[key] = compute()
            path.write_text(json.dumps(results, indent=1))
        return results[key]

    def step_times() -> dict[str, dict[str, float]]:
        lines: dict[str, list[dict[str, float]]] = {flags: [] for flags in RECIPES.values()}
        for flags in [*lines] * 4:  # in turns, so that a drifting machine treats them alike
            shutil.rmtree(args.out / "timing", ignore_errors=True)
            lines[flags] += train(args.out, args.out / "timing", flags, 18, 0)[3:]
        return {
            flags: {name: statistics.median(line[name] for line in found) for name in ("seconds", "data_seconds")}
            for flags, found in lines.items()
        }

    timing = cached("step times", step_times)
    judge = make_judge()

    def quality(flags: str, steps: int, seed: int) -> dict[str, float]:
        name = f"{flags} {steps} {seed}".strip()

        def run() -> dict[str, float]:
            folder = args.out / name.replace("--", "").replace(" ", "_")
            train(args.out, folder, flags, steps, seed)
            pipeline, wanted = load_pipeline(folder), torch.arange(SAMPLES) % 10
            batches = [range(i, i + 100) for i in range(0, SAMPLES, 100)]
            samples = torch.cat(
                [pipeline([CLASSES[i % 10] for i in b], b, steps=12, guidance=1)[:, :, 0] for b in batches]
            )
            save_png(folder / "samples.png", contact_sheet([to_pil(sample) for sample in samples[:100]]))
            return judge(samples, wanted)

        return cached(name, run)

    def row(name: str, flags: str, steps: int, seconds: float) -> None:
        runs = [quality(flags, steps, seed) for seed in SEEDS]
        scores = [
            ", ".join(f"{run[key]:{form}}" for run in runs) for key, form in (("frechet", ".2f"), ("accuracy", ".0%"))
        ]
        print(f"| {name} | {steps} | {steps * seconds:.0f} | {' | '.join(scores)} |", flush=True)

    rate = min(RATES, key=lambda lr: quality(f"{BASELINE} --lr {lr}", args.steps, 0)["frechet"])
    budget = args.steps * timing[BASELINE]["seconds"] / 2
    row(f"Baseline, lr {rate}", f"{BASELINE} --lr {rate}", args.steps, timing[BASELINE]["seconds"])
    for name, flags in RECIPES.items():
        seconds = timing[flags]["seconds"]
        row(name, flags + (f" --lr {rate}" if "adamw" in flags else " --lr 0.012"), int(budget / seconds), seconds)
    print(f"waiting for data: at most {max(t['data_seconds'] / t['seconds'] for t in timing.values()):.2%} of a step")


if __name__ == "__main__":
    main()
