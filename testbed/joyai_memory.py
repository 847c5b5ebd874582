"""The GPU memory of full-size JoyAI-Image in bf16, counted from the real code on the meta device.

A figure is the weights on the GPU plus the most that is alive at once, for one guided picture. It leaves out CUDA's
context, kernels' workspaces and the allocator's slack.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from common.models.dit import DiT
from common.sampling.pipeline import DiTPipeline
from testbed import joyai_models
from testbed.counting import FusedAttention, Memory, RealIntegers
from testbed.sampling_memory import SHARDED, Stages, weight_bytes

JOBS = {  # side in pixels, words in the prompt, references
    "Draw 1024 px": (1024, 12, 0),
    "The same, 2,048 tokens": (1024, 2048, 0),
    "Draw 2048 px": (2048, 12, 0),
    "Edit 1024 px": (1024, 12, 1),
    "Edit-Plus, 6 references": (1024, 12, 6),
}
WAYS = ["One GPU", *SHARDED]


def count(pipeline: DiTPipeline, side: int, words: int, pictures: Sequence[Image.Image]) -> dict[str, float]:
    """Peak GiB for each of WAYS."""
    dit, calls = pipeline.dit, list[Any]()
    assert isinstance(dit, DiT)
    prompt, shape = " ".join(["cat"] * words), (1, side, side)

    def noting(*call: Any) -> torch.Tensor:
        calls.append(call)
        return pipeline.predict(*call)

    pipeline.denoiser = noting
    with RealIntegers(), FusedAttention():
        with Memory() as whole:
            pipeline([prompt], [0], shape, steps=1, images=pictures)
        with Memory() as reading:
            pipeline.text_encoder.encode(["", prompt], pipeline.fit_references(pictures, shape))
        with Memory() as decoding:
            pipeline.vae.decode(torch.empty(1, *pipeline.vae.latent_shape(*shape)))
    encoder, vae = weight_bytes(pipeline.text_encoder.model), weight_bytes(pipeline.vae.model)
    stages = Stages(encoder, vae, reading.peak, decoding.peak)
    peaks = {
        way: stages.peak_when_sharded(pipeline.family, dit.config, calls[-1], *how) for way, how in SHARDED.items()
    }
    return {"One GPU": (weight_bytes(dit) + encoder + vae + whole.peak) / 2**30} | peaks


def measure(jobs: Sequence[str] = tuple(JOBS)) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        stock = joyai_models.in_bf16("full", torch.device("meta"), plus=True)
        pipeline = joyai_models.share_weights(stock, Path(folder))
        photo = Image.new("RGB", (1024, 1024))
        return {job: count(pipeline, *JOBS[job][:2], [photo] * JOBS[job][2]) for job in jobs}
