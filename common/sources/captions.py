"""A sample, and its caption: from a table, from a file beside it, or from its name."""

import gzip
import io
import posixpath
import re
import string
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..data.shards import FROM_TEMPLATE
from ..defaults import CAPTION_FIELDS
from ..files import NotText, decode_text, parse_nested, refuse_nul
from ..media.images import Unusable
from .members import FROM_CLASS, FROM_FOLDER, LACKS_FIELD, OTHER_ENCODING, SECOND_CAPTION, Member, Skip, suffix
from .table_match import TableIndex
from .tables import EDIT_FIELDS, caption_of

MAX_CAPTION_CHARS = 16_384
MAX_SIDECAR_BYTES = 1 << 20
CAPTION_SUFFIXES = ("txt", "caption", "json")
MASK_ENDINGS = (".mask", "_mask", "-mask", "-masklabel")  # of a mask's name, before its suffix
KOHYA_FOLDER = re.compile(r"([1-9][0-9]{0,2})_(.*[^\W\d_].*)")  # not 001_dog, 2024_holiday or 12_25


def text_suffix(name: str) -> str:
    """Returns a name's suffix without any .gz, since WebDataset may compress any field, as in 0.txt.gz."""
    return suffix(name.lower().removesuffix(".gz"))


@dataclass(frozen=True)
class CaptionRules:
    """The flags that decide how samples get their captions, repeats and references."""

    fields: tuple[str, ...] = CAPTION_FIELDS
    encoding: str | None = None
    template: str | None = None
    table: TableIndex | None = None
    repeats: bool = True  # whether a folder called 10_name means what it does to kohya's scripts
    image_column: str | None = None  # of a parquet file
    references: Path | None = None  # for editing pairs: a parallel folder
    reference_field: str | None = None  # or the column that has the references
    first_line: bool = False
    masks: bool = False  # whether a sample's `reference` is the mask beside it

    @property
    def chosen(self) -> bool:
        """Returns whether --caption-field chose the field."""
        return self.fields not in (CAPTION_FIELDS, EDIT_FIELDS)

    @property
    def pairs(self) -> bool:
        return bool(self.references or self.reference_field)

    def uses(self, placeholder: str) -> bool:
        return any(name == placeholder for _, name, _, _ in string.Formatter().parse(self.template or ""))

    def read_folder(self, folder: str) -> tuple[int | None, str]:
        """Splits a folder's name into repeats and label: '10_red fox' -> (10, 'red fox'); 'fox' -> (None, 'fox')."""
        match = self.repeats and KOHYA_FOLDER.fullmatch(folder)
        return (int(match[1]), match[2]) if match else (None, folder)

    def label_counts(self, label: str) -> bool:
        """Returns whether a folder's or source's name affects its samples. If not, it may be renamed freely."""
        return self.uses("folder") or bool(self.read_folder(label)[0])

    def reads_name(self, name: str) -> bool:
        """Returns whether a file's name or its folder's may become part of its caption."""
        return self.uses("name") or self.label_counts(posixpath.basename(posixpath.dirname(name)))

    def names_field(self, sidecar: str) -> bool:
        """Returns whether a sidecar is named after a caption field, as WebDataset's 0.recap and 0.recap.txt are."""
        name = sidecar.lower().removesuffix(".gz")
        return any(name.endswith((f".{field.lower()}", f".{field.lower()}.txt")) for field in self.fields)


class Caption(NamedTuple):
    text: str
    notes: list[Skip]


def _tidy(text: str) -> str:
    # JSON escapes can produce a NUL or a lone surrogate.
    text = text.encode(errors="replace").decode().replace("\0", " ")
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _own_text(text: str, rules: CaptionRules) -> str:
    return _tidy(text.strip().partition("\n")[0] if rules.first_line else text)


def _sidecar_bytes(sidecar: Member) -> bytes:
    data = sidecar.head(MAX_SIDECAR_BYTES + 1)
    if suffix(sidecar.name) == "gz" and len(data) <= MAX_SIDECAR_BYTES:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_SIDECAR_BYTES + 1)
    if len(data) > MAX_SIDECAR_BYTES:
        raise Unusable("too many bytes", f"{sidecar.name} is over {MAX_SIDECAR_BYTES:,}")
    return data


def _read_sidecar(sidecar: Member, rules: CaptionRules) -> str:
    data = _sidecar_bytes(sidecar)
    try:
        text = refuse_nul(decode_text(data, rules.encoding))
        if text_suffix(sidecar.name) == "json" and text.strip():
            text = caption_of(parse_nested(text), rules.fields) or ""
    except NotText as error:
        raise Unusable(OTHER_ENCODING, f"{sidecar.name}: {error}") from error
    except ValueError as error:
        raise Unusable("unreadable caption", f"{sidecar.name}: {error}") from error
    return _own_text(text, rules)


def _from_name(text: str) -> str:
    """Tidies a caption that was made of a file's or a folder's name, which on Linux need not be text."""
    if re.search("[\ud800-\udfff]", text):
        raise Unusable("unreadable caption", "its name is not valid UTF-8: rename it")
    return _tidy(text)


@dataclass(slots=True)
class Sample:
    """A picture or video, with the sidecar files and the table entry that may hold its caption."""

    key: str
    media: Member
    sidecars: tuple[Member, ...]
    listed_caption: str | None  # from a table
    label: str = ""  # used in place of the folder's name: a class, or the source's name if there is no folder
    row: int = 0  # the `row_mark` of its row in --captions
    reference: Member | None = None  # the picture before the edit or, with --masks, the mask
    class_name: str = ""  # from a parquet file's ClassLabel column
    is_reference: bool = False  # whether a table names it as another picture's reference

    @property
    def folder(self) -> str:
        return self.label or posixpath.basename(posixpath.dirname(self.media.name))

    def _own_caption(self, rules: CaptionRules) -> Caption:
        if listed := _own_text(self.listed_caption or "", rules):
            return Caption(listed, [])

        def lacks_field(sidecar: Member) -> bool:
            return rules.chosen and text_suffix(sidecar.name) != "json" and not rules.names_field(sidecar.name)

        ordered = sorted(self.sidecars, key=lacks_field)
        for place, sidecar in enumerate(ordered):
            if text := _read_sidecar(sidecar, rules):
                notes = [Skip(sidecar.name, LACKS_FIELD)] if lacks_field(sidecar) else []
                others = [] if rules.chosen else ordered[place + 1 :]
                unused = [each for each in others if each.size and text_suffix(each.name) != "json"]
                return Caption(text, notes + [Skip(each.name, SECOND_CAPTION) for each in unused])
        return Caption("", [])

    def read_caption(self, rules: CaptionRules) -> Caption:
        """Returns the caption from a table, a sidecar, the template or the folder's name, or raises Unusable."""
        text, notes = self._own_caption(rules)
        repeats, folder = rules.read_folder(self.folder)
        if rules.template and (not text or rules.uses("caption")):
            name = posixpath.splitext(posixpath.basename(self.media.name))[0]
            filled = _from_name(
                rules.template.format(
                    folder=folder, name=name, caption=text or self.class_name or (folder if repeats else "")
                )
            )
            text = filled if text or not rules.uses("caption") else filled.strip(" ,")
            notes.append(Skip(self.media.name, FROM_TEMPLATE))
        elif self.class_name and not text:
            text = _tidy(self.class_name)
            notes.append(Skip(self.media.name, FROM_CLASS))
        elif repeats and not text:
            text = _from_name(folder)
            notes.append(Skip(self.media.name, FROM_FOLDER))
        if not text:
            raise Unusable("no caption")
        if len(text) > MAX_CAPTION_CHARS:
            raise Unusable("caption too long", f"over {MAX_CAPTION_CHARS:,} characters")
        return Caption(text, notes)
