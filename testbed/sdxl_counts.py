"""Arithmetic, traffic and memory of one rank in one full-size SDXL step, counted on the meta device.

The real layers run with guidance in fp16, as a rank with neighbours on both sides.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

from common.runtime import ranks
from common.runtime.counting import FusedAttention, Memory
from common.sdxl.bands import Bands, split_rows
from common.sdxl.denoiser import BandDenoiser, Options
from common.sdxl.layers import Layers, decode
from testbed import models
from testbed.counting import Traffic


@torch.no_grad()
def count(
    pixels: int, world_size: int, options: dict[str, Any], linfusion: bool = False, stale: bool = False
) -> dict[str, float]:
    how, side = Options(**options), pixels // 8
    bands = world_size // how.branches(world_size, True)
    world = ranks.World(min(1, bands - 1), world_size, torch.device("meta"))
    dist.init_process_group("meta:fake,cpu:fake", store=FakeStore(), rank=world.rank, world_size=world_size)
    try:
        with world.device, FusedAttention():
            unet, vae = models.sdxl_unet("full").half(), models.sdxl_vae("full")
            if linfusion:
                models.add_linfusion(unet)
            half = dist.new_group(list(range(bands)))
            denoiser = BandDenoiser(unet, (side, side), True, world, half, how, None)
            condition = denoiser.condition(
                torch.empty(2, 77, 2048).half(), torch.empty(2, 1280).half(), torch.empty(2, 6)
            )
            latents = torch.empty(1, 4, side, side)
            if stale:
                denoiser.predict(latents, torch.empty(()), 0, condition)
            with FlopCounterMode(display=False) as flops, Memory() as memory, Traffic() as traffic:
                denoiser.predict(latents, torch.empty(()), stale * (how.warmup_steps + 1), condition)
            with Memory() as decoding:
                decode(vae, latents, Layers(Bands(split_rows(side, world_size)) if world_size > 1 else None))
    finally:
        dist.destroy_process_group()
    return {
        "tflop": flops.get_total_flops() / 1e12,
        "received_mb": traffic.received / 1e6,
        "unet_gib": (memory.peak + sum(p.nbytes for p in unet.parameters())) / 2**30,
        "decode_gib": decoding.peak / 2**30,
    }
