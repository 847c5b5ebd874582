"""A published family as the trainer and the sampler see it: diffusers' own class, behind a `Family`."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from .descriptions import read_record, read_settings
from .dit_family import DIT, fingerprint, load_text_encoder
from .dit_files import Weights
from .family import Family, Request
from .known import FAMILIES, family_of, transformer_fields
from .model_writer import save_weights
from .published import Published
from .settings import Settings

# What a model needs beside attention, in matrices of width x width for each token: q, k, v and the output.
ATTENTION_MATRICES = 4


@dataclass
class StockConfig:
    family: str
    fields: dict[str, Any]  # the class's arguments
    hidden_size: int
    layers: int
    out_channels: int
    text_dim: int
    pooled_dim: int
    mlp_ratio: float
    patch_size: tuple[int, ...] = (1, 2, 2)
    prediction: str = "velocity"

    def flops(self, tokens: int, text: int, kept: int | None = None) -> float:
        """As if text and picture met in one attention, which cross-attention comes near."""
        width, both = self.hidden_size, tokens + text
        return self.layers * (2 * (ATTENTION_MATRICES + 2 * self.mlp_ratio) * width**2 * both + 4 * width * both**2)

    def saved_widths(self) -> float:
        return 13 + 2 * self.mlp_ratio


def stock_config(family: Published, record: Mapping[str, Any]) -> StockConfig:
    fields = transformer_fields(family, record)
    width = fields["num_attention_heads"] * fields["attention_head_dim"]
    layers = fields["num_layers"] + fields.get("num_single_layers", 0)
    return StockConfig(family.name, fields, width, layers, *family.sizes(fields))


def _configure(family: Published, request: Request, settings: Settings | None) -> StockConfig:
    given = {"--model": request.shape, "--pooled-clip": request.pooled, "--token-drop": request.token_drop}
    for flag in (flag for flag, value in given.items() if value):
        raise UserError(f"{flag} does not apply to {family.name}: leave it out")
    config = stock_config(family, read_record(str(request.init)))
    if settings:
        if settings.template != family.name:
            raise UserError(
                f"'{request.init}' lacks its pipeline's files: give the whole folder, with model_index.json"
            )
        settings.check_fits(config)
        settings.check_frames(settings.shape[0])
    return config


def _blocks(family: Published, model: nn.Module) -> Sequence[nn.Module]:
    return [block for name in family.blocks for block in getattr(model, name)]


def _build(config: StockConfig) -> nn.Module:
    """With its weights on the meta device, and its tables of positions real: no file has those."""
    import diffusers
    from accelerate import init_empty_weights

    family = FAMILIES[config.family]
    with torch.device("cpu"), init_empty_weights(include_buffers=False):
        model = getattr(diffusers, family.transformer)(**config.fields)
    for name, parameter in _blocks(family, model)[-1].named_parameters():
        if family.unused and re.match(family.unused, name):
            parameter.requires_grad_(False)
    return model


def _record(config: StockConfig) -> dict[str, Any]:
    return {"_class_name": FAMILIES[config.family].transformer, **config.fields}


def _save(folder: Path, config: StockConfig, tensors: Mapping[str, Tensor], settings: Settings) -> None:
    save_weights(folder, _record(config), tensors, settings)


def _load(model: nn.Module, init: str | None, seed: int, device: torch.device) -> None:
    Weights(str(init)).load_into(model)


@functools.cache
def as_family(name: str) -> Family:
    family = FAMILIES[name]
    return Family(
        configure=functools.partial(_configure, family),
        build=_build,
        blocks=functools.partial(_blocks, family),
        load=_load,
        read_settings=read_settings,
        fingerprint=fingerprint,
        load_text_encoder=load_text_encoder,
        predict=family.velocity,
        save=_save,
        record=_record,
        aligns=False,
    )


def choose_family(model: str | Path | None) -> Family:
    """Of a model's name; the DiT's for none."""
    if model is None:
        return DIT
    read_settings(model)  # which refuses an unknown pipeline by its name
    published = family_of(read_record(model), model)
    return as_family(published.name) if published else DIT
