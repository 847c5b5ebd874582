"""Loading SDXL: single files, LoRAs and precisions."""

import diffusers
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import sample_sdxl
from common.errors import UserError
from common.sdxl.files import load_sdxl
from testbed import models
from tests.helpers import LDM_VAE, call, error, pngs, rename, seeded, write_lora


def test_loras_add_up_on_top_of_linfusion(sdxl, linfusion, tmp_path):
    module = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"
    a, b = write_lora(tmp_path / "a.safetensors", module, 0), write_lora(tmp_path / "b:c.safetensors", module, 1)
    loras = [f"{tmp_path}/a.safetensors:-0.5", f"{tmp_path}/b:c.safetensors"]
    before, after = (
        load_sdxl(sdxl, linfusion=str(linfusion), lora=chosen).unet.get_submodule(module) for chosen in ([], loras)
    )
    assert error(after.weight - before.weight, b - a / 2) < 1e-5
    write_lora(tmp_path / "other.safetensors", "no.such.layer", 0)
    with pytest.raises(UserError, match="LoRA"):
        load_sdxl(sdxl, lora=[f"{tmp_path}/other.safetensors"])


def test_force_upcast_keeps_the_vae_in_fp32(sdxl):
    pipe = load_sdxl(sdxl, torch.float16)
    assert (pipe.unet.dtype, pipe.vae.dtype) == (torch.float16, torch.float32)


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
    # The loader tells the two text encoders apart by their widths, which add up to the UNet's 32.
    encoders = {
        "text_encoder": transformers.CLIPTextModel(models.clip_config(12, 16)).eval(),
        "text_encoder_2": transformers.CLIPTextModelWithProjection(models.clip_config(20, 20)).eval(),
    }
    parts = models.sdxl("tiny").components | encoders
    parts["unet"] = type(parts["unet"]).from_config(parts["unet"].config, projection_class_embeddings_input_dim=68)
    pipe = diffusers.StableDiffusionXLPipeline(**parts, add_watermarker=False)
    pipe.save_pretrained(tmp_path / "config")
    for file in tmp_path.glob("config/*/*.safetensors"):
        file.unlink()
    state = {f"model.diffusion_model.{rename(k, UNET)}": v for k, v in pipe.unet.state_dict().items()}
    state |= {f"first_stage_model.{rename(k, LDM_VAE)}": v for k, v in pipe.vae.state_dict().items()}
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

    job = "--prompt cat --negative-prompt red --steps 3 --height 64 --width 48 --device cpu"
    call(sample_sdxl, f"--model {tmp_path}/model.safetensors --config {tmp_path}/config {job} --out {tmp_path}/out")
    stock = pipe("cat", negative_prompt="red", num_inference_steps=3, height=64, width=48, generator=seeded())
    assert np.abs(pngs(tmp_path / "out")[0] - np.asarray(stock.images[0])).max() <= 1
