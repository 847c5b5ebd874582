"""The double-stream 3D diffusion transformer, with the parameter names of JoyAI-Image."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..errors import UserError
from ..sparse import SparseTensor, batch_tensor_to_sparse, patch_grid, sparse_to_batched_tensor

EPS = 1e-6
PRESETS = {
    name: {"hidden_size": width, "num_attention_heads": heads, "num_layers": layers}
    for name, (width, heads, layers) in {
        "tiny": (128, 4, 4),
        "S": (384, 6, 12),
        "B": (768, 12, 12),
        "L": (1024, 16, 24),
        "XL": (1152, 9, 28),
        "16B": (4096, 32, 40),
    }.items()
}


@dataclass
class DiTConfig:
    """The names are those of diffusers' JoyImageEditTransformer3DModel, up to `theta`."""

    hidden_size: int
    num_attention_heads: int
    num_layers: int
    in_channels: int = 16
    out_channels: int = 0  # 0: as in_channels
    text_dim: int = 4096
    patch_size: tuple[int, ...] = (1, 2, 2)
    mlp_width_ratio: float = 4.0
    rope_dim_list: tuple[int, ...] = ()  # (t, h, w); empty: the published proportions, 16 : 56 : 56
    theta: float = 10000
    pooled_dim: int = 0  # width of the pooled CLIP input; 0: none
    prediction: str = "velocity"  # or "clean": the output is the picture itself

    def __post_init__(self) -> None:
        self.out_channels, self.patch_size = self.out_channels or self.in_channels, tuple(self.patch_size)
        sizes = (self.hidden_size, self.num_attention_heads, self.num_layers, self.in_channels, self.text_dim)
        if len(self.patch_size) != 3 or not all(type(n) is int and n > 0 for n in (*sizes, *self.patch_size)):
            raise UserError(f"sizes must be positive whole numbers, and patch_size three of them: {self}")
        head, rest = divmod(self.hidden_size, self.num_attention_heads)
        side = head * 7 // 32 * 2
        self.rope_dim_list = rope = tuple(self.rope_dim_list or (head - 2 * side, side, side))
        if rest or len(rope) != 3 or sum(rope) != head or any(n % 2 for n in rope):
            raise UserError(f"the heads must divide hidden_size, and rope_dim_list be 3 even parts of one: {self}")
        if self.prediction not in ("velocity", "clean"):
            raise UserError(f"prediction must be 'velocity' or 'clean', not {self.prediction!r}")

    @property
    def route(self) -> range:
        """The middle blocks, which dropped tokens go around."""
        edge = max(1, self.num_layers // 8)
        return range(edge, self.num_layers - edge)

    @property
    def tap(self) -> int:
        """The block whose output is aligned with a teacher's features."""
        return self.num_layers // 3

    def flops(self, tokens: int, text: int, kept: int | None = None) -> float:
        """Of the blocks, for one sample's forward pass. `kept` tokens go through the middle blocks."""
        d, total = self.hidden_size, 0.0
        for i in range(self.num_layers):
            n = kept if kept is not None and i in self.route else tokens
            full = n if i == self.num_layers - 1 else n + text
            total += 6 * d * d * (n + text) + (2 + 4 * self.mlp_width_ratio) * d * d * full + 4 * d * (n + text) ** 2
        return total


def _named(**parts: nn.Module | nn.Parameter) -> Any:
    """A module that only gives its parts the names that the published checkpoints use."""
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def _embedder(inputs: int, width: int, activation: nn.Module) -> nn.Sequential:
    first, second = nn.Linear(inputs, width), nn.Linear(width, width)
    return nn.Sequential(OrderedDict(linear_1=first, act=activation, linear_2=second))


def _modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    """x (B, N, heads, d) in fp32; rope (1 or B, N, 2, d) holds cosines and signed sines of interleaved pairs."""
    swapped = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return x * rope[:, :, :1] + swapped * rope[:, :, 1:]


class Block(nn.Module):
    """Picture and text tokens have their own weights and meet in one attention."""

    recompute = False  # activation checkpointing

    def __init__(self, config: DiTConfig, last: bool) -> None:
        super().__init__()
        d, inner = config.hidden_size, int(config.hidden_size * config.mlp_width_ratio)
        self.heads, self.last = config.num_attention_heads, last
        for stream in ("img", "txt"):
            net = nn.Sequential(_named(proj=nn.Linear(d, inner)), nn.GELU("tanh"), nn.Linear(inner, d))
            parts = {
                "mod": _named(modulate_table=nn.Parameter(torch.zeros(1, 6, d))),
                "attn_qkv": nn.Linear(d, 3 * d),
                "attn_q_norm": nn.RMSNorm(d // self.heads),
                "attn_k_norm": nn.RMSNorm(d // self.heads),
                "attn_proj": nn.Linear(d, d),
                "mlp": _named(net=net),
            }
            for name, part in parts.items():
                self.add_module(f"{stream}_{name}", part)
        # Nothing reads the last block's text output. Its weights stay for the checkpoints' sake, frozen.
        for name in ("attn_proj", "mlp") if last else ():
            self._part("txt", name).requires_grad_(False)

    def _part(self, stream: str, name: str) -> Any:
        return getattr(self, f"{stream}_{name}")

    def _qkv(self, stream: str, x: Tensor, mod: Tensor, rope: Tensor | None) -> list[Tensor]:
        qkv = self._part(stream, "attn_qkv")(_modulate(x, mod[:, 0], mod[:, 1]))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).unbind(2)  # each (B, N, heads, d)

        def normalise(x: Tensor, name: str) -> Tensor:
            x = F.rms_norm(x.float(), x.shape[-1:], self._part(stream, name).weight.float(), EPS)
            return (x if rope is None else _rotate(x, rope)).to(v.dtype)

        return [normalise(q, "attn_q_norm"), normalise(k, "attn_k_norm"), v]

    def _update(self, stream: str, x: Tensor, attended: Tensor, mod: Tensor) -> Tensor:
        x = x + self._part(stream, "attn_proj")(attended) * mod[:, 2]
        up, gelu, down = self._part(stream, "mlp").net
        return x + down(gelu(up.proj(_modulate(x, mod[:, 3], mod[:, 4])))) * mod[:, 5]

    def _run(self, img: Tensor, txt: Tensor, vec: Tensor, rope: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        img_mod, txt_mod = ((self._part(s, "mod").modulate_table + vec).unsqueeze(2) for s in ("img", "txt"))
        pairs = zip(self._qkv("img", img, img_mod, rope), self._qkv("txt", txt, txt_mod, None))
        q, k, v = (torch.cat(pair, dim=1).transpose(1, 2) for pair in pairs)  # (B, heads, N + L, d)
        attended = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        on_img, on_txt = attended.split([img.shape[1], txt.shape[1]], dim=1)
        img = self._update("img", img, on_img, img_mod)
        return img, txt if self.last else self._update("txt", txt, on_txt, txt_mod)

    def forward(self, *inputs: Any) -> tuple[Tensor, Tensor]:
        """img (B, N, D), txt (B, L, D), vec (B, 6, D), rope, bias (B, 1, 1, N + L) -> img, txt."""
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._run, *inputs, use_reentrant=False)
        return self._run(*inputs)


class DiT(nn.Module):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.config, d = config, config.hidden_size
        self.img_in = nn.Conv3d(config.in_channels, d, config.patch_size, config.patch_size)  # type: ignore[arg-type]
        self.condition_embedder = _named(
            time_embedder=_embedder(256, d, nn.SiLU()),
            time_proj=nn.Linear(d, 6 * d),
            text_embedder=_embedder(config.text_dim, d, nn.GELU("tanh")),
        )
        if config.pooled_dim:
            self.condition_embedder.pooled_embedder = _embedder(config.pooled_dim, d, nn.SiLU())
        self.double_blocks = nn.ModuleList(Block(config, i == config.num_layers - 1) for i in range(config.num_layers))
        self.proj_out = nn.Linear(d, config.out_channels * math.prod(config.patch_size))

    def _rope(self, grid: tuple[int, ...], device: torch.device, first_frame: int = 0) -> Tensor:
        """(1, t * h * w, 2, d), from arange alone: linspace, complex numbers and float64 don't export."""
        angles = []
        for axis, (n, dim) in enumerate(zip(grid, self.config.rope_dim_list)):
            rates = 1 / self.config.theta ** (torch.arange(0, dim, 2, device=device).float() / dim)
            start = 0 if axis else first_frame
            along = torch.arange(start, start + n, device=device).float()[:, None] * rates
            angles.append(along.view(*(n if i == axis else 1 for i in range(3)), dim // 2).expand(*grid, -1))
        angle = torch.cat(angles, dim=-1).flatten(0, 2)
        cos, sin = angle.cos(), angle.sin()
        return torch.stack([torch.stack(pair, -1).flatten(1) for pair in ((cos, cos), (-sin, sin))], dim=1)[None]

    def _condition(self, timestep: Tensor, pooled: Tensor | None, dtype: torch.dtype) -> Tensor:
        """(B, 6, D). The timestep stays in fp32 until after its sines: bf16 would turn 464.967 into 464."""
        rates = torch.exp(-math.log(10000) * torch.arange(128, device=timestep.device).float() / 128)
        angle = timestep.float()[:, None] * rates
        vec = self.condition_embedder.time_embedder(torch.cat([angle.cos(), angle.sin()], dim=1).to(dtype))
        if (pooled is None) == bool(self.config.pooled_dim):
            raise ValueError(f"`pooled` must be given exactly when pooled_dim is set; it is {self.config.pooled_dim}")
        if pooled is not None:
            vec = vec + self.condition_embedder.pooled_embedder(pooled.to(dtype))
        return self.condition_embedder.time_proj(F.silu(vec)).unflatten(1, (6, -1))

    def _embed(self, x: Tensor) -> tuple[SparseTensor, Tensor]:
        """(B, C, T, H, W) -> its patches, and their tokens (B, N, D)."""
        config, weight = self.config, self.img_in.weight
        if x.ndim != 5 or x.shape[1] not in (config.in_channels, min(config.in_channels, config.out_channels)):
            raise ValueError(f"expected (B, {config.in_channels}, T, H, W), got {tuple(x.shape)}")
        patches = batch_tensor_to_sparse(x.to(weight.dtype), config.patch_size)
        # The convolution as a matrix product over patch rows, which is much faster than Conv3d.
        matrix = weight[:, : x.shape[1]].permute(0, 2, 3, 4, 1).flatten(1)
        return patches, F.linear(patches.feats, matrix, self.img_in.bias).view(x.shape[0], -1, config.hidden_size)

    def forward(
        self,
        x: Tensor,
        timestep: Tensor,
        text: Tensor,
        mask: Tensor | None = None,
        pooled: Tensor | None = None,
        *,
        keep: Tensor | None = None,
        features: bool = False,
        references: Sequence[Tensor] = (),
    ) -> Any:
        """x (B, C, T, H, W), timestep (B,) = 1000 * sigma, text (B, L, text_dim) -> (B, out_channels, T, H, W).

        mask (B, L) is false on padding. If the model has extra input channels and x lacks them, they count as
        zeros. keep (B, K) names the tokens that go through the middle blocks. With `features`, the tokens after
        block `config.tap` are returned too. references are latents (1 or B, C, T, h, w) of any sizes, which follow x
        as later frames and get no output.
        """
        if references and keep is not None:
            raise ValueError("tokens can't be dropped beside references")
        config, weight, batch = self.config, self.img_in.weight, x.shape[0]
        patches, img = self._embed(x)
        txt = self.condition_embedder.text_embedder(text.to(weight.dtype))
        vec = self._condition(timestep, pooled, weight.dtype)
        grid = patch_grid(x.shape[2:], config.patch_size)
        rope = whole_rope = self._rope(grid, x.device)
        targets, frames = img.shape[1], grid[0]
        for reference in references:
            grid = patch_grid(reference.shape[2:], config.patch_size)
            img = torch.cat([img, self._embed(reference)[1].expand(batch, -1, -1)], dim=1)
            rope = torch.cat([rope, self._rope(grid, x.device, frames)], dim=1)
            frames += grid[0]

        def key_bias(tokens: int) -> Tensor | None:
            if mask is None:
                return None
            return F.pad(torch.where(mask.bool(), 0.0, -math.inf).to(weight.dtype), (tokens, 0))[:, None, None]

        bias = whole_bias = key_bias(img.shape[1])
        for i, block in enumerate(self.double_blocks):
            if keep is not None and i == config.route.start:
                bypass = patches.replace(img.flatten(0, 1))
                rows = keep + torch.arange(batch, device=x.device)[:, None] * img.shape[1]
                img = bypass.select(rows).feats.view(*keep.shape, -1)
                rope, bias = rope[0, keep], key_bias(keep.shape[1])
            if keep is not None and i == config.route.stop:
                img = bypass.put(rows, img.flatten(0, 1)).feats.view(batch, -1, config.hidden_size)
                rope, bias = whole_rope, whole_bias
            img, txt = block(img, txt, vec, rope, bias)
            if i == config.tap:
                tapped = img
        img = img[:, :targets] if references else img
        out = self.proj_out(F.layer_norm(img, img.shape[-1:], eps=EPS))
        out = sparse_to_batched_tensor(patches.replace(out.flatten(0, 1)), config.patch_size)
        return (out, tapped) if features else out
