"""The file name and the caption in a record: a table's row, or a JSON file."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

CAPTION_FIELDS = ("caption", "text", "txt", "prompt")
NAME_FIELDS = (
    *("file_name", "filename", "file", "image", "video", "path"),
    *(
        f"{kind}_{part}"
        for kind in ("image", "img", "video")
        for part in ("path", "file_name", "filename", "file", "name")
    ),
    *("file_path", "filepath", "media_path", "img", "__key__", "key", "name", "image_id", "id"),
)


def column(name: object) -> str:
    """'File Name' -> 'file_name'."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _values(record: Any, fields: Iterable[str]) -> Iterator[Any]:
    if isinstance(record, Mapping):
        values = {column(key): value for key, value in record.items()}
        yield from (values.get(column(field)) for field in fields)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def caption_of(record: Any, fields: Iterable[str]) -> str | None:
    """The first of `fields` that holds text. Of a list, the first text."""
    texts = (entry for value in _values(record, fields) for entry in (value if isinstance(value, list) else [value]))
    return next(filter(_is_text, texts), None)


def name_of(record: Any) -> str | None:
    for value in _values(record, NAME_FIELDS):
        value = value[0] if isinstance(value, list) and value else value
        value = value.get("path") if isinstance(value, dict) else value  # as Hugging Face datasets export a picture
        if _is_text(value) or type(value) is int:
            return str(value)
    return None
