"""Pairing each picture or video with its caption, in a folder or a tar."""

import collections
import csv
import io
import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..console import warn
from ..files import MAX_TEXT_BYTES, decode_text, parse_nested
from ..media import pictures, video
from ..media.pictures import Unusable
from .members import Member, Skip, is_litter, plain_name, suffix

MAX_CAPTION_CHARS = 16_384
MAX_SIDECAR_BYTES = 1 << 20
CAPTION_SUFFIXES = ("txt", "caption", "json")
CAPTION_FIELDS = ("caption", "text", "txt", "prompt")
NAME_FIELDS = ("file_name", "filename", "file", "image", "video", "path")
TABLES = ("metadata.jsonl", "metadata.csv")


def _field(record: Any, fields: tuple[str, ...]) -> str | None:
    """The first of `fields` that holds text, whatever its letter case. Of a list, the first entry."""
    if not isinstance(record, dict):
        return None
    values = {re.sub(r"[\s-]+", "_", str(key).strip().lower()): value for key, value in record.items()}
    for field in fields:
        value = values.get(re.sub(r"[\s-]+", "_", field.lower()))
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, str | int | float) and str(value).strip():
            return str(value)
    return None


@dataclass(slots=True)
class Sample:
    key: str
    media: Member
    sidecars: tuple[Member, ...]
    listed_caption: str | None  # from a metadata table

    def caption(self, fields: tuple[str, ...]) -> str:
        text = self.listed_caption or ""
        for sidecar in self.sidecars:
            if text.strip():
                break
            if sidecar.size > MAX_SIDECAR_BYTES:
                raise Unusable("too many bytes", f"{sidecar.name} is over {MAX_SIDECAR_BYTES:,}")
            try:
                text = decode_text(sidecar.read())
                if suffix(sidecar.name) == "json":
                    text = _field(parse_nested(text), fields) or ""
            except ValueError as error:
                raise Unusable("unreadable caption", f"{sidecar.name}: {error}") from error
        # JSON can spell a NUL, or half a surrogate pair.
        text = " ".join(text.encode(errors="replace").decode().replace("\0", " ").split())
        if not text:
            raise Unusable("no caption")
        if len(text) > MAX_CAPTION_CHARS:
            raise Unusable("caption too long", f"over {MAX_CAPTION_CHARS:,} characters")
        return text


def _table_rows(table: Member) -> Iterator[tuple[int, Any]]:
    """(line number, record); the record is None where a line is broken."""
    text = decode_text(table.read())
    if suffix(table.name) == "jsonl":
        for number, line in enumerate(text.split("\n"), start=1):
            try:
                yield from [(number, parse_nested(line))] if line.strip() else ()
            except ValueError:
                yield number, None
        return
    # The header is the first line with a file-name column; spreadsheets put titles or "sep=;" above it.
    lines = io.StringIO(text)
    for above, line in zip(range(1, 50), lines):
        for delimiter in ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if len(header) > 1 and _field(dict.fromkeys(header, "x"), NAME_FIELDS):
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
                for row in reader:
                    if any(cell.strip() for cell in row[len(header) :]):
                        yield above + reader.line_num, None  # an unquoted delimiter would cut the caption short
                    elif any(cell.strip() for cell in row):
                        yield above + reader.line_num, dict(zip(header, row))
                return
    raise ValueError(f"no header with one of the columns {', '.join(NAME_FIELDS)} and a caption column")


def read_table(table: Member, fields: tuple[str, ...], skips: list[Skip]) -> dict[str, str]:
    captions: dict[str, str] = {}
    try:
        if table.size > MAX_TEXT_BYTES:
            raise ValueError(f"it is over the limit of {MAX_TEXT_BYTES >> 20} MiB")
        for number, record in _table_rows(table):
            where, name = f"{table.name}:{number}", _field(record, NAME_FIELDS)
            if name is None:
                skips.append(Skip(where, "bad metadata line", "broken syntax, too many cells or no file name"))
            elif caption := _field(record, fields):
                name = plain_name(posixpath.join(posixpath.dirname(table.name), name.strip()))
                if captions.setdefault(name, caption) != caption:
                    skips.append(Skip(where, "bad metadata line", f"a second caption for {name}"))
        if not captions:
            raise ValueError(f"no row has a file name and one of {', '.join(fields)}; see --caption-field")
    except (ValueError, csv.Error) as error:
        warn(f"cannot use {table.name}: {error}")  # the pictures may have captions of their own
        skips.append(Skip(table.name, "unusable metadata", str(error)))
    return captions


def pair(
    archives: Iterable[list[Member]], fields: tuple[str, ...], listed: dict[str, str] | None = None
) -> tuple[list[Sample], list[Skip]]:
    """Samples in the order of their media, with unique keys. Every member that is part of none is in the skips.

    listed: captions from tables that are not among the members.
    """
    parts = [_pair_archive(members, fields, dict(listed or {})) for members in archives]
    samples, keys = [sample for found, _ in parts for sample in found], collections.Counter[str]()
    for sample in samples:
        keys[sample.key] += 1
        sample.key += f"~{keys[sample.key]}" if keys[sample.key] > 1 else ""
    return samples, [skip for _, skips in parts for skip in skips]


def _match(sidecars: list[Member], owners: list[str], turn: int) -> list[Member]:
    """Which of the like-named `sidecars` belongs to `owners[turn]`, of the files that they could describe."""
    if len(sidecars) == len(owners):  # a name that a tar repeats: the n-th goes with the n-th
        return [sidecars[turn]]
    if len(owners) == 1 or (len(sidecars) == 1 and len(owners) < 32 and len(set(owners)) == len(owners)):
        return sidecars[-1:]  # a caption that was replaced, or one shared by a.jpg and a.png
    return []  # a guess could give a picture another's caption


def _pair_archive(
    members: list[Member], fields: tuple[str, ...], listed: dict[str, str]
) -> tuple[list[Sample], list[Skip]]:
    skips: list[Skip] = []
    media: list[Member] = []
    sidecars: dict[str, list[Member]] = collections.defaultdict(list)
    for member in members:
        member = member._replace(name=plain_name(member.name))
        base, kind = posixpath.basename(member.name), suffix(member.name)
        if is_litter(member.name):
            continue
        if base.lower() in TABLES:
            listed |= read_table(member, fields, skips)
        elif kind in CAPTION_SUFFIXES:
            sidecars[f"{posixpath.splitext(member.name)[0]}.{kind}".lower()].append(member)
        elif kind in pictures.SUFFIXES or kind in video.SUFFIXES or not kind:  # no extension: the content decides
            media.append(member)
        else:
            skips.append(Skip(member.name, "unknown file type"))

    folded = {name.lower(): name for name in listed}
    owners: dict[str, list[str]] = collections.defaultdict(list)  # a.jpg.txt is named after a file, a.txt its stem
    turns = []
    for member in media:
        starts = dict.fromkeys((member.name, posixpath.splitext(member.name)[0]))
        turns.append({start: len(owners[start]) for start in starts})
        for start in starts:
            owners[start].append(member.name)
    samples, used = [], set[Member | str]()
    for member, turn in zip(media, turns):
        found = []
        for start, kind in itertools.product(turn, CAPTION_SUFFIXES):
            near = sidecars.get(f"{start}.{kind}".lower(), [])
            near = [m for m in near if m.name.startswith(start)] or near  # the same letter case wins
            found += _match(near, owners[start], turn[start])
        row = member.name if member.name in listed else folded.get(member.name.lower(), "")
        used.update(found, [row])
        samples.append(Sample(posixpath.splitext(member.name)[0], member, tuple(found), listed.get(row)))
    skips += [Skip(m.name, "no picture") for near in sidecars.values() for m in near if m not in used]
    return samples, skips + [Skip(name, "no picture", "listed in the metadata") for name in listed if name not in used]
