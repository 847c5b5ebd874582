"""Pictures as a good viewer shows them, against Pillow."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps

from common.media.pictures import decode_picture, open_picture
from common.pixels import psnr, to_float
from tests.helpers import encoded, picture


def decoded(data, size=(40, 40), **options):
    return decode_picture(open_picture(io.BytesIO(data))[0], size, **options).permute(1, 2, 0).numpy().astype(int)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation(kind):
    upright, exif = picture(0, 160, 320), Image.Exif()
    exif[274] = 6
    data = encoded(upright.transpose(Image.Transpose.ROTATE_90), kind, exif=exif)
    assert open_picture(io.BytesIO(data))[1] == (160, 320)
    assert np.abs(decoded(data, (20, 40), exact=False) - np.asarray(upright.resize((40, 20)))).mean() < 3


def swapped_profile():
    """sRGB with its red and blue primaries exchanged, under another name."""
    data = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = data.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    return data.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))


def test_colour_modes():
    def flat(mode, colour, kind="PNG", **options):
        return encoded(Image.new(mode, (40, 40), colour), kind, **options)

    palette = Image.new("RGB", (40, 40), (200, 10, 30)).quantize()
    for data, colour in [
        (flat("RGBA", (255, 0, 0, 128)), (128, 0, 127)),
        (flat("LA", (200, 0)), (0, 0, 255)),
        (flat("I;16", 128 * 257), (128, 128, 128)),
        (flat("I;16B", 0x8080, "TIFF"), (128, 128, 128)),
        (flat("1", 1), (255, 255, 255)),
        (encoded(palette), (200, 10, 30)),
        (encoded(palette, "GIF", transparency=0), (0, 0, 255)),
        (flat("CMYK", (255, 0, 0, 0), "JPEG"), (0, 255, 255)),
        (flat("RGB", (200, 10, 30), icc_profile=swapped_profile()), (30, 10, 200)),
        (flat("RGB", (200, 10, 30), icc_profile=b"broken"), (200, 10, 30)),
    ]:
        assert np.abs(decoded(data, background=(0, 0, 255)) - colour).max() <= 2, colour


def test_draft_decoding_keeps_the_crop():
    source = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 55, 3), np.uint8)).resize((555, 403))
    fast, exact = (torch.tensor(decoded(encoded(source, "JPEG", quality=95), (64, 64), exact=e)) for e in (False, True))
    assert 36 < psnr(to_float(fast), to_float(exact)) < 100


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_reported_and_decoded_as_pillow_shows_it(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = encoded(picture(0, 24, 40), exif=exif)
    shown = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert open_picture(io.BytesIO(data))[1] == shown.shape[:2]
    assert np.array_equal(decoded(data, shown.shape[:2]), shown)
