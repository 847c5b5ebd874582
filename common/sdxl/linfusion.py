"""LinFusion (arXiv 2409.02097): linear attention in place of the UNet's self-attention."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from ..errors import UserError, loading
from ..files import read_json
from ..models import hub

WEIGHTS = "diffusion_pytorch_model.safetensors"


def convert(attention: Any, hidden: int | None) -> None:
    """Gives a diffusers attention module LinFusion's two extra networks; hidden = -1 makes them identities."""
    width = attention.to_q.in_features
    inner = width if hidden is None else hidden
    for name in ("to_q_", "to_k_"):
        layers = []
        if inner != -1:
            layers = [nn.Linear(width, inner), nn.LayerNorm(inner), nn.LeakyReLU(), nn.Linear(inner, width)]
        setattr(attention, name, nn.Sequential(*layers).to(attention.to_q.weight))


def apply_linfusion(unet: nn.Module, name: str) -> None:
    """Loads a published checkpoint. It replaces the projections too, so a LoRA must be applied after it."""
    with loading("LinFusion model", name):
        folder = Path(hub.locate(name))
        entries, weights = read_json(folder / "config.json")["modules_list"], load_file(folder / WEIGHTS)
        modules = dict(unet.named_modules())
        for i, entry in enumerate(entries):
            attention: Any = modules.get(entry["module_name"])
            if not hasattr(attention, "to_q") or attention.to_q.in_features != entry["dim_n"]:
                raise UserError(
                    f"'{name}' is for another UNet: this one has no {entry['module_name']} {entry['dim_n']} wide"
                )
            convert(attention, entry.get("projection_mid_dim"))
            attention.heads = entry["heads"]
            attention.load_state_dict({k.partition(".")[2]: v for k, v in weights.items() if k.startswith(f"{i}.")})


def summarise(attention: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns queries (B, heads, N, d) of x (B, N, C), and the state (B, heads, d, d + 1): means of k^T v and of k."""
    q, k = attention.to_q(x + attention.to_q_(x)), attention.to_k(x + attention.to_k_(x))
    q, k, v = (t.unflatten(-1, (attention.heads, -1)).transpose(1, 2) for t in (q, k, attention.to_v(x)))
    # This is in fp32: a sum over 50,000 tokens overflows fp16, and its terms underflow if they are scaled first.
    state = (F.elu(k.float()) + 1).mT @ F.pad(v.float(), (0, 1), value=1.0) / x.shape[1]
    return q, state.to(x.dtype)


def attend(q: Tensor, state: Tensor) -> Tensor:
    """Applies the state to the queries, and returns (B, N, C)."""
    mixed = (F.elu(q.float()) + 1) @ state.float()
    return torch.div(mixed[..., :-1], mixed[..., -1:] + 1e-4).to(q.dtype).transpose(1, 2).flatten(2)
