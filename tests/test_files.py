"""Text as people save it, and files written whole or not at all."""

import pytest

from common.files import atomic, read_text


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
