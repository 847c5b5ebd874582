"""Pictures and clips as rows of patch features with coordinates. A row is ordered (t, h, w, channel)."""

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "Extent",
    "PatchSize",
    "SparseTensor",
    "TemporalSlice",
    "batch_tensor_to_sparse",
    "img_list_to_sparse",
    "patch_grid",
    "reconstruct_from_temporal_slices",
    "sparse_to_batched_tensor",
    "sparse_to_img_list",
    "split_into_temporal_slices",
]

PatchSize = int | Sequence[int]  # p, (ph, pw) or (pt, ph, pw)
Extent = tuple[int, ...]  # (H, W) of a picture, (T, H, W) of a clip


@functools.lru_cache(maxsize=16)
def _grid_coords(grid: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.cartesian_prod(*(torch.arange(n, device=device) for n in grid))


def _ranges(counts: Sequence[int]) -> list[slice]:
    return [slice(a, b) for a, b in itertools.pairwise(itertools.accumulate(counts, initial=0))]


class SparseTensor:
    """A batch of tokens: `feats` (N, D) at `coords` (N, 4) = (batch, t, h, w), in patches.

    Item i owns the rows `layout[i]`. Rows are grouped by item on construction and otherwise keep their order.
    `extents` holds each item's size before patching; without it an item is a clip that ends at its last token.
    """

    # A complete batch in raster order has a grid and no coordinates until someone asks for them. That keeps
    # the round trip a plain permutation, which also exports with dynamic shapes.
    _grid: tuple[int, ...] | None = None  # (B, t, h, w)
    _coords: Tensor | None
    _extents: list[Extent] | None

    def __init__(
        self, feats: Tensor, coords: Tensor, extents: Sequence[Extent] | None = None, batch_size: int = 0
    ) -> None:
        if feats.ndim != 2 or coords.shape != (len(feats), 4) or coords.is_floating_point():
            raise ValueError(f"expected (N, D) and integer (N, 4), got {tuple(feats.shape)}, {tuple(coords.shape)}")
        if (coords < 0).any() or (extents is not None and (coords[:, 0] >= len(extents)).any()):
            raise ValueError("coordinates must not be negative, and each item needs an extent")
        order = coords[:, 0].argsort(stable=True)
        self.feats, self._coords = feats[order], coords[order].long()
        self._extents = None if extents is None else list(extents)
        self._counts: list[int] = coords[:, 0].bincount(minlength=max(batch_size, len(extents or ()))).tolist()

    @classmethod
    def _complete(cls, feats: Tensor, grid: tuple[int, ...], extent: Extent) -> "SparseTensor":
        self = cls.__new__(cls)
        self.feats, self._coords, self._grid, self._extents = feats, None, grid, [extent]
        return self

    @property
    def coords(self) -> Tensor:
        if self._coords is None:
            self._coords = _grid_coords(self._grid, self.feats.device).clone()  # the caller may edit it
        return self._coords

    @property
    def layout(self) -> list[slice]:
        return _ranges([math.prod(self._grid[1:])] * len(self) if self._grid else self._counts)

    @property
    def extents(self) -> list[Extent] | None:
        return self._extents * len(self) if self._grid and self._extents else self._extents

    def __len__(self) -> int:
        return self._grid[0] if self._grid else len(self._counts)

    def __getitem__(self, item: int) -> "SparseTensor":
        """Returns one item, as a batch of one."""
        rows, extents = self.layout[item], self.extents
        coords = F.pad(self.coords[rows, 1:], (1, 0))
        return SparseTensor(self.feats[rows], coords, extents and [extents[item]], batch_size=1)

    def replace(self, feats: Tensor) -> "SparseTensor":
        """Returns the same tokens with new features (N, D')."""
        if feats.ndim != 2 or feats.shape[0] != self.feats.shape[0]:
            raise ValueError(f"expected ({self.feats.shape[0]}, D), got {tuple(feats.shape)}")
        other = copy.copy(self)
        other.feats = feats
        return other

    def to(self, *args: Any, **kwargs: Any) -> "SparseTensor":
        """Converts the features as `Tensor.to` does. The coordinates follow the device and stay integers."""
        other = self.replace(self.feats.to(*args, **kwargs))
        other._coords = None if self._coords is None else self._coords.to(other.feats.device)
        return other

    def select(self, rows: Tensor) -> "SparseTensor":
        """Keeps the tokens that a mask (N,) or row numbers (K,) name.

        Row numbers (B, K), where line i names rows of item i, need no read from the device.
        """
        if rows.ndim == 1:
            return SparseTensor(self.feats[rows], self.coords[rows], self.extents, len(self))
        if rows.ndim != 2 or len(rows) != len(self):
            raise ValueError(f"expected (N,), (K,) or ({len(self)}, K), got {tuple(rows.shape)}")
        other = copy.copy(self)
        other.feats, other._coords = self.feats.index_select(0, rows.flatten()), self.coords[rows.flatten()]
        other._grid, other._extents, other._counts = None, self.extents, [rows.shape[1]] * len(rows)
        return other

    def put(self, rows: Tensor, feats: Tensor) -> "SparseTensor":
        """Returns a copy in which the numbered rows hold `feats`, which is the way back from `select`."""
        return self.replace(self.feats.index_copy(0, rows.flatten(), feats))


def _patch(size: PatchSize) -> tuple[int, ...]:
    patch = (size, size) if isinstance(size, int) else tuple(size)
    if len(patch) not in (2, 3) or min(patch) < 1:
        raise ValueError(f"patch_size must be p, (ph, pw) or (pt, ph, pw), all positive, got {size}")
    return (1, *patch)[-3:]


def patch_grid(extent: Sequence[int], patch_size: PatchSize) -> tuple[int, ...]:
    """Returns how many patches (t, h, w) cover (H, W) or (T, H, W)."""
    return tuple((n + p - 1) // p for n, p in zip((1, *extent)[-3:], _patch(patch_size)))


def batch_tensor_to_sparse(x: Tensor, patch_size: PatchSize, *, channels_last: bool = False) -> SparseTensor:
    """Cuts (B, C, H, W) or (B, C, T, H, W) into rows of pt * ph * pw * C features, in raster order.

    An axis that the patch does not divide repeats its edge; the way back removes that again.
    With `channels_last`, x is (B, H, W, C) or (B, T, H, W, C), and gives the same rows.
    """
    if x.ndim not in (4, 5):
        layouts = "(B, H, W, C) or (B, T, H, W, C)" if channels_last else "(B, C, H, W) or (B, C, T, H, W)"
        raise ValueError(f"expected {layouts}, got {tuple(x.shape)}")
    if channels_last:
        x = x.movedim(-1, 1)
    extent = tuple(x.shape[2:])
    pt, ph, pw = _patch(patch_size)
    t, h, w = patch_grid(extent, patch_size)
    x = x if x.ndim == 5 else x.unsqueeze(2)
    for axis, size in enumerate((t * pt, h * ph, w * pw), start=2):
        if x.shape[axis] != size:
            x = x.index_select(axis, torch.arange(size, device=x.device).clamp(max=x.shape[axis] - 1))
    b, c = x.shape[:2]
    feats = x.reshape(b, c, t, pt, h, ph, w, pw).permute(0, 2, 4, 6, 3, 5, 7, 1).reshape(-1, pt * ph * pw * c)
    return SparseTensor._complete(feats, (b, t, h, w), extent)


def img_list_to_sparse(items: Sequence[Tensor], patch_size: PatchSize, *, channels_last: bool = False) -> SparseTensor:
    """Cuts items (C, H, W) or (C, T, H, W), of any sizes, into one batch. With `channels_last`, C comes last."""
    if channels_last:
        items = [item.movedim(-1, 0) for item in items]
    parts = [batch_tensor_to_sparse(item[None], patch_size) for item in items]
    coords = torch.cat([F.pad(part.coords[:, 1:], (1, 0), value=i) for i, part in enumerate(parts)])
    return SparseTensor(torch.cat([part.feats for part in parts]), coords, [tuple(x.shape[1:]) for x in items])


def sparse_to_batched_tensor(
    sparse: SparseTensor, patch_size: PatchSize, fill: float = 0.0, *, channels_last: bool = False
) -> Tensor:
    """Restores items of one size to (B, C, H, W) or (B, C, T, H, W), as they went in. Missing tokens become `fill`.

    With `channels_last` the result is (B, H, W, C) or (B, T, H, W, C), whichever layout went in.
    """
    pt, ph, pw = patch = _patch(patch_size)
    feats, extents = sparse.feats, sparse._extents
    if feats.shape[1] % (pt * ph * pw):
        raise ValueError(f"rows of {feats.shape[1]} features are not patches of {patch}")
    if not extents:
        last = sparse.coords[:, 1:].amax(0).tolist() if len(feats) else [-1] * 3
        extents = [tuple((n + 1) * p for n, p in zip(last, patch))]
    if any(extent != extents[0] for extent in extents[1:]):
        raise ValueError(f"items differ in size ({sorted(set(extents))}): use sparse_to_img_list")
    extent, c = extents[0], feats.shape[1] // (pt * ph * pw)
    t, h, w = patch_grid(extent, patch)
    if sparse._grid and sparse._grid[1:] != (t, h, w):
        raise ValueError(f"these tokens were not cut with patch size {patch}")
    if sparse._coords is not None:
        feats = feats.new_full((len(sparse), t, h, w, feats.shape[1]), fill).index_put(sparse.coords.unbind(1), feats)
    b = sparse._grid[0] if sparse._grid else len(sparse)  # len() would freeze a dynamic batch
    x = feats.reshape(b, t, h, w, pt, ph, pw, c).permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(b, c, t * pt, h * ph, w * pw)
    x = x[..., : extent[-2], : extent[-1]]
    x = x[:, :, 0] if len(extent) == 2 else x[:, :, : extent[0]]
    return x.movedim(1, -1) if channels_last else x


def sparse_to_img_list(
    sparse: SparseTensor, patch_size: PatchSize, fill: float = 0.0, *, channels_last: bool = False
) -> list[Tensor]:
    """Restores items of any sizes to a list of (C, H, W) or (C, T, H, W). With `channels_last`, C comes last."""
    items = (sparse[i] for i in range(len(sparse)))
    return [sparse_to_batched_tensor(item, patch_size, fill, channels_last=channels_last)[0] for item in items]


class TemporalSlice(NamedTuple):
    tokens: SparseTensor  # t counts from the start of the window
    offset: int
    extents: list[Extent] | None  # the sizes of the whole clips, not of the window


def split_into_temporal_slices(sparse: SparseTensor, window: int, overlap: int = 0) -> list[TemporalSlice]:
    """Splits tokens into windows of `window` steps of t, of which neighbours share `overlap`. The last may be short."""
    if not 0 <= overlap < window:
        raise ValueError(f"need 0 <= overlap < window, got overlap {overlap} and window {window}")
    t = sparse.coords[:, 1]
    steps = int(t.max()) + 1 if len(t) else 0
    slices = []
    for offset in range(0, max(steps - overlap, 1), window - overlap):
        inside = (t >= offset) & (t < offset + window)
        coords = sparse.coords[inside] - t.new_tensor([0, offset, 0, 0])
        tokens = SparseTensor(sparse.feats[inside], coords, batch_size=len(sparse))
        slices.append(TemporalSlice(tokens, offset, sparse.extents))
    return slices


def reconstruct_from_temporal_slices(
    slices: Sequence[TemporalSlice], target_coords: Tensor | None = None
) -> SparseTensor:
    """Joins the windows again. A token that several windows hold is taken from the first.

    Rows are in raster order, or in the order of `target_coords` (M, 4), which must be grouped by item.
    """
    if not slices:
        raise ValueError("no slices to join")
    feats = torch.cat([s.tokens.feats for s in slices])
    coords = torch.cat([s.tokens.coords + s.tokens.coords.new_tensor([0, s.offset, 0, 0]) for s in slices])
    n = len(coords)
    wanted = coords[:0] if target_coords is None else target_coords.to(coords)
    if (wanted[:, 0].diff() < 0).any():
        raise ValueError("target_coords must be grouped by item, as the rows of a SparseTensor are")
    both = torch.cat([coords, wanted])
    key = both.new_zeros(len(both))
    for column in both.unbind(1) if len(both) else ():
        key = key * (column.max() - column.min() + 1) + column
    unique, token = key.unique(return_inverse=True)
    first = torch.full_like(unique, n).scatter_reduce(0, token[:n], torch.arange(n, device=key.device), "amin")
    rows = first if target_coords is None else first[token[n:]]
    if (rows == n).any():
        raise ValueError(f"no slice holds the token at {wanted[rows == n][0].tolist()}")
    return SparseTensor(feats[rows], coords[rows], slices[0].extents, len(slices[0].tokens))
