"""Sets that grow, move and are corrected, against a fresh run on the same files."""

import json
import os
import re
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.data.dataset import Dataset
from common.sources.history import History, Made
from tests.helpers import (
    encoded,
    files_of,
    metric,
    picture,
    prep,
    refusal,
    same_arrays,
    train,
    write_files,
    write_pictures,
    write_tar,
    write_video,
    write_zip,
)


def encodings(capsys):
    return int(re.findall(r"encoded (\d+) samples", capsys.readouterr().out)[-1])


def by_key(shards):
    found = [
        (str(key), [shard[name][row].tolist() for name in ("latents", "t5_ids", "captions")])
        for shard in shards
        for row, key in enumerate(shard["keys"])
    ]
    return sorted(found)


def add(folder, *names):
    for name in names:
        write_files(folder, {f"{name}.png": encoded(picture(sum(name.encode()))), f"{name}.txt": b"a new cat"})


def times(out):
    return [path.stat().st_mtime_ns for path in sorted(out.glob("*.npz"))]


@pytest.mark.parametrize("zipped", [False, True])
def test_new_pictures_cost_only_themselves_and_a_caption_nothing(zipped, t5, tmp_path, capsys):
    src, second, out = write_pictures(tmp_path / "src", [(32, 32)] * 10), tmp_path / "second", tmp_path / "out"
    add(second, "z")
    (src / "004.txt").unlink()

    def run(out, flags=""):
        source = write_zip(tmp_path / "a.zip", files_of(src)) if zipped else src
        return prep(source, out, t5, f"--src {second} --shard-size 3 {flags}").shards

    def changed(cost):
        found = run(out)
        assert encodings(capsys) == cost
        shutil.rmtree(tmp_path / "fresh", ignore_errors=True)
        assert by_key(found) == by_key(run(tmp_path / "fresh"))

    run(out)
    before = times(out)
    add(src, "0", "00", "001b", "005b", "a")
    run(out, "--start 6")  # array jobs, in any order
    shutil.rmtree(out / "listings")
    changed(3)
    assert times(out)[:5] == before and len(times(out)) == 7
    (src / "007.txt").write_text("the corrected caption")
    changed(0)
    (src / "004.txt").write_text("a late caption")
    (src / "008.png").write_bytes(encoded(picture(99)))
    changed(2)
    (src / "000.png").unlink()
    changed(0)
    before = times(out)
    changed(0)
    assert times(out) == before


def test_a_corrected_caption_gives_the_arrays_of_a_fresh_run(t5, vae, clip, dino, tmp_path, capsys):
    src = write_pictures(tmp_path / "src", [(40, 40), (40, 110), (40, 40)])
    write_video(src / "v.mp4", [np.asarray(picture(i)) for i in range(7)], rate=12)
    flags = f"--vae {vae} --clip {clip} --dino {dino} --buckets --frames 3 --batch 3"
    for word in ("cat", "dog"):
        write_files(src, {"v.txt": word.encode(), "001.txt": word.encode()})
        again = prep(write_tar(tmp_path / "a.tar", files_of(src)), tmp_path / "out", t5, flags)
    assert encodings(capsys) == 0 and again.skipped == {"v#2": "short clip"} and Dataset(again.out).spec.fps == 12
    assert same_arrays(again.shards, prep(tmp_path / "a.tar", tmp_path / "fresh", t5, flags).shards)


def test_a_folder_that_has_grown_may_move_and_grow_on(t5, tmp_path, capsys):
    src, out = write_pictures(tmp_path / "src", [(32, 32)] * 4), tmp_path / "out"
    for step, name in enumerate(["0", "00", "000a", "001a"]):
        add(src, name)
        src = src.rename(tmp_path / f"place{step}") if step == 2 else src
        found = prep(src, out, t5, "--shard-size 2").shards
        assert encodings(capsys) == (1 if step else 5)
    assert by_key(found) == by_key(prep(src, tmp_path / "fresh", t5).shards)


def test_a_folder_from_the_first_release_grows(t5, tmp_path, capsys):
    src, out = write_pictures(tmp_path / "src", [(32, 32)] * 4), tmp_path / "out"
    for number, shard in enumerate(prep(src, out, t5, "--shard-size 2").shards):
        del shard["digests"]
        np.savez(out / f"shard_{number:04d}.npz", **shard)
        report = out / f"reports/shard_{number:04d}.json"
        report.write_text(json.dumps(dict(list(json.loads(report.read_text()).items())[:6])))
    add(src, "0")
    (src / "003.txt").write_text("corrected")
    found = prep(src, out, t5, "--shard-size 2").shards
    assert encodings(capsys) == 1 + 2 and by_key(found) == by_key(prep(src, tmp_path / "fresh", t5).shards)


@given(st.permutations(range(7)), st.integers(0, 7), st.sets(st.integers(0, 6)))
def test_jobs_agree_on_the_numbers_whichever_shards_are_finished(tmp_path_factory, arrival, old, finished):
    out, sources = tmp_path_factory.mktemp("out"), [Made(f"{n}.tar", str(n)) for n in range(7)]

    def finish(source, number):
        write_files(out, {f"reports/shard_{number:04d}.json": json.dumps(source._asdict()).encode()})

    for number, place in enumerate(sorted(arrival[:old])):
        finish(sources[place], number)
    numbers = History(out).numbers(sources)
    assert sorted(numbers) == list(range(7)) and [numbers[place] for place in sorted(arrival[:old])] == list(range(old))
    for place in finished:
        finish(sources[place], numbers[place])
    assert History(out).numbers(sources) == numbers


def test_a_renamed_folder_keeps_its_latents(t5, tmp_path, capsys):
    src = write_pictures(tmp_path / "src/10_dog", [(32, 32)] * 2).parent
    prep(src, tmp_path / "out", t5)
    (src / "10_dog").rename(src / "20_dog")
    (shard,) = prep(src, tmp_path / "out", t5).shards
    assert encodings(capsys) == 0 and same_arrays([shard], prep(src, tmp_path / "fresh", t5).shards)


def test_jobs_with_different_shard_sizes_take_no_picture_twice(t5, tmp_path):
    src = write_pictures(tmp_path / "src", [(32, 32)] * 8)
    os.utime(src, (1e9, 1e9))  # so that its listing is trusted
    prep(src, tmp_path / "out", t5, "--shard-size 2 --end 1")
    prep(src, tmp_path / "out", t5, "--shard-size 6")
    found = prep(src, tmp_path / "out", t5, "--shard-size 2 --start 1 --end 4").shards
    assert [len(shard["keys"]) for shard in found] == [2, 6]


def test_a_plain_shard_of_another_size_is_noticed(t5, tmp_path, capsys):
    src, ids = write_pictures(tmp_path / "src", [(32, 32)] * 6), np.ones((4, 8), np.int32)
    (tmp_path / "out").mkdir()
    np.savez(tmp_path / "out/shard_0000.npz", latents=np.zeros((4, 3, 32, 32)), t5_ids=ids, t5_mask=ids)
    assert "has 4 samples" in refusal(capsys, prep, src, tmp_path / "out", t5, "--shard-size 2")
    prep(src, tmp_path / "out", t5)
    assert "has 6: unless" in capsys.readouterr().err


def test_a_mistyped_field_loses_no_latents(t5, tmp_path, capsys):
    src = write_files(tmp_path / "src", {"a.png": encoded(picture(0)), "a.json": b'{"text": "cat"}'})
    shards = prep(src, tmp_path / "out", t5).shards
    assert "kept as it is" in refusal(capsys, prep, src, tmp_path / "out", t5, "--caption-field txet")
    assert same_arrays(prep(src, tmp_path / "out", t5).shards, shards) and encodings(capsys) == 0


def test_a_folder_that_a_plain_script_began_is_continued(t5, clip, vae, tmp_path, capsys):
    for n in range(3):
        write_tar(tmp_path / f"{n}.tar", files_of(write_pictures(tmp_path / str(n), [(32 + n, 32)] * 3)))
    tars, out, flags = tmp_path / "*.tar", tmp_path / "out", f"--vae {vae} --clip {clip}"
    whole = prep(tars, tmp_path / "whole", t5, flags).shards
    out.mkdir()
    for n in (0, 2):
        np.savez(out / f"shard_{n:04d}.npz", **{k: whole[n][k] for k in ("latents", "t5_ids", "t5_mask", "clip_ids")})
    before = times(out)
    assert "t5_ids was (8,), now (9,)" in refusal(capsys, prep, tars, out, t5, f"{flags} --t5-len 9")
    assert "it has no mirror" in refusal(capsys, prep, tars, out, t5, f"{flags} --mirror")
    for cost in (3, 0):
        prep(tars, out, t5, flags)
        said = capsys.readouterr()
        assert f"encoded {cost} samples" in said.out and "9 samples in" in said.out and "2 shards in" in said.err
    assert times(out)[::2] == before
    for name in ("out", "whole"):
        train(tmp_path / name, tmp_path / f"{name}-run", "--steps 2")
    assert metric(tmp_path / "out-run") == pytest.approx(metric(tmp_path / "whole-run"), rel=1e-4)
