"""A training run's settings, from its shards, the model that it starts from, and the flags."""

import contextlib
from pathlib import Path

import numpy as np

from ..console import log, warn
from ..data.dataset import Dataset
from ..errors import UserError
from ..models import hub, joyai
from ..models.encoders import TextEncoder, check_text_encoder
from ..models.family import Family
from ..models.settings import ChangedVAE, Settings
from .flags import Flags
from .lasting import Lasting

PIXEL_SHIFT = 5.0  # raw pixels are redundant, so what a picture shows is decided at very high noise
DEFAULT_VAE_CHANNELS = 4
CHECKED_CAPTIONS = 1024


def recorded_by_init(flags: Flags, family: Family, lasting: Lasting) -> Settings:
    return family.read_settings(flags.init) if flags.init and lasting.follows_init else Settings()


def _with_digest(model: Settings) -> Settings:
    """Finds the digest of a published model's VAE, which tells it from the shards' even if that one has gone."""
    with contextlib.suppress(UserError):
        return model.measured(model.load_vae())
    return model


def _choose_vae(dataset: Dataset, model: Settings, vae: str | None, vae_config: str | None) -> Settings:
    data = dataset.settings
    if dataset.bare and (vae or model.vae):  # what the shards are taken for is only a guess
        data = data.but(vae=model.vae, vae_config=model.vae_config, vae_digest=model.vae_digest)
    chosen = data.with_flags(vae=vae, vae_config=vae_config)
    if vae or vae_config or (dataset.bare and model.vae and not model.spatial):
        chosen = chosen.measured(chosen.load_vae())
    elif dataset.bare and model.vae:
        chosen = chosen.but(channels=model.channels, spatial=model.spatial, temporal=model.temporal, patch=model.patch)
    elif dataset.bare and data.channels != DEFAULT_VAE_CHANNELS:
        raise UserError(f"the shards have {data.channels} channels and don't name their VAE: give --vae")
    if chosen.channels != data.channels:
        raise UserError(f"--vae {chosen.vae} has {chosen.channels} channels and the shards have {data.channels}")
    if not dataset.bare and not data.same_latents(chosen):
        cure = "give the VAE that did, or make the shards again"
        raise UserError(f"'{chosen.vae}' gives other latents than the '{data.vae}' that made the shards: {cure}")
    if model.vae and not model.vae_digest and chosen.vae_digest and model.vae != chosen.vae:
        model = _with_digest(model)
    if model.vae and not model.same_latents(chosen):
        problem = f"--init was trained on the latents of '{model.vae}', and the shards hold those of '{chosen.vae}'"
        if not vae:
            cure = f"make them with prep_latents.py --model, or pass --vae {chosen.vae} to retrain it on these"
            raise UserError(f"{problem}: {cure}")
        warn(f"{problem}: it has to learn them anew")
    if model.vae and hub.is_gone(str(chosen.vae)):  # the model's folder has moved since prep
        return chosen.but(vae=model.vae, vae_config=model.vae_config, vae_digest=model.vae_digest)
    return chosen


def check_vae(settings: Settings) -> None:
    """Refuses a VAE that was replaced under its path. A run needs none, so one that can't be had is no obstacle."""
    if settings.vae_digest and Path(str(settings.vae)).exists():
        try:
            settings.load_vae()
        except UserError as error:
            if isinstance(error, ChangedVAE):
                raise


def _choose_text(settings: Settings, dataset: Dataset, model: Settings, flags: Flags) -> Settings:
    if model.t5:  # the captions are read as the model learned to read them, whatever prep was told
        settings = settings.but(t5=model.t5, template=model.template, clip=model.clip or settings.clip)
        if model.template or dataset.settings.template:
            settings = settings.but(t5_len=model.t5_len)
    settings = settings.with_flags(t5=flags.t5, t5_len=flags.t5_len, clip=flags.clip)
    if flags.t5 and settings.template and not model.t5 and not settings.reads_as_joyai():
        settings = settings.but(template=None)
    if dataset.captioned and settings.clip and not settings.clip_len:
        settings = settings.but(clip_len=model.clip_len or Settings.clip_len)
    if flags.t5_len and not dataset.captioned:
        raise UserError("--t5-len does not apply: the shards have token ids and no captions")
    check_text_encoder(str(settings.t5), settings.t5_len)
    return settings


def _guess_conventions(init: str, settings: Settings) -> Settings:
    """For weights that came without their pipeline's files."""
    if settings.template == joyai.TEMPLATE:
        log(f"'{init}' does not say how it was trained: it is taken for JoyAI-Image, for which the shards were made")
        return Settings.read(joyai.PUBLISHED | {"editing": "either"})
    settings.refuse_if_joyai(init)
    return Settings()


def choose_settings(flags: Flags, dataset: Dataset, start: Settings) -> Settings:
    """How the run reads its shards, which the saved model records for sampling. `start` is `recorded_by_init`."""
    settings = _choose_vae(dataset, start, flags.vae, flags.vae_config)
    settings = _choose_text(settings, dataset, start, flags)
    if flags.init and not start.t5:
        start = _guess_conventions(flags.init, settings)
    if flags.pooled_clip and not settings.clip_len:
        raise UserError("--pooled-clip needs a CLIP model: give --clip, or make the shards again without --clip none")
    if flags.repa and not settings.dino_dim:
        raise UserError("--repa needs teacher features: make the shards again with --dino")
    if start.scheduler and not dataset.captioned:
        raise UserError(f"{start.template} reads captions, and these shards have none: make them with prep_latents.py")
    if dataset.edits and not start.editing:
        raise UserError("the shards hold editing pairs, which only JoyAI-Image-Edit can learn from: give it as --init")
    if dataset.edits and (flags.token_drop or flags.repa):
        raise UserError("--token-drop and --repa don't apply to editing pairs: leave them out")
    t, h, w = max(dataset.buckets, key=lambda extent: len(dataset.buckets[extent]))
    return settings.but(
        shape=[1 + (t - 1) * settings.temporal, h * settings.spatial, w * settings.spatial],
        shift=flags.shift or start.shift,
        least_shift=PIXEL_SHIFT if settings.vae == "pixels" and not flags.init else start.least_shift,
        rescale_guidance=start.rescale_guidance,
        editing=start.editing,
        fps=settings.fps or start.fps,
        **{name: start[name] for name in ("guidance_rule", "scheduler", "steps", "guidance", "negative_prompt")},
    )


def check_encoder(start: Settings, encoder: TextEncoder) -> None:
    if not start.same_text(encoder):
        cure = "leave out --t5 and --clip, or give the folder that it has moved to"
        raise UserError(f"--init was trained with the text encoder '{start.t5}', and '{encoder.name}' differs: {cure}")


def some_samples(dataset: Dataset) -> np.ndarray:
    """Spread evenly over the shards."""
    return np.linspace(0, len(dataset) - 1, min(len(dataset), CHECKED_CAPTIONS)).astype(int)


def check_captions(dataset: Dataset, settings: Settings) -> None:
    """Captions are tokenised for the model being trained. Ids without captions can't be, and must be its own."""
    made = dataset.settings
    if dataset.captioned and all(settings[key] == made[key] for key in ("t5", "t5_len", "template")):
        return  # prep has counted the captions that are cut
    tokenizer = settings.load_tokenizer()
    samples = some_samples(dataset)
    if dataset.captioned:
        captions = dataset.captions(samples)
        if cut := tokenizer(captions, trim=True).truncated:
            cure = f"--t5-len {tokenizer.length_to_fit(captions)} fits them all"
            warn(f"{cut} of {len(samples)} captions looked at are cut to {settings.t5_len} tokens: {cure}")
        return
    tokens = dataset.read(samples, ["t5_ids", "t5_mask"])
    rows = [ids[mask.bool()].tolist() for ids, mask in zip(tokens["t5_ids"], tokens["t5_mask"])]
    if not tokenizer.could_have_made(rows):
        cure = "make them again with prep_latents.py, or give the --t5 that made the ids"
        raise UserError(f"the shards have no captions, only token ids, and not those of '{settings.t5}': {cure}")
