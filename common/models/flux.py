"""FLUX.1: dev, which is told the guidance scale, and schnell, which has none. Neither runs a negative prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .published import Published, Share, Sizes, all_of, pack, unpack

TRAINING_GUIDANCE = 1.0  # real pictures are what an unguided model draws


def _sizes(config: Mapping[str, Any]) -> Sizes:
    return Sizes(config["in_channels"] // 4, config["joint_attention_dim"], config["pooled_projection_dim"])


def _defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    if config["guidance_embeds"]:
        return {"t5_len": 512, "steps": 28, "guidance": 3.5, "guidance_rule": "embedded"}
    return {"t5_len": 512, "steps": 4, "guidance": 0.0, "guidance_rule": "none"}


def _encode(pipe: Any, texts: Sequence[str], length: int, device: torch.device) -> tuple[Tensor, ...]:
    states, pooled, _ = pipe.encode_prompt(list(texts), device=device, max_sequence_length=length)
    return states, all_of(states), pooled  # it attends to the padding too


def _predict(
    model: Any, share: Share, x: Tensor, timestep: Tensor, text: Tensor, mask: object, pooled: Tensor, *scale: Tensor
) -> Tensor:
    tokens = pack(x)
    axes = (torch.arange(n, device=x.device) for n in (1, x.shape[3] // 2, x.shape[4] // 2))
    places = torch.cartesian_prod(*axes).float()  # (N, 3)
    guidance = scale[0] if scale else torch.full_like(timestep, TRAINING_GUIDANCE)
    with share.attending(model, None, text, tokens):
        (output,) = model(
            hidden_states=share.cut(tokens),
            encoder_hidden_states=share.cut(text),
            pooled_projections=pooled,
            timestep=timestep.to(x.dtype) / 1000,
            guidance=guidance if model.config.guidance_embeds else None,
            img_ids=share.cut(places, axis=0),
            txt_ids=share.cut(places.new_zeros(text.shape[1], 3), axis=0),
            return_dict=False,
        )
    return unpack(share.join(output, tokens.shape[1]), x)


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

FLUX = Published(
    name="flux",
    pipeline="FluxPipeline",
    transformer="FluxTransformer2DModel",
    blocks=("transformer_blocks", "single_transformer_blocks"),
    sizes=_sizes,
    defaults=_defaults,
    encode=_encode,
    predict=_predict,
    reads_padding=True,
    encoders={"t5": "text_encoder_2", "clip": "text_encoder"},
    original_names=[
        *((rf"transformer_blocks\.(\d+)\.{ours}", rf"double_blocks.\1.{theirs}") for ours, theirs in DOUBLE.items()),
        *(
            (rf"single_transformer_blocks\.(\d+)\.{ours}", rf"single_blocks.\1.{theirs}")
            for ours, theirs in SINGLE.items()
        ),
        *ENDS.items(),
    ],
)
