"""FLUX.1: dev, which is told the guidance scale, and schnell, which has none.

Neither runs a negative prompt unless it is given a `true_cfg_scale`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..attention import joint_layout, rope_of
from ..family import Family, grid_positions, pack, unpack
from ..key_names import Rule, rules, within_blocks
from ..sequence_parallel import Share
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


class Flux(Family):
    name = "flux"
    title = "FLUX.1"
    pipelines = ("FluxPipeline",)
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
    bases = ("black-forest-labs/FLUX.1-dev", "black-forest-labs/FLUX.1-schnell")

    def defaults(self, fields: Mapping[str, Any], index: Mapping[str, Any], scheduler: Mapping[str, Any]) -> dict:
        if fields["guidance_embeds"]:
            return {"t5_len": 512, "steps": 28, "guidance": 3.5, "guidance_rule": "embedded"}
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
        positions = grid_positions(x.device, 1, x.shape[3] // 2, x.shape[4] // 2)
        return text, *(rope_at(model, each) for each in (positions.new_zeros(text.shape[1], 3), positions))

    def forward(self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        tokens, (text, *ropes) = pack(x), condition.prepared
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


FLUX = Flux()
