"""Released files still open and mean the same, and released flags still exist. `stored/` is never regenerated."""

import importlib
import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import prep_latents
import sample_dit
import train_dit
from common.data.dataset import Dataset
from common.models.load import open_model
from common.models.weights import Weights
from common.trt.engine import Engine
from tests.helpers import ROOT, call, metric, picture, pngs, refusal, spec_of, train

V1 = ROOT / "tests/stored/v1"
V2, V3 = V1.with_name("v2"), V1.with_name("v3")
# The version of the checkpoint and the model, and the lower bound of its shift. Their shards are of version 1.
RUNS = pytest.mark.parametrize(("stored", "least_shift"), [(V1, 1), (V2, 5), (V3, 5)], ids=["v1", "v2", "v3"])


@RUNS
def test_stored_shards_and_checkpoints_resume(stored, least_shift, tmp_path, capsys):
    out = shutil.copytree(stored / "run", tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    train(V1 / "latents", out, f"--model {V1}/config.json --t5 {V1}/t5 --steps 4")
    assert "resuming after step 2" in capsys.readouterr().out
    assert metric(out) == pytest.approx(metric(stored / "run"), rel=1e-4)
    train(V1 / "latents", out, f"--model {V1}/config.json --t5 {V1}/t5 --steps 5")  # from today's checkpoint of it
    assert Weights(out).record["pipeline"]["least_shift"] == least_shift


def test_a_run_keeps_the_default_rate_that_it_began_with(tmp_path, capsys):
    job = f"--data {V1}/latents --model {V1}/config.json --t5 {V1}/t5 --batch 6 --preview-every 0"
    old = shutil.copytree(V2 / "run", tmp_path / "old", ignore=shutil.ignore_patterns("model"))
    for out, rate in ((old, "0.012"), (tmp_path / "new", "0.019")):
        for flags in ("--steps 3", "--steps 4", "--steps 100000 --dry-run"):
            call(train_dit, f"{job} --out {out} {flags}")
            said = capsys.readouterr()
            assert f"at a rate of {rate}" in said.out
            assert ("a new one would get 0.00326" in said.err) == ("100000" in flags)


@RUNS
def test_a_stored_model_draws_the_same_picture(stored, least_shift, tmp_path):
    flags = f"--model {stored}/run --t5 {V1}/t5 --prompt cat --steps 4 --out {tmp_path}"
    for name, extra in (("default", ""), ("given", f"--shift {least_shift}")):
        call(sample_dit, f"{flags}/{name} {extra}")
        assert np.abs(pngs(tmp_path / name) - pngs(stored / "samples")).max() <= 1


def test_a_fine_tune_begun_with_version_2_keeps_the_shift_that_it_had(tmp_path):
    config = shutil.copytree(V2 / "run/model", tmp_path / "start") / "config.json"
    config.write_text(config.read_text().replace('"shift": null', '"shift": 1.0'))
    out = shutil.copytree(V2 / "tuned", tmp_path / "run")
    train(V1 / "latents", out, f"--model {V1}/config.json --t5 {V1}/t5 --steps 4 --init {config.parent}")
    assert metric(out) == pytest.approx(metric(V2 / "tuned"), rel=1e-4)


def test_version_2_shards_and_a_fine_tuned_joyais_settings_open_whole():
    dataset, stored, everyone = Dataset(V3 / "latents"), np.load(V3 / "latents/shard_0000.npz"), np.arange(3)
    assert (dataset.spec.text_family, dataset.spec.t5_len) == ("joyai", 2048)
    assert dataset.captions(everyone) == ["a", "an the", "the of and"]
    assert np.array_equal(dataset.read(everyone, ["latents"])["latents"][:, :, 0], stored["latents"])
    assert (
        spec_of(V3 / "joyai").stored().items() >= json.loads((V3 / "joyai/config.json").read_text())["pipeline"].items()
    )


def test_a_version_1_engine_record_still_fits_its_model():
    record, model = json.loads((V1 / "engines/dit.json").read_text()), open_model(V1 / "run")
    assert record["source_hash"] == model.digest()
    with pytest.raises(ValueError, match="--height 16:16:32"):
        Engine(record).admit(batch=1, frames=1, height=32, width=16, text_len=8)


def test_a_newer_version_is_refused(tmp_path, capsys):
    config = shutil.copytree(V1 / "run/model", tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    assert "upgrade" in refusal(capsys, call, sample_dit, f"--model {config.parent} --prompt a --out {tmp_path}")


def test_released_flags_still_exist():
    for script, *flags in map(str.split, (V1.parent / "flags.txt").read_text().splitlines()):
        assert set(flags) <= set(importlib.import_module(script).make_parser()._option_string_actions), script


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A user's folder, as release aec20c6 left it. Its recorded paths begin with /proc/self/cwd, so they lead here."""
    monkeypatch.chdir(shutil.copytree(V3 / "work", tmp_path / "work"))
    for path in [*Path("photos").iterdir(), *Path("misread").iterdir()]:
        os.utime(path, (10**9, 10**9))  # git keeps no times


FLUX = "/proc/self/cwd/flux"
PREP = f"--model {FLUX} --size 32 --t5-len 8"
TRAIN = f"--init {FLUX} --data prepared --t5-len 8 --batch 2 --steps 4 --save-every 2 --lr 0.02 --preview-every 0"
DRAW = "--prompt cat --height 32 --width 32 --t5-len 8 --steps 3 --per-prompt 3"


def test_a_stored_prep_folder_is_done_and_can_grow(work, capsys):
    stored = {path: path.read_bytes() for path in Path("prepared").glob("*.npz")}
    picture(9).save("photos/9.png")
    Path("photos/9.txt").write_text("a bird")
    call(prep_latents, f"{PREP} --src photos --shard-size 3 --out prepared")
    said = capsys.readouterr().out
    assert "encoded 1 samples" in said and all(skip in said for skip in ("1 no caption", "1 corrupt", "1 unknown"))
    assert all(path.read_bytes() == data for path, data in stored.items())
    captions = Dataset(Path("prepared")).captions(np.arange(5))
    assert captions == ["a red cat", "a dog", "the blue bird", "a café", "a bird"]


@pytest.mark.parametrize(("run", "flags"), [("lora", "--lora-rank 2"), ("tuned", "")])
def test_stored_runs_of_a_published_family_resume(run, flags, work, capsys):
    Path("lora/lora.safetensors").unlink()
    call(train_dit, f"{TRAIN} {flags} --out {run}")
    assert "resuming after step 2" in capsys.readouterr().out
    assert metric(Path(run)) == pytest.approx(metric(V3 / "work" / run), rel=1e-4)


def test_a_stored_lora_export_and_checkpoint_draw_the_same_pictures(work):
    wanted = np.concatenate([pngs(Path("job")), pngs(Path("job-rest"))])
    for model in ("lora", "exported"):
        call(sample_dit, f"--model {model} {DRAW} --out {model}-drawn")
        assert np.abs(pngs(Path(f"{model}-drawn")) - wanted).max() <= 1
    call(sample_dit, "--model tuned/checkpoints/step_000000002 --prompt cat --steps 3 --out drawn")
    assert np.abs(pngs(Path("drawn")) - pngs(Path("tuned-samples"))).max() <= 1


@pytest.mark.parametrize("ended_before", [False, True])
def test_a_stored_sampling_job_goes_on(ended_before, work, capsys):
    for name in ("index.jsonl", "sheet.png") if ended_before else ():
        shutil.copy(f"job-rest/{name}", "job")
    call(sample_dit, f"--model {FLUX} --lora /proc/self/cwd/lora/lora.safetensors --vae {FLUX}/vae {DRAW} --out job")
    assert "1 of 3 are in job already" in capsys.readouterr().out
    assert np.abs(pngs(Path("job"))[1:] - pngs(Path("job-rest"))).max() <= 1


def test_stored_work_on_wan_keeps_the_defaults_that_it_began_with(work, capsys):
    """Release aec20c6 gave Wan no negative prompt, and its scheduler's shift."""
    wan, wanted = "/proc/self/cwd/wan", np.concatenate([pngs(Path("wan-job")), pngs(Path("wan-job-rest"))])
    call(
        train_dit,
        f"{TRAIN} --init {wan} --data wan-prepared --lora-rank 2 --out wan-lora".replace("--data prepared", ""),
    )
    assert "resuming after step 2" in capsys.readouterr().out
    assert metric(Path("wan-lora")) == pytest.approx(metric(V3 / "work/wan-lora"), rel=1e-4)

    for lost in ([], ["00000.png"]):  # in the second round, no picture of the earlier release is left
        for name in lost:
            Path("wan-job", name).unlink()
        call(sample_dit, f"--model {wan} {DRAW} --frames 1 --out wan-job")
        assert np.abs(pngs(Path("wan-job")) - wanted).max() <= 1
    sample_dit.main(shlex.split(Image.open("wan-job/00002.png").info["command"].replace(".../wan", wan))[2:])
    assert np.abs(pngs(Path("redrawn")) - wanted[2]).max() <= 1

    shutil.copy("wan-exported-config.json", shutil.copytree("wan", "wan-exported") + "/transformer/config.json")
    for model, is_same in (("wan-exported", True), (wan, False)):
        call(sample_dit, f"--model {model} {DRAW} --frames 1 --out drawn --overwrite")
        assert (np.abs(pngs(Path("drawn")) - wanted).max() <= 1) == is_same


def test_captions_that_a_release_garbled_stop_training_until_prep_mends_them(work, capsys):
    job = TRAIN.replace("prepared", "garbled")
    assert "were guessed to be cp1252" in refusal(capsys, call, train_dit, f"{job} --out refused")
    call(train_dit, f"{job} --data-as-is --out anyway")
    call(prep_latents, f"{PREP} --src misread --encoding cp1251 --out garbled")
    assert Dataset(Path("garbled")).captions(np.arange(2)) == ["рыжая кошка", "a dog"]
    call(train_dit, f"{job} --out refused")


@pytest.mark.parametrize("has_reports", [True, False])
def test_prep_alone_drops_a_caption_that_a_release_garbled(has_reports, work, capsys):
    if not has_reports:
        shutil.rmtree("garbled/reports")
        assert "look garbled" in refusal(capsys, call, train_dit, f"{TRAIN.replace('prepared', 'garbled')} --out run")
    call(prep_latents, f"{PREP} --src misread --out garbled")
    assert Dataset(Path("garbled")).captions(np.arange(1)) == ["a dog"] and "--encoding" in capsys.readouterr().err


def test_a_stored_lora_is_not_stacked_on_itself(work):
    earlier = "--lora lora/checkpoints/step_000000002"
    shutil.copy("lora/lora.safetensors", "copy.safetensors")
    for name, flags in {"a": f"lora {earlier}", "b": f"flux {earlier}", "c": "lora --lora copy.safetensors"}.items():
        call(sample_dit, f"--model {flags} {DRAW} --out {name}")
    assert np.array_equal(pngs(Path("a")), pngs(Path("b")))
    assert np.abs(pngs(Path("c"))[0] - pngs(Path("job"))).max() <= 1
