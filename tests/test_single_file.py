"""A checkpoint in the original single-file layout loads to the same weights as its diffusers folder."""

import re

import diffusers
import torch
import transformers
from safetensors.torch import save_file

from benchmarks import models
from common.sdxl.files import load_sdxl


def rename(key, rules):
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def part(kind):
    return int(kind == "attentions")


# For one layer a block.
UNET = [
    (r"(resnets\.\d)\.norm1", r"\1.in_layers.0"),
    (r"(resnets\.\d)\.conv1", r"\1.in_layers.2"),
    (r"(resnets\.\d)\.norm2", r"\1.out_layers.0"),
    (r"(resnets\.\d)\.conv2", r"\1.out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
    (r"time_embedding.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
    (r"add_embedding.linear_(\d)", lambda m: f"label_emb.0.{2 * int(m[1]) - 2}"),
    ("^conv_in", "input_blocks.0.0"),
    ("^conv_norm_out", "out.0"),
    ("^conv_out", "out.2"),
    (r"down_blocks.(\d).downsamplers.0.conv", lambda m: f"input_blocks.{2 * int(m[1]) + 2}.0.op"),
    (r"down_blocks.(\d).(\w+).0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{part(m[2])}"),
    (r"up_blocks.(\d).upsamplers.0", lambda m: f"output_blocks.{2 * int(m[1]) + 1}.2"),
    (r"up_blocks.(\d).(\w+).(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{part(m[2])}"),
    (r"mid_block.(\w+).(\d)", lambda m: f"middle_block.{2 * int(m[2]) + part(m[1])}"),
]
VAE = [
    ("conv_shortcut", "nin_shortcut"),
    ("conv_norm_out", "norm_out"),
    ("mid_block.attentions.0", "mid.attn_1"),
    ("group_norm", "norm"),
    ("to_out.0", "proj_out"),
    ("to_([qkv])", r"\1"),
    (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
    (r"up_blocks.(\d)", lambda m: f"up.{3 - int(m[1])}"),
    ("down_blocks", "down"),
    ("resnets", "block"),
    ("samplers.0", "sample"),
]
OPEN_CLIP = [
    (r"text_model\.", ""),
    ("embeddings.position_embedding.weight", "positional_embedding"),
    ("embeddings.token", "token"),
    ("encoder.layers", "transformer.resblocks"),
    ("final_layer_norm", "ln_final"),
    ("layer_norm", "ln_"),
    ("fc1", "c_fc"),
    ("fc2", "c_proj"),
    ("self_attn", "attn"),
]


def test_a_single_file_equals_its_folder(tmp_path):
    # The loader tells the two text encoders apart by their widths.
    encoders = {
        "text_encoder": transformers.CLIPTextModel(models.clip_config(12, 16)),
        "text_encoder_2": transformers.CLIPTextModelWithProjection(models.clip_config(16, 16)),
    }
    pipe = diffusers.StableDiffusionXLPipeline(**models.sdxl("tiny").components | encoders)
    pipe.save_pretrained(tmp_path / "config")
    for file in tmp_path.glob("config/*/*.safetensors"):
        file.unlink()
    state = {f"model.diffusion_model.{rename(k, UNET)}": v for k, v in pipe.unet.state_dict().items()}
    state |= {f"first_stage_model.{rename(k, VAE)}": v for k, v in pipe.vae.state_dict().items()}
    for key, value in pipe.text_encoder.state_dict().items():
        state[f"conditioner.embedders.0.transformer.text_model.{key.removeprefix('text_model.')}"] = value
    second = {rename(k, OPEN_CLIP): v for k, v in pipe.text_encoder_2.state_dict().items()}
    second["text_projection"] = second.pop("text_projection.weight").T.contiguous()
    for key in [key for key in second if "q_proj" in key]:
        second[key.replace("q_proj.", "in_proj_")] = torch.cat(
            [second.pop(key.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        )
    save_file(
        state | {f"conditioner.embedders.1.model.{k}": v for k, v in second.items()}, tmp_path / "model.safetensors"
    )

    loaded = load_sdxl(str(tmp_path / "model.safetensors"), config=str(tmp_path / "config"))
    for name in ("unet", "vae", *encoders):
        torch.testing.assert_close(getattr(loaded, name).state_dict(), getattr(pipe, name).state_dict(), atol=0, rtol=0)
