"""Loading a model's pipeline from its name, with the transformer or with an engine in its place."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..console import warn
from ..errors import UserError
from ..models.dit import DiTConfig, rope_table
from ..models.load import Model, load_text_encoder, open_model
from ..models.planner import MemoryPlan
from ..models.quantize import check_fp8
from ..models.sequence_parallel import check_backend
from ..models.spec import ModelSpec
from ..runtime import fsdp
from ..runtime.teams import form_teams
from ..sparse import batch_tensor_to_sparse, patch_grid
from ..trt.engine import Engine
from .pipeline import DiTPipeline

OVERRIDES = ("vae", "vae_config", "t5", "t5_len", "clip", "clip_len", "shift", "least_shift", "shape", "fps", "editing")


class EditingEngine(Engine):
    """An engine that takes references of any number and size as one list of patches, with their RoPE table."""

    def __init__(self, engine: Engine, config: DiTConfig) -> None:
        super().__init__(engine.record, engine.flags)
        self._engine = engine
        self._config = config

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self._engine.run(inputs)

    def __call__(self, *inputs: Tensor, references: Sequence[Tensor] = ()) -> Tensor:
        """Runs the engine. `references` are latents (1, C, T, h, w), which all rows share."""
        x, patch = inputs[0], self._config.patch_size
        frames = patch_grid(x.shape[2:], patch)[0]
        patches, ropes = [], []
        # An engine's axes can't be empty, so a plain drawing has one patch that the mask hides.
        for reference in references or [x.new_zeros(1, x.shape[1], *patch)]:
            grid = patch_grid(reference.shape[2:], patch)
            patches.append(batch_tensor_to_sparse(reference, patch).feats)
            ropes.append(rope_table(self._config, grid, x.device, frames))
            frames += grid[0]
        rope = torch.cat(ropes, dim=1)
        mask = torch.full(rope.shape[:2], bool(references), device=x.device)
        return super().__call__(*inputs, torch.cat(patches)[None], rope, mask)


def _stand_in_lengths(dit: Callable[..., Tensor], spec: ModelSpec) -> tuple[int, int]:
    """Returns the shortest and the longest text that a stand-in for the transformer takes."""
    if isinstance(dit, Engine) and "ranges" in dit.record:
        least, _, most = dit.record["ranges"]["text_len"]
        return least, most
    return (1 if spec.text_family else spec.t5_len), spec.t5_len  # the stand-in may be made for one length


def load_pipeline(
    name: str | Path | Model,
    config: str | None = None,
    *,
    device: torch.device | str = "cpu",
    dit_dtype: torch.dtype = torch.float32,
    vae_dtype: torch.dtype = torch.float32,
    text_dtype: torch.dtype = torch.float32,
    dit: Callable[..., Tensor] | None = None,
    cpu_offload: bool = False,
    ranks_per_picture: int = 1,
    lora: Sequence[str | Path] | str | Path = (),
    transformer: str | Path | None = None,
    text_encoder: Sequence[str | Path] | str | Path = (),
    other_encoders: bool = False,
    quantize: str | None = None,
    fp8: bool = False,
    attention: str | None = None,
    memory: MemoryPlan | None = None,
    texts: Sequence[str] = (),
    **overrides: Any,
) -> DiTPipeline:
    """Loads a model of any family, with the VAE and the text encoder that belong to it.

    name: may be what `open_model` gave, which has its config, LoRAs and overrides already.
    dit: runs in the DiT's place, whose weights then stay on the disk.
    cpu_offload: the DiT and the text encoder wait in host memory.
    ranks_per_picture: teams of so many ranks draw each picture together. Call it inside `ranks.launch`.
    lora: PATH[:SCALE] of each to merge.
    transformer, text_encoder: single files, for which the model gives only the configs and the tokenizers.
    other_encoders: takes a VAE or a text encoder that the model was not trained with.
    quantize: "int8" or "fp8", for the blocks' matrices. fp8: the blocks multiply in 8 bits too.
    attention: one of diffusers' attention backends.
    memory: a plan in place of `cpu_offload`. texts: if they are all that will be asked for, the text encoder leaves.
    overrides: `vae`, `vae_config`, `t5`, `t5_len`, `clip`, `clip_len`, `shift` and `editing` replace the recorded
        ones. `t5_len` does not cut an edit's prompt.
    """
    if unknown := set(overrides) - set(OVERRIDES):
        raise TypeError(f"unknown arguments {sorted(unknown)}")
    device = torch.device(device)
    team = form_teams(ranks_per_picture)
    loras = [lora] if isinstance(lora, str | Path) else lora
    model = name if isinstance(name, Model) else open_model(name, config, loras, transformer, text_encoder, **overrides)
    model.check_files()
    if fp8:
        check_fp8(device, model.config.hidden_size)
    if attention:
        check_backend(attention, device, dit_dtype)
    pooled = bool(model.config.pooled_dim)
    if model.spec.clip != model.recorded.clip and not pooled:
        warn("--clip is not applied: this model takes no pooled CLIP features")
    if model.spec.editing and not model.recorded.editing:
        raise UserError("--editing does not apply: this model was not trained to edit")
    if other_encoders:
        model.spec = model.spec.replace(vae_digest=None)
    vae = model.load_vae(device, vae_dtype)
    encoder = load_text_encoder(
        model.spec, pooled, device, text_dtype, memory.encoder_streams if memory else cpu_offload
    )
    if not other_encoders:
        model.check_encoders(encoder)
    model.weights.merger.check_clip(pooled)
    model.weights.merger.merge_into_encoders(encoder.model, encoder.clip)
    if texts:
        encoder.keep_only(texts)
    if isinstance(dit, Engine) and "references" in dit.record.get("ranges", {}):
        dit = EditingEngine(dit, model.own_dit())
    if dit:
        return DiTPipeline(model, vae, encoder, dit, team, text_lengths=_stand_in_lengths(dit, model.spec))
    frozen = model.frozen(dit_dtype, quantize, fp8)
    memory = memory or (MemoryPlan(placement=frozen.offloaded()) if cpu_offload else MemoryPlan())
    ahead = model.load_frozen(frozen, memory.placement, device)
    fsdp.allocate(frozen.model, device)  # only its buffers are left
    how: dict[str, Any] = {"ahead": ahead, "tiles": memory.tiles, "prepares": memory.is_prepared}
    return DiTPipeline(model, vae, encoder, frozen.model, team, frozen.blocks, attention=attention, **how)
