"""What distill_dit.py's students draw, beside their teacher at the same cost. One thread, and default flags.

    python -m benchmarks.distill [latent] [pixel] [cost] [--sample-steps N ...]

The constants were chosen on 200-step trials with both models. Students are kept in out/bench/trained. The seeds are
new to them, but the prompts are not, since these models know only ten.
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import distill_dit
from benchmarks import trained
from benchmarks.dit_quality import PICTURES, decibels, decode, denoise
from benchmarks.fashion import SAMPLES, make_judge
from benchmarks.small_gpu import MODELS
from benchmarks.timing import race
from common.distillation.report import spread
from common.pixels import contact_sheet, save_png, to_pil
from common.sampling import DiTPipeline, load_pipeline
from testbed.full_size import save_outline

DEFAULT = "Euler, 30 steps"


def student(kind: str, steps: int) -> DiTPipeline:
    out, prompts = trained.HOME / f"{kind}-in-{steps}", trained.HOME / "prompts.txt"
    if not (out / "report.json").exists():
        model, began = trained.dit(kind), time.process_time()
        prompts.write_text("\n".join(trained.PROMPTS))
        distill_dit.main(f"--model {model} --prompts {prompts} --sample-steps {steps} --out {out} --device cpu".split())
        print(f"distilling took {time.process_time() - began:.0f} CPU-seconds")
    return load_pipeline(out)


def compare(kind: str, counts: list[int]) -> None:
    teacher = load_pipeline(trained.dit(kind))
    ways: dict[str, Any] = {DEFAULT: (teacher, 30, 60), "Euler, 10 steps": (teacher, 10, 20)}
    for count in counts:
        ways[f"Euler, {count // 2} steps"] = (teacher, count // 2, count)
        ways[f"Student, {count} steps"] = (student(kind, count), count, count)
    judge, wanted = make_judge(teacher.vae), torch.arange(SAMPLES) % 10
    converged = decode(teacher, denoise(teacher, PICTURES, steps=200, solver="multistep"))
    timed = {name: functools.partial(denoise, model, PICTURES, steps=steps) for name, (model, steps, _) in ways.items()}
    seconds = race(timed, 3, time.process_time)
    drawn = {name: decode(model, denoise(model, SAMPLES, steps=steps)) for name, (model, steps, _) in ways.items()}
    spreads = {name: sum(spread(list(each[i:300:10])) for i in range(10)) for name, each in drawn.items()}
    print(
        f"| {kind} | Evaluations | Speed-up | dB from converged | From the default | Distance | Accuracy | Diversity |"
    )
    for name, pictures in drawn.items():
        cells = [name, ways[name][2], f"{seconds[DEFAULT] / seconds[name]:.1f}x"]
        cells += [decibels(pictures[:PICTURES], other[:PICTURES]) for other in (converged, drawn[DEFAULT])]
        cells += ["{frechet:.1f} | {accuracy:.1%}".format(**judge(pictures, wanted))]
        print("|", " | ".join(map(str, [*cells, f"{spreads[name] / spreads[DEFAULT]:.0%}"])), "|", flush=True)
    tiles, labels = (
        [to_pil(x) for each in drawn.values() for x in each[:10]],
        [name for name in drawn for _ in range(10)],
    )
    save_png(Path(f"out/bench/distill-{kind}.png"), contact_sheet(tiles, labels, 10))


def cost() -> None:
    """Prints the dry run of each published model, at its own size on a GPU of 80 GiB."""
    for name, (outline, *_) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            print(f"== {name}")
            (prompts := Path(folder, "prompts.txt")).write_text("a red cat " * 20)
            distill_dit.main(
                f"--model {save_outline(outline, Path(folder))} --prompts {prompts} --dry-run --gpu-memory 80".split()
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["latent", "pixel", "cost"])
    parser.add_argument("--sample-steps", nargs="+", type=int, default=[2, 4, 8])
    args = parser.parse_args()
    torch.set_num_threads(1)
    for kind in args.kinds:
        if kind == "cost":
            cost()
        else:
            compare(kind, args.sample_steps)


if __name__ == "__main__":
    main()
