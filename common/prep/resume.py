"""The folder that prep fills: which shards are done, which are stale, and which another script wrote."""

import contextlib
import importlib.util
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..console import escape, log, warn
from ..data.index import why_misread
from ..data.open_files import readers
from ..data.shard_writer import ShardWriter
from ..data.shards import (
    CAPTION_RULES,
    DamagedShard,
    Shard,
    is_sound,
    read_contents,
    report_path,
    shard_number,
    shard_path,
)
from ..errors import UserError, differences
from ..files import check_own_lines, read_json, write_json
from ..media.images import PLUG_INS
from ..models.migrations import upgrade_spec
from ..models.spec import made_differently
from ..sources.find import FolderPart, SourceShard, Vacant
from ..sources.members import Skip
from ..sources.table_match import TableIndex
from .report import SKIPS_FILE, Report, read_report, summarise

# A plain shard is one that another script wrote, without metadata. It can't have been made with these settings.
NEVER_PLAIN = ("buckets", "dino", "template", "pairs", "first_frame", "masks", "mirror", "pad", "sizes")
SETTINGS_FILE = "settings.json"


def count_plain_rows(path: Path, settings: dict[str, Any], channels: int) -> int:
    """Counts the samples of a shard without metadata, and refuses it if its shapes don't fit these settings."""
    arrays = Shard(path).groups.get("", {})
    found = {name: array.shape[1:] for name, array in arrays.items() if name in ("latents", "t5_ids", "clip_ids")}
    side = settings["size"] // settings["spatial"]
    wanted = {"latents": (channels, side, side), "t5_ids": (settings["t5_len"],)}
    if settings["clip"]:
        wanted["clip_ids"] = (settings["clip_len"],)
    unfit = [f"it has no {name}" for name in NEVER_PLAIN if settings.get(name)]
    unfit += ["it has no clips"] * (settings["frames"] > 1)
    if problem := "; ".join(filter(None, [differences(found, wanted), *unfit])):
        raise UserError(
            f"{path} was made with other settings ({problem}): give the flags that match it, or another --out"
        )
    return arrays["latents"].shape[0]


def check_plain_rows(path: Path, rows: int, source: SourceShard) -> None:
    """Checks a plain shard's size against its source: another script may split a folder differently, unlike a tar."""
    if not isinstance(source, FolderPart):
        return
    files = len(source.listing[0])
    problem = f"{path} has {rows} samples, and source shard {source.name} has {files}"
    if rows > files:
        raise UserError(f"{problem}: give the --shard-size that it was made with")
    if rows < files:
        warn(f"{problem}: unless the others were unusable, delete reports/ and give the --shard-size that made it")


def _is_worth_another_try(report: Report, source: SourceShard) -> bool:
    """Returns whether skipped files may work now, since a plug-in was installed or they have become readable."""
    reasons = {skip.reason for skip in report.skipped}
    if any(f"needs {package}" in reasons and importlib.util.find_spec(module) for module, package in PLUG_INS.items()):
        return True
    unreadable = {skip.name for skip in report.skipped if skip.reason == "unreadable"}
    return bool(unreadable) and source.can_read_any(unreadable)


def folder_settings(out: Path) -> dict[str, Any]:
    """Returns the settings that --out was begun with, or {}."""
    return upgrade_spec(read_json(out / SETTINGS_FILE)) if (out / SETTINGS_FILE).exists() else {}


class ShardFolder:
    """The --out folder. It never mixes `settings`. The caption flags in `reading` may change, which encodes nothing.

    sources: how many there are, from which training tells that shards are missing. verify: read all bytes again.
    """

    def __init__(
        self, out: Path, settings: dict[str, Any], sources: int, verify: bool, reading: dict[str, Any]
    ) -> None:
        self.out = out
        self.settings = settings
        self.sources = sources
        self.verify = verify
        self.reading = reading
        self.beside_plain = False  # whether `pending` has found shards of another script

    def shard_path(self, index: int) -> Path:
        return shard_path(self.out, index)

    def _report(self, index: int) -> Report | None:
        return read_report(report_path(self.out, index))

    def _write_report(self, index: int, report: Report) -> None:
        write_json(report_path(self.out, index), asdict(report))

    def _check_settings(self, found: dict[str, Any]) -> None:
        ignored = {"caption_field": None}
        if changed := made_differently(found | ignored, self.settings | ignored):
            raise UserError(f"{self.out} was made with other settings ({changed}): restore them, or use another --out")

    def _check_reading(self, found: dict[str, Any]) -> None:
        """Refuses to drop a caption flag that the folder was made with, which would lose the samples it captioned."""
        for name in sorted(found.keys() - self.reading.keys()):
            if found[name] in (True, ""):  # such as --repeats or --first-line, without which no sample is lost
                continue
            valueless = {"repeats": "--no-repeats", "captions": "--captions"}
            flag = valueless.get(name) or f"--{name.replace('_', '-')} {found[name]!r}"
            raise UserError(f"{self.out} was made with {flag}: give that again, or another value, or use another --out")

    def _meta(self, path: Path) -> dict[str, Any] | None:
        """Returns a shard's metadata, or None if it has to be made: it is missing, or damaged under --verify."""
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
        if report is None or report.fingerprint != source.fingerprint or _is_worth_another_try(report, source):
            return False
        if report.plain:
            return meta is not None
        if not report.samples:
            return (report.reading or {}) == self.reading and not self.shard_path(index).exists()
        if not meta or meta["fingerprint"] != source.fingerprint or meta["reading"] != self.reading:
            return False
        return meta.get("samples", report.samples) == report.samples and not why_misread(self.shard_path(index), meta)

    def is_needed(self, index: int, source: SourceShard) -> bool:
        """Returns whether a pending shard still has to be made once it is claimed: another job may have made it."""
        path = self.shard_path(index)
        if self.verify and path.exists() and not is_sound(path):
            print(escape(f"{path} is damaged, and is made again"), flush=True)  # from any rank
            return True
        meta = self._meta(path)
        if meta:
            self._check_settings(meta["settings"])
        if self.verify and meta != {} and not source.known_by_hash:  # sizes and times can hide a change
            return True
        return not self._is_finished(index, source, meta)

    def _adopt(self, path: Path, sources: Sequence[SourceShard], channels: int) -> dict[str, Any]:
        """Takes a shard without metadata as made from the source of its number, and returns metadata that says so."""
        index = shard_number(path)
        if index is None or index >= len(sources) or path != self.shard_path(index):
            raise UserError(f"{path} has the number of none of the {len(sources)} source shards: use another --out")
        samples = count_plain_rows(path, self.settings, channels)
        report = self._report(index)
        if report is None or not report.plain:
            check_plain_rows(path, samples, sources[index])
            report = Report(sources[index].name, sources[index].fingerprint, samples, plain=True)
            self._write_report(index, report)
        self.beside_plain = True
        return {"index": index, "source": report.source, "fingerprint": report.fingerprint}

    def _check_origin(self, path: Path, meta: dict[str, Any], sources: Sequence[SourceShard], wanted: range) -> None:
        """Refuses a shard that came from another source, and updates its report if the source has moved."""
        index = meta["index"]
        report = self._report(index)
        origin = report.source if report else meta["source"]
        if index >= len(sources) or isinstance(sources[index], Vacant):
            raise UserError(f"{path} came from {origin}, whose files are not in --src: delete it, or use another --out")
        source = sources[index]
        if meta["fingerprint"] == source.fingerprint:
            if report and origin != source.name:  # it has moved
                report.source = source.name
                self._write_report(index, report)
        elif origin != source.name:
            raise UserError(f"{path} came from {origin}, not {source.name}: delete it, or use another --out")
        elif index in wanted:
            log(f"{source.name} has changed, so {path.name} is brought up to date")
        else:
            log(f"{path.name} is out of date and outside --start/--end: run its range again")

    def pending(self, sources: Sequence[SourceShard], wanted: range, channels: int) -> list[int]:
        """Returns the `wanted` shards that are missing, stale or to be verified. Refuses a folder of other work."""
        check_own_lines(self.out / SKIPS_FILE, ("source", *Skip._fields))
        paths = sorted(self.out.glob("shard_*.npz"))
        metas = {}
        for path, meta in zip(paths, readers().map(self._meta, paths)):
            if meta is None:
                continue
            if meta:
                self._check_settings(meta["settings"])
                self._check_reading(meta["reading"])
            known = meta or self._adopt(path, sources, channels)
            self._check_origin(path, known, sources, wanted)
            metas[known["index"]] = meta
        if self.beside_plain:
            count = sum(not meta for meta in metas.values())
            assumed = (
                "they are taken to come from these sources, this VAE and these tokenizers, and keep their captions"
            )
            warn(f"{count} shards in {self.out} don't say how they were made: {assumed}")
        if self.verify:
            return list(wanted)
        return [index for index in wanted if not self._is_finished(index, sources[index], metas.get(index))]

    def _pin_settings(self) -> None:
        """Writes settings.json, or checks the first writer's, so that jobs that start together can't mix settings."""
        path = self.out / SETTINGS_FILE
        if not path.exists():
            with tempfile.TemporaryDirectory(prefix=".settings", dir=self.out) as scratch:
                write_json(draft := Path(scratch, path.name), self.settings)
                with contextlib.suppress(OSError):  # another job was first, or the file system has no links
                    os.link(draft, path)
        if path.exists():
            self._check_settings(folder_settings(self.out))

    def begin(self, index: int) -> ShardWriter:
        self.out.mkdir(parents=True, exist_ok=True)
        return ShardWriter(self.shard_path(index))

    def finish(self, index: int, writer: ShardWriter, report: Report) -> None:
        """Writes the report and the shard. A source without usable samples gets only a report."""
        report.reading = self.reading
        if not report.samples:
            if self._meta(writer.path) is not None:
                reasons = ", ".join(dict.fromkeys(skip.reason for skip in report.skipped))
                cure = "restore the source and the flags, or delete that shard"
                raise UserError(
                    f"{report.source} now has no usable sample ({reasons}), so {writer.path} is kept as it is: {cure}"
                )
            self._write_report(index, report)
            writer.path.unlink(missing_ok=True)
            return
        self._pin_settings()
        self._write_report(index, report)  # written first: a shard is done only if both match the source
        meta = {
            "settings": self.settings,
            "index": index,
            "sources": self.sources,
            "samples": report.samples,
            "source": report.source,
            "fingerprint": report.fingerprint,
            "caption_rules": CAPTION_RULES,
        }
        optional = {"reading": self.reading, "rate": report.rate, "beside_plain": self.beside_plain}
        meta |= {name: value for name, value in optional.items() if value}
        if not (self.verify and writer.is_written(meta)):
            writer.close(meta)

    def summarise(self, wanted: range, table: TableIndex | None) -> None:
        summarise(self.out, wanted, self.sources, self.settings.get("t5_len"), table)
