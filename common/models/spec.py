"""What belongs with a model's weights: its VAE, its text encoding and its schedule.

The record travels from shards to checkpoints to models, and every default is here.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, get_type_hints

import torch

from ..cli import model_name
from ..console import warn
from ..defaults import DEFAULT_CLIP, DEFAULT_GUIDANCE, DEFAULT_STEPS, MAX_FRAMES, MAX_SIDE
from ..errors import UserError, differences
from . import hub
from .migrations import upgrade_spec
from .vae import VAE
from .vae_files import config_to_borrow, read_config

MAX_TOKENS = 65_536
PATH_FIELDS = ("vae", "vae_config", "t5", "t5_file", "clip", "clip_file", "vision", "vision_file", "dino")
# What a distilled LoRA changes in the model that it is merged into.
STUDENT_FIELDS = ("sigmas", "steps", "shift", "guidance", "guidance_rule", "negative_prompt", "shape", "text_only")
GUIDANCE_RULES = (None, "patch-norm", "embedded", "none")


class ChangedVAE(UserError):
    """Another VAE lies where the recorded one did."""


def made_differently(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Returns how two shards' specs differ, in words. VAEs count by digest where both have one, and else by name."""
    has_digests = old.get("vae_digest") and new.get("vae_digest")
    passed_over = dict.fromkeys(("commits", *(("vae", "vae_config") if has_digests else ("vae_digest",))))
    if has_digests and old["vae_digest"] != new["vae_digest"]:
        return f"the VAE was {old['vae']!r}, and {new['vae']!r} now has other weights"
    return differences({**old, **passed_over}, {**new, **passed_over})


def _fall_to_zero(sigmas: list, steps: int) -> bool:
    are_numbers = len(sigmas) == steps + 1 and all(type(sigma) in (int, float) for sigma in sigmas)
    return are_numbers and (sigmas[0], sigmas[-1]) == (1, 0) and all(a > b for a, b in itertools.pairwise(sigmas))


@dataclass(frozen=True)
class ModelSpec:
    """A model's VAE, text encoding, schedule and sampling defaults. None and 0 mean unknown or absent."""

    vae: str | None = None
    vae_config: str | None = None  # the model whose config or normalisation the VAE takes
    vae_digest: str | None = None  # of the VAE that made the latents
    channels: int = 0
    spatial: int = 0  # pixels along the side of a latent cell
    temporal: int = 0
    patch: int = 0  # the side of a DiT patch that suits the latents

    t5: str | None = None  # any text encoder, despite the name
    t5_len: int = 256
    t5_file: str | None = None  # weights in one file, for which `t5` gives only the config and the tokenizer
    text_family: str | None = None  # the family whose way of encoding text it has; None for the DiT's
    clip: str | None = DEFAULT_CLIP
    clip_len: int = 77
    clip_file: str | None = None
    vision: str | None = None  # a CLIP that looks at a clip's first frame
    vision_file: str | None = None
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
    boundary: float | None = None  # for two experts: the sigma below which the second runs
    guidance_2: float | int | None = None  # the second one's
    sigmas: list | None = None  # from 1 to 0: the only steps that a student of distill_dit.py can take
    text_only: bool = False  # whether such a student has seen no reference picture
    editing: str | None = None  # "edit" takes one reference and "edit-plus" several; "either" if that is unknown
    # How a video model gets a first frame. "beside": always, in further channels. "in-place": if there is one, as
    # the first frame of the latents.
    first_frame: str | None = None
    step: int | None = None  # of training, at which the model was saved
    commits: dict | None = None  # of the hub's repositories that it was made with

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], where: object = "the settings") -> Self:
        """Reads the spec of a shard or a model of any version."""
        fields = {"text_family" if key == "template" else key: value for key, value in upgrade_spec(stored).items()}
        types = get_type_hints(cls)
        if unknown := [key for key in fields if key not in types]:
            raise UserError(f"{where}: {', '.join(unknown)} is no setting: correct or remove it")
        for key, value in fields.items():
            if not isinstance(value, types[key]) or (key == "guidance_rule" and value not in GUIDANCE_RULES):
                raise UserError(f"{where}: {key} can't be {value!r}")
        spec = cls(**fields)
        limits = (MAX_FRAMES, MAX_SIDE, MAX_SIDE)
        if len(spec.shape) != 3 or not all(type(n) is int and 0 < n <= m for n, m in zip(spec.shape, limits)):
            raise UserError(f"{where}: shape must be three sizes within the limits {limits}, not {spec.shape}")
        if max(spec.t5_len, spec.clip_len) > MAX_TOKENS:
            raise UserError(f"{where}: t5_len and clip_len have a limit of {MAX_TOKENS:,} tokens")
        if spec.sigmas is not None and not _fall_to_zero(spec.sigmas, spec.usual_steps):
            raise UserError(f"{where}: sigmas must fall from 1 to 0 in {spec.usual_steps} steps, not {spec.sigmas}")
        return spec

    def stored(self) -> dict[str, Any]:
        """Returns the fields under the keys that files have."""
        return {"template" if key == "text_family" else key: value for key, value in vars(self).items()}

    @property
    def usual_steps(self) -> int:
        return self.steps or DEFAULT_STEPS

    @property
    def usual_guidance(self) -> float:
        return DEFAULT_GUIDANCE if self.guidance is None else self.guidance

    def second_guidance(self, first: float) -> float:
        """Returns the second expert's scale. It is as much nearer to 1 than the first's as the model's own is."""
        if self.guidance_2 is not None and first == self.usual_guidance:
            return self.guidance_2
        if self.guidance_2 is None or self.usual_guidance <= 1:
            return first
        return 1 + (first - 1) * (self.guidance_2 - 1) / (self.usual_guidance - 1)

    @property
    def takes_references(self) -> bool:
        return bool(self.editing or self.first_frame) and not self.text_only

    def reference_extent(self, extent: Sequence[int]) -> tuple[int, ...]:
        """Returns the (T, H, W) of the latents of a reference that has its result's size."""
        return tuple(extent) if self.first_frame == "beside" else (1, *extent[1:])

    @property
    def runs_negative_prompt(self) -> bool:
        return self.guidance_rule not in ("embedded", "none")

    @property
    def is_distilled(self) -> bool:
        """Returns whether the model was distilled to draw in few steps, without guidance."""
        return self.guidance == 0 or bool(self.sigmas)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_flags(self, **flags: Any) -> Self:
        """Returns the spec with the flags that were given. Another VAE keeps the model's normalisation."""
        given = {name: value for name, value in flags.items() if value is not None}
        given |= {name: model_name(str(given[name])) for name in PATH_FIELDS if name in given}
        given = {f"{name}_file": None for name in ("t5", "clip") if name in given} | given
        if given.get("vae", self.vae) != self.vae and "vae_config" not in given:
            given["vae_config"] = config_to_borrow(given["vae"], self.vae_config or self.vae)
        return self.replace(**given | ({"vae_digest": None} if given.keys() & {"vae", "vae_config"} else {}))

    def load_vae(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> VAE:
        """Loads the VAE, and refuses one that is no longer the recorded one."""
        vae = VAE.load(str(self.vae), device, dtype, self.vae_config)
        if self.vae_digest not in (None, vae.digest):
            raise ChangedVAE(
                f"the VAE '{self.vae}' has changed since it made the latents: give the earlier one as --vae"
            )
        return vae

    def vae_on_meta(self, dtype: torch.dtype) -> VAE:
        """Returns the VAE without its weights, which are not fetched."""
        is_borrowed = self.vae_config and hub.is_weights_file(str(self.vae))
        return (
            VAE()
            if self.vae == "pixels"
            else VAE.on_meta(read_config(str(self.vae_config if is_borrowed else self.vae)), dtype)
        )

    def measured(self, vae: VAE) -> Self:
        sizes = {name: getattr(vae, name) for name in ("channels", "spatial", "temporal", "patch")}
        return self.replace(vae_digest=vae.digest, **sizes)

    def is_spared_by(self, other: "ModelSpec") -> bool:
        """Returns whether `other` has a file for this VAE, whose own weights are not here and need not be fetched."""
        stands_in = hub.is_weights_file(str(other.vae)) and self.vae in (other.vae_config, f"{other.vae_config}/vae")
        return stands_in and not self.vae_digest and not hub.has_weights_here(str(self.vae))

    def same_latents(self, other: "ModelSpec") -> bool:
        """Returns whether the two VAEs give the same latents. One that has gone and has no digest is taken to match."""
        if self.is_spared_by(other):
            return True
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
