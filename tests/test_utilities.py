"""tensors, temporal, sparse and SampleLogger, against loops, NumPy, Pillow and torch's own operations."""

import io
import math

import av
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.local_ranks import run_ranks
from common import sparse as sp
from common.sample_logger import SampleLogger
from common.temporal import restore_original_shape, split_temporal_dimension
from common.tensors import average_with_scatter_add, crop_tensors_to_match, random_crop_positions, resize_and_crop
from tests.helpers import picture

small = st.integers(1, 6)
patches = st.tuples(*[st.integers(1, 3)] * 3)


def numbered(*shape):
    return torch.arange(1.0, math.prod(shape) + 1).view(shape)


@given(st.lists(st.integers(0, 5), max_size=20), st.sampled_from([torch.float16, torch.bfloat16, torch.float64]))
def test_group_means(groups, dtype):
    features, mapping = numbered(len(groups), 3).to(dtype), torch.tensor(groups, dtype=torch.long)
    means = average_with_scatter_add(features, mapping, 7)
    for g in range(7):
        expected = features[mapping == g].double().mean(0) if g in groups else torch.zeros(3)
        torch.testing.assert_close(means[g], expected.to(dtype))
    assert len(average_with_scatter_add(features, mapping)) == max(groups, default=-1) + 1


def test_group_means_do_not_overflow_or_read_the_device():
    assert average_with_scatter_add(torch.full((4096, 1), 20.0).half(), torch.zeros(4096).long()).item() == 20
    assert average_with_scatter_add(torch.ones(5, 2, device="meta"), torch.ones(5, device="meta").long(), 3).shape == (
        3,
        2,
    )


@given(
    st.integers(1, 300),
    st.integers(1, 300),
    st.integers(1, 390),
    st.sampled_from([(), (1,), (2,)]),
    st.sampled_from(["center", "random", (0, 1)]),
)
def test_resize_gives_the_exact_size(height, width, target, batch, crop):
    out = resize_and_crop(torch.full((*batch, 2, height, width), 7, dtype=torch.uint8), target, crop)
    assert out.shape == (*batch, 2, target, target) and out.dtype == torch.uint8 and (out == 7).all()


def test_resize_is_one_antialiased_bicubic():
    x = torch.rand(2, 3, 294, 294)
    for size in (384, 50):
        expected = F.interpolate(x, size, mode="bicubic", antialias=True)
        torch.testing.assert_close(resize_and_crop(x, size), expected, atol=1e-4, rtol=0)
    image = picture(0, 77, 130)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    assert (
        resize_and_crop(image, (20, 30), (0, 0.3)).int() - resize_and_crop(pixels, (20, 30), (0, 0.3))
    ).abs().max() <= 1


def test_crops_land_where_asked_and_repeat():
    x = numbered(2, 1, 3, 4, 10)
    torch.testing.assert_close(resize_and_crop(x, 4), x[..., 3:7])
    torch.testing.assert_close(resize_and_crop(x, 4, [(0, 0), (0, 1)]), torch.stack([x[0, ..., :4], x[1, ..., 6:]]))
    positions = random_crop_positions(2, torch.Generator().manual_seed(3))
    assert torch.equal(
        resize_and_crop(x, 4, "random", torch.Generator().manual_seed(3)), -resize_and_crop(-x, 4, positions)
    )
    for bad in ("left", (0, 2), [(0, 0)] * 3):
        with pytest.raises(ValueError, match="positions"):
            resize_and_crop(x, 4, bad)


@given(st.tuples(small, small, small), st.tuples(small, small, small))
def test_crop_to_match(a, b):
    x, y = numbered(2, *a), -numbered(2, *b)
    t, h, w = map(min, a, b)
    cropped = crop_tensors_to_match(x, y)
    assert torch.equal(cropped[0], x[:, :t, :h, :w]) and torch.equal(cropped[1], y[:, :t, :h, :w])
    assert [c.unique().item() for c in crop_tensors_to_match(x, y, clamp=(-1, 1))] == [1, -1]


@given(small, small, st.integers(1, 11), small)
def test_temporal_windows(batch, channels, frames, t_fix):
    x = numbered(batch, channels, frames, 2, 4)
    windows, split = split_temporal_dimension(x, t_fix)
    padded = np.pad(x.numpy(), [(0, 0), (0, 0), (0, -frames % t_fix), (0, 0), (0, 0)], mode="reflect")
    assert np.array_equal(windows, [clip[:, i : i + t_fix] for clip in padded for i in range(0, frames, t_fix)])
    assert torch.equal(restore_original_shape(windows, split), x)
    assert torch.equal(restore_original_shape(windows[:, :1, :, :1, ::2], split), x[:, :1, :, :1, ::2])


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


def test_logger_counts_each_tag_and_tells_clips_by_rank(tmp_path):
    logger, rgb = SampleLogger(tmp_path, every=2), torch.ones(3, 3, 3, 3)
    assert [bool(logger.log(tag, rgb)) for tag in "abaab"] == [True, True, False, True, False]
    pair = np.asarray(Image.open(logger.log("../pair", rgb[:1] * 0, -rgb[:1])))
    assert pair[2, 2:8, 0].tolist() == [0, 0, 0, 128, 128, 128] and (tmp_path / "___pair_0000000.png").exists()
    with av.open(logger.log("clip", torch.zeros(2, 3, 5, 7, 7))) as video:
        assert len(list(video.decode(video=0))) == 5


def log_once(out):
    return SampleLogger(out).log("x", torch.zeros(1, 3, 4, 4))


def test_logger_writes_from_rank_0_only(tmp_path):
    assert run_ranks(2, log_once, tmp_path) == [tmp_path / "x_0000000.png", None]


def test_trackers_receive_pictures_clips_and_numbers(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logger = SampleLogger(tmp_path, trackers=["tensorboard", "wandb"])
    still = logger.log("still", torch.rand(2, 3, 8, 8), step=3)
    logger.log("clip", torch.rand(1, 3, 4, 8, 8))
    logger.scalars({"loss": 0.5}, 3)
    logger.close()
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    shown = {tag: Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string)) for tag in ("still", "clip")}
    assert np.array_equal(shown["still"], Image.open(still)) and shown["clip"].n_frames == 4
    assert [(e.step, e.value) for e in events.Scalars("loss")] == [(3, 0.5)]
    assert sorted(p.suffix for p in tmp_path.glob("wandb/offline-run-*/files/media/*/*")) == [".mp4", ".png"]
