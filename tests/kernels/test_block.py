"""The fused block against autograd on the plain one. Without a GPU, the kernels run in Triton's interpreter."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.helpers import ROOT, compare_fused_block, metric, refusal, train

pytest.importorskip("triton")


@settings(max_examples=3)
@example(batch=1, tokens=70, text=3, heads=2, head=48, last=False, masked=True, own_positions=False)
@given(
    batch=st.integers(1, 3),
    tokens=st.integers(1, 9),
    text=st.integers(1, 5),
    heads=st.integers(1, 3),
    head=st.sampled_from([12, 16]),
    last=st.booleans(),
    masked=st.booleans(),
    own_positions=st.booleans(),
)
def test_outputs_and_every_gradient_equal_autograds(**shape):
    assert max(compare_fused_block(**shape).values()) < 2e-5


def test_bf16_is_as_near_to_fp32_as_the_plain_block():
    fused, plain = (compare_fused_block(dtype=torch.bfloat16, fused=each) for each in (True, False))
    assert 0 < max(fused.values()) < 2 * max(plain.values())


@pytest.mark.slow
def test_the_kernels_compile_for_a100_and_h100(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "testbed.kernel_launches"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = list(map(json.loads, done.stdout.splitlines()))
    assert len({(name, capability) for name, capability, size, _ in built if size}) == 5 * 2
    strides = {kind for *_, signature in built for name, kind in signature.items() if name.endswith("stride")}
    assert strides == {"i64"}  # a long clip's sample has more than 2**31 values


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--token-drop 0.5 --activation-checkpointing", "--lora-rank 2"])
def test_training_follows_the_same_curve(flags, latents, trained, tmp_path):
    flags = f"--init {trained} --steps 2 --batch 2 --lr 0.01 --val-samples 0 {flags}"
    train(latents, tmp_path / "plain", flags)
    train(latents, tmp_path / "fused", f"{flags} --fused-kernels")
    for name in ("loss", "grad_norm"):
        assert metric(tmp_path / "fused", name) == pytest.approx(metric(tmp_path / "plain", name), rel=1e-4)
    assert metric(tmp_path / "fused", "grad_norm") != metric(tmp_path / "plain", "grad_norm")


def test_the_flag_is_refused_where_it_cannot_run(latents, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    assert "needs a GPU" in refusal(capsys, train, latents, tmp_path, "--fused-kernels")
