"""Group means, resizing and cropping."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

__all__ = ["average_with_scatter_add", "crop_tensors_to_match", "random_crop_positions", "resize_and_crop"]

Pictures = Tensor | Image.Image
Positions = Tensor | Sequence[float] | Sequence[Sequence[float]]
OneOrList = TypeVar("OneOrList", Tensor, list[Tensor])


def average_with_scatter_add(features: Tensor, batch_mapping: Tensor, num_groups: int | None = None) -> Tensor:
    """Returns the mean of each group's rows, (num_groups, ...), from features (N, ...) and group numbers (N,).

    An empty group gives zeros. Sums are taken in fp32 or wider, and the result has the dtype of `features`.
    Without `num_groups` the largest group number is read from the device.
    """
    if batch_mapping.shape != features.shape[:1]:
        raise ValueError(f"batch_mapping {tuple(batch_mapping.shape)} must name a group for {len(features)} rows")
    if num_groups is None:
        num_groups = int(batch_mapping.max()) + 1 if len(batch_mapping) else 0
    wide = features.to(torch.promote_types(features.dtype, torch.float32))
    groups = batch_mapping.long()
    # index_put, unlike index_add, adds in a fixed order on a GPU, so a run repeats bit for bit.
    sums = wide.new_zeros(num_groups, *wide.shape[1:]).index_put((groups,), wide, accumulate=True)
    counts = groups.new_zeros(num_groups).index_add(0, groups, torch.ones_like(groups))
    return (sums / counts.clamp(min=1).view(-1, *[1] * (wide.ndim - 1))).to(features.dtype)


def random_crop_positions(count: int, generator: torch.Generator | None = None) -> Tensor:
    """Returns (count, 2) random positions for `resize_and_crop`. Pass the same ones to crop paired pictures alike."""
    return torch.rand(count, 2, generator=generator)


def _bicubic(length: int, start: float, span: float, size: int) -> Tensor:
    """Returns (size, length) weights that resample [start, start + span) with Pillow's antialiased bicubic filter."""
    centres = start + (torch.arange(size, dtype=torch.float64) + 0.5) * span / size
    d = (torch.arange(length) + 0.5 - centres[:, None]).abs() / max(span / size, 1)
    weights = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (d - 1) * (d - 2) ** 2 * (d < 2))
    return weights / weights.sum(1, keepdim=True)


def _positions(
    count: int, crop: str | Positions, generator: torch.Generator | None, crop_pos: Positions | None
) -> np.ndarray:
    """Returns (1 or count, 2) positions: `crop_pos` if it is given, or else shares of the spare height and width."""
    mode = crop if isinstance(crop, str) else None
    if mode not in (None, "center", "random", "given"):
        raise ValueError(f"crop must be 'center', 'random', 'given' or positions, not {crop!r}")
    if (mode == "given") != (crop_pos is not None):
        raise ValueError("positions in pixels need both crop='given' and, by name, crop_pos=[(top, left), ...]")
    chosen: str | Positions | None = crop
    if mode == "center":
        chosen = (0.5, 0.5)
    elif mode == "random":
        chosen = random_crop_positions(count, generator)
    elif mode == "given":
        chosen = crop_pos
    positions = np.asarray(chosen.cpu() if isinstance(chosen, Tensor) else chosen, dtype=float)
    if positions.shape not in ((2,), (1, 2), (count, 2)):
        raise ValueError(f"positions must be (2,) or ({count}, 2), got {positions.tolist()}")
    if mode != "given" and not ((positions >= 0) & (positions <= 1)).all():
        cure = "for pixels, pass crop='given' and crop_pos"
        raise ValueError(f"positions must lie between 0 and 1, got {positions.tolist()}: {cure}")
    return positions.reshape(-1, 2)


def _corners(positions: np.ndarray, in_pixels: bool, spare: np.ndarray, scale: float) -> np.ndarray:
    """Returns each window's (top, left) in source pixels. `scale` source pixels make one pixel of the result."""
    if not in_pixels:
        return np.floor(positions * spare + 1e-6)  # the window starts at a whole source pixel
    limit = np.ceil(spare / scale - 1e-6).clip(min=0)  # the scaled picture may end in part of a pixel
    if not ((positions >= 0) & (positions <= limit)).all():
        raise ValueError(f"crop_pos must lie between [0, 0] and {limit.astype(int).tolist()}, got {positions.tolist()}")
    return np.minimum(positions * scale, spare)


def _resample(
    imgs: Pictures,
    target: tuple[int, int],
    positions: np.ndarray,
    in_pixels: bool,
    reduced_from: tuple[int, int, int] | None,
) -> Tensor:
    height, width = target
    if isinstance(imgs, Tensor) and imgs.ndim not in (3, 4, 5):
        raise ValueError(f"expected (C, H, W), (B, C, H, W) or (B, C, T, H, W), got {tuple(imgs.shape)}")
    rows, columns = imgs.shape[-2:] if isinstance(imgs, Tensor) else imgs.size[::-1]
    if min(height, width, rows, columns) < 1:
        raise ValueError(f"cannot resize {rows}x{columns} to {height}x{width}")
    full_rows, full_columns, factor = reduced_from or (rows, columns, 1)
    scale = min(full_rows / height, full_columns / width)
    spare = np.maximum([full_rows - height * scale, full_columns - width * scale], 0)
    corners = (_corners(positions, in_pixels, spare, scale) / factor).tolist()
    span_h = height * scale / factor
    span_w = width * scale / factor

    if isinstance(imgs, Image.Image):
        top, left = corners[0]
        box = (left, top, min(left + span_w, columns), min(top + span_h, rows))
        pixels = np.array(imgs.resize((width, height), Image.Resampling.BICUBIC, box))
        return torch.from_numpy(np.atleast_3d(pixels).transpose(2, 0, 1))
    wide = imgs.to(torch.promote_types(imgs.dtype, torch.float32))
    lead = (len(corners), *[1] * (imgs.ndim - 3))
    down = torch.stack([_bicubic(rows, top, span_h, height) for top, _ in corners]).view(*lead, height, rows)
    across = torch.stack([_bicubic(columns, left, span_w, width) for _, left in corners]).view(*lead, width, columns)
    out = down.to(wide) @ wide @ across.to(wide).mT
    if not imgs.is_floating_point():
        out = out.round().clamp(torch.iinfo(imgs.dtype).min, torch.iinfo(imgs.dtype).max)
    return out.to(imgs.dtype)


def resize_and_crop(
    imgs: Pictures | Sequence[Pictures],
    target_length: int | tuple[int, int] = 256,
    crop: str | Positions = "center",
    generator: torch.Generator | None = None,
    reduced_from: tuple[int, int, int] | None = None,
    *,
    crop_pos: Positions | None = None,
) -> Any:
    """Scales pictures to cover the target and crops them to it, in one antialiased resampling.

    imgs: (C, H, W), (B, C, H, W) or (B, C, T, H, W), whose rank and dtype the result keeps; or a Pillow picture,
        which gives uint8 (C, H, W); or a list of those, of any sizes, which gives a list.
    target_length: a side, or (height, width).
    crop: "center", "random", "given", or positions (2,) or (B, 2): where the window lies in the spare height and
        width, from 0 (top, left) to 1 (bottom, right). The frames of a clip share one window, and so do the
        pictures of one item of a list.
    reduced_from: (height, width, factor) if `imgs` is a picture of that size decoded at 1 / factor, as JPEG
        allows. The window then lands where it would on the full picture.
    crop_pos: for "given", the window's (top, left) in pixels of the scaled picture, (2,) or (B, 2).
    """
    target = (target_length, target_length) if isinstance(target_length, int) else target_length
    in_pixels = crop_pos is not None
    if isinstance(imgs, Pictures):
        batch = len(imgs) if isinstance(imgs, Tensor) and imgs.ndim > 3 else 1
        return _resample(imgs, target, _positions(batch, crop, generator, crop_pos), in_pixels, reduced_from)
    if not isinstance(imgs, Sequence) or not all(isinstance(item, Pictures) for item in imgs):
        raise TypeError("expected a tensor, a Pillow picture, or a list of them")
    positions = np.broadcast_to(_positions(len(imgs), crop, generator, crop_pos), (len(imgs), 2))
    return [_resample(item, target, place[None], in_pixels, reduced_from) for item, place in zip(imgs, positions)]


def crop_tensors_to_match(
    reconstructions: OneOrList, references: OneOrList, clamp: tuple[float, float] | None = None
) -> tuple[OneOrList, OneOrList]:
    """Crops two tensors of one rank to their common shape, keeping the start of every axis.

    Two lists are cropped pair by pair, and give two lists.
    `clamp=(-1, 1)` also limits both to the pixel range. Leave it out for latents, which have no such range.
    """
    if isinstance(reconstructions, list | tuple) or isinstance(references, list | tuple):
        if len(reconstructions) != len(references):
            raise ValueError(f"{len(reconstructions)} reconstructions have {len(references)} references")
        pairs = [crop_tensors_to_match(a, b, clamp) for a, b in zip(reconstructions, references)]
        return [a for a, _ in pairs], [b for _, b in pairs]  # type: ignore[return-value]
    if reconstructions.ndim != references.ndim:
        raise ValueError(f"ranks differ: {tuple(reconstructions.shape)} and {tuple(references.shape)}")
    common = tuple(slice(min(a, b)) for a, b in zip(reconstructions.shape, references.shape))
    a, b = reconstructions[common], references[common]
    return (a, b) if clamp is None else (a.clamp(*clamp), b.clamp(*clamp))
