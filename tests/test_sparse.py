"""The sparse form, against loops and slicing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import sparse as sp
from tests.helpers import numbered

small = st.integers(1, 6)


patches = st.tuples(*[st.integers(1, 3)] * 3)


@given(st.lists(small, min_size=4, max_size=5), patches)
def test_patches_round_trip_by_coordinate(shape, patch):
    x = numbered(*shape)
    tokens = sp.batch_tensor_to_sparse(x, patch)
    assert torch.equal(sp.sparse_to_batched_tensor(tokens, patch), x)
    shuffled = tokens.select(torch.randperm(len(tokens.feats), generator=torch.Generator().manual_seed(0)))
    assert torch.equal(sp.sparse_to_batched_tensor(shuffled, patch), x)
    holed = sp.sparse_to_batched_tensor(tokens.select(tokens.coords.any(1)), patch, fill=-1)
    x[(0, slice(None), *map(slice, patch[5 - len(shape) :]))] = -1
    assert torch.equal(holed, x)


def test_a_row_is_its_patch_and_the_cache_is_safe():
    x = numbered(2, 3, 4, 4, 6)
    tokens = sp.batch_tensor_to_sparse(x, (2, 2, 3))
    for row, (b, t, h, w) in zip(tokens.feats, tokens.coords.tolist()):
        assert torch.equal(
            row, x[b, :, 2 * t : 2 * t + 2, 2 * h : 2 * h + 2, 3 * w : 3 * w + 3].movedim(0, -1).flatten()
        )
    before = tokens.coords.clone()
    tokens.coords[:, 0] = 1 - tokens.coords[:, 0]
    assert torch.equal(sp.sparse_to_batched_tensor(tokens, (2, 2, 3)), x.flip(0))
    assert torch.equal(sp.batch_tensor_to_sparse(x, (2, 2, 3)).coords, before)


@given(st.lists(st.lists(small, min_size=2, max_size=3), min_size=1, max_size=3), patches, small, st.integers(0, 5))
def test_ragged_items_and_time_slices(extents, patch, window, overlap):
    items = [numbered(2, *extent) + i for i, extent in enumerate(extents)]
    tokens = sp.img_list_to_sparse(items, patch)
    assert [tokens.coords[rows, 0].unique().item() for rows in tokens.layout] == list(range(len(items)))
    slices = sp.split_into_temporal_slices(tokens, window, overlap % window)
    assert all(s.tokens.coords[:, 1].max() < window for s in slices)
    joined = sp.reconstruct_from_temporal_slices(slices[::-1])
    assert torch.equal(joined.coords, tokens.coords)
    assert all(map(torch.equal, sp.sparse_to_img_list(joined, patch), items))
    backwards = tokens.select(torch.arange(len(tokens.feats)).flip(0))
    assert torch.equal(sp.reconstruct_from_temporal_slices(slices, backwards.coords).feats, backwards.feats)
    with pytest.raises(ValueError, match=r"\[0, 9, 0, 0\]"):
        sp.reconstruct_from_temporal_slices(slices, torch.tensor([[0, 9, 0, 0]]))


def test_sparse_gradients_devices_and_refusals():
    x = torch.ones(2, 1, 2, 2, requires_grad=True)
    tokens = sp.batch_tensor_to_sparse(x, 1)
    sp.sparse_to_batched_tensor(tokens.select(torch.tensor([[1], [6]])).to(torch.float64), 1).sum().backward()
    assert x.grad.flatten().nonzero().flatten().tolist() == [1, 6]
    assert tokens[-1].to("meta").coords.is_meta and len(list(tokens)) == 2
    with pytest.raises(ValueError, match="sparse_to_img_list"):
        sp.sparse_to_batched_tensor(sp.img_list_to_sparse([numbered(1, 2, 2), numbered(1, 2, 4)], 2), 2)
    with pytest.raises(ValueError, match="patch size"):
        sp.sparse_to_batched_tensor(sp.batch_tensor_to_sparse(numbered(1, 1, 4, 4), 2), 1)


def test_a_channels_last_row_is_its_patch():
    x = numbered(2, 4, 4, 6, 3)  # (B, T, H, W, C)
    tokens = sp.batch_tensor_to_sparse(x, (2, 2, 3), channels_last=True)
    assert len(tokens.feats) == 16
    for row, (b, t, h, w) in zip(tokens.feats, tokens.coords.tolist()):
        assert torch.equal(row, x[b, 2 * t : 2 * t + 2, 2 * h : 2 * h + 2, 3 * w : 3 * w + 3].flatten())


@given(st.lists(small, min_size=4, max_size=5), patches)
def test_channels_last_goes_in_and_out(shape, patch):
    x = numbered(*shape)
    tokens = sp.batch_tensor_to_sparse(x, patch, channels_last=True)
    assert torch.equal(sp.sparse_to_batched_tensor(tokens, patch, channels_last=True), x)
    assert torch.equal(sp.sparse_to_batched_tensor(tokens, patch), x.movedim(-1, 1))
    items = [x[0], x[-1, ..., :1, :]]
    ragged = sp.img_list_to_sparse(items, patch, channels_last=True)
    torch.testing.assert_close(sp.sparse_to_img_list(ragged, patch, channels_last=True), items)
