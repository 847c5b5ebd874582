"""Prep on files as people have them, against Pillow, diffusers and an uninterrupted run."""

import contextlib
import json
import os
import signal

import diffusers
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.data.dataset import Dataset
from common.errors import UserError
from common.models.vae import VAE
from common.prep.decode import SampleDecoder, decode_all, make_buckets
from common.prep.encode import default_batch
from common.runtime.counting import FusedAttention, Memory
from common.runtime.workers import Workers
from common.sources.captions import CaptionRules
from common.sources.pairing import pair
from testbed import models
from testbed.local_ranks import run_ranks, start_ranks
from tests.helpers import (
    PNG,
    encoded,
    error,
    list_folder,
    on_pretend_gpu,
    picture,
    prep,
    refusal,
    refusal_on_a_full_disk,
    same_arrays,
    wait_for,
    wan,
    write_files,
    write_pictures,
    write_tar,
    write_video,
)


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


@given(st.integers(1, 40), st.sampled_from([8, 16, 32]), st.integers(1, 4000), st.integers(1, 4000))
def test_buckets(cells, align, height, width):
    size = cells * align
    shapes = make_buckets(size, align)
    assert all(h % align == w % align == 0 and abs(h * w - size**2) <= min(h, w) * align / 2 for h, w in shapes)
    h, w = SampleDecoder(shapes).bucket(height, width)
    assert abs(np.log(h / w * width / height)) <= min(abs(np.log(a / b * width / height)) for a, b in shapes) + 1e-9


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


@pytest.fixture
def tars(tmp_path):
    for n in range(4):
        write_tar(
            tmp_path / f"part-{n:02d}.tar",
            [(f"{n}{i}.{k}", v) for i in range(9) for k, v in (("png", encoded(picture(9 * n + i))), ("txt", b"cat"))],
        )
    return tmp_path / "part-{00..03}.tar"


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
    (said,) = run_ranks(1, refusal_on_a_full_disk, 56_000, prep, tars, out, t5)  # room for the rows, not the shard
    assert "File too large" in said
    assert not list(out.glob("*.npz"))
    (process,), _results = start_ranks(1, prep, tars, out, t5)
    wait_for(lambda: (out / "shard_0000.npz").exists() and not (out / ".shard_0000.lock").exists())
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
    samples, decoder = (
        pair([list_folder(src, tmp_path / "out")[0]], CaptionRules())[0],
        SampleDecoder(make_buckets(256, 32)),
    )
    with contextlib.closing(Workers(3)) as workers:
        assert workers.call(os.getpid) != os.getpid()
        found = list(decode_all(decoder, samples, workers, 3))
    np.testing.assert_equal(found, [item for sample in samples for item in decoder(sample)])


def test_a_decoder_that_crashes_is_named_and_loses_nothing(t5, tmp_path, capsys, monkeypatch):
    src = write_pictures(tmp_path / "src", [(32, 32)] * 3)
    with monkeypatch.context() as patch:
        patch.setattr(SampleDecoder, "bucket", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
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
        (src, "--vae nobody/nothing", "'nobody/nothing' is neither a local path nor in the cache"),
        (src, f"--vae {sdxl}/unet", "is a UNet2DConditionModel"),
        (src, f"--vae {sdxl} --size 30", "multiples of 8"),
        (src, "--t5 nobody/nothing", "is neither a local path"),
        (src, "--background nothing", "--background"),
        ("hf://datasets/nobody/nothing", "", "cannot list the dataset"),
    ]:
        assert cause in refusal(capsys, prep, source, tmp_path / "out", t5, flags)
    assert prep(table, tmp_path / "out", t5, "--caption-field words").captions == {"a": "cat"}
    with pytest.raises(UserError, match="4k"):
        VAE(wan()).encode(torch.zeros(1, 3, 4, 8, 8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("size", [256, 512, 1024])
def test_the_default_batch_takes_about_5_gib_in_sdxls_vae(size, dtype):
    with torch.device("meta"):
        vae = VAE(torch.nn.Module.to(models.sdxl_vae("full"), dtype))
        pixels = torch.empty(default_batch(size, dtype), 3, 1, size, size)
    with FusedAttention(), Memory() as memory:
        vae.encode(pixels)
    assert 4 < memory.peak / 2**30 < 5.5


def test_on_a_gpu_wans_vae_stays_in_fp32_and_a_long_clip_is_encoded_in_parts(families, t5, vae, tmp_path):
    write_video(tmp_path / "src/a.mp4", [np.asarray(picture(i, 64, 64)) for i in range(17)])
    plain = f"--src src --size 64 --frames 17 --t5 {t5} --clip none --vae {vae}"
    commands = {
        "gpu": f"--src src --size 32 --frames 5 --model {families('wan')}",
        "cpu": f"--src src --size 32 --frames 5 --model {families('wan')} --device cpu",
        "whole": f"{plain} --batch 17",
        "parts": f"{plain} --batch 2",
    }
    jobs = [("prep_latents", f"{flags} --out {name}") for name, flags in commands.items()]
    ((on_gpu, _, whole, parts),) = run_ranks(1, on_pretend_gpu, tmp_path, jobs)
    latents = {name: Dataset(tmp_path / name).read(np.arange(1), ["latents"])["latents"] for name in commands}
    assert {call.dtype for call in on_gpu.attention} == {torch.float32}
    assert np.array_equal(latents["gpu"], latents["cpu"]) and error(latents["parts"], latents["whole"]) < 1e-3
    assert parts.gpu_bytes < 0.9 * whole.gpu_bytes  # this VAE is so narrow that the pixels take most of it
