"""One sampling step of each published family at full width and a few blocks, beside diffusers' class.

    python -m benchmarks.family_step [--eager] [a family's name ...]

The times are for one thread in fp32, at 256 px with 128 text tokens. A CPU spends nearly all of that in the matrix
products, so it also counts what an eager step launches and moves outside of them, in bf16 at the usual size.
On a GPU, `make gpu-check` times whole pictures of FLUX.1 and clips of Wan 1.3B at full size.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.timing import Turn, race, release, show
from common.distillation.teacher import student_spec
from common.models.family import grid_positions, make_scheduler, pack
from common.models.frozen import Placement
from common.models.load import Model, open_model
from common.models.sequence_parallel import WHOLE
from common.models.text import Condition, pipeline_with
from common.runtime import fsdp
from common.runtime.counting import FusedAttention, storages
from common.runtime.devices import pick_dtype
from common.runtime.graphs import Graphed, default_capture
from common.sampling.flow import Flow, Prompts
from common.sampling.shortcuts import Shortcuts, fast_steps
from common.trt.engine import relative_error
from testbed.fp8 import find_torchao
from testbed.full_size import save_outline
from testbed.models import default_dtype

FEW_BLOCKS = {
    "flux": {"num_layers": 1, "num_single_layers": 2},
    "klein": {"num_layers": 1, "num_single_layers": 2},
    "qwen-image": {"num_layers": 2},
    "z-image": {"n_layers": 2, "n_refiner_layers": 1},
    "wan-small": {"num_layers": 4},
}
PRODUCTS = ("mm", "addmm", "bmm", "convolution", "_scaled_dot_product_flash_attention")


class FusedNorms(torch.overrides.TorchFunctionMode):
    """The meta device would spell out an RMSNorm, which on a GPU is one pass over a dense tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].contiguous().clone() if func is torch.nn.functional.rms_norm else func(*args, **kwargs or {})


class OtherWork(TorchDispatchMode):
    """Counts the operations that write a tensor, and the bytes that those beside products and attention move."""

    launches = moved = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if (storages(result) - storages(args) or name.endswith("_")) and "empty" not in name:
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
            self.launches += 1
            self.moved += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors) * (name not in PRODUCTS)
        return result


@dataclasses.dataclass
class Pair:
    """diffusers' transformer with random weights, and what loads ours from them."""

    model: Model
    device: torch.device
    dtype: torch.dtype

    def __post_init__(self) -> None:
        family, config = self.model.family, self.model.config
        torch.manual_seed(0)
        with self.device, default_dtype(self.dtype):
            self.stock = getattr(diffusers, family.transformer)(**family.exported_config(config)).requires_grad_(False)
        for name in {"x_pad_token", "cap_pad_token"} & dict(self.stock.named_parameters()).keys():
            getattr(self.stock, name).normal_()

    def ours(self, fp8: bool = False) -> Any:
        frozen, weights = self.model.frozen(self.dtype, fp8=fp8), self.stock.state_dict()
        frozen.load(Placement(), lambda name, _, rows: weights[name][rows], None, self.device)
        fsdp.allocate(frozen.model, self.device)
        return frozen.model

    def inputs(self, shape: tuple[int, int, int], tokens: int) -> tuple[Tensor, Condition]:
        config = self.model.config
        x = torch.randn(1, *self.model.spec.vae_on_meta(self.dtype).latent_shape(*shape), device=self.device)
        text, pooled = (x.new_empty(1, *size).normal_().to(self.dtype) for size in ((tokens, config.text_dim), (768,)))
        return x, Condition(text, pooled=pooled if config.pooled_dim else None)

    def stock_step(self, x: Tensor, condition: Condition) -> Callable[[], object]:
        """Returns the call that the family's pipeline makes in each step."""
        x, text, time, grid = x.to(self.dtype), condition.text, x.new_full((1,), 0.5), x.shape[3:]
        positions, halves = functools.partial(grid_positions, x.device), (grid[0] // 2, grid[1] // 2)
        arguments = {
            "flux": lambda: (
                pack(x),
                text,
                condition.pooled,
                time,
                positions(1, *halves),
                positions(text.shape[1], 1, 1) * 0,
                time,
            ),
            "flux2-klein": lambda: (
                x.flatten(2).mT,
                text,
                time,
                positions(1, *grid, 1),
                positions(1, 1, 1, text.shape[1]),
            ),
            "qwen-image": lambda: (pack(x), text, None, time, [[(1, *halves)]]),
            "z-image": lambda: (list(x), time, list(text)),
            "wan": lambda: (x, 1000 * time, text),
        }
        return functools.partial(self.stock, *arguments[self.model.family.name]())

    def own_step(self, ours: Any, x: Tensor, condition: Condition) -> Callable[[], object]:
        family = self.model.family
        return functools.partial(
            family.predict, ours, x, x.new_full((1,), 500), family.prepare(ours, x, condition), WHOLE
        )

    def compile(self, model: Any) -> None:
        for block in self.model.family.blocks(model):
            block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)


def open_outline(name: str, folder: Path, changes: dict[str, int]) -> Model:
    config = save_outline(name, folder) / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return open_model(folder)


@torch.no_grad()
def one_step(name: str, folder: Path, compiles: bool) -> dict[str, Any]:
    pair = Pair(open_outline(name, folder, FEW_BLOCKS[name]), torch.device("cpu"), torch.float32)
    ours, inputs = pair.ours(), pair.inputs((1, 256, 256), 128)
    rivals = {"diffusers": pair.stock_step(*inputs), "ours": pair.own_step(ours, *inputs)}
    found: dict[str, Any] = {"eager": race(rivals, 5, time.process_time)}
    if compiles:
        for model, step in zip((pair.stock, ours), rivals.values()):
            pair.compile(model)
            step()
        found["compiled"] = race(rivals, 5, time.process_time)
    return found


@torch.no_grad()
def count(name: str, folder: Path) -> dict[str, Any]:
    """Counts a step of the whole model, on the meta device."""
    model = open_outline(name, folder, {})
    shape = (81, 480, 832) if model.family.draws_clips else (1, 1024, 1024)
    found = {}
    with FusedAttention(), FusedNorms():
        pair = Pair(model, torch.device("meta"), torch.bfloat16)
        inputs = pair.inputs(shape, 512 if model.family.reads_padding else 128)
        steps = {"diffusers": pair.stock_step(*inputs), "ours": pair.own_step(pair.ours(), *inputs)}
        for rival, step in steps.items():
            with OtherWork() as work:
                step()
            found[rival] = {"launches": work.launches, "GB beside the products": work.moved / 1e9}
    return found


@torch.no_grad()
def whole_pictures(pair: Pair, shape: tuple[int, int, int], steps: int) -> dict[str, Any]:
    """Times each way from the encoded prompt to the latent."""
    import cache_dit

    model, family, spec = pair.model, pair.model.family, pair.model.spec
    (noise, condition), flow = pair.inputs(shape, 512), Flow(family, model.config, spec)
    pipe = pipeline_with(family.pipelines[0], transformer=pair.stock, scheduler=make_scheduler(spec))
    pipe.set_progress_bar_config(disable=True)
    options = {"height": shape[1], "width": shape[2], "guidance_scale": spec.usual_guidance, "output_type": "latent"}
    if family.draws_clips:
        options |= {"num_frames": shape[0], "latents": noise, "negative_prompt_embeds": -condition.text}
    else:
        options |= {"latents": pack(noise).to(pair.dtype), "pooled_prompt_embeds": condition.pooled}
    prompts = Prompts(condition, dataclasses.replace(condition, text=-condition.text), spec.usual_guidance, apart=False)
    seconds, latents = {}, {}

    def timed(name: str, draw: Callable[[int], Any], count: int = steps, warm_up: int = 3) -> None:
        draw(warm_up)
        seconds[name] = race({name: lambda: latents.update({name: draw(count)})}, 1)[name]

    def stock(count: int) -> Tensor:
        return pipe(prompt_embeds=condition.text, num_inference_steps=count, return_dict=False, **options)[0]

    def sampler(ours: Any) -> Callable[..., Tensor]:
        denoiser = Graphed(functools.partial(family.predict, ours), default_capture(pair.device))
        once = functools.partial(family.prepare, ours)
        return lambda count, flow=flow, prompts=prompts, **how: flow.sample(
            denoiser, noise, prompts, count, prepare=once, **how
        )

    timed("diffusers", stock)
    timed("ours", sampler(ours := pair.ours()))
    pair.compile(ours)
    timed("ours, compiled", compiled := sampler(ours))
    timed("ours, compiled, --fast", functools.partial(compiled, shortcuts=Shortcuts("multistep")), fast_steps(steps))
    student = dataclasses.replace(flow, spec=student_spec(flow, 4, noise.shape[2:]))
    unguided = prompts._replace(guidance=student.spec.usual_guidance)
    timed("ours, compiled, 4 steps", functools.partial(compiled, flow=student, prompts=unguided), 4, 4)
    del ours, compiled
    release()
    if find_torchao():
        pair.compile(ours := pair.ours(fp8=True))
        timed("ours, compiled, --fp8", sampler(ours))
    pair.compile(pair.stock)
    timed("diffusers, compiled", stock)
    cache_dit.enable_cache(pipe, cache_config=cache_dit.DBCacheConfig(Fn_compute_blocks=1))  # its fastest
    pair.compile(pair.stock)  # it has replaced some blocks' forward passes
    timed("cache-dit, compiled", stock, warm_up=1)
    error = relative_error(
        latents["ours"] if family.draws_clips else pack(latents["ours"]), latents["diffusers"].float()
    )
    speed_ups = {name: seconds["diffusers"] / each for name, each in seconds.items()}
    return {"steps": steps, "seconds": seconds, "speed-up": speed_ups, "latent_error": error}


def measure(turn: Turn = contextlib.nullcontext) -> dict[str, Any]:
    """On a CPU it runs narrow models at a small size, which only shows that the code works."""
    on_gpu, found = torch.cuda.is_available(), {}
    device = torch.device("cuda" if on_gpu else "cpu")
    with turn():
        for name, (shape, steps) in {"flux": ((1, 1024, 1024), 28), "wan-small": ((81, 480, 832), 24)}.items():
            with tempfile.TemporaryDirectory() as folder:
                model = open_outline(
                    name, Path(folder), {} if on_gpu else FEW_BLOCKS[name] | {"num_attention_heads": 1}
                )
                pair = Pair(model, device, pick_dtype("auto", device))
                found[name] = whole_pictures(pair, shape if on_gpu else (1, 64, 64), steps if on_gpu else 6)
            del pair
            release()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FEW_BLOCKS))
    parser.add_argument("--eager", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.names:
        with tempfile.TemporaryDirectory() as few, tempfile.TemporaryDirectory() as whole:
            show({name: count(name, Path(whole)) | one_step(name, Path(few), not args.eager)})


if __name__ == "__main__":
    main()
