"""A new DiT's first weights, and the runs that began without them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from common.models.dit import DiT, DiTConfig
from common.models.dit_block import joint_attention
from common.models.dit_init import THETA, local_weights
from common.runtime import fsdp
from tests.helpers import interrupted, metric, picture, prep, refusal, train, weights, write_video

CPU = torch.device("cpu")


def started(width, heads, **more):
    model = DiT(DiTConfig(width, heads, 2, in_channels=4, text_dim=8, theta=THETA, **more))
    fsdp.fill(model, local_weights(model.config, 0, CPU))
    return model


@pytest.mark.parametrize("head", [32, 64, 128])
def test_half_of_the_heads_look_at_a_neighbour_on_every_side(head):
    model = started(4 * head, 4)
    favourites = []

    def attention(img, txt, bias):
        favourites.append(torch.einsum("bqhd,bkhd->bhqk", img.q, img.k).softmax(-1).mean(0).max(-1))
        return joint_attention(img, txt, bias)

    model.set_attention(attention)
    torch.manual_seed(0)
    model(torch.randn(8, 4, 1, 14, 18), torch.full((8,), 500.0), torch.randn(8, 3, 8))
    middle = 3 * 9 + 4  # of 7 rows and 9 columns
    looking = [int(token) - middle for block in favourites for token in block.indices[:2, middle]]
    assert looking == [9, 1, -9, -1]
    assert all(block.values[2:, middle].max() < 0.5 < block.values[:2, middle].min() for block in favourites)


@pytest.mark.parametrize(("width", "heads", "rope"), [(8, 1, ()), (8, 2, ()), (24, 3, (0, 8, 0))])
def test_odd_shapes_start_finite(width, heads, rope):
    assert all(parameter.isfinite().all() for parameter in started(width, heads, rope_dim_list=rope).parameters())


def test_the_timesteps_embedding_begins_smooth():
    embedder = started(64, 2).condition_embedder.time_embedder
    rates = 10000 ** -(torch.arange(128) / 128)
    angles = torch.tensor([[500.0], [505.0], [900.0]]) * rates
    here, near, far = embedder(torch.cat([angles.cos(), angles.sin()], dim=1))
    assert (near - here).norm() < 0.05 * (far - here).norm()


def test_each_run_keeps_the_start_that_it_began_with(latents, tmp_path, capsys):
    moved = {}
    for name, flag, theta in (("local", "", 100), ("plain", "--plain-start", 10000)):
        train(latents, out := tmp_path / name, f"--save-every 2 {flag}")
        assert json.loads((out / "model/config.json").read_text())["theta"] == theta
        train(latents, resumed := interrupted(out, tmp_path / f"{name}_resumed"), "--save-every 2")
        assert metric(resumed) == metric(out)
        biases = load_file(out / "model/model.safetensors")
        moved[name] = biases["condition_embedder.time_embedder.linear_2.bias"].abs().max()
    assert moved["local"] < 0.1 * moved["plain"]
    assert "began without --plain-start" in refusal(capsys, train, latents, tmp_path / "local", "--plain-start")
    assert "--plain-start does not apply" in refusal(capsys, train, latents, tmp_path, f"--plain-start --init {out}")


def test_clips_get_the_plain_start(t5, tmp_path):
    (src := tmp_path / "src").mkdir()
    write_video(src / "v.mp4", [np.asarray(picture(i)) for i in range(4)])
    data = prep(src, tmp_path / "data", t5, "--vae pixels --frames 2").out
    for name, flag in (("default", ""), ("plain", "--plain-start")):
        train(data, tmp_path / name, f"--steps 3 {flag}")
    assert torch.equal(weights(tmp_path / "default"), weights(tmp_path / "plain"))
