"""Initial weights with which a new DiT already attends to neighbouring tokens and is smooth in the timestep.

Only values change, so diffusers' class runs the model as it does any other.
"""

import math

import torch
from torch import Tensor

from ..runtime import fsdp
from .dit import DiT, DiTConfig

THETA = 100  # at 10,000, most of RoPE's frequencies hardly turn across a picture
FAST_RATE = 0.5  # radians a token, above which a frequency tells a neighbour from the token after it
GAIN = 2.5  # of the fast channels' norms, for heads of 32 channels
NEIGHBOURS = ((1, 0), (0, 1), (-1, 0), (0, -1))  # (rows, columns)
SLOW = ("time_embedder",)  # these layers learn slowly: at the full rate they grow until the loss blows up at low noise


def _rates(config: DiTConfig) -> Tensor:
    """Returns (2, d / 2): the radians that each pair of a head's channels turns per row, and per column."""
    t, h, w = config.rope_dim_list
    rates = torch.zeros(2, (t + h + w) // 2)
    rates[0, t // 2 : (t + h) // 2] = config.theta ** -(torch.arange(0, h, 2) / h)
    rates[1, (t + h) // 2 :] = config.theta ** -(torch.arange(0, w, 2) / w)
    return rates


def _neighbour_bias(config: DiTConfig, block: int, fast: Tensor) -> Tensor:
    """Returns a qkv bias (3, heads, d) that gives half the heads a constant q and k, in phase one token apart."""
    heads = config.num_attention_heads
    looking = heads // 2
    offsets = torch.tensor([NEIGHBOURS[(block * looking + head) % 4] for head in range(looking)])
    query_angles = offsets.view(looking, 2).float() @ _rates(config)  # (looking, d / 2)
    angles = torch.stack([query_angles, torch.zeros_like(query_angles)])
    length = 2 * math.sqrt(len(fast) / max(int(fast.sum()), 1))  # well above what the other channels get
    bias = torch.zeros(3, heads, len(fast))
    bias[:2, :looking] = torch.stack([angles.cos(), angles.sin()], dim=-1).flatten(2) * fast * length
    return bias


def local_weights(config: DiTConfig, seed: int, device: torch.device) -> fsdp.Source:
    plain = fsdp.seeded_weights(seed, device, DiT.start_value)
    fast = (_rates(config).sum(0) > FAST_RATE).repeat_interleave(2)  # (d,)
    gain = GAIN * (32 / len(fast)) ** 0.25  # so that the largest logit doesn't grow with the head

    def source(name: str, shape: torch.Size, rows: slice) -> Tensor:
        if name.endswith("img_attn_qkv.bias"):
            return _neighbour_bias(config, int(name.split(".")[1]), fast).flatten()[rows]
        if name.endswith(("img_attn_q_norm.weight", "img_attn_k_norm.weight")):
            return torch.where(fast, gain, 1.0)[rows]
        if name.endswith("img_attn_qkv.weight"):
            weight = plain(name, shape, slice(None))
            weight.view(3, config.num_attention_heads, len(fast), -1)[:2, :, fast] = 0
            return weight[rows]
        if name.endswith("time_embedder.linear_1.weight"):
            weight = 2 * plain(name, shape, rows)
            weight.view(len(weight), 2, 128)[:, :, :64] = 0  # these sines turn more than once between 0 and 1,000
            return weight
        return plain(name, shape, rows)

    return source
