"""Each kind of VAE, against its own pipeline's normalisation."""

import diffusers
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from common.models.vae import VAE
from common.models.vae_parallel import decoding_in_bands
from common.runtime import ranks
from common.runtime.teams import form_teams
from testbed import models
from testbed.local_ranks import run_ranks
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


def more_vaes():
    attending = dict(decoder_block_types=("ResBlock", "EfficientViTBlock"), decoder_qkv_multiscales=((), (5,)))
    attending |= dict(attention_head_dim=4, _use_default_values=[])
    shape = dict(block_out_channels=(8, 8), norm_num_groups=4, latent_channels=2, layers_per_block=1)
    shape |= dict(down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2)
    wan_22 = dict(is_residual=True, patch_size=2, in_channels=12, out_channels=12, scale_factor_spatial=16)
    return {
        "dc with attention": diffusers.AutoencoderDC.from_config({**dc().config, **attending}),
        "flux 2": diffusers.AutoencoderKLFlux2(**shape),
        "wan 2.2": diffusers.AutoencoderKLWan.from_config({**wan().config, **wan_22, "_use_default_values": []}),
        "qwen": diffusers.AutoencoderKLQwenImage(base_dim=4, num_res_blocks=1),
    }


def decode_alone_and_in_bands():
    torch.manual_seed(0)
    found = {}
    with ranks.launch("cpu") as world:
        team = form_teams(world.size)
        for kind, model in ({kind: make() for kind, (make, _) in VAES.items()} | more_vaes()).items():
            for parameter in model.parameters():  # or the norms would have no weights to get wrong
                parameter.data += 0.05 * torch.randn_like(parameter)
            vae = VAE(model)
            cases = [(7, False), (2, False)] + [(37, True)] * (kind in ("flux", "wan"))  # uneven, too few, and tiled
            for rows, tiled in cases:
                latents = torch.randn(1, vae.channels, 1 if tiled else 3, rows, 3)
                with vae.tiled(tiled), FlopCounterMode(display=False) as whole:
                    alone = vae.decode(latents)
                with vae.tiled(tiled), decoding_in_bands(model, team), FlopCounterMode(display=False) as band:
                    shared = vae.decode(latents)
                found[kind, rows] = error(shared, alone), band.get_total_flops() / whole.get_total_flops()
    return found


@pytest.mark.slow
def test_three_ranks_decode_as_one_with_a_share_of_the_work_each():
    for found in run_ranks(3, decode_alone_and_in_bands):
        for (kind, rows), (wrong, share) in found.items():
            assert wrong < 1e-5, (kind, rows)
            assert rows == 2 or share < (0.75 if kind == "dc with attention" else 0.45), (kind, rows)
