"""Videos as clips."""

from fractions import Fraction

import av
import numpy as np
import torch
from PIL import Image

from common.pixels import save_mp4
from testbed.videos import read_frames
from tests.helpers import (
    metric,
    picture,
    prep,
    refusal,
    same_arrays,
    train,
    wan,
    write_files,
    write_pictures,
    write_tar,
)


def test_a_cut_off_video_is_reported(t5, tmp_path):
    src = write_files(tmp_path / "src", {"whole.txt": b"x", "cut.txt": b"x"})
    with av.open(src / "whole.mkv", "w") as video:
        stream = video.add_stream("mjpeg", 10, width=32, height=32, pix_fmt="yuvj420p")
        for frame in [av.VideoFrame.from_image(picture(i, 32, 32)) for i in range(60)] + [None]:
            video.mux(stream.encode(frame))
    data = (src / "whole.mkv").read_bytes()
    (src / "cut.mkv").write_bytes(data[: len(data) // 2])
    one, many = (prep(src, tmp_path / f"out{n}", t5, f"--frames 5 --workers {n}") for n in (1, 3))
    assert one.skipped == {"cut.mkv": "cut-off video"} and same_arrays(one.shards, many.shards)


def test_videos_become_clips_beside_pictures(t5, tmp_path, capsys):
    src = write_pictures(tmp_path / "src", [(32, 32)])
    save_mp4(src / "v.MP4", (torch.arange(46, dtype=torch.uint8) * 5).view(1, -1, 1, 1).expand(3, -1, 32, 48), fps=20)
    write_files(src, {"v.txt": b"moving up", "bad.mp4": b"not a video", "bad.txt": b"x"})
    tar = write_tar(tmp_path / "src.tar", [(p.name, p.read_bytes()) for p in sorted(src.iterdir())])
    result = prep(tar, tmp_path / "a", t5, "--frames 5 --fps 10")
    numbers = (result.shards[0]["5x32x32/latents"].astype(float).mean((1, 3, 4)) + 1) * 127.5 / 5
    assert numbers.round().flatten().tolist() == list(range(0, 40, 2)) and result.shards[0][
        "1x32x32/latents"
    ].shape == (1, 3, 32, 32)
    assert result.skipped == {"v#4": "short clip", "bad.mp4": "corrupt"}
    padded = prep(src, tmp_path / "b", t5, "--frames 5 --fps 10 --pad-clips").shards[0]["5x32x32/latents"][-1]
    assert ((padded.astype(float).mean((0, 2, 3)) + 1) * 25.5).round().tolist() == [40, 42, 44, 42, 40]

    wan().save_pretrained(tmp_path / "wan")
    assert "--frames 5 or 9" in refusal(capsys, prep, src, tmp_path / "c", t5, f"--vae {tmp_path}/wan --frames 8")
    assert prep(src, tmp_path / "c", t5, f"--vae {tmp_path}/wan --frames 9").shards[0]["9x32x32/latents"].shape == (
        5,
        2,
        3,
        4,
        4,
    )
    train(tmp_path / "c", tmp_path / "run", "--steps 4 --preview-every 4")
    assert None not in metric(tmp_path / "run") and (tmp_path / "run/previews/preview_0000004.mp4").exists()


def test_video_rotation(t5, tmp_path):
    upright = picture(0, 32, 32)
    with av.open(write_files(tmp_path / "src", {"v.txt": b"x"}) / "v.mov", "w") as video:
        stream = video.add_stream("libx264", 10, {"crf": "1"}, width=32, height=32, pix_fmt="yuv444p")
        stream.set_display_rotation(-90)  # what a phone held upright writes: turn clockwise to show
        for frame in [av.VideoFrame.from_image(upright.transpose(Image.Transpose.ROTATE_90)) for _ in range(2)] + [
            None
        ]:
            video.mux(stream.encode(frame))
    clip = prep(tmp_path / "src", tmp_path / "out", t5, "--frames 2").shards[0]["2x32x32/latents"]
    assert np.abs((clip[0, :, 0].transpose(1, 2, 0) + 1) * 127.5 - np.asarray(upright)).mean() < 4


def test_wide_pixels_are_made_square(tmp_path):
    with av.open(tmp_path / "v.mp4", "w") as video:
        stream = video.add_stream("libx264", 10, width=32, height=32)
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        for frame in (av.VideoFrame.from_image(picture(0, 32, 32)), None):
            video.mux(stream.encode(frame))
    with open(tmp_path / "v.mp4", "rb") as file:
        assert [frame.size for frame in read_frames(file, None)] == [(48, 32)]
