"""Logging pictures, clips and numbers to files, TensorBoard or Weights & Biases."""

import collections
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .console import is_main
from .defaults import TRACKERS
from .errors import require
from .pixels import SHEET_MARK, contact_sheet, save_mp4, save_png, to_pil, to_uint8
from .tensors import crop_tensors_to_match

__all__ = ["TRACKERS", "SampleLogger"]

Items = Tensor | Sequence[Tensor]


def _check(items: Items) -> None:
    shapes = [tuple(items.shape[1:])] if isinstance(items, Tensor) else [tuple(item.shape) for item in items]
    wrong = [shape for shape in shapes if len(shape) not in (3, 4) or shape[0] not in (1, 3) or 0 in shape]
    if wrong or not len(items):
        wanted = "a batch or a list of pictures (1 or 3, H, W) or clips (1 or 3, T, H, W)"
        raise ValueError(f"expected {wanted}, got {f'an item of {wrong[0]}' if wrong else 'no items'}")
    if any(shape[:2] == (1, 3) and len(shape) == 4 for shape in shapes):
        warnings.warn("(1, 3, H, W) is logged as 3 grey frames: if it is one RGB frame, put C before T", stacklevel=3)


def _sheets(items: Sequence[Tensor], labels: Sequence[str]) -> list[Image.Image]:
    """Returns a contact sheet for each frame. A picture, or a clip that has ended, stays at its last frame."""
    clips = [item if item.ndim == 4 else item[:, None] for item in items]  # (C, T, H, W)
    sheets = []
    for frame in range(max(clip.shape[1] for clip in clips)):
        tiles = [to_pil(clip[:, min(frame, clip.shape[1] - 1)]) for clip in clips]
        sheets.append(contact_sheet(tiles, labels))
    return sheets


class SampleLogger:
    """A logger that writes the first and then every `every`-th call for each tag, on rank 0, to `out` and `trackers`.

    value_range: the floats that stand for black and white, such as (0, 1). uint8 is always 0 to 255.
    """

    def __init__(
        self,
        out: str | Path,
        every: int = 1,
        trackers: Sequence[str] = (),
        max_items: int = 16,
        fps: float = 8,
        value_range: tuple[float, float] = (-1, 1),
    ) -> None:
        if every < 1 or set(trackers) - set(TRACKERS):
            raise ValueError(f"need every >= 1 and trackers from {TRACKERS}, got {every} and {trackers}")
        if not value_range[0] < value_range[1]:
            raise ValueError(f"value_range must be (black, white), with black the lower, not {value_range}")
        self.out = Path(out)
        self.every = every
        self.max_items = max_items
        self.fps = fps
        self.value_range = value_range
        self._calls: collections.Counter[str] = collections.Counter()
        self._asked: dict[str, bool] = {}  # answers of `should_log` that no `log` has followed yet
        self._board: Any = None
        self._wandb: Any = None
        if is_main() and "tensorboard" in trackers:
            self._board = require("torch.utils.tensorboard", "tensorboard").SummaryWriter(self.out / "tensorboard")
        if is_main() and "wandb" in trackers:
            self.out.mkdir(parents=True, exist_ok=True)
            self._wandb = require("wandb").init(dir=self.out)

    def should_log(self, tag: str) -> bool:
        """Counts a call, and says whether this rank logs it, so that samples need only be made if it does.

        A `log` of the tag that follows is the same call, and is not counted again.
        """
        self._asked[tag] = self._calls[tag] % self.every == 0 and is_main()
        self._calls[tag] += 1
        return self._asked[tag]

    def _as_uint8(self, items: Items) -> list[Tensor]:
        black, white = self.value_range
        middle = (black + white) / 2
        found = []
        for item in items[: self.max_items]:
            centred = item if item.dtype == torch.uint8 else (item.detach().float() - middle) / (white - middle)
            found.append(to_uint8(centred).cpu())
        return found

    def log(
        self,
        tag: str,
        samples: Items,
        originals: Items | None = None,
        step: int | None = None,
        labels: Sequence[str] = (),
        force: bool = False,
    ) -> Path | None:
        """Logs pictures (B, C, H, W) or clips (B, C, T, H, W), each to the right of its original if given.

        A list of (C, H, W) or (C, T, H, W), of any sizes, serves as a batch. C is 1 or 3; values are uint8 or in
        `value_range`. The number of axes tells clips from pictures, and a clip of one frame is a picture.
        Returns the file, or None if this call is skipped. With `force`, rank 0 skips none.
        """
        _check(samples)
        if originals is not None:
            _check(originals)
            if len(originals) != len(samples):
                warnings.warn(
                    f"{len(samples)} samples, {len(originals)} originals: only pairs are logged", stacklevel=2
                )
        if tag not in self._asked:
            self.should_log(tag)
        due = self._asked.pop(tag)
        if not (due or (force and is_main())):
            return None
        step = self._calls[tag] - 1 if step is None else step
        items = self._as_uint8(samples)
        if originals is not None:
            pairs = map(crop_tensors_to_match, self._as_uint8(originals), items)
            items = [torch.cat(pair, dim=-1) for pair in pairs]
        sheets = _sheets(items, labels)

        still = len(sheets) == 1
        name = re.sub(r"[^\w-]", "_", tag)
        path = self.out / f"{name}_{step:07d}.{'png' if still else 'mp4'}"
        if still:
            save_png(path, sheets[0], SHEET_MARK)
        else:
            save_mp4(path, torch.from_numpy(np.array(sheets)).permute(3, 0, 1, 2), self.fps)
        if self._board:
            self._show_on_board(tag, sheets, step)
        if self._wandb:
            wandb = require("wandb")
            media = wandb.Image(str(path)) if still else wandb.Video(str(path), format="mp4")
            self._wandb.log({tag: media, "step": step})
        return path

    def _show_on_board(self, tag: str, sheets: Sequence[Image.Image], step: int) -> None:
        """Writes the sheets to TensorBoard as an image summary, with a GIF for a clip. add_video would need moviepy."""
        first, *rest = sheets
        data = io.BytesIO()
        if rest:
            first.save(data, "GIF", loop=0, save_all=True, append_images=rest, duration=1000 / self.fps)
        else:
            first.save(data, "PNG")
        summary = require("tensorboard.compat.proto.summary_pb2", "tensorboard").Summary
        image = summary.Image(height=first.height, width=first.width, encoded_image_string=data.getvalue())
        self._board.file_writer.add_summary(summary(value=[summary.Value(tag=tag, image=image)]), step)

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        """Sends numbers to the trackers."""
        for name, value in values.items() if self._board else ():
            self._board.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log({**values, "step": step})

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()
