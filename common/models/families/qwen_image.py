"""Qwen-Image. Its users set the guidance as `true_cfg_scale`: the published model ignores `guidance_scale`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import UserError
from ..attention import joint_layout, rope_of
from ..family import Family, pack, unpack
from ..sequence_parallel import Share
from ..spec import ModelSpec
from ..text import Condition, pipeline_with
from ..tokens import ChatTokenizer, Tokenizer, spare_keys


def _patch_lengths(x: Tensor) -> Tensor:
    """Returns the length of each 2 x 2 patch of (B, C, T, H, W), at each of its cells."""
    sums = F.avg_pool2d(x.square().sum(1), 2, ceil_mode=True)
    return F.interpolate(sums.sqrt(), scale_factor=2)[:, None, :, : x.shape[3], : x.shape[4]]


class QwenImage(Family):
    name = "qwen-image"
    title = "Qwen-Image"
    pipelines = ("QwenImagePipeline",)
    transformer = "QwenImageTransformer2DModel"
    block_lists = ("transformer_blocks",)
    modulation_layers: ClassVar = {f"{stream}_mod.1": f"{stream}_mod.0" for stream in ("img", "txt")}
    unused_layers = r"txt_mlp|attn\.to_add_out"
    unsupported = ("guidance_embeds", "zero_cond_t", "use_additional_t_cond", "use_layer3d_rope")
    lora_labels = ("qwen_image", "Qwen-Image")
    mark = r"transformer_blocks\.\d+\.img_mod"
    bases = ("Qwen/Qwen-Image",)

    def defaults(self, fields: Mapping[str, Any], index: Mapping[str, Any], scheduler: Mapping[str, Any]) -> dict:
        guidance = {"guidance": 4.0, "guidance_rule": "patch-norm", "negative_prompt": " "}
        return {"t5_len": 512, "steps": 50, "shape": [1, 1328, 1328], **guidance}

    def sizes(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "hidden_size": fields["num_attention_heads"] * fields["attention_head_dim"],
            "layers": fields["num_layers"],
            "out_channels": fields["in_channels"] // 4,
            "text_dim": fields["joint_attention_dim"],
        }

    def load_tokenizer(self, name: str, length: int) -> Tokenizer:
        bare = pipeline_with(self.pipelines[0])
        if length > bare.tokenizer_max_length:
            raise UserError(f"{self.title} reads at most {bare.tokenizer_max_length} tokens: lower --t5-len")
        return ChatTokenizer(name, length, bare.prompt_template_encode, bare.prompt_template_encode_start_idx)

    def encode(self, pipe: Any, texts: list[str], length: int, device: torch.device) -> Condition:
        states, mask = pipe.encode_prompt(texts, device=device, max_sequence_length=length)
        return Condition(states, None if mask is None else mask.bool())

    def embed(self, model: Any, x: Tensor, condition: Condition) -> Sequence[Any]:
        text, mask, grid = condition.text, condition.mask, (1, x.shape[3] // 2, x.shape[4] // 2)
        if mask is not None:
            spare = spare_keys(math.prod(grid) + text.shape[1])
            text, mask = F.pad(text, (0, 0, 0, spare)), F.pad(mask, (0, spare))
        ropes = [rope_of(table.real, table.imag) for table in model.pos_embed([[grid]], x.device, text.shape[1])]
        return model.txt_in(model.txt_norm(text)), mask, *reversed(ropes)

    def forward(self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        tokens, (text, mask, *ropes) = pack(x), condition.prepared
        layout = joint_layout(share, ropes, text, tokens, mask)
        time = self.modulation_input(model, timestep, condition)
        own, own_text = model.img_in(share.cut(tokens)), share.cut(text)
        for block in model.transformer_blocks:
            own_text, own = block(own, own_text, None, temb=time, image_rotary_emb=layout)
        return unpack(share.join(model.proj_out(model.norm_out(own, time)), tokens.shape[1]), x)

    def modulation_input(self, model: Any, timestep: Tensor, condition: Condition) -> Tensor:
        time = timestep.to(model.proj_out.weight.dtype) / 1000
        return model.time_text_embed(time, time)  # the second gives only the precision

    def guide(self, spec: ModelSpec, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        """Gives each patch of the usual mix the length of the prompt's own prediction."""
        mixed = super().guide(spec, negative, positive, scale)
        return mixed * (_patch_lengths(positive) / _patch_lengths(mixed).clamp(min=1e-6))

    def call_arguments(self, spec: ModelSpec) -> dict[str, Any]:
        arguments = super().call_arguments(spec)
        return {"true_cfg_scale": arguments.pop("guidance_scale"), **arguments}


QWEN_IMAGE = QwenImage()
