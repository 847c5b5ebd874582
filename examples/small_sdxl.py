"""The demo's SDXL: the real classes, small and with random weights.

python -m examples.small_sdxl write DIR
python -m examples.small_sdxl compare DIR PICTURE    # against stock diffusers, with the PNG's own settings
"""

import sys

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

from testbed import models


def compare(model: str, path: str) -> None:
    ours = Image.open(path)
    stock = diffusers.StableDiffusionXLPipeline.from_pretrained(model, add_watermarker=False)
    stock.set_progress_bar_config(disable=True)
    expected = stock(
        ours.info["prompt"],
        height=ours.height,
        width=ours.width,
        num_inference_steps=int(ours.info["steps"]),
        guidance_scale=float(ours.info["guidance"]),
        generator=torch.Generator("cpu").manual_seed(int(ours.info["seed"])),
    ).images[0]
    difference = np.abs(np.asarray(ours).astype(int) - np.asarray(expected))
    print(f"against stock diffusers: {(difference > 0).mean():.3%} of values differ, by at most {difference.max()}/255")
    print("The picture is noise because the weights are random: it shows that the bands agree, not what SDXL draws.")
    if difference.max() > 2:
        sys.exit("that is more than rounding explains")


if __name__ == "__main__":
    for library in (diffusers, transformers):
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
    match sys.argv[1:]:
        case ["write", folder]:
            models.sdxl("small").save_pretrained(folder)
        case ["compare", model, path]:
            compare(model, path)
        case _:
            sys.exit(__doc__)
