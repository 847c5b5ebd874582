"""Loading SDXL: single files, LoRAs and precisions."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sample_sdxl
from common.errors import UserError
from common.sdxl.load import load_sdxl
from common.sdxl.pipeline import SDXLPipeline
from testbed import models
from tests.helpers import LDM_UNET, LDM_VAE, call, error, pngs, refusal, rename, seeded, write_lora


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


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """A pipeline, its tensors as a single file has them, and a folder with its configs."""
    tmp_path = tmp_path_factory.mktemp("single")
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
    state = {f"model.diffusion_model.{rename(k, LDM_UNET)}": v for k, v in pipe.unet.state_dict().items()}
    state |= {f"first_stage_model.{rename(k, LDM_VAE)}": v for k, v in pipe.vae.state_dict().items()}
    for key, value in pipe.text_encoder.state_dict().items():
        state[f"conditioner.embedders.0.transformer.text_model.{key.removeprefix('text_model.')}"] = value
    second = {rename(k, OPEN_CLIP): v for k, v in pipe.text_encoder_2.state_dict().items()}
    second["text_projection"] = second.pop("text_projection.weight").T.contiguous()
    for key in [key for key in second if "q_proj" in key]:
        second[key.replace("q_proj.", "in_proj_")] = torch.cat(
            [second.pop(key.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        )
    return pipe, state | {f"conditioner.embedders.1.model.{k}": v for k, v in second.items()}, tmp_path / "config"


def test_a_single_file_equals_its_folder(single, tmp_path):
    pipe, state, config = single
    save_file(state, tmp_path / "model.safetensors")
    loaded = load_sdxl(str(tmp_path / "model.safetensors"), config=str(config))
    for name in ("unet", "vae", "text_encoder", "text_encoder_2"):
        torch.testing.assert_close(getattr(loaded, name).state_dict(), getattr(pipe, name).state_dict(), atol=0, rtol=0)

    job = "--prompt cat --negative-prompt red --steps 3 --height 64 --width 48 --device cpu"
    call(sample_sdxl, f"--model {tmp_path}/model.safetensors --config {config} {job} --out {tmp_path}/out")
    stock = pipe("cat", negative_prompt="red", num_inference_steps=3, height=64, width=48, generator=seeded())
    assert np.abs(pngs(tmp_path / "out")[0] - np.asarray(stock.images[0])).max() <= 1


MARK = torch.tensor([])
V = {"prediction_type": "v_prediction"}
ZERO_SNR = V | {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
EDM = {"edm_mean": torch.tensor([-1.6, 1.4, -0.2, 2.7]).view(1, 4, 1, 1), "edm_std": torch.tensor([8.5, 6, 6.5, 5.2])}
COS_XL = {"sigma_max": 120.0, "sigma_data": 1.0, "sigma_schedule": "exponential"} | V


@pytest.mark.parametrize(
    ("marks", "options", "kind", "config"),
    [
        ({"v_pred": MARK}, {}, "EulerDiscrete", V),
        ({"v_pred": MARK, "ztsnr": MARK}, {}, "EulerDiscrete", ZERO_SNR),
        ({"v_pred": MARK, "ztsnr": MARK}, {"scheduler": "dpmpp_2m"}, "DPMSolverMultistep", ZERO_SNR),
        ({"v_pred": MARK}, {"prediction": "epsilon"}, "EulerDiscrete", {}),
        ({}, {"prediction": "v", "scheduler": "euler_a"}, "EulerAncestralDiscrete", V),
        (EDM, {}, "EDMDPMSolverMultistep", {}),
        (EDM, {"scheduler": "euler"}, "EDMEuler", {}),
        (EDM, {"solver": "multistep"}, "EDMDPMSolverMultistep", {}),
        ({"edm_vpred.sigma_max": torch.tensor([120.0])}, {}, "EDMEuler", COS_XL),
    ],
)
def test_a_file_is_sampled_as_it_says(marks, options, kind, config, single, tmp_path):
    pipe, state, configs = single
    save_file(state | marks, path := tmp_path / "model.safetensors")
    kind = getattr(diffusers, f"{kind}Scheduler")
    scheduler = kind(**config) if "EDM" in kind.__name__ else kind.from_config(pipe.scheduler.config, **config)
    stock = diffusers.StableDiffusionXLPipeline(**pipe.components | {"scheduler": scheduler}, add_watermarker=False)
    job = dict(height=32, width=32, num_inference_steps=4, guidance_rescale=0.7)
    wanted = stock("cat", generator=seeded(), output_type="latent", **job).images
    with SDXLPipeline.from_single_file(path, config=str(configs), device="cpu", **options) as ours:
        found = ours("cat", output_type="pt", **job)
    raw = wanted * EDM["edm_std"].view(4, 1, 1) / 0.5 + EDM["edm_mean"] if marks is EDM else wanted / 0.13025
    assert error(found.latents, wanted) < 1e-4
    assert error(found.images, (pipe.vae.decode(raw)[0].detach().clamp(-1, 1) + 1) / 2) < 1e-4


def test_a_scheduler_that_cannot_serve_the_file_is_refused(single, tmp_path, capsys):
    _, state, configs = single
    for marks, flags, cause in [
        (EDM, "--scheduler ddim", "can't sample an EDM model"),
        (EDM, "--spacing trailing", "no --spacing"),
        ({"v_pred": MARK, "ztsnr": MARK}, "--scheduler heun", "no zero terminal SNR"),
    ]:
        save_file(state | marks, path := tmp_path / "model.safetensors")
        job = f"--model {path} --config {configs} --prompt a --out {tmp_path} {flags}"
        assert cause in refusal(capsys, call, sample_sdxl, job)


def test_another_unet_from_a_file_or_a_folder(sdxl_kin, tmp_path):
    wanted = models.sdxl_unet("tiny").state_dict()
    save_file(wanted, tmp_path / "lightning.safetensors")
    save_file(
        {f"model.diffusion_model.{rename(k, LDM_UNET)}": v for k, v in wanted.items()}, tmp_path / "ldm.safetensors"
    )
    for name in ("lightning", "ldm"):
        found = load_sdxl(sdxl_kin / "sdxl", unet=f"{tmp_path}/{name}.safetensors").unet.state_dict()
        torch.testing.assert_close(found, wanted)
    for folder in ("lcm", "lcm/unet"):
        assert load_sdxl(sdxl_kin / "sdxl", unet=sdxl_kin / folder).unet.config.time_cond_proj_dim == 16


def test_what_diffusers_ignores_reaches_the_user(sdxl, tmp_path, capsys):
    load_sdxl(sdxl)
    assert "warning" not in capsys.readouterr().err
    model = shutil.copytree(sdxl, tmp_path / "model")
    file = model / "unet/diffusion_pytorch_model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items()} | {"extra.weight": torch.ones(1)}, file)
    file = model / "scheduler/scheduler_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"new_setting": 1}))
    load_sdxl(model)
    said = capsys.readouterr().err
    assert "extra.weight" in said and "new_setting" in said
