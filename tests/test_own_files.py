"""Every script replaces or deletes only what it wrote, and what is made to be shared holds nothing private."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import build_trt
import export_model
import prep_latents
import sample_dit
import sample_sdxl
import train_dit
from common.export import diffusers
from common.runtime import locks
from common.sampling.load import load_pipeline
from testbed.local_ranks import run_ranks
from tests.helpers import (
    MICRO,
    call,
    files_of,
    metric,
    picture,
    pngs,
    prep,
    refusal,
    refusal_on_a_full_disk,
    saved_steps,
    train,
    weights,
    write_files,
    write_pictures,
    write_video,
)

SMALL = "--steps 2 --height 32 --width 32"
THEIRS = {"README.md": b"mine", ".git/config": b"[core]", "model-backup.safetensors": b"old weights"}


def test_training_on_keeps_the_users_files_in_a_linked_model_folder(latents, tmp_path, monkeypatch):
    train(latents, tmp_path / "plain", "--steps 8 --decay 0")
    disk = write_files(tmp_path / "disk", THEIRS)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/model").symlink_to(disk)
    with monkeypatch.context() as patched:
        patched.setattr("common.models.save.FILE_BYTES", 20_000)  # so that there are stale files
        train(latents, tmp_path / "run", "--steps 4 --decay 0")
    assert len(list(disk.glob("model-0*"))) > 1
    train(latents, tmp_path / "run", "--steps 8 --decay 0")
    assert (tmp_path / "run/model").is_symlink() and all((disk / name).read_bytes() == THEIRS[name] for name in THEIRS)
    assert sorted(os.listdir(disk)) == [
        ".git",
        "README.md",
        "config.json",
        "model-backup.safetensors",
        "model.safetensors",
    ]
    assert weights(tmp_path / "run").equal(weights(tmp_path / "plain"))
    call(sample_dit, f"--model {tmp_path}/run --prompt cat {SMALL} --out {tmp_path}/drawn")


@pytest.mark.parametrize("name", ["metrics.jsonl", "model/config.json", "model"])
def test_training_refuses_to_replace_another_tools_file(name, latents, tmp_path, capsys):
    write_files(tmp_path, {name: b'{"step": 1, "loss": 0.5}\n'})
    assert str(tmp_path / name) in refusal(capsys, train, latents, tmp_path)
    assert (tmp_path / name).read_bytes() == b'{"step": 1, "loss": 0.5}\n'


def test_resuming_keeps_others_lines_and_pruning_keeps_others_files(latents, tmp_path):
    train(latents, tmp_path, "--steps 2 --save-every 1")
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 9, "fid": 3}\n')
    write_files(tmp_path / "checkpoints", {"step_000000001/notes.txt": b"the best", "step_7/model.pt": b"theirs"})
    train(latents, tmp_path, "--steps 5 --save-every 1 --keep 1")
    assert metric(tmp_path, "fid") == [3] and len(metric(tmp_path)) == 5 and saved_steps(tmp_path) == [1, 5, 7]


def test_the_checkpoint_that_a_lora_stands_on_outlives_keep(latents, tmp_path):
    train(latents, tmp_path / "base", "--steps 2")
    train(latents, tmp_path / "lora", f"--init {tmp_path}/base/checkpoints/step_000000002 --lora-rank 2 --steps 2")
    train(latents, tmp_path / "base", "--steps 6 --save-every 1 --keep 1")
    assert saved_steps(tmp_path / "base") == [2, 6]
    call(sample_dit, f"--model {tmp_path}/lora --prompt cat {SMALL} --out {tmp_path}/drawn")


@pytest.mark.parametrize("script", [sample_dit, sample_sdxl])
def test_a_sampler_replaces_neither_foreign_files_nor_its_inputs(script, trained, sdxl, tmp_path, capsys):
    job = f"--model {trained if script is sample_dit else sdxl} --steps 4 --height 32 --width 32 --overwrite"
    for name in ("index.jsonl", "sheet.png", "00000.png"):
        (out := tmp_path / name).mkdir()
        picture(0).save(out / name) if name.endswith("png") else (out / name).write_text('{"prompt": "cat"}\n')
        before = files_of(out)
        said = refusal(capsys, call, script, f"{job} --prompt cat --out {out}")
        assert f"{out / name} was not written by" in said and "--overwrite" not in said and files_of(out) == before

    write_files(out := tmp_path / "own", {"2024.png": b"theirs"})
    call(script, f"{job} --prompt cat --out {out}")
    call(script, f"{job} --prompt dog --out {out}")
    before = files_of(out)
    for flags in (f"--prompts {out}/index.jsonl", f"--prompt cat --init-image {out}/../own/00000.png"):
        assert "is an input of this job" in refusal(capsys, call, script, f"{job} {flags} --out {out}")
    assert files_of(out) == before and (out / "2024.png").read_bytes() == b"theirs"
    Image.new("RGB", (8, 8), "white").save(out / "sheet.png")
    assert "sheet.png was not written by" in refusal(capsys, call, script, f"{job} --prompt cat --out {out}")


def test_prep_keeps_a_foreign_list_and_takes_no_sheet_for_a_sample(trained, t5, tmp_path, capsys):
    call(sample_dit, f"--model {trained} --prompt cat --per-prompt 2 {SMALL} --out {tmp_path}/src/samples")
    first = prep(tmp_path / "src/samples", tmp_path / "src/first", t5, "--caption cat")
    assert list(first.captions) == ["00000", "00001"] and first.skipped["sheet.png"] == "contact sheet"
    shutil.copy(tmp_path / "src/samples/sheet.png", tmp_path / "src")
    (tmp_path / "src/linen").mkdir()
    picture(0).save(tmp_path / "src/linen/sheet.png")
    again = prep(tmp_path / "src", tmp_path / "out", t5, "--caption cat")
    assert sorted(again.captions) == ["linen/sheet", "samples/00000", "samples/00001"]

    write_files(tmp_path / "theirs", {"skipped.jsonl": b'{"url": "a"}\n'})
    assert "was not written by" in refusal(capsys, prep, tmp_path / "src", tmp_path / "theirs", t5, "--caption cat")


def test_an_export_fills_a_linked_folder_and_keeps_a_second_export_out(families, tmp_path, capsys):
    (tmp_path / "disk").mkdir()
    (tmp_path / "out").symlink_to(tmp_path / "disk")
    job = f"--model {families('wan')} --out {tmp_path}/out"
    with locks.hold(tmp_path / "disk/.export.lock", tmp_path):
        (draft := tmp_path / "disk/.transformer.0123abcd.tmp").mkdir()
        assert "is in use by" in refusal(capsys, call, export_model, job) and draft.exists()
    call(export_model, job)  # as after the first was killed
    assert (tmp_path / "out").is_symlink() and (tmp_path / "disk/transformer/config.json").exists()
    assert not list(tmp_path.glob("**/.*"))


def test_an_export_notices_a_model_that_is_saved_meanwhile(latents, tmp_path, capsys, monkeypatch):
    train(latents, tmp_path / "run", "--steps 2")

    def after_training_on(*args):
        train(latents, tmp_path / "run", "--steps 3")
        diffusers.write_transformers(*args)

    monkeypatch.setattr(export_model, "write_transformers", after_training_on)
    said = refusal(capsys, call, export_model, f"--model {tmp_path}/run --out {tmp_path}/out")
    assert "was replaced while it was being read" in said and not (tmp_path / "out").exists()


def export(flags):
    call(export_model, flags)


def test_a_full_disk_is_one_line_that_names_the_file(families, latents, tmp_path):
    flags = f"--model {families('wan')} --out {tmp_path}/out"
    (said,) = run_ranks(1, refusal_on_a_full_disk, 10_000, export, flags)
    assert f"File too large: '{tmp_path}/out'" in said and not (tmp_path / "out").exists()
    train(latents, tmp_path / "base", "--steps 1")
    job = (latents, tmp_path / "lora", f"--init {tmp_path}/base --lora-rank 8 --steps 1")
    train(*job)
    (tmp_path / "lora/lora.safetensors").unlink()
    (said,) = run_ranks(1, refusal_on_a_full_disk, 3000, train, *job)
    assert f"File too large: '{tmp_path}/lora/lora.safetensors'" in said


def test_an_onnx_export_keeps_the_users_files_and_holds_no_paths(trained, tmp_path, capsys):
    job = f"--dit {trained} --export-only --batch 1 --height 32 --width 32 --out {tmp_path}"
    folder = write_files(tmp_path / "onnx/dit", {"README.md": b"mine", "model.json": b'{"name": "theirs"}'})
    assert "model.json was not written by" in refusal(capsys, call, build_trt, f"{job} --force")
    (folder / "model.json").rename(folder / "model.onnx")
    assert "model.onnx was not written by" in refusal(capsys, call, build_trt, job)
    (folder / "model.onnx").unlink()
    call(build_trt, job)
    assert sorted(os.listdir(folder)) == ["README.md", "model.json", "model.onnx"]
    assert not holding(folder, MICRO.parents[1]) and not holding(folder, "site-packages")


def holding(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and os.fsencode(text) in path.read_bytes()]


def test_loras_exports_pictures_and_clips_hold_no_absolute_path(families, tmp_path, capsys, monkeypatch):
    home = tmp_path / "alice"
    base = shutil.copytree(families("wan"), home / "wan")
    write_video(home / "src/a.mp4", [np.asarray(picture(i)) for i in range(5)])
    picture(0).save(home / "start.png")
    call(prep_latents, f"--model {base} --src {home}/src --size 32 --frames 5 --out {home}/data")
    call(
        train_dit,
        f"--init {base} --data {home}/data --lora-rank 2 --steps 2 --lr 0.1 --preview-every 0 --out {home}/run",
    )
    (shared := tmp_path / "shared").mkdir()
    lora = shutil.copy(home / "run/lora.safetensors", shared)
    job = f"--prompt cat {SMALL} --vae {base}/vae --init-image {home}/start.png --strength 1"
    call(sample_dit, f"--model {home}/run {job} --frames 1 --out {shared}/by-run")
    call(sample_dit, f"--model {base} --lora {lora}:1 {job} --frames 1 --out {shared}/by-file")
    call(sample_dit, f"--model {home}/run/lora.safetensors {job} --frames 5 --out {shared}/clips")
    call(export_model, f"--model {home}/run --out {shared}/export")
    assert not holding(shared, "alice") and not holding(shared, tmp_path)
    assert np.array_equal(pngs(shared / "by-run"), pngs(shared / "by-file"))
    assert "is a LoRA of '.../wan'" in refusal(capsys, call, sample_dit, f"--model {lora} {job} --out {tmp_path}/no")

    monkeypatch.chdir(home)  # from where the job goes on, and its command is whole
    call(sample_dit, f"--model {home}/run {job} --frames 1 --per-prompt 2 --out {shared}/by-run")
    assert "--model run " in Image.open(shared / "by-run/00001.png").info["command"] and not holding(shared, "alice")


def test_a_joyai_export_copies_only_the_processors_files(joyai, tmp_path):
    encoder = shutil.copytree(joyai / "text_encoder", tmp_path / "encoder")
    shutil.copytree(joyai / "processor", encoder, dirs_exist_ok=True)
    shutil.copytree(joyai / "tokenizer", encoder, dirs_exist_ok=True)
    write_files(encoder, {".git/config": b"hf_secret", "notes.json": b'{"token": "hf_secret"}'})
    config = json.loads((encoder / "tokenizer_config.json").read_text())
    (encoder / "tokenizer_config.json").write_text(json.dumps(config | {"name_or_path": "/home/hf_secret/qwen"}))
    call(export_model, f"--model {joyai} --t5 {encoder} --out {tmp_path}/out")
    assert not holding(tmp_path / "out", "hf_secret") and not holding(tmp_path / "out", joyai)
    assert set(os.listdir(joyai / "processor")) <= set(os.listdir(tmp_path / "out/processor"))


def test_prep_in_a_folder_of_links_leaves_the_set_that_they_lead_to(t5, tmp_path):
    src = write_pictures(tmp_path / "src", [(32, 32)] * 2)
    before = files_of(prep(src, tmp_path / "data", t5).out)
    shutil.copytree(tmp_path / "data", tmp_path / "links", copy_function=os.symlink)
    (src / "000.txt").write_text("green")
    (preview := tmp_path / "links/preview_0000000.png").unlink()
    preview.write_bytes(b"mine")
    write_pictures(tmp_path / "more", [(32, 32)] * 3).joinpath("002.png").rename(src / "002.png")
    assert prep(src, tmp_path / "links", t5, "--caption cat").captions["000"] == "green"
    assert files_of(tmp_path / "data") == before and preview.read_bytes() == b"mine"


def test_an_edited_index_stays_and_our_damaged_pictures_are_drawn_again(trained, tmp_path):
    call(sample_dit, job := f"--model {trained} --prompt cat --per-prompt 3 {SMALL} --out {tmp_path}")
    wanted, index = pngs(tmp_path), tmp_path / "index.jsonl"
    index.write_text(index.read_text().replace('"prompt": "cat"', '"prompt": "a tabby"'))
    os.truncate(tmp_path / "00001.png", 0)
    os.truncate(tmp_path / "00002.png", 20)
    call(sample_dit, job)
    assert [json.loads(line)["prompt"] for line in index.read_text().splitlines()] == ["a tabby", "cat", "cat"]
    assert np.abs(pngs(tmp_path) - wanted).max() <= 1


def test_a_loras_run_opens_among_the_users_files_and_a_finished_run_mends_its_result(latents, trained, tmp_path):
    base, run = shutil.copytree(trained, tmp_path / "base"), tmp_path / "run"
    job = f"--data {latents} --lora-rank 2 --steps 2 --preview-every 0 --out {run} --init"
    call(train_dit, f"{job} {base}")
    wanted = load_pipeline(run).denoise("cat", [0], steps=2)
    write_files(run, {"config.json": b"{}", "notes.pt": b"mine"})
    call(train_dit, f"{job} {base.rename(tmp_path / 'moved')}")
    assert torch.equal(load_pipeline(run).denoise("cat", [0], steps=2), wanted)

    train(latents, tmp_path / "whole", "--steps 2")
    before = weights(tmp_path / "whole")
    os.truncate(tmp_path / "whole/model/model.safetensors", 100)
    train(latents, tmp_path / "whole", "--steps 2")
    assert torch.equal(weights(tmp_path / "whole"), before)


def test_json_files_of_others_under_our_names_are_refused(latents, trained, t5, tmp_path, capsys):
    theirs = dict.fromkeys(("lora.paths.json", "manifest.summary.json", "reports/shard_0000.json"), b'{"mine": 1}')
    out, src = write_files(tmp_path / "out", theirs), write_pictures(tmp_path / "src", [(32, 32)])
    for script, flags in [
        (train_dit, f"--data {latents} --init {trained} --lora-rank 2"),
        (build_trt, "--manifest absent.toml"),
        (prep_latents, f"--src {src} --t5 {t5} --clip none --vae pixels"),
    ]:
        assert "was not written by this script" in refusal(capsys, call, script, f"{flags} --out {out}")
    assert all((out / name).read_bytes() == data for name, data in theirs.items())
