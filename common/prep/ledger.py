"""The folder that prep fills: what is done, what is stale, and what was skipped."""

import collections
import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..console import escape, log
from ..data.members import Skip
from ..data.open_files import readers
from ..data.shard_writer import ShardWriter
from ..data.shards import DamagedShard, is_sound, read_contents
from ..data.sources import SourceShard
from ..errors import UserError, differences
from ..files import atomic, read_json, write_json
from ..models.settings import upgrade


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
    """sources: how many there are, from which training tells that shards are missing. verify: read finished shards."""

    def __init__(self, out: Path, settings: dict[str, Any], sources: int = 0, verify: bool = False) -> None:
        self.out = out
        self.settings = settings
        self.sources = sources
        self.verify = verify

    def shard_path(self, index: int) -> Path:
        return self.out / f"shard_{index:04d}.npz"

    def _report_path(self, index: int) -> Path:
        return self.out / "reports" / f"shard_{index:04d}.json"

    def _report(self, index: int) -> Report | None:
        path = self._report_path(index)
        try:
            return Report(**read_json(path))
        except (FileNotFoundError, UserError):  # a damaged one is made again, with its shard
            return None

    def _check_settings(self, found: dict[str, Any]) -> None:
        if changed := differences(upgrade(found), upgrade(self.settings)):
            raise UserError(f"{self.out} was made with other settings ({changed}): restore them, or use another --out")

    def _meta(self, path: Path) -> dict[str, Any] | None:
        """None if the shard is to be made."""
        try:
            return read_contents(path, arrays=False)["meta"]
        except FileNotFoundError:
            return None
        except DamagedShard:
            if self.verify:
                return None
            raise

    def _is_finished(self, index: int, source: SourceShard, meta: dict[str, Any] | None) -> bool:
        report = self._report(index)
        if report is None or report.fingerprint != source.fingerprint:
            return False
        unreadable = {name for name, reason, *_ in report.skipped if reason == "unreadable"}
        if unreadable and source.can_read_any(unreadable):
            return False
        if not report.samples:
            return True
        meta = meta or {}
        return meta.get("fingerprint") == source.fingerprint and meta.get("samples", report.samples) == report.samples

    def is_needed(self, index: int, source: SourceShard) -> bool:
        """For one of `pending`, once it is claimed: another job may have made it since."""
        path = self.shard_path(index)
        if self.verify and path.exists() and not is_sound(path):
            print(escape(f"{path} is damaged, and is made again"), flush=True)  # from any rank
            return True
        meta = self._meta(path)
        if meta:
            self._check_settings(meta["settings"])
        return not self._is_finished(index, source, meta)

    def pending(self, sources: Sequence[SourceShard], wanted: range) -> list[int]:
        """Which of `wanted` are missing or out of date, or to be verified. Refuses a folder that holds other work."""
        paths = sorted(self.out.glob("shard_*.npz"))
        metas = {}
        for path, meta in zip(paths, readers().map(self._meta, paths)):
            if meta is None:
                continue
            if not meta:
                raise UserError(f"{path} does not record its settings, so it can't be continued: use another --out")
            self._check_settings(meta["settings"])
            index = meta["index"]
            if index >= len(sources):
                raise UserError(
                    f"{path} came from {meta['source']}, which is not in --src: delete it, or use another --out"
                )
            if meta["fingerprint"] == sources[index].fingerprint:
                metas[index] = meta
            elif meta["source"] != sources[index].name:
                raise UserError(f"{path} came from {meta['source']}, not {sources[index].name}: use another --out")
            elif index in wanted:
                log(f"{sources[index].name} has changed, so {path.name} is made again")
            else:
                log(f"{path.name} is out of date and outside --start/--end: run its range again")
        if self.verify:
            return list(wanted)
        return [index for index in wanted if not self._is_finished(index, sources[index], metas.get(index))]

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
                "sources": self.sources,
                "samples": report.samples,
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
