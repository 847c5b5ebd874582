"""Training on one long clip whose tokens are cut over ranks.

    python -m benchmarks.long_sample [timed] [counted]        # it needs an idle machine

timed: a step of a Wan LoRA on 1 and 2 CPU ranks of one thread each, and the peak of what a step allocates on a rank.
counted: the plan for Wan 14B on 81 frames of 720 x 1280 on eight GPUs of 24 GiB, and its step on fake tensors.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import prep_latents
import train_dit
from benchmarks.small_gpu import card
from benchmarks.timing import on_one_and_two, race, show
from common.models.planner import GIB
from common.pixels import save_mp4
from common.runtime import ranks
from common.runtime.counting import Memory
from common.training.run import Feed
from common.training.setup import set_up
from testbed import family_models
from testbed.full_size import Case, counting, save_outline

SHAPE = {"num_attention_heads": 12, "attention_head_dim": 64, "ffn_dim": 3072, "num_layers": 3}
FRAMES, SIDE, TEXT, ROUNDS = 29, 256, 64, 9  # 2,048 tokens


def steps(flags: str, world: ranks.World) -> dict[str, Callable[[], object]]:
    run = set_up(train_dit.parse_flags(flags.split()), world)
    feed = Feed(run, range(1, ROUNDS + 4))

    def step() -> object:
        return train_dit.train_step(run, 1, feed.take()[1], stop=False)[0]["loss"]

    def peak() -> int:
        with Memory() as memory:
            step()
        return memory.peak

    return {"step": step, "peak": peak}


def timed(folder: Path) -> dict[str, Any]:
    family_models.wan(**SHAPE).save_pretrained(folder / "wan")
    save_mp4(folder / "clips/a.mp4", torch.rand(3, FRAMES, SIDE, SIDE) * 2 - 1, 16)
    prep = f"--model {folder}/wan --src {folder}/clips --caption cat --frames {FRAMES} --size {SIDE} --device cpu"
    prep_latents.main(f"{prep} --out {folder}/data".split())
    flags = f"--init {folder}/wan --data {folder}/data --lora-rank 16 --batch 1 --t5-len {TEXT} --out {folder}/run"
    with on_one_and_two(steps, f"{flags} --device cpu --gpu-memory 80") as works:
        losses, peaks = ([works[f"{name} on {count}"]() for count in (1, 2)] for name in ("step", "peak"))
        seconds = race({name: work for name, work in works.items() if name.startswith("step")}, ROUNDS)
    ratios = {"speed-up": seconds["step on 1"] / seconds["step on 2"], "activations": peaks[1] / peaks[0]}
    return {"seconds": seconds, "MB": [peak / 1e6 for peak in peaks], "first loss": losses, **ratios}


def counted(folder: Path) -> dict[str, Any]:
    found = {}
    for batch in (8, 4, 1):
        case = Case(save_outline("wan", folder / str(batch)), (81, 720, 1280), 512, f"--batch {batch}")
        planner = case.planner(8)
        plan = planner.choose(card(24), encoder_stays=False)
        planner.describe(plan, card(24))
        planned = sum(size for part, size in planner.usage(plan).stages["training"].items() if part != "VAE")
        with counting(8) as (world, memory):
            case.trainer(plan, world)(1)
        found[f"batch {batch}"] = {"ranks a sample": plan.team, "planned": planned / GIB, "counted": memory.peak / GIB}
    return found


if __name__ == "__main__":
    for part in (timed, counted):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as temporary:
                show(part(Path(temporary)))
