"""Temporal windows, against NumPy's padding."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.temporal import restore_original_shape, split_temporal_dimension
from tests.helpers import numbered

small = st.integers(1, 6)


@given(small, small, st.integers(1, 11), small)
def test_temporal_windows(batch, channels, frames, t_fix):
    x = numbered(batch, channels, frames, 2, 4)
    windows, split = split_temporal_dimension(x, t_fix)
    padded = np.pad(x.numpy(), [(0, 0), (0, 0), (0, -frames % t_fix), (0, 0), (0, 0)], mode="reflect")
    assert np.array_equal(windows, [clip[:, i : i + t_fix] for clip in padded for i in range(0, frames, t_fix)])
    assert torch.equal(restore_original_shape(windows, split), x)
    assert torch.equal(restore_original_shape(windows[:, :1, :, :1, ::2], split), x[:, :1, :, :1, ::2])
