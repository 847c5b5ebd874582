"""The published families that can be run, and what a pipeline's folder says about its model."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import read_json
from . import joyai
from .flux import FLUX
from .published import Published
from .qwen_image import QWEN_IMAGE
from .wan import WAN

FAMILIES = {family.name: family for family in (FLUX, QWEN_IMAGE, WAN)}
EULER = "FlowMatchEulerDiscreteScheduler"
MULTISTEP = ("UniPCMultistepScheduler", "DPMSolverMultistepScheduler")


def family_of(config: Mapping[str, Any], name: object) -> Published | None:
    """By a transformer's config. None for our DiT, which JoyAI-Image's is."""
    kind = config.get("_class_name")
    if kind is None or str(kind).startswith("JoyImage"):
        return None
    for family in FAMILIES.values():
        if family.transformer == kind:
            return family
    known = ", ".join(family.transformer for family in FAMILIES.values())
    raise UserError(f"'{name}' is a {kind}, and the transformers that can be run are JoyAI-Image's, {known}")


def transformer_fields(family: Published, config: Mapping[str, Any]) -> dict[str, Any]:
    """The class's arguments, with its defaults for those that the config leaves out."""
    import diffusers

    parameters = inspect.signature(getattr(diffusers, family.transformer)).parameters
    return {name: config.get(name, parameter.default) for name, parameter in parameters.items()}


def _scheduler(path: Path) -> dict[str, Any]:
    config = read_json(path)
    kind = config.get("_class_name")
    if kind != EULER and not (kind in MULTISTEP and config.get("use_flow_sigmas")):
        cure = f"use {EULER}, or {' or '.join(MULTISTEP)} with use_flow_sigmas"
        raise UserError(f"{path} names a {kind} that can't be run: {cure}")
    for key in ("invert_sigmas", "stochastic_sampling"):
        if config.pop(key, None):
            raise UserError(f"{path} asks for {key}, which can't be applied: set it to false")
    return config


def describe(root: Path, name: str) -> dict[str, Any] | None:
    """The settings of the pipeline in `root`, with its parts named under `name`; None if it holds no pipeline."""
    index = read_json(root / "model_index.json") if (root / "model_index.json").exists() else {}
    kind = index.get("_class_name")
    family = next((family for family in FAMILIES.values() if family.pipeline == kind), None)
    if family is None:
        if index and kind not in joyai.PIPELINES:
            known = ", ".join([*joyai.PIPELINES, *(family.pipeline for family in FAMILIES.values())])
            raise UserError(f"'{name}' is a {kind}, and the pipelines that can be run are {known}")
        return joyai.describe(root, name)
    recorded = read_json(root / "transformer/config.json")
    if recorded.get("quantization_config"):
        raise UserError(f"'{name}' is quantised, which can't be run: give the model in its own precision")
    config = transformer_fields(family, recorded)
    for key in family.unsupported:
        if index.get(key) or config.get(key):
            raise UserError(f"'{name}' has {key}, so it is a relative of {family.name} that can't be run")
    parts = {setting: f"{name}/{folder}" for setting, folder in {"vae": "vae", **family.encoders}.items()}
    return family.defaults(config) | parts | {"template": family.name, "scheduler": _scheduler(root / joyai.SCHEDULER)}
