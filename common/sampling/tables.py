"""A prompts file as rows: lines of text, JSONL, JSON or CSV, by its suffix."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..console import warn
from ..data.tables import csv_rows
from ..errors import UserError
from ..files import NAME_THE_ENCODING, parse_nested, read_text

MAX_BYTES = 64 << 20
PROMPT_COLUMNS = ("prompt", "text", "caption")
Cells = list[tuple[str, Any]]  # (column, value); a CSV may repeat a column
Rows = Iterator[tuple[str, Cells]]  # each with its place, for messages


def _column(name: str) -> str:
    return re.sub("[ -]", "_", name.strip().lower())


def _cells(value: Any, where: str) -> Cells:
    if isinstance(value, str):
        return [("prompt", value)]
    if not isinstance(value, dict):
        raise UserError(f'{where} is no prompt: write an object such as {{"prompt": "a fox"}}')
    return [(_column(name), cell) for name, cell in value.items()]


def _lines(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(io.StringIO(text), start=1) if line.strip())


def _plain(path: Path, text: str) -> Rows:
    if re.match(r'\s*\[?\s*\{.{0,1000}?"prompt"\s*:', text, re.DOTALL):  # some models take JSON as a prompt
        warn(f"{path} looks like JSON, and is drawn as literal text: name it .jsonl to have its fields read")
    return ((f"{path}:{number}", [("prompt", line)]) for number, line in _lines(text))


def _json_lines(path: Path, text: str) -> Rows:
    for number, line in _lines(text):
        where = f"{path}:{number}"
        try:
            value = parse_nested(line)
        except ValueError as error:
            raise UserError(f"{where} is not valid JSON ({error}): write one object on each line") from error
        yield where, _cells(value, where)


def _json(path: Path, text: str) -> Rows:
    try:
        whole = parse_nested(text)
    except ValueError as error:
        if text.lstrip().startswith("["):
            raise UserError(f"{path} is not valid JSON: {error}") from error
        yield from _json_lines(path, text)  # pandas and datasets save JSONL under this suffix
        return
    for number, value in enumerate(whole if isinstance(whole, list) else [whole], start=1):
        where = f"{path}, entry {number}"
        yield where, _cells(value, where)


def _delimiter(header: str) -> str | None:
    for delimiter in ",;\t|":
        with contextlib.suppress(csv.Error):
            names = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
            if any(_column(name) in PROMPT_COLUMNS for name in names):
                return delimiter
    return None


def _csv(path: Path, text: str) -> Rows:
    lines = _lines(text)
    line, header = next(((n, found) for n, found in lines if not found.startswith("sep=")), (0, ""))  # Excel's hint
    delimiter = "\t" if path.suffix.lower() == ".tsv" and "\t" not in header else _delimiter(header)
    if delimiter is None or _delimiter(header) is None:
        raise UserError(
            f"{path} has no `prompt` column in its first line: begin with a header, or name a file of plain lines .txt"
        )
    rows = csv_rows(io.StringIO(text).readlines(), line - 1, delimiter)
    columns: list[str] = []
    for number, row in rows:
        where = f"{path}:{number}"
        if isinstance(row, csv.Error):
            raise UserError(f"{where} is not valid CSV ({row}): close its quotes, and double those within")
        if not columns:
            columns = [_column(name) for name in row]
        elif any(cell.strip() for cell in row[len(columns) :]):
            raise UserError(f"{where} has more cells than the header: put a text with {delimiter!r} in quotes")
        elif any(cell.strip() for cell in row):
            yield where, [(column, cell) for column, cell in zip(columns, row) if cell.strip()]


READERS = {".jsonl": _json_lines, ".ndjson": _json_lines, ".json": _json, ".csv": _csv, ".tsv": _csv}


def read_rows(path: Path, encoding: str | None) -> Rows:
    return READERS.get(path.suffix.lower(), _plain)(path, read_text(path, MAX_BYTES, encoding, NAME_THE_ENCODING))
