"""A prompts file as a training set, whose samples have a caption and a size, and no result."""

import collections
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..cli import Flags
from ..console import progress
from ..data.dataset import Dataset, Part
from ..errors import UserError
from ..media.video import Clip, read_input
from ..models.load import Model
from ..models.spec import ModelSpec
from ..models.vae import VAE
from ..pixels import to_pil
from ..runtime.hashes import combine
from ..sampling.img2img import fit
from ..sampling.job import Inputs, Seen
from ..sampling.pipeline import DiTPipeline
from ..sampling.prompts import Request, read_requests

FULL_BATCHES = 64  # in an epoch at least, so that the short batch at its end is rare
MOST_PICTURES = 2000  # in the image column. Each takes about 5 MB of every rank's memory.
HELD_OUT_SHARE, MOST_HELD_OUT = 20, 8  # one prompt in 20 is kept for the report


def _reference(spec: ModelSpec, vae: VAE, path: Path, shape: Sequence[int]) -> dict[str, np.ndarray]:
    """Returns a picture at its result's size, as prep stores one."""
    frames, height, width = shape
    pixels = fit(read_input(path), (1, height + -height % vae.spatial, width + -width % vae.spatial))
    latents = vae.encode_first_frame(pixels, frames if spec.first_frame == "beside" else 1)
    return {"references": np.array(to_pil(pixels[0, :, 0])), "reference_latents": latents[0].half().cpu().numpy()}


def _pictures(requests: Sequence[Request], model: Model) -> dict[Path, Seen | Clip]:
    """Returns the size and the digest of each row's picture. The rows must all have one, or none."""
    counts = {len(each.image) for each in requests}
    if counts not in ({0}, {1}):
        raise UserError("either every prompt needs one picture in the image column, or none has any")
    model.family.check_references(model.spec, counts.pop())
    if len(paths := {path for each in requests for path in each.image}) > MOST_PICTURES:
        raise UserError(f"the prompts have {len(paths):,} pictures, over the limit of {MOST_PICTURES:,}: use fewer")
    seen = Inputs(requests).seen
    return {path: seen[path] for path in paths}


class PromptSet(Dataset):
    """The distinct rows of --prompts, each with the flags' size or its own, and any picture. Its latents are zeros."""

    weighted = masked = False
    captioned = True
    pictures = None

    def __init__(self, flags: Flags, model: Model, vae: VAE) -> None:
        # A row may set only what these flags name. The student learns one guidance, and has one number of steps.
        columns = Flags(**flags.pick("prompts encoding frames height width"), prompt=None, per_prompt=1, image=())
        requests = read_requests(columns)
        seen = _pictures(requests, model)
        self.edits = bool(seen)
        no_parts: Any = None
        outline = DiTPipeline(model, vae, no_parts, no_parts)
        sizes = (([seen[path] for path in each.image], each.frames, each.height, each.width) for each in requests)
        shapes = [tuple(outline.choose_shape(*size)) for size in sizes]
        for shape in set(shapes):
            model.family.check_frames(shape[0])
            outline.reference_sizes(list(seen.values())[:1], shape)  # this refuses an edit of several frames
        images = list(dict.fromkeys(zip((each.prompt for each in requests), shapes, (each.image for each in requests))))
        rows = [(prompt, shape, *(seen[path].digest for path in paths)) for prompt, shape, paths in images]
        self._prompts = np.array([row[0] for row in rows], object)
        self.shapes = [shape for _, shape, _ in images]  # (T, H, W) in pixels
        self._latents = [vae.latent_shape(t, h + -h % vae.spatial, w + -w % vae.spatial) for t, h, w in self.shapes]
        encode = functools.cache(functools.partial(_reference, model.spec, vae))
        uses = [] if flags.dry_run else [(path, shape) for _, shape, paths in images for path in paths]
        self._references = [encode(*use) for use in (progress(uses, unit="picture") if uses else ())]
        buckets = collections.defaultdict(list)
        for sample, shape in enumerate(self._latents):
            buckets[shape[1:]].append(sample)
        self.buckets = {extent: np.array(buckets[extent]) for extent in sorted(buckets)}
        self.spec = model.spec.replace(shape=list(collections.Counter(self.shapes).most_common(1)[0][0]))
        self.parts = [Part(str(flags.prompts), None, range(len(rows)), {flags.prompts: len(rows)})]
        self._repeats = np.full(len(rows), math.ceil(FULL_BATCHES * flags.batch / len(rows)))
        self.captions_fingerprint = combine([], rows)[:12]
        self.fingerprint = f"{len(rows)} prompts, {self.captions_fingerprint}"

    def held_out(self, count: int | None) -> np.ndarray:
        """Returns the samples of so many prompts, at all their sizes. More prompts change that choice little."""
        texts = sorted(set(self._prompts), key=lambda text: combine([text]))
        count = min(len(texts) // HELD_OUT_SHARE, MOST_HELD_OUT) if count is None else count
        if count >= len(texts):
            raise UserError(f"--val-samples {count} leaves none of the {len(texts)} prompts to learn from")
        chosen = set(texts[:count])
        return np.flatnonzero([prompt in chosen for prompt in self._prompts])

    def __len__(self) -> int:
        return len(self._prompts)

    def _read(self, ids: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        ids = ids % len(self)
        arrays = {"captions": self._prompts[ids]} if "captions" in names else {}
        if "latents" in names:
            arrays["latents"] = np.zeros((len(ids), *self._latents[ids[0]]), np.float32)
        for name in {"references", "reference_latents"} & set(names):
            arrays[name] = np.stack([self._references[sample][name] for sample in ids])
        return arrays
