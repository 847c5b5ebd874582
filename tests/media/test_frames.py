"""A clip's frames, against FFmpeg's filters and the standards' formulas."""

import contextlib
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sample_dit
from common.pixels import psnr, save_mp4, to_float
from common.prep.decode import SampleDecoder, decode_all
from common.runtime.workers import Workers
from common.sources.captions import CaptionRules
from common.sources.pairing import pair
from testbed.videos import read_frames
from tests.helpers import PNG, call, encoded, list_folder, picture, prep, train, write_files, write_video

RED = np.array([200, 40, 40])
TO_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087
LUMA = {"601": (0.299, 0.114), "709": (0.2126, 0.0722), "2020": (0.2627, 0.0593)}


def shown(path, fps=None):
    with open(path, "rb") as file:
        return np.array([np.asarray(frame) for frame in read_frames(file, fps)]).astype(int)


def items(folder, shape=(32, 32), **options):
    samples, _ = pair([list_folder(folder, folder / "out")[0]], CaptionRules())
    return [item for sample in samples for item in SampleDecoder([shape], **options)(sample)]


def flat_video(path, signal, matrix, size=(32, 32), full=False, **tags):
    """Of one R'G'B' in [0, 1], as 10-bit Y'CbCr by the standards' formula."""
    red, blue = LUMA[matrix]
    luma = signal @ [red, 1 - red - blue, blue]
    chroma = (signal[[2, 0]] - luma) / [2 - 2 * blue, 2 - 2 * red]
    levels = [1023 * luma, *(512 + 1023 * chroma)] if full else [64 + 876 * luma, *(512 + 896 * chroma)]
    frame = av.VideoFrame(size[1], size[0], "yuv444p10le")
    for plane, level in zip(frame.planes, levels):
        plane.update(np.full(plane.buffer_size // 2, round(level), "<u2"))

    def tag(stream):
        for name, value in (tags | ({"color_range": 2} if full else {})).items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)

    return write_video(path, [frame], layout="yuv444p10le", prepare=tag)


def light(srgb):
    return ((np.asarray(srgb) / 255 + 0.055) / 1.055) ** 2.4


def hlg(light):
    scene = 0.26496 * light  # white is at a signal of 0.75
    return np.where(
        scene < 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(np.abs(12 * scene - 0.28466892)) + 0.55991073
    )


def pq(light):
    y = (203 * light / 10_000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * y) / (1 + 2392 / 128 * y)) ** (2523 / 32)


@pytest.mark.parametrize(("curve", "code"), [(hlg, 18), (pq, 16)])
def test_hdr_is_tone_mapped(curve, code, tmp_path):
    def seen(light):
        path = flat_video(
            tmp_path / "a.mov", curve(TO_2020 @ light), "2020", colorspace=9, color_primaries=9, color_trc=code
        )
        return shown(path)[0, 0, 0]

    for colour in (RED, [118, 118, 118], [40, 160, 210]):
        assert np.abs(seen(light(colour)) - colour).max() <= 3
    white, brighter, brightest = (seen(np.full(3, times)) for times in (1, 1.5, 3.5))
    assert 240 <= white.min() < brighter.min() < brightest.min() and np.ptp(white) <= 1
    lamp = light(seen(3 * light([255, 160, 90])))
    assert lamp / lamp[0] == pytest.approx(light([255, 160, 90]), abs=0.02)  # its hue is kept, not clipped


def test_the_colour_matrix_is_the_tagged_one_or_a_players_guess(tmp_path):
    for matrix, size, options in [
        ("709", (32, 32), {"colorspace": 1}),
        ("709", (32, 32), {"colorspace": 1, "full": True}),
        ("601", (720, 1280), {"colorspace": 6}),
        ("709", (720, 1280), {}),
        ("601", (480, 640), {}),
    ]:
        flat_video(tmp_path / "a.mp4", RED / 255, matrix, size, **options)
        assert np.abs(items(tmp_path, frames=2, pad_clips=True)[0].pixels - RED).max() <= 1, (matrix, size, options)
    signal = 1.055 * (TO_2020 @ light(RED)) ** (1 / 2.4) - 0.055
    wide = flat_video(tmp_path / "a.mp4", signal, "2020", colorspace=9, color_primaries=9, color_trc=13)
    assert np.abs(shown(wide) - RED).max() <= 2


@pytest.mark.parametrize("size", [(32, 32), (720, 1280)])
def test_our_own_mp4s_are_tagged_and_keep_their_colours(size, tmp_path):
    save_mp4(tmp_path / "a.mp4", torch.tensor(RED, dtype=torch.uint8).view(3, 1, 1, 1).expand(3, 1, *size), 10)
    with av.open(tmp_path / "a.mp4") as video:
        frame = next(video.decode(video=0))
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1, 1, 1, 1)
    assert np.abs(frame.to_ndarray(format="rgb24") - RED).max() <= 3


@pytest.mark.parametrize(
    ("name", "codec", "layout"),
    [("a.mov", "prores_ks", "yuva444p10le"), ("a.mov", "qtrle", "argb"), ("a.webm", "libvpx-vp9", "yuva420p")],
)
def test_alpha_shows_the_background(name, codec, layout, tmp_path):
    frame = np.full((64, 64, 4), (0, 255, 0, 0), np.uint8)
    frame[:, 32:] = (*RED, 255)
    write_video(tmp_path / name, [frame, frame], codec, layout=layout)
    pixels = items(tmp_path, frames=2, background=(0, 0, 255))[0].pixels.astype(int)
    assert np.abs(pixels[:, :, :12] - (0, 0, 255)).max() <= 4 and np.abs(pixels[:, :, 20:] - RED).max() <= 6


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_the_whole_display_matrix(turns, mirrored, tmp_path):
    stored = np.asarray(picture(0, 64, 96))
    write_video(tmp_path / "a.mp4", [stored] * 2, prepare=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored))
    expected = np.rot90(stored, turns)[:, :: -1 if mirrored else 1]  # anticlockwise, and then mirrored
    assert np.abs(shown(tmp_path / "a.mp4")[0] - expected).mean() < 2
    small = Image.fromarray(expected).reduce(2)
    assert np.abs(items(tmp_path, small.size[::-1], frames=2)[0].pixels - np.asarray(small, int)).mean() < 2


def test_scaling_while_decoding_keeps_the_picture(tmp_path):
    write_video(tmp_path / "a.mp4", [np.asarray(picture(i, 270, 480)) for i in range(2)], layout="yuv420p")
    fast, exact = (
        to_float(torch.tensor(items(tmp_path, (64, 64), frames=2, exact=e)[0].pixels)) for e in (False, True)
    )
    assert 38 < psnr(fast, exact) < 100


def grey(level):
    return np.full((32, 32, 3), level, np.uint8)


@given(st.lists(st.sampled_from([40, 80, 200, 2000]), min_size=1, max_size=8), st.sampled_from([4, 5, 16, 25, 50]))
def test_a_frame_is_held_until_the_next(tmp_path_factory, gaps, fps):
    times = np.cumsum([0, *gaps]).tolist()
    path = write_video(
        tmp_path_factory.mktemp("held") / "a.mkv", [grey(20 * i) for i in range(len(times))], rate=25, times=times
    )
    found = (shown(path, fps).mean((1, 2, 3)) / 20).round().tolist()
    ticks = np.arange(0, times[-1] + 1, 1000 / fps)
    assert found[: len(ticks)] == (np.searchsorted(times, ticks, side="right") - 1).tolist()


def test_timestamps_that_cannot_be_trusted(tmp_path):
    def levels(path):
        return (shown(path, 10).mean((1, 2, 3)) / 20).round().tolist()

    frames = [grey(20 * i) for i in range(12)]
    assert levels(write_video(tmp_path / "b-frames.avi", frames)) == list(range(12))
    joined = write_video(tmp_path / "joined.ts", frames, times=[100 * i + 600_000 * (i >= 6) for i in range(12)])
    assert levels(joined) == list(range(12))


def test_a_variable_rate_counts_as_its_mean(tmp_path):
    times = [0, 20, 40, *range(100, 3000, 100)]
    write_video(tmp_path / "a.mp4", [grey(i) for i in range(len(times))], rate=50, times=times)
    assert items(tmp_path, frames=len(times))[0].facts.rate == pytest.approx(len(times) / 3, rel=0.05)


def test_dolby_vision_without_a_base_layer_is_skipped(tmp_path):
    frames = [np.asarray(picture(0, 32, 32))] * 2
    plain = write_video(tmp_path / "plain.mp4", frames, "libx265", layout="yuv420p")
    (tmp_path / "dolby.mp4").write_bytes(plain.read_bytes().replace(b"hev1", b"dvh1"))
    (tmp_path / "dolby.txt").write_text("a clip")
    dolby, clip = items(tmp_path, frames=2)
    assert dolby.reason == "unsupported colours" and clip.key == "plain#0"


def test_odd_tags_and_longer_sound_are_no_damage(tmp_path):
    frames = [grey(99)] * 10
    path = write_video(
        tmp_path / "a.avi",
        frames,
        "mjpeg",
        layout="yuvj420p",
        prepare=lambda s: s.container.metadata.update(title="cafe"),
    )
    path.write_bytes(path.read_bytes().replace(b"cafe", b"caf\xe9"))
    assert len(shown(path)) == 10

    def add_sound(stream):
        sound = stream.container.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
        silence.rate, silence.time_base = 8000, Fraction(1, 8000)
        for second in range(4):
            silence.pts = 8000 * second
            stream.container.mux(sound.encode(silence))

    assert len(shown(write_video(tmp_path / "b.mkv", frames, prepare=add_sound))) == 10


def animation(kind, **options):
    first, *rest = (Image.fromarray(grey(60 * i)) for i in range(4))
    return encoded(first, kind, save_all=True, append_images=rest, duration=[100, 300, 100, 100], **options)


def test_animations_are_clips_and_a_file_is_what_its_content_says(t5, tmp_path):
    frames = [grey(60 * i) for i in (0, 1, 1, 1, 2, 3)]
    mp4 = write_video(tmp_path / "v.mp4", frames).read_bytes()
    stream = write_video(tmp_path / "v.ts", frames).read_bytes()
    clips = {"a.gif": animation("GIF"), "b.webp": animation("WEBP", lossless=True), "c.png": animation("PNG")}
    clips |= {"d.mp4": animation("GIF"), "e.gif": mp4, "f": mp4, "g.mp4": stream}
    stills = {"h.mov": PNG, "i.gif": encoded(picture(0), "GIF"), "j.tif": animation("TIFF")}
    src = write_files(tmp_path / "src", clips | stills)
    result = prep(src, tmp_path / "out", t5, "--caption x --frames 6 --fps 10")
    (shard,) = result.shards
    levels = (shard["6x32x32/latents"].astype(float).mean((1, 3, 4)) + 1) * 127.5 / 60
    assert levels.round().tolist() == [[0, 1, 1, 1, 2, 3]] * len(clips) and not result.skipped
    assert shard["1x32x32/keys"].tolist() == list("hij")
    assert prep(src, tmp_path / "stills", t5, "--caption x").skipped == dict.fromkeys(
        ["e.gif", "f", "g.mp4"], "video without --frames"
    )


def test_previews_and_samples_play_at_the_sources_rate(t5, tmp_path):
    src = write_video(tmp_path / "src/a.mp4", [grey(i) for i in range(6)], rate=Fraction(24000, 1001)).parent
    prep(src, tmp_path / "data", t5, "--frames 3")
    train(tmp_path / "data", tmp_path / "run", "--steps 1 --preview-every 1")
    call(sample_dit, f"--model {tmp_path}/run --prompt a --steps 1 --out {tmp_path}/samples")
    for pattern in ("data/preview*.mp4", "run/previews/*.mp4", "samples/0*.mp4"):
        with av.open(next(tmp_path.glob(pattern))) as video:
            assert float(video.streams.video[0].average_rate) == pytest.approx(23.976, abs=0.001), pattern


def test_videos_are_decoded_in_the_workers_in_one_order(tmp_path, monkeypatch):
    for n in range(20):
        write_video(tmp_path / f"{n}.mkv", [grey(9 * n + i) for i in range(2 + n % 5 * 3)], "ffv1")
    samples, _ = pair([list_folder(tmp_path, tmp_path / "out")[0]], CaptionRules())
    decoder = SampleDecoder([(32, 32)], frames=2)
    alone = list(decode_all(decoder, samples, Workers(0), 1))
    with contextlib.closing(Workers(4)) as workers:
        monkeypatch.delattr(SampleDecoder, "bucket")  # only this process loses it
        np.testing.assert_equal(list(decode_all(decoder, samples, workers, 3)), alone)
    assert len(alone) == 4 * (1 + 3 + 4 + 6 + 7)  # clips, and the odd frames' skips
