"""Text as people save it, and files written whole or not at all."""

import pytest

from common.files import atomic, decode, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_ending_gives_the_same_text(encoding, ending, tmp_path):
    (tmp_path / "a").write_bytes(f"café “x”{ending}two{ending}".encode(encoding))
    assert read_text(tmp_path / "a") == "café “x”\ntwo\n"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(ZeroDivisionError), atomic(tmp_path / "a") as draft:
        draft.write_text("half")
        raise ZeroDivisionError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_an_empty_file_is_empty_text(encoding, caplog):
    assert decode("".encode(encoding)) == ("", False) and not caplog.records


def test_a_guess_is_told_and_an_encoding_settles_only_unmarked_files(tmp_path, capsys):
    (tmp_path / "a").write_bytes("红色的猫".encode("gbk"))
    read_text(tmp_path / "a")
    assert f"{tmp_path}/a is not UTF-8" in capsys.readouterr().err
    for saved in ("gbk", "utf-8", "utf-16"):
        assert decode("红色的猫".encode(saved), "gbk") == ("红色的猫", saved == "utf-8")
    assert decode("cat".encode("utf-16-le"), "utf-16-le") == ("cat", False)
    for data, encoding in [
        ("あい".encode("shift_jis") + b"\x81\x42", None),
        (b"caf\xe9", "gbk"),
        (b"\xef\xbb\xbf\xe9", None),
    ]:
        with pytest.raises(ValueError, match="not valid"):
            decode(data, encoding)
