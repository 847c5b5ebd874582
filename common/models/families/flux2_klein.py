"""FLUX.2 klein, base and distilled, which only `is_distilled` in the pipeline's index tells apart. Both edit too.

Its VAE folds cells of 2 x 2 into channels, so a token is one cell of the latents.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ...errors import UserError
from ..attention import JointAttention, Layout, in_heads, joint_layout
from ..family import Family, Size, Sized, grid_positions, pack_all
from ..key_names import Rule, within_blocks
from ..sequence_parallel import Share
from ..spec import ModelSpec
from ..text import Condition
from ..tokens import ChatTokenizer, Tokenizer
from .flux import ATTENTION, ENDS, SINGLE_NORMS, picture_positions, rope_at

TEXT_LAYERS = 3  # of the encoder, whose states lie side by side
LEAST_SIDE, MOST_PIXELS = 64, 1024 * 1024  # of a reference
DOUBLE = {
    "ff.linear_in": "img_mlp.0",
    "ff.linear_out": "img_mlp.2",
    "ff_context.linear_in": "txt_mlp.0",
    "ff_context.linear_out": "txt_mlp.2",
}
SINGLE = {"attn.to_qkv_mlp_proj": "linear1", "attn.to_out": "linear2"}


def _within_limit(reference: Sized) -> Size:
    scale = min(math.sqrt(MOST_PIXELS / (reference.height * reference.width)), 1)
    return int(reference.height * scale), int(reference.width * scale)


def _cells(x: Tensor) -> Tensor:
    return x.flatten(2).transpose(1, 2)


class _AttentionAndMLP(nn.Module):
    """A single block's attention, which shares both of its products with the MLP."""

    def forward(self: Any, hidden_states: Tensor, image_rotary_emb: Layout) -> Tensor:
        qkv, inner = self.to_qkv_mlp_proj(hidden_states).tensor_split([3 * self.inner_dim], dim=-1)
        attended = image_rotary_emb.attend(*in_heads(qkv.chunk(3, dim=-1), self.heads, self.norm_q, self.norm_k))
        return self.to_out(torch.cat([attended, self.mlp_act_fn(inner)], dim=-1))


class Flux2Klein(Family):
    name = "flux2-klein"
    title = "FLUX.2 klein"
    pipelines = ("Flux2KleinPipeline",)
    transformer = "Flux2Transformer2DModel"
    block_lists = ("transformer_blocks", "single_transformer_blocks")
    attention_layers: ClassVar = {r"^single.*\.attn$": _AttentionAndMLP, r"\.attn$": JointAttention}
    unsupported = ("guidance_embeds",)  # FLUX.2 dev
    reads_padding = True
    patch_side = 1
    followed_reference = 0
    original_names = (
        *within_blocks("transformer_blocks", "double_blocks", ATTENTION | DOUBLE),
        *within_blocks("single_transformer_blocks", "single_blocks", SINGLE_NORMS | SINGLE),
        *ENDS,
        Rule(r"(\w+_stream_modulation\w*)\.linear", r"\1.lin"),
    )
    mark = "_stream_modulation"
    bases = tuple(f"black-forest-labs/FLUX.2-klein-{kind}" for kind in ("4B", "base-4B", "9B", "base-9B"))

    def defaults(self, fields: Mapping[str, Any], index: Mapping[str, Any], scheduler: Mapping[str, Any]) -> dict:
        usual = {"t5_len": 512, "editing": "edit-plus", "steps": 50, "guidance": 4.0}
        return usual | ({"steps": 4, "guidance": 0.0, "guidance_rule": "none"} if index.get("is_distilled") else {})

    def sizes(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "hidden_size": fields["num_attention_heads"] * fields["attention_head_dim"],
            "layers": fields["num_layers"] + fields["num_single_layers"],
            "out_channels": fields["in_channels"],
            "text_dim": fields["joint_attention_dim"],
            "mlp_ratio": 1.5 * fields["mlp_ratio"],  # a gated MLP has three matrices
            "patch_size": (1, 1, 1),
        }

    def text_width(self, spec: ModelSpec) -> int:
        return TEXT_LAYERS * super().text_width(spec)

    def load_tokenizer(self, name: str, length: int) -> Tokenizer:
        return ChatTokenizer.with_own_template(name, length, enable_thinking=False)

    def encode(self, pipe: Any, texts: list[str], length: int, device: torch.device) -> Condition:
        return Condition(pipe.encode_prompt(texts, device=device, max_sequence_length=length)[0])

    def embed(self, model: Any, x: Tensor, condition: Condition) -> Sequence[Tensor]:
        text = model.context_embedder(condition.text)
        positions = F.pad(picture_positions([x, *condition.references], self.patch_side, apart=10), (0, 1))
        return text, rope_at(model, grid_positions(x.device, 1, 1, 1, text.shape[1])), rope_at(model, positions)

    def forward(self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        tokens, (text, *ropes) = pack_all(x, condition.references, _cells), condition.prepared
        layout = joint_layout(share, ropes, text, tokens)
        time = model.time_guidance_embed(timestep.to(x.dtype) / 1000 * 1000, None)  # rounded as in the pipeline
        own, own_text = model.x_embedder(share.cut(tokens)), share.cut(text)
        modulations = (model.double_stream_modulation_img(time), model.double_stream_modulation_txt(time))
        for block in model.transformer_blocks:
            own_text, own = block(own, own_text, *modulations, layout)
        both, modulation = torch.cat([own_text, own], dim=1), model.single_stream_modulation(time)
        for block in model.single_transformer_blocks:
            both = block(both, None, modulation, layout)
        output = model.proj_out(model.norm_out(both[:, own_text.shape[1] :], time))
        return share.join(output, tokens.shape[1])[:, : x[0, 0].numel()].transpose(1, 2).reshape(x.shape)

    def _mu(self, scheduler: Mapping[str, Any], tokens: int, steps: int | None) -> float:
        """Returns the pipeline's fit to the size and the number of steps. Training follows the scheduler's config."""
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        return compute_empirical_mu(tokens, steps) if steps else super()._mu(scheduler, tokens, steps)

    def edit_size(self, spec: ModelSpec, reference: Sized) -> Size:
        if min(reference.height, reference.width) < LEAST_SIDE:
            size = f"{reference.width}x{reference.height}"
            raise UserError(f"{self.title} needs references of at least {LEAST_SIDE} pixels a side, not {size}")
        return [side - side % 16 for side in _within_limit(reference)]

    def fit_reference(self, reference: Image.Image, size: Size) -> Image.Image:
        """Scales a large picture down, and crops what is left over of a token's 16 pixels."""
        height, width = _within_limit(reference)
        top, left = (height - size[0]) // 2, (width - size[1]) // 2
        return super().fit_reference(reference, (height, width)).crop((left, top, left + size[1], top + size[0]))

    def export_parts(self, spec: ModelSpec, folder: Path) -> dict[str, Any]:
        return {"is_distilled": spec.is_distilled}


FLUX2_KLEIN = Flux2Klein()
