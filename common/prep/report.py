"""What became of one source shard."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.members import NOTES, Skip
from ..errors import UserError
from ..files import not_ours, read_json


@dataclass
class Report:
    source: str
    fingerprint: str
    samples: int = 0
    truncated: int = 0
    unknown: int = 0
    skipped: list[Skip] = field(default_factory=list)
    longest: int = 0  # tokens of the longest caption that was cut
    notes: dict[str, list[str]] = field(default_factory=dict)  # a note's reason -> the files
    repeats: dict[str, int] = field(default_factory=dict)  # by folder
    rates: dict[str, int] = field(default_factory=dict)  # frames a second -> clips
    rows: list[int] = field(default_factory=list)  # the marks of the rows of --captions that it used
    reading: dict[str, Any] | None = None  # the caption flags; None in a report that is older than they are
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
        """That of most clips."""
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
