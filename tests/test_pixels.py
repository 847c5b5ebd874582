"""Pixel conversions, against scikit-image."""

import pytest
import torch
from skimage import metrics, util

from common.pixels import psnr, to_float, to_uint8
from tests.helpers import seeded


def test_8_bits_are_rounded_and_survive_the_round_trip():
    levels = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(to_uint8(to_float(levels)), levels)
    x = torch.rand(1000, generator=seeded())
    assert to_uint8(2 * x - 1).tolist() == util.img_as_ubyte(x.numpy()).tolist()


def test_psnr():
    a, b = torch.rand(2, 3, 8, 8, generator=seeded()) * 2 - 1
    assert psnr(a, b) == pytest.approx(metrics.peak_signal_noise_ratio(a.numpy(), b.numpy(), data_range=2))
