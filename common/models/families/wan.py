"""Wan 2.1, text to video."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..family import Family
from ..sequence_parallel import Share
from ..spec import ModelSpec
from ..text import Condition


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
    original_names = (
        (r"(blocks\.\d+)\.attn1\.to_(q|k|v|o)(?:ut\.0)?", r"\1.self_attn.\2"),
        (r"(blocks\.\d+)\.attn2\.to_(q|k|v|o)(?:ut\.0)?", r"\1.cross_attn.\2"),
        (r"(blocks\.\d+)\.ffn\.net\.(\d)(?:\.proj)?", r"\1.ffn.\2"),
    )
    lora_in_original_names = True

    def defaults(self, fields: Mapping[str, Any], index: Mapping[str, Any], scheduler: Mapping[str, Any]) -> dict:
        return {"t5_len": 512, "steps": 50, "guidance": 5.0, "shape": [81, 480, 832], "fps": 16}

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
