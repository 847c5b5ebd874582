"""Training recipes on Fashion-MNIST (Zalando Research, MIT licence): quality against wall time, on one CPU thread.

    apt-get install dataset-fashion-mnist
    python -m benchmarks.time_to_quality        # finished runs are kept in out/bench/fashion

The baseline trains for STEPS, at the rate that was best on seed 0. Every other recipe gets as many steps as fit in a
quarter of that time, by its own measured step time. All are compared on seed 1, which chose nothing.
"""

import functools
import statistics

import torch

from benchmarks.fashion import CLASSES, SAMPLES, make_judge
from benchmarks.fashion_runs import OUT, Scores, Trial, kept, on_all_cores, prepare, train
from common.pixels import contact_sheet, save_png, to_pil
from common.sampling import load_pipeline

SIZE = 64
STEPS = 2000
SPEED_UP = 4
BASELINE = "--optimizer adamw --timesteps uniform --shift 1 --plain-start"
RATES = (0.002, 0.004, 0.008)
RECIPES = {
    "Default": "",
    "Default, `--plain-start`": "--plain-start",
    "Default + REPA": "--repa 0.5",
    "Default + token drop": "--token-drop 0.5",
}
shared_judge = functools.cache(functools.partial(make_judge, size=SIZE))


def step_seconds() -> Scores:
    seconds: dict[str, list[float]] = {flags: [] for flags in (BASELINE, *RECIPES.values())}
    for flags in [*seconds] * 4:  # in turns, so that a drifting machine treats them alike
        seconds[flags] += [line["seconds"] for line in train(Trial(flags, 12, SIZE))[3:]]
    return {flags: statistics.median(found) for flags, found in seconds.items()}


def train_and_judge(trial: Trial) -> Scores:
    train(trial)
    pipeline = load_pipeline(trial.folder)
    batches = [range(i, i + 50) for i in range(0, SAMPLES, 50)]
    drawn = [pipeline([CLASSES[i % 10] for i in seeds], seeds, steps=12, guidance=1) for seeds in batches]
    samples = torch.cat(drawn)[:, :, 0]
    save_png(trial.folder / "samples.png", contact_sheet([to_pil(sample) for sample in samples[:100]]))
    return shared_judge()(samples, torch.arange(SAMPLES) % 10)


def quality(trial: Trial) -> Scores:
    return kept(trial.folder / "scores.json", functools.partial(train_and_judge, trial))


def row(name: str, trial: Trial, seconds: float) -> str:
    scores = quality(trial)
    return (
        f"| {name} | {trial.steps} | {trial.steps * seconds:.0f} | {scores['frechet']:.0f} | {scores['accuracy']:.0%} |"
    )


def main() -> None:
    prepare([Trial(flags, STEPS, SIZE) for flags in RECIPES.values()])
    seconds = kept(OUT / "step_seconds.json", step_seconds)
    budget = STEPS * seconds[BASELINE] / SPEED_UP
    tuning = {rate: Trial(f"{BASELINE} --lr {rate}", STEPS, SIZE) for rate in RATES}
    rivals = {name: Trial(f"{flags} --seed 1", int(budget / seconds[flags]), SIZE) for name, flags in RECIPES.items()}
    with on_all_cores() as pool:
        list(pool.map(quality, [*tuning.values(), *rivals.values()]))
    for rate, trial in tuning.items():
        print(row(f"Baseline, rate {rate}, seed 0", trial, seconds[BASELINE]))
    best = min(RATES, key=lambda rate: quality(tuning[rate])["frechet"])
    print(row(f"Baseline, rate {best}", Trial(f"{BASELINE} --lr {best} --seed 1", STEPS, SIZE), seconds[BASELINE]))
    for name, trial in rivals.items():
        print(row(name, trial, seconds[RECIPES[name]]))


if __name__ == "__main__":
    main()
