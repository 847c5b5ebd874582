"""Several sizes, mirrored copies, padding, masks, first lines and the sheet of crops, against Pillow."""

import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image, ImageOps

from common.pixels import contact_sheet
from tests.helpers import picture, prep, refusal, write_pictures


def by_key(made, name="latents"):
    (shard,) = made.shards
    groups = [key.removesuffix("keys") for key in shard if key.endswith("keys")]
    return {str(key): row for group in groups for key, row in zip(shard[f"{group}keys"], shard[group + name])}


def as_pixels(latents):
    return (latents.astype(np.float32).transpose(1, 2, 0) + 1) * 127.5


def test_each_picture_has_each_size_and_its_mirror_also_when_it_is_kept(t5, tmp_path, capsys):
    src, flags = write_pictures(tmp_path / "src", [(64, 64)] * 2), "--size 16 32 --mirror"
    first = by_key(prep(src, tmp_path / "out", t5, flags))
    for number, side in enumerate((32, 32, 16, 16)):
        expected = picture(1, 64, 64).resize((side, side), Image.Resampling.LANCZOS)
        found = as_pixels(first[f"001#@{number}" if number else "001"])
        assert np.abs(found - (ImageOps.mirror(expected) if number % 2 else expected)).mean() < 2
    picture(5, 64, 64).save(src / "001.png")
    grown = by_key(prep(src, tmp_path / "out", t5, flags))
    assert "encoded 4 samples" in capsys.readouterr().out and len(grown) == 8
    assert all(np.array_equal(grown[key], row) == key.startswith("000") for key, row in first.items())
    sheet = np.asarray(Image.open(tmp_path / "out/crops_0000000.png"))
    assert sheet.shape[:2] == (3 * 128, 3 * 100) and np.abs(sheet[2:98:3, 2:98:3] - as_pixels(first["000"])).max() <= 1
    assert "mirror" in refusal(capsys, prep, src, tmp_path / "out", t5, "--size 16 32")


def test_padding_keeps_the_whole_picture_and_its_mask(t5, tmp_path, capsys):
    src = write_pictures(tmp_path / "src", [(64, 32)] * 4)
    top = np.zeros((128, 64), np.uint8)
    top[:64] = 255
    for name in ("000.mask.png", "001-masklabel.png"):
        Image.fromarray(top).save(src / name)
    Image.fromarray(top.T).save(src / "002_mask.png")
    picture(0, 64, 32).save(src / "gas_mask.png")
    made = prep(src, tmp_path / "out", t5, "--pad --masks --background red --caption other")
    expected = ImageOps.pad(picture(0, 64, 32), (32, 32), color="red")
    assert np.abs(as_pixels(by_key(made)["000"]) - expected).mean() < 2
    masks = by_key(made, "masks")
    assert masks.keys() == {"000", "001", "003", "gas_mask"} and made.skipped["002.png"] == "unusable mask"
    assert (masks["001"][:14, 8:24] == 255).all() and not masks["001"][18:].any() and not masks["001"][:, :8].any()
    assert (
        (masks["003"][:, 8:24] == 255).all() and not masks["003"][:, :8].any() and "no mask" in capsys.readouterr().err
    )
    Image.fromarray(255 - top).save(src / "000.mask.png")
    again = prep(src, tmp_path / "out", t5, "--pad --masks --background red --caption other")
    assert not by_key(again, "masks")["000"][:14].any()


def test_a_part_of_a_job_sees_an_edited_mask_that_is_listed_in_another_part(t5, tmp_path):
    src = write_pictures(tmp_path / "x.tar", [(32, 32)])  # a folder, despite its name
    flags = "--masks --caption other --shard-size 1"
    prep(src, tmp_path / "out", t5, flags)
    for grey, part in ((100, ""), (200, "--end 1")):
        Image.new("L", (32, 32), grey).save(src / "000.mask.png")
        assert (prep(src, tmp_path / "out", t5, f"{flags} {part}").shards[0]["masks"] == grey).all()


def test_only_a_captions_first_line_is_taken(t5, tmp_path):
    src = write_pictures(tmp_path / "src", [(32, 32)])
    (src / "000.txt").write_bytes(b"\r\nA red cat.\r\nde.utf8=Eine rote Katze.\r\n")
    assert prep(src, tmp_path / "out", t5, "--first-line").captions == {"000": "A red cat."}


def test_a_label_shows_letters_that_pillows_font_lacks():
    has_font = shutil.which("fc-list") and subprocess.run(["fc-list", ":charset=3bb 436"], capture_output=True).stdout
    if not has_font:
        pytest.skip("needs fontconfig, and a font with Greek and Cyrillic")
    sheets = [np.asarray(contact_sheet([picture(0)], [label])) for label in ("λλλ", "жжж", "ψψψ")]
    assert not any(np.array_equal(sheets[0], other) for other in sheets[1:])  # missing letters would all be one box
