"""The README's three jobs on the GPU's branches, with default flags, under the stand-in for CUDA."""

import re
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

from testbed import models
from testbed.local_ranks import free_port, run_ranks
from tests.helpers import MICRO, ROOT, extra_waits, metric, on_pretend_gpu, picture, pngs, write_tar, write_video

PHOTOGRAPHS = ["astronaut", "chelsea", "coffee", "rocket"]
SMALL = "--height 64 --width 48"


def readme_commands(marker):
    """The (script, flags) of the README's shell block that holds `marker`."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (block,) = [block for block in blocks if marker in block]
    return re.findall(r"(\w+)\.py (.*)", block)


def kinds_of_attention(record, file):
    return {(call.dtype, call.masked) for call in record.attention if file in call.caller}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for name in PHOTOGRAPHS:
        Image.fromarray(getattr(skimage.data, name)()).save(folder / f"{name}.jpg")
    return folder


@pytest.mark.parametrize("count", [1, 2])
def test_photographs_become_a_flux_lora_and_a_picture(count, photos, families, tmp_path):
    (tmp_path / "photos").symlink_to(photos)
    prep, train, sample = (
        (script, flags.replace("$MODEL", str(families("flux")))) for script, flags in readme_commands("--caption")
    )
    commands = [
        (prep[0], f"{prep[1]} --size 32"),
        (train[0], f"{train[1]} --t5-len 16 --steps 2 --out short"),
        (train[0], f"{train[1]} --t5-len 16 --steps 4"),
        (train[0], f"{train[1]} --t5-len 16 --steps 2 --cpu-offload --preview-every 0 --out offloaded"),
        (sample[0], f"{sample[1]} {SMALL} --steps 3 --out three"),
        (sample[0], f"{sample[1]} {SMALL} --steps 5"),
        (sample[0], f"{sample[1]} {SMALL} --steps 5 --cpu-offload --out from-host"),
        (sample[0], f"{sample[1]} {SMALL} --steps 5 --device cpu --out cpu"),
    ]
    for prepared, short, long, offloaded, three, five, from_host, _ in run_ranks(
        count, on_pretend_gpu, tmp_path, commands
    ):
        assert extra_waits(short, long) == {"read at common/runtime/ranks.py": 2}  # one in each step
        assert extra_waits(three, five) == {} and (three.replays, five.replays, from_host.replays) == (2, 4, 4)
        assert (torch.bfloat16, False) in kinds_of_attention(long, "sequence_parallel.py")
        assert long.pinned_bytes > 0 and offloaded.pinned_bytes > long.pinned_bytes + 90_000 * 2 / count
        assert from_host.pinned_bytes > 70_000 * 2 and prepared.waits
    assert metric(tmp_path / "offloaded") == pytest.approx(metric(tmp_path / "short"), rel=0.01)
    assert np.array_equal(pngs(tmp_path / "from-host"), pngs(tmp_path / "snow"))
    assert 0 < np.abs(pngs(tmp_path / "snow") - pngs(tmp_path / "cpu")).mean() < 4


@pytest.mark.parametrize("count", [1, 2])
def test_a_dit_is_trained_from_scratch_and_sampled(count, photos, t5, vae, tmp_path):
    (tmp_path / "data").mkdir()
    words = models.WORDS.split()
    for number, pair in enumerate((PHOTOGRAPHS[:2], PHOTOGRAPHS[2:])):
        members = []
        for i, name in enumerate(pair * 3):
            members += [
                (f"{i}.jpg", (photos / f"{name}.jpg").read_bytes()),
                (f"{i}.txt", " ".join(words[: i + 1]).encode()),
            ]
        write_tar(tmp_path / f"data/{number}.tar", members)
    prep, train, export, _ = readme_commands("data/*.tar")
    sample, _ = readme_commands("--two-pass")
    small = f"--model {MICRO} --batch 8 --micro-batch 2 --hsdp-shard-dim {count}"  # the full size needs shards
    commands = [
        (prep[0], f"{prep[1]} --size 64 --vae {vae} --t5 {t5} --clip none"),
        (train[0], f"{train[1]} {small} --steps 2 --out short"),
        (train[0], f"{train[1]} {small} --steps 4"),
        (sample[0], f"{sample[1]} --steps 4 --out four"),
        (sample[0], f"{sample[1]} --steps 6"),
        (sample[0], f"{sample[1]} --steps 6 --device cpu --out cpu"),
        *[export] * (count == 1),
    ]
    for prepared, short, long, four, six, *_ in run_ranks(count, on_pretend_gpu, tmp_path, commands):
        assert extra_waits(short, long) == {"read at common/runtime/ranks.py": 2}
        assert extra_waits(four, six) == {} and (four.replays, six.replays) == (3, 5)
        assert prepared.pinned_bytes > 0 and long.pinned_bytes > 0
        masked = [call for call in long.attention if call.masked and "dit_block" in call.caller]
        assert {call.dtype for call in masked} == {torch.bfloat16} and {call.keys % 8 for call in masked} == {0}
    assert 0 < np.abs(pngs(tmp_path / "fox") - pngs(tmp_path / "cpu")).mean() < 4


def test_two_experts_learn_to_continue_a_first_frame(families, tmp_path):
    write_video(tmp_path / "clips/v.mp4", [np.asarray(picture(i, 32, 32)) for i in range(10)])
    picture(0, 32, 32).save(tmp_path / "first.png")
    model, draw = families("a14b-i2v"), "--model lora --image first.png --prompt cat --frames 5 --height 32 --steps 6"
    commands = [
        ("prep_latents", f"--model {model} --src clips --frames 5 --size 32 --t5-len 8 --out data"),
        (
            "train_dit",
            f"--init {model} --data data --lora-rank 2 --steps 2 --save-every 1 --preview-every 0 --out lora",
        ),
        ("sample_dit", f"{draw} --out gpu"),
        ("sample_dit", f"{draw} --cpu-offload --out from-host"),
    ]
    ((*_, resident, from_host),) = run_ranks(1, on_pretend_gpu, tmp_path, commands)
    assert resident.replays == from_host.replays == 4  # each expert's first step is captured
    assert (tmp_path / "gpu/00000.mp4").stat().st_size == (tmp_path / "from-host/00000.mp4").stat().st_size


@pytest.mark.parametrize("count", [1, 2])
def test_sdxl_is_drawn_in_two_passes_and_in_bands(count, sdxl, tmp_path):
    _, (script, flags) = readme_commands("--two-pass")
    flags += f" --model {sdxl} --height 160 --width 128 --first-pass-size 64x64 --no-split-batch --warmup-steps 1"
    commands = [
        (script, f"{flags} --steps 5 --second-pass-steps 4 --out short"),
        (script, f"{flags} --steps 7 --second-pass-steps 4"),
        (script, f"{flags} --steps 7 --second-pass-steps 4 --device cpu --out cpu"),
    ]
    for short, long, _ in run_ranks(count, on_pretend_gpu, tmp_path, commands):
        assert extra_waits(short, long) == {} and long.replays == short.replays + 2
        assert (torch.float16, False) in kinds_of_attention(long, "sdxl/layers.py")
    assert 0 < np.abs(pngs(tmp_path / "harbour") - pngs(tmp_path / "cpu")).mean() < 4


@pytest.mark.slow
def test_the_stand_in_runs_a_script_from_the_command_line_under_torchrun(trained, tmp_path):
    launch = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2 --master-port {free_port()}"
    job = f"sample_dit.py --model {trained} --prompt cat --steps 3 --out {tmp_path}"
    done = subprocess.run(
        f"{launch} -m testbed.pretend_gpu --gib 24 {job}".split(), cwd=ROOT, capture_output=True, text=True
    )
    assert done.stdout.startswith("running on Pretend H100 (24 GiB) in bf16, with 2 ranks\n"), done.stderr
    assert "pretend-gpu: 2 graph replays" in done.stderr and len(pngs(tmp_path)) == 1
