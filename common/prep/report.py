"""The report on each source shard, and the summary of them all that prep prints at its end."""

import collections
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from ..console import log, warn
from ..data.shards import FROM_TEMPLATE, ROW_USED_TWICE, report_path
from ..errors import UserError
from ..files import NAME_THE_ENCODING, atomic, not_ours, read_json
from ..sources.members import (
    FROM_CLASS,
    FROM_FOLDER,
    LACKS_FIELD,
    NO_MASK,
    NOTES,
    OTHER_ASPECT,
    OTHER_ENCODING,
    OTHER_PICTURES,
    SECOND_CAPTION,
    Skip,
)
from ..sources.table_match import TableIndex

SKIPS_FILE = "skipped.jsonl"
NAMES_SHOWN = 10
WARNINGS = {
    OTHER_ENCODING: f"pictures are skipped for their caption's encoding: {NAME_THE_ENCODING}, and run again",
    LACKS_FIELD: "samples lack --caption-field, and have their text file's caption",
    SECOND_CAPTION: (
        "caption files are not used, since their pictures have another: "
        "--caption-field caption takes the .caption files, and --caption-field txt the .txt files"
    ),
    OTHER_PICTURES: "source shards have another column of pictures, which is not read: --image-column chooses",
    NO_MASK: "pictures have no mask, so all of each counts",
    "unusable mask": "pictures are skipped, since their mask is damaged, all black, or of another aspect",
    OTHER_ASPECT: "references have another aspect than their result, and are cropped to it",
}


@dataclass
class Report:
    source: str
    fingerprint: str
    samples: int = 0
    truncated: int = 0  # captions that were cut
    unknown: int = 0  # captions with unknown tokens
    skipped: list[Skip] = field(default_factory=list)
    longest: int = 0  # tokens of the longest caption that was cut
    notes: dict[str, list[str]] = field(default_factory=dict)  # a note's reason -> the files
    repeats: dict[str, int] = field(default_factory=dict)  # by folder
    rates: dict[str, int] = field(default_factory=dict)  # frames a second -> clips
    rows: list[int] = field(default_factory=list)  # the `row_mark` of each row of --captions that it used
    reading: dict[str, Any] | None = None  # the caption flags; None in a report from before they were recorded
    plain: bool = False  # its shard was there already, and does not say how it was made

    def add(self, skip: Skip) -> None:
        if skip.reason in NOTES:
            self.notes.setdefault(skip.reason, []).append(skip.name)
        else:
            self.skipped.append(skip)

    def add_clip(self, rate: float) -> None:
        key = f"{rate:.5g}"
        self.rates[key] = self.rates.get(key, 0) + 1

    @property
    def rate(self) -> float | None:
        """Returns the frame rate that most clips have."""
        return float(max(self.rates, key=self.rates.__getitem__)) if self.rates else None


def read_report(path: Path) -> Report | None:
    try:
        report = Report(**read_json(path))
    except (FileNotFoundError, UserError):  # a damaged one is made again, with its shard
        return None
    except TypeError:
        raise not_ours(path) from None
    report.skipped = [Skip(*skip) for skip in report.skipped]
    return report


class _Totals:
    def __init__(self) -> None:
        self.samples = self.truncated = self.unknown = self.longest = 0
        self.reasons = collections.Counter[str]()  # of skips and of notes
        self.names: dict[str, list[str]] = collections.defaultdict(list)  # the first few of each
        self.details: dict[str, str] = {}
        self.repeats: dict[str, int] = {}

    def add_skips(self, skips: Iterable[Skip]) -> None:
        for name, reason, detail in skips:
            self.reasons[reason] += 1
            self.details.setdefault(reason, detail)
            if len(self.names[reason]) < NAMES_SHOWN:
                self.names[reason].append(name)

    def add(self, report: Report) -> None:
        self.samples += report.samples
        self.truncated += report.truncated
        self.unknown += report.unknown
        self.longest = max(self.longest, report.longest)
        self.repeats |= report.repeats
        self.add_skips(report.skipped)
        self.add_skips(Skip(name, reason) for reason in NOTES for name in report.notes.get(reason, ()))

    def named(self, reason: str) -> str:
        more = self.reasons[reason] - len(self.names[reason])
        return ", ".join(dict.fromkeys(self.names[reason])) + (f" and {more:,} more, in reports/" if more else "")


def _write_skips(file: IO[str], source: str, skips: Iterable[Skip]) -> None:
    for skip in skips:
        if skip.reason not in NOTES or skip.reason == ROW_USED_TWICE:  # training looks for that one
            print(json.dumps({"source": source, **skip._asdict()}, ensure_ascii=False), file=file)


def _gather_reports(out: Path, wanted: range, sources: int, table: TableIndex | None) -> _Totals:
    """Adds up the reports of the `wanted` shards, and writes the skips of all the folder's shards to SKIPS_FILE."""
    totals = _Totals()
    missing = []
    uses = collections.Counter[int]()
    with atomic(out / SKIPS_FILE) as draft, open(draft, "w", encoding="utf-8", errors="backslashreplace") as file:
        for index in range(sources):
            report = read_report(report_path(out, index))
            if report is None:
                missing.append(index)
                continue
            _write_skips(file, report.source, report.skipped)
            uses.update(report.rows)
            if index in wanted:
                totals.add(report)
        if table:
            skips = [*table.bad_rows(), *table.misused_rows(uses, complete=not missing)]
            _write_skips(file, "--captions", skips)
            totals.add_skips(skips)
    if any(read_report(report_path(out, index)) for index in missing):
        return _gather_reports(out, wanted, sources, table)  # this list may have replaced another job's newer one
    return totals


def _cure(totals: _Totals) -> str:
    if "unusable metadata" in totals.reasons:
        return f"{totals.names['unusable metadata'][0]}: {totals.details['unusable metadata']}; "
    if OTHER_ENCODING in totals.reasons:
        return f"for each such caption, {NAME_THE_ENCODING}; "
    if "no reference" in totals.reasons:
        return "a reference has its result's name under --references, or its path in --reference-field; "
    return "give --caption TEMPLATE, --captions TABLE or --caption-field; " if "no caption" in totals.reasons else ""


def summarise(out: Path, wanted: range, sources: int, length: int | None, table: TableIndex | None) -> None:
    """Logs the totals and warnings, and fails if no sample was usable. length: the value of --t5-len."""
    totals = _gather_reports(out, wanted, sources, table)
    listing = out / SKIPS_FILE
    skipped = ", ".join(f"{n} {reason}" for reason, n in totals.reasons.most_common() if reason not in NOTES)
    if not totals.samples:
        for index in wanted:  # the next run will have other flags, and must look at these sources again
            report_path(out, index).unlink(missing_ok=True)
        raise UserError(f"no usable samples ({skipped or 'the sources are empty'}): {_cure(totals)}see {listing}")
    log(f"{totals.samples:,} samples in {out}")
    origin_words = {
        FROM_TEMPLATE: "from --caption",
        FROM_FOLDER: "from their folder's name",
        FROM_CLASS: "from their class",
    }
    origins = "".join(
        f", {totals.reasons[note]:,} {words}" for note, words in origin_words.items() if totals.reasons[note]
    )
    log(f"captions: {totals.truncated:,} truncated, {totals.unknown:,} with unknown tokens{origins}")
    if totals.repeats:
        folders = ", ".join(f"{folder} {count} times" for folder, count in list(totals.repeats.items())[:NAMES_SHOWN])
        tell = warn if len({*totals.repeats.values()}) > 1 else log  # unequal counts may be class numbers
        tell(f"{len(totals.repeats)} folders are repeated in training, unless you give --no-repeats here: {folders}")
    log(f"skipped: {skipped}; names in {listing}" if skipped else "skipped: nothing")
    if totals.longest:
        cure = f"--t5-len {totals.longest} fits them all; the shards keep whole captions, so train_dit.py takes it too"
        warn(f"{totals.truncated:,} of {totals.samples:,} captions are cut to {length} tokens: {cure}")
    for note, words in WARNINGS.items():
        if totals.reasons[note]:
            warn(f"{totals.reasons[note]:,} {words} ({totals.named(note)})")
    if totals.reasons[ROW_USED_TWICE]:  # known only once every archive has been opened
        problem = f"rows of --captions fit files of several sources ({totals.named(ROW_USED_TWICE)})"
        raise UserError(f"{problem}: begin each path with its folder's or archive's name, and run again")
