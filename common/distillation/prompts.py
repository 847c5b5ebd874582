"""A prompts file as a training set, whose samples have a caption and a size, and no picture."""

import collections
import math
from collections.abc import Sequence

import numpy as np

from ..cli import Flags
from ..data.dataset import Dataset, Part
from ..errors import UserError
from ..models.load import Model
from ..models.vae import VAE
from ..runtime.hashes import combine
from ..sampling.prompts import read_requests

FULL_BATCHES = 64  # in an epoch at least, so that the short batch at its end is rare
HELD_OUT_SHARE, MOST_HELD_OUT = 20, 8  # one prompt in 20 is kept for the report


class PromptSet(Dataset):
    """The distinct prompts of --prompts, each with the flags' size or its own. Its latents are zeros."""

    bare = weighted = edits = masked = False
    captioned = True
    pictures = None

    def __init__(self, flags: Flags, model: Model, vae: VAE) -> None:
        # A row may set only what these flags name. The student learns one guidance, and has one number of steps.
        columns = Flags(**flags.pick("prompts encoding frames height width"), prompt=None, per_prompt=1)
        requests = read_requests(columns)
        sizes = ((each.frames, each.height, each.width) for each in requests)
        shapes = [tuple(given or own for given, own in zip(size, model.spec.shape)) for size in sizes]
        for frames in {shape[0] for shape in shapes}:
            model.family.check_frames(frames)
        rows = list(dict.fromkeys(zip((each.prompt for each in requests), shapes)))
        self._prompts = np.array([prompt for prompt, _ in rows], object)
        self.shapes = [shape for _, shape in rows]  # (T, H, W) in pixels
        self._latents = [vae.latent_shape(t, h + -h % vae.spatial, w + -w % vae.spatial) for t, h, w in self.shapes]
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
        return arrays
