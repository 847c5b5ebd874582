"""Shards as a training set."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.data.dataset import Dataset
from common.data.order import Order, split_batch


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


def test_epochs_and_seeds_differ_in_order_and_agree_on_what_is_held_out(latents):
    dataset = Dataset(latents)
    one, other = (Order(dataset, 4, seed, 5) for seed in (0, 1))

    def epoch(order, number):
        return tuple(np.concatenate([order[number * order.steps_per_epoch + i] for i in range(order.steps_per_epoch)]))

    assert len({epoch(order, number) for order in (one, other) for number in range(3)}) == 6
    assert np.array_equal(np.concatenate(one.validation), np.concatenate(other.validation))


def test_a_users_fortran_arrays_are_read_and_other_values_are_other_data(tmp_path):
    ids, fingerprints = np.ones((5, 2), np.int32), set()
    for seed in range(2):
        values = np.asfortranarray(np.random.default_rng(seed).random((5, 4, 2, 3), np.float32))
        np.savez(tmp_path / "a.npz", latents=values, t5_ids=ids, t5_mask=ids)
        dataset = Dataset(tmp_path)
        assert np.array_equal(dataset.read(np.array([3, 1]), ["latents"])["latents"][:, :, 0], values[[3, 1]])
        fingerprints.add(dataset.fingerprint)
    assert len(fingerprints) == 2
