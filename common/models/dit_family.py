"""The DiT as the trainer sees it."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..errors import UserError, require
from ..runtime import fsdp
from ..runtime.hashes import hash_tensors
from . import dit_start
from .descriptions import config_fields, make_config, read_settings
from .dit import DiT, DiTConfig
from .dit_files import Weights, read_config
from .encoders import TextEncoder, text_width
from .family import Family, Request
from .model_writer import save_dit
from .settings import Settings

DEFAULT_PRESET = "B"


def _widths(request: Request, settings: Settings) -> dict[str, int]:
    """The fields of the config that the data decides."""
    widths = {"out_channels": settings.channels, "text_dim": text_width(str(settings.t5))}
    if request.pooled:
        widths["pooled_dim"] = text_width(str(settings.clip))
    return widths


def _new_fields(settings: Settings) -> dict[str, Any]:
    return {
        "in_channels": settings.channels,
        "patch_size": (1, settings.patch, settings.patch),
        # A large patch of raw pixels has more noise values than the model has width, so it predicts the picture.
        "prediction": "clean" if settings.vae == "pixels" else "velocity",
    }


def _configure(request: Request, settings: Settings | None) -> DiTConfig:
    needed = _widths(request, settings) if settings else {}
    if request.init:
        config = read_config(request.init, request.shape)
    else:
        suited = _new_fields(settings) if settings else {}
        suited |= {"theta": dit_start.THETA} if request.local_start else {}
        config = make_config(suited | needed | config_fields(request.shape or DEFAULT_PRESET))
    for name, value in needed.items():
        if getattr(config, name) != value:
            raise UserError(f"the model has {name} {getattr(config, name)} and the data needs {value}: match them")
    if settings and config.pooled_dim and not settings.clip_len:
        raise UserError("the model takes pooled CLIP features: make the shards again without --clip none")
    if settings and config.in_channels < config.out_channels:
        raise UserError(f"the model has in_channels {config.in_channels} and the data needs {config.out_channels}")
    if request.token_drop and not config.route:
        raise UserError("--token-drop needs a model with at least 3 layers")
    return config


def _blocks(model: DiT) -> Sequence[nn.Module]:
    return list(model.double_blocks)


def _fuse(model: Any) -> None:
    require("triton")
    from . import fused_block

    for block in model.double_blocks:
        block.fused = fused_block.run


def _load(model: DiT, init: str | None, seed: int, device: torch.device) -> None:
    if init:
        Weights(init).load_into(model)
    else:
        fsdp.fill(model, fsdp.seeded_weights(seed, device, model.start_value))


def _start_locally(model: DiT, seed: int, device: torch.device) -> Sequence[str]:
    fsdp.fill(model, dit_start.local_weights(model.config, seed, device))
    return dit_start.SLOW


def fingerprint(init: str) -> str:
    weights = Weights(init)
    return hash_tensors({"": weights.read("proj_out.weight", slice(None))}, weights.lora_digests or None)[:12]


def load_text_encoder(settings: Settings, config: Any, device: torch.device, dtype: torch.dtype) -> TextEncoder:
    return settings.load_text_encoder(bool(config.pooled_dim), device, dtype)


DIT = Family(
    configure=_configure,
    build=DiT,
    blocks=_blocks,
    load=_load,
    read_settings=read_settings,
    fingerprint=fingerprint,
    load_text_encoder=load_text_encoder,
    predict=operator.call,
    save=save_dit,
    fuse=_fuse,
    start_locally=_start_locally,
    packs=True,
)
