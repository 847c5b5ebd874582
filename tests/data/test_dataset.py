"""Shards as a training set."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.data.dataset import Dataset, Order, split_batch


@given(st.integers(1, 30), st.integers(0, 5), st.integers(0, 3))
def test_an_epoch_shows_each_sample_once(latents, batch, held, epoch):
    dataset = Dataset(latents)
    order = Order(dataset, batch, 0, held)
    batches = [order[epoch * order.steps_per_epoch + i] for i in range(order.steps_per_epoch)] + order.validation
    assert sorted(np.concatenate(batches)) == list(range(22))
    assert all(any(set(b) <= set(ids) for ids in dataset.buckets.values()) for b in batches)


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 9), st.booleans())
def test_ranks_share_a_batch_in_equal_rounds(size, count, micro, pad):
    shares = [split_batch(np.arange(size), rank, count, micro, pad) for rank in range(count)]
    total = sum(np.bincount(ids, w, size) for share in shares for ids, w in share)
    assert len({len(share) for share in shares}) == 1 and total == pytest.approx(np.full(size, 1 / size))


def test_mapped_rows_equal_numpys(latents):
    files = [np.load(path) for path in sorted(latents.glob("*.npz"))]
    expected = np.concatenate([f["1x32x32/latents"] for f in files if "1x32x32/latents" in f])
    dataset = Dataset(latents)
    assert np.array_equal(dataset.read(dataset.buckets[1, 4, 4][::-1], ["latents"])["latents"][:, :, 0], expected[::-1])
