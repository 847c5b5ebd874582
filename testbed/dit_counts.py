"""Arithmetic and traffic of one rank in one guided bf16 step of a full-size DiT, counted on the meta device."""

import functools

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

from common.defaults import PRESETS
from common.models.dit import DiT, DiTConfig
from common.models.families.dit import DIT
from common.models.text import Condition
from common.runtime.counting import FusedAttention
from common.runtime.teams import form_teams
from common.sampling.flow import branches_of
from testbed.counting import Traffic


@torch.no_grad()
def count(preset: str, extent: tuple[int, int, int], text: int, ranks: int) -> dict[str, float]:
    """`extent` is the latent's (T, H, W), and `text` the tokens of each prompt."""
    dist.init_process_group("meta:fake,cpu:fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        team = form_teams(ranks)
        with torch.device("meta"), FusedAttention():
            dit = DiT(DiTConfig(**PRESETS[preset])).bfloat16()  # type: ignore[arg-type]
            prompt = Condition(torch.empty(1, text, dit.config.text_dim))
            with FlopCounterMode(display=False) as flops, Traffic() as traffic:
                branches = branches_of(functools.partial(DIT.predict, dit), [prompt, prompt], False, team)
                branches(torch.empty(1, 16, *extent), 0.5, 0)
    finally:
        dist.destroy_process_group()
    return {
        "tflop": flops.get_total_flops() / 1e12,
        "received_mb": traffic.received / 1e6,
        "collectives": traffic.collectives,
    }
