"""FLUX.1: dev, which is told the guidance scale; schnell, which has none; and Kontext, a dev that edits.

None runs a negative prompt unless it is given a `true_cfg_scale`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention import joint_layout, rope_of
from ..family import Family, Size, Sized, grid_positions, pack_all, unpack
from ..key_names import Rule, rules, within_blocks
from ..sequence_parallel import Share
from ..spec import ModelSpec
from ..text import Condition

TRAINING_GUIDANCE = 1.0  # real pictures are what an unguided model draws
# Black Forest Labs' names. FLUX.2 has the first three tables too.
ATTENTION = {
    **{f"attn.to_{part}": "img_attn.qkv" for part in "qkv"},
    **{f"attn.add_{part}_proj": "txt_attn.qkv" for part in "qkv"},
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "attn.norm_q": "img_attn.norm.query_norm",
    "attn.norm_k": "img_attn.norm.key_norm",
    "attn.norm_added_q": "txt_attn.norm.query_norm",
    "attn.norm_added_k": "txt_attn.norm.key_norm",
}
SINGLE_NORMS = {"attn.norm_q": "norm.query_norm", "attn.norm_k": "norm.key_norm"}
ENDS = (
    *rules({"x_embedder": "img_in", "context_embedder": "txt_in", "proj_out": "final_layer.linear"}),
    *(
        Rule(rf"time_\w+_embed\.{ours}_embedder\.linear_{number}", f"{theirs}_in.{end}_layer")
        for ours, theirs in (("timestep", "time"), ("guidance", "guidance"), ("text", "vector"))
        for number, end in ((1, "in"), (2, "out"))
    ),
    Rule("norm_out.linear", "final_layer.adaLN_modulation.1", swapped=True),  # shift, scale there; scale, shift here
)
DOUBLE = {
    "ff.net.0.proj": "img_mlp.0",
    "ff.net.2": "img_mlp.2",
    "ff_context.net.0.proj": "txt_mlp.0",
    "ff_context.net.2": "txt_mlp.2",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
}
SINGLE = {
    **dict.fromkeys(("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"), "linear1"),
    "proj_out": "linear2",
    "norm.linear": "modulation.lin",
}
# XLabs' LoRAs number the picture's stream 1 and the text's 2. In a single block they leave the MLP's input alone.
XLABS_DOUBLE = {
    **{f"attn.to_{part}": "qkv_lora1" for part in "qkv"},
    **{f"attn.add_{part}_proj": "qkv_lora2" for part in "qkv"},
    "attn.to_out.0": "proj_lora1",
    "attn.to_add_out": "proj_lora2",
}
XLABS_SINGLE = {**{f"attn.to_{part}": "qkv" for part in "qkv"}, "proj_out": "proj"}
SINGLE_QKV = {f"attn.to_{part}": "linear1_qkv" for part in "qkv"}  # ComfyUI's name for the same three


def _guidance(timestep: Tensor, condition: Condition) -> Tensor:
    return torch.full_like(timestep, TRAINING_GUIDANCE) if condition.guidance is None else condition.guidance


def rope_at(model: Any, positions: Tensor) -> Tensor:
    cosines, sines = model.pos_embed(positions)
    return rope_of(cosines[:, ::2], sines[:, ::2])


def picture_positions(pictures: Sequence[Tensor], patch: int, apart: int) -> Tensor:
    """Returns each token's (place, row, column). The result is at place 0, and its references lie `apart` after it."""
    grids = [grid_positions(each.device, each.shape[3] // patch, each.shape[4] // patch) for each in pictures]
    return torch.cat([F.pad(grid, (1, 0), value=number * apart) for number, grid in enumerate(grids)])


class Flux(Family):
    name = "flux"
    title = "FLUX.1"
    editors: ClassVar = {"FluxKontextPipeline": "edit"}
    pipelines = ("FluxPipeline", *editors)
    transformer = "FluxTransformer2DModel"
    encoders: ClassVar = {"t5": "text_encoder_2", "clip": "text_encoder"}
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    modulation_layers: ClassVar = {f"{norm}.linear": f"{norm}.silu" for norm in ("norm1", "norm1_context", "norm")}
    reads_padding = True
    takes_true_cfg = True
    original_names = (
        *within_blocks("transformer_blocks", "double_blocks", ATTENTION | DOUBLE),
        *within_blocks("single_transformer_blocks", "single_blocks", SINGLE_NORMS | SINGLE),
        *within_blocks("transformer_blocks", "double_blocks", XLABS_DOUBLE),
        *within_blocks("single_transformer_blocks", "single_blocks", XLABS_SINGLE),
        *within_blocks("single_transformer_blocks", "single_blocks", SINGLE_QKV),
        *ENDS,
    )
    lora_labels = ("flux1", "flux-1-dev")
    mark = r"img_mod\.lin\.|norm1_context"
    bases = tuple(f"black-forest-labs/FLUX.1-{kind}" for kind in ("dev", "schnell", "Kontext-dev"))

    def defaults(self, fields: Mapping[str, Any], index: Mapping[str, Any], scheduler: Mapping[str, Any]) -> dict:
        if fields["guidance_embeds"]:
            guidance = 2.5 if index["_class_name"] in self.editors else 3.5
            return {"t5_len": 512, "steps": 28, "guidance": guidance, "guidance_rule": "embedded"}
        return {"t5_len": 256, "steps": 4, "guidance": 0.0, "guidance_rule": "none"}

    def sizes(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "hidden_size": fields["num_attention_heads"] * fields["attention_head_dim"],
            "layers": fields["num_layers"] + fields["num_single_layers"],
            "out_channels": fields["in_channels"] // 4,
            "text_dim": fields["joint_attention_dim"],
            "pooled_dim": fields["pooled_projection_dim"],
        }

    def encode(self, pipe: Any, texts: list[str], length: int, device: torch.device) -> Condition:
        states, pooled, _ = pipe.encode_prompt(texts, device=device, max_sequence_length=length)
        return Condition(states, pooled=pooled)

    def embed(self, model: Any, x: Tensor, condition: Condition) -> Sequence[Tensor]:
        text = model.context_embedder(condition.text)
        positions = picture_positions([x, *condition.references], self.patch_side, apart=1)
        return text, *(rope_at(model, each) for each in (positions.new_zeros(text.shape[1], 3), positions))

    def forward(self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        tokens, (text, *ropes) = pack_all(x, condition.references), condition.prepared
        layout = joint_layout(share, ropes, text, tokens)
        time = self.modulation_input(model, timestep, condition)
        own, own_text = model.x_embedder(share.cut(tokens)), share.cut(text)
        for block in self.blocks(model):
            own_text, own = block(own, own_text, temb=time, image_rotary_emb=layout)
        return unpack(share.join(model.proj_out(model.norm_out(own, time)), tokens.shape[1]), x)

    def modulation_input(self, model: Any, timestep: Tensor, condition: Condition) -> Tensor:
        """Rounds the timestep as diffusers' pipeline and model do between them."""
        assert condition.pooled is not None
        dtype = model.proj_out.weight.dtype
        told = [_guidance(timestep, condition).to(dtype) * 1000] if model.config.guidance_embeds else []
        return model.time_text_embed(timestep.to(dtype) / 1000 * 1000, *told, condition.pooled.to(dtype))

    def edit_size(self, spec: ModelSpec, reference: Sized) -> Size:
        """Returns the nearest of the sizes that Kontext was trained on, which have about a megapixel."""
        from diffusers.pipelines.flux.pipeline_flux_kontext import PREFERRED_KONTEXT_RESOLUTIONS

        aspect = max(reference.width // 16, 1) / max(reference.height // 16, 1)  # the pipeline rounds the sides first
        return min(PREFERRED_KONTEXT_RESOLUTIONS, key=lambda size: abs(aspect - size[0] / size[1]))[::-1]

    def call_arguments(self, spec: ModelSpec) -> dict[str, Any]:
        return super().call_arguments(spec) | ({"max_area": spec.shape[1] * spec.shape[2]} if spec.editing else {})


FLUX = Flux()
