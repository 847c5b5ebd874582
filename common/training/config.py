"""The model's spec and config for a run, from its shards, the model that it starts from, and the flags."""

import contextlib
from pathlib import Path

import numpy as np

from ..cli import Flags
from ..console import warn
from ..data.dataset import Dataset
from ..errors import UserError
from ..models import hub
from ..models.families import spec_of_bare_weights, text_family
from ..models.family import Config, Family
from ..models.load import Model, check_widths, is_own_text_encoder, load_tokenizer, single_files
from ..models.spec import ChangedVAE, ModelSpec
from ..models.text import TextEncoder, check_text_encoder, text_width
from .plan import RunDefaults

PIXEL_SHIFT = 5.0  # raw pixels are redundant, so what a picture shows is decided at very high noise
DEFAULT_VAE_CHANNELS = 4
CHECKED_CAPTIONS = 1024
INHERITED = "rescale_guidance guidance_rule scheduler steps guidance guidance_2 negative_prompt"  # from --init's spec
INHERITED += " editing first_frame boundary"
FAMILY_FLAGS = "model pooled_clip token_drop repa fused_kernels"  # not every family takes these


def _with_digest(model: ModelSpec) -> ModelSpec:
    """Finds the digest of a published model's VAE, which tells it from the shards' even if that one has gone."""
    with contextlib.suppress(UserError):
        return model.measured(model.load_vae())
    return model


def _choose_vae(dataset: Dataset, model: ModelSpec, vae: str | None, vae_config: str | None) -> ModelSpec:
    data = dataset.spec
    if dataset.bare and (vae or model.vae):  # what the shards are taken for is only a guess
        data = data.replace(vae=model.vae, vae_config=model.vae_config, vae_digest=model.vae_digest)
    chosen = data.with_flags(vae=vae, vae_config=vae_config)
    if vae or vae_config or (dataset.bare and model.vae and not model.spatial):
        chosen = chosen.measured(chosen.load_vae())
    elif dataset.bare and model.vae:
        chosen = chosen.replace(
            channels=model.channels, spatial=model.spatial, temporal=model.temporal, patch=model.patch
        )
    elif dataset.bare and data.channels != DEFAULT_VAE_CHANNELS:
        raise UserError(f"the shards have {data.channels} channels and don't name their VAE: give --vae")
    if chosen.channels != data.channels:
        raise UserError(f"--vae {chosen.vae} has {chosen.channels} channels and the shards have {data.channels}")
    if not dataset.bare and not data.same_latents(chosen):
        cure = "give the VAE that did, or make the shards again"
        raise UserError(f"'{chosen.vae}' gives other latents than the '{data.vae}' that made the shards: {cure}")
    if (
        model.vae
        and not model.vae_digest
        and chosen.vae_digest
        and model.vae != chosen.vae
        and not model.is_spared_by(chosen)
    ):
        model = _with_digest(model)
    if model.vae and not model.same_latents(chosen):
        problem = f"--init was trained on the latents of '{model.vae}', and the shards hold those of '{chosen.vae}'"
        if not vae:
            cure = f"make them with prep_latents.py --model, or pass --vae {chosen.vae} to retrain it on these"
            raise UserError(f"{problem}: {cure}")
        warn(f"{problem}: it has to learn them anew")
    if model.vae and hub.is_gone(str(chosen.vae)):  # the model's folder has moved since prep
        return chosen.replace(vae=model.vae, vae_config=model.vae_config, vae_digest=model.vae_digest)
    return chosen


def check_vae(spec: ModelSpec) -> None:
    """Refuses a VAE that was replaced under its path. A run needs none, so one that can't be had is no obstacle."""
    if spec.vae_digest and Path(str(spec.vae)).exists():
        try:
            spec.load_vae()
        except UserError as error:
            if isinstance(error, ChangedVAE):
                raise


def _choose_text(spec: ModelSpec, dataset: Dataset, model: ModelSpec, flags: Flags) -> ModelSpec:
    if model.t5:  # the captions are read as the model learned to read them, whatever prep was told
        spec = spec.replace(t5=model.t5, text_family=model.text_family, clip=model.clip or spec.clip)
        spec = spec.replace(
            t5_file=model.t5_file, clip_file=model.clip_file, vision=model.vision, vision_file=model.vision_file
        )
        if model.text_family or dataset.spec.text_family:
            spec = spec.replace(t5_len=model.t5_len)
    given = {name: value for name, value in flags.pick("t5 t5_len clip").items() if value}
    files = single_files(flags.transformer, flags.text_encoder, [*given, "vae"])  # the VAE is that of the shards
    spec = spec.with_flags(**given, **files)
    if flags.t5 and spec.text_family and not model.t5 and not text_family(spec).takes_encoder(str(spec.t5)):
        spec = spec.replace(text_family=None)
    if dataset.captioned and spec.clip and not spec.clip_len:
        spec = spec.replace(clip_len=model.clip_len or ModelSpec.clip_len)
    if flags.t5_len and not dataset.captioned:
        raise UserError("--t5-len does not apply: the shards have token ids and no captions")
    check_text_encoder(str(spec.t5), spec.t5_len)
    return spec


def start_spec(init: Model | None, defaults: RunDefaults) -> ModelSpec:
    """Returns what the run takes from the model that it starts from."""
    return init.recorded.replace(**defaults.published) if init and defaults.follows_init else ModelSpec()


def choose_spec(flags: Flags, dataset: Dataset, init: Model | None, defaults: RunDefaults) -> ModelSpec:
    """Returns how the run reads its shards, which the saved model records for sampling."""
    start = start_spec(init, defaults)
    spec = _choose_vae(dataset, start, flags.vae, flags.vae_config)
    spec = _choose_text(spec, dataset, start, flags)
    if flags.init and not start.t5:
        start = spec_of_bare_weights(flags.init, spec)
    if flags.pooled_clip and not spec.clip_len:
        raise UserError("--pooled-clip needs a CLIP model: give --clip, or make the shards again without --clip none")
    if flags.repa and not spec.dino_dim:
        raise UserError("--repa needs teacher features: make the shards again with --dino")
    if start.scheduler and not dataset.captioned:
        raise UserError(
            f"{text_family(start).title} reads captions, and these shards have none: make them with prep_latents.py"
        )
    if dataset.edits and not (start.editing or start.first_frame == "beside"):
        raise UserError(
            "the shards hold editing pairs, which only a model that edits can learn from: give one as --init"
        )
    if text_family(start).needs_reference(start) and not dataset.edits:
        raise UserError("--init learns only from editing pairs: make the shards with --references or --reference-field")
    if dataset.edits and (flags.token_drop or flags.repa):
        raise UserError("--token-drop and --repa don't apply to editing pairs: leave them out")
    if init:
        init.family.check_frames(1 + (max(frames for frames, _, _ in dataset.buckets) - 1) * spec.temporal)
    is_for_video = start.shape[0] > 1  # stills then only add to what its clips show

    def prominence(extent: tuple[int, ...]) -> tuple[bool, int]:
        """Pictures that are kept in several sizes count by their area, so that the model draws at the large one."""
        area = 1 if dataset.pictures is None else extent[1] * extent[2]
        return is_for_video and extent[0] > 1, area * len(dataset.buckets[extent])

    t, h, w = max(dataset.buckets, key=prominence)
    least_shift = PIXEL_SHIFT if spec.vae == "pixels" and not flags.init else start.least_shift
    return spec.replace(
        shape=[1 + (t - 1) * spec.temporal, h * spec.spatial, w * spec.spatial],
        shift=flags.shift or start.shift,
        least_shift=defaults.least_shift or least_shift,
        fps=spec.fps or start.fps,
        text_only=start.text_only and bool(flags.lora_rank),
        sigmas=start.sigmas if flags.lora_rank else None,  # full training undoes a distillation
        **{name: getattr(start, name) for name in INHERITED.split()},
    )


def choose_config(flags: Flags, family: Family, init: Model | None, spec: ModelSpec | None, local: bool) -> Config:
    """Returns the transformer's shape, and refuses flags and data that don't fit it. A dry run may have no `spec`."""
    for flag in (f"--{name.replace('_', '-')}" for name, given in flags.pick(FAMILY_FLAGS).items() if given):
        if flag not in family.training_flags:
            raise UserError(f"{flag} does not apply to {family.title}: leave it out")
    widths = {"text_dim": text_family(spec).text_width(spec)} if spec else {}
    widths |= {"pooled_dim": text_width(str(spec.clip))} if spec and flags.pooled_clip else {}
    config = init.config if init else family.new_config(flags.model, spec, widths, local)
    if flags.token_drop and not config.route:
        raise UserError("--token-drop needs a model with at least 3 layers")
    if spec is None:
        return config
    family.check_spec(str(flags.init), config, spec)
    check_widths(config, spec)
    if widths.get("pooled_dim", config.pooled_dim) != config.pooled_dim:
        raise UserError(
            f"the model has pooled_dim {config.pooled_dim} and the data needs {widths['pooled_dim']}: match them"
        )
    if config.pooled_dim and not spec.clip_len:
        raise UserError("the model takes pooled CLIP features: make the shards again without --clip none")
    return config


def check_encoder(start: ModelSpec, encoder: TextEncoder) -> None:
    if not is_own_text_encoder(start, encoder):
        cure = "leave out --t5, --clip and --text-encoder, or give the folder that it has moved to"
        raise UserError(f"--init was trained with the text encoder '{start.t5}', and '{encoder.name}' differs: {cure}")


def some_samples(dataset: Dataset) -> np.ndarray:
    """Returns the ids of some samples, spread evenly over the shards."""
    return np.linspace(0, len(dataset) - 1, min(len(dataset), CHECKED_CAPTIONS)).astype(int)


def check_captions(dataset: Dataset, spec: ModelSpec) -> None:
    """Warns of captions that are cut. Refuses token ids without captions if they are not the model's own."""
    made = dataset.spec
    if dataset.captioned and all(getattr(spec, key) == getattr(made, key) for key in ("t5", "t5_len", "text_family")):
        return  # prep has counted the captions that are cut
    tokenizer = load_tokenizer(spec)
    samples = some_samples(dataset)
    if dataset.captioned:
        captions = dataset.captions(samples)
        if cut := tokenizer(captions, trim=True).truncated:
            cure = f"--t5-len {tokenizer.length_to_fit(captions)} fits them all"
            warn(f"{cut} of {len(samples)} captions looked at are cut to {spec.t5_len} tokens: {cure}")
        return
    tokens = dataset.read(samples, ["t5_ids", "t5_mask"])
    rows = [ids[mask.bool()].tolist() for ids, mask in zip(tokens["t5_ids"], tokens["t5_mask"])]
    if not tokenizer.could_have_made(rows):
        cure = "make them again with prep_latents.py, or give the --t5 that made the ids"
        raise UserError(f"the shards have no captions, only token ids, and not those of '{spec.t5}': {cure}")
