"""Pairing each picture or video of a folder or an archive with the files and rows that may hold its caption."""

import collections
import functools
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from ..console import warn
from ..errors import UserError
from ..media import images
from .captions import CAPTION_SUFFIXES, MASK_ENDINGS, CaptionRules, Sample, text_suffix
from .members import MEDIA_SUFFIXES, TAR, Member, Skip, is_litter, plain_name, suffix, without_fields
from .table_match import anchor, match_rows, row_mark
from .tables import TABLES, Row, read_table

MAIN_FIELDS = ("image", "img", "video")  # of a WebDataset sample that has several pictures
ARCHIVE_SUFFIX = re.compile(rf"{TAR.pattern}|\.(zip|parquet)$", re.IGNORECASE)


def _normalised(name: str) -> str:
    return plain_name(name).lower()


class Finder:
    """A file lookup that ignores case and Unicode form. It lists a folder once, and only if the exact path fails."""

    def __init__(self) -> None:
        self._entries = functools.cache(self._list)

    @staticmethod
    def _list(folder: str) -> dict[str, list[str]]:
        """Maps each normalised name to its entries. Pictures are also under their stem plus "/", which no name has."""
        entries: dict[str, list[str]] = {}
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            entries.setdefault(_normalised(name), []).append(name)
            if suffix(name) in images.SUFFIXES:
                entries.setdefault(posixpath.splitext(_normalised(name))[0] + "/", []).append(name)
        return entries

    def _within(self, folder: str, name: str, any_suffix: bool = False) -> str:
        """Returns the path of the one entry of `folder` that fits `name`, or else the path as it was written."""
        written = os.path.join(folder, name)
        if os.path.exists(written):
            return written
        key = posixpath.splitext(_normalised(name))[0] + "/" if any_suffix else _normalised(name)
        found = self._entries(folder).get(key, [])
        return os.path.join(folder, found[0]) if len(found) == 1 else written

    def find(self, root: str, name: str, any_suffix: bool = False) -> Member | None:
        *folders, base = name.split("/")
        folder = functools.reduce(self._within, folders, "/" if posixpath.isabs(name) else root)
        path = self._within(folder, base, any_suffix)
        if not os.path.isfile(path):
            return None
        found = os.stat(path)
        return Member(path, path, 0, found.st_size, found.st_mtime_ns)


def is_table(name: str) -> bool:
    return posixpath.basename(name).lower() in TABLES


def table_rows(table: Member, rules: CaptionRules, skips: list[Skip], exists: Callable[[str], bool]) -> list[Row]:
    """Returns the rows of a table within a source. A bad table only warns: its pictures may have other captions."""
    try:
        rows = read_table(table, rules.fields, rules.encoding, skips, rules.reference_field)
        return anchor(rows, [rows[0].folder], exists)
    except UserError:
        raise
    except ValueError as error:
        warn(f"cannot use {table.name}: {error}")
        skips.append(Skip(table.name, "unusable metadata", str(error)))
        return []


def source_label(root: str) -> str:
    """Returns a folder's or archive's name without its path and archive suffix."""
    return ARCHIVE_SUFFIX.sub("", plain_name(posixpath.basename(root))) if root else ""


def make_keys_unique(samples: Iterable[Sample]) -> None:
    keys = collections.Counter[str]()
    for sample in samples:
        keys[sample.key] += 1
        sample.key += f"~{keys[sample.key]}" if keys[sample.key] > 1 else ""


def _take_row(sample: Sample, row: Row, root: str, members: Mapping[str, Member], finder: Finder) -> None:
    """Gives a sample its row's caption and reference, whose path is relative to the same folder as the row's own.

    members: the files of an archive, whose rows can't name anything outside it.
    """
    sample.listed_caption = row.caption
    if row.reference:
        name = row._replace(path=row.reference).name
        on_disk = os.path.isdir(root) or os.path.isabs(row.folder)
        sample.reference = finder.find(root, name) if on_disk else members.get(name.lower())


def _find_references(samples: Sequence[Sample], folder: str, root: str) -> None:
    """Gives each sample the picture of its name in `folder`.

    The name is also tried without its first folder, in an archive, and in a source that has the references within it.
    """
    finder, in_archive, inside = Finder(), not os.path.isdir(root), Path(folder).resolve()
    has_top = in_archive or inside.is_relative_to(Path(root).resolve())
    for sample in samples:
        name = sample.media.name
        if has_top and not in_archive and Path(root, name).parent.resolve().is_relative_to(inside):
            sample.is_reference = True
            continue
        sample.reference = finder.find(folder, name, any_suffix=True)
        if has_top and not sample.reference and "/" in name and not os.path.isdir(f"{folder}/{name.split('/')[0]}"):
            sample.reference = finder.find(folder, name.partition("/")[2], any_suffix=True)


def _find_masks(samples: Sequence[Sample], root: str) -> None:
    finder = Finder()
    for sample in samples:
        stem = posixpath.splitext(sample.media.name)[0]
        found = (finder.find(root, f"{stem}{ending}.png", any_suffix=True) for ending in MASK_ENDINGS)
        sample.reference = next(filter(None, found), None)


def apply_table(samples: Sequence[Sample], rules: CaptionRules, root: str) -> None:
    """Applies --captions, which overrides other captions. Unmatched rows are no skips: they may be another source's."""
    if not rules.table:
        return
    names = [sample.media.name for sample in samples]
    rows = rules.table.rows_near(names)
    if not os.path.isdir(root):  # rows were anchored against folders only, not archives
        rows = [row._replace(anchored=False) for row in rows]
    matched, _ = match_rows(rows, names, root)
    finder = Finder()
    for sample in samples:
        if row := matched.get(sample.media.name):
            _take_row(sample, row, root, {}, finder)
            sample.row = row_mark(row)


def pair(
    archives: Iterable[list[Member]], rules: CaptionRules, listed: Sequence[Row] = (), root: str = ""
) -> tuple[list[Sample], list[Skip]]:
    """Returns the samples, in their media's order and with unique keys, and a skip for each member that is in none.

    listed: rows of tables that are not among the members. root: the path of the folder or the archive.
    """
    parts = [_pair_archive(members, rules, list(listed), root) for members in archives]
    samples = [sample for found, _ in parts for sample in found]
    make_keys_unique(samples)
    apply_table(samples, rules, root)
    if rules.references:
        _find_references(samples, str(rules.references), root)
    named = {sample.reference[1:3] for sample in samples if sample.reference}
    for sample in samples if rules.reference_field else ():
        sample.is_reference = sample.media[1:3] in named
    if rules.masks:
        _find_masks(samples, root)
    skips = [skip for _, skips in parts for skip in skips]
    if rules.template and TAR.search(root) and not os.path.isdir(root):  # it would make a sample of each mask
        others = _other_pictures(samples)
        skips += [Skip(sample.media.name, "no caption", "another picture of its sample") for sample in others.values()]
        samples = [sample for sample in samples if sample.key not in others]
    return samples, skips


def _sidecar_for(sidecars: list[Member], owners: list[str], turn: int) -> list[Member]:
    """Returns which of the like-named `sidecars` belongs to `owners[turn]`. owners: the files they could describe."""
    if len(sidecars) == len(owners):  # a name that a tar repeats: the n-th goes with the n-th
        return [sidecars[turn]]
    if len(owners) == 1 or (len(sidecars) == 1 and len(owners) < 32 and len(set(owners)) == len(owners)):
        return sidecars[-1:]  # a caption that was replaced, or one shared by a.jpg and a.png
    return []  # a guess could give a picture another's caption


def _pair_by_name(media: list[Member], sidecars: dict[str, list[Member]]) -> list[Sample]:
    """Pairs media with sidecars by name: a.jpg gets a.jpg.txt, named after the file, and a.txt, after its stem."""
    owners: dict[str, list[str]] = collections.defaultdict(list)
    turns = []
    for member in media:
        starts = dict.fromkeys((member.name, posixpath.splitext(member.name)[0]))
        turns.append({start: len(owners[start]) for start in starts})
        for start in starts:
            owners[start].append(member.name)
    samples = []
    for member, turn in zip(media, turns):
        found = []
        for start, kind in itertools.product(turn, CAPTION_SUFFIXES):
            near = sidecars.get(f"{start}.{kind}".lower(), [])
            near = [m for m in near if m.name.startswith(start)] or near  # the same letter case wins
            found += _sidecar_for(near, owners[start], turn[start])
        samples.append(Sample(posixpath.splitext(member.name)[0], member, tuple(found), None))
    return samples


def _main_picture(key: str, samples: list[Sample]) -> Sample | None:
    """Returns the main one of the pictures that share a WebDataset key, such as 0.image.jpg and 0.mask.png."""
    plain = [sample for sample in samples if sample.key == key]
    named = [sample for sample in samples if suffix(sample.key) in MAIN_FIELDS]
    found = plain or named or samples
    return found[0] if len(found) == 1 else None


def _group_by_key(samples: list[Sample]) -> dict[str, list[Sample]]:
    groups = collections.defaultdict(list)
    for sample in samples:
        groups[without_fields(sample.media.name)].append(sample)
    return groups


def _other_pictures(samples: list[Sample]) -> dict[str, Sample]:
    """Returns, by key, the uncaptioned pictures that are only a further field of a sample, such as 0.mask.png."""
    others = {}
    for key, group in _group_by_key(samples).items():
        main = _main_picture(key, group)
        for sample in group if main else ():
            is_field = posixpath.splitext(sample.media.name)[0] != key
            if sample is not main and is_field and not (sample.sidecars or sample.listed_caption):
                others[sample.key] = sample
    return others


def _add_fields(samples: list[Sample], spare: list[Member], rules: CaptionRules) -> None:
    """Attaches spare sidecars as WebDataset would: 0.txt, 0.caption.txt and 0.meta.json belong to 0.image.jpg."""
    groups = _group_by_key(samples)
    fields = collections.defaultdict(list)
    for member in spare:
        fields[without_fields(member.name)].append(member)
    for key, members in fields.items():
        main = _main_picture(key, groups[key])
        if main is None or len({member.name for member in members}) < len(members):
            continue
        has_text = any(text_suffix(sidecar.name) != "json" for sidecar in main.sidecars)
        if has_text and not rules.chosen:
            continue
        texts = [m for m in members if rules.names_field(m.name) or posixpath.splitext(m.name)[0] == key]
        texts += [m for m in members if text_suffix(m.name) == "json" and m not in texts]
        if texts and not main.sidecars:
            main.key = key
        main.sidecars += tuple(sorted(texts, key=lambda member: text_suffix(member.name) == "json"))


def _pair_archive(
    members: list[Member], rules: CaptionRules, rows: list[Row], root: str
) -> tuple[list[Sample], list[Skip]]:
    skips: list[Skip] = []
    media: list[Member] = []
    sidecars: dict[str, list[Member]] = collections.defaultdict(list)
    for member in members:
        member = member._replace(name=plain_name(member.name))
        kind = suffix(member.name)
        if is_litter(member.name):
            continue
        if is_table(member.name):
            rows += table_rows(member, rules, skips, {plain_name(each.name) for each in members}.__contains__)
        elif kind in MEDIA_SUFFIXES or not kind:  # no extension: the content decides
            media.append(member)
        elif text_suffix(member.name) in CAPTION_SUFFIXES or rules.names_field(member.name):
            sidecars[member.name.lower()].append(member)
        else:
            skips.append(Skip(member.name, "unknown file type"))

    samples = _pair_by_name(media, sidecars)

    def spare() -> list[Member]:
        used = {sidecar for sample in samples for sidecar in sample.sidecars}
        return [member for near in sidecars.values() for member in near if member not in used]

    if unclaimed := spare():
        _add_fields(samples, unclaimed, rules)
    matched, unmatched = match_rows(rows, (member.name for member in media), root)
    label = source_label(root)
    by_name = {member.name.lower(): member for member in media}
    finder = Finder()
    for sample in samples:
        if row := matched.get(sample.media.name):
            _take_row(sample, row, root, by_name, finder)
        if "/" not in sample.media.name:
            sample.label = label
    return samples, skips + [Skip(member.name, "no picture") for member in spare()] + unmatched
