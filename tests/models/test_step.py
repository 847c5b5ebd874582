"""The faster sampling step: joined products, work that is done once, --fp8 and --attention."""

import collections
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend

import sample_dit
from common.models import fusing
from common.models.planner import MemoryPlan
from common.models.quantize import FP8Linear
from common.runtime import ranks
from common.sampling import load_pipeline
from testbed.family_models import FAMILIES, MAKERS, run_upstream
from testbed.fp8 import find_torchao
from testbed.local_ranks import run_ranks
from tests.helpers import call, error, pngs, refusal

JOB = (["a red cat"], [0], (1, 48, 48))
TEXT_LAYERS = {"flux": "context_embedder", "klein": "context_embedder", "qwen-image": "txt_in"}
TEXT_LAYERS |= {"wan": "blocks.0.attn2.to_k", "z-image": "context_refiner.0", "dit": "condition_embedder.text_embedder"}


@given(st.integers(1, 9), st.data())
def test_the_pieces_of_a_joined_matrix_are_its_rows(each, data):
    start = data.draw(st.integers(0, 3 * each - 1))
    rows = slice(start, data.draw(st.integers(start + 1, 3 * each)))
    parts = dict(zip("qkv", np.arange(3 * each).reshape(3, each)))
    found = np.concatenate([parts[name][span] for name, span in fusing.pieces(list(parts), each, rows)])
    assert found.tolist() == list(range(3 * each))[rows]


@pytest.mark.parametrize("name", TEXT_LAYERS)
def test_the_text_is_embedded_once_and_one_product_gives_q_k_and_v(name, families, trained):
    folder, calls = trained if name == "dit" else families(name), collections.Counter()
    pipelines = [load_pipeline(folder, t5_len=8, memory=MemoryPlan(prepares=once)) for once in (True, False)]
    for pipeline in pipelines:
        layer = pipeline.dit.get_submodule(TEXT_LAYERS[name])
        layer.register_forward_hook(lambda *_, once=pipeline.prepares: calls.update([once]))
    once, always = (pipeline.denoise(*JOB, steps=3, guidance=0) for pipeline in pipelines)
    assert error(once, always) < 1e-6 and calls == {True: 1, False: 3}
    names = [name for name, _ in pipelines[0].dit.named_parameters()]
    assert not [name for name in names if "to_q." in name and "attn2" not in name]
    assert name != "qwen-image" or not any(f"{len(pipelines[0].blocks) - 1}.txt_mlp" in name for name in names)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_blocks_trace_whole_with_their_real_rotation(name, families):
    pipeline = load_pipeline(families(name), t5_len=8)
    expected = pipeline.denoise(*JOB, steps=1, guidance=0)
    torch.compiler.reset()
    for block in pipeline.blocks:
        block.forward = torch.compile(block.forward, fullgraph=True, backend="eager")
    assert error(pipeline.denoise(*JOB, steps=1, guidance=0), expected) < 1e-5


def draw_in_fp8(folder):
    find_torchao()
    pipelines = [load_pipeline(folder, t5_len=512, fp8=True, cpu_offload=offload) for offload in (False, True)]
    layers = [name for name, layer in pipelines[0].dit.named_modules() if isinstance(layer, FP8Linear)]
    return layers, [pipeline.denoise(*JOB, steps=2)[0].numpy() for pipeline in pipelines]


def test_fp8_equals_the_pipeline_with_rounded_matrices_and_tokens(families, tmp_path, capsys):
    def rounded(x):
        scale = x.abs().amax(-1, keepdim=True) / 448
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    stock = MAKERS["flux"]()
    plain = run_upstream(stock, JOB[0][0], 0, JOB[2], "latent", num_inference_steps=2)
    for name, layer in stock.transformer.named_modules():
        if "blocks" in name and isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight)
            if "norm" not in name:
                layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    expected = run_upstream(stock, JOB[0][0], 0, JOB[2], "latent", num_inference_steps=2)
    ((layers, (resident, streamed)),) = run_ranks(1, draw_in_fp8, families("flux"))
    assert "transformer_blocks.0.attn.to_qkv" in layers and not any("norm" in name for name in layers)
    assert error(resident, expected) < 0.5 * error(plain, expected) and error(streamed, resident) < 0.5 * error(
        plain, expected
    )
    job = f"--model {families('flux')} --prompt cat --fp8 --out {tmp_path}"
    assert "pip install torchao" in refusal(capsys, call, sample_dit, job)


def draw_with_backend(jobs):
    """Returns, for each job, the kernels that diffusers' backend has asked PyTorch for."""
    asked, choose = [], torch.nn.attention.sdpa_kernel
    torch.nn.attention.sdpa_kernel = lambda kernel: asked[-1].append(kernel == SDPBackend.MATH) or choose(kernel)
    with ranks.launch("cpu"):
        for flags in jobs:
            asked.append([])
            call(sample_dit, f"{flags}/{os.environ['WORLD_SIZE']} --attention _native_math")
    return asked


def test_a_backend_serves_teams_whose_tokens_do_not_divide(families, trained, tmp_path, capsys):
    models = {name: families(name) for name in FAMILIES} | {"dit": trained}
    job = "--prompt 'a photo of a red cat' --height 48 --width 48 --frames 1 --t5-len 3 --steps 1 --guidance 0"
    jobs = [f"--model {folder} {job} --out {tmp_path}/{name}" for name, folder in models.items()]
    for name, flags, asked in zip(models, jobs, run_ranks(2, draw_with_backend, jobs)[0]):
        call(sample_dit, f"{flags}/plain")
        assert np.abs(pngs(tmp_path / name / "2") - pngs(tmp_path / name / "plain")).max() <= 1, name
        assert all(asked) and len(asked) > 1, name  # the first is the check of the backend
    for backend, said in {"best": "_native_math", "sage": "sageattention"}.items():
        assert said in refusal(capsys, call, sample_dit, f"{jobs[0]}/no --attention {backend}")
