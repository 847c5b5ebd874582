"""Upgrades of what earlier releases stored. Each runs as a file is opened, so other modules know only today's.

No upgrade changes a file. docs/formats.md lists what each version lacks.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..files import read_json

# Before `vae_config` existed, diffusers gave a bare VAE file this model's config.
GUESSED_VAE_CONFIG = "stable-diffusion-v1-5/stable-diffusion-v1-5"


# What the published families had before their makers' defaults were taken.
FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "flux": {"t5_len": 512},
    "qwen-image": {"shape": [1, 1024, 1024]},
    "wan": {"guidance": 5.0, "shift": None, "negative_prompt": None},
}


def former_defaults(family: str | None) -> dict[str, Any]:
    """Returns the fields of a published pipeline's spec that an export or a sampling job may not have recorded."""
    return FORMER_DEFAULTS.get(str(family), {})


def upgrade_spec(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades the stored spec of a shard or a model. Missing fields take their defaults."""
    is_guessed = "vae_config" not in stored and str(stored.get("vae")).endswith(".safetensors")
    return {**stored, "vae_config": GUESSED_VAE_CONFIG} if is_guessed else dict(stored)


def upgrade_shard_meta(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades a shard's `meta`. The first releases had one caption flag, which they kept in `settings`."""
    if "settings" not in meta:
        return dict(meta)
    field = meta["settings"].get("caption_field")
    defaults = {"reading": {"caption_field": field} if field else {}, "caption_rules": 1}
    return defaults | dict(meta) | {"settings": upgrade_spec(meta["settings"])}


def upgrade_checkpoint(state: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Upgrades the state.json of the checkpoint in `folder`, so that the run keeps the recipe that it began with.

    A `default_lr` of None stands for the rule of versions 1 and 2. An empty `recipe` is unknown.
    """
    kept = {"least_shift": 1.0, "follows_init": False, "local_start": False, "teacher_contrast": False}
    state = {**kept, "validates_small_sets": False, "default_lr": None, "recipe": {}, **state}
    if "model" in state or "identity" not in state:
        return state
    # Versions 1 and 2 have only the DiT's shape, among what identifies the run. A finished run has the rest.
    finished = folder.parent.parent / "model/config.json"
    pipeline = {"shift": state["identity"].get("shift"), "least_shift": state["least_shift"]}
    return state | {"model": read_json(finished) if finished.exists() else state["identity"] | {"pipeline": pipeline}}
