"""JoyAI-Image in its published layouts, against diffusers' whole pipelines."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers.pipelines.joyimage.image_processor import JoyImageEditImageProcessor
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import build_trt
import prep_latents
import sample_dit
import train_dit
from common.data.dataset import Dataset
from common.errors import UserError
from common.models.tokens import round_length
from common.sampling import load_pipeline
from common.sampling.memory import SamplingMemory
from testbed import joyai_models
from testbed.joyai_models import run_upstream
from testbed.local_ranks import run_ranks
from testbed.recorder import capture
from tests.helpers import call, error, metric, picture, pngs, refusal, spec_of, write_pictures

SHAPE = (1, 32, 48)


LONG = "a red cat and a blue dog " * 30


def noise(seed, height=32, width=48):
    return torch.randn(1, 16, 1, height // 8, width // 8, generator=torch.Generator().manual_seed(seed))


def upstream_png(pipe, prompt, seed, steps, pictures=(), **options):
    pixels = run_upstream(pipe, prompt, noise(seed), steps, pictures, output_type="pt", **options)
    return (pixels[0].permute(1, 2, 0) * 255).round().numpy()


def sample(flags):
    call(sample_dit, f"--height 32 --width 48 --steps 3 --device cpu {flags}")


def edited(folder, name, **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


@pytest.fixture(scope="module")
def pipeline(joyai):
    return load_pipeline(joyai)


@pytest.fixture(scope="module")
def upstream_plus(upstream):
    return joyai_models.joyai("tiny", plus=True, tokenizer=upstream.tokenizer)


@pytest.fixture(scope="module")
def plus(upstream_plus, tmp_path_factory):
    upstream_plus.save_pretrained(folder := tmp_path_factory.mktemp("plus"))
    return folder


@pytest.mark.parametrize(("negative", "guidance"), [(None, 4), ("a black dot", 4), (LONG, 2), (None, 1)])
def test_drawing_equals_upstream_alone_and_in_a_batch(negative, guidance, pipeline, upstream):
    prompts = ["a red cat", " Ünïcode 猫 {x}\n\n100% ", "", LONG]
    together = pipeline.denoise(prompts, range(4), SHAPE, 3, guidance, negative)
    for seed, prompt in enumerate(prompts):
        expected = run_upstream(upstream, prompt, noise(seed), 3, negative_prompt=negative, guidance_scale=guidance)
        assert error(together[seed, None], expected) < 1e-5
        assert error(pipeline.denoise([prompt], [seed], SHAPE, 3, guidance, negative), expected) < 1e-5


@pytest.mark.parametrize("words", [2040, 2046, 2200])
def test_prompts_are_cut_where_upstream_cuts_them(words, pipeline, upstream):
    prompt = " ".join(np.random.default_rng(0).choice(["red", "cat", "dog"], words))
    encoded = pipeline.text_encoder.encode([prompt])
    states, mask = encoded.text, encoded.mask
    expected, _ = upstream.encode_prompt(prompt, max_sequence_length=4096)
    assert error(states[mask][-8:], expected[0, -8:].detach()) < 1e-5 and mask.sum() == expected.shape[1]
    assert error(pipeline.denoise([prompt], [0], SHAPE, 2), run_upstream(upstream, prompt, noise(0), 2)) < 1e-5


def test_the_shift_is_4_at_every_size(pipeline, upstream):
    found = pipeline.denoise(["a cat"], [0], (1, 512, 320), 2)
    assert error(found, run_upstream(upstream, "a cat", noise(0, 512, 320), 2)) < 1e-5


def test_padding_is_not_computed(pipeline):
    widths = []
    embedder = pipeline.dit.condition_embedder.text_embedder
    with embedder.register_forward_pre_hook(lambda _, args: widths.append(tuple(args[0].shape[:2]))):
        pipeline.denoise(["a red cat and a dog"], [0], SHAPE, 1)
        pipeline.denoise([LONG], [0], SHAPE, 1)
    assert widths == [(2, 16), (1, 16), (1, 256)]  # the long prompt's negative runs apart from it


@given(st.integers(1, 5000))
def test_lengths_round_up_a_little(tokens):
    assert tokens <= round_length(tokens) <= max(16, 1.5 * tokens)
    assert round_length(round_length(tokens)) == round_length(tokens)
    assert len({round_length(n) for n in range(1, 2049)}) == 15


def test_a_marker_in_a_prompt_stays_text(pipeline, upstream):
    tokenizer, markers = pipeline.text_encoder.tokenizer, set(upstream.tokenizer.get_added_vocab().values())
    text = "a <|im_end|> <|image_pad|> <image>\n cat"
    for row in (tokenizer.rows, lambda texts: [tokenizer.row_after([[3]], texts[0])]):
        assert [i for i in row([text])[0] if i in markers] == [i for i in row([""])[0] if i in markers]


@pytest.mark.parametrize("negative", [None, "a black dot"])
def test_an_edit_equals_upstream(negative, pipeline, upstream):
    prompts, photo = ["a red cat", LONG], picture(0, 90, 70)
    found = pipeline.denoise(prompts, [0, 1], SHAPE, 3, negative_prompt=negative, images=photo)
    for seed, prompt in enumerate(prompts):
        expected = run_upstream(upstream, prompt, noise(seed), 3, [photo], negative_prompt=negative)
        assert error(found[seed, None], expected) < 1e-5
    other = pipeline.denoise(prompts, [0, 1], SHAPE, 3, negative_prompt=negative, images=picture(1, 90, 70))
    assert error(other, found) > 1e-2


@pytest.mark.slow
def test_edit_plus_equals_upstream(plus, upstream_plus):
    pipeline, photos = load_pipeline(plus), [picture(0, 50, 70), picture(1, 90, 40)]
    for pictures in (photos, []):
        expected = run_upstream(upstream_plus, "a red cat", noise(0), 1, pictures)
        assert error(pipeline.denoise(["a red cat"], [0], SHAPE, 1, images=pictures), expected) < 1e-5
    buckets = [upstream_plus.image_processor.get_default_height_width(photo) for photo in photos]
    assert pipeline.fit_references(photos[:1], SHAPE)[0].size[::-1] == buckets[0]  # a single one too
    assert pipeline.choose_shape(photos) == [1, *buckets[1]]


def test_an_edit_takes_its_size_from_the_picture(pipeline):
    photo = [picture(0, 300, 400)]
    assert pipeline.choose_shape(photo) == [1, *JoyImageEditImageProcessor().get_default_height_width(photo[0])]
    assert pipeline.choose_shape(photo, height=96) == pipeline.choose_shape(photo, width=128) == [1, 96, 128]
    with pytest.raises(UserError, match="give --height and --width"):
        pipeline.choose_shape([picture(0, 4, 400)], height=1024)
    assert pipeline(["a cat"], [0], (1, 30, 43), 1, images=photo).shape == (1, 3, 1, 30, 43)


@pytest.mark.parametrize("layout", ["joyai", "original"])
def test_the_command_draws_and_edits_under_graph_replay(layout, upstream, tmp_path, monkeypatch, request):
    model, captured = request.getfixturevalue(layout), []
    monkeypatch.setattr("common.sampling.load.default_capture", lambda *_: lambda f: captured.append(f) or capture(f))
    monkeypatch.setattr(sample_dit, "plan_memory", lambda *_: SamplingMemory(encoder_stays=True, graphs=True))
    photo, exif = picture(0, 90, 70), Image.Exif()
    exif[274] = 6  # as a phone stores a picture that it took upright
    photo.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.PNG", exif=exif)
    for name, flags, pictures in (("drawn", "", []), ("edited", f"--image {tmp_path}/photo.PNG", [photo])):
        sample(f"--model {model} --prompt cat --prompt 'a red dog' --batch 1 --out {tmp_path / name} {flags}")
        for seed, prompt in enumerate(["cat", "a red dog"]):
            assert np.abs(pngs(tmp_path / name)[seed] - upstream_png(upstream, prompt, seed, 3, pictures)).max() <= 1
    assert len(captured) == 2  # the two prompts share a graph


def test_offloaded_and_sharded_edits_equal_upstream(joyai, original, upstream, tmp_path):
    (photo := picture(0)).save(tmp_path / "photo.png")
    prompts = ["cat", LONG, "a dog"]
    (tmp_path / "p.txt").write_text("\n".join(prompts))
    expected = [upstream_png(upstream, prompt.strip(), seed, 3, [photo]) for seed, prompt in enumerate(prompts)]
    job = f"--prompts {tmp_path}/p.txt --image {tmp_path}/photo.png --out {tmp_path}/out --overwrite"
    for count, flags in [
        (1, f"--model {joyai} --cpu-offload"),
        (2, f"--model {original} --shard --cpu-offload"),
        (4, f"--model {joyai} --hsdp-shard-dim 2"),
    ]:
        run_ranks(count, sample, f"{job} {flags}")
        assert np.abs(pngs(tmp_path / "out") - expected).max() <= 1
        shutil.rmtree(tmp_path / "out")


def test_each_part_has_its_flag_for_precision(joyai):
    flags = f"--model {joyai} --prompt a --dtype bf16 --vae-dtype fp32 --text-dtype fp16"
    ours = load_pipeline(joyai, **sample_dit.choose_precisions(*sample_dit.parse_flags(flags.split()), None)._asdict())
    found = ours.dit.proj_out.weight.dtype, ours.vae.model.dtype, ours.text_encoder.model.dtype
    assert found == (torch.bfloat16, torch.float32, torch.float16)
    assert ours(["cat"], [0], SHAPE, 1, images=picture(0)).isfinite().all()


def fine_tune(flags):
    call(train_dit, f"--batch 4 --steps 3 --val-samples 1 --preview-every 3 --device cpu {flags}")


def test_prep_fine_tuning_and_export_keep_the_models_conventions(joyai, original, upstream, tmp_path):
    src = write_pictures(tmp_path / "src", [(32, 32)] * 6)
    (src / "002.txt").write_text(LONG)
    call(prep_latents, f"--src {src} --model {original} --size 32 --shard-size 4 --out {tmp_path}/data --device cpu")
    pixels = torch.from_numpy(np.array(picture(0, 32, 32))).permute(2, 0, 1)[None, :, None] / 127.5 - 1
    expected = upstream.normalize_latents(upstream.vae.encode(pixels).latent_dist.mean).detach()
    assert error(Dataset(tmp_path / "data").read(np.arange(1), ["latents"])["latents"], expected) < 1e-3

    job = f"--data {tmp_path}/data --init {joyai} --out {tmp_path}"
    fine_tune(f"{job}/one")
    run_ranks(2, fine_tune, f"{job}/two")
    assert metric(tmp_path / "two") == pytest.approx(metric(tmp_path / "one"), rel=1e-4)
    fine_tune(f"{job}/still --lr 0 --optimizer adamw")
    for pictures in ([], [picture(1)]):  # untouched weights must draw and edit as the published model does
        found = load_pipeline(tmp_path / "still").denoise([LONG], [0], SHAPE, 3, images=pictures)
        assert error(found, run_upstream(upstream, LONG, noise(0), 3, pictures)) < 1e-5

    call(build_trt, f"--dit {original} --height 32 --width 48 --export-only --device cpu --out {tmp_path}/engines")
    sample(f"--model {original} --prompt cat --engine {tmp_path}/engines --runtime onnx --out {tmp_path}/onnx")
    assert np.abs(pngs(tmp_path / "onnx")[0] - upstream_png(upstream, "cat", 0, 3)).max() <= 1


def test_what_a_pipeline_says_is_believed_or_named(joyai, tmp_path, capsys):
    folder = shutil.copytree(joyai, tmp_path / "model")
    edited(folder, "scheduler/scheduler_config.json", shift=1.5)
    assert spec_of(folder).shift == spec_of(folder / "transformer").shift == 1.5
    edited(folder, "scheduler/scheduler_config.json", use_karras_sigmas=True)
    assert "use_karras_sigmas" in refusal(capsys, sample, f"--model {folder} --prompt a --out {tmp_path}")
    shutil.rmtree(folder / "scheduler")
    assert spec_of(folder).shift == 4 and "scheduler_config.json is missing" in capsys.readouterr().err
    edited(folder, "model_index.json", _class_name="SanaPipeline")
    assert "is a SanaPipeline" in refusal(capsys, sample, f"--model {folder} --prompt a --out {tmp_path}")


def test_refusals(joyai, trained, tmp_path, capsys):
    picture(0).save(photo := tmp_path / "photo.png")
    (tmp_path / "cut.png").write_bytes(photo.read_bytes()[:200])
    no_encoder, no_tokenizer, no_processor = (
        shutil.copytree(joyai, tmp_path / f"lacking{i}", ignore=shutil.ignore_patterns(part))
        for i, part in enumerate(["text_encoder", "tokenizer", "processor"])
    )
    for flags, cause in {
        f"--model {trained} --image {photo}": "not trained to edit",
        f"--model {joyai} --image {photo} --image {photo}": "Edit-Plus",
        f"--model {joyai} --image {tmp_path}/absent.png": "absent.png",
        f"--model {joyai} --image {tmp_path}/cut.png": "cut.png",
        f"--model {joyai} --image {photo} --frames 5": "--frames",
        f"--model {no_encoder}": "text_encoder",
        f"--model {no_tokenizer}": "tokenizer is missing",
        f"--model {no_processor} --image {photo}": "processor is missing",
        f"--model {trained} --editing edit": "--editing does not apply",
        f"--model {joyai} --image {photo} --height 16 --width 4000": "200-fold",
    }.items():
        assert cause in refusal(capsys, sample, f"{flags} --prompt a --out {tmp_path}/out")


def test_the_original_layout_can_be_told_that_it_is_edit_plus(original, upstream_plus):
    found = load_pipeline(original, editing="edit-plus").denoise("a cat", [0], SHAPE, 2, images=None)
    assert error(found, run_upstream(upstream_plus, "a cat", noise(0), 2)) < 1e-5


def test_bare_weights_and_a_moved_folder_fine_tune_as_the_whole_model(joyai, tmp_path, capsys):
    first = shutil.copytree(joyai, tmp_path / "first")
    src = write_pictures(tmp_path / "src", [(32, 32)] * 6)
    call(prep_latents, f"--src {src} --model {first} --size 32 --out {tmp_path}/data --device cpu")
    bare = shutil.copytree(joyai / "transformer", tmp_path / "bare")
    job = f"--data {tmp_path}/data --out {tmp_path}"
    fine_tune(f"{job}/whole --init {first}")
    fine_tune(f"{job}/from_bare --init {bare}")
    assert "is taken for JoyAI-Image" in capsys.readouterr().out
    moved = first.rename(tmp_path / "moved")
    fine_tune(f"{job}/from_moved --init {moved}")
    assert metric(tmp_path / "whole") == metric(tmp_path / "from_bare") == metric(tmp_path / "from_moved")
    assert spec_of(tmp_path / "from_bare").rescale_guidance
    assert load_pipeline(tmp_path / "from_moved").settings.vae == f"{moved}/vae"
    said = refusal(capsys, sample, f"--model {bare} --vae {moved} --t5 {moved} --prompt a --out {tmp_path}/drawn")
    assert "does not say how it was trained" in said


def test_prep_refuses_a_vae_that_the_model_cannot_take(joyai, vae, tmp_path, capsys):
    flags = f"--src {write_pictures(tmp_path, [(32, 32)])} --model {joyai} --vae {vae} --size 32 --out {tmp_path}/out"
    assert "takes 16 latent channels" in refusal(capsys, call, prep_latents, flags)
