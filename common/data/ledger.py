"""The folder that prep fills: what is done, what is stale, and what was skipped."""

import collections
import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..console import log
from ..errors import UserError, differences
from ..files import atomic, read_json, sweep, write_json
from ..models.settings import upgrade
from .members import Skip
from .shards import Shard, ShardWriter
from .sources import SourceShard


@dataclass
class Report:
    """What became of one source shard."""

    source: str
    fingerprint: str
    samples: int = 0
    truncated: int = 0
    unknown: int = 0
    skipped: list[Skip] = field(default_factory=list)


class Cache:
    def __init__(self, out: Path, settings: dict[str, Any]) -> None:
        self.out, self.settings = out, settings

    def shard_path(self, index: int) -> Path:
        return self.out / f"shard_{index:04d}.npz"

    def _report_path(self, index: int) -> Path:
        return self.out / "reports" / f"shard_{index:04d}.json"

    def _report(self, index: int) -> Report | None:
        path = self._report_path(index)
        return Report(**read_json(path)) if path.exists() else None

    def _check_settings(self, found: dict[str, Any]) -> None:
        if changed := differences(upgrade(found), upgrade(self.settings)):
            raise UserError(f"{self.out} was made with other settings ({changed}): restore them, or use another --out")

    def pending(self, sources: Sequence[SourceShard], wanted: range) -> list[int]:
        """Which of `wanted` are missing or out of date. Refuses a folder that holds other work."""
        finished = set()
        for path in sorted(self.out.glob("shard_*.npz")):
            meta = Shard(path).meta
            if not meta:
                raise UserError(f"{path} does not record its settings, so it can't be continued: use another --out")
            self._check_settings(meta["settings"])
            index = meta["index"]
            if index >= len(sources):
                raise UserError(
                    f"{path} came from {meta['source']}, which is not in --src: delete it, or use another --out"
                )
            if meta["fingerprint"] == sources[index].fingerprint:
                finished.add(index)
            elif meta["source"] != sources[index].name:
                raise UserError(f"{path} came from {meta['source']}, not {sources[index].name}: use another --out")
            elif index in wanted:
                log(f"{sources[index].name} has changed, so {path.name} is made again")
            else:
                log(f"{path.name} is out of date and outside --start/--end: run its range again")

        def done(index: int) -> bool:
            report = self._report(index)
            current = report is not None and report.fingerprint == sources[index].fingerprint
            return report is not None and current and (index in finished or not report.samples)

        return [index for index in wanted if not done(index)]

    def _claim(self) -> None:
        """The first writer fixes the folder's settings, so that jobs that start together can't mix them."""
        path = self.out / "settings.json"
        if not path.exists():
            with atomic(self.out / ".settings") as draft:
                draft.write_text(json.dumps(self.settings, indent=1))
                with contextlib.suppress(OSError):  # another job was first, or the file system has no links
                    os.link(draft, path)
            (self.out / ".settings").unlink(missing_ok=True)
        if path.exists():
            self._check_settings(read_json(path))

    def begin(self, index: int) -> ShardWriter:
        self.out.mkdir(parents=True, exist_ok=True)
        sweep(self.shard_path(index))
        return ShardWriter(self.shard_path(index))

    def finish(self, index: int, writer: ShardWriter, report: Report) -> None:
        # The report goes first: a shard counts as done only when both match the source.
        if report.samples:
            self._claim()
        write_json(self._report_path(index), asdict(report))
        if report.samples:
            meta = {
                "settings": self.settings,
                "index": index,
                "source": report.source,
                "fingerprint": report.fingerprint,
            }
            writer.close(meta)
        else:
            writer.path.unlink(missing_ok=True)

    def _list_skips(self, listing: Path, sources: int) -> dict[int, Report]:
        reports = {index: report for index in range(sources) if (report := self._report(index))}
        with atomic(listing) as draft, open(draft, "w", encoding="utf-8", errors="backslashreplace") as file:
            for report in reports.values():
                for skip in report.skipped:
                    line = {"source": report.source, **Skip(*skip)._asdict()}
                    print(json.dumps(line, ensure_ascii=False), file=file)
        if any(self._report_path(index).exists() for index in range(sources) if index not in reports):
            return self._list_skips(listing, sources)  # this list may have replaced another job's newer one
        return reports

    def summarise(self, wanted: range, sources: int) -> None:
        """Prints the totals of `wanted`, lists all the folder's skips by name, and fails if nothing came out."""
        reasons, totals = collections.Counter[str](), collections.Counter[str]()
        for index, report in self._list_skips(listing := self.out / "skipped.jsonl", sources).items():
            if index in wanted:
                reasons.update(skip[1] for skip in report.skipped)
                totals.update(samples=report.samples, truncated=report.truncated, unknown=report.unknown)
        skipped = ", ".join(f"{n} {reason}" for reason, n in reasons.most_common())
        if not totals["samples"]:
            for index in wanted:  # the next run will have other flags, and must look at these sources again
                self._report_path(index).unlink(missing_ok=True)
            raise UserError(f"no usable samples ({skipped or 'the sources are empty'}): see {listing}")
        log(f"{totals['samples']:,} samples in {self.out}")
        log(f"captions: {totals['truncated']:,} truncated, {totals['unknown']:,} with unknown tokens")
        log(f"skipped: {skipped}; names in {listing}" if skipped else "skipped: nothing")
