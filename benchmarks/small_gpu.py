"""The published models on small GPUs, at full size: each card's plan, its memory and its traffic over PCIe.

    python -m benchmarks.small_gpu [--count] [--quantize] [a part of a model's name ...]

--count also runs the trainer's and the sampler's own code under the smallest card's plan, on fake tensors. On a GPU,
`make gpu-check` runs that code on random weights, with the allocator capped at that card's size.
"""

import argparse
import contextlib
import io
import math
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import Turn, release
from common.errors import UserError
from common.models.planner import GIB, Budget
from common.runtime import ranks
from common.runtime.compiling import can_compile
from testbed.full_size import Case, counting, save_outline

PICTURE, CLIP = (1, 1024, 1024), (81, 480, 832)
CARDS = (8, 12, 16, 24, 48, 80)
PCIE = 25e9  # bytes a second
MODELS = {  # its outline, its shape, a caption's tokens, and the smallest card that it is meant for
    "FLUX.1 dev": ("flux", PICTURE, 512, 8),
    "Qwen-Image": ("qwen-image", PICTURE, 128, 12),
    "Z-Image": ("z-image", PICTURE, 128, 8),
    "FLUX.2 klein 4B": ("klein", PICTURE, 512, 8),
    "JoyAI-Image": ("joyai", PICTURE, 128, 8),
    "Wan 2.1 1.3B": ("wan-small", CLIP, 512, 12),
    "Wan 2.1 14B": ("wan", CLIP, 512, 24),
}
RELATIVES = {  # the same, for models that are only planned. Each gets a reference, or a first frame.
    "FLUX.1 Kontext": ("kontext", PICTURE, 512, 12),
    "Qwen-Image-Edit-2511": ("qwen-2511", PICTURE, 320, 12),
    "Wan 2.2 5B": ("wan-5b", (121, 704, 1280), 512, 24),
    "Wan 2.2 I2V A14B": ("a14b-i2v", CLIP, 512, 24),
}


def card(gib: float) -> Budget:
    return Budget(gib * GIB, math.inf)


def flops_of(case: Case) -> float:
    """Returns the operations of one forward pass. Only an edit's reference adds tokens."""
    pictures = 2 if case.has_reference and case.flow.spec.editing else 1
    return case.flow.config.flops(pictures * case.flow.tokens(case.work.extent), case.text)


def training_row(case: Case, planner: Any, gib: int) -> str:
    """Traffic and arithmetic are for one sample. The last figure is the speed up to which the one hides the other."""
    plan = planner.choose(card(gib), encoder_stays=False)
    usage, sizes, blocks = planner.usage(plan), planner.frozen.sizes(plan.placement), planner.depth
    inputs = usage.host["blocks' inputs"]
    traffic = 2 * sizes.traffic + sizes.modulation / 32
    passes = 2 + plan.recomputed / blocks
    flops = passes * flops_of(case)
    hidden = f"{flops / (traffic / PCIE) / 1e12:,.0f}" if traffic else ""
    cells = [f"{usage.gpu_bytes / GIB:.1f}", f"{usage.host_bytes / GIB:.1f}", "yes" * plan.placement.ahead]
    cells += [
        f"{plan.recomputed}" + f", with {2 * inputs / 1e9:.0f} GB of inputs to and from the host" * plan.inputs_on_host,
        f"{plan.placement.streamed} of {blocks}",
    ]
    return " | ".join([*cells, f"{traffic / 1e9:.1f}", hidden])


def sampling_row(case: Case, gib: int) -> str:
    """Traffic and arithmetic are for one step, with its guidance."""
    with contextlib.redirect_stdout(said := io.StringIO()):
        plan = case.plan_sampling(card(gib))
    frozen = case.model.frozen(torch.bfloat16, "int8" if case.flags else None)
    sizes, rows = frozen.sizes(plan.placement), 1 + case.flow.is_guided(case.flow.spec.usual_guidance)
    traffic = sizes.traffic + sizes.modulation * rows / 32
    flops = rows * flops_of(case)
    hidden = f"{flops / (traffic / PCIE) / 1e12:,.0f}" if traffic else ""
    gpu, host = (line.split()[1] for line in said.getvalue().splitlines()[1:])
    streamed = f"{plan.placement.streamed} of {frozen.depth}" + ", VAE in tiles" * plan.tiles
    return " | ".join([gpu, host, "yes" * plan.placement.ahead, streamed, f"{traffic / 1e9:.1f}", hidden])


def count(case: Case, gib: int) -> dict[str, float]:
    """Returns the GiB of a step as planned and as counted, without the VAE and the text encoder."""
    planner = case.planner()
    training = planner.choose(card(gib), encoder_stays=False)
    planned = sum(size for part, size in planner.usage(training).stages["training"].items() if part != "VAE")
    with counting() as (world, memory):
        case.trainer(training, world)(2)
    found = {"training, planned": planned, "training, counted": memory.peak}
    sampling = case.plan_sampling(card(gib))
    with counting() as (world, memory):
        case.sampler(sampling, world.device)(1)
    return {name: round(size / GIB, 2) for name, size in (found | {"denoising, counted": memory.peak}).items()}


def timed(step: Any, warm_up: int, size: int) -> dict[str, float]:
    step(warm_up)
    torch.cuda.synchronize()
    began = time.perf_counter()
    step(size)
    torch.cuda.synchronize()
    return {"seconds": (time.perf_counter() - began) / size, "peak_gib": torch.cuda.max_memory_allocated() / GIB}


def run_capped(case: Case, gib: float, world: ranks.World) -> dict[str, Any]:
    """Returns the peak, and the seconds of one sample in training and of one step in sampling."""
    torch.cuda.set_per_process_memory_fraction(min(card(gib).gpu * 1.05 / torch.cuda.mem_get_info()[1], 1.0))
    try:
        release()
        training = case.planner().choose(card(gib), encoder_stays=False)
        found = {"training": timed(case.trainer(training, world, can_compile(world.device)), 1, 2)}
        release()
        return found | {"sampling": timed(case.sampler(case.plan_sampling(card(gib)), world.device), 2, 2)}
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def measure(turn: Turn = contextlib.nullcontext) -> dict[str, Any]:
    jobs = [("FLUX.1 dev", 24, ""), *((name, MODELS[name][3], "") for name in MODELS if "Joy" not in name)]
    jobs.append(("FLUX.1 dev", 8, "--quantize int8"))
    found = {}
    with turn(), ranks.launch() as world:
        for name, gib, flags in jobs:
            outline, shape, text, _ = MODELS[name]
            with tempfile.TemporaryDirectory() as folder:
                case = Case(save_outline(outline, Path(folder)), shape, text, flags)
                found[f"{name} in {gib} GiB {flags}".strip()] = run_capped(case, gib, world)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--count", action="store_true")
    parser.add_argument("--quantize", action="store_const", const="--quantize int8", default="")
    args = parser.parse_args()
    for name, (outline, shape, text, smallest) in (MODELS | RELATIVES).items():
        if args.names and not any(word in name for word in args.names):
            continue
        with tempfile.TemporaryDirectory() as folder:
            case = Case(
                save_outline(outline, Path(folder)), shape, text, args.quantize, has_reference=name in RELATIVES
            )
            rows = {"training": partial(training_row, case, case.planner()), "sampling": partial(sampling_row, case)}
            for stage, row in rows.items():
                for gib in CARDS:
                    try:
                        print(f"| {name}, {stage} | {gib} | {row(gib)} |", flush=True)
                    except UserError as error:
                        print(f"| {name}, {stage} | {gib} | {error} |", flush=True)
            if args.count and name in MODELS:
                print(name, count(case, smallest), flush=True)


if __name__ == "__main__":
    main()
