"""sample_sdxl.py's flags for few steps, ControlNets, masks, the refiner and two passes, against diffusers."""

import shutil

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file

import sample_sdxl
from common.sdxl.bands import quantise, restore
from common.sdxl.pipeline import SDXLPipeline
from testbed import sdxl_counts
from testbed.local_ranks import run_ranks
from tests.helpers import call, error, picture, pngs, refusal, seeded


def sample(flags):
    call(sample_sdxl, f"--prompt cat --device cpu {flags}")


def stock(kind, path, **parts):
    return getattr(diffusers, f"StableDiffusionXL{kind}Pipeline").from_pretrained(path, add_watermarker=False, **parts)


def assert_same(folder, wanted):
    assert np.abs(pngs(folder)[0] - np.asarray(wanted.images[0])).max() <= 1


def test_few_steps_are_exact_in_bands(sdxl, tmp_path):
    pipe, size = stock("", sdxl), dict(height=64, width=40, guidance_scale=0)
    job = f"--model {sdxl} --height 64 --width 40 --guidance 0 --out {tmp_path}"
    run_ranks(2, sample, f"{job}/lightning --steps 8 --spacing trailing")
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, timestep_spacing="trailing")
    assert_same(tmp_path / "lightning", pipe("cat", num_inference_steps=8, generator=seeded(), **size))
    sample(f"{job}/dmd --scheduler lcm --timesteps 999,499,259")
    pipe.scheduler = diffusers.LCMScheduler.from_config(pipe.scheduler.config)
    assert_same(tmp_path / "dmd", pipe("cat", timesteps=[999, 499, 259], generator=seeded(), **size))


def test_two_controlnets_and_the_refiner(sdxl_kin, tmp_path):
    controls = [picture(seed, 64, 40) for seed in range(2)]
    for i, control in enumerate(controls):
        control.save(tmp_path / f"{i}.png")
    flags = f"--model {sdxl_kin}/sdxl --steps 6 --clip-skip 1 --out {tmp_path}/out"
    flags += f" --controlnet {sdxl_kin}/canny:0.5 --controlnet {sdxl_kin}/small/diffusion_pytorch_model.safetensors"
    flags += f" --control-image {tmp_path}/0.png --control-image {tmp_path}/1.png"
    sample(f"{flags} --refiner {sdxl_kin}/refiner --refine-at 0.6")
    nets = [diffusers.ControlNetModel.from_pretrained(sdxl_kin / name) for name in ("canny", "small")]
    job = dict(image=controls, controlnet_conditioning_scale=[0.5, 1.0], clip_skip=1, output_type="latent")
    base = stock("ControlNet", sdxl_kin / "sdxl", controlnet=nets)
    latents = base("cat", num_inference_steps=6, denoising_end=0.6, generator=seeded(), **job).images
    refiner = stock("Img2Img", sdxl_kin / "refiner")
    assert_same(
        tmp_path / "out", refiner("cat", image=latents, num_inference_steps=6, denoising_start=0.6, clip_skip=1)
    )


@pytest.mark.parametrize(
    "extra", ["", "--forecast 0.4", "--refiner {}/refiner --refine-at 0.5", "--model {}/inpainting"]
)
def test_a_mask_keeps_the_users_pixels(extra, sdxl_kin, tmp_path):
    (photo := picture(0, 64, 48)).save(tmp_path / "a.png")
    mask = Image.new("L", photo.size)
    mask.paste(255, (8, 16, 32, 40))
    mask.save(tmp_path / "mask.png")
    flags = f"--model {sdxl_kin}/sdxl --steps 6 --init-image {tmp_path}/a.png --mask {tmp_path}/mask.png"
    sample(f"{flags} {extra.format(sdxl_kin)} --out {tmp_path}/out")
    found, inside = pngs(tmp_path / "out")[0], np.asarray(mask) > 0
    assert np.array_equal(found[~inside], np.asarray(photo)[~inside])
    assert np.abs(found - np.asarray(photo))[inside].mean() > 10
    if not extra:
        pipe = stock("Inpaint", sdxl_kin / "sdxl")
        start = pipe.vae.encode(pipe.image_processor.preprocess(photo)).latent_dist.mean.detach() * 0.13025
        job = dict(strength=1.0, guidance_scale=5, num_inference_steps=6, height=64, width=48, generator=seeded())
        wanted = pipe("cat", image=start, mask_image=mask, **job).images[0]
        assert np.abs(found - np.asarray(wanted))[inside].max() <= 1


def test_two_passes_with_their_own_size_and_steps(sdxl, tmp_path):
    flags = "--height 96 --width 64 --steps 4 --two-pass --first-pass-size 32x48 --second-pass-steps 3 --strength 0.3"
    sample(f"--model {sdxl} {flags} --out {tmp_path}")
    generator, pipe = seeded(), stock("Img2Img", sdxl)
    first = stock("", sdxl)("cat", height=48, width=32, num_inference_steps=4, generator=generator, output_type="pt")
    enlarged = F.interpolate(first.images * 2 - 1, (96, 64), mode="bicubic", antialias=True).clamp(-1, 1)
    start = pipe.vae.encode(enlarged).latent_dist.mean.detach() * 0.13025
    assert_same(tmp_path, pipe("cat", image=start, strength=0.3, num_inference_steps=11, generator=generator))
    assert pipe.num_timesteps == 3


def test_cached_steps_keep_the_controlnets_outermost_residual(sdxl_kin):
    net, control = diffusers.ControlNetModel.from_pretrained(sdxl_kin / "canny"), picture(0, 64, 40)
    pipe, kept = stock("ControlNet", sdxl_kin / "sdxl", controlnet=net), []

    def reuse(_, args):
        kept.append(args[0][:, :16] if len(kept) % 2 == 0 else kept[-1])
        return torch.cat([kept[-1], args[0][:, 16:]], 1), *args[1:]

    pipe.unet.up_blocks[-1].resnets[-1].register_forward_pre_hook(reuse)
    job = dict(num_inference_steps=4, output_type="latent")
    with SDXLPipeline.from_pretrained(sdxl_kin / "sdxl", controlnet=sdxl_kin / "canny", cache_interval=2) as ours:
        found = ours("cat", control_image=control, **job).latents
    assert error(found.cpu(), pipe("cat", image=control, generator=seeded(), **job).images) < 1e-4


def test_four_bits_miss_at_most_half_a_level():
    x = torch.randn(5, 2, 192, generator=seeded()) * torch.tensor([0, 1e-3, 1, 50, 3e4]).view(-1, 1, 1) / 4
    for values in (x, x.half(), x[..., :24]):
        codes, scales = quantise(values)
        assert codes.nbytes == values.numel() // 2
        assert ((restore(codes, scales) - values).abs().amax(-1) <= values.abs().amax(-1) / 13.5).all()


@pytest.mark.slow
def test_compressed_bands_receive_under_a_third_at_3840_px():
    plain, compressed = (sdxl_counts.count(3840, 8, {"compress_kv": on}, stale=True) for on in (False, True))
    assert 4400 < plain["received_mb"] < 4500 and compressed["received_mb"] < plain["received_mb"] / 3


def test_refusals(sdxl_kin, tmp_path, capsys):
    picture(0, 32, 32).save(photo := tmp_path / "a.png")
    union = shutil.copytree(sdxl_kin / "canny", tmp_path / "union") / "diffusion_pytorch_model.safetensors"
    save_file({k: v.clone() for k, v in load_file(union).items()} | {"task_embedding": torch.ones(6, 16)}, union)
    for flags, cause in {
        f"--controlnet {sdxl_kin}/canny": "for each --controlnet",
        f"--controlnet {union} --control-image {photo}": "Union",
        f"--controlnet {union.parent} --control-image {photo}": "task_embedding",
        f"--controlnet {sdxl_kin}/canny --control-image {photo} --model {sdxl_kin}/refiner": "made for SDXL",
        f"--model {sdxl_kin}/inpainting": "give it --init-image and --mask",
        f"--mask {photo}": "needs --init-image",
        "--timesteps 499,999": "must fall",
        "--timesteps 1000": "below 1000",
        "--timesteps fast": "whole numbers",
        "--timesteps 999 --scheduler ddim": "takes no timesteps",
        "--scheduler lcm --steps 60": "can't take these steps",
        "--scheduler lcm --spacing trailing": "no --spacing",
        "--scheduler tcd --spacing trailing": "no --spacing",
        "--clip-skip 2": "between 0 and 1",
        "--first-pass-size 32x32": "need --two-pass",
        "--compress-kv --sync exact": "for stale bands",
        f"--refiner {sdxl_kin}/refiner --refine-at 1": "must rise",
    }.items():
        job = f"--model {sdxl_kin}/sdxl --steps 2 --out {tmp_path}/out {flags}"
        assert cause in refusal(capsys, sample, job), flags
