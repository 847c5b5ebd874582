"""Parquet files and zips, against the same pictures in a folder."""

import zipfile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.sources.captions import CaptionRules
from common.sources.parquet import read_parquet
from tests.helpers import (
    PNG,
    files_of,
    overwrite,
    prep,
    refusal,
    same_arrays,
    write_files,
    write_pictures,
    write_video,
    write_zip,
)


def as_dataset(src, features=None, **columns):
    paths = sorted(src.rglob("*.png"))
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    dataset = datasets.Dataset.from_dict({"image": images, **columns}).cast_column("image", datasets.Image())
    for name, feature in (features or {}).items():
        dataset = dataset.cast_column(name, feature)
    return dataset


@pytest.fixture(scope="module")
def folder(tmp_path_factory, t5):
    src = write_pictures(tmp_path_factory.mktemp("folder") / "src", [(40, 40), (40, 90)] * 4)
    return src, prep(src, src.with_name("out"), t5, "--shard-size 4 --buckets").shards


@pytest.mark.parametrize(
    "kind", ["parquet", zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_the_same_arrays_and_the_same_resuming(kind, folder, t5, tmp_path, capsys):
    src, expected = folder
    (tmp_path / "data").mkdir()
    if kind == "parquet":
        texts = [path.read_text() for path in sorted(src.glob("*.txt"))]
        as_dataset(src, text=texts).to_parquet(tmp_path / "data/train.parquet", batch_size=2)
    else:
        write_zip(tmp_path / "data/a.zip", files_of(src)[::-1], kind)
    prep(tmp_path / "data", tmp_path / "out", t5, "--shard-size 4 --buckets --start 1")
    result = prep(tmp_path / "data", tmp_path / "out", t5, "--shard-size 4 --buckets")
    assert same_arrays(result.shards, expected) and not result.skipped and not list(result.out.glob(".*"))
    assert "1 are done already" in capsys.readouterr().out


def test_class_labels_serve_as_folders_and_other_pictures_are_named(folder, t5, tmp_path, capsys):
    features = {"label": datasets.ClassLabel(names=["cat", "dog"]), "depth": datasets.Image()}
    depth = [{"bytes": b"x", "path": None}] * 8
    as_dataset(folder[0], features, label=[0, 1] * 4, depth=depth).to_parquet(tmp_path / "a.parquet")
    result = prep(tmp_path / "a.parquet", tmp_path / "out", t5, "--caption 'a {folder}'")
    assert list(result.captions.values()) == ["a cat", "a dog"] * 4 and "(depth)" in capsys.readouterr().err
    for number, flags in enumerate(["", "--caption-field label"]):
        result = prep(tmp_path / "a.parquet", tmp_path / f"plain{number}", t5, flags)
        assert list(result.captions.values()) == ["cat", "dog"] * 4 and "8 from their class" in capsys.readouterr().out


def test_parquet_from_other_writers(t5, tmp_path, capsys):
    columns = {"__key__": ["a.1", "b", "c"], "jpg": [PNG, None, PNG], "json": [{"recap": "x"}, {}, {"recap": None}]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    result = prep(tmp_path / "a.parquet", tmp_path / "out", t5, "--caption-field recap")
    assert result.captions == {"a.1": "x"} and result.skipped == {"b.jpg": "no picture", "c.jpg": "no caption"}
    pq.write_table(pa.table({"url": ["x"], "text": ["y"]}), tmp_path / "b.parquet")
    assert "only url, text" in refusal(capsys, prep, tmp_path / "b.parquet", tmp_path / "none", t5)
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-20])
    result = prep(tmp_path / "*.parquet", tmp_path / "out", t5, "--caption-field recap")
    assert result.skipped[str(tmp_path / "b.parquet")] == "damaged parquet"


def test_a_choice_of_columns_is_asked_for_and_a_bad_text_costs_one_row(t5, tmp_path, capsys):
    texts = pa.array([b"a", b"caf\xe9", b"c"]).view(pa.string())
    pq.write_table(pa.table({"edges": [b"x"] * 3, "target": [PNG] * 3, "text": texts}), tmp_path / "a.parquet")
    assert "edges or target: give" in refusal(capsys, prep, tmp_path / "a.parquet", tmp_path / "out", t5)
    result = prep(tmp_path / "a.parquet", tmp_path / "out", t5, "--image-column target")
    assert list(result.captions.values()) == ["a", "c"] and list(result.skipped.values()) == ["unreadable caption"]


def test_a_large_row_group_is_never_whole_in_memory(tmp_path, monkeypatch):
    rng, held = np.random.default_rng(0), []
    table = pa.table({"image": [rng.bytes(50_000) for _ in range(600)]})
    pq.write_table(table, tmp_path / "a.parquet", write_batch_size=16, use_dictionary=False)
    del table
    before = pa.total_allocated_bytes()
    monkeypatch.setattr("common.sources.parquet._label", lambda *_: held.append(pa.total_allocated_bytes() - before))
    samples, _ = read_parquet(tmp_path / "a.parquet", "a.parquet", None, tmp_path, CaptionRules())
    assert len(samples) == len(held) == 600 and max(held) < 10e6  # of 30 MB


def test_archives_beside_their_pictures_are_named_and_not_read_twice(folder, t5, tmp_path, capsys):
    src = write_files(tmp_path / "src", dict(files_of(folder[0])))
    write_zip(src / "all.zip", files_of(folder[0]))
    result = prep(src, tmp_path / "out", t5)
    assert [len(shard["keys"]) for shard in result.shards] == [8] and "all.zip are not read" in capsys.readouterr().err


def test_a_zips_names_videos_and_damage(t5, tmp_path, capsys):
    src = write_video(tmp_path / "src/v.mp4", [np.full((32, 32, 3), 9 * i, np.uint8) for i in range(4)]).parent
    members = [
        *files_of(src),
        ("AAAA.png", PNG),
        ("AAAA.txt", b"cat"),
        ("__MACOSX/._v.mp4", b"x"),
        (".cache/x.png", PNG),
    ]
    path = write_zip(tmp_path / "a.zip", members)
    path.write_bytes(sound := path.read_bytes().replace(b"AAAA", "éé".encode()))  # UTF-8, and not marked so
    overwrite(path, sound.index("éé.png".encode()) + 300, b"damage")
    assert prep(path, tmp_path / "out", t5, "--frames 4").skipped == {"éé.png": "unreadable"}
    path.write_bytes(sound)
    (shard,) = prep(path, tmp_path / "out", t5, "--frames 4").shards
    assert shard["1x32x32/keys"].tolist() == ["éé"]
    assert np.array_equal(
        shard["4x32x32/latents"], prep(src, tmp_path / "loose", t5, "--frames 4").shards[0]["4x32x32/latents"]
    )
    path.write_bytes(sound[:-30])
    assert "may be cut off" in refusal(capsys, prep, path, tmp_path / "out", t5, "--frames 4")
