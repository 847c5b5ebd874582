"""Shards as a training set."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.data.dataset import Dataset, read_sets
from common.data.order import Order, split_batch
from common.errors import UserError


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


def write_set(folder, sides, repeats=None):
    """A shard for each latent side, with that many samples."""
    folder.mkdir(parents=True)
    for side, count in sides.items():
        ids = np.ones((count, 2), np.int32)
        arrays = {"repeats": np.full(count, repeats, np.int32)} if repeats else {}
        np.savez(folder / f"{side}.npz", latents=np.zeros((count, 4, side, side)), t5_ids=ids, t5_mask=ids, **arrays)
    return folder


def epochs(order, count):
    return [order[step] for step in range(count * order.steps_per_epoch)]


sides = st.dictionaries(st.sampled_from([2, 4, 6]), st.integers(1, 40), min_size=1)


@given(st.lists(st.tuples(sides, st.sampled_from([0.5, 1, 3])), min_size=2, max_size=3), st.integers(50, 300))
def test_sets_get_their_shares_and_a_sets_samples_equal_turns(tmp_path_factory, sets, batch):
    root = tmp_path_factory.mktemp("sets")
    dataset = Dataset(read_sets([f"{write_set(root / str(n), sizes)}:{w}" for n, (sizes, w) in enumerate(sets)]))
    batches = epochs(Order(dataset, batch, 0, 0), 3)
    assert all(len(set(ids)) == len(ids) for ids in batches)  # so each has noise of its own
    assert all(any(set(b % len(dataset)) <= set(ids) for ids in dataset.buckets.values()) for b in batches)
    turns = np.bincount(np.concatenate(batches) % len(dataset))
    for part in dataset.parts:
        assert turns[part.samples].sum() / turns.sum() == pytest.approx(
            part.weight / sum(w for _, w in sets), abs=0.002
        )
        for bucket in dataset.buckets.values():
            own = turns[np.intersect1d(bucket, part.samples)]
            assert not len(own) or np.ptp(own) <= 1


def test_without_weights_an_epoch_shows_each_sample_by_its_repeats_and_no_held_out_one(tmp_path):
    write_set(tmp_path / "all/a", {2: 5})
    write_set(tmp_path / "all/deep/b", {2: 3, 4: 2}, repeats=10)
    for given_as in (["all"], ["all/a", "all/deep"]):
        dataset = Dataset(read_sets([tmp_path / name for name in given_as]))
        order = Order(dataset, 8, 0, 3)
        expected = np.array([1] * 5 + [10] * 5)
        expected[np.concatenate(order.validation)] = 0
        assert np.bincount(np.concatenate(epochs(order, 1)) % 10, minlength=10).tolist() == expected.tolist()


def test_shards_below_other_shards_are_named(tmp_path, capsys):
    write_set(write_set(tmp_path / "a", {2: 1}) / "extra", {2: 1})
    assert len(Dataset(tmp_path)) == 1 and "extra is not used" in capsys.readouterr().err


def test_sets_that_cannot_be_mixed(tmp_path):
    a, named = write_set(tmp_path / "a", {2: 1}), write_set(tmp_path / "run:3", {2: 1})
    assert read_sets([named, f"{a}:2"])[0].weight is None
    (tmp_path / "b").mkdir()
    np.savez(tmp_path / "b/0.npz", latents=np.zeros((1, 16, 2, 2)), t5_ids=np.ones((1, 2)), t5_mask=np.ones((1, 2)))
    for names, cause in [
        ([a, f"{named}:0"], "above 0"),
        ([a, f"{named}:x"], "above 0"),
        ([a, tmp_path], "twice"),
        ([a, tmp_path / "absent:2"], "is not a folder"),
        ([a, tmp_path / "b"], "channels was 4, now 16"),
    ]:
        with pytest.raises(UserError, match=cause):
            Dataset(read_sets(names))
