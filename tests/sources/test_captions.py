"""Where captions come from, and the tables that people keep them in."""

import csv
import io
import json
import os
import re
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from common.data.dataset import Dataset
from common.defaults import CAPTION_FIELDS
from common.sources.members import OTHER_ENCODING, Member
from common.sources.tables import read_table
from tests.helpers import PNG, encoded, files_of, picture, prep, refusal, write_files, write_tar, write_zip


def pictures(folder, *names, **files):
    return write_files(folder, dict.fromkeys(names, PNG) | files)


def rows_of(text):
    skips = []
    with tempfile.NamedTemporaryFile() as file:
        size = file.write(text.encode())
        file.flush()
        rows = read_table(Member("t", file.name, 0, size), CAPTION_FIELDS, None, skips)
    return {row.path: row.caption for row in rows}, [skip.name for skip in skips]


captions = st.text('ab ,;"\né', min_size=1, max_size=12).map("x{}".format)
BAD_ROWS = ['bad.png,"open', 'bad.png,"open, ""too"" far', "bad.png,one,two", "bad.png,a\0b", ",no name"]


@given(st.lists(captions, min_size=1, max_size=5), st.sampled_from(BAD_ROWS), st.integers(0, 5), st.booleans())
def test_a_bad_row_costs_only_itself(texts, bad, place, quote_all):
    def line(*cells):
        csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL).writerow(cells)
        return text.getvalue()

    expected = {f"{n}.png": text for n, text in enumerate(texts)}
    lines = [line("file_name", "text"), *(line(*row) for row in expected.items())]
    before, after = "".join(lines[: place + 1]), "".join(lines[place + 1 :])
    assert rows_of(before + after) == (expected, [])
    assert rows_of(f"{before}{bad}\n{after}") == (expected, [f"t:{before.count(chr(10)) + 1}"])


@given(
    st.lists(captions, min_size=1, max_size=5), st.integers(0, 5), st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
)
def test_a_caption_of_several_lines_may_stand_before_its_file(texts, place, quoting):
    def table(rows):
        csv.writer(text := io.StringIO(), quoting=quoting).writerows(rows)
        return text.getvalue()

    expected = {f"{n}.png": text for n, text in enumerate(["two\nlines", *texts])}
    rows = [("text", "file_name"), *((text, name) for name, text in expected.items())]
    assert rows_of(table(rows)) == (expected, [])
    found, skipped = rows_of(f'{table(rows[: place + 1])}"open,bad.png\n{table(rows[place + 1 :])}')
    assert found == expected and len(skipped) == 1


@given(st.lists(st.lists(st.sampled_from(["\n", "1.png", ",", "\t", '"', "dog"]), max_size=6), min_size=2, max_size=4))
@pytest.mark.parametrize("delimiter", ",\t")
def test_valid_csv_is_read_as_the_standard_says(delimiter, pieces):
    expected = {f"{n}.png": "a" + "".join(each) for n, each in enumerate([["\n1.png", delimiter, "dog\n"], *pieces])}
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("file", "text"), *expected.items()])
    clear = {name: cell for name, cell in expected.items() if not (delimiter == "\t" and {"\t", "\n"} <= {*cell})}
    found, skipped = rows_of(text.getvalue() + f"9.png{delimiter}cat")
    assert found == clear | {"9.png": "cat"} and len(skipped) == len(expected) - len(clear)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_quotes_that_enclose_no_whole_cell_are_text(delimiter):
    texts = ['"OPEN" in neon', '"OPEN" and "SHUT"', 'a 12" disc']
    rows = [("file", "text"), *((f"{n}.png", text) for n, text in enumerate(texts)), ("3.png", f'"a{delimiter} b" ')]
    found, skipped = rows_of("\n".join(map(delimiter.join, rows)))
    assert list(found.values()) == [*texts, f"a{delimiter} b"] and not skipped


def test_a_table_has_one_file_column():
    assert rows_of("id,file_name,text\n1,,lost\n2,1.png,ten") == ({"1.png": "ten"}, ["t:2"])
    assert rows_of("id,image_url,text\n1,http://h/a%202.png,x") == ({"/a 2.png": "x"}, [])


def test_json_as_a_broken_list_and_as_coco():
    listed = '[\n{"file": "a.png", "text": "x"},\n{"file": oops},\n{"file": "b.png", "text": "y"}\n]'
    assert rows_of(listed) == ({"a.png": "x", "b.png": "y"}, ["t:3"])
    notes = [{"image_id": 7, "id": n, "caption": text} for n, text in enumerate(["first", "second"])]
    coco = {"info": {}, "images": [{"id": 7, "file_name": "a.png"}], "annotations": notes}
    assert rows_of(json.dumps(coco)) == ({"a.png": "first"}, [])


def test_a_value_that_is_no_text_is_no_caption():
    values = [float("nan"), None, 7, True, {}, [], [None, "second"], "007"]
    text = "\n".join(json.dumps({"file": f"{n}.png", "text": value}) for n, value in enumerate(values))
    assert rows_of(text) == ({"6.png": "second", "7.png": "007"}, [])
    assert rows_of("file,text\na.png,nan\nb.png,NULL\nc.png,a nan") == ({"c.png": "a nan"}, [])


TABLE_FORMS = {
    "flickr.txt": "image,caption\n{0},red\n{1},blue",
    "a.tsv": "title\tImage Path\tprompt\nx\t{0}\tred\ny\t{1}\tblue",
    "a.jsonl": '{{"img_path": {0}, "text": "red"}}\n{{"image": {{"path": {1}}}, "text": "blue"}}',
    "a.json": '[{{"filepath": {0}, "caption": "red"}},\n {{"filepath": {1}, "caption": "blue"}}]',
    "meta_cap.json": '{{\n{0}: {{"caption": "red"}},\n{1}: "blue"}}',
}
PATH_FORMS = [
    "{}.png",
    "./{}.PNG",
    "{}",
    "src/{}.png",
    "../src/{}.png",
    "ROOT/src/{}.png",
    "file://ROOT/src/{}.png",
    "/content/drive/data/{}.png",
    "C:\\Users\\me\\{}.png",
]


@pytest.mark.parametrize("number", range(len(PATH_FORMS)))
def test_a_table_of_any_name_with_paths_as_tools_write_them(number, t5, tmp_path):
    src = pictures(tmp_path / "src", "cats/1.png", "dogs/1.png", "owls/1.png")
    name, form = list(TABLE_FORMS.items())[number % len(TABLE_FORMS)]
    paths = [PATH_FORMS[number].format(key).replace("ROOT", str(tmp_path)) for key in ("cats/1", "dogs/1")]
    write_files(tmp_path / "tables", {name: form.format(*map(json.dumps if "json" in name else str, paths)).encode()})
    result = prep(src, tmp_path / "out", t5, f"--captions {tmp_path}/tables/{name}")
    assert result.captions == {"cats/1": "red", "dogs/1": "blue"} and result.skipped == {"owls/1.png": "no caption"}


def test_a_row_never_goes_to_another_picture(t5, tmp_path):
    table = b"image_path,text\n1.png,which\nowls/2.png,an owl\n3.png,alone\n/old/cats/2.png,a cat"
    names = ["cats/1.png", "dogs/1.png", "cats/2.png", "dogs/2.png", "2.png", "dogs/3.png"]
    result = prep(pictures(tmp_path / "src", *names, **{"metadata.csv": table}), tmp_path / "out", t5)
    assert result.captions == {"dogs/3": "alone"}
    assert (result.skipped["1.png"], result.skipped["owls/2.png"]) == ("bad metadata line", "no picture")


@pytest.mark.parametrize("name", ["src/metadata.csv", "labels.csv"])
def test_the_row_of_a_deleted_picture_goes_to_no_other(name, t5, tmp_path):
    src = pictures(tmp_path / "src", "masks/1.png", "2.png", "A.png", "a.png", **{"A.txt": b"own"})
    (tmp_path / name).write_text("file,text\n1.png,deleted\n2.png,two\na.png,small")
    result = prep(src, tmp_path / "out", t5, f"--captions {tmp_path}/{name}" * (name == "labels.csv"))
    assert result.captions == {"2": "two", "A": "own", "a": "small"} and result.skipped["1.png"] == "no picture"


def test_one_splits_rows_do_not_caption_another(t5, tmp_path, capsys):
    train, val = (pictures(tmp_path / name, "1.png", **{"1.txt": b"own"}) for name in ("train", "val"))
    for n, (table, row, sources, expected) in enumerate(
        [
            ("l.csv", "train/1.png", [train, val], ["listed", "own"]),
            ("far/l.csv", "train/1.png", [train, val], ["listed", "own"]),
            ("train/l.csv", "1.png", [train, val], ["listed", "own"]),
            ("l.csv", "train/1.png", [val], ["own"]),
        ]
    ):
        write_files(tmp_path, {table: f"file,text\n{row},listed".encode()})
        flags = f"--captions {tmp_path}/{table} --src {sources[-1]}"
        assert [shard["captions"][0] for shard in prep(sources[0], tmp_path / str(n), t5, flags).shards] == expected
    write_files(tmp_path, {"far/l.csv": b"file,text\n1.png,listed"})
    flags = f"--captions {tmp_path}/far/l.csv --src {val}"
    assert "fit files of several sources (1.png)" in refusal(capsys, prep, train, tmp_path / "both", t5, flags)


def test_one_table_serves_several_sources_and_names_its_unused_rows(t5, tmp_path, capsys):
    folder = pictures(tmp_path / "src", "a.png", **{"a.txt": b"old"})
    sources = (
        f"--src {write_tar(tmp_path / 'x.tar', [('b.png', PNG)])} {write_zip(tmp_path / 'y.zip', [('c.png', PNG)])}"
    )
    for word in ("red", "blue"):
        pq.write_table(pa.table({"key": list("abcz"), "text": [word, "b", word, "z"]}), tmp_path / "t.parquet")
        result = prep(folder, tmp_path / "out", t5, f"{sources} --captions {tmp_path}/t.parquet")
        assert result.captions == {"a": word, "b": "b", "c": word} and result.skipped == {"z": "no picture"}
    assert "encoded 0 samples" in capsys.readouterr().out
    assert "was made with --captions" in refusal(capsys, prep, folder, tmp_path / "out", t5, sources)
    for table, cause in [("bild,text\nx,y", "file_name column"), ("file,words\na.png,y", "--caption-field")]:
        (tmp_path / "t.csv").write_text(table)
        assert cause in refusal(capsys, prep, folder, tmp_path / "other", t5, f"--captions {tmp_path}/t.csv")


def test_an_explicit_field_wins(t5, tmp_path, capsys):
    files = {f"{n}.txt": b"alt" for n in range(3)} | {"0.json": b'{"recap": "better"}', "1.recap.txt": b"best"}
    src = pictures(tmp_path / "src", "0.png", "1.png", "2.png", **files)
    assert set(prep(src, tmp_path / "out", t5).captions.values()) == {"alt"}
    assert prep(src, tmp_path / "out", t5, "--caption-field recap").captions == {"0": "better", "1": "best", "2": "alt"}
    assert "1 samples lack --caption-field, and have their text file's caption (2.txt)" in capsys.readouterr().err


def test_webdataset_samples_are_those_of_its_own_reader(t5, tmp_path):
    samples = {
        "0": {"image.png": PNG, "txt": "a"},
        "d.1/1": {"png": PNG, "caption.txt": "b", "meta.json": {"width": 3}},
        "2": {"image.png": PNG, "mask.png": encoded(picture(1)), "info.json": {"caption": "c"}},
        "3": {"rgb.png": PNG, "text": "d"},
        "4": {"ppm": encoded(picture(0), "PPM"), "txt.gz": "e"},
    }
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for key, fields in samples.items():
            writer.write({"__key__": key, **fields})
    keys = [sample["__key__"] for sample in webdataset.WebDataset(str(tmp_path / "a.tar"), shardshuffle=False)]
    result = prep(tmp_path / "a.tar", tmp_path / "out", t5)
    assert result.captions == dict(zip(keys, "abcde")) and result.skipped == {"2.mask.png": "no caption"}
    assert len(np.unique(result.shards[0]["latents"], axis=0)) == 1
    assert prep(tmp_path / "a.tar", tmp_path / "out", t5, "--caption x").captions == result.captions
    numbered = pictures(tmp_path / "src", "a.1.png", "b.png", **{"a.2.txt": b"another's", "b.txt": b"b"})
    assert prep(numbered, tmp_path / "other", t5).captions == {"b": "b"}


def test_templates(t5, tmp_path, capsys):
    src = pictures(tmp_path / "pets", "top.png", "wild/red fox/a {x}.png", "own.png", **{"own.txt": b"{name} cat"})
    assert "--caption TEMPLATE" in refusal(capsys, prep, src / "wild", tmp_path / "none", t5)
    expected = {"top": "pets: top", "wild/red fox/a {x}": "red fox: a {x}", "own": "{name} cat"}
    for source in (
        src,
        write_zip(tmp_path / "pets.zip", files_of(src)),
        write_tar(tmp_path / "pets.tar.gz", files_of(src)),
    ):
        assert prep(source, tmp_path / f"{source.name}.out", t5, "--caption '{folder}: {name}'").captions == expected
    out = tmp_path / "pets.out"
    assert set(prep(src, out, t5, "--caption 'sks, {caption}'").captions.values()) == {"sks", "sks, {name} cat"}
    assert "give that again" in refusal(capsys, prep, src, out, t5)
    for wrong in ("{class}", "{name.x}", "{name", "{}"):
        assert "written twice" in refusal(capsys, prep, src, out, t5, f"--caption '{wrong}'")


def test_kohyas_folders_give_repeats_and_captions(t5, tmp_path, capsys):
    names = ["10_sks dog/a.png", "10_sks dog/b.png", "1_dog/c.png", "2024_trip/d.png", "003_owl/e.png"]
    src = pictures(tmp_path / "src", *names, **{"10_sks dog/b.txt": b"own", "2024_trip/d.txt": b"trip"})
    result = prep(src, tmp_path / "out", t5)
    assert list(result.captions.values()) == ["sks dog", "own", "dog", "trip"]
    assert np.bincount(Dataset(result.out).repeated(np.arange(4))).tolist() == [10, 10, 1, 1]
    assert "10_sks dog 10 times" in capsys.readouterr().out
    assert json.loads(result.shards[0]["meta"].item())["format_version"] == 2  # an older reader would miss them
    assert (
        prep(src, tmp_path / "photo", t5, "--caption 'photo, {caption}'").captions["10_sks dog/a"] == "photo, sks dog"
    )
    plain = prep(src, tmp_path / "out", t5, "--no-repeats")
    assert list(plain.captions.values()) == ["own", "trip"] and "repeats" not in plain.shards[0]
    assert prep(src / "10_sks dog", tmp_path / "one", t5).shards[0]["repeats"].tolist() == [10, 10]


@pytest.mark.parametrize(("encoding", "text"), [("GBK", "红色的猫"), ("cp1251", "рыжая кошка"), ("mac_roman", "café")])
def test_no_encoding_is_guessed_and_the_flag_settles_it(encoding, text, t5, tmp_path, capsys):
    texts = {"a.txt": text.encode(encoding), "b.txt": text.encode(), "c.txt": text.encode("utf-16")}
    src = pictures(tmp_path / "src", "a.png", "b.png", "c.png", **texts)
    pq.write_table(pa.table({"image": [PNG], "text": [text.encode(encoding)]}), tmp_path / "d.parquet")
    job = (src, tmp_path / "out", t5)
    flags = f"--src {tmp_path}/d.parquet --caption other"
    for _ in range(2):  # also when all is done
        result = prep(*job, flags)
        assert result.captions == {"b": text, "c": text} and set(result.skipped.values()) == {OTHER_ENCODING}
        said = capsys.readouterr().err
        assert "--encoding" in said and "(a.png, d-000000.jpg)" in said
    pictures(src, "e.png", **{"metadata.csv": f"file_name,text\ne.png,{text}".encode(encoding)})
    for table in ("", f"--captions {src}/metadata.csv"):
        said = refusal(capsys, prep, *job, f"{flags} {table}")
        assert "metadata.csv" in said and "--encoding" in said
    assert list(prep(*job, f"{flags} --encoding {encoding}").captions.values()) == [text] * 5
    assert "none of Python's" in refusal(capsys, prep, *job, "--encoding chinese-ish")


def test_a_name_that_is_no_unicode_becomes_no_caption(t5, tmp_path, capsys):
    name = "кошка".encode("cp866")
    zipped = write_zip(tmp_path / "a.zip", [("xxxxx/a.png", PNG)])
    zipped.write_bytes(zipped.read_bytes().replace(b"xxxxx", name))
    assert len(prep(zipped, tmp_path / "plain", t5, "--caption cat").captions) == 1
    assert "--encoding" in refusal(capsys, prep, zipped, tmp_path / "out", t5, "--caption {folder}")
    assert prep(zipped, tmp_path / "out", t5, "--caption {folder} --encoding cp866").captions == {"кошка/a": "кошка"}
    src = pictures(tmp_path / "src", f"{os.fsdecode(name)}/a.png", "cat/a.png")
    assert prep(src, tmp_path / "loose", t5, "--caption {folder}").captions == {"cat/a": "cat"}


def test_the_truncation_warning_gives_a_length_that_fits(t5, tmp_path, capsys):
    texts = {"a.txt": b"a " * 20, "b.txt": b"a " * 11, "c.txt": b"a"}
    src = pictures(tmp_path / "src", "a.png", "b.png", "c.png", **texts)
    length = len(AutoTokenizer.from_pretrained(t5)("a " * 20).input_ids)
    prep(src, tmp_path / "out", t5, "--batch 1")
    assert f"2 of 3 captions are cut to 8 tokens: --t5-len {length} fits" in capsys.readouterr().err
    prep(src, tmp_path / "longer", t5, f"--t5-len {length}")
    assert "cut" not in capsys.readouterr().err


def test_a_second_caption_file_is_named_with_the_flag_that_takes_it(t5, tmp_path, capsys):
    picture(0).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text("cat, red")
    (tmp_path / "a.caption").write_text("a red cat")
    assert prep(tmp_path, tmp_path / "tags", t5).captions == {"a": "cat, red"}
    assert re.search(r"1 caption files are not used.*--caption-field caption.*\(a.caption\)", capsys.readouterr().err)
    for field, caption in {"caption": "a red cat", "txt": "cat, red"}.items():
        assert prep(tmp_path, tmp_path / field, t5, f"--caption-field {field}").captions == {"a": caption}
        assert "warning" not in capsys.readouterr().err
