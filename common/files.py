"""Files written whole or not at all, and text read as people save it."""

import codecs
import contextlib
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bs4 import UnicodeDammit
from safetensors import safe_open

from .console import warn
from .errors import UserError

MAX_TEXT_BYTES = 1 << 30
MAX_NESTING = 100
EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)

logging.getLogger("bs4.dammit").setLevel(logging.ERROR)  # its warning names no file


class NewerFormat(UserError):
    """A file that a later release wrote, and that must be left as it is."""


def sync(path: Path) -> None:
    """Pushes a file, or the files within a folder, to the disk."""
    for file in filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]:
        with open(file, "rb") as handle:
            os.fsync(handle.fileno())


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a place to write a file or a folder, which becomes `path` if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    scratch.mkdir(parents=True)
    try:
        draft = scratch / path.name
        yield draft
        sync(draft)
        if draft.is_dir() and path.is_dir():
            path.rename(scratch / "replaced")
        draft.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def sweep(path: Path) -> None:
    """Removes the drafts of `path` that a killed process left. Only the owner of `path` may call it."""
    for scratch in path.parent.glob(f".{path.name}.*.tmp"):
        shutil.rmtree(scratch, ignore_errors=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(value, indent=1) + "\n")


class Text(NamedTuple):
    text: str
    guessed: bool  # it has no mark, and was not read in the encoding that the caller expects


def decode(data: bytes, encoding: str | None = None) -> Text:
    """By the byte-order mark; otherwise UTF-8, then `encoding` or cp1252. Lines end in \\n."""
    if data in EMPTY_FILES:  # the library takes an empty text for a failure
        return Text("", False)
    tried = ["utf-8", encoding or "cp1252"]
    if "\n".encode(tried[1]) != b"\n":  # English in UTF-16 is valid UTF-8
        tried.reverse()
    found = UnicodeDammit(data, user_encodings=tried)
    marked = found.detector.sniffed_encoding
    if found.original_encoding not in ([marked] if marked else tried) or found.contains_replacement_characters:
        raise ValueError(f"it is not valid {marked or ' or '.join(tried)}")
    text = re.sub("\r+\n|\r", "\n", str(found.unicode_markup)).replace("\ufeff", "")
    return Text(text, not marked and not data.isascii() and found.original_encoding != (encoding or "utf-8"))


def refuse_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it holds NUL bytes, so it is binary or UTF-16 without a byte-order mark")
    return text


def decode_text(data: bytes) -> str:
    return refuse_nul(decode(data).text)


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    with open(path, "rb") as file:
        # The size refuses a large file unread; the bounded read covers pipes, which have no size.
        data = None if os.fstat(file.fileno()).st_size > limit else file.read(limit + 1)
    if data is None or len(data) > limit:
        raise UserError(f"{path} is over the limit of {limit >> 20} MiB: split it")
    try:
        text, guessed = decode(data)
        refuse_nul(text)
    except ValueError as error:
        raise UserError(f"cannot read {path} as text ({error}): save it as UTF-8") from error
    if guessed:
        warn(f"{path} is not UTF-8, and is read as cp1252: if it is in another encoding, save it as UTF-8")
    return text


def parse_nested(text: str, parse: Callable[[str], Any] = json.loads) -> Any:
    """`parse(text)`, or a ValueError if it is nested so deeply that reading or printing it would fail."""
    too_deep = ValueError(f"it is nested over {MAX_NESTING} levels deep")
    try:
        value = parse(text)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    raise too_deep


def _json_object(text: str, where: object) -> dict[str, Any]:
    try:
        value = parse_nested(text)
    except ValueError as error:
        raise UserError(f"{where} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"{where} must hold a JSON object")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return _json_object(read_text(path), path)


def header_json(path: Path, key: str) -> dict[str, Any]:
    """The JSON that a .safetensors file keeps under `key`. Empty for any other path, and without that key."""
    if path.suffix != ".safetensors" or not path.is_file():
        return {}
    with safe_open(path, "np") as opened:
        return _json_object((opened.metadata() or {}).get(key) or "{}", f"'{key}' in the header of {path}")


def check_version(record: dict[str, Any], newest: int, path: object) -> None:
    version = record.get("format_version", 1)
    if not isinstance(version, int | float):
        raise UserError(f"{path} has the format version {version!r}, which must be a whole number")
    if version > newest:
        raise NewerFormat(f"{path} has format version {version}: upgrade diffusion-stages to read it")
