"""What a training step computes: each sample's noise, timestep and dropout, and its loss."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..data.dataset import Dataset
from ..models.encoders import Conditioning, TextEncoder
from ..models.family import Config
from ..models.packing import count_runs
from ..sampling.flow import FlowScheduler
from ..sparse import patch_grid
from .texts import Texts

Batch = dict[str, Any]  # tensors, but for what `Texts` puts in
# The keys of the trained ModuleDict, and so the prefixes of a checkpoint's tensors.
DENOISER = "dit"
REPA_HEAD = "repa"
SHARED_PART = 0.8  # of the mean of a picture's teacher features, which is taken away
TABLE_TOKENS = 32_768  # the most that are encoded ahead


@dataclass(frozen=True)
class Recipe:
    seed: int = 0
    timesteps: str = "logit-normal"
    caption_dropout: float = 0.0
    token_drop: float = 0.0
    repa: float = 0.0
    packs: bool = False  # whether the model leaves out the captions' padding

    def kept(self, tokens: int) -> int:
        return max(1, round(tokens * (1 - self.token_drop)))


def on_device(batch: Batch, device: torch.device) -> Batch:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), batch)


def repa_head(config: Config, teacher_dim: int) -> nn.Module:
    inner = 2 * config.hidden_size
    return nn.Sequential(nn.Linear(config.hidden_size, inner), nn.SiLU(), nn.Linear(inner, teacher_dim))


def with_contrast(teacher: Tensor) -> Tensor:
    """(B, N, D), without most of what all tokens share, so that it teaches the layout (iREPA's spatial norm)."""
    deviation, mean = torch.std_mean(teacher, dim=1, correction=0, keepdim=True)
    return (teacher - SHARED_PART * mean) / (deviation + 1e-6)


class Objective:
    def __init__(
        self,
        dataset: Dataset,
        encoder: TextEncoder,
        flow: FlowScheduler,
        predict: Callable[..., Any] = operator.call,
        texts: Texts | None = None,
    ) -> None:
        """`predict` is a `Family`'s. With `texts`, captions are not tokenised here."""
        self.dataset = dataset
        self.encoder = encoder
        self.flow = flow
        self.predict = predict
        self.texts = texts
        self.prompts: list[Conditioning] = []  # for previews, encoded: the negative one, and then the others
        self.teacher_contrast = False  # whether the teacher's features go through `with_contrast`
        self.empty = encoder.tokenize([""])
        self._table: tuple[Tensor, ...] = ()
        if len(dataset) <= 100_000 and not texts:
            self._encode_ahead()

    @property
    def needs_encoder(self) -> bool:
        return not (self._table or (self.texts and self.texts.are_kept))

    def _distinct_tokens(self) -> tuple[Batch, Tensor] | None:
        """The set's different captions, and which of them each sample has, with the empty caption's last."""
        everyone = np.arange(len(self.dataset))
        if self.dataset.captioned:
            captions = [*self.dataset.captions(everyone), ""]
            numbers = {caption: i for i, caption in enumerate(dict.fromkeys(captions))}
            if len(numbers) > TABLE_TOKENS // 8:
                return None
            return self.encoder.tokenize(list(numbers), trim=True), torch.tensor([numbers[c] for c in captions])
        tokens = self.dataset.read(everyone, list(self.empty))
        rows = torch.cat([torch.cat([tokens[name].long(), empty.long()]) for name, empty in self.empty.items()], dim=1)
        distinct, row_of = rows.unique(dim=0, return_inverse=True)
        widths = [empty.shape[1] for empty in self.empty.values()]
        return dict(zip(self.empty, distinct.split(widths, dim=1))), row_of

    def _encode_ahead(self) -> None:
        """A small set of captions is encoded once, in a fixed order, and the text encoder leaves the loop."""
        found = self._distinct_tokens()
        if found is None or found[0]["t5_ids"].numel() > TABLE_TOKENS:
            return
        tokens, self._row_of = found
        chunks = zip(*(array.split(64) for array in tokens.values()))
        parts = [self.encoder(dict(zip(tokens, chunk))) for chunk in chunks]
        text, mask, *pooled = (torch.cat(part) for part in zip(*parts))
        used = int(mask.any(0).nonzero().max()) + 1
        self._table = (text[:, :used], mask[:, :used], *pooled)
        self._table_masks = self._table[1].cpu()

    @property
    def text_length(self) -> int:
        """The most text tokens that the model gets."""
        return self._table[0].shape[1] if self._table else self.encoder.tokenizer.length

    def text_length_of(self, batch: Batch) -> int:
        if self.texts:
            return batch["text"][0].shape[1] if "text" in batch else self.text_length
        return self.text_length if self._table else batch["t5_ids"].shape[1] - self.encoder.tokenizer.dropped

    def _read(self, ids: np.ndarray, names: list[str]) -> tuple[Batch, Any]:
        """The named arrays and, unless they are encoded ahead, the samples' captions or token ids."""
        if self._table:
            return self.dataset.read(ids, names), None
        if self.dataset.captioned:  # the shards' ids may be another encoder's
            return self.dataset.read_with_captions(ids, names)
        batch = self.dataset.read(ids, [*names, *self.empty])
        return batch, {name: batch.pop(name) for name in self.empty}

    def _captions(self, ids: np.ndarray, stored: Any, dropped: Tensor) -> Batch:
        """The samples' captions in the form that `text` takes, with the empty one where `dropped`."""
        if self._table:
            return {"rows": self._row_of[torch.from_numpy(ids % len(self.dataset)).masked_fill(dropped, -1)]}
        if self.dataset.captioned:
            captions = ["" if drop else text for text, drop in zip(stored, dropped.tolist())]
            return self.texts.request(ids, captions) if self.texts else self.encoder.tokenize(captions, trim=True)
        return {name: torch.where(dropped[:, None], self.empty[name].long(), stored[name].long()) for name in stored}

    def draw(self, ids: np.ndarray, weights: np.ndarray, step: int, recipe: Recipe) -> Batch:
        """A micro-batch on the host. Each sample has its own generator, so no split over ranks changes it."""
        wanted = {"latents": True, "dino": recipe.repa, "reference_latents": self.dataset.edits}
        batch, stored = self._read(ids, [name for name, needed in wanted.items() if needed])
        shape = batch["latents"].shape
        tokens = math.prod(patch_grid(shape[2:], self.flow.patch_size))
        uniform = recipe.timesteps == "uniform"
        noise = np.empty(shape, np.float32)
        chances = np.empty((len(ids), 2), np.float32)  # of caption dropout, and of sigma
        keep = []
        for i, sample in enumerate(ids.tolist()):
            rng = np.random.default_rng([recipe.seed, step, sample, 1])
            chances[i, 0] = rng.random()
            chances[i, 1] = rng.random() if uniform else rng.standard_normal()
            rng.standard_normal(dtype=np.float32, out=noise[i])
            if recipe.token_drop:
                keep.append(np.sort(rng.permutation(tokens)[: recipe.kept(tokens)]))
        dropout, sigma = torch.from_numpy(chances).unbind(1)
        sigma = self.flow.shifted(sigma if uniform else sigma.sigmoid(), shape[2:])
        batch |= {"noise": torch.from_numpy(noise), "sigma": sigma, "weights": torch.from_numpy(weights)}
        if keep:
            batch["keep"] = torch.from_numpy(np.stack(keep))
        batch |= self._captions(ids, stored, dropout < recipe.caption_dropout)
        mask = self._mask(batch)
        batch["unpadded"] = mask is not None and bool(mask.all())
        if mask is not None and recipe.packs:
            batch["text_runs"] = count_runs(mask, tokens)
        return batch

    def _mask(self, batch: Batch) -> Tensor | None:
        """The text's, on the host. None if the captions are yet to be encoded, or `Texts` has found no padding."""
        if self.texts:
            return batch["text"][1] if "text" in batch else None
        if self._table:
            return self._table_masks[batch["rows"]]
        return batch["t5_mask"][:, self.encoder.tokenizer.dropped :]

    def references(self, batch: Batch) -> dict[str, Any]:
        """The model's argument for an edit."""
        return {"references": [batch["reference_latents"].float()]} if "reference_latents" in batch else {}

    def text(self, batch: Batch) -> Conditioning:
        if self.texts:
            return self.texts.states(batch)
        states, mask, *pooled = [part[batch["rows"]] for part in self._table] if self._table else self.encoder(batch)
        return [states, None if batch.get("unpadded") else mask, *pooled]

    def _misalignment(self, projected: Tensor, batch: Batch) -> Tensor:
        """(B,): one minus the mean cosine between the model's projected tokens (B, K, D) and the teacher's."""
        teacher = batch["dino"].float()  # (B, t, h, w, D)
        grid = patch_grid(batch["latents"].shape[2:], self.flow.patch_size)
        if teacher.shape[1:4] != grid:  # the model has another patch size than prep assumed
            teacher = F.adaptive_avg_pool3d(teacher.movedim(-1, 1), grid).movedim(1, -1)  # type: ignore[arg-type]
        teacher = teacher.flatten(1, 3)
        if self.teacher_contrast:
            teacher = with_contrast(teacher)
        if "keep" in batch:
            teacher = teacher.take_along_dim(batch["keep"][..., None], dim=1)
        return 1 - F.cosine_similarity(projected.float(), teacher, dim=-1).mean(1)

    def losses(self, model: nn.ModuleDict, batch: Batch) -> Tensor:
        """This micro-batch's share of the step's (flow loss, alignment loss)."""
        batch = on_device(batch, self.encoder.device)
        clean = batch["latents"].float()
        sigma = batch["sigma"].view(-1, 1, 1, 1, 1)
        inputs = (clean.lerp(batch["noise"], sigma), 1000 * batch["sigma"], *self.text(batch))
        options = {"keep": batch["keep"]} if "keep" in batch else self.references(batch)
        options |= {"text_runs": batch["text_runs"]} if "text_runs" in batch else {}
        if "dino" in batch:
            output, features = self.predict(model[DENOISER], *inputs, **options, features=True)
            alignment = self._misalignment(model[REPA_HEAD](features), batch)
        else:
            output = self.predict(model[DENOISER], *inputs, **options)
            alignment = torch.zeros_like(batch["sigma"])
        flow = self.flow.loss(output, clean, batch["noise"], sigma)
        return (torch.stack([flow, alignment]) * batch["weights"]).sum(1)
