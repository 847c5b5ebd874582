"""From a model's name to its pipeline."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..console import warn
from ..errors import UserError
from ..models.descriptions import read_settings
from ..models.dit import DiT
from ..models.dit_files import Weights, sharding
from ..models.family import Family, Request
from ..models.settings import Settings
from ..models.stock_family import choose_family
from ..runtime import fsdp
from ..runtime.teams import form_teams
from ..trt.engines import Engine
from .editing_engine import EditingEngine
from .pipeline import DiTPipeline
from .stock_flow import make_flow

OVERRIDES = ("vae", "vae_config", "t5", "t5_len", "clip", "clip_len", "shift", "least_shift", "shape", "fps", "editing")


def _load_model(
    family: Family,
    config: Any,
    weights: Weights,
    device: torch.device,
    dtype: torch.dtype,
    shard: Callable[..., None] | None,
) -> torch.nn.Module:
    with torch.device("meta"):
        model: Any = family.build(config)
    # As diffusers loads it. FSDP gathers all of a block in one precision.
    in_fp32 = set(() if shard else getattr(model, "_keep_in_fp32_modules", None) or ())
    fsdp.cast(model, dtype, lambda name: in_fp32.isdisjoint(name.split(".")))
    if shard:
        shard(*((model, family.blocks(model)) if weights.family else (model,)))
    if device.type == "cpu":
        fsdp.check_host_memory(model)
    fsdp.allocate(model, device)
    weights.load_into(model)
    return model.eval()


def _stand_in_lengths(dit: Callable[..., Tensor], settings: Settings) -> tuple[int, int]:
    if isinstance(dit, Engine) and "ranges" in dit.record:
        least, _, most = dit.record["ranges"]["text_len"]
        return least, most
    return (1 if settings.template else settings.t5_len), settings.t5_len  # it may have been made for one length


def load_pipeline(
    name: str | Path,
    config: str | None = None,
    *,
    device: torch.device | str = "cpu",
    dit_dtype: torch.dtype = torch.float32,
    vae_dtype: torch.dtype = torch.float32,
    text_dtype: torch.dtype = torch.float32,
    shard: Callable[[DiT], None] | None = None,
    dit: Callable[..., Tensor] | None = None,
    cpu_offload: bool = False,
    ranks_per_picture: int = 1,
    lora: Sequence[str | Path] | str | Path = (),
    other_encoders: bool = False,
    **overrides: Any,
) -> DiTPipeline:
    """Loads the DiT as `load_dit` does, with the VAE and text encoder that belong to it.

    dit: runs in the DiT's place, whose weights then stay on the disk.
    cpu_offload: the DiT and the text encoder wait in host memory. Call it inside `ranks.launch`; a `shard` must
        offload too, as `sharding` does.
    ranks_per_picture: teams of so many ranks draw each picture together. Call it inside `ranks.launch`.
    lora: PATH[:SCALE] of each to merge.
    other_encoders: takes a VAE or a text encoder that the model was not trained with.
    overrides: `vae`, `vae_config`, `t5`, `t5_len`, `clip`, `clip_len`, `shift` and `editing` replace the recorded
        ones. `t5_len` does not cut an edit's prompt.
    """
    if unknown := set(overrides) - set(OVERRIDES):
        raise TypeError(f"unknown arguments {sorted(unknown)}")
    device = torch.device(device)
    team = form_teams(ranks_per_picture)
    recorded = read_settings(name)
    family = choose_family(name)
    weights = Weights(name, [lora] if isinstance(lora, str | Path) else lora)
    shape: Any = family.configure(Request(str(name), config), None)
    settings = recorded.with_flags(**overrides)
    if weights.family and not settings.scheduler:
        raise UserError(f"'{name}' lacks its pipeline's files: give the whole folder, with model_index.json")
    if not (settings.vae and settings.t5):
        raise UserError(f"'{name}' does not record its VAE and text encoder: give --vae and --t5")
    if overrides.get("clip") and not shape.pooled_dim:
        warn("--clip is not applied: this model takes no pooled CLIP features")
    if overrides.get("editing") and not recorded.editing:
        raise UserError("--editing does not apply: this model was not trained to edit")
    vae = settings.load_vae(device, vae_dtype)
    settings = settings.measured(vae)
    settings.check_fits(shape)
    encoder = settings.load_text_encoder(bool(shape.pooled_dim), device, text_dtype, cpu_offload)
    if not other_encoders:
        recorded.check_encoders(name, settings, encoder)
    if weights.merger.for_clip:
        if encoder.clip is None:
            raise UserError(f"the LoRA '{weights.merger.for_clip[0][0].name}' changes a CLIP, and this model has none")
        weights.merger.merge_into_clip(encoder.clip)
    flow = make_flow(shape, settings)
    if isinstance(dit, Engine) and "references" in dit.record.get("ranges", {}):
        dit = EditingEngine(dit, shape)
    if dit:
        return DiTPipeline(
            vae, encoder, flow, dit, settings, _stand_in_lengths(dit, settings), team, shape, weights, (), recorded
        )
    if cpu_offload and not shard:
        shard = sharding(device, dit_dtype, shard_dim=1, cpu_offload=True)
    model = _load_model(family, shape, weights, torch.device("cpu") if cpu_offload else device, dit_dtype, shard)
    call = functools.partial(family.predict, model) if weights.family else model
    return DiTPipeline(vae, encoder, flow, call, settings, None, team, shape, weights, family.blocks(model), recorded)
