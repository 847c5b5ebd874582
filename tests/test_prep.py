"""Prep on files as people have them, against Pillow, diffusers and an uninterrupted run."""

import contextlib
import gzip
import io
import json
import os
import resource
import signal
import struct
import tarfile

import av
import diffusers
import numpy as np
import psutil
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from benchmarks import models
from benchmarks.local_ranks import run_ranks, start_ranks
from common.data.captions import CAPTION_FIELDS, pair
from common.data.decoding import Decoder, decode_all, make_buckets
from common.data.members import list_folder
from common.errors import UserError
from common.media.pictures import decode_picture, open_picture
from common.models.tokens import Tokenizer
from common.models.vae import VAE
from common.pixels import psnr, save_mp4, to_float
from common.runtime.workers import Workers
from tests.helpers import encoded, error, metric, picture, prep, refusal, train, wait_for, write_pictures, write_tar

PNG = encoded(picture(0))


def decoded(data, size=(40, 40), **options):
    return decode_picture(open_picture(io.BytesIO(data))[0], size, **options).permute(1, 2, 0).numpy().astype(int)


def write_files(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def same_arrays(a, b):
    return len(a) == len(b) and all(np.array_equal(x[k], y[k]) for x, y in zip(a, b) for k in {*x, *y} - {"meta"})


def test_shard_format(t5, clip, vae, tmp_path):
    src = write_pictures(tmp_path / "src", [(32, 32)] * 3)
    (shard,) = prep(src, tmp_path / "out", t5, f"--vae {vae} --clip {clip} --batch 2").shards
    found = {name: (array.dtype.name, array.shape) for name, array in shard.items() if array.dtype.kind != "U"}
    assert found == {
        "latents": ("float16", (3, 4, 4, 4)),
        "t5_ids": ("int32", (3, 8)),
        "t5_mask": ("int8", (3, 8)),
        "clip_ids": ("int64", (3, 40)),
    }
    pixels = torch.tensor(np.array([picture(i, 32, 32) for i in range(3)])).permute(0, 3, 1, 2) / 127.5 - 1
    assert (
        error(
            shard["latents"], diffusers.AutoencoderKL.from_pretrained(vae).encode(pixels).latent_dist.mean.detach() * 4
        )
        < 1e-3
    )
    assert (
        json.loads(shard["meta"].item())["settings"]["vae"] == str(vae)
        and (tmp_path / "out/preview_0000000.png").exists()
    )


def test_tokens_equal_transformers(t5, clip):
    texts = ["a red cat", "a " * 30, "zebra", ""]
    for name, counts in ((t5, (1, 1)), (str(clip), (1, 0))):
        ours = Tokenizer(name, 12)(texts)
        stock = transformers.AutoTokenizer.from_pretrained(name)(
            texts, padding="max_length", max_length=12, truncation=True
        )
        assert (ours.ids.tolist(), ours.mask.tolist(), ours[2:]) == (stock.input_ids, stock.attention_mask, counts)


@pytest.mark.parametrize("container", ["folder", "tar", "tar.gz", "tar.xz"])
def test_ordinary_files(container, t5, tmp_path, capsys):
    jpeg, text = encoded(picture(1), "JPEG"), "café “x”"
    files = {
        "a.JPG": jpeg,
        "b.v1.2.jpeg": jpeg,
        "c.webp": encoded(picture(2), "WEBP"),
        "d": PNG,
        "sub/a.png": PNG,
        "e.png": PNG,
        "._a.JPG": b"\0\5\26\7",
        "corrupt.jpg": jpeg[:700],
        "alone.png": PNG,
        "blank.png": PNG,
        "tiny.png": encoded(picture(0, 4, 50)),
        "a.TXT": text.encode("cp1252"),
        "b.v1.2.caption": text.encode("utf-16"),
        "c.webp.txt": f"{text}\r\n".encode("utf-8-sig"),
        "d.json": json.dumps({"Caption": text}).encode(),
        "sub/a.txt": b"a cat",
        "e.txt": b"a\0b\0",
        "corrupt.txt": b"x",
        "blank.txt": b" \n",
        "tiny.txt": b"x",
        "orphan.txt": b"x",
        "notes.pdf": b"x",
        "huge.txt": b"x",
        "huge.bmp": encoded(picture(0), "BMP")[:18]
        + struct.pack("<ii", 13000, 13000)
        + encoded(picture(0), "BMP")[26:],
    }
    src = (
        write_files(tmp_path / "src", files)
        if container == "folder"
        else write_tar(tmp_path / f"src.{container}", files.items())
    )
    result = prep(src, tmp_path / "out", t5)
    assert result.captions == {"a": text, "b.v1.2": text, "c": text, "d": text, "sub/a": "a cat"}
    assert result.skipped == {
        "corrupt.jpg": "corrupt",
        "alone.png": "no caption",
        "blank.png": "no caption",
        "tiny.png": "too small",
        "orphan.txt": "no picture",
        "notes.pdf": "unknown file type",
        "e.png": "unreadable caption",
        "huge.bmp": "too many pixels",
    }
    said = capsys.readouterr().out
    assert "2 no caption" in said and "4 with unknown tokens" in said and not list(result.out.glob(".*"))


TABLES = {
    "metadata.csv": 'file_name,text\r\na.png,"red, ""big""\ncat"\r\n\r\nsub\\B.PNG,007\r\ngone.png,x\r\n'.encode(
        "utf-8-sig"
    ),
    "METADATA.CSV": 'sep=;\nFile Name;Caption\n./a.png;"red, ""big"" cat"\n;\nsub/b.png;007\ngone.png;x'.encode(
        "utf-16"
    ),
    "metadata.jsonl": b'{"file_name": "a.png", "caption": ["red, \\"big\\" cat"]}\n\n'
    b'{"file_name": "sub/b.png", "text": "007"}\n{"file_name": "gone.png", "text": "x"}',
}


@pytest.mark.parametrize("name", TABLES)
def test_metadata_tables(name, t5, tmp_path):
    result = prep(
        write_files(tmp_path / "src", {"a.png": PNG, "sub/b.png": PNG, name: TABLES[name]}), tmp_path / "out", t5
    )
    assert result.captions == {"a": 'red, "big" cat', "sub/b": "007"} and result.skipped == {"gone.png": "no picture"}


def test_joined_tars_duplicates_and_links(t5, tmp_path):
    links = [
        ("b.png", (tarfile.SYMTYPE, "a.png")),
        ("c.png", (tarfile.LNKTYPE, "a.png")),
        ("d.png", (tarfile.SYMTYPE, "/absent")),
    ]
    one = write_tar(
        tmp_path / "1.tar", [("a.png", PNG), ("a.txt", b"one"), *links, ("b.txt", b"soft"), ("c.txt", b"hard")]
    )
    two = write_tar(tmp_path / "2.tar", [("a.txt", b"two"), ("a.png", encoded(picture(1)))])
    (tmp_path / "both.tar").write_bytes(one.read_bytes() + two.read_bytes())
    result = prep(tmp_path / "both.tar", tmp_path / "out", t5)
    assert result.captions == {"a": "one", "b": "soft", "c": "hard", "a~2": "two"} and result.skipped == {
        "d.png": "broken link"
    }
    latents = result.shards[0]["latents"]
    assert [np.array_equal(latents[0], x) for x in latents] == [True, True, True, False]


@pytest.mark.parametrize(
    ("archives", "captions"),
    [
        ([["0.jpg", "0.txt", "0.png", "0.txt"]], {"0": "0.1", "0~2": "0.3"}),
        ([["0.jpg", "0.png", "0.txt"]], {"0": "0.2", "0~2": "0.2"}),
        ([["0.jpg", "0.txt", "0.txt"]], {"0": "0.2"}),
        ([["0.jpg", "0.jpg", "0.txt", "1.jpg", "1.txt"]], {"1": "0.4"}),
        ([["0.jpg"], ["0.jpg", "0.txt"]], {"0~2": "1.1"}),
        ([["0.jpg", "metadata.csv"]] * 2, {"0": "0.1", "0~2": "1.1"}),
    ],
)
def test_a_repeated_name_never_gets_anothers_caption(archives, captions, t5, tmp_path):
    def content(name, place):
        return {"txt": place, "csv": b"file_name,text\n0.jpg," + place}.get(name[-3:], PNG)

    members = [[(name, content(name, b"%d.%d" % (a, i))) for i, name in enumerate(x)] for a, x in enumerate(archives)]
    (tmp_path / "all.tar").write_bytes(b"".join(write_tar(tmp_path / "a.tar", m).read_bytes() for m in members))
    assert prep(tmp_path / "all.tar", tmp_path / "out", t5).captions == captions


def test_a_folder_of_tars_loses_none_silently(t5, tmp_path, capsys):
    src = write_files(tmp_path / "src", {"._a.tar": b"x", "c.tar.zst": b"x"})
    write_tar(src / "a.tar", [("a.png", PNG), ("a.txt", b"cat"), ("metadata.csv", b"file_name,width\na.png,3")])
    result = prep(src, tmp_path / "out", t5)
    assert result.captions == {"a": "cat"} and result.skipped == {"metadata.csv": "unusable metadata"}
    assert "c.tar.zst" in capsys.readouterr().err and (tmp_path / "out/shard_0000.npz").exists()
    (src / "b.tar").symlink_to("absent")
    assert "b.tar (broken link)" in refusal(capsys, prep, src, tmp_path / "out", t5)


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


@pytest.mark.parametrize("cut", ["in a member", "between members", "bad header", "gzip"])
def test_a_cut_off_tar_is_reported(cut, t5, tmp_path):
    tar = write_tar(tmp_path / "a.tar", [(f"{i}.{k}", v) for i in range(3) for k, v in (("png", PNG), ("txt", b"cat"))])
    with tarfile.open(tar) as archive:
        data, at = tar.read_bytes(), archive.getmember("2.png").offset
    damaged = {
        "in a member": data[: at + 600],
        "between members": data[:at],
        "bad header": data[:at] + b"x" * 512 + data[at + 512 :],
        "gzip": gzip.compress(data, 0)[: at + 100],
    }
    tar.write_bytes(damaged[cut])
    result = prep(tar, tmp_path / "out", t5)
    assert list(result.captions) == ["0", "1"] and result.skipped[str(tar)] == "cut-off tar"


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


@given(st.integers(1, 40), st.sampled_from([8, 16, 32]), st.integers(1, 4000), st.integers(1, 4000))
def test_buckets(cells, align, height, width):
    size = cells * align
    shapes = make_buckets(size, align)
    assert all(h % align == w % align == 0 and abs(h * w - size**2) <= min(h, w) * align / 2 for h, w in shapes)
    h, w = Decoder(shapes).bucket(height, width)
    assert abs(np.log(h / w * width / height)) <= min(abs(np.log(a / b * width / height)) for a, b in shapes) + 1e-9


def wan():
    return diffusers.AutoencoderKLWan(base_dim=4, z_dim=2, num_res_blocks=1, latents_mean=[0.5, -1], latents_std=[2, 3])


def dc():
    blocks = {
        f"{side}_{k}": v
        for side in ("encoder", "decoder")
        for k, v in dict(
            block_types="ResBlock", block_out_channels=(8, 8), layers_per_block=(1, 1), qkv_multiscales=((), ())
        ).items()
    }
    return diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.4, **blocks)


def per_channel(*values):
    return torch.tensor(values).view(-1, 1, 1)


VAES = {
    "flux": (
        lambda: models.sdxl_vae("tiny", shift_factor=0.2, scaling_factor=0.4),
        lambda out: (out.latent_dist.mean - 0.2) * 0.4,
    ),
    "mean and std": (
        lambda: models.sdxl_vae(
            "tiny", latent_channels=2, latents_mean=[0.5, -1], latents_std=[2, 3], scaling_factor=0.5
        ),
        lambda out: (out.latent_dist.mean - per_channel(0.5, -1)) * 0.5 / per_channel(2, 3),
    ),
    "tiny": (
        lambda: diffusers.AutoencoderTiny(
            encoder_block_out_channels=(4,) * 4, decoder_block_out_channels=(4,) * 4, scaling_factor=0.7
        ),
        lambda out: out.latents * 0.7,
    ),
    "dc": (dc, lambda out: out.latent * 0.4),
    "wan": (wan, lambda out: (out.latent_dist.mean - per_channel(0.5, -1)[..., None]) / per_channel(2, 3)[..., None]),
}


@pytest.mark.parametrize("kind", VAES)
@torch.no_grad()
def test_each_vae_is_normalised_as_its_pipeline_does(kind, tmp_path):
    make, normalised = VAES[kind]
    (model := make().eval()).save_pretrained(tmp_path / "vae")
    ours, x = VAE.load(str(tmp_path)), torch.rand(2, 3, 5 if kind == "wan" else 1, 16, 32) * 2 - 1
    out, z = model.encode(x.squeeze(2)), ours.encode(x)
    assert z.shape[1:] == ours.latent_shape(*x.shape[2:]) and error(z.squeeze(2), normalised(out)) < 1e-5
    raw = out.latent_dist.mean if "latent_dist" in out else out[0]
    assert error(ours.decode(z).squeeze(2), model.decode(raw)[0]) < 1e-4


def test_overflow_is_retried_in_fp32_and_never_stored(t5, tmp_path, capsys):
    src, model = write_pictures(tmp_path / "src", [(32, 32)] * 2), models.sdxl_vae("tiny", force_upcast=False)
    model.encoder.conv_in.weight.data = model.encoder.conv_in.weight.data.abs() * 1e5
    model.half().save_pretrained(tmp_path / "vae")
    half, full = (prep(src, tmp_path / d, t5, f"--vae {tmp_path}/vae --dtype {d}").shards[0] for d in ("fp16", "fp32"))
    assert (
        not VAE(model).encode(torch.ones(1, 3, 1, 32, 32)).isfinite().all()
        and error(half["latents"], full["latents"]) < 1e-2
    )
    model.encoder.conv_out.bias.data[0] = torch.nan
    model.save_pretrained(tmp_path / "nan")
    assert "2 non-finite latents" in refusal(capsys, prep, src, tmp_path / "out", t5, f"--vae {tmp_path}/nan")


def test_teacher_features_equal_dinov2(t5, dino, tmp_path):
    shard = prep(write_pictures(tmp_path / "src", [(32, 32)]), tmp_path / "out", t5, f"--dino {dino}").shards[0]
    x = (np.asarray(picture(0, 32, 32).resize((56, 56))) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    wanted = transformers.AutoModel.from_pretrained(dino)(
        torch.tensor(x).float().permute(2, 0, 1)[None]
    ).last_hidden_state
    assert error(shard["dino"], wanted[:, 1:].detach().view(1, 1, 4, 4, 12)) < 0.02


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


@pytest.fixture
def tars(tmp_path):
    for n in range(4):
        write_tar(
            tmp_path / f"part-{n:02d}.tar",
            [(f"{n}{i}.{k}", v) for i in range(9) for k, v in (("png", encoded(picture(9 * n + i))), ("txt", b"cat"))],
        )
    return tmp_path / "part-{00..03}.tar"


def prep_on_a_full_disk(*args):
    resource.setrlimit(resource.RLIMIT_FSIZE, (56_000, 56_000))  # room for the rows, but not for the shard
    prep(*args)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ranks_array_jobs_and_restarts_give_the_same_shards(tars, t5, tmp_path):
    whole = prep(tars, tmp_path / "whole", t5).shards
    assert same_arrays(run_ranks(3, prep, tmp_path / "part-*.tar", tmp_path / "ranks", t5)[0].shards, whole)
    prep(tars, tmp_path / "array", t5, "--start 3 --end 50")
    assert [p.name for p in tmp_path.glob("array/*.npz")] == ["shard_0003.npz"]
    assert same_arrays(prep(tars, tmp_path / "array", t5, "--end 3").shards, whole)

    out = tmp_path / "killed"
    with pytest.raises(RuntimeError, match="SystemExit"):
        run_ranks(1, prep_on_a_full_disk, tars, out, t5)
    assert not list(out.glob("*.npz"))
    (process,), _results = start_ranks(1, prep, tars, out, t5)
    wait_for((out / "shard_0000.npz").exists)
    workers = psutil.Process(process.pid).children()
    process.kill()
    process.join()
    assert workers
    wait_for(lambda: all(map(has_ended, workers)))
    before = (out / "shard_0000.npz").stat().st_mtime_ns
    assert same_arrays(prep(tars, out, t5).shards, whole) and (out / "shard_0000.npz").stat().st_mtime_ns == before
    assert not list(out.glob(".*"))


def test_workers_give_the_pictures_of_one_process_in_its_order(tmp_path):
    src = write_pictures(tmp_path, [(40, 40 + 3 * i) for i in range(40)])
    (src / "017.png").write_bytes(b"broken")
    samples, decoder = pair([list_folder(src, tmp_path / "out")[0]], CAPTION_FIELDS)[0], Decoder(make_buckets(256, 32))
    with contextlib.closing(Workers(3)) as workers:
        assert workers.call(os.getpid) != os.getpid()
        found = list(decode_all(decoder, samples, workers, 3))
    np.testing.assert_equal(found, [item for sample in samples for item in decoder(sample)])


def test_a_decoder_that_crashes_is_named_and_loses_nothing(t5, tmp_path, capsys, monkeypatch):
    src = write_pictures(tmp_path / "src", [(32, 32)] * 3)
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "bucket", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        said = refusal(capsys, prep, src, tmp_path / "out", t5)
    assert "died with status -9" in said and "000.png" in said
    assert len(prep(src, tmp_path / "out", t5).captions) == 3


def test_changes_are_noticed(t5, tmp_path, capsys):
    src, out = write_pictures(tmp_path / "src", [(32, 32)] * 4), tmp_path / "out"
    prep(src, out, t5, "--shard-size 2")
    before = (out / "shard_0000.npz").stat().st_mtime_ns
    (src / "003.txt").write_text("a new caption")
    assert prep(src, out, t5, "--shard-size 2").captions["003"] == "a new caption"
    assert (out / "shard_0000.npz").stat().st_mtime_ns == before
    assert "size was 32, now 16" in refusal(capsys, prep, src, out, t5, "--shard-size 2 --size 16")
    assert "came from" in refusal(
        capsys, prep, write_pictures(tmp_path / "other", [(32, 32)] * 4), out, t5, "--shard-size 2"
    )
    for path in src.glob("00[23].*"):
        os.remove(path)
    assert "shard_0001.npz came from" in refusal(capsys, prep, src, out, t5, "--shard-size 2")


def test_refusals(t5, sdxl, tmp_path, capsys):
    src = write_pictures(tmp_path / "src", [(32, 32)])
    table = write_files(tmp_path / "table", {"a.png": PNG, "metadata.csv": b"file_name,words\na.png,cat"})
    for source, flags, cause in [
        (tmp_path / "absent", "", "matches no file"),
        (write_files(tmp_path / "uncaptioned", {"a.png": PNG}), "", "no usable samples (1 no caption)"),
        (table, "", "1 unusable metadata"),
        (src, "--start 1", "select none"),
        (src, "--vae nobody/nothing", "cannot load the VAE 'nobody/nothing'"),
        (src, f"--vae {sdxl}/unet", "is a UNet2DConditionModel"),
        (src, f"--vae {sdxl} --size 30", "multiples of 8"),
        (src, "--t5 nobody/nothing", "cannot load the tokenizer"),
        (src, "--background nothing", "--background"),
        ("hf://datasets/nobody/nothing", "", "cannot list the dataset"),
    ]:
        assert cause in refusal(capsys, prep, source, tmp_path / "out", t5, flags)
    assert prep(table, tmp_path / "out", t5, "--caption-field words").captions == {"a": "cat"}
    with pytest.raises(UserError, match="4k"):
        VAE(wan()).encode(torch.zeros(1, 3, 4, 8, 8))
