"""The double-stream 3D diffusion transformer, with the parameter names of JoyAI-Image."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError
from ..sparse import SparseTensor, batch_tensor_to_sparse, patch_grid, sparse_to_batched_tensor
from .dit_block import EPS, Attention, Block, named
from .packing import Packing, make_packing
from .tokens import spare_keys

# Modulation and output start at zero, so each block begins as the identity and a new input has no effect.
ZERO_AT_START = ("bias", "modulate_table", "time_proj.weight", "proj_out.weight", "pooled_embedder.linear_2.weight")
LIMITS = {
    "hidden_size": 65_536,
    "num_layers": 1024,
    "in_channels": 65_536,
    "out_channels": 65_536,
    "text_dim": 65_536,
    "pooled_dim": 65_536,
    "mlp_width_ratio": 64,
}
MAX_PATCH = 256


@dataclass
class DiTConfig:
    """The DiT's shape. The fields up to `theta` are named as in diffusers' JoyImageEditTransformer3DModel."""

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
        self.out_channels = self.out_channels or self.in_channels
        self.patch_size = tuple(self.patch_size)
        sizes = (self.hidden_size, self.num_attention_heads, self.num_layers, self.in_channels, self.text_dim)
        if len(self.patch_size) != 3 or not all(type(n) is int and n > 0 for n in (*sizes, *self.patch_size)):
            raise UserError(f"sizes must be positive whole numbers, and patch_size three of them: {self}")
        for name, limit in LIMITS.items():
            if not 0 <= getattr(self, name) <= limit:
                raise UserError(f"{name} must be between 0 and the limit of {limit:,}, not {getattr(self, name)}")
        if max(self.patch_size) > MAX_PATCH:
            raise UserError(f"patch_size {self.patch_size} is over the limit of {MAX_PATCH} a side")
        head, rest = divmod(self.hidden_size, self.num_attention_heads)
        side = head * 7 // 32 * 2
        self.rope_dim_list = rope = tuple(self.rope_dim_list or (head - 2 * side, side, side))
        if rest or len(rope) != 3 or sum(rope) != head or any(n % 2 or n < 0 for n in rope):
            raise UserError(f"the heads must divide hidden_size, and rope_dim_list be 3 even parts of one: {self}")
        if type(self.theta) not in (int, float) or not 0 < self.theta < math.inf:
            raise UserError(f"theta must be a number above 0, not {self.theta!r}")
        if self.prediction not in ("velocity", "clean"):
            raise UserError(f"prediction must be 'velocity' or 'clean', not {self.prediction!r}")

    @property
    def route(self) -> range:
        """Returns the middle blocks, which dropped tokens go around."""
        edge = max(1, self.num_layers // 8)
        return range(edge, self.num_layers - edge)

    @property
    def tap(self) -> int:
        """Returns the block whose output is aligned with a teacher's features."""
        return self.num_layers // 3

    def flops(self, tokens: int, text: int, kept: int | None = None) -> float:
        """Returns the blocks' operations in one sample's forward pass. `kept` tokens go through the middle blocks."""
        d, total = self.hidden_size, 0.0
        for i in range(self.num_layers):
            n = kept if kept is not None and i in self.route else tokens
            full = n if i == self.num_layers - 1 else n + text
            total += 6 * d * d * (n + text) + (2 + 4 * self.mlp_width_ratio) * d * d * full + 4 * d * (n + text) ** 2
        return total


def _embedder(inputs: int, width: int, activation: nn.Module) -> nn.Sequential:
    layers = OrderedDict(linear_1=nn.Linear(inputs, width), act=activation, linear_2=nn.Linear(width, width))
    return nn.Sequential(layers)


class Embedded(NamedTuple):
    """What the blocks work on. The target's N tokens come first in `img`, and any references' after them."""

    img: Tensor  # (B, N + R, D)
    txt: Tensor  # (B, L, D)
    vec: Tensor  # (B, 6, D), from the timestep
    rope: Tensor  # (1, N + R, 2, d)
    mask: Tensor | None  # (B, L), false on padding
    patches: SparseTensor  # of the target, which the head fills with its prediction


def key_bias(mask: Tensor | None, img: Tensor) -> Tensor | None:
    """Returns an attention bias (B, 1, 1, N + L) that is minus infinity on the text's padding."""
    if mask is None:
        return None
    on_text = torch.where(mask.bool(), 0.0, -math.inf).to(img.dtype)
    return F.pad(on_text, (img.shape[1], 0))[:, None, None]


def rope_table(config: DiTConfig, grid: tuple[int, ...], device: torch.device, first_frame: int = 0) -> Tensor:
    """Returns RoPE's table (1, t * h * w, 2, d). It uses arange: linspace, complex numbers and float64 don't export."""
    angles = []
    for axis, (n, dim) in enumerate(zip(grid, config.rope_dim_list)):
        rates = 1 / config.theta ** (torch.arange(0, dim, 2, device=device).float() / dim)
        start = 0 if axis else first_frame
        along = torch.arange(start, start + n, device=device).float()[:, None] * rates
        angles.append(along.view(*(n if i == axis else 1 for i in range(3)), dim // 2).expand(*grid, -1))
    angle = torch.cat(angles, dim=-1).flatten(0, 2)
    cosines = torch.stack([angle.cos()] * 2, dim=-1).flatten(1)
    sines = angle.sin()
    signed_sines = torch.stack([-sines, sines], dim=-1).flatten(1)
    return torch.stack([cosines, signed_sines], dim=1)[None]


class DiT(nn.Module):
    """The diffusion transformer. Its forward pass is `embed`, `run_blocks` and `head`, one after the other."""

    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.config = config
        d = config.hidden_size
        self.img_in = nn.Conv3d(config.in_channels, d, config.patch_size, config.patch_size)  # type: ignore[arg-type]
        self.condition_embedder = named(
            time_embedder=_embedder(256, d, nn.SiLU()),
            time_proj=nn.Linear(d, 6 * d),
            text_embedder=_embedder(config.text_dim, d, nn.GELU("tanh")),
        )
        if config.pooled_dim:
            self.condition_embedder.pooled_embedder = _embedder(config.pooled_dim, d, nn.SiLU())
        shape = (config.hidden_size, config.num_attention_heads, config.mlp_width_ratio)
        self.double_blocks = nn.ModuleList(
            Block(*shape, last=i == config.num_layers - 1) for i in range(config.num_layers)
        )
        self.proj_out = nn.Linear(d, config.out_channels * math.prod(config.patch_size))

    @staticmethod
    def start_value(name: str) -> float | None:
        """Returns the value that fills a parameter before training, or None for a random matrix."""
        if name.endswith("norm.weight"):
            return 1.0
        return 0.0 if name.endswith(ZERO_AT_START) else None

    def set_attention(self, attention: Attention) -> None:
        """Replaces `joint_attention` in every block, such as by another kernel."""
        for block in self.double_blocks:
            vars(block)["attention"] = attention  # a module must not become a child, or checkpoints' keys would change

    def _condition(self, timestep: Tensor, pooled: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Returns `vec` (B, 6, D). The timestep stays fp32 until after its sines: bf16 would turn 464.967 into 464."""
        rates = torch.exp(-math.log(10000) * torch.arange(128, device=timestep.device).float() / 128)
        angle = timestep.float()[:, None] * rates
        vec = self.condition_embedder.time_embedder(torch.cat([angle.cos(), angle.sin()], dim=1).to(dtype))
        if (pooled is None) == bool(self.config.pooled_dim):
            raise ValueError(f"`pooled` must be given exactly when pooled_dim is set; it is {self.config.pooled_dim}")
        if pooled is not None:
            vec = vec + self.condition_embedder.pooled_embedder(pooled.to(dtype))
        return self.condition_embedder.time_proj(F.silu(vec)).unflatten(1, (6, -1))

    def _patchify(self, x: Tensor) -> tuple[SparseTensor, Tensor]:
        """Returns the patches of x (B, C, T, H, W), and their tokens (B, N, D)."""
        config = self.config
        weight = self.img_in.weight
        if x.ndim != 5 or x.shape[1] not in (config.in_channels, min(config.in_channels, config.out_channels)):
            raise ValueError(f"expected (B, {config.in_channels}, T, H, W), got {tuple(x.shape)}")
        patches = batch_tensor_to_sparse(x.to(weight.dtype), config.patch_size)
        return patches, self.tokens(patches.feats).view(x.shape[0], -1, config.hidden_size)

    def tokens(self, rows: Tensor) -> Tensor:
        """Embeds patch rows (..., p * C) as (..., D), by a matrix product, which is much faster than Conv3d."""
        weight = self.img_in.weight
        channels = rows.shape[-1] // math.prod(self.config.patch_size)
        return F.linear(rows.to(weight.dtype), weight[:, :channels].permute(0, 2, 3, 4, 1).flatten(1), self.img_in.bias)

    def prepare(self, x: Tensor, text: Tensor, references: Sequence[Tensor] = ()) -> list[Tensor]:
        """Returns what no step changes: the text's tokens, the RoPE table, and each reference's tokens."""
        txt = self.condition_embedder.text_embedder(text.to(self.img_in.weight.dtype))
        grid = patch_grid(x.shape[2:], self.config.patch_size)
        rope = rope_table(self.config, grid, x.device)
        frames = grid[0]
        for reference in references:
            grid = patch_grid(reference.shape[2:], self.config.patch_size)
            rope = torch.cat([rope, rope_table(self.config, grid, x.device, frames)], dim=1)
            frames += grid[0]
        return [txt, rope, *(self._patchify(reference)[1] for reference in references)]

    def embed(
        self,
        x: Tensor,
        timestep: Tensor,
        text: Tensor,
        mask: Tensor | None = None,
        pooled: Tensor | None = None,
        references: Sequence[Tensor] = (),
        prepared: Sequence[Tensor] = (),
    ) -> Embedded:
        """Embeds the latents, the text and the timestep for the blocks. The arguments are those of `forward`."""
        patches, img = self._patchify(x)
        txt, rope, *seen = prepared or self.prepare(x, text, references)
        if seen:
            img = torch.cat([img, *(tokens.expand(x.shape[0], -1, -1) for tokens in seen)], dim=1)
        return Embedded(img, txt, self._condition(timestep, pooled, img.dtype), rope, mask, patches)

    def run_blocks(
        self, embedded: Embedded, keep: Tensor | None = None, tap: int | None = None, text_runs: int | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns `img` after the last block, and after block `tap` or None. The other arguments are `forward`'s."""
        img, txt, vec, rope, mask, patches = embedded

        def mask_beside(img: Tensor, txt: Tensor, packed: bool) -> tuple[Tensor, Tensor | None, Packing | None]:
            """Pads the text so that it and `img` have a length that suits a mask. Returns txt, its bias and packing."""
            if mask is None or torch.compiler.is_exporting():  # an engine has kernels of its own
                return txt, key_bias(mask, img), None
            padded = F.pad(mask, (0, spare_keys(img.shape[1] + mask.shape[1])))
            packing = make_packing(padded, vec, text_runs) if text_runs else None
            if not packed:
                txt = F.pad(txt, (0, 0, 0, padded.shape[1] - txt.shape[1]))
                txt = txt if packing is None else packing.pack(txt)
            return txt, key_bias(padded, img), packing

        txt, bias, packing = mask_beside(img, txt, packed=False)
        tapped = None
        for i, block in enumerate(self.double_blocks):
            if keep is not None and i == self.config.route.start:
                bypass = patches.replace(img.flatten(0, 1))
                rows = keep + torch.arange(len(keep), device=img.device)[:, None] * img.shape[1]
                img = bypass.select(rows).feats.view(*keep.shape, -1)
                rope = rope[0, keep]
                txt, bias, packing = mask_beside(img, txt, packed=packing is not None)
            if keep is not None and i == self.config.route.stop:
                img = bypass.put(rows, img.flatten(0, 1)).feats.view_as(embedded.img)
                rope = embedded.rope
                txt, bias, packing = mask_beside(img, txt, packed=packing is not None)
            img, txt = block(img, txt, vec, rope, bias, packing)
            if i == tap:
                tapped = img
        return img, tapped

    def head(self, img: Tensor, patches: SparseTensor) -> Tensor:
        """Turns the target's tokens (B, N, D) into the prediction (B, out_channels, T, H, W)."""
        rows = self.proj_out(F.layer_norm(img, img.shape[-1:], eps=EPS)).flatten(0, 1)
        return sparse_to_batched_tensor(patches.replace(rows), self.config.patch_size)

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
        text_runs: int | None = None,
        references: Sequence[Tensor] = (),
        prepared: Sequence[Tensor] = (),
        blocks: Callable[..., tuple[Tensor, Tensor | None]] | None = None,
    ) -> Any:
        """Predicts (B, out_channels, T, H, W) from x (B, C, T, H, W), timestep (B,) and text (B, L, text_dim).

        timestep: 1000 * sigma.
        x: if the model has extra input channels and x lacks them, they count as zeros.
        mask: (B, L), false on padding. Without it, attention is faster.
        keep: (B, K), the tokens that go through the middle blocks.
        features: also return the tokens after block `config.tap`.
        text_runs: from `packing.count_runs`. It leaves the text's padding out of all but attention.
        references: latents (1 or B, C, T, h, w) of any sizes, which follow x as later frames and get no output.
        prepared: what `prepare` gave for this size, text and references.
        blocks: stands in for `DiT.run_blocks`, without `text_runs`.
        """
        if references and keep is not None:
            raise ValueError("tokens can't be dropped beside references")
        embedded = self.embed(x, timestep, text, mask, pooled, references, prepared)
        route = (embedded, keep, self.config.tap if features else None)
        img, tapped = blocks(self, *route) if blocks else self.run_blocks(*route, text_runs)
        if references:
            img = img[:, : math.prod(patch_grid(x.shape[2:], self.config.patch_size))]
        out = self.head(img, embedded.patches)
        return (out, tapped) if features else out
