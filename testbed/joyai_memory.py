"""The GPU memory of full-size JoyAI-Image in bf16, counted from the real code on the meta device.

A figure is the weights on the GPU plus the most that is alive at once, for one guided picture. It leaves out CUDA's
context, kernels' workspaces and the allocator's slack. FSDP runs on fake CPU tensors, where an offloaded block needs no
upload, so one block's bytes are added for that.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only

from common.models.dit import DiT, DiTConfig
from common.models.dit_files import sharding
from common.runtime import fsdp
from common.sampling.pipeline import DiTPipeline
from testbed import joyai_models
from testbed.counting import FusedAttention, Memory, RealIntegers

JOBS = {  # side in pixels, words in the prompt, references
    "Draw 1024 px": (1024, 12, 0),
    "The same, 2,048 tokens": (1024, 2048, 0),
    "Draw 2048 px": (2048, 12, 0),
    "Edit 1024 px": (1024, 12, 1),
    "Edit-Plus, 6 references": (1024, 12, 6),
}
WAYS = {"One GPU": (1, False), "--cpu-offload": (1, True), "--shard on 8": (8, False)}


def weight_bytes(model: nn.Module) -> int:
    return sum(fsdp.local(parameter).nbytes for parameter in model.parameters())


@torch.no_grad()
def count_sharded(config: DiTConfig, call: Any, ranks: int, offload: bool) -> tuple[int, int]:
    """The bytes that the DiT keeps on a GPU between calls, and the most that it has there during `call`."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        shard = sharding(torch.device("cpu"), torch.bfloat16, cpu_offload=offload)
        with torch.device("meta"):
            dit = DiT(config).bfloat16()
        upload = weight_bytes(dit.double_blocks[0]) if offload else 0
        shard(dit)
        shards = 0 if offload else weight_bytes(dit)
        with FakeTensorMode(allow_non_fake_inputs=True), FusedAttention():
            dit.to_empty(device="cpu")
            args, options = tree_map_only(torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype), call)
            with Memory() as memory:
                dit(*args, **options)
        return shards + memory.alive, shards + memory.peak + upload
    finally:
        dist.destroy_process_group()


def count(pipeline: DiTPipeline, side: int, words: int, pictures: Sequence[Image.Image]) -> dict[str, float]:
    """Peak GiB for each of WAYS."""
    dit, calls = pipeline.dit, list[Any]()
    assert isinstance(dit, DiT)
    prompt, shape = " ".join(["cat"] * words), (1, side, side)
    hook = dit.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    with hook, RealIntegers(), FusedAttention():
        with Memory() as whole:
            pipeline([prompt], [0], shape, steps=1, images=pictures)
        with Memory() as reading:
            pipeline.text_encoder.encode(["", prompt], pipeline.fit_references(pictures, shape))
        with Memory() as decoding:
            pipeline.vae.decode(torch.empty(1, *pipeline.vae.latent_shape(*shape)))
    encoder, vae = weight_bytes(pipeline.text_encoder.model), weight_bytes(pipeline.vae.model)
    peaks = {}
    for way, (ranks, offload) in WAYS.items():
        if ranks == 1 and not offload:
            peaks[way] = weight_bytes(dit) + encoder + vae + whole.peak
            continue
        idle, busy = count_sharded(dit.config, calls[-1], ranks, offload)
        resting_encoder = 0 if offload else encoder
        stages = (encoder + idle + reading.peak, resting_encoder + busy, resting_encoder + idle + decoding.peak)
        peaks[way] = vae + max(stages)
    return {way: peak / 2**30 for way, peak in peaks.items()}


def measure(jobs: Sequence[str] = tuple(JOBS)) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        stock = joyai_models.in_bf16("full", torch.device("meta"), plus=True)
        pipeline = joyai_models.share_weights(stock, Path(folder))
        photo = Image.new("RGB", (1024, 1024))
        return {job: count(pipeline, *JOBS[job][:2], [photo] * JOBS[job][2]) for job in jobs}
