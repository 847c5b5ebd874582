"""Cutting clips into windows of a fixed length, and joining them again."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["TemporalSplit", "restore_original_shape", "split_temporal_dimension"]


class TemporalSplit(NamedTuple):
    batch: int
    frames: int
    windows: int  # the number of windows in each clip
    t_fix: int


def split_temporal_dimension(x: Tensor, t_fix: int) -> tuple[Tensor, TemporalSplit]:
    """Cuts (B, C, T, H, W) into (B * n, C, t_fix, H, W), with n = ceil(T / t_fix). Also returns what undoes that.

    A clip's windows are adjacent. The last is filled by reflection, back and forth if the clip is short.
    """
    if x.ndim != 5 or x.shape[2] < 1 or t_fix < 1:
        raise ValueError(f"expected (B, C, T >= 1, H, W) and t_fix >= 1, got {tuple(x.shape)} and {t_fix}")
    batch, frames = x.shape[0], x.shape[2]
    n = math.ceil(frames / t_fix)
    period = max(2 * frames - 2, 1)
    phase = torch.arange(n * t_fix, device=x.device) % period
    padded = x.index_select(2, torch.minimum(phase, period - phase))
    return padded.unflatten(2, (n, t_fix)).transpose(1, 2).flatten(0, 1), TemporalSplit(batch, frames, n, t_fix)


def restore_original_shape(windows: Tensor, split: TemporalSplit) -> Tensor:
    """Joins (B * n, C', t_fix, H', W') into (B, C', T, H', W'). C, H and W may have changed since the split."""
    if windows.ndim != 5 or (len(windows), windows.shape[2]) != (split.batch * split.windows, split.t_fix):
        raise ValueError(f"{tuple(windows.shape)} are not the windows of {split}")
    return windows.unflatten(0, (split.batch, split.windows)).transpose(1, 2).flatten(2, 3)[:, :, : split.frames]
