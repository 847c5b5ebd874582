"""Input past a stated limit gets a quick refusal in one line."""

import gzip
import json
import os
import shutil
import tarfile
from fractions import Fraction

import av
import pytest
import torch
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import build_trt
import sample_dit
import sample_sdxl
from common import cli
from common.sources.patterns import count_names
from tests.helpers import (
    MICRO,
    PNG,
    call,
    needs_rtx,
    picture,
    prep,
    refusal,
    train,
    write_files,
    write_pictures,
    write_tar,
)

SAMPLE = [("a.png", PNG), ("a.txt", b"cat")]


def test_preps_flags(t5, tmp_path, capsys):
    src = write_pictures(tmp_path / "src", [(32, 32)])
    for source, flags, cause in [
        ("part-{0..99999999999}.tar", "", "limit of 1,000,000"),
        ("{x,{0..9999}{0..9999}{a..z}}.tar", "", "limit of 1,000,000"),
        (src, "--prefetch 1000000000", "between 0 and 256"),
        (src, "--workers 100000", "between 1 and 512"),
    ]:
        assert cause in refusal(capsys, prep, source, tmp_path / "out", t5, flags)


patterns = st.recursive(
    st.sampled_from(["x", "{1..3}", "{08..10}", "{5..-3..4}", "{a..d}"]),
    lambda inner: st.builds("{}{}".format, inner, inner) | st.builds("{{{},{}}}".format, inner, inner),
    max_leaves=5,
)


@given(patterns)
def test_names_are_counted_as_braceexpand_makes_them(pattern):
    assert count_names(pattern) == len(list(braceexpand(pattern)))


def test_a_tar_that_unpacks_without_end(t5, tmp_path, capsys):
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(bytes(1 << 24)) * 2000)  # 32 GB
    assert "100 times its size" in refusal(capsys, prep, tmp_path / "a.tar.gz", tmp_path / "out", t5)
    assert not list(tmp_path.glob("out/.*"))


@pytest.mark.parametrize("kind", [tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME])
def test_a_huge_tar_header(kind, t5, tmp_path):
    tar = write_tar(tmp_path / "a.tar", SAMPLE)
    header = tarfile.TarInfo("header")
    header.type, header.size = kind, 1 << 50
    tar.write_bytes(tar.read_bytes() + header.tobuf(tarfile.GNU_FORMAT) + b"x" * 512)
    result = prep(tar, tmp_path / "out", t5)
    assert result.captions == {"a": "cat"} and "outside the limit" in (result.out / "skipped.jsonl").read_text()


def test_a_gap_in_a_videos_timestamps(t5, tmp_path):
    src = write_files(tmp_path / "src", {"pause.txt": b"x", "gap.txt": b"x"})
    for name, gap in (("pause", 4), ("gap", 10**7)):
        with av.open(src / f"{name}.mkv", "w") as video:
            stream = video.add_stream("mjpeg", 1, width=32, height=32, pix_fmt="yuvj420p")
            for second in (0, 1, 2, 2 + gap):
                frame = av.VideoFrame.from_image(picture(0, 32, 32))
                frame.pts, frame.time_base = second, Fraction(1)
                video.mux(stream.encode(frame))
    result = prep(src, tmp_path / "out", t5, "--frames 7 --fps 1")
    assert result.shards[0]["7x32x32/keys"].tolist() == ["pause#0"] and result.skipped == {"gap.mkv": "gaps in video"}


def test_pipes_under_the_names_of_files(t5, sdxl, latents, tmp_path, capsys):
    src = write_files(tmp_path / "src", dict(SAMPLE))
    for name in ("src/b.png", "c.tar", "d.npz"):
        os.mkfifo(tmp_path / name)
    assert prep(src, tmp_path / "out", t5).skipped == {"b.png": "not a regular file"}
    assert "not a regular file" in refusal(capsys, prep, tmp_path / "c.tar", tmp_path / "out", t5)
    assert "not a regular file" in refusal(capsys, train, tmp_path, tmp_path / "run")
    flags = f"--model {sdxl} --prompt a --init-image {src}/b.png --out {tmp_path}/samples"
    assert "not a regular file" in refusal(capsys, call, sample_sdxl, flags)


@pytest.mark.parametrize("depth", [200, 100_000])
def test_deeply_nested_json(depth, t5, latents, tmp_path, capsys):
    deep = '{"a":' * depth + "1" + "}" * depth
    files = {"b.png": PNG, "b.json": deep.encode(), "metadata.jsonl": f'{deep}\n{{"file":"a.png","text":"x"}}'.encode()}
    result = prep(write_files(tmp_path / "src", dict(SAMPLE) | files), tmp_path / "out", t5)
    assert result.skipped == {"b.png": "unreadable caption", "metadata.jsonl:1": "bad metadata line"}
    assert "over 100 levels" in refusal(capsys, train, latents, tmp_path / "run", f"--model {tmp_path}/src/b.json")


@needs_rtx
def test_a_deeply_nested_manifest(tmp_path, capsys):
    (tmp_path / "m.toml").write_text("a = " + "[" * 5000 + "]" * 5000)
    assert "over 100 levels" in refusal(capsys, call, build_trt, f"--manifest {tmp_path}/m.toml --target sm89")


def test_a_configs_sizes(latents, trained, tmp_path, capsys):
    for change, cause in [
        ({"num_layers": 10**9}, "num_layers must be between 0 and the limit of 1,024"),
        ({"hidden_size": 2**40}, "limit of 65,536"),
        ({"mlp_width_ratio": 1e12}, "limit of 64"),
        ({"patch_size": [1, 10**6, 10**6]}, "limit of 256"),
        ({"theta": 0}, "theta must be"),
        ({"theta": "100"}, "theta must be"),
        ({"hidden_size": 32, "num_attention_heads": 2, "rope_dim_list": [20, -2, -2]}, "rope_dim_list"),
        ({"hidden_size": 65536, "num_attention_heads": 512, "num_layers": 64, "rope_dim_list": None}, "host memory"),
    ]:
        (tmp_path / "c.json").write_text(json.dumps(json.loads(MICRO.read_text()) | change))
        assert cause in refusal(capsys, train, latents, tmp_path / "run", f"--model {tmp_path}/c.json")
    config = shutil.copytree(trained, tmp_path / "model") / "config.json"
    record = json.loads(config.read_text())
    for change in ({"shape": [1, 10**6, 10**6]}, {"t5_len": 10**12}):
        config.write_text(json.dumps(record | {"pipeline": record["pipeline"] | change}))
        assert "limit" in refusal(capsys, call, sample_dit, f"--model {config.parent} --prompt a --out {tmp_path}/s")


def test_the_samplers_jobs(sdxl, tmp_path, capsys):
    (tmp_path / "p.txt").write_text("a\n" * 100_000)
    Image.new("1", (11_000, 11_000)).save(tmp_path / "large.png")
    for flags, cause in {
        f"--prompts {tmp_path}/p.txt --per-prompt 100000": "limit of 10,000,000 pictures",
        f"--prompt a --init-image {tmp_path}/large.png": "give --height and --width",
    }.items():
        assert cause in refusal(capsys, call, sample_sdxl, f"--model {sdxl} {flags} --out {tmp_path}/out")


@pytest.mark.parametrize("allocate", [lambda: bytearray(1 << 60), lambda: torch.empty(1 << 58)])
def test_running_out_of_host_memory_is_one_line(allocate, capsys):
    assert "out of host memory" in refusal(capsys, cli.command(lambda _: allocate()))


def test_file_names_in_messages_are_escaped(t5, tmp_path, capsys):
    name = os.fsdecode(b"caf\xc3\xa9\x1b[2J\nerror: \xff")
    src = write_files(tmp_path / "src", {f"{name}.pdf": b"x"})
    write_tar(src / "a.tar", SAMPLE)
    prep(src, tmp_path / "out", t5)
    shown = r"café\x1b[2J\nerror: \udcff"
    assert f"{shown}.pdf" in capsys.readouterr().err
    assert shown in refusal(capsys, prep, tmp_path / name, tmp_path / "out", t5)
