"""The settings that travel from shards to models, and what they refuse."""

import copy
import json
import pickle
import shlex
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import build_trt
import export_model
import sample_dit
from common.errors import UserError
from common.models.load import load_dit
from common.models.spec import ModelSpec
from common.models.stored import CONFIG_KEY
from testbed import models
from tests.helpers import ROOT, call, metric, prep, refusal, spec_of, train, weights, write_pictures


@pytest.fixture(scope="module")
def src(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("src"), [(32, 32)] * 6)


@pytest.fixture(scope="module")
def pixels(src, t5, tmp_path_factory):
    return prep(src, tmp_path_factory.mktemp("pixels"), t5).out


def without(source, folder, *names, **changes):
    """A copy of a one-shard folder that lacks some arrays."""
    arrays = {name: array for name, array in np.load(source / "shard_0000.npz").items() if name not in names}
    folder.mkdir()
    np.savez(folder / "shard_0000.npz", **arrays | changes)
    return folder


def test_the_record_is_typed_frozen_and_plain_json(capsys):
    settings = ModelSpec(vae="pixels", shift=2)
    for same in (
        ModelSpec.from_stored(json.loads(json.dumps(settings.stored()))),
        pickle.loads(pickle.dumps(settings)),
    ):
        assert same == settings == copy.deepcopy(settings) and same.shift == 2
    assert (settings.replace(shift=3).shift, settings.shift) == (3, 2)
    with pytest.raises(UserError, match="shift can't be '4'"):
        ModelSpec.from_stored({"shift": "4"})
    with pytest.raises(UserError, match="shfit is no setting"):
        ModelSpec.from_stored({"shfit": 4})


def test_init_keeps_the_shift(pixels, tmp_path):
    train(pixels, tmp_path / "a", "--steps 2 --shift 1")
    for name, flags in {"kept": "", "same": "--shift 1", "other": "--shift 5"}.items():
        train(pixels, tmp_path / name, f"--steps 2 --init {tmp_path}/a {flags}")
    assert metric(tmp_path / "kept") == metric(tmp_path / "same") != metric(tmp_path / "other")
    assert [spec_of(tmp_path / name).shift for name in ("kept", "other")] == [1, 5]


@pytest.mark.parametrize("ahead", [True, False])
def test_another_encoder_reads_the_captions_again(ahead, src, pixels, joyai, tmp_path, monkeypatch):
    if not ahead:
        monkeypatch.setattr("common.training.text_cache.MOST_SAMPLES", 0)
    qwen = joyai / "text_encoder"
    train(prep(src, tmp_path / "data", qwen).out, tmp_path / "own", "--steps 3")
    train(pixels, tmp_path / "changed", f"--steps 3 --t5 {qwen}")
    assert torch.equal(weights(tmp_path / "changed"), weights(tmp_path / "own"))


def test_ids_without_captions_must_be_the_encoders_own(pixels, t5, joyai, tmp_path, capsys):
    data, flags = without(pixels, tmp_path / "data", "meta", "captions", "keys"), "--steps 2 --vae pixels --t5"
    assert "only token ids" in refusal(capsys, train, data, tmp_path / "a", f"{flags} {joyai}/text_encoder")
    train(data, tmp_path / "bare", f"{flags} {t5}")
    train(pixels, tmp_path / "whole", "--steps 2")
    assert metric(tmp_path / "bare") == pytest.approx(metric(tmp_path / "whole"), rel=1e-5)


def test_init_knows_its_encoder_wherever_it_lies(pixels, t5, tmp_path, capsys):
    train(pixels, tmp_path / "a", "--steps 1")
    moved = shutil.copytree(t5, tmp_path / "moved")
    train(pixels, tmp_path / "b", f"--steps 1 --init {tmp_path}/a --t5 {moved}")
    save_file({k: -v for k, v in load_file(moved / "model.safetensors").items()}, moved / "model.safetensors")
    said = refusal(capsys, train, pixels, tmp_path / "c", f"--init {tmp_path}/a --t5 {moved}")
    assert "was trained with the text encoder" in said


def test_init_refuses_the_latents_of_another_vae(src, trained, t5, clip, tmp_path, capsys):
    torch.manual_seed(5)
    models.sdxl_vae("tiny", scaling_factor=4.0).save_pretrained(other := tmp_path / "vae")
    data, flags = prep(src, tmp_path / "data", t5, f"--vae {other} --clip {clip}").out, f"--init {trained} --steps 1"
    assert "prep_latents.py --model" in refusal(capsys, train, data, tmp_path / "run", flags)
    train(data, tmp_path / "run", f"{flags} --vae {other}")
    assert "learn them anew" in capsys.readouterr().err


def test_bare_16_channel_shards_need_their_vae(pixels, t5, joyai, tmp_path, capsys):
    data = without(pixels, tmp_path / "data", "meta", latents=np.zeros((6, 16, 4, 4), np.float16))
    assert "give --vae" in refusal(capsys, train, data, tmp_path / "run", f"--t5 {t5}")
    train(data, tmp_path / "run", f"--t5 {t5} --vae {joyai} --steps 1 --preview-every 1")
    assert len(list(tmp_path.glob("run/previews/*.png"))) == 1


def test_an_encoder_that_cannot_run_stops_prep(src, pixels, clip, tmp_path, capsys):
    transformers.T5GemmaConfig().save_pretrained(gemma := tmp_path / "gemma")
    models.word_tokenizer().save_pretrained(gemma)
    for encoder in (gemma, clip):
        assert "can't be run as --t5" in refusal(capsys, prep, src, tmp_path / "data", encoder)
        assert "can't be run as --t5" in refusal(capsys, train, pixels, tmp_path / "run", f"--t5 {encoder}")


def test_weights_keep_their_config_when_they_are_copied_alone(trained, tmp_path):
    config = load_dit(shutil.copy(trained / "model.safetensors", tmp_path)).config
    assert config == load_dit(trained).config and config.theta == 100


def test_an_exports_weights_keep_their_config_too(latents, tmp_path):
    train(latents, run := tmp_path / "run", "--steps 1")
    call(export_model, f"--model {run} --out {tmp_path}/e")
    alone = shutil.copy(tmp_path / "e/transformer/diffusion_pytorch_model.safetensors", tmp_path)
    assert load_dit(alone).config == load_dit(run).config


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("{x", "not valid JSON"),
        ("[1]", "must hold a JSON object"),
        ('{"format_version": 9}', "upgrade"),
        ('{"format_version": "3"}', "whole number"),
    ],
)
def test_a_header_that_cannot_be_read_is_refused(header, cause, trained, tmp_path):
    save_file(load_file(trained / "model.safetensors"), tmp_path / "m.safetensors", {CONFIG_KEY: header})
    with pytest.raises(UserError, match=f"m.safetensors.*{cause}"):
        load_dit(tmp_path / "m.safetensors")


def test_the_printed_rebuild_command_works_for_bare_weights(trained, vae, t5, clip, tmp_path, capsys):
    shutil.copy(trained / "model.safetensors", tmp_path)
    job = f"--model {tmp_path}/model.safetensors --vae {vae} --t5 {t5} --clip {clip} --prompt a --out {tmp_path}"
    said = refusal(capsys, call, sample_dit, f"{job} --engine {tmp_path}/engines --runtime onnx")
    args = build_trt.make_parser().parse_args(shlex.split(said.partition("python build_trt.py ")[2]))
    assert (args.dit, args.vae) == (f"{tmp_path}/model.safetensors", str(vae))


def test_a_stored_model_still_knows_its_encoder(tmp_path, capsys):
    v1, v3 = ROOT / "tests/stored/v1", ROOT / "tests/stored/v3"
    train(v1 / "latents", tmp_path, f"--model {v1}/config.json --init {v3}/run --t5 {v1}/t5 --steps 1")
    assert spec_of(tmp_path).text_digest == spec_of(v3 / "run").text_digest is not None
