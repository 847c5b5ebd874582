"""A sampler's job in --out: which pictures are missing, drawing them in rounds, and the index and sheet at the end.

The files are the only record. Each holds its metadata, and is done if that is what this job would give it.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin
from torch import Tensor

from ..cli import Flags
from ..console import log, progress, warn
from ..errors import UserError, differences, require
from ..files import atomic, check_own_lines, check_version, not_ours, own_line, sweep
from ..media.video import Clip, read_input
from ..models import hub
from ..pixels import SHEET_MARK, contact_sheet, save_mp4, save_png
from ..runtime import locks, ranks
from .metadata import (
    FORMAT_VERSION,
    as_stored,
    command,
    is_cut_short,
    is_whole,
    png_chunks,
    read_metadata,
    with_paths_as,
)
from .prompts import Request
from .rounds import Round

KEPT = 20  # decoded pictures that are cached, enough for one request's. A pipe can't be read twice.

SHEET_PICTURES, COMPARED_ROWS = 64, 32
TILE = (256, 256)
STRIP_FRAMES = 4

INDEX, SHEET = "index.jsonl", "sheet.png"
# Keys of the metadata that may change within a job: where a hashed file lies, and how the work is done.
MAY_CHANGE = {"model", "transformer", "unet", "config", "lora", "image", "init_image", "mask", "control_image"}
MAY_CHANGE |= {"commits", "former_defaults", "command", "format_version"}
MAY_CHANGE |= {"tiled", "ranks", "bands", "compile", "engine", "runtime"}
ENCODERS = {"vae", "vae_config", "t5", "clip", "other_encoders"}  # encoder_hash stands for these keys
# (the team's size, the batch's requests, what to call after each step) -> a picture or a clip (3, T, H, W) for each
Draw = Callable[[int, list[Request], Callable[[], object]], Iterable[Image.Image | Tensor]]


class Seen(NamedTuple):
    """The size and digest of an input picture."""

    width: int
    height: int
    digest: str  # of the pixels, so a file may be moved or saved again


class Inputs:
    """The pictures that a job's requests name."""

    def __init__(self, requests: Sequence[Request], takes_clips: bool = False) -> None:
        """Measures and hashes the pictures. All ranks call it, and each reads its share of the files.

        takes_clips: an --init-image may be a clip.
        """
        stills = {path for request in requests for flag, path in request.pictures() if flag != "--init-image"}
        self.read = functools.lru_cache(KEPT)(lambda path: read_input(path, takes_clips and path not in stills))
        flags = {path: flag for request in requests for flag, path in request.pictures()}
        rank, count = ranks.position()
        mine = ranks.all_or_raise(lambda: {path: self._inspect(path, flags[path]) for path in list(flags)[rank::count]})
        shares = ranks.gather(mine)
        self.seen: dict[Path | None, Seen | Clip] = {path: seen for share in shares for path, seen in share.items()}

    def _inspect(self, path: Path, flag: str) -> Seen | Clip:
        try:
            picture = self.read(path)
        except UserError as error:
            raise UserError(f"{flag}: {error}") from error
        if isinstance(picture, Clip):
            return picture
        digest = hashlib.sha256(f"{picture.size}".encode() + picture.tobytes()).hexdigest()
        return Seen(picture.width, picture.height, digest[:16])

    def read_optional(self, path: Path | None) -> Any:
        return self.read(path) if path else None


def _strip(path: Path) -> Image.Image:
    """Returns some frames from a clip's first to its last, side by side."""
    with require("av").open(str(path)) as clip:
        count = clip.streams.video[0].frames
        chosen = set(np.linspace(0, count - 1, STRIP_FRAMES).round().astype(int))
        frames = [frame.to_image() for i, frame in enumerate(clip.decode(video=0)) if i in chosen]
    for frame in frames:
        frame.thumbnail(TILE)
    return Image.fromarray(np.hstack(frames))


def _thumbnail(path: Path) -> Image.Image:
    with PngImagePlugin.PngImageFile(path) as image:  # Image.open refuses the largest that we draw
        image.thumbnail(TILE)
        return image.copy()


def is_own_sheet(path: Path, may_lack_mark: bool) -> bool:
    """Returns whether a job wrote this file. may_lack_mark: the job was of a release whose sheets had no chunks."""
    with contextlib.suppress(OSError, SyntaxError, ValueError), PngImagePlugin.PngImageFile(path) as image:
        is_bare = not image.info and image.mode == "RGB" and image.getpixel((0, 0)) == (255, 255, 255)
        return SHEET_MARK.items() <= image.info.items() or (may_lack_mark and is_bare)
    return False


def write_sheet(path: Path, files: Sequence[Path], labels: Sequence[str], columns: int = 0) -> None:
    tiles = [_strip(file) if file.suffix == ".mp4" else _thumbnail(file) for file in files]
    strips = any(file.suffix == ".mp4" for file in files)
    save_png(path, contact_sheet(tiles, labels, columns or ((len(tiles) + 15) // 16 if strips else 0)), SHEET_MARK)


def _last_name(path: str) -> str:
    return Path(path).name


def _numbered_files(out: Path) -> list[Path]:
    return sorted(path for path in out.glob("[0-9]*") if path.stem.isdecimal() and path.suffix in (".png", ".mp4"))


def take_up(flags: Flags) -> dict[str, Any]:
    """Returns the metadata of a picture of the job that this one continues, or {}, and keeps to its hub commits."""

    def first() -> dict[str, Any]:
        found = map(read_metadata, [] if flags.overwrite else _numbered_files(Path(flags.out)))
        return next((metadata for metadata in found if "command" in metadata), {})

    begun = ranks.on_rank_zero(first)
    hub.pin(begun.get("commits"))
    return begun


class Job:
    """The pictures to draw in --out. All ranks make the same calls. `settings` is the metadata that all share."""

    def __init__(self, script: str, flags: Flags, requests: list[Request], settings: Mapping[str, Any]) -> None:
        self.script = script
        self.flags = flags
        self.requests = requests
        self.settings = dict(settings)
        self.out = Path(flags.out)
        self.count = len(requests) * flags.per_prompt
        self.inputs = Inputs(requests, getattr(flags, "takes_clips", False))
        self.missing: Sequence[int] = range(self.count)
        self.seconds = 0.0
        self.lora_digests: Mapping[tuple[str, ...], str] = {}  # of the requests' own LoRAs
        self.compared: Sequence[str] = ()  # if so many requests in a row differ only in their LoRAs, their labels

    def request(self, number: int) -> Request:
        row, copy = divmod(number, self.flags.per_prompt)
        request = self.requests[row]
        return request._replace(seed=request.seed + copy) if copy else request

    def is_clip(self, number: int) -> bool:
        return self.request(number).shape[0] > 1

    def path(self, number: int) -> Path:
        return self.out / f"{number:05d}.{'mp4' if self.is_clip(number) else 'png'}"

    def metadata(self, number: int) -> dict[str, Any]:
        request = self.request(number)
        hashes = tuple(f"{flag[2:]} {self.inputs.seen[path].digest}" for flag, path in request.pictures())
        loras = {"loras": None, "lora": (*self.settings.get("lora", ()), *request.loras)} if request.loras else {}
        digests = {"input_hashes": hashes, "lora_hash": self.lora_digests.get(request.loras)}
        metadata = as_stored(request._asdict() | digests | self.settings | loras)
        if not self.is_clip(number):
            metadata.pop("fps", None)
        return metadata | {
            "command": command(self.script, metadata.get("former_defaults", {}) | metadata, vars(self.flags)),
            "format_version": FORMAT_VERSION,
        }

    def _would_write(self, path: Path, resolved: bool = True) -> bool:
        """Returns whether a file in --out has one of this job's names. Until it is resolved, either suffix counts."""
        if not (path.stem.isdecimal() and path.suffix in (".png", ".mp4")):
            return path.name in (INDEX, SHEET)
        own = self.path(int(path.stem)) if int(path.stem) < self.count else None
        return own is not None and own.stem == path.stem and (own.suffix == path.suffix or not resolved)

    @functools.cached_property
    def _index(self) -> dict[str, bytes]:
        """Returns each file's line in the index of an earlier run."""
        lines = (self.out / INDEX).read_bytes().splitlines() if (self.out / INDEX).exists() else []
        return {str(own_line(line, ["file"]).get("file")): line for line in lines}

    def _check_inputs(self) -> None:
        """Refuses a job that would replace its own prompts file or pictures."""
        out = self.out.resolve()
        for given in filter(None, [self.flags.prompts, *self.inputs.seen]):
            if given.resolve().parent == out and self._would_write(given.resolve(), resolved=False):
                raise UserError(f"{given} is an input of this job, which would replace it: use another --out")

    def _check_index_and_sheet(self) -> None:
        index, sheet = self.out / INDEX, self.out / SHEET
        check_own_lines(index, ("file", "command"))
        if sheet.exists():
            is_older = index.exists() and b'"format_version"' not in index.read_bytes()
            if not is_own_sheet(sheet, may_lack_mark=is_older):
                raise not_ours(sheet)

    def _check_picture(self, path: Path, resolved: bool) -> None:
        """Refuses a file that is in this job's way. resolved: the model is loaded, so all the metadata is known."""
        found = read_metadata(path)
        is_damaged = not found and (not path.stat().st_size or (path.name in self._index and is_cut_short(path)))
        if "command" not in found and not is_damaged and self._would_write(path, resolved):
            raise not_ours(path)
        if "command" not in found or self.flags.overwrite:
            return
        check_version(found, FORMAT_VERSION, path)
        if int(path.stem) >= self.count:
            cause = f"this job ends at {self.count - 1:05d}"
        else:
            # A path counts by its last name, since the rest is not stored. The hashes tell like-named files apart.
            found, wanted = (with_paths_as(_last_name, metadata) for metadata in (found, self.metadata(int(path.stem))))
            known = found | wanted if resolved else [key for key in wanted if key != "strength"]  # it may go unused
            free = MAY_CHANGE | (ENCODERS if "encoder_hash" in found else {"encoder_hash", "other_encoders"})
            keys = [key for key in known if key not in free]
            cause = differences({key: found.get(key) for key in keys}, {key: wanted.get(key) for key in keys})
        if cause:
            cause = cause if len(cause) <= 300 else f"{cause:.300}..."
            raise UserError(f"{path} is from an earlier run ({cause}): choose another --out, or pass --overwrite")

    def check_early(self) -> None:
        """Takes a quick look at --out, before the model is loaded."""
        self._check_inputs()
        self._check_index_and_sheet()
        for path in _numbered_files(self.out)[:1]:
            self._check_picture(path, resolved=False)

    def _find_done(self) -> set[int]:
        for name in ("[0-9]*.png", "[0-9]*.mp4", INDEX, SHEET):
            sweep(self.out / name)
        earlier = _numbered_files(self.out)
        for path in earlier:
            self._check_picture(path, resolved=True)
        if not self.flags.overwrite:
            return {
                int(path.stem) for path in earlier if self._would_write(path) and read_metadata(path) and is_whole(path)
            }
        if kept := [path for path in earlier if not self._would_write(path)]:
            warn(f"{len(kept)} files of an earlier run, from {kept[0]} on, stay beside the new ones")
        return set()

    def resolve(self, **settings: Any) -> None:
        """Adds the metadata that only the loaded model knows, and finds what is missing. `requests` must have sizes."""
        self.settings |= settings | {"commits": hub.commits()}
        done = ranks.on_rank_zero(self._find_done)
        if done:
            log(f"{len(done):,} of {self.count:,} are in {self.out} already")
            self.missing = [number for number in range(self.count) if number not in done]

    def _save(self, numbers: Sequence[int], results: Sequence[Image.Image | Tensor]) -> None:
        for number, result in zip(numbers, results, strict=True):
            metadata = self.metadata(number)
            if isinstance(result, Tensor):
                save_mp4(self.path(number), result, metadata["fps"], metadata)
            else:
                save_png(self.path(number), result, png_chunks(metadata))

    def draw(self, rounds: Sequence[Round], draw: Draw, in_step: bool = False) -> None:
        """Draws and saves the rounds' pictures.

        in_step: a team without a batch draws one anyway, since the others need its share of the weights.
        """
        rank, _ = ranks.position()
        began = time.perf_counter()
        done = self.count - len(self.missing)
        saving: Future[None] | None = None
        with (
            progress(total=self.count, initial=done, unit="picture", unit_scale=True) as bar,
            ThreadPoolExecutor(1) as writer,  # files are compressed while the next batch is drawn
            ranks.patient_barrier() as barrier,
        ):
            for team_size, batches in rounds:
                if team_size != rounds[0].team_size:  # these teams' ranks have been at other work until now
                    barrier()
                team, place = divmod(rank, team_size)
                pictures = sum(map(len, batches))
                done += pictures

                steps = self.request(batches[min(team, len(batches) - 1)][0]).steps or self.flags.steps

                def on_step(share: float = pictures / steps, end: int = done) -> None:
                    bar.update(min(share, end - bar.n))

                if team < len(batches):
                    results = list(draw(team_size, [self.request(number) for number in batches[team]], on_step))
                    if saving:
                        saving.result()
                    if place == 0:
                        saving = writer.submit(self._save, batches[team], results)
                elif in_step:
                    draw(team_size, [self.request(batches[0][0])], on_step)
                on_step(pictures)
            if saving:
                saving.result()
            barrier()
        self.seconds = time.perf_counter() - began

    def _write_index_and_sheet(self) -> None:
        """Keeps the index line of a picture that was not drawn again, since people edit those into captions."""
        drawn = set(self.missing)
        with atomic(self.out / INDEX) as draft, open(draft, "wb") as index:
            for number, path in enumerate(map(self.path, range(self.count))):
                kept = None if number in drawn else self._index.get(path.name)
                index.write((kept or json.dumps({"file": path.name} | read_metadata(path)).encode()) + b"\n")
        shown, labels = self._on_sheet()
        write_sheet(self.out / SHEET, [self.path(i) for i in shown], labels, len(self.compared))

    def _on_sheet(self) -> tuple[list[int], list[str]]:
        """Returns the sheet's pictures and their labels. A comparison has a row for each prompt and seed."""
        if not self.compared:
            shown = list(range(min(self.count, SHEET_PICTURES)))
            return shown, [self.request(number).prompt for number in shown]
        columns, copies = len(self.compared), self.flags.per_prompt
        rows = [divmod(row, copies) for row in range(min(self.count // columns, COMPARED_ROWS))]
        shown = [(prompt * columns + column) * copies + copy for prompt, copy in rows for column in range(columns)]
        return shown, [f"{label}: {self.request(i).prompt}" for i, label in zip(shown, itertools.cycle(self.compared))]

    def finish(self) -> None:
        ranks.on_rank_zero(self._write_index_and_sheet)
        clips = any(request.shape[0] > 1 for request in self.requests)
        drawn = len(self.missing)
        rate = "none was missing"
        if drawn:
            each = self.seconds / drawn
            rate = f"{drawn:,} drawn in {self.seconds:.1f} s, {1 / each:.3g} a second, {each:.3g} s each"
        log(f"{self.count:,} {'clips' if clips else 'pictures'} in {self.out}: {rate}")


@contextlib.contextmanager
def open_job(script: str, flags: Flags, requests: list[Request], shared_flags: str) -> Iterator[Job]:
    """Yields the job, while no other sampler writes to --out. `shared_flags` names those that shape every picture."""
    job = Job(script, flags, requests, flags.pick(shared_flags))
    with locks.alone_in(job.out, "sampling"):
        ranks.on_rank_zero(job.check_early)
        yield job
        job.finish()
