"""SDXL on one device beside stock diffusers, from the prompt to the picture, on random weights.

python -m benchmarks.sdxl_one_device        # a GPU: full size, 1024 px, fp16. A CPU: a small model, 256 px
"""

import contextlib
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from benchmarks.timing import Turn, race, show
from common.runtime import ranks
from common.runtime.devices import pick_device
from common.sdxl.denoiser import Options
from common.sdxl.pipeline import SDXLPipeline
from common.trt.engine import relative_error
from testbed import models

GPU = torch.cuda.is_available()
PROMPT, SIDE = "a photo of a cat", 1024 if GPU else 256
JOB: dict[str, Any] = {"num_inference_steps": 50 if GPU else 12, "height": SIDE, "width": SIDE}


def stock_pipeline(device: torch.device) -> Any:
    with device:
        pipe = models.sdxl("full" if GPU else "small")
    pipe.scheduler = type(pipe.scheduler).from_config(pipe.scheduler.config)  # its tables belong on the host
    pipe.to(dtype=torch.float16 if GPU else torch.float32)
    torch.cuda.empty_cache()
    return pipe


@contextlib.contextmanager
def cold_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        yield
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]


def second_start(threads: int) -> float:
    """Seconds of the first compiled call, in a new process that finds the kernels in the cache."""
    torch.set_num_threads(threads)
    with ranks.launch() as world:
        stock = stock_pipeline(world.device)
        stock.vae.float()
        with SDXLPipeline(stock, world, Options(compile=True)) as pipe:
            return race({"first": lambda: pipe(PROMPT, **JOB)}, 1)["first"]


def measure(turn: Turn = contextlib.nullcontext) -> dict[str, Any]:
    with cold_cache(), ranks.launch() as world:
        stock, tuned = stock_pipeline(world.device), stock_pipeline(world.device)
        tuned.vae.float()  # as loading does, for force_upcast
        modes = {
            "ours": Options(),
            "ours, cache interval 3": Options(cache_interval=3),
            "ours, compiled": Options(compile=True),
            "ours, compiled, cache interval 3": Options(compile=True, cache_interval=3),
        }
        rivals, first_call, errors = {"diffusers": functools.partial(stock, PROMPT, **JOB)}, {}, {}
        noise = torch.randn(1, 4, JOB["height"] // 8, JOB["width"] // 8, generator=torch.Generator().manual_seed(0))
        expected = rivals["diffusers"](latents=noise.to(stock.dtype), output_type="latent").images
        rivals["diffusers"](num_inference_steps=2)
        with contextlib.ExitStack() as stack:
            for name, options in modes.items():
                pipe = stack.enter_context(SDXLPipeline(tuned, world, options))
                pipe.set_progress_bar_config(disable=True)
                rivals[name], began = functools.partial(pipe, PROMPT, **JOB), time.perf_counter()
                errors[name] = relative_error(rivals[name]().latents, expected)
                first_call[name] = time.perf_counter() - began
            # Started as this process was: one of local_ranks would miss the cache.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                first_call["ours, compiled, second start"] = fresh.submit(
                    second_start, torch.get_num_threads()
                ).result()
            with turn():
                seconds = race(rivals, 3)
    speedups = {name: seconds["diffusers"] / value for name, value in seconds.items()}
    return {
        "job": JOB,
        "seconds": seconds,
        "speedup": speedups,
        "latent_error": errors,
        "first_call_seconds": first_call,
    }


@cold_cache()
def measure_compiled_peer(turn: Turn = contextlib.nullcontext) -> dict[str, Any]:
    """diffusers with channels-last, fused projections and torch.compile of the whole UNet under CUDA graphs."""
    stock = stock_pipeline(pick_device())
    stock.unet.fuse_qkv_projections()
    stock.unet.to(memory_format=torch.channels_last).compile(mode="reduce-overhead", fullgraph=True)
    rival = {"diffusers, compiled": functools.partial(stock, PROMPT, **JOB)}
    first_call = race(rival, 1)
    with turn():
        return {"seconds": race(rival, 3), "first_call_seconds": first_call}


if __name__ == "__main__":
    if not GPU:
        torch.set_num_threads(1)
    show(measure())
    show(measure_compiled_peer())
