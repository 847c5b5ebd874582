"""Loading a model's pipeline from its name, with the transformer or with an engine in its place."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..console import warn
from ..errors import UserError
from ..models.dit import DiTConfig, rope_table
from ..models.load import Model, Names, load_text_encoder, open_model
from ..models.load import vae_dtype as usual_vae_dtype
from ..models.planner import MemoryPlan
from ..models.quantize import KINDS, check_fp8
from ..models.sequence_parallel import check_backend
from ..runtime import fsdp
from ..runtime.compiling import can_compile
from ..runtime.devices import DTYPES, pick_device, pick_dtype
from ..runtime.graphs import Graphed, default_capture
from ..runtime.teams import form_teams
from ..sparse import batch_tensor_to_sparse, patch_grid
from ..trt.engine import Engine
from .adapters import Swapper
from .memory import Precisions, plan_for_calls
from .pipeline import DiTPipeline, check_sizes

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


def load_pipeline(
    name: str | Path | Model,
    config: str | None = None,
    *,
    device: torch.device | str = "auto",
    torch_dtype: torch.dtype | None = None,
    dit_dtype: torch.dtype | None = None,
    vae_dtype: torch.dtype | None = None,
    text_dtype: torch.dtype | None = None,
    compile: bool = False,
    gpu_memory: float | None = None,
    batch: int = 1,
    dit: Engine | None = None,
    cpu_offload: bool = False,
    ranks_per_picture: int = 1,
    lora: Sequence[str | Path] | str | Path = (),
    transformer: Names = None,
    text_encoder: Names = (),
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
    torch_dtype: of every part that has no precision of its own here. By default it is the script's.
    gpu_memory, batch: the plan is for a card of so many GiB, and for so many prompts in a call.
    dit: an engine that runs in the DiT's place, whose weights then stay on the disk.
    cpu_offload: the DiT and the text encoder wait in host memory.
    ranks_per_picture: teams of so many ranks draw each picture together. Call it inside `ranks.launch`.
    lora: PATH[:SCALE] of each to merge.
    transformer, text_encoder: single files, for which the model gives only the configs and the tokenizers.
    other_encoders: takes a VAE or a text encoder that the model was not trained with.
    quantize: "int8" or "fp8", for the blocks' matrices. fp8: the blocks multiply in 8 bits too.
    attention: one of diffusers' attention backends.
    memory: a plan in place of the planner's. texts: if they are all that will be asked for, the text encoder leaves.
    overrides: `vae`, `vae_config`, `t5`, `t5_len`, `clip`, `clip_len`, `shift` and `editing` replace the recorded
        ones. `t5_len` does not cut an edit's prompt.
    """
    if unknown := set(overrides) - set(OVERRIDES):
        raise TypeError(f"unknown arguments {sorted(unknown)}")
    if quantize not in (None, *KINDS):
        raise UserError(f"quantize must be one of {', '.join(KINDS)}, not {quantize!r}")
    if not {torch_dtype, dit_dtype, vae_dtype, text_dtype} <= {None, *DTYPES.values()}:
        raise UserError(f"a precision must be one of {', '.join(map(str, DTYPES.values()))}")
    check_sizes(overrides.get("shape") or (1, 1, 1))
    if batch < 1 or (overrides.get("t5_len") is not None and overrides["t5_len"] < 2):
        raise UserError("`batch` must be at least 1, and `t5_len` at least 2")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(device)):
        raise UserError(f'device must be "auto", "cpu", "cuda" or "cuda:N", not {device!r}')
    if ":" not in str(device) or not torch.cuda.is_available():
        device = pick_device(str(device).partition(":")[0])
    device = torch.device(device)
    team = form_teams(ranks_per_picture)
    loras = [lora] if isinstance(lora, str | Path) else lora
    model = name if isinstance(name, Model) else open_model(name, config, loras, transformer, text_encoder, **overrides)
    model.check_files()
    usual = torch_dtype or pick_dtype("auto", device)
    dit_dtype, text_dtype = dit_dtype or usual, text_dtype or usual
    vae_dtype = vae_dtype or torch_dtype or usual_vae_dtype(model.spec, "auto", usual)
    if memory is None and not dit:
        precisions, options = Precisions(dit_dtype, vae_dtype, text_dtype), {"quantize": quantize, "fp8": fp8}
        memory = plan_for_calls(
            model, device, precisions, gpu_memory, batch, team.size, cpu_offload=cpu_offload, **options
        )
    memory = memory or MemoryPlan(encoder_streams=cpu_offload)
    if fp8:
        check_fp8(device, model.config.hidden_size)
    if attention:
        check_backend(attention, device, dit_dtype)
    pooled = bool(model.config.pooled_dim)
    if model.spec.clip != model.recorded.clip and not pooled:
        warn("--clip is not applied: this model takes no pooled CLIP features")
    if model.spec.editing != model.recorded.editing and not (model.recorded.editing and model.family.is_dit):
        raise UserError("--editing does not apply: this model was not trained to edit, or says itself how it does")
    if other_encoders:
        model.spec = model.spec.replace(vae_digest=None)
    vae = model.load_vae(device, vae_dtype)
    encoder = load_text_encoder(model.spec, pooled, device, text_dtype, memory.encoder_streams)
    if not other_encoders:
        model.check_encoders(encoder)
    model.weights.merger.check_clip(pooled)
    swapper = Swapper(model, encoder)
    if texts:
        encoder.keep_only(texts)
    if dit and "references" in dit.record["ranges"]:
        dit = EditingEngine(dit, model.own_dit())
    if dit:
        shortest, _, longest = dit.record["ranges"]["text_len"]
        pipeline = DiTPipeline(model, vae, encoder, dit, team, text_lengths=(shortest, longest))
    else:
        frozen = swapper.frozen = model.frozen(dit_dtype, quantize, fp8)
        ahead = model.load_frozen(frozen, memory.placement, device)
        fsdp.allocate(frozen.model, device)  # only its buffers are left
        how: dict[str, Any] = {"ahead": ahead, "tiles": memory.tiles, "prepares": memory.is_prepared}
        pipeline = DiTPipeline(model, vae, encoder, frozen.model, team, frozen.blocks, attention=attention, **how)
    pipeline.swapper = swapper
    if compile and can_compile(device):
        pipeline.compile([model.spec.shape])
    if getattr(memory, "graphs", False):
        pipeline.denoiser = Graphed(pipeline.predict, default_capture(device), is_bounded=True)
    return pipeline
