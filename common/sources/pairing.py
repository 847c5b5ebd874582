"""Pairing each picture or video of a folder or an archive with the files and rows that may hold its caption."""

import collections
import functools
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from ..console import warn
from ..errors import UserError
from ..media import images
from .captions import CAPTION_SUFFIXES, CaptionRules, Sample, text_suffix
from .members import MEDIA_SUFFIXES, TAR, Member, Skip, is_litter, plain_name, suffix, without_fields
from .table_match import anchor, match_rows, row_mark
from .tables import TABLES, Row, read_table

MAIN_FIELDS = ("image", "img", "video")  # of a WebDataset sample that has several pictures
ARCHIVE_SUFFIX = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2|txz|zip|parquet)$", re.IGNORECASE)


def _spelling(name: str) -> str:
    return plain_name(name).lower()


class Finder:
    """It lists a folder once, and only if a path's own spelling is not there."""

    def __init__(self) -> None:
        self._entries = functools.cache(self._list)

    @staticmethod
    def _list(folder: str) -> dict[str, list[str]]:
        """By spelling, and pictures also by their stem followed by a slash, which no name has."""
        entries: dict[str, list[str]] = {}
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            entries.setdefault(_spelling(name), []).append(name)
            if suffix(name) in images.SUFFIXES:
                entries.setdefault(posixpath.splitext(_spelling(name))[0] + "/", []).append(name)
        return entries

    def _within(self, folder: str, name: str, any_suffix: bool = False) -> str:
        """The path as it was written, if none or several fit."""
        written = os.path.join(folder, name)
        if os.path.exists(written):
            return written
        key = posixpath.splitext(_spelling(name))[0] + "/" if any_suffix else _spelling(name)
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
    """Of a table within a source, whose pictures may have captions of their own if it fails."""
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
    return ARCHIVE_SUFFIX.sub("", plain_name(posixpath.basename(root))) if root else ""


def make_keys_unique(samples: Iterable[Sample]) -> None:
    keys = collections.Counter[str]()
    for sample in samples:
        keys[sample.key] += 1
        sample.key += f"~{keys[sample.key]}" if keys[sample.key] > 1 else ""


def _take_row(sample: Sample, row: Row, root: str, members: Mapping[str, Member], finder: Finder) -> None:
    """A reference's path starts where the row's own does. members: an archive's, whose rows name nothing outside."""
    sample.listed_caption = row.caption
    if row.reference:
        name = row._replace(path=row.reference).name
        on_disk = os.path.isdir(root) or os.path.isabs(row.folder)
        sample.reference = finder.find(root, name) if on_disk else members.get(name.lower())


def _find_references(samples: Sequence[Sample], folder: str, in_archive: bool) -> None:
    """An archive often holds the results' folder itself, whose name the references' doesn't share."""
    finder = Finder()
    for sample in samples:
        name = sample.media.name
        sample.reference = finder.find(folder, name, any_suffix=True)
        if in_archive and not sample.reference and "/" in name and not os.path.isdir(f"{folder}/{name.split('/')[0]}"):
            sample.reference = finder.find(folder, name.partition("/")[2], any_suffix=True)


def apply_table(samples: Sequence[Sample], rules: CaptionRules, root: str) -> None:
    """--captions wins over all else. Its other rows may be another source's, so they are no skips here."""
    if not rules.table:
        return
    names = [sample.media.name for sample in samples]
    rows = rules.table.rows_near(names)
    if not os.path.isdir(root):  # only folders were looked at for where the paths start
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
    """Samples in the order of their media, with unique keys. Every member that is part of none is in the skips.

    listed: rows of tables that are not among the members. root: the path of the folder or the archive.
    """
    parts = [_pair_archive(members, rules, list(listed), root) for members in archives]
    samples = [sample for found, _ in parts for sample in found]
    make_keys_unique(samples)
    apply_table(samples, rules, root)
    if rules.references:
        _find_references(samples, str(rules.references), in_archive=not os.path.isdir(root))
    skips = [skip for _, skips in parts for skip in skips]
    if rules.template and TAR.search(root):  # it would make a sample of each mask
        others = _other_pictures(samples)
        skips += [Skip(sample.media.name, "no caption", "another picture of its sample") for sample in others.values()]
        samples = [sample for sample in samples if sample.key not in others]
    return samples, skips


def _match(sidecars: list[Member], owners: list[str], turn: int) -> list[Member]:
    """Which of the like-named `sidecars` belongs to `owners[turn]`, of the files that they could describe."""
    if len(sidecars) == len(owners):  # a name that a tar repeats: the n-th goes with the n-th
        return [sidecars[turn]]
    if len(owners) == 1 or (len(sidecars) == 1 and len(owners) < 32 and len(set(owners)) == len(owners)):
        return sidecars[-1:]  # a caption that was replaced, or one shared by a.jpg and a.png
    return []  # a guess could give a picture another's caption


def _by_name(media: list[Member], sidecars: dict[str, list[Member]]) -> list[Sample]:
    """a.jpg with a.jpg.txt, which is named after the file, and with a.txt, which is named after its stem."""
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
            found += _match(near, owners[start], turn[start])
        samples.append(Sample(posixpath.splitext(member.name)[0], member, tuple(found), None))
    return samples


def _main_picture(key: str, samples: list[Sample]) -> Sample | None:
    """Of those that WebDataset would give one key, such as 0.image.jpg and 0.mask.png."""
    plain = [sample for sample in samples if sample.key == key]
    named = [sample for sample in samples if suffix(sample.key) in MAIN_FIELDS]
    found = plain or named or samples
    return found[0] if len(found) == 1 else None


def _by_sample(samples: list[Sample]) -> dict[str, list[Sample]]:
    groups = collections.defaultdict(list)
    for sample in samples:
        groups[without_fields(sample.media.name)].append(sample)
    return groups


def _other_pictures(samples: list[Sample]) -> dict[str, Sample]:
    """By their keys: those without a caption of their own that are a further field, such as 0.mask.png."""
    others = {}
    for key, group in _by_sample(samples).items():
        main = _main_picture(key, group)
        for sample in group if main else ():
            is_field = posixpath.splitext(sample.media.name)[0] != key
            if sample is not main and is_field and not (sample.sidecars or sample.listed_caption):
                others[sample.key] = sample
    return others


def _add_fields(samples: list[Sample], spare: list[Member], rules: CaptionRules) -> None:
    """To WebDataset, 0.image.jpg, 0.txt, 0.caption.txt and 0.meta.json are fields of the sample 0."""
    groups = _by_sample(samples)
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

    samples = _by_name(media, sidecars)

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
