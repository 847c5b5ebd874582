"""The samplers' released helpers, from before a job was a list of requests."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from PIL import Image

from ..console import warn
from ..errors import UserError
from ..media.pictures import read_picture
from ..sampling import sheet
from ..sampling.jobs import Job
from ..sampling.requests import Request, read_requests
from ..sdxl.text import count_windows


def read_prompts(args: Any) -> list[str]:
    return [request.prompt for request in read_requests(args) for _ in range(args.per_prompt)]


def claim_output(args: Any, count: int | None = None) -> Path:
    out = Path(args.out)
    out.mkdir(parents=True, exist_ok=True)
    earlier = sorted(p for p in out.iterdir() if p.stem.isdecimal() and p.suffix in (".png", ".mp4"))
    if earlier and not args.overwrite:
        raise UserError(f"{earlier[0]} is from an earlier run: choose another --out, or pass --overwrite")
    if count is not None and any(int(path.stem) >= count for path in earlier):
        warn(f"the files of an earlier run from number {count} on stay beside the new ones")
    return out


def write_sheet(out: Path, texts: Sequence[str]) -> None:
    files = [out / f"{i:05d}.png" for i in range(min(len(texts), sheet.SHEET_PICTURES))]
    sheet.write_sheet(out / "sheet.png", files, texts)


def drawing_pictures(draw: Callable[..., None]) -> Callable[..., None]:
    """sample_dit.py's `draw_pictures`, from its `draw`."""

    def draw_pictures(args: Any, pipeline: Any, texts: Sequence[str], shape: Sequence[int], world: Any) -> None:
        frames, height, width = shape
        requests = [
            Request(
                text,
                args.seed + i,
                args.negative_prompt,
                height,
                width,
                frames,
                steps=args.steps,
                guidance=args.guidance,
            )
            for i, text in enumerate(texts)
        ]
        notes = {name: getattr(args, name) for name in ("model", "steps", "guidance")}
        notes |= {"shift": pipeline.settings.shift, "fps": args.fps or pipeline.settings.fps or 16}
        single: Any = SimpleNamespace(**vars(args) | {"per_prompt": 1})  # `texts` has one for each picture
        draw(args, pipeline, Job("sample_dit.py", single, requests, notes), world)

    return draw_pictures


def read_image(path: Path) -> Image.Image:
    return read_picture(path)


def batches(pipe: Any, texts: Sequence[str], negative: str | None, size: int) -> Iterator[range]:
    for _, run in itertools.groupby(range(len(texts)), key=lambda i: count_windows(pipe.stock, texts[i], negative)):
        numbers = list(run)
        yield from (range(i, min(i + size, numbers[-1] + 1)) for i in numbers[::size])
