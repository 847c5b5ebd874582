"""Encoding batches of pixels and their captions into the rows of a shard."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..cli import Flags
from ..console import is_main, log, progress, warn
from ..data.shard_writer import ShardWriter
from ..defaults import DEFAULT_FPS
from ..errors import UserError, explain
from ..models.dino import Teacher
from ..models.footprint import vae_activations
from ..models.load import load_tokenizer
from ..models.planner import Budget, MemoryPlan, Usage, choose, find_budget, halvings
from ..models.spec import ModelSpec
from ..models.text import check_text_encoder
from ..models.tokens import ChatTokenizer, Tokenizer
from ..models.vae import VAE
from ..pixels import is_marked_sheet, psnr, to_float
from ..runtime.devices import dtype_name, pick_dtype
from ..sample_logger import SampleLogger
from ..sources.members import Skip
from ..sparse import patch_grid
from .batches import PixelBatch
from .crops import MOST_SOURCES, Crops
from .report import Report
from .resume import ShardFolder, folder_settings

LATENTS = ("latents", "reference_latents")
BATCH_BYTES = 2**23  # of one channel of a batch's pixels. SDXL's VAE needs about 640 times as much.
LARGEST_BATCH = 128


def wanted_dtype(flags: Flags, device: torch.device) -> torch.dtype:
    """Returns fp16 on a GPU by default, which rounds the latents less than bf16 would."""
    return pick_dtype(flags.dtype, device, half=torch.float16)


def default_batch(size: int, dtype: torch.dtype) -> int:
    """Returns how many frames to encode together. All GPUs that have room for them form the same batches."""
    return min(max(BATCH_BYTES // (size**2 * dtype.itemsize), 1), LARGEST_BATCH)


class LatentEncoder:
    """The VAE, tokenizers and DINO teacher. `start` queues a batch's work on the GPU, and `finish` collects it."""

    def __init__(self, flags: Flags, device: torch.device) -> None:
        dtype = wanted_dtype(flags, device)
        self.t5 = load_tokenizer(ModelSpec(t5=flags.t5, t5_len=flags.t5_len, text_family=flags.template))
        check_text_encoder(flags.t5, flags.t5_len)
        self.device = device
        self.vae = VAE.load(flags.vae, device, dtype, flags.vae_config)
        self.vae.latent_shape(flags.frames, flags.size, flags.size)
        vae_dtype = self.vae.model.dtype if self.vae.model else dtype
        if vae_dtype != dtype:
            log(f"the VAE runs in {dtype_name(vae_dtype)}, since it is not made for {dtype_name(dtype)}")
        self.batch = flags.batch or default_batch(flags.size, vae_dtype)
        # Tiles change the latents, so a folder that was begun in tiles goes on in them.
        self.tiles = bool(folder_settings(Path(flags.out)).get("tiles"))
        if self.vae.model and (budget := find_budget(device, None)):
            self._fit(flags, budget)
        self.clip = None if flags.clip == "none" else Tokenizer(flags.clip, flags.clip_len)
        self.teacher = Teacher(flags.dino, device, dtype) if flags.dino else None
        self.grouped = flags.buckets or flags.frames > 1 or len(flags.sizes) > 1
        self.pairs, self.masks, self.first_frame = flags.pairs, flags.masks, flags.first_frame
        self.extra = flags.pairs or flags.masks  # whether an item's last frame is a reference or a mask
        self.encoded = 0  # samples encoded so far
        self.kept = 0  # samples whose latents came from a previous shard

    def _fit(self, flags: Flags, budget: Budget) -> None:
        """Lowers a default batch until it fits the GPU, and then has the VAE work in tiles."""
        outline = VAE.on_meta({**self.vae.model.config, "_class_name": self.vae.kind}, self.vae.model.dtype)
        shape, batches = (flags.frames, flags.size, flags.size), [self.batch] if flags.batch else halvings(self.batch)
        plans = [*(MemoryPlan(batch) for batch in batches), *[MemoryPlan(1, tiles=True)] * (batches[-1] == 1)]

        def usage(plan: MemoryPlan) -> Usage:
            activations = vae_activations(outline, shape, self.tiles or plan.tiles, plan.batch)
            return Usage({"encoding": {"activations": activations}}, {})

        cure = "lower --batch" if batches[-1] > 1 else "lower --size or --frames"
        plan = choose(plans, usage, budget, {"gpu": cure})
        if plan != plans[0]:
            log(f"to fit the GPU, the VAE takes batches of {plan.batch}" + ", in tiles" * plan.tiles)
        self.batch, self.tiles = plan.batch, self.tiles or plan.tiles

    def upload(self, pixels: Tensor) -> Tensor:
        return to_float(pixels.to(self.device, non_blocking=True).permute(0, 4, 1, 2, 3))  # (B, 3, T, H, W)

    def _encode(self, pixels: Tensor, at_once: int) -> dict[str, Tensor]:
        own, arrays = pixels[:, :, :1] if self.extra else pixels, {}
        with self.vae.tiled(False, self.tiles):
            if self.pairs:
                arrays["reference_latents"] = self.vae.encode(pixels[:, :, 1:])
            if self.first_frame:
                arrays["reference_latents"] = self.vae.encode_first_frame(own, own.shape[2])
            return arrays | {"latents": self.vae.encode(own, at_once=at_once)}

    def start(self, pixels: Tensor) -> tuple[dict[str, Tensor], torch.cuda.Event | None]:
        """Queues a batch's encoding. Returns arrays on the host, and the CUDA event after which they are filled."""
        pixels = self.upload(pixels)
        arrays = self._encode(pixels, self.batch)
        if self.teacher:
            pixels = pixels[:, :, :1] if self.extra else pixels
            grid = patch_grid(arrays["latents"].shape[3:], self.vae.patch)[1:]
            arrays["dino"] = self.teacher(pixels[:, :, :: self.vae.temporal], grid)
        arrays = {name: array.half().contiguous().to("cpu", non_blocking=True) for name, array in arrays.items()}
        return arrays, torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None

    def _fresh_rows(self, batch: PixelBatch, arrays: dict[str, Tensor]) -> dict[int, dict[str, np.ndarray]]:
        """Returns the encoded rows by position in the batch. A non-finite one is retried in fp32, and else skipped."""
        views = {name: array.numpy() for name, array in arrays.items()}

        def is_finite(row: int) -> bool:
            return all(np.isfinite(view[row]).all() for view in views.values())

        frames = batch.room.shape[1] - self.extra
        found = {}
        for row, place in enumerate(batch.fresh):
            if not is_finite(row):
                with self.vae.in_fp32():
                    for name, again in self._encode(self.upload(batch.pixels[row, None]), 1).items():
                        arrays[name][row] = again[0]
                if not is_finite(row):
                    batch.report.add(Skip(batch.keys[place], "non-finite latents"))
                    continue
            found[place] = {
                name: view[row, :, 0] if name in LATENTS and frames == 1 else view[row] for name, view in views.items()
            }
            if self.pairs or self.first_frame:  # an encoder may need the reference's pixels
                found[place]["references"] = batch.pixels[row, int(self.pairs)].numpy()
            if self.masks:
                cells = F.avg_pool2d(batch.pixels[row, 1].float().mean(2)[None], self.vae.spatial)
                found[place]["masks"] = cells[0].round().to(torch.uint8).numpy()
        return found

    def _tokens(self, captions: list[str], report: Report) -> dict[str, Any]:
        templated = isinstance(self.t5, ChatTokenizer)
        tokens = self.t5(captions, trim=templated)
        rows: dict[str, Any] = {"t5_ids": tokens.ids.astype(np.int32), "t5_mask": tokens.mask.astype(np.int8)}
        if templated:  # its limit is thousands of tokens, so these are padded only to the shard's longest
            rows = {name: [row[mask] for row, mask in zip(array, tokens.mask)] for name, array in rows.items()}
        if self.clip:
            rows["clip_ids"] = self.clip(captions).ids
        report.truncated += tokens.truncated
        report.unknown += tokens.unknown
        if tokens.truncated:
            full = list(itertools.compress(captions, tokens.mask[:, -1]))
            report.longest = max(report.longest, self.t5.length_to_fit(full))
        return rows

    def finish(
        self, batch: PixelBatch, arrays: dict[str, Tensor], copied: torch.cuda.Event | None, writer: ShardWriter
    ) -> None:
        """Waits for a started batch, tokenises its captions, and appends its fresh and kept rows to `writer`."""
        if copied:
            copied.synchronize()
        report = batch.report
        facts = batch.facts
        fresh = self._fresh_rows(batch, arrays)
        for place, row in fresh.items():
            if batch.earlier:
                batch.earlier.check(facts[place].digest, batch.keys[place], row["latents"])
        kept = {place: batch.earlier.read(each.kept) for place, each in enumerate(facts) if batch.earlier and each.kept}
        encoded = fresh | kept
        places = sorted(encoded)
        if not places:
            return
        captions = [batch.captions[place] for place in places]
        names = encoded[places[0]].keys()
        rows: dict[str, Any] = {name: np.stack([encoded[place][name] for place in places]) for name in names}
        rows |= self._tokens(captions, report)
        rows |= {"keys": [batch.keys[place] for place in places], "captions": captions}
        rows["digests"] = [facts[place].digest for place in places]
        if report.repeats:
            rows["repeats"] = np.array([facts[place].repeats for place in places], np.int32)
        frames, height, width = batch.room.shape[1:4]
        writer.append(f"{frames - self.extra}x{height}x{width}" if self.grouped else "", rows)

        report.samples += len(places)
        self.encoded += len(fresh)
        self.kept += len(kept)
        for each in (facts[place] for place in places):
            for note in each.notes:
                report.add(note)
            if each.rate:
                report.add_clip(each.rate)

    def preview(self, batch: PixelBatch, out: Path) -> None:
        """Saves originals beside their reconstructions, so that a wrong VAE shows at once."""
        frames = batch.pixels.shape[1] - self.extra
        path = out / f"preview_{batch.index:07d}.{'png' if frames == 1 else 'mp4'}"
        if path.exists() and not is_marked_sheet(path):
            return log(f"no preview, since {path} is there already")
        originals = self.upload(batch.pixels[: 8 if frames == 1 else 1, :frames])
        try:
            with self.vae.tiled(False, self.tiles):
                latents = [self.vae.encode(x[None], at_once=self.batch).half() for x in originals]
                decoded = torch.cat([self.vae.decode(latent) for latent in latents]).clamp(-1, 1)
        except (UserError, torch.OutOfMemoryError) as error:  # decoding takes more memory than encoding
            return warn(f"no preview: {explain(error)}")
        captions = [batch.captions[place] for place in batch.fresh]
        labels = [f"{psnr(a, b):.1f} dB: {caption}" for a, b, caption in zip(originals, decoded, captions)]
        rate = batch.facts[batch.fresh[0]].rate
        references = [self.upload(batch.pixels[: len(originals), 1:])] if self.extra else []
        rows = torch.cat([*references, originals, decoded], dim=-1)
        SampleLogger(out, fps=rate or DEFAULT_FPS).log("preview", rows, None, batch.index, labels)
        log(f"reconstructions have {psnr(originals, decoded):.1f} dB PSNR: see {path}")


def encode_all(
    batches: Iterator[PixelBatch],
    encoder: LatentEncoder,
    folder: ShardFolder,
    shards: int,
    written: Callable[[int], None] = lambda _: None,
) -> None:
    """Encodes batches into shards. It stays one batch behind the GPU, so tokenising and writing overlap with it."""
    writer = None
    in_flight = None
    previewed = not is_main()
    samples, crops = 0, Crops(folder.out, encoder.vae, encoder.masks, is_wanted=folder.sources <= MOST_SOURCES)
    with progress(total=shards, unit="shard", miniters=0) as bar:
        for batch in batches:
            writer = writer or folder.begin(batch.index)
            if batch.fresh and not previewed:
                encoder.preview(batch, folder.out)
                previewed = True
            crops.add(batch)
            started = encoder.start(batch.pixels) if batch.fresh else ({}, None)
            if in_flight:
                encoder.finish(*in_flight, writer)
            in_flight = (batch, *started) if batch.keys else None
            if not batch.keys:  # the end of a shard
                folder.finish(batch.index, writer, batch.report)
                crops.save(batch.index)
                written(batch.index)
                writer = None
            samples += len(batch.keys)
            bar.set_postfix(samples=samples, refresh=False)
            bar.update(0 if batch.keys else 1)
