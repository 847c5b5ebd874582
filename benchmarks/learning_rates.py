"""The default learning rate beside the best one, by the model's width and the length of the run.

    apt-get install dataset-fashion-mnist
    python -m benchmarks.learning_rates

Two layers learn Fashion-MNIST at 16 tokens a picture. Rates double or halve until the validation loss has risen on
both sides, and the best is the lowest point of the parabola through those three.
"""

import functools
import math
from typing import NamedTuple

import train_dit
from benchmarks.fashion_runs import Trial, kept, on_all_cores, prepare, train
from common.training.plan import default_lr

UNIT = 0.001  # the rates tried are this times a power of 2, so that they can be kept when the default changes


class Case(NamedTuple):
    optimizer: str
    width: int
    steps: int


SIZES = [(128, 250), (256, 250), (512, 250), (128, 2000)]
CASES = [Case(optimizer, width, steps) for optimizer in ("muon", "adamw") for width, steps in SIZES]


def trial(case: Case, power: int) -> Trial:
    flags = f"--optimizer {case.optimizer} --lr {UNIT * 2**power:g} --shift 1"
    return Trial(flags, case.steps, size=32, width=case.width, layers=2)


def validation_loss(case: Case, power: int) -> float:
    run = trial(case, power)
    return kept(run.folder / "scores.json", lambda: train(run)[-1])["val_loss"]


def row(case: Case) -> str:
    loss = functools.partial(validation_loss, case)
    flags = train_dit.parse_flags(f"--data . --optimizer {case.optimizer} --steps {case.steps}".split())
    default = default_lr(flags, case.width)
    power = math.floor(math.log2(default / UNIT))
    direction = 1 if loss(power + 1) < loss(power) else -1
    while loss(power + direction) < loss(power):
        power += direction
    below, middle, above = (loss(power + offset) for offset in (-1, 0, 1))
    best = UNIT * 2 ** (power + (below - above) / (2 * (below - 2 * middle + above)))
    tried = f"{UNIT * 2**power:g} | {below:.4f}, {middle:.4f}, {above:.4f}"
    return f"| {' | '.join(map(str, case))} | {tried} | {best:.2g} | {default:.2g} | {default / best:.2f} |"


def main() -> None:
    prepare([trial(CASES[0], 0)])
    with on_all_cores() as pool:
        print("\n".join(pool.map(row, CASES)))


if __name__ == "__main__":
    main()
