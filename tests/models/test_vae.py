"""Each kind of VAE, against its own pipeline's normalisation."""

import diffusers
import pytest
import torch

from common.models.vae import VAE
from testbed import models
from tests.helpers import error, wan


def dc():
    blocks = {
        f"{side}_{k}": v
        for side in ("encoder", "decoder")
        for k, v in dict(
            block_types="ResBlock", block_out_channels=(8, 8), layers_per_block=(1, 1), qkv_multiscales=((), ())
        ).items()
    }
    return diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.4, **blocks)


def per_channel(*values):
    return torch.tensor(values).view(-1, 1, 1)


VAES = {
    "flux": (
        lambda: models.sdxl_vae("tiny", shift_factor=0.2, scaling_factor=0.4),
        lambda out: (out.latent_dist.mean - 0.2) * 0.4,
    ),
    "mean and std": (
        lambda: models.sdxl_vae(
            "tiny", latent_channels=2, latents_mean=[0.5, -1], latents_std=[2, 3], scaling_factor=0.5
        ),
        lambda out: (out.latent_dist.mean - per_channel(0.5, -1)) * 0.5 / per_channel(2, 3),
    ),
    "tiny": (
        lambda: diffusers.AutoencoderTiny(
            encoder_block_out_channels=(4,) * 4, decoder_block_out_channels=(4,) * 4, scaling_factor=0.7
        ),
        lambda out: out.latents * 0.7,
    ),
    "dc": (dc, lambda out: out.latent * 0.4),
    "wan": (wan, lambda out: (out.latent_dist.mean - per_channel(0.5, -1)[..., None]) / per_channel(2, 3)[..., None]),
}


@pytest.mark.parametrize("kind", VAES)
@torch.no_grad()
def test_each_vae_is_normalised_as_its_pipeline_does(kind, tmp_path):
    make, normalised = VAES[kind]
    (model := make().eval()).save_pretrained(tmp_path / "vae")
    ours, x = VAE.load(str(tmp_path)), torch.rand(2, 3, 5 if kind == "wan" else 1, 16, 32) * 2 - 1
    out, z = model.encode(x.squeeze(2)), ours.encode(x)
    assert z.shape[1:] == ours.latent_shape(*x.shape[2:]) and error(z.squeeze(2), normalised(out)) < 1e-5
    raw = out.latent_dist.mean if "latent_dist" in out else out[0]
    assert error(ours.decode(z).squeeze(2), model.decode(raw)[0]) < 1e-4
