"""Text as people save it, and files written whole or not at all."""

import pytest

from common.errors import UserError
from common.files import NotText, atomic, decode_text, read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le"])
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
def test_an_empty_file_is_empty_text(encoding):
    assert decode_text("".encode(encoding)) == ""


def test_no_encoding_is_guessed_and_a_named_one_leaves_unicode_alone(tmp_path):
    for text, saved in (("红色的猫", "gbk"), ("рыжая кошка", "cp1251"), ("café", "mac_roman"), ("café", "cp1252")):
        (tmp_path / "a").write_bytes(text.encode(saved))
        with pytest.raises(UserError, match="not valid UTF-8: save it as UTF-8"):
            read_text(tmp_path / "a")
        assert {decode_text(text.encode(each), saved) for each in (saved, "utf-8", "utf-16")} == {text}
    with pytest.raises(ValueError, match="not valid gbk"):
        decode_text(b"caf\xe9", "gbk")


@pytest.mark.parametrize(
    ("text", "saved", "given"),
    [
        ("кошка", "utf-16-le", "utf-16-le"),
        ("красная кошка", "utf-16-le", "utf-16-le"),
        ("café", "utf-8", "cp1252"),
        ("红色的猫", "utf-8", "gbk"),
        ("红色的猫", "gbk", "gbk"),
        ("café", "utf-8-sig", "gbk"),
    ],
)
def test_an_encoding_applies_to_the_files_that_are_not_unicode(text, saved, given):
    assert decode_text(text.encode(saved), given) == text


def test_bytes_that_are_valid_in_both_encodings_are_refused():
    with pytest.raises(NotText, match="both gbk and UTF-8"):
        decode_text("一只猫".encode("gbk"), "gbk")
