"""Shards and sources that change, rot, go missing or can't be read for a while."""

import contextlib
import os
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common.data import index
from common.data.dataset import Dataset
from common.data.index import open_shards
from common.data.shard_writer import ShardWriter
from common.data.shards import DamagedShard, Shard, is_sound, read_contents
from common.errors import UserError
from common.runtime import ranks
from common.sources.archives import list_tar
from common.sources.members import Member
from testbed.local_ranks import run_ranks
from tests.helpers import (
    encoded,
    overwrite,
    picture,
    prep,
    refusal,
    same_arrays,
    train,
    weights,
    write_pictures,
    write_tar,
)


def write_shard(path, captions, seed=0, bare=False):
    count = len(captions)
    ids = np.ones((count, 2), np.int32)
    latents = np.random.default_rng(seed).random((count, 4, 4, 4), np.float32)
    arrays = {"latents": latents, "t5_ids": ids, "t5_mask": ids, "captions": captions}
    path.parent.mkdir(exist_ok=True)
    if bare:
        np.savez(path, **arrays)
    else:
        writer = ShardWriter(path)
        writer.append("", arrays)
        writer.close({})
    return latents


def opened(folder):
    return Dataset(folder, open_shards(folder, folder.parent / "index"))


def everything(dataset):
    ids = np.arange(len(dataset))
    return dataset.read(ids, ["latents", "t5_ids", "t5_mask"])["latents"][:, :, 0].numpy(), dataset.captions(ids)


KINDS = {
    "ours": (["a", "bb", "c"], False),
    "bare": (["a", "bb", "c"], True),
    "packed": (["é" * 9000] + ["a"] * 40, False),
}


@given(st.sampled_from(list(KINDS)), st.floats(0, 1, exclude_max=True), st.booleans())
def test_a_damaged_byte_is_never_read_as_data(tmp_path_factory, kind, where, before_opening):
    path = tmp_path_factory.mktemp("damage") / "data/a.npz"
    captions, bare = KINDS[kind]
    latents = write_shard(path, captions, bare=bare)
    dataset = None if before_opening else opened(path.parent)
    offset = int(where * path.stat().st_size)
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 0x55]))
    try:
        found = everything(dataset or opened(path.parent))
    except UserError:
        return
    assert np.array_equal(found[0], latents) and found[1] == captions


@pytest.mark.parametrize("kind", KINDS)
def test_each_array_that_training_reads_is_checked(kind, tmp_path):
    captions, bare = KINDS[kind]
    for name in ("latents", "t5_ids", "caption_bytes" if kind == "packed" else "captions"):
        write_shard(path := tmp_path / "data/a.npz", captions, bare=bare)
        dataset = opened(path.parent)
        overwrite(path, Shard(path).groups[""][name].offset, b"x")
        with pytest.raises(UserError, match=r"a\.npz is damaged.*--verify"):
            everything(dataset)


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("indexed", [False, True])
def test_a_replaced_shard_gives_the_old_rows_or_an_error(bare, indexed, tmp_path):
    path = tmp_path / "data/a.npz"
    old = write_shard(path, ["a", "b"], bare=bare)
    in_use, unused = ((opened if indexed else Dataset)(path.parent) for _ in range(2))
    everything(in_use)
    write_shard(tmp_path / "new.npz", ["b", "a"], seed=1, bare=bare)
    os.utime(tmp_path / "new.npz", (1e9, 1e9))
    (tmp_path / "new.npz").replace(path)
    with pytest.raises(UserError, match="has changed"):
        everything(unused)
    if indexed:
        assert np.array_equal(everything(in_use)[0], old) and everything(in_use)[1] == ["a", "b"]
    assert everything(pickle.loads(pickle.dumps(opened(path.parent))))[1] == ["b", "a"]


def test_a_shard_that_is_edited_and_saved_again_is_no_damage(tmp_path):
    latents = write_shard(path := tmp_path / "data/a.npz", KINDS["packed"][0])
    np.savez(path, **dict(np.load(path)) | {"latents": 2 * latents, "captions": ["new"] * 41})
    found = everything(opened(path.parent))
    assert np.array_equal(found[0], 2 * latents) and found[1] == ["new"] * 41


def test_one_long_caption_costs_its_own_length(tmp_path):
    short = [f"a photo of cat {i}" for i in range(2000)]
    long = [*short[:-1], "猫 " * 8000]
    for name, captions in (("short", short), ("long", long)):
        write_shard(tmp_path / name / "a.npz", captions)
        assert np.load(tmp_path / name / "a.npz")["captions"].tolist() == captions
        assert Dataset(tmp_path / name).captions(np.array([1999, 3])) == [captions[1999], captions[3]]
    assert (tmp_path / "long/a.npz").stat().st_size < 1.3 * (tmp_path / "short/a.npz").stat().st_size
    with zipfile.ZipFile(tmp_path / "short/a.npz") as archive:  # as every release reads it
        assert {info.compress_type for info in archive.infolist()} == {zipfile.ZIP_STORED}


def test_verify_makes_damaged_shards_again_and_the_run_goes_on(t5, tmp_path, capsys):
    src, out = write_pictures(tmp_path / "src", [(32, 32)] * 12), tmp_path / "data"
    sound = prep(src, out, t5, "--shard-size 3").shards
    train(out, tmp_path / "whole", "--batch 1 --steps 12 --warmup-steps 0")
    overwrite(out / "shard_0001.npz", 14_000, bytes(2000))
    said = refusal(capsys, train, out, tmp_path / "run", "--batch 1 --steps 12 --warmup-steps 0")
    assert "stopped and saved step" in said and "shard_0001.npz is damaged" in said

    os.truncate(out / "shard_0002.npz", 1000)
    assert "--verify" in refusal(capsys, prep, src, out, t5, "--shard-size 3")
    untouched = (out / "shard_0000.npz").stat().st_mtime_ns
    assert same_arrays(prep(src, out, t5, "--shard-size 3 --verify").shards, sound)
    assert capsys.readouterr().out.count("is damaged, and is made again") == 2
    assert (out / "shard_0000.npz").stat().st_mtime_ns == untouched
    train(out, tmp_path / "run", "--batch 1 --steps 12 --warmup-steps 0")
    assert "resuming" in capsys.readouterr().out and torch.equal(weights(tmp_path / "run"), weights(tmp_path / "whole"))


def headers_read(folder):
    read, original = [], index.read_contents
    index.read_contents = lambda path: read.append(path.name) or original(path)
    with ranks.launch("cpu"):
        return read, everything(opened(folder))[1]


def test_a_job_reads_each_header_once_and_a_restart_none(tmp_path):
    for i in range(5):
        write_shard(tmp_path / f"data/{i}.npz", [str(i)], bare=i == 0)
    first = run_ranks(2, headers_read, tmp_path / "data")
    assert sorted(first[0][0] + first[1][0]) == [f"{i}.npz" for i in range(5)]
    assert run_ranks(2, headers_read, tmp_path / "data") == [([], list("01234"))] * 2
    write_shard(tmp_path / "data/3.npz", ["x"])
    assert run_ranks(1, headers_read, tmp_path / "data") == [(["3.npz"], list("012x4"))]
    (tmp_path / "index" / index.HEADERS).write_bytes(b"torn")
    assert len(run_ranks(1, headers_read, tmp_path / "data")[0][0]) == 5


def test_missing_shards_are_named_and_empty_ones_are_not(t5, tmp_path, capsys):
    src = write_pictures(tmp_path / "src", [(32, 32)] * 7)
    (src / "001.png").write_bytes(b"broken")
    for numbers in ("--end 3", "--start 4 --end 5"):
        prep(src, tmp_path / "data", t5, f"--shard-size 1 {numbers}")
    said = refusal(capsys, train, tmp_path / "data", tmp_path / "run", "--steps 1")
    assert f"3 of 7 shards are missing from {tmp_path}/data (3, 5-6)" in said
    train(tmp_path / "data", tmp_path / "run", "--steps 1 --data-as-is")

    prep(src, tmp_path / "data", t5, "--shard-size 1")
    assert "--new-data" in refusal(capsys, train, tmp_path / "data", tmp_path / "run", "--steps 2")
    assert "seed was" in refusal(capsys, train, tmp_path / "data", tmp_path / "run", "--steps 2 --new-data --seed 1")
    train(tmp_path / "data", tmp_path / "run", "--steps 2 --new-data")
    said = capsys.readouterr()
    assert "resuming after step 1" in said.out and "missing" not in said.err


@pytest.mark.parametrize("locked", ["001.png", "001.txt"])
def test_a_file_that_was_unreadable_is_taken_when_it_can_be(locked, t5, tmp_path, monkeypatch):
    src, out = write_pictures(tmp_path / "src", [(32, 32)] * 3), tmp_path / "out"

    def read(member, read=Member.read):
        if member.name == locked:
            raise PermissionError(13, "Permission denied")
        return read(member)

    with monkeypatch.context() as patch:
        patch.setattr(Member, "read", read)
        assert prep(src, out, t5).skipped == {"001.png": "unreadable"}
        made = (out / "shard_0000.npz").stat().st_mtime_ns
        assert prep(src, out, t5).skipped and (out / "shard_0000.npz").stat().st_mtime_ns == made
    result = prep(src, out, t5)
    assert len(result.captions) == 3 and not result.skipped


@pytest.mark.parametrize("into", [0, 700])
def test_a_half_downloaded_tar_is_reported(into, t5, tmp_path):
    files = [(f"{i}.{k}", v) for i in range(12) for k, v in (("txt", b"cat"), ("bmp", encoded(picture(i), "BMP")))]
    tar = write_tar(tmp_path / "a.tar", files)
    with tarfile.open(tar) as archive:
        cut = archive.getmember("6.bmp").offset + into
    tar.write_bytes(tar.read_bytes()[:cut].ljust(tar.stat().st_size, b"\0"))
    result = prep(tar, tmp_path / "out", t5)
    assert list(result.captions) == list("012345") and result.skipped[str(tar)] == "cut-off tar"


@given(st.lists(st.integers(0, 30_000), min_size=1, max_size=3), st.sampled_from([512, 10240, 1 << 16, 1 << 20]))
def test_whole_tars_of_any_blocking_are_not_called_cut_off(tmp_path_factory, sizes, record):
    path, joined = tmp_path_factory.mktemp("tar") / "a.tar", b""
    for size in sizes:
        data = write_tar(path, [("a", bytes(size))]).read_bytes()[: 512 + size]
        data = data.ljust(len(data) + -len(data) % 512 + 1024, b"\0")
        joined += data + bytes(-len(data) % record)
    path.write_bytes(joined)
    archives, skips = list_tar(path, "a.tar")
    assert [member.size for (member,) in archives] == sizes and not skips


def test_damage_to_any_header_is_called_damage(tmp_path):
    write_shard(path := tmp_path / "data/a.npz", ["a"])
    sound = path.read_bytes()
    for offset in range(len(sound)):
        path.write_bytes(sound[:offset] + bytes([sound[offset] ^ 1]) + sound[offset + 1 :])
        with contextlib.suppress(DamagedShard):
            read_contents(path)
        if is_sound(path):  # the byte is a date, a version or the like
            assert np.load(path)["latents"].tobytes() in sound
