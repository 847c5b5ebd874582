"""Group means, resizing and cropping, against loops, Pillow and torch's own operations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from common.tensors import average_with_scatter_add, crop_tensors_to_match, random_crop_positions, resize_and_crop
from tests.helpers import numbered, picture, seeded

small = st.integers(1, 6)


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


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), max_size=4), st.sampled_from(["center", "random"]))
def test_a_list_is_resized_item_by_item(sizes, crop):
    items = [numbered(3, *size) for size in sizes]
    found = resize_and_crop(items, (6, 9), crop, seeded())
    positions = random_crop_positions(len(items), seeded()) if crop == "random" else [(0.5, 0.5)] * len(items)
    assert isinstance(found, list) and len(found) == len(items)
    for out, item, position in zip(found, items, positions):
        assert torch.equal(out, resize_and_crop(item, (6, 9), position))


def test_the_default_target_is_256_and_items_keep_their_form():
    found = resize_and_crop([torch.ones(3, 30, 50), torch.ones(2, 1, 400, 300), picture(0)])
    assert [out.shape for out in found] == [(3, 256, 256), (2, 1, 256, 256), (3, 256, 256)]


@given(st.sampled_from([8, 16, 48]), st.integers(0, 8), st.integers(0, 16))
def test_positions_in_pixels_cut_the_scaled_picture(side, left, top):
    wide, tall = (torch.rand(1, 3, *size, generator=seeded()) for size in ((side, side * 3 // 2), (2 * side, side)))
    found = resize_and_crop([wide, tall], 16, crop="given", crop_pos=[(0, left), (top, 0)])
    scaled = [
        F.interpolate(x, size, mode="bicubic", antialias=True) for x, size in ((wide, (16, 24)), (tall, (32, 16)))
    ]
    torch.testing.assert_close(found, [scaled[0][..., left : left + 16], scaled[1][..., top : top + 16, :]])
    assert torch.equal(resize_and_crop(wide, 16, "given", crop_pos=(0, left)), found[0])


def test_positions_in_pixels_are_never_misread():
    x = [numbered(1, 4, 10)] * 2
    for arguments, cause in [
        (dict(crop="given"), "crop_pos="),
        (dict(crop_pos=[(0, 1)]), "crop='given'"),
        (dict(crop=[(0, 3), (0, 2)]), "for pixels"),
        (dict(crop="given", crop_pos=[(0, 7)]), r"between \[0, 0\] and \[0, 6\]"),
        (dict(crop="given", crop_pos=[(0, 1)] * 3), r"\(2, 2\)"),
    ]:
        with pytest.raises(ValueError, match=cause):
            resize_and_crop(x, 4, **arguments)


def test_two_lists_are_cropped_pair_by_pair():
    xs, ys = [numbered(3, 5, 4), numbered(3, 2, 2, 6)], [-numbered(3, 4, 7), -numbered(3, 3, 2, 5)]
    found = crop_tensors_to_match(xs, ys)
    torch.testing.assert_close(found, ([xs[0][:, :4], xs[1][..., :5]], [ys[0][..., :4], ys[1][:, :2]]))
    assert all((x == 1).all() for x in crop_tensors_to_match(xs, ys, clamp=(-1, 1))[0])
    assert crop_tensors_to_match(xs[0].numpy(), ys[0])[0].shape == (3, 4, 4)  # an array is no list
    with pytest.raises(ValueError, match="2 reconstructions have 1"):
        crop_tensors_to_match(xs, ys[:1])
