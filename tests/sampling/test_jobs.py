"""Jobs that resume, their index, and pictures that can be drawn again from their notes."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

import sample_dit
import sample_sdxl
from common.sampling.metadata import parameters
from tests.helpers import call, picture, pngs, refusal, running, wait_for

SCRIPTS = {"sample_dit.py": sample_dit, "sample_sdxl.py": sample_sdxl}
both = pytest.mark.parametrize("script", SCRIPTS)


@pytest.fixture
def model(script, trained, sdxl):
    return trained if script == "sample_dit.py" else sdxl


def sample(script, flags):
    call(SCRIPTS[script], flags)


def index(out):
    return [json.loads(line) for line in (out / "index.jsonl").read_text().splitlines()]


def stamps(out):
    return {path.name: path.stat().st_mtime_ns for path in out.glob("[0-9]*")}


@both
def test_a_killed_job_draws_only_what_is_missing(script, model, tmp_path, capsys):
    job = f"--model {model} --prompt cat --prompt dog --per-prompt 12 --steps 4 --height 32 --width 32 --device cpu"
    sample(script, f"{job} --out {tmp_path}/whole")
    out = tmp_path / "killed"
    with running(2, sample, script, f"{job} --batch 1 --out {out}"):
        wait_for((out / "00004.png").exists)
    (out / "00001.png").unlink()
    (out / ".00001.png.0123abcd.tmp").mkdir()
    before = stamps(out)
    (out / "00000.png").write_bytes((out / "00000.png").read_bytes()[:-100])  # as a copy that was cut short
    del before["00000.png"]
    assert 1 < len(before) < 24
    capsys.readouterr()
    sample(script, f"{job} --out {out}")
    assert stamps(out).items() > before.items() and not list(out.glob(".*"))
    assert np.abs(pngs(out) - pngs(tmp_path / "whole")).max() <= 1
    last = capsys.readouterr().out.splitlines()[-1]
    assert re.fullmatch(rf"24 pictures in {out}: {24 - len(before)} drawn in .* s, .* a second, .* s each", last)
    listed = [(row["file"], row["prompt"], row["seed"]) for row in index(out)]
    assert listed == [(f"{i:05d}.png", "cat" if i < 12 else "dog", i) for i in range(24)]
    assert Image.open(out / "sheet.png").width == 5 * 100

    before = stamps(out)
    sample(script, f"{job} --out {out}")
    assert stamps(out) == before and "none was missing" in capsys.readouterr().out
    sample(script, f"{job} --prompt bird --out {out}")  # a prompt more changes none of the others
    assert stamps(out).items() > before.items() and len(index(out)) == 36
    sample(script, f"{job} --per-prompt 1 --overwrite --out {out}")
    assert stamps(out)["00000.png"] != before["00000.png"] and len(index(out)) == 2


@both
def test_another_job_is_refused_and_told_how_it_differs(script, model, tmp_path, capsys):
    model = shutil.copytree(model, tmp_path / "model")
    picture(0, 32, 32).save(start := tmp_path / "a.png")
    out = tmp_path / "out"
    job = f"--model {model} --prompt cat --per-prompt 2 --steps 3 --init-image {start} --out {out}"
    sample(script, job)
    before = stamps(out)
    for flags, cause in {
        "--seed 1": "seed was 0, now 1",
        "--steps 4": "steps was 3, now 4",
        "--negative-prompt dog": "negative_prompt was None, now 'dog'",
        "--negative-prompt 'a  dog'": "now 'a  dog'",
        f"--negative-prompt {'猫' * 350}": "猫猫猫...)",
        "--height 64": "height was 32, now 64",
        "--strength 0.9": "strength was",
        "--forecast 0.5": "forecast was",
        "--solver multistep": "was",
        "--dtype bf16": "was",
        "--per-prompt 1": "this job ends at 00000",
    }.items():
        assert cause in refusal(capsys, sample, script, f"{job} {flags}")
    moved = model.rename(tmp_path / "moved")
    sample(script, job := f"{job} --model {moved} --init-image {start.rename(tmp_path / 'b.png')}")
    picture(1, 32, 32).save(tmp_path / "c.png")
    assert "input_hashes" in refusal(capsys, sample, script, f"{job} --init-image {tmp_path}/c.png")
    file = sorted(moved.rglob("model.safetensors"))[0]  # the DiT, or a text encoder
    save_file({name: value + 0.01 for name, value in load_file(file).items()}, file, {"format": "pt"})
    assert "model_hash was" in refusal(capsys, sample, script, job)
    config = moved / ("config.json" if script == "sample_dit.py" else "scheduler/scheduler_config.json")
    sample(script, f"{job} --overwrite")
    before = stamps(out)
    config.write_text(config.read_text().replace('"epsilon"', '"v_prediction"').replace('shift": 1.0', 'shift": 2.0'))
    assert "model_hash was" in refusal(capsys, sample, script, job)
    picture(0).save(out / "00000.png")
    assert "was not written by this script" in refusal(capsys, sample, script, job)
    assert stamps(out)["00001.png"] == before["00001.png"]


def read_parameters(text):
    """As A1111-style viewers do."""
    *lines, last = text.split("\n")
    pairs = re.findall(r'([\w ]+): ("(?:\\.|[^\\"])*"|[^,]*)(?:, |$)', last)
    return lines, {label: json.loads(value) if value.startswith('"') else value for label, value in pairs}


@both
def test_a_pictures_notes_draw_it_again(script, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(model, tmp_path / "my, model: 2")
    picture(0, 32, 48).save(tmp_path / "a b.png")
    odd = '--it\'s "$HOME" 猫, Steps: 9'
    rows = [{"prompt": "123"}, {"prompt": odd, "negative_prompt": "-dog", "seed": 77, "init_image": "a b.png"}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = f"--model '{model}' --prompts {tmp_path}/p.jsonl --per-prompt 2 --seed 5 --height 32 --width 48"
    sample(script, f"{job} --steps 27 --fast --guidance 2.5 --guidance-interval 0:.8 --out {tmp_path}/job")
    for i, row in enumerate(index(tmp_path / "job")):
        info = Image.open(tmp_path / "job" / row["file"]).info
        assert "null" not in "".join(info.values()) and row["command"] == info["command"]
        _, name, *words = shlex.split(info["command"])
        SCRIPTS[name].main([*words, "--out", str(tmp_path / str(i))])
        assert np.abs(pngs(tmp_path / str(i))[0] - pngs(tmp_path / "job")[i]).max() <= 1
    assert [row["prompt"] for row in index(tmp_path / "job")] == ["123", "123", odd, odd]
    lines, fields = read_parameters(info["parameters"])
    assert lines == [odd, "Negative prompt: -dog"] and fields["Model hash"] == row["model_hash"]
    wanted = {"Steps": "9", "CFG scale": "2.5", "Seed": "78", "Size": "48x32", "Model": model.name}
    assert fields.items() > wanted.items() and float(fields["Denoising strength"]) == row["strength"]
    assert row.get("model_step") == (12 if script == "sample_dit.py" else None)


def test_a_prompt_stays_a_prompt_in_parameters():
    notes = {"prompt": "Negative prompt: a sign", "negative_prompt": "blur", "width": 8, "height": 8, "model": "m"}
    (first, second), _ = read_parameters(parameters(notes))
    assert not first.strip().startswith("Negative prompt:") and first.split() == notes["prompt"].split()
    assert second == "Negative prompt: blur"


def test_clips_resume_and_get_a_sheet(trained, tmp_path):
    job = f"--model {trained} --prompt cat --per-prompt 2 --steps 2 --frames 7 --height 96 --width 96 --out {tmp_path}"
    sample("sample_dit.py", job)
    before, second = stamps(tmp_path), (tmp_path / "00001.mp4").read_bytes()
    (tmp_path / "00001.mp4").unlink()
    sample("sample_dit.py", f"{job} --batch 1")
    assert stamps(tmp_path)["00000.mp4"] == before["00000.mp4"]
    assert abs((tmp_path / "00001.mp4").stat().st_size / len(second) - 1) < 0.02
    assert [(row["file"], row["frames"], row["fps"]) for row in index(tmp_path)] == [
        ("00000.mp4", 7, 16),
        ("00001.mp4", 7, 16),
    ]
    assert Image.open(tmp_path / "sheet.png").size == (4 * 96 + 4, 2 * (96 + 32))


def test_a_table_of_unlike_rows_resumes_and_grows(trained, tmp_path, capsys):
    picture(0, 32, 32).save(tmp_path / "a.png")
    job = f"--model {trained} --prompts {tmp_path}/p.csv --steps 4 --strength 0.5 --out {tmp_path}/out"
    for rows in ("cat,,\ndog,a.png,", "cat,,\ndog,a.png,\ndot,,3"):
        (tmp_path / "p.csv").write_text(f"prompt,init_image,frames\n{rows}")
        sample("sample_dit.py", job)
    assert "1 drawn" in capsys.readouterr().out.splitlines()[-1]


@both
def test_a_row_that_cannot_be_drawn_stops_the_job_before_any_is(script, model, tmp_path, capsys):
    picture(0, 32, 32).save(tmp_path / "a.png")
    (tmp_path / "p.csv").write_text("prompt,init_image,strength\ncat,,\ndog,a.png,0.1")
    job = f"--model {model} --prompts {tmp_path}/p.csv --steps 10 --guidance-interval 0.2:0.8 --out {tmp_path}/out"
    assert "for the prompt 'dog'" in refusal(capsys, sample, script, job) and not stamps(tmp_path / "out")
