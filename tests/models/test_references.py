"""The models that edit or start from a first frame, against diffusers' whole pipelines."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import export_model
import sample_dit
from common.errors import UserError
from common.media.video import Clip
from common.models.families.wan import WAN
from common.models.load import open_model
from common.runtime import ranks
from common.runtime.teams import Team, form_teams
from common.sampling import load_pipeline
from testbed import family_models
from testbed.family_models import MAKERS, RELATIVES, run_upstream
from testbed.local_ranks import run_ranks
from testbed.single_files import in_original_names, without_weights
from testbed.videos import read_frames
from tests.helpers import call, error, picture, refusal, small_references, write_video

PROMPTS = ["a red cat on a blue square", "dog"]
EDITORS = {"kontext": 1, "qwen-edit": 1, "qwen-2511": 2, "klein": 2}  # and their references
FROM_PICTURE = ["wan-i2v", "wan-5b", "a14b-i2v"]


def pictures(count):
    return [picture(1, 70, 100), picture(2, 130, 90)][:count]


@pytest.mark.parametrize("name", EDITORS)
def test_an_edit_equals_the_pipelines(name, families, monkeypatch):
    small_references(monkeypatch)
    ours, stock, images = load_pipeline(families(name)), (MAKERS | RELATIVES)[name](), pictures(EDITORS[name])
    found = ours.denoise(PROMPTS, [3, 4], (1, 48, 80), 3, 2.5, images=images)
    options = {"image": images if images[1:] else images[0], "num_inference_steps": 3, "guidance_scale": 2.5}
    for latent, prompt, seed in zip(found, PROMPTS, [3, 4]):
        assert error(latent, run_upstream(stock, prompt, seed, (1, 48, 80), "latent", **options)) < 1e-5
    other = ours.denoise(PROMPTS[0], [3], (1, 48, 80), 3, 2.5, images=[picture(5, 70, 100), *images[1:]])
    assert error(other[0], found[0]) > 1e-4


@pytest.mark.parametrize(("height", "width"), [(100, 100), (3000, 4001), (1080, 1920), (900, 310), (65, 79)])
def test_references_have_the_pipelines_sizes(height, width, families):
    from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions

    def own(name):
        model = open_model(families(name))
        size = model.family.edit_size(model.spec, image)
        return np.asarray(model.family.fit_reference(image, size))

    image = picture(0, height, width)
    assert own("qwen-2511").shape[1::-1] == calculate_dimensions(1024**2, width / height)
    assert abs(own("kontext").size / 3 / 1024**2 - 1) < 0.02
    processor = diffusers.pipelines.flux2.image_processor.Flux2ImageProcessor()
    within = processor._resize_if_exceeds_area(image)
    assert np.array_equal(
        own("klein"), processor.resize(within, within.height // 16 * 16, within.width // 16 * 16, "crop")
    )


@pytest.mark.parametrize("name", FROM_PICTURE)
def test_a_clip_from_a_first_frame_equals_the_pipelines(name, families):
    ours, stock, image, shape = load_pipeline(families(name)), RELATIVES[name](), picture(1, 65, 96), (9, 64, 96)
    found = ours.denoise(PROMPTS, [3, 4], shape, 5, 2.5, images=image)
    options = {"image": image, "num_inference_steps": 5, "guidance_scale": 2.5}
    for latent, prompt, seed in zip(found, PROMPTS, [3, 4]):
        assert error(latent, run_upstream(stock, prompt, seed, shape, "latent", **options)) < 1e-5
    other = ours.denoise(PROMPTS[0], [3], shape, 5, 2.5, images=picture(2, 64, 96))
    assert error(other[0, :, 1:], found[0, :, 1:]) > 1e-4


def test_nothing_that_is_cropped_from_a_first_frame_reaches_the_clip(families):
    pipeline, wide = load_pipeline(families("wan-i2v"), t5_len=8), picture(1, 32, 96)
    whole, cropped = (
        pipeline.denoise("cat", [0], (5, 32, 32), 2, images=x) for x in (wide, wide.crop((32, 0, 64, 32)))
    )
    assert error(whole, cropped) < 1e-6
    with pytest.raises(UserError, match="image-to-video"):
        load_pipeline(families("wan"))("cat", [0], images=wide)


def test_a_file_of_2511_is_not_run_as_an_earlier_editor(families, tmp_path):
    file, weights = tmp_path / "edit.safetensors", RELATIVES["qwen-2511"]().transformer.state_dict()
    save_file(weights | {"__index_timestep_zero__": torch.zeros(0)}, file)
    load_pipeline(families("qwen-2511"), transformer=file)
    with pytest.raises(UserError, match="give Qwen/Qwen-Image-Edit-2511"):
        load_pipeline(families("qwen-edit"), transformer=file)


@pytest.mark.parametrize("name", ["wan-5b", "kontext"])
def test_a_model_that_needs_no_picture_draws_as_its_pipeline(name, families):
    shape = (5 if name == "wan-5b" else 1, 64, 32)
    found = load_pipeline(families(name))("cat", [0], shape, 3, 2.5)[0]
    expected = run_upstream(RELATIVES[name](), "cat", 0, shape, "pt", num_inference_steps=3, guidance_scale=2.5)
    assert error(found, expected) < 1e-4


def test_the_makers_defaults_and_sizes(families):
    def defaults(name):
        spec = open_model(families(name)).spec
        return spec.steps, spec.guidance, spec.shift, spec.shape[0], spec.fps

    assert defaults("a14b") == (40, 4, 12, 81, 16) and defaults("a14b-i2v") == (40, 3.5, 5, 81, 16)
    assert defaults("wan-5b") == (50, 5, None, 121, 24) and defaults("wan-i2v") == (40, 5, 3, 81, 16)
    assert defaults("kontext")[:2] == (28, 2.5) and defaults("qwen-2511")[:2] == (40, 4)
    wide, tall = Image.new("RGB", (1920, 1080)), Image.new("RGB", (200, 400))
    assert load_pipeline(families("wan-i2v")).choose_shape([wide]) == [81, 464, 832]
    assert load_pipeline(families("wan-5b")).choose_shape([tall]) == [121, 1312, 640]
    assert load_pipeline(families("klein")).choose_shape([tall, wide]) == [1, 400, 192]


def in_teams(folders):
    errors = {}
    with ranks.launch("cpu") as world, pytest.MonkeyPatch.context() as monkeypatch:
        small_references(monkeypatch)
        for name, folder in folders.items():
            pipeline, frames = load_pipeline(folder, t5_len=18), 1 if name in EDITORS else 5
            job, images = (PROMPTS, [0, 1], (frames, 96, 160), 2), pictures(EDITORS.get(name, 1))
            alone = pipeline.denoise(*job, images=images)
            for way, team in {"halves": form_teams(4), "tokens": Team(world.rank, 4)}.items():
                pipeline.team = team
                errors[name, way] = error(pipeline.denoise(*job, images=images), alone)
    return errors


def test_teams_draw_the_same_latents(families):
    for errors in run_ranks(4, in_teams, {name: families(name) for name in [*EDITORS, *FROM_PICTURE]}):
        assert max(errors.values()) < 1e-5, errors


@pytest.mark.parametrize("name", ["kontext", "qwen-2511", *FROM_PICTURE])
def test_offloading_fast_and_an_export_draw_the_same(name, families, tmp_path, monkeypatch):
    small_references(monkeypatch)
    job, image = (PROMPTS, [0, 1], (1 if name in EDITORS else 5, 32, 64)), picture(1, 64, 128)
    pipeline = load_pipeline(families(name), t5_len=16)
    exact, rough = (pipeline.denoise(*job, steps, images=image) for steps in (40, 4))
    assert error(pipeline.denoise(*job, 30, images=image, fast=True), exact) < error(rough, exact)
    call(export_model, f"--model {families(name)} --dtype fp32 --out {tmp_path}/out")
    exported = load_pipeline(tmp_path / "out", t5_len=16, cpu_offload=True, gpu_memory=8)
    assert error(exported.denoise(*job, 4, images=image), rough) < 1e-5

    parts = {}
    if name.startswith("qwen"):  # its own processor needs torchvision
        parts["processor"] = RELATIVES[name]().processor
    stock = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out", **parts)
    family_models.mark_pictures(stock.text_encoder) if parts else None
    options = {"image": image, "num_inference_steps": 4, "guidance_scale": pipeline.settings.guidance}
    found = load_pipeline(families(name)).denoise("dog", [1], job[2], 4, images=image)[0]
    assert error(found, run_upstream(stock, "dog", 1, job[2], "latent", **options)) < 1e-5
    assert ("image=image" in (tmp_path / "out/README.md").read_text()) == (name not in ("kontext", "wan-5b"))


def test_wans_single_files_for_a_first_frame(families, tmp_path):
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    stock = RELATIVES["wan-i2v"]()
    original = in_original_names(stock.transformer.state_dict(), WAN.original_names)
    assert "img_emb.proj.3.weight" in original and "blocks.1.cross_attn.norm_k_img.weight" in original
    converted = convert_wan_transformer_to_diffusers(dict(original))
    assert all(torch.equal(converted[key], value) for key, value in stock.transformer.state_dict().items())
    save_file(original, tmp_path / "dit.safetensors")
    save_file(stock.image_encoder.state_dict(), tmp_path / "clip_vision_h.safetensors")
    files = {"transformer": tmp_path / "dit.safetensors", "vae": str(families("wan-i2v") / "vae")}
    files["text_encoder"] = [
        tmp_path / "clip_vision_h.safetensors",
        families("wan-i2v") / "text_encoder/model.safetensors",
    ]
    ours = load_pipeline(without_weights(families("wan-i2v"), tmp_path / "base"), other_encoders=True, **files)
    options = {"image": picture(0, 32, 32), "num_inference_steps": 2}
    found = ours.denoise("cat", [0], (5, 32, 32), 2, images=options["image"])[0]
    assert error(found, run_upstream(stock, "cat", 0, (5, 32, 32), "latent", **options)) < 1e-5


def frames_of(path):
    with open(path, "rb") as file:
        return np.stack(list(read_frames(file, None))).astype(int)


def test_a_starting_picture_or_clip_gives_a_clip(families, tmp_path, capsys):
    source = [np.full((32, 48, 3), 20 * n, np.uint8) for n in range(11)]
    write_video(tmp_path / "in.mp4", source, rate=32)
    picture(0, 32, 48).save(tmp_path / "in.png")
    Image.fromarray(np.uint8(255 * (np.arange(48) < 16))[None].repeat(32, 0)).save(tmp_path / "mask.png")
    job = f"--model {families('wan')} --prompt cat --steps 2 --t5-len 8 --out {tmp_path}"
    call(sample_dit, f"{job}/still --init-image {tmp_path}/in.png")
    assert frames_of(tmp_path / "still/00000.mp4").shape == (81, 32, 48, 3)

    call(sample_dit, f"{job}/clip --init-image {tmp_path}/in.mp4 --mask {tmp_path}/mask.png")
    kept = frames_of(tmp_path / "clip/00000.mp4")[:, :, 32:]  # every other frame, at the model's 16 a second
    assert np.abs(kept.mean((1, 2, 3)) - [0, 40, 80, 120, 160]).max() < 4
    pipeline, clip = load_pipeline(families("wan")), Clip.measure(tmp_path / "in.mp4")
    start = pipeline._start(clip, 0.5, None, (5, 32, 48)).latents
    pixels = torch.from_numpy(np.stack(source[:10:2])).permute(3, 0, 1, 2)[None] / 127.5 - 1
    assert error(start, pipeline.vae.encode(pixels)) < 0.02
    assert pipeline.choose_shape(init_image=Image.new("RGB", (4000, 3000))) == [81, 544, 736]

    assert "has 6 frames at" in refusal(capsys, call, sample_dit, f"{job}/x --init-image {tmp_path}/in.mp4 --frames 9")
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "in.mp4").read_bytes()[:200])
    assert "cannot use the clip" in refusal(capsys, call, sample_dit, f"{job}/x --init-image {tmp_path}/cut.mp4")
    flux = f"{job}/x --model {families('flux')} --init-image {tmp_path}/in.mp4"
    assert "is a video" in refusal(capsys, call, sample_dit, flux)


def test_wrong_references_are_refused_before_the_model_loads(families, tmp_path, capsys):
    def said(name, flags=""):
        base = without_weights(families(name), tmp_path / str(len(list(tmp_path.iterdir()))))
        return refusal(capsys, call, sample_dit, f"--model {base} --prompt a --out {tmp_path}/out {flags}")

    picture(0).save(tmp_path / "a.png")
    one = f"--image {tmp_path}/a.png"
    assert "give its first frame" in said("a14b-i2v") and "give the picture to edit" in said("qwen-edit")
    assert "takes one picture" in said("kontext", f"{one} {one}") and "one picture" in said("wan-5b", f"{one} {one}")
    assert "--init-image" in said("wan", one) and "--frames does not apply" in said("klein", f"{one} --frames 5")
    assert "another kind of pipeline" in said("flux", f"--transformer {families('kontext')}/transformer")
