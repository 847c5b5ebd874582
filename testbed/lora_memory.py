"""The GPU memory of training a LoRA in bf16, counted from the trainer's own code on fake tensors.

A figure is one rank's shards, plus the most that is alive during a step of two micro-batches with the default
flags. Blocks are not compiled, which would save some. CUDA's context, workspaces and the allocator's slack come on top.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import train_dit
from common.models.family import Family
from common.models.text import Condition
from common.runtime import fsdp
from common.runtime.ranks import World
from common.sparse import patch_grid
from common.training.dry_run import estimate_memory
from common.training.objective import DENOISER
from common.training.optimizer import Optimizer
from common.training.plan import RunDefaults, make_plan
from common.training.setup import build_on_meta
from testbed.counting import Memory

RANK = 16
HALF = torch.bfloat16


def _condition(family: Family, config: Any, length: int) -> Condition:
    mask = None if family.reads_padding else torch.ones(1, length, dtype=torch.bool)
    pooled = torch.empty(1, config.pooled_dim, dtype=HALF) if config.pooled_dim else None
    return Condition(torch.empty(1, length, config.text_dim, dtype=HALF), mask, pooled)


def count(family: Family, config: Any, extent: Sequence[int], text: int, ranks: int) -> dict[str, float]:
    """GiB, as counted and as --dry-run estimates them. extent: the latent's (T, H, W)."""
    flags = train_dit.parse_flags(
        f"--data unread --init unread --lora-rank {RANK} --batch {2 * ranks} --micro-batch 1".split()
    )
    plan = make_plan(
        flags, family, config, RunDefaults(flags), samples=100, ranks=ranks, has_teacher=False, on_gpu=False
    )
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        mesh = fsdp.make_mesh(World(0, ranks, torch.device("cpu")))
        model = build_on_meta(flags, plan, family, config, 0, mesh, HALF)
        with FakeTensorMode(allow_non_fake_inputs=True):
            fsdp.allocate(model, "cpu")
            optimizer = Optimizer(model, mesh, set(), HALF, with_frozen=False)
            kept = {fsdp.local(tensor).untyped_storage() for tensor in (*model.parameters(), *optimizer.state.values())}
            with Memory() as memory:
                for more in (True, False):
                    fsdp.defer(model, more and not plan.reshard_after_forward, more)
                    latents = torch.empty(1, config.out_channels, *extent)
                    velocity = family.predict(model[DENOISER], latents, torch.ones(1), _condition(family, config, text))
                    velocity.float().square().mean().backward()
                optimizer.collect_gradients()
                optimizer.step(1e-4, 1, 0.99)
    finally:
        dist.destroy_process_group()
    estimate = estimate_memory(
        family,
        config,
        shards=ranks,
        tokens=math.prod(patch_grid(extent, config.patch_size)) + text,
        dtype=HALF,
        muon=False,
        recompute=plan.recompute,
        reshard=plan.reshard_after_forward,
        lora_rank=RANK,
    )
    return {
        "counted": (sum(storage.nbytes() for storage in kept) + memory.peak) / 2**30,
        "estimated": sum(estimate.values()),
    }
