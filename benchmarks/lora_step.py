"""A step of a FLUX.1 LoRA at full width and a few blocks, beside a plain loop of diffusers and peft.

    python -m benchmarks.lora_step

All recompute every block, so their activations take the same memory, which is counted too. On a CPU it runs on one
thread in fp32, at 256 px with 128 text tokens. If DiffSynth is installed, its FLUX model and its checkpointing run in
the same loop.
"""

import contextlib
import dataclasses
import importlib.util
import json
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import peft
import torch
from torch import Tensor

from benchmarks.timing import Turn, race, show
from common.models.family import grid_positions
from common.runtime import ranks
from common.runtime.compiling import can_compile
from common.runtime.devices import pick_dtype
from common.training.lora import DEFAULT_TARGETS
from testbed.counting import MemoryUnderFsdp
from testbed.full_size import Case, save_outline
from testbed.models import default_dtype

BLOCKS = {"num_layers": 1, "num_single_layers": 2}


def peft_loop(model: Any, targets: list[str], predict: Callable[[], Tensor]) -> Callable[[], object]:
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=16, lora_alpha=16, target_modules=targets), model.requires_grad_(False)
    )
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4)

    def step() -> None:
        predict().float().square().mean().backward()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def peers(side: int, text: int, device: torch.device, dtype: torch.dtype) -> dict[str, Callable[[], object]]:
    cells = side // 16
    with device, default_dtype(dtype):
        model = diffusers.FluxTransformer2DModel(guidance_embeds=True, **BLOCKS)
        tokens, states, pooled, one = (
            torch.randn(1, cells**2, 64),
            torch.randn(1, text, 4096),
            torch.randn(1, 768),
            torch.ones(1),
        )
        places = (grid_positions(device, 1, cells, cells).float(), torch.zeros(text, 3))
    model.enable_gradient_checkpointing()
    layers = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear) and "blocks" in name]
    targets = [name for name in layers if re.search(DEFAULT_TARGETS, name)]
    found = {
        "diffusers": peft_loop(model, targets, lambda: model(tokens, states, pooled, one / 2, *places, one).sample)
    }
    if importlib.util.find_spec("diffsynth"):
        found["DiffSynth"] = diffsynth(states, pooled, side)
    return found


def diffsynth(states: Tensor, pooled: Tensor, side: int) -> Callable[[], object]:
    from diffsynth.models.flux_dit import FluxDiT
    from diffsynth.pipelines.flux_image import model_fn_flux_image

    with torch.device("meta"):
        model = FluxDiT(num_blocks=BLOCKS["num_layers"])
    del model.single_blocks[BLOCKS["num_single_layers"] :]
    for parameter in model.to(states.dtype).to_empty(device=states.device).parameters():
        torch.nn.init.normal_(parameter, std=0.01)
    inputs = {"latents": states.new_ones(1, 16, side // 8, side // 8), "timestep": states.new_full((1,), 500)}
    inputs |= {"prompt_emb": states, "pooled_prompt_emb": pooled, "guidance": states.new_ones(1)}
    inputs["text_ids"] = states.new_zeros(1, states.shape[1], 3)
    targets = [
        "a_to_qkv",
        "b_to_qkv",
        "a_to_out",
        "b_to_out",
        "ff_a.0",
        "ff_a.2",
        "ff_b.0",
        "ff_b.2",
        "to_qkv_mlp",
        "proj_out",
    ]
    return peft_loop(model, targets, lambda: model_fn_flux_image(model, **inputs, use_gradient_checkpointing=True))


def measure(turn: Turn = contextlib.nullcontext) -> dict[str, Any]:
    with turn(), tempfile.TemporaryDirectory() as scratch, ranks.launch() as world:
        on_gpu, dtype = world.device.type == "cuda", pick_dtype("auto", world.device)
        side, text = (1024, 512) if on_gpu else (256, 128)
        config = save_outline("flux", Path(scratch)) / "transformer/config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | BLOCKS))
        case = Case(Path(scratch), (1, side, side), text, dtype=dtype)
        plan = dataclasses.replace(case.planner().as_given(False), batch=1, recomputed=sum(BLOCKS.values()))
        ours = case.trainer(plan, world)
        rivals = {"ours": lambda: ours(1), **peers(side, text, world.device, dtype)}
        megabytes = {}
        for name, step in rivals.items():
            step()
            with MemoryUnderFsdp() as memory:
                step()
            megabytes[name] = memory.peak / 1e6
        if can_compile(world.device):
            compiled = case.trainer(plan, world, compile=True)
            compiled(1)
            rivals["ours, compiled"] = lambda: compiled(1)
        seconds = race(rivals, 3, time.perf_counter if on_gpu else time.process_time)
    return {
        "seconds": seconds,
        "speed over diffusers": {name: seconds["diffusers"] / each for name, each in seconds.items()},
        "MB in a step": megabytes,
    }


if __name__ == "__main__":
    if not torch.cuda.is_available():
        torch.set_num_threads(1)
    show(measure())
