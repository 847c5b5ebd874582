"""Z-Image and Z-Image-Turbo. Time runs from 0 at noise to 1 at the picture, and guidance counts from 0."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import UserError
from ..attention import JointAttention, Layout, joint_layout, rope_of
from ..family import Family, grid_positions
from ..key_names import Rule
from ..sequence_parallel import WHOLE, Share
from ..spec import ModelSpec
from ..text import Condition, padded_texts
from ..tokens import ChatTokenizer, Tokenizer, spare_keys

TURBO_SHIFT = 3.0  # the two have the same classes and shapes, and differ in their schedulers' shift
MULTIPLE = 32  # the model fills each sequence to a multiple of this, with learned tokens that it attends to
PATCH = "2-1"  # the key of the layers for patches of 2 x 2 in one frame


def _filled(tokens: Tensor, filler: Tensor, length: int) -> Tensor:
    """Lengthens (B, N, D) with copies of `filler` (1, D)."""
    return torch.cat([tokens, filler.expand(len(tokens), length - tokens.shape[1], -1)], dim=1)


def _embed_text(model: Any, condition: Condition, picture_tokens: int) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns the text's filled tokens (B, L, D), their mask, and how many of them each sample has."""
    text, mask = model.cap_embedder(condition.text), condition.mask
    length = math.ceil(text.shape[1] / MULTIPLE) * MULTIPLE
    if mask is None:
        return _filled(text, model.cap_pad_token, length), None, torch.full((len(text),), length, device=text.device)
    while spare_keys(length) or spare_keys(length + picture_tokens):
        length += 8
    counts = (mask.sum(1) + MULTIPLE - 1) // MULTIPLE * MULTIPLE
    text = _filled(torch.where(mask[..., None], text, model.cap_pad_token), model.cap_pad_token, length)
    return text, torch.arange(length, device=text.device) < counts[:, None], counts


def _rope(model: Any, positions: Tensor) -> Tensor:
    table = model.rope_embedder(positions.flatten(0, 1)).unflatten(0, positions.shape[:2])
    return rope_of(table.real, table.imag)


class ZImage(Family):
    name = "z-image"
    title = "Z-Image"
    pipelines = ("ZImagePipeline",)
    transformer = "ZImageTransformer2DModel"
    block_lists = ("context_refiner", "noise_refiner", "layers")
    attention_layers: ClassVar = {r"\.attention$": JointAttention}
    output_weight = f"all_final_layer.{PATCH}.linear.weight"
    unguided_scale = 0
    unsupported = ("siglip_feat_dim",)  # Z-Image-Omni
    # Each of q, k and v has its own rule, which fixes their order in the fused matrix.
    original_names = (
        *(Rule(rf"(\w+\.\d+\.attention)\.to_{part}", r"\1.qkv") for part in "qkv"),
        Rule(r"(\w+\.\d+\.attention)\.to_out\.0", r"\1.out"),
        Rule(r"(\w+\.\d+\.attention)\.norm_([qk])", r"\1.\2_norm"),
        Rule(rf"all_(x_embedder|final_layer)\.{PATCH}(.*)", r"\1\2"),
    )
    unread_keys = r"norm_final\.weight$"  # ComfyUI saves this layer of Lumina, and does not run it
    lora_labels = ("z_image", "Z-Image")
    mark = r"(noise|context)_refiner\.\d+\.attention\."
    bases = ("Tongyi-MAI/Z-Image-Turbo", "Tongyi-MAI/Z-Image")

    def defaults(self, fields: Mapping[str, Any], index: Mapping[str, Any], scheduler: Mapping[str, Any]) -> dict:
        is_turbo = scheduler.get("shift") == TURBO_SHIFT
        return {"t5_len": 512} | ({"steps": 8, "guidance": 0.0} if is_turbo else {"steps": 50, "guidance": 5.0})

    def sizes(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "hidden_size": fields["dim"],
            "layers": fields["n_layers"] + fields["n_refiner_layers"],  # each refiner sees one of the two streams
            "out_channels": fields["in_channels"],
            "text_dim": fields["cap_feat_dim"],
        }

    def load_tokenizer(self, name: str, length: int) -> Tokenizer:
        return ChatTokenizer.with_own_template(name, length, enable_thinking=True)

    def encode(self, pipe: Any, texts: list[str], length: int, device: torch.device) -> Condition:
        rows, _ = pipe.encode_prompt(texts, device, do_classifier_free_guidance=False, max_sequence_length=length)
        return padded_texts(rows)

    def embed(self, model: Any, x: Tensor, condition: Condition) -> Sequence[Any]:
        """Pads a batch's texts. diffusers' own pass takes lists, whose lengths a graph can't hold."""
        grid = (x.shape[3] // 2, x.shape[4] // 2)
        fillers = -math.prod(grid) % MULTIPLE
        text, mask, text_counts = _embed_text(model, condition, math.prod(grid) + fillers)
        if any(size > limit for size, limit in zip((text.shape[1] + 2, *grid), model.axes_lens)):
            raise UserError(f"{self.title} has no positions for so many tokens: lower --height, --width or --t5-len")

        # The text counts from 1 along the first axis. The picture follows it there, and its fillers are at the origin.
        first_axis = torch.eye(3, dtype=torch.long, device=x.device)[0]
        text_positions = (grid_positions(x.device, text.shape[1], 1, 1) + first_axis).expand(len(text), -1, -1)
        positions = grid_positions(x.device, 1, *grid) + (text_counts + 1)[:, None, None] * first_axis
        layout = Layout(_rope(model, text_positions), keys=WHOLE.real_keys((text, mask)))
        for block in model.context_refiner:
            text = block(text, None, layout)
        return text, mask, layout.rope, _rope(model, F.pad(positions, (0, 0, 0, fillers)))

    def forward(self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        (batch, channels, _, height, width), (text, mask, text_rope, rope) = x.shape, condition.prepared
        grid, count = (height // 2, width // 2), rope.shape[1]
        patches = x.reshape(batch, channels, grid[0], 2, grid[1], 2).permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
        picture = _filled(model.all_x_embedder[PATCH](patches), model.x_pad_token, count)
        time = model.t_embedder((1000 - timestep) / 1000 * model.t_scale).to(x.dtype)
        own, layout = share.cut(picture), Layout(share.cut(rope), share, share.real_keys((picture, None)))
        for block in model.noise_refiner:
            own = block(own, None, layout, time)
        both, layout = (
            torch.cat([share.cut(text), own], dim=1),
            joint_layout(share, (text_rope, rope), text, picture, mask),
        )
        for block in model.layers:
            both = block(both, None, layout, time)
        output = share.join(model.all_final_layer[PATCH](both[:, -own.shape[1] :], c=time), count)
        cells = output[:, : patches.shape[1]].reshape(batch, *grid, 2, 2, channels)
        return -cells.permute(0, 5, 1, 3, 2, 4).reshape(x.shape)  # it predicts picture minus noise

    def guide(self, spec: ModelSpec, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        return positive + scale * (positive - negative)


Z_IMAGE = ZImage()
