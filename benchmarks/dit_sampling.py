"""The DiT sampler's speed. On a CPU `quality` takes about an hour, half of it to train two small models once.

    python -m benchmarks.dit_sampling [one-device] [ranks] [counts] [quality]

one-device is part of `make gpu-check`: XL at 1024 px in bf16, beside diffusers' class, eager and compiled.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.timing import Turn, race, show
from common.defaults import PRESETS
from common.models.dit import DiT, DiTConfig
from common.models.families.dit import DIT
from common.models.text import Condition
from common.runtime.compiling import prepare_compiler
from common.runtime.devices import pick_device
from common.runtime.graphs import Graphed, default_capture
from common.sampling.flow import Prompts
from common.sampling.shortcuts import Shortcuts
from common.trt.engine import relative_error
from testbed.dit_counts import count
from testbed.flows import as_denoiser, dit_flow
from testbed.peer import as_diffusers

GPU = torch.cuda.is_available()
PRESET, SIDE, DTYPE = ("XL", 128, torch.bfloat16) if GPU else ("tiny", 32, torch.float32)  # the latent's side
JOBS = {  # the preset, the latent's (T, H, W), and a prompt's tokens
    "16B, 1024 px": ("16B", (1, 128, 128), 128),
    "16B, 81 frames of 480 x 832": ("16B", (21, 60, 104), 128),
    "XL, 1024 px": ("XL", (1, 128, 128), 128),
}


def _random_dit(device: torch.device) -> DiT:
    torch.manual_seed(0)
    with device:
        dit = DiT(DiTConfig(**PRESETS[PRESET], text_dim=768))  # type: ignore[arg-type]
    return dit.to(DTYPE).requires_grad_(False)


@torch.no_grad()
def measure(turn: Turn = contextlib.nullcontext) -> dict[str, Any]:
    """30 guided steps of denoising, on random weights. Both sides are compiled a block at a time."""
    device = pick_device()
    prepare_compiler()
    plain, compiled = _random_dit(device), _random_dit(device)
    stock, stock_compiled = as_diffusers(plain), as_diffusers(plain)
    stock_compiled.compile_repeated_blocks(fullgraph=True, dynamic=False)
    for block in compiled.double_blocks:
        block.compile(fullgraph=True, dynamic=False)
    noise = torch.randn(1, 16, 1, SIDE, SIDE, device=device)
    text, negative = torch.randn(2, 1, 32, 768, device=device, dtype=DTYPE)
    mask = torch.ones(1, 32, dtype=torch.bool, device=device)
    prompts = Prompts(Condition(text, mask), Condition(negative, mask), 4.0, apart=False)

    def theirs(model: Any) -> Callable[[], torch.Tensor]:
        def call(x: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
            return model(x.to(DTYPE), timestep, text)[0]

        return functools.partial(dit_flow().sample, as_denoiser(call), noise, prompts, 30)

    def ours(model: Graphed, steps: int = 30, **how: Any) -> Callable[[], torch.Tensor]:
        return functools.partial(dit_flow().sample, model, noise, prompts, steps, shortcuts=Shortcuts(**how))

    graphed, both = (
        Graphed(functools.partial(DIT.predict, model), default_capture(device)) for model in (plain, compiled)
    )
    rivals = {
        "diffusers": theirs(stock),
        "diffusers, compiled": theirs(stock_compiled),
        "ours": ours(graphed),
        "--compile": ours(both),
        "--fast": ours(graphed, 10, solver="multistep"),
        "--fast --compile": ours(both, 10, solver="multistep"),
    }
    latents = {name: rival() for name, rival in rivals.items()}
    with turn():
        seconds = race(rivals, 3)
    return {
        name: {
            "seconds": seconds[name],
            "speedup": seconds["diffusers"] / seconds[name],
            "latent_error": relative_error(latents[name], latents["diffusers"]),
        }
        for name in rivals
    }


def counts() -> None:
    print("| Job | GPUs | TFLOP | MB received | Collectives |")
    for name, job in JOBS.items():
        for size in (1, 2, 4, 8):
            tflop, received, collectives = count(*job, size).values()
            print(f"| {name} | {size} | {tflop:,.1f} | {received:,.0f} | {collectives} |", flush=True)


def main(tables: list[str]) -> None:
    from benchmarks import dit_quality, dit_ranks

    if not GPU:
        torch.set_num_threads(1)
    parts = {"one-device": lambda: show(measure()), "ranks": dit_ranks.main, "counts": counts}
    parts["quality"] = lambda: dit_quality.main([])
    for name in tables or parts:
        parts[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
