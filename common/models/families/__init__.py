"""The model families, one to a file. To add one, write its file and list it here."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...errors import UserError
from ...files import read_json
from ..family import Family
from ..lora import are_lora_keys
from ..spec import ModelSpec
from .dit import DIT
from .flux import FLUX
from .flux2_klein import FLUX2_KLEIN
from .joyai import JOYAI
from .qwen_image import QWEN_IMAGE
from .wan import WAN, WAN_EXPERTS
from .z_image import Z_IMAGE

FAMILIES = (FLUX, FLUX2_KLEIN, QWEN_IMAGE, WAN_EXPERTS, WAN, Z_IMAGE, JOYAI, DIT)  # the first that matches is taken


def text_family(spec: ModelSpec) -> Family:
    """Returns the family whose way of encoding text a spec names. A DiT from scratch may borrow another's."""
    for family in FAMILIES:
        if family.name == (spec.text_family or DIT.name):
            return family
    raise UserError(f"template can't be {spec.text_family!r}: upgrade diffusion-stages, or correct it")


def family_of_weights(record: Mapping[str, Any], spec: ModelSpec, name: object) -> Family:
    """Returns the family of a transformer with this config.json."""
    for family in FAMILIES:
        if family.has_weights(record, spec):
            return family
    known = ", ".join(dict.fromkeys(family.transformer for family in FAMILIES))
    raise UserError(f"'{name}' is a {record['_class_name']}, and the transformers that can be run are {known}")


def _words(name: object) -> set[str]:
    return set(re.findall(r"\d+\.\d+|[a-z]*2v|\d+|[a-z]{2,}", Path(str(name)).name.lower()))


def refuse_published_file(name: object, keys: Sequence[str], flag: str) -> None:
    """Answers a model that is only weights, unless they are our DiT's, with the command that takes them."""
    if are_lora_keys(keys):
        raise UserError(f"'{name}' is a LoRA: give the model that it is for as {flag}, and this as --lora")
    for family in FAMILIES:
        if family.bases and any(re.search(family.mark, key) for key in keys):
            why = f"'{name}' holds weights of {family.title}, without their configs and tokenizers"
            likeliest, *rest = sorted(family.bases, key=lambda base: -len(_words(base) & _words(name)))
            others = f", or {flag} {' or '.join(rest)} if it was made from that" * bool(rest)
            raise UserError(f"{why}: give {flag} {likeliest} --transformer {shlex.quote(str(name))}{others}")


def describe_pipeline(root: Path, name: str) -> dict[str, Any]:
    """Returns the stored spec of the pipeline in `root`, with its parts named under `name`, or {} if there is none."""
    index = read_json(root / "model_index.json") if (root / "model_index.json").exists() else {}
    for family in FAMILIES:
        if family.matches(root, index):
            return family.describe(root, index, name)
    if index:
        known = ", ".join(dict.fromkeys(pipeline for family in FAMILIES for pipeline in family.pipelines))
        raise UserError(f"'{name}' is a {index.get('_class_name')}, and the pipelines that can be run are {known}")
    return {}


def spec_of_bare_weights(name: str, encoders: ModelSpec) -> ModelSpec:
    """Returns what to assume of weights that don't say how they were trained, given the encoders that they meet."""
    claims = (family.claim_bare_weights(name, encoders) for family in FAMILIES)
    return next(filter(None, claims), ModelSpec())
