"""Qwen-Image, Qwen-Image-Edit for one reference, and its later versions for several.

Their users set the guidance as `true_cfg_scale`: the published models ignore `guidance_scale`.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...errors import UserError
from ..attention import joint_layout, rope_of
from ..family import Family, Size, Sized, pack_all, unpack, with_area
from ..key_names import Renamed
from ..picture_text import PictureTextEncoder, copy_processor
from ..sequence_parallel import Share
from ..spec import ModelSpec
from ..tensor_files import TensorFile
from ..text import Condition, TextEncoder, pipeline_with
from ..tokens import ChatTokenizer, Tokenizer, companion_folder, spare_keys

EDIT_PIXELS = 1024 * 1024  # of a reference, and of an edit's result by default
SEEN_PIXELS = {"edit": EDIT_PIXELS, "edit-plus": 384 * 384}  # of a reference, as the text encoder sees it


def _patch_lengths(x: Tensor) -> Tensor:
    """Returns the length of each 2 x 2 patch of (B, C, T, H, W), at each of its cells."""
    sums = F.avg_pool2d(x.square().sum(1), 2, ceil_mode=True)
    return F.interpolate(sums.sqrt(), scale_factor=2)[:, None, :, : x.shape[3], : x.shape[4]]


class _EditEncoder(PictureTextEncoder):
    editing: str  # as the spec's

    def _load_decoder_model(self, dtype: torch.dtype) -> Any:
        return self._load_whole(dtype)  # with its last norm

    def row(self, pictures: Sequence[list[int]], text: str) -> list[int]:
        return self.tokenizer.row_after(pictures, text, "Picture {}: " * (self.editing == "edit-plus"), is_cut=True)

    def _encode(self, texts: Sequence[str], pictures: Sequence[Image.Image]) -> Condition:
        sizes = (with_area(each, SEEN_PIXELS[self.editing], 32) for each in pictures)
        return super()._encode(texts, list(map(QWEN_IMAGE.fit_reference, pictures, sizes)))


class QwenImage(Family):
    name = "qwen-image"
    title = "Qwen-Image"
    editors: ClassVar = {"QwenImageEditPipeline": "edit", "QwenImageEditPlusPipeline": "edit-plus"}
    pipelines = ("QwenImagePipeline", *editors)
    transformer = "QwenImageTransformer2DModel"
    block_lists = ("transformer_blocks",)
    modulation_layers: ClassVar = {f"{stream}_mod.1": f"{stream}_mod.0" for stream in ("img", "txt")}
    unused_layers = r"txt_mlp|attn\.to_add_out"
    unsupported = ("guidance_embeds", "use_additional_t_cond", "use_layer3d_rope")
    unread_keys = "__index_timestep_zero__"  # ComfyUI's mark for `zero_cond_t`
    lora_labels = ("qwen_image", "Qwen-Image")
    mark = r"transformer_blocks\.\d+\.img_mod"
    bases = tuple(f"Qwen/Qwen-Image{kind}" for kind in ("", "-Edit", "-Edit-2509", "-Edit-2511"))

    def defaults(self, fields: Mapping[str, Any], index: Mapping[str, Any], scheduler: Mapping[str, Any]) -> dict:
        guidance = {"guidance": 4.0, "guidance_rule": "patch-norm", "negative_prompt": " "}
        editing = self.editors.get(index["_class_name"])
        side, steps = 1024 if editing else 1328, 40 if editing == "edit-plus" else 50
        return {"t5_len": 512, "steps": steps, "shape": [1, side, side], **guidance}

    def sizes(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "hidden_size": fields["num_attention_heads"] * fields["attention_head_dim"],
            "layers": fields["num_layers"],
            "out_channels": fields["in_channels"] // 4,
            "text_dim": fields["joint_attention_dim"],
        }

    def rename(self, config: Any, files: Sequence[TensorFile], prefix: str = "") -> Renamed:
        for file in () if config.fields["zero_cond_t"] else files:
            if any(key.endswith(self.unread_keys) for key in file.shapes):
                why = "is marked as Qwen-Image-Edit-2511's, whose references have a timestep of their own"
                raise UserError(f"'{file.path}' {why}: give {self.bases[-1]} as the model")
        return super().rename(config, files, prefix)

    def load_tokenizer(self, name: str, length: int) -> Tokenizer:
        bare = pipeline_with(self.pipelines[0])
        if length > bare.tokenizer_max_length:
            raise UserError(f"{self.title} reads at most {bare.tokenizer_max_length} tokens: lower --t5-len")
        return ChatTokenizer(name, length, bare.prompt_template_encode, bare.prompt_template_encode_start_idx)

    def encode(self, pipe: Any, texts: list[str], length: int, device: torch.device) -> Condition:
        states, mask = pipe.encode_prompt(texts, device=device, max_sequence_length=length)
        return Condition(states, None if mask is None else mask.bool())

    def load_text_encoder(
        self, spec: ModelSpec, pooled: bool, device: torch.device, dtype: torch.dtype, offload: bool = False
    ) -> TextEncoder:
        if not spec.editing:
            return super().load_text_encoder(spec, pooled, device, dtype, offload)
        bare = pipeline_with("QwenImageEditPlusPipeline")  # Edit's template is the same, with the picture in it
        template = (bare.prompt_template_encode, bare.prompt_template_encode_start_idx)
        encoder = _EditEncoder(
            spec, ChatTokenizer(str(spec.t5), spec.t5_len, *template), pooled, device, dtype, offload
        )
        encoder.editing = spec.editing
        return encoder

    def embed(self, model: Any, x: Tensor, condition: Condition) -> Sequence[Any]:
        text, mask = condition.text, condition.mask
        grids = [(1, each.shape[3] // 2, each.shape[4] // 2) for each in (x, *condition.references)]
        if mask is not None:
            spare = spare_keys(sum(map(math.prod, grids)) + text.shape[1])
            text, mask = F.pad(text, (0, 0, 0, spare)), F.pad(mask, (0, spare))
        tables = model.pos_embed([grids], x.device, text.shape[1])
        if len(tables[1]) < text.shape[1]:
            raise UserError(f"{self.title} has no positions for so many tokens: give fewer or smaller pictures")
        return model.txt_in(model.txt_norm(text)), mask, *(rope_of(each.real, each.imag) for each in reversed(tables))

    def forward(self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        tokens, (text, mask, *ropes) = pack_all(x, condition.references), condition.prepared
        layout = joint_layout(share, ropes, text, tokens, mask)
        time, is_clean = self.modulation_input(model, timestep, condition), None
        if model.config.zero_cond_t:
            is_clean = share.cut(torch.arange(tokens.shape[1], device=x.device)[None] >= x[0, 0].numel() // 4)
        own, own_text = model.img_in(share.cut(tokens)), share.cut(text)
        for block in model.transformer_blocks:
            own_text, own = block(own, own_text, None, temb=time, image_rotary_emb=layout, modulate_index=is_clean)
        return unpack(share.join(model.proj_out(model.norm_out(own, time[: len(x)])), tokens.shape[1]), x)

    def modulation_input(self, model: Any, timestep: Tensor, condition: Condition) -> Tensor:
        """With `zero_cond_t`, as many rows follow for the references, whose timestep is 0."""
        time = timestep.to(model.proj_out.weight.dtype) / 1000
        time = F.pad(time, (0, len(time))) if model.config.zero_cond_t else time
        return model.time_text_embed(time, time)  # the second gives only the precision

    def needs_reference(self, spec: ModelSpec) -> bool:
        return bool(spec.editing)

    sees_references = needs_reference

    def reference_tokens(self, spec: ModelSpec, size: Size) -> int:
        return SEEN_PIXELS[str(spec.editing)] // 28**2

    def check_editing_files(self, spec: ModelSpec) -> None:
        if spec.editing:
            companion_folder(str(spec.t5), "processor")

    def edit_size(self, spec: ModelSpec, reference: Sized) -> Size:
        return with_area(reference, EDIT_PIXELS, 32)

    def export_parts(self, spec: ModelSpec, folder: Path) -> dict[str, Any]:
        if not spec.editing:
            return {}
        copy_processor(str(spec.t5), folder)
        return {"processor": ["transformers", "Qwen2VLProcessor"]}

    def guide(self, spec: ModelSpec, negative: Tensor, positive: Tensor, scale: float) -> Tensor:
        """Gives each patch of the usual mix the length of the prompt's own prediction."""
        mixed = super().guide(spec, negative, positive, scale)
        return mixed * (_patch_lengths(positive) / _patch_lengths(mixed).clamp(min=1e-6))

    def call_arguments(self, spec: ModelSpec) -> dict[str, Any]:
        arguments = super().call_arguments(spec)
        return {"true_cfg_scale": arguments.pop("guidance_scale"), **arguments}


QWEN_IMAGE = QwenImage()
