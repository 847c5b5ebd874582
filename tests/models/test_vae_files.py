"""VAEs in the forms that people have them, with the normalisation of the model that they serve."""

import json
import re
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from common.models.vae import VAE
from common.sdxl.load import load_sdxl
from testbed import models
from testbed.joyai_models import wan_name
from tests.helpers import LDM_VAE, error, prep, refusal, rename, write_pictures

PLAYGROUND = {"latents_mean": [-1.7, 1.9, 2.1, 2.6], "latents_std": [8.5, 5.9, 6.5, 5.2], "scaling_factor": 0.5}


@pytest.fixture(scope="module")
def bare(sdxl, tmp_path_factory):
    """The SDXL model's VAE as sdxl_vae.safetensors is published: the original names, and no config."""
    state = diffusers.AutoencoderKL.from_pretrained(sdxl / "vae").state_dict()
    path = tmp_path_factory.mktemp("bare") / "sdxl_vae.safetensors"
    save_file({rename(key, LDM_VAE): value for key, value in state.items()}, path)
    return path


def test_prep_asks_what_a_bare_file_is_for(bare, sdxl, t5, tmp_path, capsys):
    src = write_pictures(tmp_path / "src", [(32, 32)])
    assert "--vae-config" in refusal(capsys, prep, src, tmp_path / "out", t5, f"--vae {bare}")
    shutil.copy(bare, beside := tmp_path / bare.name)
    shutil.copy(sdxl / "vae/config.json", tmp_path)
    expected = prep(src, tmp_path / "folder", t5, f"--vae {sdxl}").shards[0]["latents"]
    for i, flags in enumerate([f"{bare} --vae-config {sdxl}", f"{bare} --vae-config {sdxl}/vae/config.json", beside]):
        assert (prep(src, tmp_path / str(i), t5, f"--vae {flags}").shards[0]["latents"] == expected).all()


def test_another_vae_keeps_the_models_normalisation(bare, sdxl, tmp_path):
    assert load_sdxl(str(sdxl), vae=str(bare)).vae.config.scaling_factor == 0.13025
    config = shutil.copytree(sdxl, tmp_path / "playground") / "vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | PLAYGROUND))
    z = torch.randn(1, 4, 1, 4, 4)
    expected = VAE(load_sdxl(str(tmp_path / "playground")).vae).decode(z)
    for other in (bare, sdxl / "vae"):
        assert torch.equal(VAE(load_sdxl(str(tmp_path / "playground"), vae=str(other)).vae).decode(z), expected)
    assert error(VAE.load(str(sdxl)).decode(z), expected) > 0.01


def test_a_folder_with_only_fp16_weights_loads(tmp_path):
    (model := models.sdxl_vae("tiny").half()).save_pretrained(tmp_path, variant="fp16")
    x = torch.rand(1, 3, 1, 16, 16)
    assert torch.equal(VAE.load(str(tmp_path)).encode(x), VAE(model.float()).encode(x))


def test_wan_22s_vae_in_its_makers_names(families, tmp_path):
    """Its blocks are nested, with the sampler after the residual layers, of which this one has 1 and 2."""
    folder, state = families("wan-5b"), {}
    for key, value in diffusers.AutoencoderKLWan.from_pretrained(folder / "vae").state_dict().items():
        key = re.sub(r"(down|up)_blocks\.(\d)\.resnets\.", r"\1samples.\2.\1samples.", key)
        key = re.sub(r"down_blocks\.(\d)\.downsampler", r"downsamples.\1.downsamples.1", key)
        state[wan_name(re.sub(r"up_blocks\.(\d)\.upsampler", r"upsamples.\1.upsamples.2", key))] = value
    assert "decoder.upsamples.2.upsamples.0.shortcut.weight" in state
    save_file(state, file := tmp_path / "wan2.2_vae.safetensors")
    x, (ours, own) = torch.rand(1, 3, 5, 32, 32), (VAE.load(str(each), config=str(folder)) for each in (file, folder))
    assert torch.equal(ours.decode(ours.encode(x)), own.decode(own.encode(x)))


def qwen_image():
    statistics = {"latents_mean": [0.5, -1.0], "latents_std": [2.0, 3.0]}
    vae = diffusers.AutoencoderKLQwenImage(base_dim=4, z_dim=2, num_res_blocks=1, **statistics).eval()
    pipe = diffusers.QwenImageImg2ImgPipeline(None, vae, None, None, None)
    return vae, lambda x: pipe._encode_vae_image(x, None)


def flux2():
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2).eval()
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(1, 4)
    pipe = diffusers.Flux2Pipeline(None, vae, None, None, None)
    return vae, lambda x: pipe._encode_vae_image(x[:, :, 0], None)[:, :, None]


@pytest.mark.parametrize("make", [qwen_image, flux2])
@torch.no_grad()
def test_newer_vaes_equal_their_pipelines(make, tmp_path):
    model, encode = make()
    model.quant_conv.bias[len(model.quant_conv.bias) // 2 :] = -100  # no variance, so a sample is the mean
    model.save_pretrained(tmp_path)
    ours, x = VAE.load(str(tmp_path)), torch.rand(2, 3, 1, 32, 48) * 2 - 1
    z = ours.encode(x)
    assert z.shape[1:] == ours.latent_shape(1, 32, 48) and error(z, encode(x)) < 1e-5
    x = x if make is qwen_image else x[:, :, 0]
    assert error(ours.decode(z).view(x.shape), model(x).sample) < 1e-4
