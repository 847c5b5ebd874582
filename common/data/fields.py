"""The file name and the caption in a record: a table's row, or a JSON file."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..defaults import CAPTION_FIELDS

EDIT_FIELDS = ("instruction", "edit_prompt", *CAPTION_FIELDS)
FILE_FIELDS = (
    *("file_name", "filename", "file", "image", "video", "path"),
    *(
        f"{kind}_{part}"
        for kind in ("image", "img", "video")
        for part in ("path", "file_name", "filename", "file", "name")
    ),
    *("file_path", "filepath", "media_path", "img", "result", "target", "target_image", "edited_image"),
)
KEY_FIELDS = ("__key__", "key", "image_url", "url", "name", "image_id", "id")  # which may mean something else
NAME_FIELDS = FILE_FIELDS + KEY_FIELDS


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


def name_fields(columns: Iterable[object]) -> tuple[str, ...]:
    """For a whole table, so that a row with an empty file name is not known by its number."""
    found = {column(name) for name in columns}
    return FILE_FIELDS if found & {*FILE_FIELDS} else next(((key,) for key in KEY_FIELDS if key in found), ())


def name_of(record: Any, fields: Iterable[str] = NAME_FIELDS) -> str | None:
    for value in _values(record, fields):
        value = value[0] if isinstance(value, list) and value else value
        value = value.get("path") if isinstance(value, dict) else value  # as Hugging Face datasets export a picture
        if _is_text(value) or type(value) is int:
            return str(value)
    return None
