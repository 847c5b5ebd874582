"""The UNet's parts and what its bands exchange, against diffusers' modules and plain formulas."""

import copy
import json

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from common.errors import UserError
from common.runtime import ranks
from common.sdxl import linfusion as linear
from common.sdxl.bands import Bands, split_rows
from common.sdxl.denoiser import BandDenoiser, Options
from common.sdxl.layers import Layers, moments, normalise
from common.sdxl.text import encode_prompt
from common.sdxl.unet import UNet, text_keys_and_values, tune
from testbed import models, sdxl_counts
from testbed.counting import Traffic
from testbed.local_ranks import run_ranks
from tests.helpers import error


@given(st.integers(1, 200), st.integers(1, 9), st.sampled_from([1, 4]))
def test_bands_cover_the_rows_evenly(rows, parts, unit):
    if parts > -(-rows // unit):
        with pytest.raises(UserError, match="fewer ranks"):
            split_rows(rows, parts, unit)
        return
    heights = split_rows(rows, parts, unit)
    assert sum(heights) == rows and min(heights) > 0 and max(heights) - min(heights) <= unit
    assert all(height % unit == 0 for height in heights[:-1])


def test_statistics_are_safe_in_fp16():
    norm, x = torch.nn.GroupNorm(2, 8).requires_grad_(False), (torch.randn(1, 8, 16, 16) * 400 + 2000).half()
    wanted = norm(x.float())
    assert error(normalise(norm.half(), x, moments(x, 2), False), wanted) < 1e-3


@pytest.mark.parametrize("hidden", [None, -1, 8])
def test_linfusion_equals_its_formula(hidden, tmp_path):
    models.add_linfusion(models.sdxl_unet("tiny"), hidden, tmp_path / "l")
    linear.apply_linfusion(unet := models.sdxl_unet("tiny"), str(tmp_path / "l"))
    w = {k[2:]: v.double() for k, v in load_file(tmp_path / "l" / linear.WEIGHTS).items() if k.startswith("1.")}
    attention = unet.get_submodule(
        json.loads((tmp_path / "l/config.json").read_text())["modules_list"][1]["module_name"]
    )
    x = torch.randn(11, 32).double()

    def features(name):
        extra = x
        if hidden != -1:
            h = x @ w[f"{name}_.0.weight"].T + w[f"{name}_.0.bias"]
            h = F.leaky_relu(F.layer_norm(h, h.shape[1:], w[f"{name}_.1.weight"], w[f"{name}_.1.bias"]))
            extra = h @ w[f"{name}_.3.weight"].T + w[f"{name}_.3.bias"]
        return (F.elu((x + extra) @ w[f"{name}.weight"].T) + 1).chunk(2, 1)

    heads = zip(features("to_q"), features("to_k"), (x @ w["to_v.weight"].T).chunk(2, 1))
    wanted = torch.cat([q @ (k.T @ v / 11) / (q @ k.mean(0) + 1e-4)[:, None] for q, k, v in heads], 1)
    assert error(linear.attend(*linear.summarise(attention, x[None].float()))[0].detach(), wanted) < 1e-5


def test_traffic_at_3840_px_with_linfusion():
    prediction = 2 * 4 * 480 * 480 * 2 * 7 / 8 / 1e6  # the other bands of it, for both branches, in fp16
    found = run_ranks(1, sdxl_counts.count, 3840, 8, {"split_batch": False}, True)[0]["received_mb"]
    assert 2 * prediction < found <= 120


def written_bytes():
    return psutil.Process().io_counters().write_chars


@torch.no_grad()
def traffic_of_one_step(linfusion):
    """Bytes: counted as sent, counted as received, and written to sockets."""
    unet = models.sdxl_unet("tiny")
    if linfusion:
        models.add_linfusion(unet)
    with ranks.launch("cpu") as world:
        denoiser = BandDenoiser(unet, (96, 96), True, world, None, Options(split_batch=False), None)
        condition = denoiser.condition(torch.ones(2, 7, 32), torch.ones(2, 16), torch.ones(2, 6))
        before = written_bytes()
        with Traffic() as traffic:
            denoiser.predict(torch.ones(1, 4, 96, 96), torch.tensor(500.0), 0, condition)
        ranks.barrier()
        return traffic.sent, traffic.received, written_bytes() - before


@pytest.mark.parametrize("linfusion", [False, True])
def test_counted_traffic_is_what_real_ranks_write_to_their_sockets(linfusion):
    sent, received, written = np.sum(run_ranks(3, traffic_of_one_step, linfusion), axis=0)
    predictions = 3 * 2 * (2 * 4 * 32 * 96 * 4)  # each rank gets two other bands, of both branches, in fp32
    assert sent == received > predictions
    assert sent <= written <= 1.1 * sent  # gloo adds headers


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **kwargs or {})


@torch.no_grad()
def test_tuning_copies_no_weights_and_compiles_whole():
    unet = models.sdxl_unet("tiny").requires_grad_(False)
    x, t, text, pooled, ids = (
        torch.randn(2, 4, 8, 8),
        torch.tensor([500.6] * 2),
        torch.randn(2, 7, 32),
        torch.randn(2, 16),
        torch.ones(2, 6),
    )
    size = sum(p.nbytes for p in unet.parameters())
    with Operations() as theirs:
        wanted = unet(x, t, text, added_cond_kwargs={"text_embeds": pooled, "time_ids": ids})[0]
    tune(unet)
    storages = {
        p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in [*unet.parameters(), *unet.buffers()]
    }
    inputs, model = ((x, t, text_keys_and_values(unet, text), pooled, ids), UNet(unet, Layers()))
    with Operations() as ours:
        assert error(model(*inputs), wanted) < 1e-5
    assert sum(storages.values()) == size and ours.count < theirs.count
    with torch.compiler.set_stance(force_backend="aot_eager"), torch._dynamo.config.patch(recompile_limit=64):
        assert error(UNet(unet, Layers(compiled=True))(*inputs), wanted) < 1e-5


@torch.no_grad()
def test_residuals_between_the_down_and_the_up_path_equal_diffusers():
    """What a ControlNet adds."""
    unet = models.sdxl_unet("tiny")
    ours = UNet(unet, Layers())
    x, timestep = torch.randn(1, 4, 9, 8), torch.tensor([300.0])
    text, pooled, ids = torch.randn(1, 7, 32), torch.randn(1, 16), torch.ones(1, 6)
    stock = copy.deepcopy(unet)
    tune(unet)

    context = ours.embed(timestep, text_keys_and_values(unet, text), pooled, ids)
    outer = unet.conv_in(x)
    middle, skips = ours.down(outer, context)
    on_middle, on_outer, *on_skips = (torch.randn_like(part) for part in (middle, outer, *skips))
    deep = ours.up(middle + on_middle, [a + b for a, b in zip(skips, on_skips)], context)
    found = ours.head(deep, outer + on_outer, context)

    residuals = {"down_block_additional_residuals": [on_outer, *on_skips], "mid_block_additional_residual": on_middle}
    wanted = stock(x, timestep, text, added_cond_kwargs={"text_embeds": pooled, "time_ids": ids}, **residuals)[0]
    assert error(found, wanted) < 1e-5


def test_a_long_prompt_is_its_windows_side_by_side_with_the_firsts_pooled_feature():
    pipe = models.sdxl("tiny")
    first, second = " ".join("x" * 75), "y z"  # a token for each letter
    features, pooled = encode_prompt(pipe, f"{first} {second}", 2)
    stock, _, stock_pooled, _ = pipe.encode_prompt([first, second], do_classifier_free_guidance=False)
    assert error(features.detach(), stock.detach().flatten(0, 1)[None]) < 1e-5
    assert error(pooled.detach(), stock_pooled[:1].detach()) < 1e-5


def steps_of_steady_drift():
    """Each of two bands holds its rank plus the step, and the last two steps are stale."""
    with ranks.launch("cpu") as world:
        bands = Bands([2, 2], remember=True)
        for step in range(4):
            bands.stale = step >= 2
            x = torch.full((1, 1, 2, 1), 10.0 * world.rank + step)
            halo = bands.clear_border(bands.halo("conv", x))
            statistics, _ = bands.statistics("norm", moments(x, 1), x, halo=False)
            mean = bands.average("attention", x.mean().view(1))
            bands.finish()
        return halo.flatten().tolist(), statistics.flatten().tolist(), mean.item()


def test_stale_values_follow_a_steady_drift():
    (upper, *rest), (lower, *_) = run_ranks(2, steps_of_steady_drift)
    assert (upper, lower) == ([0, 3, 3, 13], [3, 13, 13, 0])  # as if they had just arrived
    assert rest == [[8, 25], (3 + 12) / 2]  # the picture's mean and variance now; our fresh share and their last
