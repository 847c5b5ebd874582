"""Logging pictures, clips and numbers to files, TensorBoard or Weights & Biases."""

import collections
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .console import is_main
from .errors import require
from .pixels import contact_sheet, save_mp4, save_png, to_pil, to_uint8
from .tensors import crop_tensors_to_match

TRACKERS = ("tensorboard", "wandb")


class SampleLogger:
    """Logs the first and then every `every`-th call for each tag, on rank 0, to `out` and to `trackers`."""

    def __init__(
        self, out: str | Path, every: int = 1, trackers: Sequence[str] = (), max_items: int = 16, fps: float = 8
    ) -> None:
        if every < 1 or set(trackers) - set(TRACKERS):
            raise ValueError(f"need every >= 1 and trackers from {TRACKERS}, got {every} and {trackers}")
        self.out, self.every, self.max_items, self.fps = Path(out), every, max_items, fps
        self._calls: collections.Counter[str] = collections.Counter()
        self._board: Any = None
        self._wandb: Any = None
        if is_main() and "tensorboard" in trackers:
            self._board = require("torch.utils.tensorboard", "tensorboard").SummaryWriter(self.out / "tensorboard")
        if is_main() and "wandb" in trackers:
            self.out.mkdir(parents=True, exist_ok=True)
            self._wandb = require("wandb").init(dir=self.out)

    def log(
        self,
        tag: str,
        samples: Tensor,
        originals: Tensor | None = None,
        step: int | None = None,
        labels: Sequence[str] = (),
    ) -> Path | None:
        """Logs pictures (B, C, H, W) or clips (B, C, T, H, W), each to the right of its original if given.

        C is 1 or 3; values are uint8 or in [-1, 1]. The rank alone tells clips from pictures, and a clip of
        one frame is a picture. Returns the file, or None if this call is passed over.
        """
        if samples.ndim not in (4, 5) or samples.shape[1] not in (1, 3) or not samples.numel():
            raise ValueError(f"expected (B, 1 or 3, H, W) or (B, 1 or 3, T, H, W), got {tuple(samples.shape)}")
        call = self._calls[tag]
        self._calls[tag] += 1
        if call % self.every or not is_main():
            return None
        step = call if step is None else step
        clips = to_uint8(samples[: self.max_items]).cpu()
        if originals is not None:
            clips = torch.cat(crop_tensors_to_match(to_uint8(originals[: self.max_items]).cpu(), clips), dim=-1)
        clips = clips if clips.ndim == 5 else clips.unsqueeze(2)
        sheets = [contact_sheet([to_pil(item) for item in frame], labels) for frame in clips.unbind(2)]

        still, name = len(sheets) == 1, re.sub(r"[^\w-]", "_", tag)
        path = self.out / f"{name}_{step:07d}.{'png' if still else 'mp4'}"
        if still:
            save_png(path, sheets[0])
        else:
            save_mp4(path, torch.from_numpy(np.array(sheets)).permute(3, 0, 1, 2), self.fps)
        if self._board:
            # add_video needs moviepy to make what TensorBoard shows: a picture summary that holds a GIF.
            data, summary = io.BytesIO(), require("tensorboard.compat.proto.summary_pb2", "tensorboard").Summary
            animation: dict[str, Any] = {"save_all": True, "append_images": sheets[1:], "duration": 1000 / self.fps}
            sheets[0].save(data, "PNG") if still else sheets[0].save(data, "GIF", loop=0, **animation)
            image = summary.Image(height=sheets[0].height, width=sheets[0].width, encoded_image_string=data.getvalue())
            self._board.file_writer.add_summary(summary(value=[summary.Value(tag=tag, image=image)]), step)
        if self._wandb:
            wandb = require("wandb")
            media = wandb.Image(str(path)) if still else wandb.Video(str(path), format="mp4")
            self._wandb.log({tag: media, "step": step})
        return path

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
