"""Wan 2.1, text to video."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import require
from ..attention import Layout, in_heads, project, rms_norm, rope_of
from ..family import Family, shift_key
from ..key_names import rules
from ..sequence_parallel import Share
from ..spec import ModelSpec
from ..text import Condition

SMALL_WIDTH = 1536  # of the 1.3B model, for which its makers advise more guidance and shift
CONVERTED_SHIFT = 3.0  # diffusers' copies have this in place of the makers' shift. Any other was chosen, and stays.
NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，低质量，JPEG压缩残留，"
    "丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，毁容的，形态畸形的肢体，手指融合，"
    "静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"
)


class _SelfAttention(nn.Module):
    """Wan normalises q and k across all heads."""

    is_fusable = True

    def forward(self: Any, x: Tensor, _: None, mask: None, layout: Layout) -> Tensor:
        q, k, v = project(self, x)
        qkv = (rms_norm(self.norm_q, q), rms_norm(self.norm_k, k), v)
        return self.to_out[0](layout.attend(*in_heads(qkv, self.heads, None, None)))


class _Text(NamedTuple):
    """What a block's cross-attention reads. Every rank has all of it."""

    states: Sequence[Tensor]  # the text's tokens, or this block's keys and values of them
    share: Share


class _CrossAttention(nn.Module):
    def keys_and_values(self: Any, text: Tensor) -> tuple[Tensor, Tensor]:
        return rms_norm(self.norm_k, self.to_k(text)), self.to_v(text)

    def forward(self: Any, x: Tensor, text: _Text, *_: None) -> Tensor:
        k, v = text.states if len(text.states) == 2 else self.keys_and_values(*text.states)
        qkv = in_heads((rms_norm(self.norm_q, self.to_q(x)), k, v), self.heads, None, None)
        return self.to_out[0](text.share.attend([qkv]))


class Wan(Family):
    name = "wan"
    title = "Wan"
    pipelines = ("WanPipeline",)
    transformer = "WanTransformer3DModel"
    block_lists = ("blocks",)
    attention_layers: ClassVar = {r"\.attn1$": _SelfAttention, r"\.attn2$": _CrossAttention}
    unsupported = ("boundary_ratio", "expand_timesteps", "image_dim")  # Wan 2.2, and image to video
    draws_clips = True
    reads_padding = True
    vae_in_fp32 = True
    original_names = rules(
        {
            r"(blocks\.\d+)\.attn1\.(?:to_)?(q|k|v|o|norm_[qk])(?:ut\.0)?": r"\1.self_attn.\2",
            r"(blocks\.\d+)\.attn2\.(?:to_)?(q|k|v|o|norm_[qk])(?:ut\.0)?": r"\1.cross_attn.\2",
            r"(blocks\.\d+)\.ffn\.net\.(\d)(?:\.proj)?": r"\1.ffn.\2",
            r"(blocks\.\d+)\.norm2": r"\1.norm3",
            r"(blocks\.\d+)\.scale_shift_table": r"\1.modulation",
            r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
            r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
            "condition_embedder.time_proj": "time_projection.1",
            "proj_out": "head.head",
            "scale_shift_table": "head.modulation",
        }
    )
    lora_labels = ("wan", "wan2.1")
    mark = r"blocks\.\d+\.(cross_attn|attn2)\.norm_q"
    bases = ("Wan-AI/Wan2.1-T2V-14B-Diffusers", "Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    lora_in_original_names = True

    def defaults(self, fields: Mapping[str, Any], index: Mapping[str, Any], scheduler: Mapping[str, Any]) -> dict:
        is_small = self.sizes(fields)["hidden_size"] == SMALL_WIDTH
        guidance, shift = (6.0, 8.0) if is_small else (5.0, 5.0)
        clips = {"shape": [81, 480, 832], "fps": 16}
        usual = {"t5_len": 512, "steps": 50, "guidance": guidance, "negative_prompt": NEGATIVE_PROMPT, **clips}
        return usual | ({"shift": shift} if scheduler.get(shift_key(scheduler)) == CONVERTED_SHIFT else {})

    def sizes(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        width = fields["num_attention_heads"] * fields["attention_head_dim"]
        return {
            "hidden_size": width,
            "layers": fields["num_layers"],
            "out_channels": fields["in_channels"],
            "text_dim": fields["text_dim"],
            "mlp_ratio": fields["ffn_dim"] / width,
        }

    def encode(self, pipe: Any, texts: list[str], length: int, device: torch.device) -> Condition:
        # Wan was trained on text that went through ftfy, and diffusers skips that silently if it is missing.
        require("ftfy")
        return Condition(pipe.encode_prompt(texts, None, False, max_sequence_length=length, device=device)[0])

    def embed(self, model: Any, x: Tensor, condition: Condition) -> Sequence[Tensor]:
        cosines, sines = model.rope(x)
        rope = rope_of(cosines[:, :, 0, ::2], sines[:, :, 0, ::2])
        return rope, model.condition_embedder.text_embedder(condition.text)

    def prepare(self, model: Any, x: Tensor, condition: Condition) -> Condition:
        """Adds each block's keys and values of the text."""
        rope, text = super().prepare(model, x, condition).prepared
        of_blocks = [each for block in model.blocks for each in block.attn2.keys_and_values(text)]
        return replace(condition, prepared=(rope, text, *of_blocks))

    def forward(self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        (rope, text, *of_blocks), embedder = condition.prepared, model.condition_embedder
        tokens = model.patch_embedding(x).flatten(2).transpose(1, 2)
        sines = embedder.timesteps_proj(timestep).to(embedder.time_embedder.linear_1.weight.dtype)
        time = embedder.time_embedder(sines).to(x.dtype)
        modulation = embedder.time_proj(F.silu(time)).unflatten(1, (6, -1))
        own, layout = share.cut(tokens).contiguous(), Layout(share.cut(rope), share, share.real_keys((tokens, None)))
        for number, block in enumerate(model.blocks):
            own = block(own, _Text(of_blocks[2 * number : 2 * number + 2] or [text], share.alone()), modulation, layout)
        shift, scale = (model.scale_shift_table + time[:, None]).chunk(2, dim=1)
        own = model.proj_out((model.norm_out(own.float()) * (1 + scale) + shift).to(x.dtype))
        cells = share.join(own, tokens.shape[1]).view(len(x), x.shape[2], x.shape[3] // 2, x.shape[4] // 2, 2, 2, -1)
        return cells.permute(0, 6, 1, 2, 4, 3, 5).reshape(len(x), -1, *x.shape[2:])

    def call_arguments(self, spec: ModelSpec) -> dict[str, Any]:
        return super().call_arguments(spec) | {"num_frames": spec.shape[0], "output_type": "pil"}

    def given_sigmas(self, steps: int) -> None:
        return None


WAN = Wan()
