"""Wan 2.1 and 2.2, from text or from a first frame. 2.2's A14B has two experts, each with the shapes of 2.1's 14B."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from ...errors import loading, require
from .. import hub
from ..attention import Layout, in_heads, project, rms_norm, rope_of
from ..experts import ready
from ..family import Family, Size, Sized, shift_key, with_area
from ..key_names import rules
from ..sequence_parallel import Share
from ..spec import ModelSpec
from ..text import Condition, PipelineEncoder, load_frozen

KINDS = ("2.1-T2V-14B", "2.1-T2V-1.3B", "2.1-I2V-14B-480P", "2.2-T2V-A14B", "2.2-I2V-A14B", "2.2-TI2V-5B")
FROM_PICTURE = "WanImageToVideoPipeline"
MASK_CHANNELS = 4  # one for each frame that a latent frame stands for
PICTURE_LAYERS = {"norm1": 0, "ff.net.0.proj": 1, "ff.net.2": 3, "norm2": 4}  # their places in the original
PICTURE_TOKENS = 257  # of 2.1's CLIP
STRETCH = 0.05  # up to this change of its aspect ratio a first frame is stretched, as upstream, and beyond it cropped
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

    def forward(self: Any, x: Tensor, layout: Layout) -> Tensor:
        q, k, v = project(self, x)
        qkv = (rms_norm(self.norm_q, q), rms_norm(self.norm_k, k), v)
        return self.to_out[0](layout.attend(*in_heads(qkv, self.heads, None, None)))


class _Context(NamedTuple):
    """What a block's cross-attention reads. Every rank has all of it."""

    tokens: Sequence[Tensor]  # the text's, and any of the first frame
    keys_and_values: Sequence[Tensor]  # this block's of them, if they are prepared
    share: Share


class _CrossAttention(nn.Module):
    def keys_and_values(self: Any, text: Tensor, picture: Tensor | None = None) -> list[Tensor]:
        found = [rms_norm(self.norm_k, self.to_k(text)), self.to_v(text)]
        if picture is not None:
            found += [rms_norm(self.norm_added_k, self.add_k_proj(picture)), self.add_v_proj(picture)]
        return found

    def forward(self: Any, x: Tensor, context: _Context) -> Tensor:
        q, kv = rms_norm(self.norm_q, self.to_q(x)), context.keys_and_values or self.keys_and_values(*context.tokens)
        each = (context.share.attend([in_heads((q, k, v), self.heads, None, None)]) for k, v in zip(kv[::2], kv[1::2]))
        return self.to_out[0](functools.reduce(torch.add, each))


def _for_tokens(rows: Tensor, is_given: Tensor | None) -> Tensor:
    """Spreads (B, D) over the tokens. With `is_given` (1, N, 1), one more row is for the tokens that it marks."""
    return rows[:, None] if is_given is None else torch.where(is_given, rows[-1], rows[:-1, None])


class _Block(nn.Module):
    """diffusers' own block would need all six modulations of every token at once, if any has another timestep."""

    def forward(
        self: Any, x: Tensor, context: _Context, modulation: Tensor, layout: Layout, is_given: Tensor | None
    ) -> Tensor:
        rows = (_for_tokens(each, is_given) for each in (self.scale_shift_table + modulation.float()).unbind(1))

        def branch(x: Tensor, norm: nn.Module, layer: Any, *more: object) -> Tensor:
            shift, scale = next(rows), next(rows)
            normed = torch.addcmul(shift, norm(x.float()), 1 + scale).to(x.dtype)
            del shift, scale
            return torch.addcmul(x, layer(normed, *more), next(rows)).to(x.dtype)

        x = branch(x, self.norm1, self.attn1, layout)
        x = x + self.attn2(self.norm2(x.float()).to(x.dtype), context)
        return branch(x, self.norm3, self.ffn)


def _is_stretched(frame: Image.Image, size: Size) -> bool:
    return math.isclose(frame.height / frame.width, size[0] / size[1], rel_tol=STRETCH)


def _load_vision(spec: ModelSpec, dtype: torch.dtype) -> tuple[Any, Any]:
    """Returns the CLIP that looks at the first frame, and its processor."""
    from transformers import CLIPImageProcessorPil, CLIPVisionModel

    with loading("picture processor", spec.vision):
        processor = CLIPImageProcessorPil.from_pretrained(_processor_folder(spec))
    return load_frozen(CLIPVisionModel, "picture encoder", str(spec.vision), dtype, spec.vision_file), processor


def _processor_folder(spec: ModelSpec) -> str:
    return hub.locate(str(spec.vision).removesuffix("encoder") + "processor", weights=False)


class _Encoder(PipelineEncoder):
    def __init__(self, spec: ModelSpec, *others: Any) -> None:
        super().__init__(spec, *others)
        if spec.vision:
            vision, self._processor = _load_vision(spec, self.model.dtype)
            self.vision, self.sees_pictures = vision.to(self.device), True

    def _encode(self, texts: Sequence[str], pictures: Sequence[Image.Image]) -> Condition:
        condition = super()._encode(texts, pictures)
        if not (self.vision and pictures):
            return condition
        pixels = self._processor(images=pictures[0], return_tensors="pt").to(self.device)
        features = self.vision(**pixels, output_hidden_states=True).hidden_states[-2]
        return replace(condition, picture=features.expand(len(texts), -1, -1))


class Wan(Family):
    name = "wan"
    title = "Wan"
    pipelines = ("WanPipeline", FROM_PICTURE)
    transformer = "WanTransformer3DModel"
    block_lists = ("blocks",)
    attention_layers: ClassVar = {r"\.attn1$": _SelfAttention, r"\.attn2$": _CrossAttention, r"^blocks\.\d+$": _Block}
    unsupported = ("pos_embed_seq_len",)  # the model for a first and a last frame
    unread_keys = "norm_added_q"
    draws_clips = True
    reads_padding = True
    vae_in_fp32 = True
    original_names = rules(
        {
            r"(blocks\.\d+)\.attn1\.(?:to_)?(q|k|v|o|norm_[qk])(?:ut\.0)?": r"\1.self_attn.\2",
            r"(blocks\.\d+)\.attn2\.(?:to_)?(q|k|v|o|norm_[qk])(?:ut\.0)?": r"\1.cross_attn.\2",
            r"(blocks\.\d+)\.attn2\.add_([kv])_proj": r"\1.cross_attn.\2_img",
            r"(blocks\.\d+)\.attn2\.norm_added_k": r"\1.cross_attn.norm_k_img",
            **{f"condition_embedder.image_embedder.{ours}": f"img_emb.proj.{i}" for ours, i in PICTURE_LAYERS.items()},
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
    bases = tuple(f"Wan-AI/Wan{kind}-Diffusers" for kind in KINDS)
    lora_in_original_names = True

    encoder_class = _Encoder

    def describe(self, root: Path, index: Mapping[str, Any], name: str) -> dict[str, Any]:
        stored = super().describe(root, index, name)
        return stored | {"vision": stored["vision"] and f"{name}/{stored['vision']}"}

    def defaults(self, fields: Mapping[str, Any], index: Mapping[str, Any], scheduler: Mapping[str, Any]) -> dict:
        usual = {"t5_len": 512, "steps": 50, "guidance": 5.0, "negative_prompt": NEGATIVE_PROMPT, "fps": 16}
        usual |= {"shape": [81, 480, 832], "vision": fields["image_dim"] and "image_encoder"}
        usual["boundary"] = index.get("boundary_ratio")
        own_shift, shift = scheduler.get(shift_key(scheduler)), 5.0
        if fields["in_channels"] > self.sizes(fields)["out_channels"]:
            usual |= {"first_frame": "beside", "steps": 40}
            if usual["boundary"]:
                usual["guidance"] = 3.5
            else:  # 2.1 has a model for 480 lines and one for 720, which only their shifts tell apart
                shift, usual["shape"] = CONVERTED_SHIFT, [81, 720, 1280] if own_shift == 5 else usual["shape"]
        elif usual["boundary"]:
            usual, shift = usual | {"steps": 40, "guidance": 4.0, "guidance_2": 3.0}, 12.0
        elif index.get("expand_timesteps"):
            usual |= {"first_frame": "in-place", "shape": [121, 704, 1280], "fps": 24}
        elif self.sizes(fields)["hidden_size"] == SMALL_WIDTH:
            usual["guidance"], shift = 6.0, 8.0
        return usual | ({"shift": shift} if own_shift == CONVERTED_SHIFT else {})

    def sizes(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        width = fields["num_attention_heads"] * fields["attention_head_dim"]
        return {
            "hidden_size": width,
            "layers": fields["num_layers"],
            "out_channels": fields["out_channels"] or fields["in_channels"],
            "text_dim": fields["text_dim"],
            "mlp_ratio": fields["ffn_dim"] / width,
        }

    def encode(self, pipe: Any, texts: list[str], length: int, device: torch.device) -> Condition:
        # Wan was trained on text that went through ftfy, and diffusers skips that silently if it is missing.
        require("ftfy")
        return Condition(pipe.encode_prompt(texts, None, False, max_sequence_length=length, device=device)[0])

    def embed(self, model: Any, x: Tensor, condition: Condition) -> Sequence[Any]:
        cosines, sines = model.rope(x)
        embedder, picture = model.condition_embedder, condition.picture
        tokens = [embedder.text_embedder(condition.text)]
        tokens += [] if picture is None else [embedder.image_embedder(picture)]
        return rope_of(cosines[:, :, 0, ::2], sines[:, :, 0, ::2]), tokens, [()] * len(model.blocks)

    def prepare(self, model: Any, x: Tensor, condition: Condition) -> Condition:
        """Adds each block's keys and values of the text."""
        rope, tokens, _ = super().prepare(model, x, condition).prepared
        of_blocks: Any = [block.attn2.keys_and_values(*tokens) for block in ready(model, condition.expert).blocks]
        return replace(condition, prepared=(rope, tokens, of_blocks))

    def forward(self, model: Any, x: Tensor, timestep: Tensor, condition: Condition, share: Share) -> Tensor:
        (rope, read, of_blocks), embedder, is_given = condition.prepared, model.condition_embedder, None
        batch, channels, frames, height, width = x.shape
        first_frames = [each.expand(batch, -1, -1, -1, -1) for each in condition.references]
        if model.config.in_channels > channels:
            mask = F.pad(x.new_ones(batch, MASK_CHANNELS, 1, height, width), (0, 0, 0, 0, 0, frames - 1))
            x = torch.cat([x, mask, *first_frames], dim=1)
        elif first_frames:
            x, timestep = torch.cat([*first_frames, x[:, :, 1:]], dim=2), F.pad(timestep, (0, 1))
            is_given = share.cut(torch.arange(rope.shape[1], device=x.device)[None, :, None] < height * width // 4)
        tokens = model.patch_embedding(x).flatten(2).transpose(1, 2)
        sines = embedder.timesteps_proj(timestep).to(embedder.time_embedder.linear_1.weight.dtype)
        time = embedder.time_embedder(sines).to(x.dtype)
        modulation = embedder.time_proj(F.silu(time)).unflatten(1, (6, -1))
        own, layout = share.cut(tokens).contiguous(), Layout(share.cut(rope), share, share.real_keys((tokens, None)))
        for block, keys_and_values in zip(model.blocks, of_blocks):
            own = block(own, _Context(read, keys_and_values, share.alone()), modulation, layout, is_given)
        shift, scale = (_for_tokens(each, is_given) for each in (model.scale_shift_table + time[:, None]).unbind(1))
        own = model.proj_out((model.norm_out(own.float()) * (1 + scale) + shift).to(x.dtype))
        cells = share.join(own, tokens.shape[1]).view(batch, frames, height // 2, width // 2, 2, 2, -1)
        return cells.permute(0, 6, 1, 2, 4, 3, 5).reshape(batch, channels, frames, height, width)

    def picture_features(self, config: Any) -> tuple[int, int] | None:
        return config.fields["image_dim"] and (PICTURE_TOKENS, config.fields["image_dim"])

    def check_editing_files(self, spec: ModelSpec) -> None:
        if spec.vision:
            _processor_folder(spec)

    def edit_size(self, spec: ModelSpec, reference: Sized) -> Size:
        return with_area(reference, math.prod(spec.shape[1:]), 32 if spec.first_frame == "in-place" else 16, math.floor)

    def reference_sizes(self, spec: ModelSpec, references: Sequence[Sized], target: Size) -> list[Size]:
        return [target] * len(references)

    def fit_reference(self, reference: Image.Image, size: Size) -> Image.Image:
        if _is_stretched(reference, size):
            return super().fit_reference(reference, size)
        return ImageOps.fit(reference, (size[1], size[0]), Image.Resampling.LANCZOS)

    def seen_reference(self, reference: Image.Image, fitted: Image.Image) -> Image.Image:
        """CLIP must not see what was cropped away."""
        return reference if _is_stretched(reference, (fitted.height, fitted.width)) else fitted

    def exported_classes(self, spec: ModelSpec) -> tuple[str, str]:
        return self.pipelines[self.needs_reference(spec)], self.transformer

    def export_parts(self, spec: ModelSpec, folder: Path) -> dict[str, Any]:
        index: dict[str, Any] = {"boundary_ratio": spec.boundary, "expand_timesteps": spec.first_frame == "in-place"}
        if spec.vision:
            for name, part in zip(("image_encoder", "image_processor"), _load_vision(spec, torch.float32)):
                part.save_pretrained(folder / name)
                index[name] = ["transformers", type(part).__name__.removesuffix("Pil")]
        return index

    def call_arguments(self, spec: ModelSpec) -> dict[str, Any]:
        second = {"guidance_scale_2": spec.second_guidance(spec.usual_guidance)} if spec.boundary else {}
        return super().call_arguments(spec) | second | {"num_frames": spec.shape[0], "output_type": "pil"}

    def given_sigmas(self, steps: int) -> None:
        return None


class WanExperts(Wan):
    denoisers = ("transformer", "transformer_2")
    lora_labels = ("wan", "wan2.2")

    def has_weights(self, record: Mapping[str, Any], spec: ModelSpec) -> bool:
        return super().has_weights(record, spec) and bool(spec.boundary)


WAN, WAN_EXPERTS = Wan(), WanExperts()
