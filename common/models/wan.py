"""Wan 2.1, text to video."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .published import Published, Share, Sizes, all_of, changing


def _sizes(config: Mapping[str, Any]) -> Sizes:
    width = config["num_attention_heads"] * config["attention_head_dim"]
    return Sizes(config["in_channels"], config["text_dim"], mlp_ratio=config["ffn_dim"] / width)


def _defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    return {"t5_len": 512, "steps": 50, "guidance": 5.0, "shape": [81, 480, 832], "fps": 16}


def _encode(pipe: Any, texts: Sequence[str], length: int, device: torch.device) -> tuple[Tensor, ...]:
    states, _ = pipe.encode_prompt(list(texts), None, False, max_sequence_length=length, device=device)
    return states, all_of(states)  # it attends to the zeros that pad them too


def _predict(model: Any, share: Share, x: Tensor, timestep: Tensor, text: Tensor, mask: object) -> Tensor:
    """Every rank has the whole text, which only cross-attention reads."""
    tokens = x[:, 0, :, ::2, ::2].flatten(1)  # (B, N), for their number
    with (
        changing(model.rope, lambda rope: [share.cut(part) for part in rope]),
        changing(model.patch_embedding, lambda cells: share.cut(cells.flatten(2), axis=2)),
        changing(model.proj_out, lambda rows: share.join(rows, tokens.shape[1])),
        share.attending(model, None, tokens),
    ):
        return model(hidden_states=x, timestep=timestep, encoder_hidden_states=text, return_dict=False)[0]


ATTENTIONS = {"attn1": "self_attn", "attn2": "cross_attn"}

WAN = Published(
    name="wan",
    pipeline="WanPipeline",
    transformer="WanTransformer3DModel",
    blocks=("blocks",),
    sizes=_sizes,
    defaults=_defaults,
    encode=_encode,
    predict=_predict,
    reads_padding=True,
    clips=True,
    vae_in_fp32=True,
    even_sigmas=False,
    original_names=[
        *(
            (rf"(blocks\.\d+)\.{ours}\.to_(q|k|v|o)(?:ut\.0)?", rf"\1.{theirs}.\2")
            for ours, theirs in ATTENTIONS.items()
        ),
        (r"(blocks\.\d+)\.ffn\.net\.(\d)(?:\.proj)?", r"\1.ffn.\2"),
    ],
    lora_in_original_names=True,
    unsupported=("boundary_ratio", "expand_timesteps", "image_dim"),  # Wan 2.2, and image to video
)
