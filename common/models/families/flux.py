"""FLUX.1: dev, which is told the guidance scale, and schnell, which has none. Neither runs a negative prompt."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..family import Family, grid_positions, pack, unpack
from ..lora import within_blocks
from ..sequence_parallel import Share
from ..text import Condition

TRAINING_GUIDANCE = 1.0  # real pictures are what an unguided model draws
DOUBLE = {
    **{f"attn.to_{part}": "img_attn.qkv" for part in "qkv"},
    **{f"attn.add_{part}_proj": "txt_attn.qkv" for part in "qkv"},
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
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
ENDS = {"x_embedder": "img_in", "context_embedder": "txt_in", "proj_out": "final_layer.linear"}


class Flux(Family):
    name = "flux"
    title = "FLUX.1"
    pipelines = ("FluxPipeline",)
    transformer = "FluxTransformer2DModel"
    encoders: ClassVar = {"t5": "text_encoder_2", "clip": "text_encoder"}
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    reads_padding = True
    original_names = (
        *within_blocks("transformer_blocks", "double_blocks", DOUBLE),
        *within_blocks("single_transformer_blocks", "single_blocks", SINGLE),
        *ENDS.items(),
    )

    def defaults(self, fields: Mapping[str, Any], index: Mapping[str, Any], scheduler: Mapping[str, Any]) -> dict:
        if fields["guidance_embeds"]:
            return {"t5_len": 512, "steps": 28, "guidance": 3.5, "guidance_rule": "embedded"}
        return {"t5_len": 512, "steps": 4, "guidance": 0.0, "guidance_rule": "none"}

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

    def forward(self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        tokens, text = pack(x), condition.text
        positions = grid_positions(x.device, 1, x.shape[3] // 2, x.shape[4] // 2).float()
        guidance = torch.full_like(timestep, TRAINING_GUIDANCE) if condition.guidance is None else condition.guidance
        with share.attending(model, (text, None), (tokens, None)):
            (output,) = type(model).forward(
                model,
                hidden_states=share.cut(tokens),
                encoder_hidden_states=share.cut(text),
                pooled_projections=condition.pooled,
                timestep=timestep.to(x.dtype) / 1000,
                guidance=guidance if model.config.guidance_embeds else None,
                img_ids=share.cut(positions, axis=0),
                txt_ids=share.cut(positions.new_zeros(text.shape[1], 3), axis=0),
                return_dict=False,
            )
        return unpack(share.join(output, tokens.shape[1]), x)


FLUX = Flux()
