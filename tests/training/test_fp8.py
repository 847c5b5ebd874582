"""--fp8 in torchao's emulation, against the same run without it."""

import numpy as np
import pytest
import torch

from common.models.quantize import check_fp8
from testbed.fp8 import find_torchao
from testbed.local_ranks import run_ranks
from tests.helpers import error, interrupted, metric, refusal, train, weights


def with_torchao(data, out, flags):
    find_torchao()
    train(data, out, flags)


@pytest.mark.slow
def test_the_loss_falls_as_in_fp32_and_a_sharded_run_resumes(latents, tmp_path):
    flags = "--steps 28 --lr 0.02 --save-every 20 --repa 0"
    train(latents, tmp_path / "plain", flags)
    flags += " --fp8 --hsdp-shard-dim 2"
    run_ranks(2, with_torchao, latents, tmp_path / "fp8", flags)
    plain, rounded = (np.array(metric(tmp_path / name)) for name in ("plain", "fp8"))
    assert plain[-10:].mean() < 0.8 * plain[:10].mean()
    assert 1e-4 < np.abs(rounded / plain - 1).max() < 0.03
    run_ranks(2, with_torchao, latents, interrupted(tmp_path / "fp8", tmp_path / "resumed"), flags)
    assert error(weights(tmp_path / "resumed"), weights(tmp_path / "fp8")) == 0


def test_a_lora_learns_on_a_base_in_fp8(latents, trained, tmp_path):
    flags = f"--init {trained} --lora-rank 16 --lr 0.01 --steps 4"
    train(latents, tmp_path / "plain", flags)
    run_ranks(1, with_torchao, latents, tmp_path / "fp8", f"{flags} --fp8")
    for name in ("loss", "grad_norm"):
        assert metric(tmp_path / "fp8", name) == pytest.approx(metric(tmp_path / "plain", name), rel=0.1)
        assert metric(tmp_path / "fp8", name) != metric(tmp_path / "plain", name)


def check_width(width):
    find_torchao()
    check_fp8(torch.device("cpu"), width)


def test_refusals_name_the_package_and_the_width(latents, tmp_path, capsys):
    assert "pip install torchao" in refusal(capsys, train, latents, tmp_path, "--fp8")
    with pytest.raises(RuntimeError, match="multiple of 16"):
        run_ranks(1, check_width, 24)
