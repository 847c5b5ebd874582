"""Wan 2.1, text to video."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import require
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


def _with_output_changed(layer: nn.Module, change: Callable[[Any], Any]) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which `layer` gives `change(its output)`."""
    return layer.register_forward_hook(lambda _, inputs, output: change(output))


class Wan(Family):
    name = "wan"
    title = "Wan"
    pipelines = ("WanPipeline",)
    transformer = "WanTransformer3DModel"
    block_lists = ("blocks",)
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
        require(
            "ftfy"
        )  # Wan was trained on text that went through it, and diffusers skips it silently if it is missing
        return Condition(pipe.encode_prompt(texts, None, False, max_sequence_length=length, device=device)[0])

    def forward(self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        """Gives every rank the whole text, which only cross-attention reads."""
        tokens = x[:, 0, :, ::2, ::2].flatten(1)  # (B, N); only their number is used
        with (
            _with_output_changed(model.rope, lambda rope: [share.cut(part) for part in rope]),
            _with_output_changed(model.patch_embedding, lambda cells: share.cut(cells.flatten(2), axis=2)),
            _with_output_changed(model.proj_out, lambda rows: share.join(rows, tokens.shape[1])),
            share.attending(model, (tokens, None)),
        ):
            return type(model).forward(model, x, timestep, condition.text, return_dict=False)[0]

    def call_arguments(self, spec: ModelSpec) -> dict[str, Any]:
        return super().call_arguments(spec) | {"num_frames": spec.shape[0], "output_type": "pil"}

    def given_sigmas(self, steps: int) -> None:
        return None


WAN = Wan()
