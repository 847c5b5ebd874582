"""Tables of captions or prompts: CSV, JSONL, JSON or parquet. A bad row yields its error and spoils no other row."""

import contextlib
import csv
import io
import itertools
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..console import log
from ..defaults import CAPTION_FIELDS
from ..errors import UserError, require
from ..files import MAX_TEXT_BYTES, NAME_THE_ENCODING, NotText, decode_text, parse_nested
from .members import Member, Skip, plain_name, suffix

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
KEY_FIELDS = ("__key__", "key", "image_url", "url", "name", "image_id", "id")  # these may not be file names
NAME_FIELDS = FILE_FIELDS + KEY_FIELDS

TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")  # those that are found without --captions
HEADER_WITHIN = 50  # lines; spreadsheets put titles or "sep=;" above it
COLUMNS_WITHIN = 1000  # rows
MISSING = {"nan", "NaN", "NA", "N/A", "#N/A", "<NA>", "NULL", "null", "None", "\\N"}  # how tools write an empty cell

Records = Iterator[tuple[int, Any]]  # a line's number, and its record or else the error that it gave


def column(name: object) -> str:
    """Normalises a column's name: 'File Name' -> 'file_name'."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _values(record: object, fields: Iterable[str]) -> Iterator[Any]:
    if isinstance(record, Mapping):
        values = {column(key): value for key, value in record.items()}
        yield from (values.get(column(field)) for field in fields)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def caption_of(record: object, fields: Iterable[str]) -> str | None:
    """Returns the text in the first of `fields` that has one. From a list it takes the first text."""
    texts = (entry for value in _values(record, fields) for entry in (value if isinstance(value, list) else [value]))
    return next(filter(_is_text, texts), None)


def name_fields(columns: Iterable[object]) -> tuple[str, ...]:
    """Chooses the fields that name files, once per table, so that a row without a name never falls back on its id."""
    found = {column(name) for name in columns}
    return FILE_FIELDS if found & {*FILE_FIELDS} else next(((key,) for key in KEY_FIELDS if key in found), ())


def name_of(record: object, fields: Iterable[str] = NAME_FIELDS) -> str | None:
    """Returns the file name in the first of `fields` that has one."""
    for value in _values(record, fields):
        value = value[0] if isinstance(value, list) and value else value
        value = value.get("path") if isinstance(value, dict) else value  # as Hugging Face datasets export a picture
        if _is_text(value) or type(value) is int:
            return str(value)
    return None


class Row(NamedTuple):
    path: str
    caption: str
    folder: str  # the folder that `path` is relative to
    shared: int  # how many leading folders all the table's paths have in common
    anchored: bool = False  # other rows of its table lead straight to their files, so this one must too
    reference: str | None = None  # the path of an edit's reference picture

    @property
    def name(self) -> str:
        return plain_name(posixpath.join(self.folder, self.path))


class Header(NamedTuple):
    place: int  # the index of its line
    delimiter: str
    names: list[str]


def json_lines(text: str, ignored: str = " \t\n") -> Records:
    """Yields the value on each line, without the `ignored` characters around it."""
    for number, line in enumerate(io.StringIO(text), start=1):
        if line.strip(ignored):
            try:
                yield number, parse_nested(line.strip(ignored))
            except ValueError as error:
                yield number, error


def _coco_records(whole: dict[str, Any]) -> Records:
    """Returns a record for each image of a COCO file, with the first of its captions."""
    annotations = [note for note in whole["annotations"] if isinstance(note, dict)]
    firsts = {str(note.get("image_id")): note for note in reversed(annotations)}
    images = (image for image in whole["images"] if isinstance(image, dict))
    return enumerate((firsts.get(str(image.get("id")), {}) | image for image in images), start=1)


def _json_records(text: str, fields: tuple[str, ...]) -> Records:
    """Parses JSON lines, a list of records, a COCO file, or an object that maps file names to captions or records."""
    try:
        whole = parse_nested(text)
    except ValueError:
        return json_lines(text, "[], \t\n")  # also the lines of a list that is broken somewhere
    if not isinstance(whole, dict):
        return enumerate(whole, start=1)
    if all(isinstance(whole.get(key), list) for key in ("images", "annotations")):
        return _coco_records(whole)
    if name_of(whole):
        return enumerate([whole], start=1)
    records = (
        {"file_name": name} | (value if isinstance(value, dict) else {fields[0]: value})
        for name, value in whole.items()
    )
    return enumerate(records, start=1)


def find_header(lines: Sequence[str], fits: Callable[[list[str]], bool], delimiters: str = ",;\t|") -> Header | None:
    """Returns the first of `lines` whose columns fit, with any of the delimiters."""
    for place, line in enumerate(lines):
        for delimiter in delimiters:
            with contextlib.suppress(csv.Error):
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                if fits(list(map(column, names))):
                    return Header(place, delimiter, names)
    return None


def _split_broken_row(line: str, delimiter: str) -> list[str]:
    """Splits a line that is not valid CSV. Quotes that don't enclose a whole cell are text, as in `"OPEN" in neon`."""
    between = re.escape(delimiter)
    cell = rf'{between} *(?:"((?:[^"]|"")*+)" *(?={between}|$)|([^{between}]*))'
    found = re.findall(cell, delimiter + line.rstrip("\n"))
    if delimiter != "\t" and any(plain.startswith('"') and plain.count('"') % 2 for _, plain in found):
        raise csv.Error("a quote is not closed")
    return [quoted.replace('""', '"') or plain for quoted, plain in found]


def _split_rows(lines: Sequence[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Yields each row from `lines[start]` on, or its error, with the number of its first line.

    A row that is valid CSV is read as the standard says, over as many lines as it has. Any other has one line.
    """
    while start < len(lines):
        following = (re.sub('" +$', '"', lines[place]) for place in range(start, len(lines)))
        reader = csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
            # Many tools write a TSV's quotes as text, and two of those would swallow the rows between them.
            is_ambiguous = delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells)
            problem = "opens a quote that spans lines with tabs, which may be rows: save the table as CSV"
            yield start + 1, csv.Error(problem) if is_ambiguous else cells
            start += reader.line_num
        except csv.Error:
            try:
                yield start + 1, _split_broken_row(lines[start], delimiter)
            except csv.Error as error:
                yield start + 1, csv.Error(f"is not valid CSV ({error}): close its quotes, and double those within")
            start += 1


def csv_records(lines: Sequence[str], header: Header) -> Records:
    """Yields the rows below a header that are not empty, each as a list of (column, cell)."""
    width, delimiter = len(header.names), header.delimiter
    for number, cells in _split_rows(lines, header.place + 1, delimiter):
        if isinstance(cells, csv.Error):
            yield number, cells
        elif any(cell.strip() for cell in cells[width:]):
            yield number, csv.Error(f"has more cells than the header: put a text with {delimiter!r} in quotes")
        elif any("\0" in cell for cell in cells):
            yield number, csv.Error("holds NUL bytes")
        elif any(cell.strip() for cell in cells):
            yield number, list(zip(header.names, cells))


def _csv(text: str) -> Records:
    lines = io.StringIO(text).readlines()
    header = find_header(lines[:HEADER_WITHIN], lambda names: len(names) > 1 and bool({*names} & {*NAME_FIELDS}))
    if header is None and any("\0" in line for line in lines[:HEADER_WITHIN]):
        raise ValueError("it holds NUL bytes: save it as UTF-8")
    if header is None:
        first = next((line.strip()[:100] for line in lines if line.strip()), "")
        raise ValueError(f"it begins {first!r}, and needs a header with a file_name column and a caption column")
    for number, cells in csv_records(lines, header):
        is_bad = isinstance(cells, csv.Error)
        yield number, cells if is_bad else {name: None if cell.strip() in MISSING else cell for name, cell in cells}


def parquet_rows(batch: Any) -> Iterator[Any]:
    """Yields the rows of a pyarrow batch as dicts, or the error for a row whose text is not UTF-8."""
    for row in range(len(batch)):
        try:
            yield batch.slice(row, 1).to_pylist()[0]
        except UnicodeDecodeError as error:
            yield error


def _parquet(data: bytes) -> Records:
    batches = require("pyarrow.parquet", "pyarrow").ParquetFile(io.BytesIO(data)).iter_batches(1024)
    return enumerate(itertools.chain.from_iterable(map(parquet_rows, batches)), start=1)


def _records(table: Member, fields: tuple[str, ...], encoding: str | None) -> Records:
    if table.size > MAX_TEXT_BYTES:
        raise ValueError(f"it is over the limit of {MAX_TEXT_BYTES >> 20} MiB")
    data = table.read()
    if data.startswith(b"PAR1"):
        return _parquet(data)
    try:
        text = decode_text(data, encoding)
    except NotText as error:  # fatal, or the table's pictures would get other captions in place of these
        raise UserError(f"cannot read {table.name}, because {error}: {NAME_THE_ENCODING}") from error
    is_json = suffix(table.name) == "jsonl" or re.match(r"\s*(\{|\[\s*\{)", text)
    return _json_records(text, fields) if is_json else _csv(text)


def _path(written: str) -> str:
    if written.strip().startswith(("file:", "http:", "https:")):
        written = urllib.parse.unquote(urllib.parse.urlparse(written.strip()).path)
    return plain_name(written)


def _shared_folders(paths: list[str]) -> int:
    return len(posixpath.commonprefix([path.split("/")[:-1] for path in paths]))


def read_table(
    table: Member, fields: tuple[str, ...], encoding: str | None, skips: list[Skip], reference_field: str | None = None
) -> list[Row]:
    """Returns a table's rows, and adds the bad ones to `skips`.

    A ValueError says why no row can be used, which a caller may survive. A UserError ends the job.
    """
    captions: dict[str, str] = {}
    references: dict[str, str] = {}
    records = _records(table, fields, encoding)
    first = list(itertools.islice(records, COLUMNS_WITHIN))
    columns = list(dict.fromkeys(name for _, record in first if isinstance(record, dict) for name in record))
    if not columns:
        example = f": line {first[0][0]} gives {first[0][1]}"[:200] if first else ""
        raise ValueError("it has no readable row" + example)
    found = f"its columns are {', '.join(columns)[:300]}"
    if reference_field and column(reference_field) not in map(column, columns):
        raise ValueError(f"it has no {reference_field} ({found}): give the right one as --reference-field")
    naming = tuple(field for field in name_fields(columns) if field != column(reference_field or ""))
    if not naming:
        raise ValueError(f"no row has a file name ({found}): call that column file_name")
    if naming[0] in KEY_FIELDS:
        log(f"{table.name} has no file_name column, so its files are known by `{naming[0]}`")
    for number, record in itertools.chain(first, records):
        where = f"{table.name}:{number}"
        name = name_of(record, naming)
        if name is None:
            detail = str(record) if isinstance(record, Exception) else "no file name"
            skips.append(Skip(where, "bad metadata line", detail))
            continue
        caption = caption_of(record, fields)
        if caption and captions.setdefault(_path(name), caption) != caption:
            skips.append(Skip(where, "bad metadata line", f"a second caption for {_path(name)}"))
        elif reference_field and (reference := name_of(record, [reference_field])):
            references[_path(name)] = _path(reference)
    if not captions:
        raise ValueError(f"no row has text in {' or '.join(fields)} ({found}): give the right one as --caption-field")
    folder = posixpath.dirname(table.name)
    shared = _shared_folders(list(captions))
    return [Row(path, caption, folder, shared, False, references.get(path)) for path, caption in captions.items()]
