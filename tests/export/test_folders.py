"""Exported folders: the card's own code draws our picture, in a process that can't import ours."""

import copy
import json
import re
import shutil
import subprocess
import sys

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import export_model
import prep_latents
import sample_dit
import train_dit
from common.sampling import load_pipeline
from testbed import joyai_models
from tests.helpers import call, error, pngs, prep, refusal, train, write_pictures


def test_the_cards_draw_our_pictures(families, latents, t5, tmp_path, monkeypatch):
    src = write_pictures(tmp_path / "src", [(32, 32)] * 3)
    train(latents, tmp_path / "latent", "--lr 0.02 --save-every 4")
    train(prep(src, tmp_path / "pixel-data", t5).out, tmp_path / "pixel", "--lr 0.02")
    runs = {"latent": tmp_path / "latent/checkpoints/step_000000004", "pixel": tmp_path / "pixel"}
    for name in ("flux", "qwen-image", "wan", "z-image", "turbo", "klein", "distilled-klein"):
        how = "--shift 2" if name in ("qwen-image", "turbo") else "--lora-rank 2"
        call(prep_latents, f"--model {families(name)} --src {src} --size 32 --t5-len 16 --out {tmp_path}/{name}-data")
        flags = (
            f"--data {tmp_path}/{name}-data --init {families(name)} --t5-len 16 --steps 2 --lr 0.02 --preview-every 0"
        )
        call(train_dit, f"{flags} {how} --out {tmp_path}/{name}")
        runs[name] = tmp_path / name
    monkeypatch.setattr("common.models.save.FILE_BYTES", 50_000)  # so that there are several files
    program = "import os, sys\n"
    for name, run in runs.items():
        call(export_model, f"--model {run} --dtype fp32 --out {tmp_path}/out/{name}")
        call(sample_dit, f"--model {run} --prompt 'a red cat' --out {tmp_path}/{name}-ours")
        call(sample_dit, f"--model {tmp_path}/out/{name} --prompt 'a red cat' --out {tmp_path}/{name}-back")
        assert np.abs(pngs(tmp_path / f"{name}-back") - pngs(tmp_path / f"{name}-ours")).max() <= 1, name
        assert str(tmp_path.parent) not in (tmp_path / "out" / name / "transformer/config.json").read_text()
        card = (tmp_path / "out" / name / "README.md").read_text()
        assert str(tmp_path) not in card
        program += re.search(r"```python\n(.*)```", card, re.DOTALL)[1] + f"os.rename('picture.png', '{name}.png')\n"
    program += "assert 'common' not in sys.modules"
    done = subprocess.run([sys.executable, "-I", "-c", program], cwd=tmp_path / "out", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name in runs:
        assert (
            np.abs(np.asarray(Image.open(tmp_path / f"out/{name}.png")) - pngs(tmp_path / f"{name}-ours")[0]).max() <= 1
        ), name


@pytest.mark.parametrize("layout", ["joyai", "original"])
def test_joyai_in_either_layout_becomes_diffusers(layout, upstream, tmp_path, request):
    folder = request.getfixturevalue(layout)
    call(export_model, f"--model {folder} --dtype fp32 --out {tmp_path}/out")
    processor = upstream.processor  # loading the stock one needs torchvision
    stock = diffusers.JoyImageEditPipeline.from_pretrained(tmp_path / "out", processor=copy.copy(processor))
    expected = load_pipeline(folder).denoise("a cat", [0], (1, 32, 32), 3)
    noise = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    assert error(joyai_models.run_upstream(stock, "a cat", noise, 3, guidance_scale=4.0), expected) < 1e-5


def test_the_precision_and_the_refusals(families, trained, tmp_path, capsys):
    flags = f"--model {families('wan')} --out {tmp_path}/out"
    call(export_model, flags)
    tensors = load_file(tmp_path / "out/transformer/diffusion_pytorch_model.safetensors")
    assert (tensors["proj_out.weight"].dtype, tensors["scale_shift_table"].dtype) == (torch.bfloat16, torch.float32)
    bare = shutil.copytree(families("flux") / "transformer", tmp_path / "bare")
    assert "FLUX.1-dev --transformer" in refusal(capsys, call, export_model, f"--model {bare} --out {tmp_path}/b")
    config = shutil.copytree(families("flux"), tmp_path / "odd") / "transformer/config.json"
    for change, cause in [({"num_layers": 2}, "does not fit"), ({"quantization_config": {"bits": 4}}, "is quantised")]:
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
        assert cause in refusal(capsys, call, export_model, f"--model {tmp_path}/odd --out {tmp_path}/b")
    assert "is not empty" in refusal(capsys, call, export_model, flags)
    assert "no input for a pooled caption" in refusal(
        capsys, call, export_model, f"--model {trained} --out {tmp_path}/b"
    )
