"""A prompts file as rows: lines of text, JSONL, JSON or CSV, by its suffix."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..console import warn
from ..data.fields import column
from ..data.tables import Records, csv_records, find_header, json_lines
from ..errors import UserError
from ..files import NAME_THE_ENCODING, parse_nested, read_text

MAX_BYTES = 64 << 20
PROMPT_COLUMNS = ("prompt", "text", "caption")
Cells = list[tuple[str, Any]]  # (column, value); a CSV may repeat a column
Rows = Iterator[tuple[str, Cells]]  # each with its place, for messages


def _lines(path: Path, text: str) -> Records:
    if re.match(r'\s*\[?\s*\{.{0,1000}?"prompt"\s*:', text, re.DOTALL):  # some models take JSON as a prompt
        warn(f"{path} looks like JSON, and is drawn as literal text: name it .jsonl to have its fields read")
    return ((number, line) for number, line in enumerate(io.StringIO(text), start=1) if line.strip())


def _json_cells(value: Any, where: str) -> Cells:
    if isinstance(value, ValueError):
        raise UserError(f"{where} is not valid JSON ({value}): write one object on each line")
    if not isinstance(value, str | dict):
        raise UserError(f'{where} is no prompt: write an object such as {{"prompt": "a fox"}}')
    return [("prompt", value)] if isinstance(value, str) else [(column(name), cell) for name, cell in value.items()]


def _json_rows(path: Path, text: str) -> Rows:
    try:
        whole = parse_nested(text)
    except ValueError as error:
        if text.lstrip().startswith("["):
            raise UserError(f"{path} is not valid JSON: {error}") from error
        return _numbered(f"{path}:", json_lines(text))  # pandas and datasets save JSONL under this suffix
    return _numbered(f"{path}, entry ", enumerate(whole if isinstance(whole, list) else [whole], start=1))


def _numbered(place: str, records: Records) -> Rows:
    return ((f"{place}{number}", _json_cells(value, f"{place}{number}")) for number, value in records)


def _csv_rows(path: Path, text: str) -> Rows:
    lines = io.StringIO(text).readlines()
    first = next((place for place, line in enumerate(lines) if line.strip() and not line.startswith("sep=")), 0)
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    header = find_header(lines[: first + 1], lambda names: bool({*names} & {*PROMPT_COLUMNS}), delimiters)
    if header is None:
        cure = "begin with a header, or name a file of plain lines .txt"
        raise UserError(f"{path} has no `prompt` column in its first line: {cure}")
    for number, cells in csv_records(lines, header):
        if isinstance(cells, Exception):
            raise UserError(f"{path}:{number} {cells}")
        yield f"{path}:{number}", [(column(name), cell) for name, cell in cells if cell.strip()]


def read_rows(path: Path, encoding: str | None) -> Rows:
    """Yields the rows of a prompts file, whose suffix tells its kind."""
    text, kind = read_text(path, MAX_BYTES, encoding, NAME_THE_ENCODING), path.suffix.lower()
    if kind in (".csv", ".tsv"):
        return _csv_rows(path, text)
    if kind == ".json":
        return _json_rows(path, text)
    return _numbered(f"{path}:", json_lines(text) if kind in (".jsonl", ".ndjson") else _lines(path, text))
