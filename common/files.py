"""Atomic writes, checks that a file is ours to replace, and readers of text and JSON that refuse bad input."""

import contextlib
import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from .errors import UserError

MAX_TEXT_BYTES = 1 << 30
MAX_NESTING = 100
SAVE_AS_UTF8 = "save it as UTF-8"
NAME_THE_ENCODING = f"{SAVE_AS_UTF8}, or give its --encoding, such as cp1252, cp1251 or gbk"
ELIDED = ".../"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class NotText(ValueError):
    """Bytes that are not valid in the encoding that they were read in."""


class NewerFormat(UserError):
    """A file that a later release wrote, and that must be left as it is."""


def sync(path: Path) -> None:
    """Pushes a file, or the files within a folder, to the disk."""
    for file in filter(Path.is_file, path.rglob("*")) if path.is_dir() else [path]:
        with open(file, "rb") as handle:
            os.fsync(handle.fileno())


@contextlib.contextmanager
def _scratch_for(path: Path, shown: Path) -> Iterator[Path]:
    """Yields a hidden folder beside `path`. A full disk is reported under the name `shown`, whichever library fails."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        scratch.mkdir(parents=True)
        yield scratch
    except Exception as error:
        from_rust = re.search(r"\(os error (\d+)\)", str(error))  # safetensors and tokenizers have errors of their own
        number = int(from_rust[1]) if from_rust else getattr(error, "errno", None)
        if number not in NO_ROOM:
            raise
        raise OSError(number, os.strerror(number), str(shown)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _behind_link(path: Path) -> Path:
    return path.resolve() if path.is_symlink() else path


@contextlib.contextmanager
def atomic(path: Path, follow: bool = False) -> Iterator[Path]:
    """Yields a place to write a file, which becomes `path` if the block succeeds.

    A link at `path` is replaced, since it may lead into another set. With `follow`, the link's target is replaced.
    """
    target = _behind_link(path) if follow else path
    with _scratch_for(target, path) as scratch:
        draft = scratch / path.name
        yield draft
        sync(draft)
        draft.replace(target)


@contextlib.contextmanager
def atomic_folder(folder: Path, last: str, replaced: str = "") -> Iterator[Path]:
    """Yields an empty folder, whose entries are moved into `folder` if the block succeeds. Only one job may call it.

    A folder that exists may be a mount point, or hold the user's files. Of its entries, only those that match the
    regular expression `replaced` are removed. The folder does not load without the entry `last`, so that entry is
    removed first and moved in last.
    """
    sweep(folder)
    if not folder.exists():
        with atomic(folder, follow=True) as draft:
            draft.mkdir()
            yield draft
        return
    sweep(folder / last)
    with _scratch_for(folder / last, folder) as scratch:
        (draft := scratch / "draft").mkdir()
        yield draft
        sync(draft)
        for old in sorted(folder.iterdir(), key=lambda path: path.name != last):
            if re.fullmatch(replaced, old.name):
                old.unlink()
        for new in sorted(draft.iterdir(), key=lambda path: path.name == last):
            new.rename(folder / new.name)


def sweep(path: Path) -> None:
    """Removes the drafts of `path` that a killed process left. Only the owner of `path` may call it."""
    for each in {path, _behind_link(path)}:
        for scratch in each.parent.glob(f".{each.name}.{'[0-9a-f]' * 8}.tmp"):
            shutil.rmtree(scratch, ignore_errors=True)


def elided(name: str) -> str:
    """Returns only the end of an absolute path, for a file that is made to be shared. The rest often names the user."""
    return ELIDED + os.path.basename(os.path.normpath(name)) if os.path.isabs(name) else name


def not_ours(path: Path) -> UserError:
    """Returns the error that refuses to replace another program's file."""
    return UserError(f"{path} was not written by this script, which would replace it: move it, or use another --out")


def own_line(line: bytes, keys: Collection[str]) -> dict[str, Any]:
    """Returns the JSON object in a line if it has all the `keys` that mark it as ours, or else an empty dict."""
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(line)
        if isinstance(record, dict) and record.keys() >= set(keys):
            return record
    return {}


def check_own_lines(path: Path, keys: Collection[str]) -> None:
    """Refuses a file at `path` unless it is empty, or each of its lines is an `own_line`."""
    if path.exists():
        with open(path, "rb") as file:
            if not all(own_line(line, keys) for line in file):
                raise not_ours(path)


def check_own_json(path: Path, key: str) -> None:
    """Refuses a file at `path` unless it holds a JSON object with `key`, which marks it as ours."""
    if path.exists() and not own_line(path.read_bytes(), [key]):
        raise not_ours(path)


def write_json(path: Path, value: object) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(value, indent=1) + "\n")


def _decoded(data: bytes, encoding: str) -> str | None:
    with contextlib.suppress(UnicodeError):
        return data.decode(encoding)
    return None


def decode_text(data: bytes, encoding: str | None = None) -> str:
    """Decodes Unicode text, and makes its lines end in \\n. `encoding` is for those files that are not Unicode."""
    form = json.detect_encoding(data)
    text = _decoded(data, form)
    named = _decoded(data, encoding) if encoding else None
    if text is None or (named and re.search("[\0-\x08]", text)):  # UTF-16 without a BOM decodes to control codes
        text = named
    elif named and form == "utf-8" and len(named) < len(data) and named != text and max(text) < "\u0800":
        raise NotText(f"it is valid as both {encoding} and UTF-8")  # a few characters of two bytes may be either
    if text is None:
        raise NotText(f"it is not valid {encoding or 'UTF-8'}")
    return re.sub("\r+\n|\r", "\n", text).replace("\ufeff", "")


def refuse_nul(text: str) -> str:
    if "\0" in text:
        raise NotText("it holds NUL bytes")
    return text


def read_text(path: Path, limit: int = MAX_TEXT_BYTES, encoding: str | None = None, cure: str = SAVE_AS_UTF8) -> str:
    with open(path, "rb") as file:
        # The size refuses a large file unread; the bounded read covers pipes, which have no size.
        data = None if os.fstat(file.fileno()).st_size > limit else file.read(limit + 1)
    if data is None or len(data) > limit:
        raise UserError(f"{path} is over the limit of {limit >> 20} MiB: split it")
    try:
        return refuse_nul(decode_text(data, encoding))
    except NotText as error:
        raise UserError(f"cannot read {path}, because {error}: {cure}") from error


def parse_nested(text: str, parse: Callable[[str], Any] = json.loads) -> Any:
    """Returns `parse(text)`. Raises ValueError if it is nested so deeply that reading or printing it would fail."""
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
    """Returns the JSON in a .safetensors header under `key`, or an empty dict without that key or for other paths."""
    if path.suffix != ".safetensors" or not path.is_file():
        return {}
    with safe_open(path, "np") as opened:
        return _json_object((opened.metadata() or {}).get(key) or "{}", f"'{key}' in the header of {path}")


def check_version(record: Mapping[str, Any], newest: int, path: object) -> None:
    """Refuses a record whose "format_version" is not a number, or is above `newest`."""
    version = record.get("format_version", 1)
    if not isinstance(version, int | float) or version % 1:
        raise UserError(f"{path} has the format version {version!r}, which must be a whole number")
    if version > newest:
        raise NewerFormat(f"{path} has format version {version}: upgrade diffusion-stages to read it")
