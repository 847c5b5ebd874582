"""What belongs with a DiT's weights: its VAE, its text encoding and its schedule. The record also decides what fits.

It travels from shards to checkpoints to models, and every default is here.
"""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self, get_type_hints

import torch

from ..cli import model_name, pick_dtype
from ..console import warn
from ..errors import UserError, differences
from . import joyai
from .encoders import DEFAULT_CLIP, TextEncoder, text_config, text_width
from .joyai_text import JoyTextEncoder
from .known import FAMILIES
from .stock_text import StockEncoder, stock_tokenizer
from .tokens import Tokenizer
from .vae import VAE
from .vae_files import config_to_borrow

MAX_SIDE = 16_384
MAX_FRAMES = 1024
MAX_TOKENS = 65_536
DEFAULT_STEPS = 30
DEFAULT_GUIDANCE = 4.0
DEFAULT_FPS = 16  # for clips whose own rate is not known
TEXT_ENCODERS: dict[str | None, Any] = {None: TextEncoder, joyai.TEMPLATE: JoyTextEncoder}
TEXT_ENCODERS |= {name: functools.partial(StockEncoder, family) for name, family in FAMILIES.items()}
GUIDANCE_RULES = (None, "patch-norm", "embedded", "none")
# Records without `vae_config` come from releases in which diffusers gave a bare VAE file this model's config.
GUESSED_VAE_CONFIG = "stable-diffusion-v1-5/stable-diffusion-v1-5"


class ChangedVAE(UserError):
    """Another VAE lies where the recorded one did."""


def upgrade(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Settings from a shard or model of any version, with today's meaning."""
    guessed = "vae_config" not in recorded and str(recorded.get("vae")).endswith(".safetensors")
    return {**recorded, "vae_config": GUESSED_VAE_CONFIG} if guessed else dict(recorded)


def made_differently(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Returns how two shards' settings differ, in words. VAEs count by digest where both have one, and else by name."""
    has_digests = old.get("vae_digest") and new.get("vae_digest")
    passed_over = dict.fromkeys(("vae", "vae_config") if has_digests else ("vae_digest",))
    if has_digests and old["vae_digest"] != new["vae_digest"]:
        return f"the VAE was {old['vae']!r}, and {new['vae']!r} now has other weights"
    return differences({**old, **passed_over}, {**new, **passed_over})


@dataclass(frozen=True, eq=False)
class Settings(dict[str, Any]):
    """It is also the dict of its fields, which is how it is stored. None and 0 mean unknown or absent."""

    vae: str | None = None
    vae_config: str | None = None  # the model whose config or normalisation the VAE takes
    vae_digest: str | None = None  # of the VAE that made the latents
    channels: int = 0
    spatial: int = 0  # pixels along the side of a latent cell
    temporal: int = 0
    patch: int = 0  # the side of a DiT patch that suits the latents

    t5: str | None = None  # any text encoder, despite the name
    t5_len: int = 256
    template: str | None = None  # a key of TEXT_ENCODERS
    clip: str | None = DEFAULT_CLIP
    clip_len: int = 77
    text_digest: str | None = None  # the fingerprint of the encoders that the model was trained with

    dino: str | None = None
    dino_dim: int = 0

    shape: list | tuple = field(default_factory=lambda: [1, 1024, 1024])  # the (frames, height, width) seen most
    fps: float | int | None = None
    shift: float | int | None = None  # None: by resolution, from `least_shift` up
    least_shift: float | int = 1.0
    rescale_guidance: bool = False
    # None: classifier-free. "patch-norm": that, at the length of each patch of the prompt's own prediction.
    # "embedded": the model is told the scale. "none": it was distilled to need no guidance.
    guidance_rule: str | None = None
    scheduler: dict | None = None  # a published pipeline's config, which then sets the shift unless `shift` does
    steps: int | None = None  # the sampler's defaults
    guidance: float | int | None = None
    negative_prompt: str | None = None
    editing: str | None = None  # "edit", "edit-plus" or "either"
    step: int | None = None  # of training, at which the model was saved

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "__dict__", self)  # so `settings.shift` and `settings["shift"]` are one value
        return self

    @classmethod
    def read(cls, recorded: Mapping[str, Any], where: object = "the settings") -> Self:
        types = get_type_hints(cls)
        if unknown := [key for key in recorded if key not in types]:
            raise UserError(f"{where}: {', '.join(unknown)} is no setting: correct or remove it")
        known = upgrade(recorded)
        for key, value in known.items():
            choices = {"template": TEXT_ENCODERS, "guidance_rule": GUIDANCE_RULES}.get(key, [value])
            if not isinstance(value, types[key]) or value not in choices:
                raise UserError(f"{where}: {key} can't be {value!r}")
        settings = cls(**known)
        limits = (MAX_FRAMES, MAX_SIDE, MAX_SIDE)
        if len(settings.shape) != 3 or not all(type(n) is int and 0 < n <= m for n, m in zip(settings.shape, limits)):
            raise UserError(f"{where}: shape must be three sizes within the limits {limits}, not {settings.shape}")
        if max(settings.t5_len, settings.clip_len) > MAX_TOKENS:
            raise UserError(f"{where}: t5_len and clip_len have a limit of {MAX_TOKENS:,} tokens")
        return settings

    @property
    def usual_steps(self) -> int:
        return self.steps or DEFAULT_STEPS

    @property
    def usual_guidance(self) -> float:
        return DEFAULT_GUIDANCE if self.guidance is None else self.guidance

    @property
    def masks_padding(self) -> bool:
        """Whether the model is blind to the padding of its text, so that any amount of it gives the same result."""
        return not (self.template in FAMILIES and FAMILIES[self.template].reads_padding)

    def check_frames(self, frames: int) -> None:
        family = FAMILIES.get(str(self.template))
        if frames > 1 and family and not family.clips:
            raise UserError(f"{family.name} knows only pictures, and these are clips of {frames} frames")

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_flags(self, **flags: Any) -> Self:
        """With the flags that were given. Another VAE keeps the normalisation that the model was trained on."""
        given = {name: value for name, value in flags.items() if value is not None}
        given |= {name: model_name(str(given[name])) for name in ("vae", "vae_config", "t5", "clip") if name in given}
        if given.get("vae", self.vae) != self.vae and "vae_config" not in given:
            given["vae_config"] = config_to_borrow(given["vae"], self.vae_config or self.vae)
        return self.but(**given | ({"vae_digest": None} if given.keys() & {"vae", "vae_config"} else {}))

    def vae_dtype(self, flag: str, device: torch.device) -> torch.dtype:
        """Returns the precision in which to decode, for a --dtype. "auto" follows the family's model card."""
        family = FAMILIES.get(str(self.template))
        return torch.float32 if flag == "auto" and family and family.vae_in_fp32 else pick_dtype(flag, device)

    def load_vae(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> VAE:
        """Refuses a VAE that is no longer the recorded one."""
        vae = VAE.load(str(self.vae), device, dtype, self.vae_config)
        if self.vae_digest not in (None, vae.digest):
            raise ChangedVAE(
                f"the VAE '{self.vae}' has changed since it made the latents: give the earlier one as --vae"
            )
        return vae

    def measured(self, vae: VAE) -> Self:
        sizes = {name: getattr(vae, name) for name in ("channels", "spatial", "temporal", "patch")}
        return self.but(vae_digest=vae.digest, **sizes)

    def load_tokenizer(self) -> Tokenizer:
        if self.template in FAMILIES:
            return stock_tokenizer(FAMILIES[self.template], str(self.t5), self.t5_len)
        return TEXT_ENCODERS[self.template].tokenizer_class(str(self.t5), self.t5_len)

    def load_text_encoder(
        self, pooled: bool, device: torch.device, dtype: torch.dtype, offload: bool = False
    ) -> TextEncoder:
        clip = self.clip if pooled else None
        return TEXT_ENCODERS[self.template](str(self.t5), self.t5_len, clip, self.clip_len, device, dtype, offload)

    def check_fits(self, config: Any) -> None:
        """Refuses a VAE or a text encoder of another width than the DiT's."""
        if self.channels != config.out_channels:
            raise UserError(f"the DiT makes {config.out_channels} channels and --vae {self.vae} takes {self.channels}")
        width = text_width(str(self.t5))
        if width != config.text_dim:
            raise UserError(f"the DiT takes text {config.text_dim} wide and --t5 {self.t5} gives {width}")

    def reads_as_joyai(self) -> bool:
        """Whether the text encoder is of JoyAI-Image's kind."""
        return text_config(str(self.t5)).model_type == "qwen3_vl"

    def refuse_if_joyai(self, weights: object) -> None:
        """For weights that record no settings of their own, and would be run without JoyAI-Image's template."""
        if self.reads_as_joyai():
            cure = "if it is JoyAI-Image, give the whole pipeline's folder, with these weights in transformer/"
            raise UserError(
                f"'{weights}' does not say how it was trained: {cure}, or else keep its config.json beside it"
            )

    def same_latents(self, other: "Settings") -> bool:
        """Whether the two VAEs give the same latents. One that has no digest and has gone can't be compared."""
        has_digests = self.vae_digest and other.vae_digest
        names = [(each.vae, each.vae_config) for each in (self, other)]
        if self.vae_digest == other.vae_digest if has_digests else names[0] == names[1]:
            return True
        try:
            return self.load_vae().agrees_with(other.load_vae())
        except UserError as error:
            if has_digests or isinstance(error, ChangedVAE):
                return False
            warn(f"'{other.vae}' is taken to be the same VAE as '{self.vae}', unchecked: {error}")
            return True

    def check_encoders(self, model: object, chosen: "Settings", encoder: TextEncoder) -> None:
        """Refuses to run this model with a text encoder or a VAE that it does not know. `chosen` is `measured`."""
        cure = "give the model's own, or pass --other-encoders if that is meant"
        if not self.t5:
            chosen.refuse_if_joyai(model)
        if not self.same_text(encoder):
            names = " with ".join(f"'{name}'" for name in (chosen.t5, encoder.clip and chosen.clip) if name)
            raise UserError(f"{names} is not the text encoder that the model was trained with: {cure}")
        if self.vae and not self.same_latents(chosen):
            raise UserError(f"'{chosen.vae}' is not the VAE that the model was trained with: {cure}")

    def same_text(self, encoder: TextEncoder) -> bool:
        """Whether `encoder` is the one that the model was trained with, wherever it lies now."""
        if self.text_digest:
            return encoder.fingerprint() == self.text_digest
        if self.t5 in (None, encoder.name):
            return True
        try:
            own = self.load_text_encoder(encoder.clip is not None, torch.device("cpu"), torch.bfloat16)
        except UserError as error:
            warn(f"'{encoder.name}' is taken to be the same text encoder as '{self.t5}', unchecked: {error}")
            return True
        return encoder.fingerprint() == own.fingerprint()
