"""The sheet of every crop of a small set, with its caption."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ..console import log
from ..errors import UserError
from ..models.vae import VAE
from ..pixels import SHEET_MARK, contact_sheet, is_marked_sheet, save_png, to_pil
from .batches import PixelBatch

MOST_SOURCES = 4  # a set with more source shards gets no sheets
MOST_CROPS = 144  # of a source shard, above which it gets no sheet
SIDE = 256


class Crops:
    """Collects a source shard's pictures, or its clips' first frames. What a mask leaves out is darkened."""

    def __init__(self, out: Path, vae: VAE, has_masks: bool, is_wanted: bool) -> None:
        self._out, self._vae, self._has_masks, self._is_wanted = out, vae, has_masks, is_wanted
        self._tiles: dict[str, tuple[Callable[[], Image.Image], str]] = {}
        self._count = 0

    def _small(self, image: Image.Image, mask: np.ndarray | None) -> Image.Image:
        image.thumbnail((SIDE, SIDE))
        if mask is None:
            return image
        return Image.composite(image, image.point(lambda level: level // 4), Image.fromarray(mask).resize(image.size))

    def _decoded(self, row: dict[str, np.ndarray]) -> Image.Image:
        """Returns a crop that was not read again, from its latents."""
        latents = torch.tensor(row["latents"]).float()
        first = (latents if latents.ndim == 4 else latents[:, None])[None, :, :1]
        return self._small(to_pil(self._vae.decode(first)[0, :, 0]), row.get("masks"))

    def add(self, batch: PixelBatch) -> None:
        self._count += len(batch.keys)
        fresh = iter(batch.pixels.numpy() if batch.fresh else ())
        for key, caption, facts in zip(batch.keys, batch.captions, batch.facts):
            if not self._is_wanted or self._count > MOST_CROPS:
                return
            if facts.kept and batch.earlier:
                self._tiles[key] = functools.partial(self._decoded, batch.earlier.read(facts.kept)), caption
            else:
                frames = next(fresh)
                tile = self._small(Image.fromarray(frames[0]), frames[1, :, :, 1].copy() if self._has_masks else None)
                self._tiles[key] = tile.copy, caption

    def save(self, index: int) -> None:
        """Writes the sheet of the shard that has just ended, and starts anew."""
        path, shown = self._out / f"crops_{index:07d}.png", [self._tiles[key] for key in sorted(self._tiles)]
        is_small, self._tiles, self._count = self._count <= MOST_CROPS, {}, 0
        if path.exists() and not is_marked_sheet(path):
            return
        path.unlink(missing_ok=True)  # it may show pictures that have gone
        if shown and is_small:
            with contextlib.suppress(UserError, torch.OutOfMemoryError):  # decoding takes more memory than encoding
                save_png(path, contact_sheet([tile() for tile, _ in shown], [label for _, label in shown]), SHEET_MARK)
                log(f"every crop is in {path}")
