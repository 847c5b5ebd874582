"""Prep jobs that overlap in one folder, and the listing that they share."""

import errno
import os
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.prep.claims import Claims
from common.sources import listing
from common.sources.captions import CaptionRules
from common.sources.find import find_sources
from common.sources.pairing import pair
from testbed.local_ranks import run_ranks
from tests.helpers import PNG, encoded, list_folder, picture, prep, same_arrays, write_files, write_pictures, write_tar


def as_a_job_of_its_own(src, out, t5):
    os.environ.update(WORLD_SIZE="1", RANK="0")
    return len(prep(src, out, t5).captions)


def test_the_same_command_three_times_at_once_loses_nothing(t5, tmp_path):
    for n in range(3):
        files = [(f"{n}-{i}.{k}", v) for i in range(150) for k, v in (("png", encoded(picture(i))), ("txt", b"cat"))]
        write_tar(tmp_path / f"{n}.tar.gz", files)
    assert run_ranks(3, as_a_job_of_its_own, tmp_path / "*.tar.gz", tmp_path / "out", t5) == [450] * 3
    together, alone = (prep(tmp_path / "*.tar.gz", tmp_path / name, t5) for name in ("out", "alone"))
    assert same_arrays(together.shards, alone.shards) and not together.skipped and not list(together.out.glob(".*"))


def test_a_job_takes_other_work_and_then_what_a_failed_job_left(t5, tmp_path, capsys):
    src, out = write_pictures(tmp_path / "src", [(32, 32)] * 3), tmp_path / "out"
    other, meanwhile = Claims(out, None), []
    assert other.take(1, lambda _: True)

    def fail_once_the_rest_is_done():
        while not (out / "shard_0002.npz").exists():
            time.sleep(0.01)
        meanwhile.extend(sorted(path.name for path in out.glob("*.npz")))
        other.close()

    threading.Thread(target=fail_once_the_rest_is_done, daemon=True).start()
    assert len(prep(src, out, t5, "--shard-size 1").shards) == 3
    assert meanwhile == ["shard_0000.npz", "shard_0002.npz"] and "waiting for 1 shards" in capsys.readouterr().out


def test_a_file_that_shrinks_after_listing_is_an_error_and_no_short_read(tmp_path):
    (member,), _ = list_folder(write_files(tmp_path, {"a.txt": b"a red cat"}), tmp_path / "out")
    (tmp_path / "a.txt").write_text("a red")
    with pytest.raises(OSError, match="become shorter"):
        member.read()


stems = st.sampled_from(["a", "A", "a.b", "a.png", "a-1", "b", "é", "e\u0301", "a."])
kinds = st.sampled_from(["", ".png", ".JPG", ".txt", ".json", ".png.txt", ".pdf"])
names = st.builds("{}{}{}".format, st.sampled_from(["", "d/", "D/", "d-/", "d/e/"]), stems, kinds)


@given(st.sets(names, max_size=25), st.lists(names, max_size=5), st.integers(1, 5))
def test_listing_in_pieces_equals_pairing_the_whole_folder(tmp_path_factory, files, listed, size):
    rows = "".join(f"{name},caption {i}\n" for i, name in enumerate(["z.png", *listed]))
    contents = dict.fromkeys([*files, "z.png"], b"x") | {"metadata.csv": f"file_name,text\n{rows}".encode()}
    root = tmp_path_factory.mktemp("listing")
    folder = write_files(root / "src", contents)
    samples, skips = pair([list_folder(folder, root / "out")[0]], CaptionRules(), root=str(folder))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listing, "PAIRED_AT_ONCE", 1)
        parts = [source.listing for source in find_sources([str(folder)], root / "out", size, CaptionRules())]
    assert [part for part, _ in parts] == [samples[i : i + size] for i in range(0, len(samples), size)]
    assert [skip for _, left_out in parts for skip in left_out] == skips


def resolve(folder):
    for path in [folder, *folder.rglob("*")]:
        if path.is_dir() or path.name == "metadata.csv":
            os.utime(path, (1e9, 1e9))


def test_array_jobs_share_one_listing_until_it_is_wrong_about_their_work(t5, tmp_path, monkeypatch):
    src, out, walks = write_pictures(tmp_path / "src/sub", [(32, 32)] * 6).parent, tmp_path / "out", []
    write_files(src, {"metadata.csv": b"file_name,text\nsub/000.png,first"})
    resolve(src)
    monkeypatch.setattr(listing, "walk", lambda *a, walk=listing.walk, **k: walks.append(1) or walk(*a, **k))

    def job(number):
        walks.clear()
        captions = prep(src, out, t5, f"--shard-size 2 --start {number} --end {number + 1}").captions
        return len(walks), captions

    assert [job(number)[0] for number in range(3)] == [1, 0, 0]
    (src / "sub/005.txt").write_text("edited in place")
    assert job(0)[0] == 0
    assert job(2) == (1, prep(src, tmp_path / "whole", t5).captions)
    write_files(src, {"metadata.csv": b"file_name,text\nsub/000.png,again"})
    resolve(src)
    assert job(0)[1]["sub/000"] == "again"
    write_files(src, {"sub/006.png": PNG, "sub/006.txt": b"new"})
    resolve(src)
    assert job(3)[1]["sub/006"] == "new"
    assert len(list(out.glob("listings/*/*.gz"))) == 4


def walks_of_a_rank(*args):
    walks, walk = [], listing.walk
    listing.walk = lambda *a, **k: walks.append(1) or walk(*a, **k)
    prep(*args)
    return len(walks)


def test_one_rank_lists_for_all(t5, tmp_path):
    src = write_pictures(tmp_path / "src", [(32, 32)] * 6)
    assert run_ranks(3, walks_of_a_rank, src, tmp_path / "out", t5, "--shard-size 2") == [1, 0, 0]
    assert np.load(tmp_path / "out/shard_0002.npz")["keys"].tolist() == ["004", "005"]


def test_a_folder_that_could_not_be_listed_once_is_listed_again(t5, tmp_path, monkeypatch):
    for name in "ab":
        write_pictures(tmp_path / "src" / name, [(32, 32)] * 2)
    resolve(tmp_path / "src")

    def scandir(path, scandir=os.scandir):
        if str(path).endswith("src/b"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert prep(tmp_path / "src", tmp_path / "out", t5, "--end 50").skipped == {"b": "unreadable"}
    assert len(prep(tmp_path / "src", tmp_path / "out", t5, "--end 50").captions) == 4
