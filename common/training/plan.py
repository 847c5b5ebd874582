"""The values of the flags whose defaults depend on the model, the data and the ranks."""

import math
import os
from dataclasses import dataclass
from typing import TypeVar

import torch

from ..console import warn
from ..errors import UserError
from ..models.family import Config, Family
from .flags import Flags
from .lasting import Lasting
from .rates import default_lr

T = TypeVar("T")

LARGE = 1e9  # parameters in the blocks, above which a LoRA's run saves memory by default
RESHARD_ABOVE = 2e9
LEAST_JUDGED = 16  # held-out samples for --quality


@dataclass(frozen=True)
class Plan:
    micro_batch: int
    lr: float
    warmup_steps: int
    val_samples: int
    reshard_after_forward: bool
    repa: float
    compile: bool
    recompute: bool
    sizes_vary: bool = False  # whether the buckets differ in their number of tokens


def _given(value: T | None, default: T) -> T:
    return default if value is None else value


def wants_compiling(flags: Flags, on_gpu: bool) -> bool:
    return _given(flags.compile, on_gpu)


def repa_weight(flags: Flags, has_teacher: bool) -> float:
    return _given(flags.repa, 0.5 if has_teacher and not flags.lora_rank else 0.0)


def _settled_lr(flags: Flags, lasting: Lasting, width: int) -> float:
    if flags.lr is not None:
        return flags.lr
    kept, fresh = lasting.default_lr(width), default_lr(flags, width)
    if kept > 2 * fresh:
        cure = "give --lr, or another --out"
        warn(f"the run in {flags.out} keeps its rate of {kept:.3g}, where a new one would get {fresh:.3g}: {cure}")
    return kept


def held_out(flags: Flags, samples: int) -> int:
    return _given(flags.val_samples, min(samples // 100, 1024) if samples >= 1000 else 0)


def make_plan(
    flags: Flags,
    family: Family,
    config: Config,
    lasting: Lasting,
    *,
    samples: int,
    ranks: int,
    has_teacher: bool,
    on_gpu: bool,
    draws: int = 0,
) -> Plan:
    """draws: those of an epoch, which repeats and weights raise above the samples."""
    if flags.repa and not family.aligns:
        raise UserError("--repa applies only to the DiT: leave it out")
    if flags.fused_kernels and not family.fuse:
        raise UserError("--fused-kernels applies only to the DiT and JoyAI-Image: leave it out")
    if flags.fused_kernels and not on_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("--fused-kernels needs a GPU: leave it out")
    if flags.quality and held_out(flags, samples) < LEAST_JUDGED:
        raise UserError(f"--quality needs held-out pictures: give --val-samples {LEAST_JUDGED} or, better, 200")
    with torch.device("meta"):
        blocks = family.blocks(family.build(config))
    in_blocks = sum(parameter.numel() for block in blocks for parameter in block.parameters())
    share = math.ceil(min(flags.batch, max(samples, draws)) / ranks)
    frugal = bool(flags.lora_rank) and in_blocks > LARGE
    return Plan(
        micro_batch=min(flags.micro_batch or (1 if frugal else share), share),
        lr=_settled_lr(flags, lasting, config.hidden_size),
        warmup_steps=_given(flags.warmup_steps, min(flags.steps // 20, 1000)),
        val_samples=held_out(flags, samples),
        reshard_after_forward=_given(flags.reshard_after_forward, in_blocks > RESHARD_ABOVE),
        repa=repa_weight(flags, has_teacher and family.aligns),
        compile=wants_compiling(flags, on_gpu),
        recompute=flags.activation_checkpointing or frugal,
    )


def learning_rate(flags: Flags, plan: Plan, step: int) -> float:
    """Warm-up, a plateau, then linear decay. A run can be made longer at no cost until its decay begins."""
    rising = step / max(plan.warmup_steps, 1)
    falling = (flags.steps - step + 1) / max(flags.decay * flags.steps, 1)
    return plan.lr * min(1, rising, falling)
