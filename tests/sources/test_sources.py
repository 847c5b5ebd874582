"""Folders, tars and captions as people have them."""

import gzip
import json
import struct
import tarfile

import numpy as np
import pytest

from tests.helpers import PNG, encoded, picture, prep, refusal, write_files, write_tar, write_zip


@pytest.mark.parametrize("container", ["folder", "tar", "tar.gz", "tar.xz", "zip"])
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
        "a.TXT": text.encode(),
        "b.v1.2.caption": text.encode("utf-16"),
        "c.webp.txt": f"{text}\r\n".encode("utf-8-sig"),
        "d.json": json.dumps({"Caption": text}).encode(),
        "sub/a.txt": b"a cat",
        "e.txt": b"ab\0c",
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
    write = write_zip if container == "zip" else write_tar
    src = write_files(tmp_path / "src", files)
    src = src if container == "folder" else write(tmp_path / f"src.{container}", files.items())
    result = prep(src, tmp_path / "out", t5)
    assert result.captions == {"a": text, "b.v1.2": text, "c": text, "d": text, "sub/a": "a cat"}
    assert result.skipped == {
        "corrupt.jpg": "corrupt",
        "alone.png": "no caption",
        "blank.png": "no caption",
        "tiny.png": "too small",
        "orphan.txt": "no picture",
        "notes.pdf": "unknown file type",
        "e.png": "caption in another encoding",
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


def test_a_tar_that_changes_and_keeps_its_size_is_made_again(t5, tmp_path):
    for caption in (b"cat", b"dog"):
        tar = write_tar(tmp_path / "a.tar", [("a.png", PNG), ("a.txt", caption)])
        assert prep(tar, tmp_path / "out", t5).captions == {"a": caption.decode()}
