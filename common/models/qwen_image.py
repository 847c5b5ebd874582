"""Qwen-Image. Its users set the guidance as `true_cfg_scale`: the published model ignores `guidance_scale`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .published import Published, Share, Sizes, all_of, changing, pack, replacing, unpack
from .tokens import spare_keys


def _sizes(config: Mapping[str, Any]) -> Sizes:
    return Sizes(config["in_channels"] // 4, config["joint_attention_dim"])


def _defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    return {"t5_len": 512, "steps": 50, "guidance": 4.0, "guidance_rule": "patch-norm", "negative_prompt": " "}


def _encode(pipe: Any, texts: Sequence[str], length: int, device: torch.device) -> tuple[Tensor, ...]:
    states, mask = pipe.encode_prompt(list(texts), device=device, max_sequence_length=length)
    return states, all_of(states) if mask is None else mask.bool()


def _predict(model: Any, share: Share, x: Tensor, timestep: Tensor, text: Tensor, mask: Tensor | None) -> Tensor:
    tokens = pack(x)
    if mask is not None:
        spare = spare_keys(tokens.shape[1] + text.shape[1])
        text, mask = F.pad(text, (0, 0, 0, spare)), F.pad(mask, (0, spare))
    grids = [[(1, x.shape[3] // 2, x.shape[4] // 2)]]
    rope = [share.cut(part, axis=0) for part in model.pos_embed(grids, x.device, text.shape[1])]
    with (
        changing(model.pos_embed, lambda _: rope),
        # It uploads a number for lengths that nothing reads, which a CUDA graph can't hold.
        replacing(model.pos_embed, "compute_text_seq_len_from_mask", lambda text, mask: (text.shape[1], None, mask)),
        share.attending(model, mask, text, tokens),
    ):
        (output,) = model(
            hidden_states=share.cut(tokens),
            encoder_hidden_states=share.cut(text),
            encoder_hidden_states_mask=None if mask is None else share.cut(mask),
            timestep=timestep.to(x.dtype) / 1000,
            img_shapes=grids,
            return_dict=False,
        )
    return unpack(share.join(output, tokens.shape[1]), x)


QWEN_IMAGE = Published(
    name="qwen-image",
    pipeline="QwenImagePipeline",
    transformer="QwenImageTransformer2DModel",
    blocks=("transformer_blocks",),
    sizes=_sizes,
    defaults=_defaults,
    encode=_encode,
    predict=_predict,
    unused=r"txt_mlp|attn\.to_add_out",
    unsupported=("guidance_embeds", "zero_cond_t", "use_additional_t_cond", "use_layer3d_rope"),
)
