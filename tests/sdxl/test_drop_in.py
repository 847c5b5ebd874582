"""Scripts in the forms of diffusers' own manual, run once with its classes and once with ours."""

import functools
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.callbacks import SDXLCFGCutoffCallback
from diffusers.models.attention_processor import AttnAddedKVProcessor, AttnProcessor
from PIL import Image

import common.sdxl
from common.errors import UserError
from common.runtime import ranks
from testbed.local_ranks import run_ranks
from testbed.recorder import capture
from tests.helpers import error, picture, seeded, slow

PHOTO, EDGES = picture(0, 132, 44), picture(1, 128, 40)
MASK = Image.new("RGB", PHOTO.size)
MASK.paste("white", (10, 30, 30, 90))
SIZE = dict(height=128, width=40)


def job(**changes):
    return dict(num_inference_steps=4, generator=seeded(), output_type="latent") | changes


def text_to_image(load, at):
    pipe = load("", at / "sdxl", torch_dtype=torch.float32, use_safetensors=True).to("cpu")
    two = dict(prompt=["cat", "dog"], prompt_2=["red", "blue"], negative_prompt=["a", "b"], negative_prompt_2="c")
    yield pipe(**two, num_images_per_prompt=2, clip_skip=1, guidance_rescale=0.7, **SIZE, **job()).images
    sizes = dict(original_size=(99, 70), crops_coords_top_left=(9, 0), target_size=(64, 64))
    sizes |= dict(negative_original_size=(8, 8), negative_crops_coords_top_left=(0, 5), negative_target_size=(9, 9))
    yield pipe("cat", **sizes, **SIZE, **job(output_type="np"), return_dict=False)[0]
    names = ("prompt_embeds", "negative_prompt_embeds", "pooled_prompt_embeds", "negative_pooled_prompt_embeds")
    embeds = dict(zip(names, pipe.encode_prompt("cat", negative_prompt="dog")))
    yield pipe(**embeds, latents=torch.randn(1, 4, 16, 5, generator=seeded(3)), **SIZE, **job(output_type="pt")).images
    torch.manual_seed(7)
    yield pipe("cat", sigmas=[14.6, 3.0, 0.8, 0.1, 0.0], **SIZE, **job(generator=None)).images


def callbacks(load, at):
    pipe = load("", at / "sdxl")

    def scale_and_stop(pipe, step, timestep, tensors):
        pipe._interrupt = step == 2
        return {"latents": tensors["latents"] * (1 - timestep / 5000)}

    yield pipe("cat", callback_on_step_end=scale_and_stop, **SIZE, **job(num_inference_steps=6)).images
    yield pipe("cat", callback_on_step_end=SDXLCFGCutoffCallback(0.3), **SIZE, **job()).images


def few_steps(load, at):
    pipe = load("", at / "sdxl")
    config = pipe.scheduler.config
    pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(config, timestep_spacing="trailing")  # Lightning
    yield pipe("cat", guidance_scale=0, **SIZE, **job()).images
    pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(config, timestep_spacing="trailing")  # Turbo
    yield pipe("cat", guidance_scale=0.0, **SIZE, **job(num_inference_steps=1)).images
    pipe.scheduler = diffusers.LCMScheduler.from_config(config)  # DMD2
    yield pipe("cat", guidance_scale=0, timesteps=[999, 749, 499, 249], **SIZE, **job()).images
    pipe.scheduler = diffusers.TCDScheduler.from_config(config)  # Hyper-SD
    yield pipe("cat", eta=0.3, **SIZE, **job()).images
    unet = diffusers.UNet2DConditionModel.from_pretrained(at / "lcm/unet")
    pipe = load("", at / "sdxl", unet=unet, scheduler=diffusers.LCMScheduler.from_config(config))
    yield pipe("cat", guidance_scale=8.0, **SIZE, **job()).images


def loras(load, at):
    pipe = load("", at / "sdxl")
    draw = lambda **more: pipe("cat", **SIZE, **job(num_inference_steps=2), **more).images  # noqa: E731
    draw()
    pipe.load_lora_weights(at, weight_name="ink.safetensors", adapter_name="ink")
    yield draw(cross_attention_kwargs={"scale": 3.0})
    pipe.load_lora_weights(at, weight_name="pixel.safetensors", adapter_name="pixel")
    yield draw()
    pipe.set_adapters(["ink", "pixel"], adapter_weights=[2.0, -1.0])
    yield draw()
    pipe.disable_lora()
    yield draw()
    pipe.enable_lora()
    pipe.set_adapters("pixel")
    pipe.fuse_lora(components=["unet"], lora_scale=0.5)
    yield draw()
    pipe.unfuse_lora()
    pipe.set_adapters(["ink", "pixel"], adapter_weights=[2.0, -1.0])
    pipe.fuse_lora(adapter_names=["ink"], lora_scale=2.0)
    pipe.unload_lora_weights()
    yield draw()


def image_to_image(load, at):
    pipe = load("Img2Img", at / "sdxl")
    yield pipe("cat", image=PHOTO, **job(num_inference_steps=10)).images
    yield pipe(["cat", "dog"], image=PHOTO, strength=0.8, **job(generator=[seeded(1), seeded(2)])).images


def refiner(load, at):
    base = load("", at / "sdxl")
    refiner = load("Img2Img", at / "refiner", text_encoder_2=base.text_encoder_2, vae=base.vae)
    latents = base("cat", denoising_end=0.6, **SIZE, **job(num_inference_steps=6)).images
    yield refiner("cat", denoising_start=0.6, image=latents, **job(num_inference_steps=6)).images
    latents = base("cat", **SIZE, **job()).images[0]
    yield refiner("cat", image=latents[None], aesthetic_score=7, **job(num_inference_steps=10)).images


def inpainting(load, at):
    for model in ("sdxl", "inpainting"):
        pipe = load("Inpaint", at / model)
        yield pipe("cat", image=PHOTO, mask_image=MASK, **SIZE, **job(num_inference_steps=5)).images
        pipe.scheduler = diffusers.EulerAncestralDiscreteScheduler.from_config(pipe.scheduler.config)
        yield pipe("cat", image=PHOTO, mask_image=MASK, strength=1.0, **SIZE, **job()).images


def controlnets(load, at):
    canny, small = (diffusers.ControlNetModel.from_pretrained(at / name) for name in ("canny", "small"))
    pipe = load("ControlNet", at / "sdxl", controlnet=canny)
    yield pipe("cat", image=EDGES, controlnet_conditioning_scale=0.5, **job()).images
    yield pipe("cat", image=EDGES, guess_mode=True, **job()).images
    pipe = load("ControlNet", at / "sdxl", controlnet=[canny, small, canny])
    how = dict(controlnet_conditioning_scale=[0.5, 1.0, 0.3], control_guidance_end=[1.0, 0.5, 1.0])
    yield pipe("cat", image=[EDGES, EDGES.rotate(180), EDGES.rotate(90)], **how, **job()).images
    yield load("ControlNetImg2Img", at / "sdxl", controlnet=canny)("cat", image=EDGES, control_image=EDGES, **job())[0]
    pipe = load("ControlNetInpaint", at / "inpainting", controlnet=canny)
    yield pipe("cat", image=PHOTO, mask_image=MASK, control_image=EDGES, **job()).images


SCRIPTS = [text_to_image, callbacks, few_steps, loras, image_to_image, refiner, inpainting, controlnets]


def run(library, at, replay=False, scripts=SCRIPTS, **options):
    def load(kind, path, **arguments):
        pipe = getattr(library, f"StableDiffusionXL{kind}Pipeline").from_pretrained(path, **arguments, **options)
        pipe.set_progress_bar_config(disable=True)
        if replay:
            pipe.capture = capture
        return pipe

    with ranks.launch("cpu"):
        return {f"{s.__name__} {i}": torch.as_tensor(x) for s in scripts for i, x in enumerate(s(load, at))}


def run_ours(at, options):
    return run(common.sdxl, at, device="cpu", **options)


@pytest.fixture(scope="module")
def wanted(sdxl_kin):
    return run(diffusers, sdxl_kin, add_watermarker=False)


def errors(found, wanted):
    return {name: error(found[name], wanted[name]) for name in found}


@pytest.mark.parametrize(
    ("count", "options"),
    [(1, {}), slow(2, {"replay": True}), (2, {"no_split_batch": True, "replay": True})],
    ids=["one rank", "split guidance", "bands"],
)
def test_only_the_import_changes(count, options, sdxl_kin, wanted):
    for found in run_ranks(count, run_ours, sdxl_kin, options):
        assert {name: wrong for name, wrong in errors(found, wanted).items() if wrong > 3e-5} == {}
    drawn = [wanted[f"loras {i}"] for i in range(6)]
    assert min(error(a, b) for i, a in enumerate(drawn) for b in drawn[:i]) > 1e-4  # or they would prove nothing


def many_steps(load, at):
    steps = dict(num_inference_steps=16, **SIZE)
    canny = diffusers.ControlNetModel.from_pretrained(at / "canny")
    yield load("ControlNet", at / "sdxl", controlnet=[canny, canny])("cat", image=[EDGES, PHOTO], **job(**steps)).images
    for model in ("sdxl", "inpainting"):
        yield load("Inpaint", at / model)("cat", image=PHOTO, mask_image=MASK, **job(**steps)).images
    yield load("Img2Img", at / "refiner")("cat", image=EDGES, strength=0.9, **job(num_inference_steps=16)).images
    pipe = load("", at / "sdxl")
    pipe.scheduler = diffusers.HeunDiscreteScheduler.from_config(pipe.scheduler.config)
    yield pipe("cat", **SIZE, **job(num_inference_steps=9)).images


def stale_runs(at):
    with ranks.launch("cpu"):
        ours = functools.partial(run, common.sdxl, at, scripts=[many_steps], device="cpu", no_split_batch=True)
        return ours(), ours(replay=True), ours(replay=True, compress_kv=True)


@pytest.mark.slow
def test_stale_bands_stay_close_and_replay(sdxl_kin):
    wanted = run(diffusers, sdxl_kin, scripts=[many_steps], add_watermarker=False)
    eager, replayed, compressed = run_ranks(2, stale_runs, sdxl_kin)[0]
    for name, wrong in errors(eager, wanted).items():
        assert 1e-5 < wrong < 0.02 and np.array_equal(eager[name], replayed[name]), name
        assert 0 < error(compressed[name], eager[name]) < wrong / 4, name


def graphs_around_a_request(at):
    canny = diffusers.ControlNetModel.from_pretrained(at / "canny")
    with common.sdxl.SDXLPipeline.from_pretrained(at / "sdxl", controlnet=canny, split_batch=False) as pipe:
        captured = []
        pipe.capture = lambda function: captured.append(1) or capture(function)
        pipe.prepare(128, 40)
        before = len(captured)
        pipe("cat", control_image=EDGES, num_inference_steps=9, output_type="latent")
        return before, len(captured)


def test_prepare_captures_all_that_a_request_needs(sdxl_kin):
    assert run_ranks(2, graphs_around_a_request, sdxl_kin) == [(2, 2)] * 2


def test_pipelines_share_their_weights_and_change_precision(sdxl_kin):
    found = []
    for library in (diffusers, common.sdxl):
        with ranks.launch("cpu"):
            first = library.AutoPipelineForText2Image.from_pretrained(sdxl_kin / "sdxl", add_watermarker=False)
            second = library.AutoPipelineForImage2Image.from_pipe(first)
            first.load_lora_weights(sdxl_kin / "ink.safetensors")
            found.append(second("cat", image=EDGES, strength=1, **job()).images)
    assert error(*found) < 1e-5 and second.unet is first.unet
    first.unload_lora_weights()
    first.to("cpu", torch.bfloat16).load_lora_weights(sdxl_kin / "ink.safetensors")
    attention = first.unet.mid_block.attentions[0].transformer_blocks[0].attn1
    assert attention.qkv.dtype == torch.bfloat16 and torch.equal(attention.qkv[64:], attention.to_v.weight)
    first.unet = torch.compile(first.unet)
    assert first.options.compile and first.unet is second.unet


def test_a_pipeline_made_from_another_has_its_own_task_and_scheduler(sdxl_kin):
    found, canny = [], diffusers.ControlNetModel.from_pretrained(sdxl_kin / "canny")
    for library in (diffusers, common.sdxl):
        with ranks.launch("cpu"):
            first = library.StableDiffusionXLControlNetPipeline.from_pretrained(sdxl_kin / "sdxl", controlnet=canny)
            second = library.StableDiffusionXLImg2ImgPipeline.from_pipe(first)
            second.scheduler = diffusers.DDIMScheduler.from_config(first.scheduler.config)
            found.append(second.vae.decode(second("cat", image=EDGES, strength=0.5, **job())["images"])[0].detach())
            assert isinstance(first.scheduler, diffusers.EulerDiscreteScheduler)
    assert error(*found) < 1e-5


def test_a_controlnet_can_be_taken_away_and_weights_are_checked(sdxl_kin):
    load = functools.partial(common.sdxl.DiffusionPipeline.from_pretrained, sdxl_kin / "sdxl", device="cpu")
    with load() as plain, load() as pipe:
        pipe.controlnet = diffusers.ControlNetModel.from_pretrained(sdxl_kin / "canny")
        pipe("cat", control_image=EDGES, **job(), **SIZE)
        pipe.controlnet = None
        assert torch.equal(*(each("cat", **job(), **SIZE).images for each in (pipe, plain)))
        pipe.load_lora_weights(sdxl_kin / "ink.safetensors", "ink")
        for names, weights in ((["ink", "ink"], 1), ("ink", float("nan")), ("ink", {"unet": float("inf")})):
            with pytest.raises(UserError, match=r"named twice|as many numbers"):
                pipe.set_adapters(names, weights)


def test_what_is_not_supported_is_named(sdxl, capsys):
    load = functools.partial(common.sdxl.DiffusionPipeline.from_pretrained, sdxl, device="cpu")
    with load() as pipe:
        pipe.enable_model_cpu_offload()
        assert "enable_model_cpu_offload is not applied" in capsys.readouterr().err
        conv = pipe.unet.conv_in
        for attempt, cause in [
            (lambda: load(distri_config=SimpleNamespace()), "distri_config"),
            (lambda: load(steps=3), "give steps to the call"),
            (lambda: pipe("a", ip_adapter_image=PHOTO), "not supported: ip_adapter_image"),
            (lambda: pipe("a", cross_attention_kwargs={"gligen": 1}), "only 'scale'"),
            (lambda: pipe(["a", "b"], negative_prompt=["c"]), "1 texts for 2 prompts"),
            (lambda: pipe("a", latents=torch.ones(1, 4, 8, 8), height=32), "latents must be"),
            (lambda: pipe("a", control_image=PHOTO), "for each --controlnet"),
            (lambda: pipe.to("cuda"), "device='cuda'"),
            (lambda: pipe.load_ip_adapter("x"), "does not support load_ip_adapter"),
            (lambda: pipe.unet.set_attn_processor(AttnAddedKVProcessor()) or pipe("a"), "processor of your own"),
            (
                lambda: (
                    pipe.unet.set_attn_processor(AttnProcessor())
                    or setattr(conv, "padding_mode", "circular")
                    or pipe("a")
                ),
                "padding",
            ),
            (
                lambda: setattr(conv, "padding_mode", "zeros") or pipe.stock.enable_freeu(1, 1, 1, 1) or pipe("a"),
                "FreeU",
            ),
        ]:
            with pytest.raises((UserError, AttributeError), match=cause):
                attempt()
