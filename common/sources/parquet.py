"""The samples of a parquet file that holds the pictures themselves, as Hugging Face datasets store them."""

import hashlib
import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ..errors import UserError, one_line, require
from ..files import NotText, decode_text
from .captions import CaptionRules, Sample
from .members import MEDIA_SUFFIXES, OTHER_ENCODING, OTHER_PICTURES, Member, Skip, plain_name, suffix
from .pairing import apply_table, make_keys_unique, source_label
from .tables import NAME_FIELDS, caption_of, column, name_fields, name_of, parquet_rows

MAIN_COLUMNS = ("image", "image_bytes", "img", "video", "jpg", "jpeg", "png", "webp", "mp4")
LABEL_COLUMNS = ("label", "labels", "class", "category", "fine_label")
ROWS_AT_ONCE = 16
BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow reads a row group's whole column


def _open(path: Path) -> Any:
    return require("pyarrow.parquet", "pyarrow").ParquetFile(path, buffer_size=BUFFER_BYTES, pre_buffer=False)


def _is_damage(error: Exception) -> bool:
    ours = isinstance(error, UserError | MemoryError)
    return not ours and not getattr(error, "errno", None)


def split_parquet(path: Path, rows: int) -> list[tuple[range | None, int]]:
    """Returns runs of row groups of at least `rows` rows, with their bytes. An unreadable file gives a run of None."""
    try:
        metadata = _open(path).metadata
    except Exception as error:
        if not _is_damage(error):
            raise
        return [(None, path.stat().st_size)]
    runs: list[tuple[range | None, int]] = []
    start = count = size = 0
    for number in range(metadata.num_row_groups):
        count += metadata.row_group(number).num_rows
        size += metadata.row_group(number).total_byte_size
        if count >= rows or number + 1 == metadata.num_row_groups:
            runs.append((range(start, number + 1), size))
            start = number + 1
            count = size = 0
    return runs


@dataclass
class _Columns:
    media: str
    others: list[str]  # further columns of pictures
    texts: list[str]  # columns that may hold the name or the caption
    label: str | None
    classes: list[str]
    reference: str | None


def _inner_names(kind: Any) -> list[str]:
    return [field.name for field in kind] if str(kind).startswith("struct") else []


def _main_column(likely: list[str], media: list[str], columns: list[str], name: str, asked: str | None) -> str:
    if not media:
        cure = "if it lists files, give their folder as --src and this file as --captions"
        raise UserError(f"{name} has no column of single pictures, only {', '.join(columns)[:300]}: {cure}")
    if asked:
        found = [each for each in media if column(each) == column(asked)]
    else:
        found = [each for each in media if column(each) in MAIN_COLUMNS] or likely
    if len(found) != 1:
        raise UserError(f"{name} may have its pictures in {' or '.join(media)}: give one of these as --image-column")
    return found[0]


def _choose_columns(schema: Any, name: str, rules: CaptionRules) -> _Columns:
    if rules.references:
        raise UserError(f"--references does not apply to {name}: give the references' column as --reference-field")
    wanted = {column(field) for field in (*rules.fields, *NAME_FIELDS)}
    captions = {column(field) for field in rules.fields}
    embedded = [field.name for field in schema if "bytes" in _inner_names(field.type)]
    raw = [field.name for field in schema if "binary" in str(field.type)[:12] and column(field.name) not in captions]
    media = embedded + raw
    reference = next((each for each in media if column(each) == column(rules.reference_field or "")), None)
    if rules.reference_field and not reference:
        raise UserError(f"{name} has pictures in {' and '.join(media)}: give one of these as --reference-field")
    embedded, raw = ([each for each in kind if each != reference] for kind in (embedded, raw))
    main = _main_column(embedded or raw, embedded + raw, schema.names, name, rules.image_column)
    texts = [
        field.name
        for field in schema
        if field.name not in media and wanted & {*map(column, [field.name, *_inner_names(field.type)])}
    ]
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    classes = {key: value["names"] for key, value in features.items() if isinstance(value, dict) and "names" in value}
    asked = [each for each in classes if rules.chosen and column(each) in captions]
    labels = asked + [each for each in schema.names if column(each) in LABEL_COLUMNS] + list(classes)
    texts = [each for each in texts if each not in classes]  # a class's number is no caption
    label = next(iter(labels), None)
    return _Columns(main, [each for each in embedded if each != main], texts, label, classes.get(label, []), reference)


def _label(value: object, classes: list[str]) -> str:
    if type(value) is int and classes:
        return classes[value] if 0 <= value < len(classes) else ""  # -1 marks a test set's hidden labels
    return str(value) if isinstance(value, str | int) else ""


def _caption(record: dict[str, Any], rules: CaptionRules) -> str | None:
    for key, value in record.items():
        if isinstance(value, bytes):
            record[key] = decode_text(value, rules.encoding)
    found = (caption_of(each, rules.fields) for each in (record, *record.values()))
    return next(filter(None, found), None)


def _records(file: Any, groups: range, columns: _Columns) -> Iterator[Any]:
    names = list(dict.fromkeys(filter(None, [columns.media, columns.reference, columns.label, *columns.texts])))
    for group in groups:
        for batch in file.iter_batches(ROWS_AT_ONCE, [group], names, use_threads=False):
            yield from parquet_rows(batch)


def _store(value: Any, name: str, spool: IO[bytes], folder: Path | None) -> Member | None:
    """Appends a cell's bytes to `spool`, or finds the file it names: datasets of local files may hold only paths."""
    data, path = (value.get("bytes"), value.get("path")) if isinstance(value, dict) else (value, None)
    if data:
        return Member(name, spool.name, spool.tell(), spool.write(data))
    if folder and path and (folder / path).is_file():
        return Member(name, str(folder / path), 0, (folder / path).stat().st_size)
    return None


def _media_name(value: Any, record: dict[str, Any], fallback: str) -> str:
    """Returns a picture's name, always with a suffix, so that a dot within a key is not taken for one."""
    path = value.get("path") if isinstance(value, dict) else None
    name = plain_name(path or name_of(record, name_fields(record)) or fallback)
    return name if suffix(name) in MEDIA_SUFFIXES else f"{name}.jpg"


def fingerprint(path: Path, groups: range | None) -> str:
    stat = path.stat()
    return hashlib.sha256(repr((stat.st_size, stat.st_mtime_ns, groups)).encode()).hexdigest()[:24]


def read_parquet(
    path: Path, name: str, groups: range | None, scratch: Path, rules: CaptionRules
) -> tuple[list[Sample], list[Skip]]:
    """Reads the samples of some row groups, or of all. Their pictures go to a file in `scratch`, a few at a time."""
    samples: list[Sample] = []
    skips: list[Skip] = []
    folder = None if name.startswith("hf://") else path.parent  # a downloaded file must not refer to local files
    stem = source_label(name)
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        with _open(path) as file, open(scratch / "pictures", "wb") as spool:
            columns = _choose_columns(file.schema_arrow, name, rules)
            skips += [Skip(other, OTHER_PICTURES) for other in columns.others]
            groups = range(file.num_row_groups) if groups is None else groups
            first = sum(file.metadata.row_group(number).num_rows for number in range(groups.start))
            for number, record in enumerate(_records(file, groups, columns), start=first):
                if isinstance(record, Exception):
                    skips.append(Skip(f"{name}:{number}", "unreadable caption", one_line(record)))
                    continue
                value = record.pop(columns.media)
                media_name = _media_name(value, record, f"{stem}-{number:06d}")
                media = _store(value, media_name, spool, folder)
                if media is None:
                    skips.append(Skip(media_name, "no picture", f"row {number} has none"))
                    continue
                reference = _store(record.pop(columns.reference, None), media_name, spool, folder)
                named = _label(record.get(columns.label or ""), columns.classes)
                label = named or ("" if "/" in media_name else stem)
                try:
                    caption = _caption(record, rules)
                except NotText as error:
                    skips.append(Skip(media_name, OTHER_ENCODING, f"row {number}: {error}"))
                    continue
                key, class_name = posixpath.splitext(media_name)[0], named if columns.classes else ""
                samples.append(Sample(key, media, (), caption, label, 0, reference, class_name))
    except Exception as error:  # pyarrow raises all kinds of things on damaged files
        if not _is_damage(error):
            raise
        skips.append(Skip(name, "damaged parquet", f"after {len(samples)} samples: {one_line(error)}"))
    require("pyarrow").default_memory_pool().release_unused()  # its pool would keep pages of 100 pictures each
    make_keys_unique(samples)
    apply_table(samples, rules, name)
    return samples, skips
