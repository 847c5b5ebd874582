"""What prep is asked to do. prep_latents.py's --help explains each field."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Flags:
    out: str
    device: str
    dtype: str

    src: Sequence[str]
    start: int
    end: int | None
    shard_size: int
    image_column: str | None
    tmp: Path | None
    verify: bool

    caption: str | None
    captions: Path | None
    caption_field: str | None
    encoding: str | None
    repeats: bool | None

    references: Path | None
    reference_field: str | None

    size: int
    buckets: bool
    min_size: int
    background: Sequence[int]
    exact_decode: bool
    frames: int
    fps: float | None
    pad_clips: bool

    model: str | None
    vae: str
    vae_config: str | None
    t5: str
    t5_len: int
    template: str | None
    clip: str
    clip_len: int
    dino: str | None

    batch: int | None  # None until the VAE is known
    prefetch: int
    workers: int | None

    @property
    def pairs(self) -> bool:
        return bool(self.references or self.reference_field)
