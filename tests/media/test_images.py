"""Pictures as a good viewer shows them, against Pillow."""

import io
import re
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from common.errors import UserError
from common.media.images import decode_picture, open_picture, read_picture
from common.pixels import psnr, to_float
from tests.helpers import encoded, picture, prep, write_files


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


def chunk(kind, content, crc=None):
    return len(content).to_bytes(4) + kind + content + (zlib.crc32(kind + content) if crc is None else crc).to_bytes(4)


def segment(marker, content):
    return bytes([0xFF, marker]) + (len(content) + 2).to_bytes(2) + content


def exif(*entries):
    """Each is (tag, type, count, four bytes)."""
    return (
        b"II*\0\x08\0\0\0"
        + struct.pack("<H", len(entries))
        + b"".join(struct.pack("<HHI4s", *e) for e in entries)
        + bytes(4)
    )


TURN = (274, 3, 1, b"\x06\0\0\0")
ODD_CHUNKS = {
    "EXIF as text": chunk(b"iTXt", b"exif\0\0\0\0\0text"),
    "a profile as text": chunk(b"tEXt", b"icc_profile\0text"),
    "transparency as text": chunk(b"tEXt", b"transparency\0no"),
    "a large workflow": chunk(b"zTXt", b"workflow\0\0" + zlib.compress(bytes(3 << 20))),
    "a wrong checksum": chunk(b"tEXt", b"a\0b", crc=1),
    "a short resolution": chunk(b"pHYs", b"\0"),
    "EXIF that is none": chunk(b"eXIf", b"nothing like it"),
}
ODD_SEGMENTS = {
    "text for a number": segment(0xE1, b"Exif\0\0" + exif(TURN, (282, 2, 3, b"72\0\0"), (296, 2, 3, b"in\0\0"))),
    "a short JFIF": segment(0xE0, b"JFIF\0") + segment(0xE1, b"Exif\0\0" + exif(TURN)),
    "a short profile": segment(0xE2, b"ICC_PROFILE\0") + segment(0xE1, b"Exif\0\0" + exif(TURN)),
}


@pytest.mark.parametrize("name", ODD_CHUNKS)
@pytest.mark.parametrize("place", [33, -12])  # before the pixels, and after them
def test_a_pngs_odd_metadata_costs_no_pixels(name, place, tmp_path):
    sound = encoded(picture(0))
    (tmp_path / "a.png").write_bytes(data := sound[:place] + ODD_CHUNKS[name] + sound[place:])
    assert np.array_equal(decoded(data, (40, 40)), picture(0))
    assert np.array_equal(read_picture(tmp_path / "a.png"), picture(0))
    (tmp_path / "a.png").write_bytes(data[: data.rindex(b"IDAT") + 200])
    with pytest.raises(UserError, match="truncated"):
        read_picture(tmp_path / "a.png")


@pytest.mark.parametrize("name", ODD_SEGMENTS)
def test_a_jpegs_odd_metadata_costs_neither_pixels_nor_its_orientation(name, tmp_path):
    sound = encoded(picture(0, 24, 40), "JPEG")
    (tmp_path / "a.jpg").write_bytes(data := sound[:2] + ODD_SEGMENTS[name] + sound[2:])
    shown = np.rot90(Image.open(io.BytesIO(sound)), -1)
    assert np.array_equal(decoded(data, (40, 24)), shown) and np.array_equal(read_picture(tmp_path / "a.jpg"), shown)


@given(st.sampled_from([0xE0, 0xE1, 0xE2, 0xED]), st.binary(max_size=40), st.integers(0, 5))
def test_no_note_in_a_jpeg_rejects_it(marker, content, start):
    heads = [b"JFIF", b"Exif\0\0II*\0\x08\0\0\0", b"ICC_PROFILE\0", b"MPF\0", b"Photoshop 3.0\08BIM", b"FPXR\0"]
    sound = encoded(picture(0), "JPEG")
    assert np.array_equal(decoded(sound[:2] + segment(marker, heads[start] + content) + sound[2:]), decoded(sound))


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_display_p3_without_a_profile(kind):
    import pillow_heif

    pillow_heif.register_heif_opener()
    data = encoded(Image.new("RGB", (40, 40), (200, 80, 60)), kind, quality=100, save_nclx_profile=True)
    assert np.abs(decoded(data) - (200, 80, 60)).max() <= 3
    tagged = re.sub(rb"(?s)colrnclx....", b"colrnclx\0\x0c\0\x0d", data)
    assert np.abs(decoded(tagged) - (216, 68, 48)).max() <= 4  # color(display-p3 0.784 0.314 0.235)


def test_heic_and_jpeg_xl_and_their_absence(t5, tmp_path, monkeypatch):
    import pillow_heif
    import pillow_jxl  # noqa: F401

    pillow_heif.register_heif_opener()
    upright, tags = picture(0, 32, 64), Image.Exif()
    tags[274] = 6
    stored = upright.transpose(Image.Transpose.ROTATE_90)
    stored.save(tmp_path / "a.jpg", quality=98, exif=tags)
    files = {
        "a.HEIC": encoded(stored, "HEIF", exif=tags.tobytes(), quality=95),
        "b.jxl": encoded(upright, "JXL", lossless=True),
        "c.jxl": encoded(Image.open(tmp_path / "a.jpg"), "JXL", lossless_jpeg=True),
        "d.jpg": encoded(upright, "HEIF", quality=95),  # as phones export them
        "e.png": encoded(upright),
    }
    src = write_files(tmp_path / "src", files)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pillow_heif", None)
        result = prep(src, tmp_path / "out", t5, "--caption cat")
    assert result.skipped == {"a.HEIC": "needs pillow-heif", "d.jpg": "needs pillow-heif"}
    latents = prep(src, tmp_path / "out", t5, "--caption cat").shards[0]["latents"].astype(float)
    assert len(latents) == 5 and np.abs(latents - latents[-1]).mean((1, 2, 3)).max() < 0.03
