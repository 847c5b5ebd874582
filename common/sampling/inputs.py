"""The pictures that a job is given: checked and hashed before any long work, and read again when they are needed."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from ..defaults import MAX_SIDE
from ..errors import UserError
from ..media.pictures import read_picture
from ..runtime import ranks
from .requests import Request

KEPT = 20  # decoded pictures, enough for one request's. A pipe can't be read twice.
MAX_OWN_PIXELS = 8192 * 8192  # of a picture whose size --init-image sets


class Seen(NamedTuple):
    width: int
    height: int
    digest: str  # of the pixels, so a file may be moved or saved again


class Inputs:
    def __init__(self, requests: Iterable[Request]) -> None:
        """All ranks call it, and each looks at its share of the files."""
        self.read = functools.lru_cache(KEPT)(read_picture)
        flags = {path: flag for request in requests for flag, path in request.pictures()}
        rank, count = ranks.position()
        mine = ranks.together(lambda: {path: self._look(path, flags[path]) for path in list(flags)[rank::count]})
        self.seen: dict[Path | None, Seen] = {
            path: seen for share in ranks.gather(mine) for path, seen in share.items()
        }

    def _look(self, path: Path, flag: str) -> Seen:
        try:
            picture = self.read(path)
        except UserError as error:
            raise UserError(f"{flag}: {error}") from error
        digest = hashlib.sha256(f"{picture.size}".encode() + picture.tobytes()).hexdigest()
        return Seen(picture.width, picture.height, digest[:16])

    def read_optional(self, path: Path | None) -> Image.Image | None:
        return self.read(path) if path else None


def check_own_size(height: int, width: int, flag: str = "--init-image") -> None:
    """For a size that the user did not ask for."""
    if height * width > MAX_OWN_PIXELS or max(height, width) > MAX_SIDE:
        limit = f"{MAX_OWN_PIXELS / 1e6:.0f} megapixels or {MAX_SIDE:,} a side"
        raise UserError(f"{flag} makes a picture of {width}x{height}, over {limit}: give --height and --width")
