"""Any VAE's decoder over a team, each rank on a band of rows. It is exact.

diffusers' own forward pass runs, with its tiles and Wan's cache of frames. Three of its operations look beyond a
pixel, and are replaced while it does: convolution, GroupNorm and attention.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..runtime.teams import Team

ON_WHOLE_PICTURES = ("SanaMultiscaleLinearAttention",)  # AutoencoderDC's, which sums over pixels in plain products


class _Band(TorchFunctionMode):
    """This rank's rows of one call of the decoder. Rows are the last axis but one, of pixels and of tokens."""

    def __init__(self, team: Team, rows: int) -> None:
        super().__init__()
        self.team = team
        self.heights = [(rows + i) // team.size for i in range(team.size)]  # in latent rows
        self.paused = False

    def cut(self, whole: Tensor) -> Tensor:
        scale = whole.shape[-2] // sum(self.heights)
        return whole.split([height * scale for height in self.heights], dim=-2)[self.team.rank]

    def join(self, band: Tensor) -> Tensor:
        scale = band.shape[-2] // self.heights[self.team.rank]
        bands = self.team.gather(F.pad(band, (0, 0, 0, max(self.heights) * scale - band.shape[-2])))
        return torch.cat([part[..., : height * scale, :] for part, height in zip(bands, self.heights)], dim=-2)

    def _convolve(
        self,
        convolve: Callable[..., Tensor],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        pad: Sequence[int],
        *rest: object,
    ) -> Tensor:
        if weight.shape[-2] == 1:
            return convolve(x, weight, bias, stride, pad, *rest)
        if weight.shape[-2] != 3:
            raise NotImplementedError(f"a band can't take a convolution of {tuple(weight.shape)}")
        if pad[-2]:  # Wan pads by itself, so either way x has a row of zeros above and below
            x = F.pad(x, (0, 0, 1, 1))
        edges = self.team.gather(torch.stack([x[..., 1, :], x[..., -2, :]]))
        if self.team.rank > 0:
            x[..., 0, :] = edges[self.team.rank - 1, 1]
        if self.team.rank < self.team.size - 1:
            x[..., -1, :] = edges[self.team.rank + 1, 0]
        return convolve(x, weight, bias, stride, (*pad[:-2], 0, pad[-1]), *rest)

    def _group_norm(self, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        # (B, groups, C / groups, pixels), in fp32 because fp16 would overflow
        grouped = x.flatten(2).unflatten(1, (groups, -1)).float()
        own = torch.var_mean(grouped, dim=(2, 3), correction=0, keepdim=True)
        variances, means = self.team.gather(torch.stack(own)).unbind(1)
        shares = [height / sum(self.heights) for height in self.heights]
        mean = sum(share * part for share, part in zip(shares, means))
        variance: Any = sum(share * part for share, part in zip(shares, variances + (means - mean).square()))
        scale = weight.view(groups, -1, 1) * torch.rsqrt(variance + eps)
        return torch.addcmul(bias.view(groups, -1, 1) - mean * scale, grouped, scale).reshape(x.shape).to(x.dtype)

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        if func in (F.conv2d, F.conv3d):
            return self._convolve(func, *args, **kwargs)
        if func is F.group_norm:
            return self._group_norm(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            q, k, v, *rest = args
            return func(q, *self.join(torch.stack([k, v])), *rest, **kwargs)
        return func(*args, **kwargs)

    def on_whole(self, forward: Callable[[Tensor], Tensor], band: Tensor) -> Tensor:
        self.paused = True
        result = self.cut(forward(self.join(band)))
        self.paused = False
        return result


@contextlib.contextmanager
def _wrapped(module: nn.Module, wrapper: Callable[..., Tensor]) -> Iterator[None]:
    """Makes `module(...)` call `wrapper(its own forward, ...)` within the context."""
    module.forward = functools.partial(wrapper, module.forward)
    try:
        yield
    finally:
        del module.forward


@contextlib.contextmanager
def decoding_in_bands(vae: Any, team: Team) -> Iterator[None]:
    """Makes the ranks of `team` decode the same latents together within the context. Each gets the whole picture."""

    def decode(forward: Callable[..., Tensor], latents: Tensor, *args: object, **kwargs: object) -> Tensor:
        if latents.shape[-2] < team.size:
            return forward(latents, *args, **kwargs)
        band = _Band(team, latents.shape[-2])
        with contextlib.ExitStack() as stack:
            for module in vae.decoder.modules():
                if type(module).__name__ in ON_WHOLE_PICTURES:
                    stack.enter_context(_wrapped(module, band.on_whole))
            stack.enter_context(band)
            pixels = forward(band.cut(latents), *args, **kwargs)
        return band.join(pixels)

    with _wrapped(vae.decoder, decode) if vae is not None and team.size > 1 else contextlib.nullcontext():
        yield
