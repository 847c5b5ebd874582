"""From batches of pixels to the rows of a shard."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import cli
from ..console import is_main, log, progress, warn
from ..data.members import Skip
from ..data.shard_writer import ShardWriter
from ..errors import UserError
from ..models.encoders import Teacher, check_text_encoder
from ..models.settings import Settings
from ..models.tokens import Tokenizer
from ..models.vae import VAE
from ..pixels import psnr, to_float
from ..sample_logger import SampleLogger
from ..sparse import patch_grid
from .batches import Batch
from .flags import Flags
from .ledger import Cache


class Encoder:
    """The models, and a batch's way through them: `start` queues the GPU's work and `finish` collects it."""

    def __init__(self, flags: Flags, device: torch.device) -> None:
        dtype = cli.pick_dtype(flags.dtype, device, half=torch.float16)
        self.t5 = Settings(t5=flags.t5, t5_len=flags.t5_len, template=flags.template).load_tokenizer()
        check_text_encoder(flags.t5, flags.t5_len)
        self.device = device
        self.vae = VAE.load(flags.vae, device, dtype, flags.vae_config)
        self.vae.latent_shape(flags.frames, flags.size, flags.size)
        self.clip = None if flags.clip == "none" else Tokenizer(flags.clip, flags.clip_len)
        self.teacher = Teacher(flags.dino, device, dtype) if flags.dino else None
        self.grouped = flags.buckets or flags.frames > 1

    def upload(self, pixels: Tensor) -> Tensor:
        return to_float(pixels.to(self.device, non_blocking=True).permute(0, 4, 1, 2, 3))  # (B, 3, T, H, W)

    def start(self, pixels: Tensor) -> tuple[dict[str, Tensor], torch.cuda.Event | None]:
        """-> arrays on the host, and the event after which they are filled."""
        pixels = self.upload(pixels)
        arrays = {"latents": self.vae.encode(pixels)}
        if self.teacher:
            grid = patch_grid(arrays["latents"].shape[3:], self.vae.patch)[1:]
            arrays["dino"] = self.teacher(pixels[:, :, :: self.vae.temporal], grid)
        arrays = {name: array.half().contiguous().to("cpu", non_blocking=True) for name, array in arrays.items()}
        return arrays, torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None

    def finish(
        self, batch: Batch, arrays: dict[str, Tensor], copied: torch.cuda.Event | None, writer: ShardWriter
    ) -> None:
        if copied:
            copied.synchronize()

        def finite() -> np.ndarray:
            return np.all([np.isfinite(a.numpy()).reshape(len(a), -1).all(1) for a in arrays.values()], axis=0)

        for i in np.flatnonzero(~finite()):
            arrays["latents"][i] = self.vae.encode_in_fp32(self.upload(batch.pixels[i, None]))[0]
        good = finite()
        batch.report.skipped += [Skip(batch.keys[i], "non-finite latents") for i in np.flatnonzero(~good)]
        if not good.any():
            return
        keys, captions = ([text for text, ok in zip(texts, good) if ok] for texts in (batch.keys, batch.captions))
        templated = self.t5.dropped > 0
        tokens = self.t5(captions, trim=templated)
        rows: dict[str, Any] = {name: array.numpy()[good] for name, array in arrays.items()}
        rows |= {"t5_ids": tokens.ids.astype(np.int32), "t5_mask": tokens.mask.astype(np.int8)}
        if templated:  # its limit is thousands of tokens, so these are padded only to the shard's longest
            rows |= {name: [row[mask] for row, mask in zip(rows[name], tokens.mask)] for name in ("t5_ids", "t5_mask")}
        rows |= {"clip_ids": self.clip(captions).ids} if self.clip else {}
        frames, height, width = batch.pixels.shape[1:4]
        if frames == 1:
            rows["latents"] = rows["latents"][:, :, 0]
        writer.append(f"{frames}x{height}x{width}" if self.grouped else "", rows | {"keys": keys, "captions": captions})
        batch.report.samples += len(keys)
        batch.report.truncated += tokens.truncated
        batch.report.unknown += tokens.unknown

    def preview(self, batch: Batch, out: Path) -> None:
        """Originals beside their reconstructions, so that a wrong VAE shows at once."""
        originals = self.upload(batch.pixels[: 8 if batch.pixels.shape[1] == 1 else 1])
        try:
            decoded = torch.cat([self.vae.decode(self.vae.encode(x[None]).half()) for x in originals]).clamp(-1, 1)
        except UserError as error:
            return warn(f"no preview: {error}")
        labels = [f"{psnr(a, b):.1f} dB: {caption}" for a, b, caption in zip(originals, decoded, batch.captions)]
        path = SampleLogger(out).log("preview", decoded, originals, batch.index, labels)
        log(f"reconstructions have {psnr(originals, decoded):.1f} dB PSNR: see {path}")


def encode_all(
    batches: Iterator[Batch],
    encoder: Encoder,
    cache: Cache,
    shards: int,
    written: Callable[[int], None] = lambda _: None,
) -> None:
    """Stays one batch behind the GPU, so that tokenising and writing happen while it works."""
    writer = None
    behind = None
    previewed = not is_main()
    samples = 0
    with progress(total=shards, unit="shard", miniters=0) as bar:
        for batch in batches:
            writer = writer or cache.begin(batch.index)
            if batch.keys and not previewed:
                encoder.preview(batch, cache.out)
                previewed = True
            started = (batch, *encoder.start(batch.pixels)) if batch.keys else None
            if behind:
                encoder.finish(*behind, writer)
            behind = started
            if not batch.keys:  # the end of a shard
                cache.finish(batch.index, writer, batch.report)
                written(batch.index)
                writer = None
            samples += len(batch.keys)
            bar.set_postfix(samples=samples, refresh=False)
            bar.update(0 if batch.keys else 1)
