"""A training run's settings, from its shards, the model that it starts from, and the flags."""

from typing import Any

import numpy as np

from ..console import warn
from ..data.dataset import Dataset
from ..errors import UserError
from ..models.encoders import check_text_encoder
from ..models.settings import Settings

PIXEL_SHIFT = 5.0  # raw pixels are redundant, so what a picture shows is decided at very high noise
DEFAULT_VAE_CHANNELS = 4
CHECKED_CAPTIONS = 1024


def _choose_vae(dataset: Dataset, model: Settings, vae: str | None, vae_config: str | None) -> Settings:
    data = dataset.settings
    if dataset.bare and (vae or model.vae):  # what the shards are taken for is only a guess
        data = data.but(vae=model.vae, vae_config=model.vae_config)
    chosen = data.with_flags(vae=vae, vae_config=vae_config)
    if vae or (dataset.bare and model.vae and not model.spatial):
        chosen = chosen.measured(chosen.load_vae())
    elif dataset.bare and model.vae:
        chosen = chosen.but(channels=model.channels, spatial=model.spatial, temporal=model.temporal, patch=model.patch)
    elif dataset.bare and data.channels != DEFAULT_VAE_CHANNELS:
        raise UserError(f"the shards have {data.channels} channels and don't name their VAE: give --vae")
    if chosen.channels != data.channels:
        raise UserError(f"--vae {chosen.vae} has {chosen.channels} channels and the shards have {data.channels}")
    if not dataset.bare and not data.same_latents(chosen):
        warn(f"--vae {vae} gives other latents than '{data.vae}', which made the shards: samples will look wrong")
    if model.vae and not model.same_latents(chosen):
        problem = f"--init was trained on the latents of '{model.vae}', and the shards hold those of '{chosen.vae}'"
        if not vae:
            cure = f"make them with prep_latents.py --model, or pass --vae {chosen.vae} to retrain it on these"
            raise UserError(f"{problem}: {cure}")
        warn(f"{problem}: it has to learn them anew")
    return chosen


def _choose_text(settings: Settings, dataset: Dataset, model: Settings, flags: dict[str, Any]) -> Settings:
    if model.t5:  # the captions are read as the model learned to read them, whatever prep was told
        settings = settings.but(t5=model.t5, template=model.template, clip=model.clip or settings.clip)
        if model.template or dataset.settings.template:
            settings = settings.but(t5_len=model.t5_len)
    settings = settings.with_flags(**flags)
    if flags["t5"] and settings.template and not model.t5 and not settings.reads_as_joyai():
        settings = settings.but(template=None)
    if dataset.captioned and settings.clip and not settings.clip_len:
        settings = settings.but(clip_len=model.clip_len or Settings.clip_len)
    if flags["t5_len"] and not dataset.captioned:
        raise UserError("--t5-len does not apply: the shards have token ids and no captions")
    check_text_encoder(str(settings.t5), settings.t5_len)
    return settings


def choose_settings(dataset: Dataset, model: Settings | None, **flags: Any) -> Settings:
    """model: what --init records. flags: `vae`, `vae_config`, `t5`, `t5_len`, `clip` and `shift`, None if not given."""
    start = model or Settings()
    settings = _choose_vae(dataset, start, flags["vae"], flags["vae_config"])
    settings = _choose_text(settings, dataset, start, {name: flags[name] for name in ("t5", "t5_len", "clip")})
    t, h, w = max(dataset.buckets, key=lambda extent: len(dataset.buckets[extent]))
    return settings.but(
        shape=[1 + (t - 1) * settings.temporal, h * settings.spatial, w * settings.spatial],
        shift=flags["shift"] or start.shift,
        least_shift=PIXEL_SHIFT if settings.vae == "pixels" and model is None else start.least_shift,
        rescale_guidance=start.rescale_guidance,
        editing=start.editing,
    )


def some_samples(dataset: Dataset) -> np.ndarray:
    """Spread evenly over the shards."""
    return np.linspace(0, len(dataset) - 1, min(len(dataset), CHECKED_CAPTIONS)).astype(int)


def check_captions(dataset: Dataset, settings: Settings) -> None:
    """Captions are tokenised for the model being trained. Ids without captions can't be, and must be its own."""
    made = dataset.settings
    if dataset.captioned and all(settings[key] == made[key] for key in ("t5", "t5_len", "template")):
        return  # prep has counted the captions that are cut
    tokenizer, samples = settings.load_tokenizer(), some_samples(dataset)
    if dataset.captioned:
        if cut := tokenizer(dataset.captions(samples), trim=True).truncated:
            warn(f"{cut} of {len(samples)} captions looked at are cut to {settings.t5_len} tokens: raise --t5-len")
        return
    tokens = dataset.read(samples, ["t5_ids", "t5_mask"])
    rows = [ids[mask.bool()].tolist() for ids, mask in zip(tokens["t5_ids"], tokens["t5_mask"])]
    if not tokenizer.could_have_made(rows):
        cure = "make them again with prep_latents.py, or give the --t5 that made the ids"
        raise UserError(f"the shards have no captions, only token ids, and not those of '{settings.t5}': {cure}")
