"""What each mode costs in picture quality, on a trained model: random weights can't show a seam.

    python -m benchmarks.sdxl_quality                  # trains a small one on Fashion-MNIST first, and keeps it
    python -m benchmarks.sdxl_quality --model stabilityai/stable-diffusion-xl-base-1.0

Prints the PSNR against the unsplit picture, and leaves a side-by-side sheet. The ranks share one device.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks import trained
from benchmarks.fashion import CLASSES
from common.pixels import contact_sheet, psnr, save_png, to_float
from common.runtime import ranks
from common.runtime.devices import pick_dtype
from common.sdxl.denoiser import Options
from common.sdxl.load import load_sdxl
from common.sdxl.pipeline import SDXLPipeline
from testbed.local_ranks import run_ranks
from testbed.peer import distrifuser

STEPS, GUIDANCE = 30, 3.0
OURS: dict[str, dict[str, Any]] = {
    "exact": {"sync": "exact"},
    "stale": {},
    "compressed": {"compress_kv": True},
    "naive": {"parallelism": "naive_patch"},
    "cache 3": {"sync": "exact", "cache_interval": 3},
    "stale, cache 3": {"cache_interval": 3},
    "forecast 0.6": {"sync": "exact"},
    "stale, forecast 0.6": {},
}
PEERS = {"distrifuser sync": "full_sync", "distrifuser stale": "corrected_async_gn"}


def draw(model: str, prompts: list[str]) -> dict[str, np.ndarray]:
    """Pictures in every mode, with each rank a band."""
    found, job = {}, {"num_inference_steps": STEPS, "guidance_scale": GUIDANCE}
    with ranks.launch() as world:
        dtype = pick_dtype("auto", world.device, half=torch.float16)
        stock = load_sdxl(model, dtype)
        for name, options in OURS.items() if world.size > 1 else [("unsplit", {})]:
            with SDXLPipeline(stock, world, Options(split_batch=False, **options)) as pipe:
                own: Any = job | {"forecast": 0.6 if "forecast" in name else 0}
                found[name] = np.concatenate([pipe(p, seed=i, **own).images for i, p in enumerate(prompts)])
        for name, mode in PEERS.items() if world.size > 1 else ():
            peer, images = (distrifuser(load_sdxl(model, dtype).to(world.device), pipe.native, pipe.native, mode), [])
            peer.set_progress_bar_config(disable=True)
            for i, prompt in enumerate(prompts):
                noise = torch.randn(
                    1, 4, *[stock.unet.config.sample_size] * 2, generator=torch.Generator().manual_seed(i)
                )
                latents = peer(prompt, latents=noise.to(dtype), output_type="latent", **job).images
                peer.pipeline.unet.comm_manager.clear()
                images.append(((pipe.decode(latents)[0].permute(1, 2, 0) + 1) * 127.5).round().byte().cpu().numpy())
            found[name] = np.stack(images)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--out", type=Path, default=Path("out/bench/sdxl-quality"))
    args = parser.parse_args()
    model = args.model or str(trained.sdxl())
    prompts = [f"a studio photograph of a {name}" if args.model else name for name in CLASSES]
    found = {count: run_ranks(count, draw, model, prompts, timeout=7200)[0] for count in (1, 2, 4)}
    whole = to_float(torch.from_numpy(found[1]["unsplit"]))
    for name in found[2]:
        scores = [psnr(to_float(torch.from_numpy(found[count][name])), whole) for count in (2, 4)]
        print(f"| {name} | {' | '.join(f'{score:.1f}' for score in scores)} |")
    columns = found[1] | found[4]
    tiles = [(Image.fromarray(pictures[i]), name) for i in (0, 3, 4, 9) for name, pictures in columns.items()]
    save_png(args.out / "sheet.png", contact_sheet([t for t, _ in tiles], [name for _, name in tiles], len(columns)))


if __name__ == "__main__":
    main()
