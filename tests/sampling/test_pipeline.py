"""sample_dit.py and its pipeline, on a model that train_dit.py made."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image

import sample_dit
from common.sampling import load_pipeline
from testbed.local_ranks import run_ranks
from tests.helpers import call, pngs, refusal


def test_pictures_depend_on_neither_batch_nor_ranks(trained, tmp_path):
    (tmp_path / "p.txt").write_bytes("a cat\r\n\r\n  red\xa0dog \r\ncafé </s> 100% {x}\r\n".encode("utf-16"))
    flags = f"--model {trained} --prompts {tmp_path}/p.txt --steps 4 --seed 7 --height 30 --width 50"
    flags += f" --device cpu --out {tmp_path}"
    call(sample_dit, f"{flags}/one --batch 3")
    run_ranks(2, sample, f"{flags}/two --batch 1")
    run_ranks(2, sample, f"{flags}/sharded --batch 1 --shard")
    assert pngs(tmp_path / "one").shape == (3, 30, 50, 3)
    for name in ("two", "sharded"):
        assert np.abs(pngs(tmp_path / name) - pngs(tmp_path / "one")).max() <= 1
    notes = Image.open(tmp_path / "two/00002.png").info
    assert (notes["prompt"], notes["seed"], notes["steps"]) == ("café </s> 100% {x}", "9", "4")
    pipeline = load_pipeline(trained)
    alone = pipeline(["red dog"], [8], (1, 30, 50), steps=4)
    assert np.abs((alone[0, :, 0].permute(1, 2, 0).numpy() + 1) * 127.5 - pngs(tmp_path / "one")[1]).max() <= 1
    assert not torch.equal(alone, pipeline(["red dog"], [8], (1, 30, 50), steps=4, negative_prompt="cat"))


def sample(flags):
    call(sample_dit, flags)


def test_clips_are_mp4(trained, tmp_path):
    sample(f"--model {trained} --prompt cat --steps 2 --frames 5 --fps 10 --out {tmp_path}")
    with av.open(tmp_path / "00000.mp4") as video:
        assert json.loads(video.metadata["comment"])["prompt"] == "cat"
        assert [frame.time for frame in video.decode(video=0)] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])


def test_each_part_has_its_precision(trained):
    pipeline = load_pipeline(trained, dit_dtype=torch.bfloat16, vae_dtype=torch.float16, text_dtype=torch.bfloat16)
    found = pipeline.dit.proj_out.weight.dtype, pipeline.vae.model.dtype, pipeline.text_encoder.model.dtype
    assert found == (torch.bfloat16, torch.float32, torch.bfloat16)  # this VAE has force_upcast


def test_sampler_refusals(trained, tmp_path, capsys):
    sample(flags := f"--model {trained} --prompt cat --per-prompt 3 --steps 1 --out {tmp_path}/a")
    assert "--overwrite" in refusal(capsys, sample, f"{flags} --seed 1")
    sample(f"{flags} --per-prompt 1 --overwrite")
    assert f"2 files of an earlier run, from {tmp_path}/a/00001.png on" in capsys.readouterr().err
    (tmp_path / "empty.txt").write_text("\n \n")
    shutil.copy(trained / "model.safetensors", tmp_path)
    for flags, cause in {
        f"--model {trained} --prompts {tmp_path}/empty.txt": "no prompts",
        f"--model {trained} --prompts {tmp_path}/absent.txt": "absent.txt",
        f"--model {trained} --prompt a --steps 0": "--steps",
        f"--model {trained} --prompt a --vae pixels": "channels",
        f"--model {tmp_path}/absent --prompt a": "no model at",
        "--model nobody/nothing --prompt a": "is neither a local path",
        f"--model {tmp_path}/model.safetensors --prompt a": "--vae and --t5",
    }.items():
        assert cause in refusal(capsys, sample, f"{flags} --out {tmp_path}/b")


def test_flags_that_are_not_applied_are_named(joyai, clip, tmp_path, capsys):
    idle = f"--clip {clip} --fps 5 --negative-prompt dog"
    sample(f"--model {joyai} --prompt a --height 16 --width 16 --steps 1 --guidance 1 --out {tmp_path} {idle}")
    said = capsys.readouterr().err
    assert all(f"{flag} is not applied" in said for flag in idle.split()[::2])
