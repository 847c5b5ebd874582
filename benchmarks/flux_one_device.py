"""A FLUX.1 LoRA's training step and a picture with that LoRA, beside diffusers on the same random weights.

    python -m benchmarks.flux_one_device [--small]       # a GPU: full size, 1024 px, bf16. A CPU: small, 256 px, fp32

Ours goes from a folder through prep, the trainer and the sampler, with their defaults. The peer's step is that of
diffusers' LoRA script: peft, activation checkpointing and AdamW, eager. Its picture has the LoRA fused. T5 has two
layers. It fails if the first loss or the final latent is not that of diffusers.
"""

import contextlib
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import peft
import torch
from PIL import Image

import prep_latents
import train_dit
from benchmarks.timing import Turn, race, release, show
from common.runtime import ranks
from common.runtime.devices import pick_dtype
from common.runtime.graphs import Graphed, default_capture
from common.sampling import load_pipeline
from common.sampling.solvers import draw_noise, make_generators
from common.training.lora import DEFAULT_TARGETS
from common.training.reporting import peak_memory_gib
from common.training.results import save_model
from common.training.run import Feed
from common.training.setup import set_up
from common.trt.engine import relative_error
from testbed import family_models

PROMPT = "a photo of a red cat"
RANK, TRAINING_STEPS, SAMPLING_STEPS = 16, 8, 8
LIMITS = {torch.bfloat16: 0.05, torch.float32: 1e-4}  # of a relative error


def train(folder: Path, side: int, world: ranks.World) -> tuple[dict[str, float], dict[str, Any]]:
    """Returns the figures of our steps, and the first one's batch."""
    (folder / "photos").mkdir()
    Image.effect_mandelbrot((side, side), (-2, -1.5, 1, 1.5), 50).convert("RGB").save(folder / "photos/a.png")
    model, data = str(folder / "model"), str(folder / "data")
    prep_latents.main([*f"--model {model} --src {folder}/photos --size {side} --out {data} --caption".split(), PROMPT])
    job = f"--init {model} --data {data} --lora-rank {RANK} --steps {TRAINING_STEPS} --batch 1 --out {folder}"
    run = set_up(train_dit.parse_flags([*job.split(), "--activation-checkpointing"]), world)
    steps = range(1, TRAINING_STEPS + 1)
    batches, losses, seconds = [], [], []
    feed = Feed(run, steps)
    for step in steps:
        _, batch = feed.take()
        began = time.perf_counter()
        losses.append(train_dit.train_step(run, step, batch, stop=False)[0]["loss"])
        seconds.append(time.perf_counter() - began)
        batches += batch
    save_model(run)
    figures = {"loss": losses[0], "seconds": statistics.median(seconds[2:]), "first_seconds": seconds[0]}
    return figures | {"peak_gib": peak_memory_gib(world.device)}, batches[0]


def train_peer(stock: Any, batch: dict[str, Any]) -> dict[str, float]:
    """Returns the loss of `batch` before any update, and the time of a step. It leaves `stock` as it was."""
    device, dtype, model = stock.device, stock.dtype, stock.transformer
    clean, noise, sigma = (batch[name].to(device, torch.float32) for name in ("latents", "noise", "sigma"))
    _, channels, _, height, width = clean.shape
    clean, noise = (stock._pack_latents(x, 1, channels, height, width) for x in (clean, noise))
    places = stock._prepare_latent_image_ids(1, height // 2, width // 2, device, torch.float32)
    with torch.no_grad():
        text, pooled, text_ids = stock.encode_prompt(PROMPT)
    timestep = (1000 * sigma).to(dtype) / 1000  # rounded as its pipeline does it: random weights feel every unit
    model.requires_grad_(False)
    layers = [name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear) and "blocks" in name]
    targets = [name for name in layers if re.search(DEFAULT_TARGETS, name)]
    model.add_adapter(peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=targets))
    model.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4)

    def step() -> float:
        noisy = clean.lerp(noise, sigma).to(dtype)
        velocity = model(noisy, text, pooled, timestep, places, text_ids, torch.ones_like(sigma)).sample
        loss = (velocity.float() - (noise - clean)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    figures = {"loss": step(), "seconds": race({"step": step}, 3)["step"]}
    stock.unload_lora_weights()
    return figures


def draw(stock: Any, folder: Path, side: int) -> dict[str, Any]:
    device, dtype, shape = stock.device, stock.dtype, (1, side, side)
    began = time.perf_counter()
    precisions: dict[str, Any] = dict.fromkeys(("dit_dtype", "vae_dtype", "text_dtype"), dtype)
    ours = load_pipeline(folder / "model", device=device, lora=folder / "lora.safetensors", **precisions)
    loading = time.perf_counter() - began
    ours.denoiser = Graphed(ours.predict, default_capture(device))
    stock.load_lora_weights(folder, weight_name="lora.safetensors")
    stock.fuse_lora()
    stock.unload_lora_weights()
    noise = draw_noise(ours.vae.latent_shape(*shape), make_generators([0]))
    packed = stock._pack_latents(noise, 1, noise.shape[1], *noise.shape[3:])

    def upstream(output: str = "pt") -> Any:
        return family_models.run_upstream(
            stock, PROMPT, 0, shape, output, latents=packed, num_inference_steps=SAMPLING_STEPS
        )

    error = relative_error(ours.denoise([PROMPT], [0], shape, SAMPLING_STEPS)[0], upstream("latent"))
    seconds = race({"diffusers": upstream, "ours": lambda: ours([PROMPT], [0], shape, SAMPLING_STEPS)}, 3)
    speedup = seconds["diffusers"] / seconds["ours"]
    return {"seconds": seconds, "speedup": speedup, "latent_error": error, "loading_seconds": loading}


def measure(turn: Turn = contextlib.nullcontext, small: bool = False) -> dict[str, Any]:
    with turn(), tempfile.TemporaryDirectory() as scratch, ranks.launch() as world:
        folder, dtype = Path(scratch), pick_dtype("auto", world.device)
        small = small or world.device.type == "cpu"
        side = 256 if small else 1024
        with contextlib.nullcontext() if small else world.device:
            stock = family_models.flux(num_attention_heads=8) if small else family_models.full_size_flux(t5_layers=2)
        stock.to("cpu", dtype).save_pretrained(folder / "model")
        release()
        ours, batch = train(folder, side, world)
        release()
        peer = train_peer(stock.to(world.device), batch)
        step = {"ours": ours, "diffusers": peer, "speedup": peer["seconds"] / ours["seconds"]}
        picture = draw(stock, folder, side)
    errors = {"loss": abs(ours["loss"] / peer["loss"] - 1), "latent": picture["latent_error"]}
    wrong = [f"the {name} is {error:.2g} off" for name, error in errors.items() if not error < LIMITS[dtype]]
    return {"side": side, "step": step, "picture": picture} | ({"failed": ", ".join(wrong)} if wrong else {})


if __name__ == "__main__":
    if not torch.cuda.is_available():
        torch.set_num_threads(1)
    results = measure(small="--small" in sys.argv)
    show(results)
    sys.exit(results.get("failed"))
