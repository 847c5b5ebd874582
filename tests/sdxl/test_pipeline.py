"""SDXL in bands, against the stock pipeline and the distrifuser package."""

import shutil

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file

import sample_sdxl
from common.defaults import SCHEDULERS
from common.pixels import psnr
from common.runtime import ranks
from common.sdxl.pipeline import SDXLPipeline
from testbed import models
from testbed.local_ranks import run_ranks
from testbed.peer import distrifuser
from testbed.recorder import capture
from tests.helpers import call, error, picture, pngs, refusal, seeded, slow

JOB = dict(height=168, width=72, num_inference_steps=5)  # a latent of 21 x 9


def stock(model, kind=diffusers.StableDiffusionXLPipeline):
    pipe = kind.from_pretrained(model, add_watermarker=False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def expected(pipe, prompt="a cat", **job):
    return pipe(prompt, **{"generator": seeded(), "output_type": "latent"} | JOB | job).images


def draw(model, cases):
    """The latents for each (options, job)."""
    results = []
    with ranks.launch("cpu"):
        for options, job in cases:
            with SDXLPipeline.from_pretrained(model, device="cpu", **options) as pipe:
                results.append(pipe(**{"prompt": "a cat", "output_type": "latent"} | JOB | job).latents)
    return results


def sample(flags):
    call(sample_sdxl, flags)


def exact_cases(model):
    with SDXLPipeline.from_pretrained(model, device="cpu", sync="exact") as pipe:
        guided = pipe("a cat", output_type="latent", **JOB).latents
        return guided, pipe("a cat", guidance_scale=1, output_type="latent", **JOB).latents, pipe.decode(guided)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 6])
def test_exact_bands_and_their_decode_equal_diffusers(count, sdxl):
    pipe, results = stock(sdxl), run_ranks(count, exact_cases, sdxl)
    guided, unguided, pixels = results[0]
    assert error(guided, expected(pipe)) < 1e-5 and error(unguided, expected(pipe, guidance_scale=1)) < 1e-5
    assert error(pixels, pipe.vae.decode(torch.from_numpy(guided) / 0.13025)[0].detach().clamp(-1, 1)) < 1e-5
    assert all(np.array_equal(a, b) for other in results[1:] for a, b in zip(results[0], other))


@pytest.mark.slow
def test_schedulers_batches_and_negative_prompts_equal_diffusers(sdxl):
    choices = [(name, False) for name in SCHEDULERS] + [("euler", True), ("dpmpp_2m", True)]
    job = dict(prompt=["a cat", "a dog"], negative_prompt="red", height=64, width=40)
    cases = [(dict(scheduler=name, karras=karras, sync="exact", split_batch=False), job) for name, karras in choices]
    first, second = run_ranks(2, draw, sdxl, cases)
    for (name, karras), found, other in zip(choices, first, second):
        pipe, (kind, settings) = stock(sdxl), SCHEDULERS[name]
        pipe.scheduler = getattr(diffusers, kind).from_config(
            pipe.scheduler.config, **settings, **({"use_karras_sigmas": True} if karras else {})
        )
        wanted = expected(pipe, **job | {"negative_prompt": ["red"] * 2}, generator=[seeded(0), seeded(1)])
        assert error(found, wanted) < 1e-5 and np.array_equal(found, other), name


def stale_beside_the_peer(model, split, scheduler):
    job, options = (dict(height=128, width=128, num_inference_steps=16), {"split_batch": split, "scheduler": scheduler})
    pipe = stock(model)
    pipe.scheduler = getattr(diffusers, SCHEDULERS[scheduler][0]).from_config(pipe.scheduler.config)
    wanted = expected(pipe, **job)
    with ranks.launch("cpu"):
        peer = distrifuser(pipe, 128, 128, "corrected_async_gn", split)
        theirs = peer("a cat", num_inference_steps=16, generator=seeded(), output_type="latent").images
        pipe.unet.comm_manager.clear()
        ours, never_stale = draw(model, [(options, job), (options | {"warmup_steps": 15}, job)])
    return [error(x, wanted) for x in (ours, theirs, never_stale)]


@pytest.mark.parametrize(("count", "scheduler"), [(2, "euler"), slow(2, "euler_a"), slow(4, "dpmpp_2m")])
def test_stale_error_is_no_larger_than_distrifusers(count, scheduler, sdxl):
    ours, theirs, never_stale = run_ranks(count, stale_beside_the_peer, sdxl, count == 4, scheduler)[0]
    assert never_stale < 1e-5 < ours <= theirs


def test_few_steps_make_bands_exact_unless_asked(sdxl):
    modes = [({}, 8), ({}, 9), ({"sync": "stale"}, 8)]
    cases = [(options | {"split_batch": False}, {"num_inference_steps": steps}) for options, steps in modes]
    found = run_ranks(2, draw, sdxl, cases)[0]
    exact = [error(x, expected(stock(sdxl), **job)) < 1e-5 for x, (_, job) in zip(found, cases)]
    assert exact == [True, False, False]


def test_naive_bands_equal_the_unet_on_each_crop(sdxl):
    schemes = {"row": [2], "col": [3], "alternate": [2, 3]}
    cases = [(dict(parallelism="naive_patch", split_scheme=s, split_batch=False), {}) for s in schemes]
    for axes, found in zip(schemes.values(), run_ranks(2, draw, sdxl, cases)[0]):
        pipe, turns = stock(sdxl), iter(axes * 5)

        def on_crops(x, *args, whole=pipe.unet.forward, turns=turns, **kwargs):
            axis = next(turns)
            return (
                torch.cat(
                    [whole(crop, *args, **kwargs)[0] for crop in x.split({2: [12, 9], 3: [4, 5]}[axis], axis)], axis
                ),
            )

        pipe.unet.forward = on_crops
        assert error(found, expected(pipe)) < 1e-5


def replay_beside_eager(model, cases):
    results = []
    with ranks.launch("cpu"):
        for options in cases:
            options |= dict(device="cpu", scheduler="euler", karras=True, warmup_steps=2, split_batch=False)
            job = dict(height=72, width=40, num_inference_steps=9, output_type="latent")
            with (
                SDXLPipeline.from_pretrained(model, **options) as eager,
                SDXLPipeline.from_pretrained(model, **options) as pipe,
            ):
                pipe.capture = capture
                pipe("a dog", seed=3, **job)
                second = pipe("a cat", **job).latents
                results.append(
                    (
                        torch.equal(second, eager("a cat", **job).latents),
                        [len(d.model.graphs) for d in pipe._denoisers.values()],
                    )
                )
    return results


def test_replay_equals_eager_and_a_second_prompt_inherits_nothing(sdxl, linfusion):
    naive = {"parallelism": "naive_patch", "split_scheme": "alternate", "cache_interval": 2}
    cases = [{}, {"sync": "exact"}, {"linfusion": str(linfusion), "cache_interval": 2}, naive]
    for results in run_ranks(2, replay_beside_eager, sdxl, cases):
        assert results == [(True, [2]), (True, [1]), (True, [4]), (True, [4])]


def test_cached_steps_reuse_the_deep_features(sdxl):
    pipe, kept = stock(sdxl), []

    def reuse(_, args):
        x, width = args[0], pipe.unet.config.block_out_channels[0]
        kept.append(x[:, :width] if len(kept) % 3 == 0 else kept[-1])
        return torch.cat([kept[-1], x[:, width:]], 1), *args[1:]

    pipe.unet.up_blocks[-1].resnets[-1].register_forward_pre_hook(reuse)
    found = run_ranks(3, draw, sdxl, [({"cache_interval": 3, "sync": "exact"}, {})])[0][0]
    assert error(found, expected(pipe)) < 1e-5 < error(found, expected(stock(sdxl)))


def test_linfusion_in_uneven_bands_equals_one_device(sdxl, linfusion):
    options = {"linfusion": str(linfusion)}
    alone, plain = draw(sdxl, [(options, {}), ({}, {})])
    modes = [{"sync": "exact"}, {"warmup_steps": 1}, {"parallelism": "naive_patch"}]
    exact, stale, naive = (error(x, alone) for x in run_ranks(3, draw, sdxl, [(options | m, {}) for m in modes])[0])
    assert exact < 1e-5 < stale < naive and error(plain, alone) > 1e-3


def test_init_image_and_two_pass_equal_diffusers_img2img(sdxl):
    refiner = stock(sdxl, diffusers.StableDiffusionXLImg2ImgPipeline)

    def refine(pixels, generator):
        start = refiner.vae.encode(pixels).latent_dist.mode().detach() * 0.13025
        return refiner(
            "a cat", image=start, strength=0.6, num_inference_steps=5, generator=generator, output_type="latent"
        ).images

    image, big = picture(0, 168, 72), dict(height=256, width=256, two_pass=True)
    redrawn, enlarged = draw(sdxl, [({}, dict(image=image, strength=0.6)), ({}, big | {"strength": 0.6})])
    assert error(redrawn, refine(torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1, seeded())) < 1e-5
    first = expected(stock(sdxl), height=128, width=128, output_type="pt", generator=(generator := seeded())) * 2 - 1
    assert (
        error(enlarged, refine(F.interpolate(first, 256, mode="bicubic", antialias=True).clamp(-1, 1), generator))
        < 1e-4
    )


def test_large_pictures_decode_in_tiles(sdxl):
    with SDXLPipeline.from_pretrained(sdxl, device="cpu") as pipe:
        z, seen = torch.randn(1, 4, 40, 27, generator=seeded()) * 0.13, []
        whole, pipe.tile_above = pipe.decode(z), 128 * 128
        pipe.stock.vae.decoder.register_forward_pre_hook(lambda _, args: seen.append(max(args[0].shape[2:])))
        tiled = pipe.decode(z)
    assert tiled.shape == whole.shape and max(seen) == 16 and psnr(tiled, whole) > 15


def test_command_line_pictures_depend_on_neither_batch_nor_ranks(sdxl, vae, tmp_path):
    long = "x" * 80  # a token for each letter
    (tmp_path / "p.txt").write_text(f"a cat\n{long} cat\n{long} dog\n")
    flags = f"--model {sdxl} --vae {vae} --prompts {tmp_path}/p.txt --per-prompt 2 --steps 3"
    flags += f" --height 64 --width 40 --out {tmp_path}"
    sample(f"{flags}/one")
    run_ranks(2, sample, f"{flags}/two --batch 3 --device cpu")
    assert (
        pngs(tmp_path / "one").shape == (6, 64, 40, 3)
        and np.abs(pngs(tmp_path / "one") - pngs(tmp_path / "two")).max() <= 1
    )
    assert Image.open(tmp_path / "two/00005.png").info["prompt"] == f"{long} dog"
    cat, dog = draw(sdxl, [({}, {"prompt": f"{long} {animal}"}) for animal in ("cat", "dog")])
    assert error(cat, dog) > 1e-4


def test_refusals(sdxl, tmp_path, capsys):
    for part in ("unet", "vae"):
        file = shutil.copytree(sdxl, tmp_path / part) / part / "diffusion_pytorch_model.safetensors"
        save_file({k: v * torch.nan if "conv_out.bias" in k else v.clone() for k, v in load_file(file).items()}, file)
    models.sdxl_vae("tiny", latent_channels=16).save_pretrained(tmp_path / "flux")
    for flags, cause in {
        f"--model {tmp_path}/unet": "UNet gave NaN",
        f"--model {tmp_path}/vae": "picture holds NaN",
        "--model nobody/nothing": "'nobody/nothing' is neither a local path",
        "--linfusion": "Yuanshi/LinFusion-XL",
        "--steps 1000": "between 1 and 999",
        f"--vae {tmp_path}/flux": "4 latent channels",
        "--height 100": "multiples of 8",
        "--scheduler ddim --karras": "no Karras",
        "--two-pass": "--two-pass needs",
        "--split-scheme col": "naive_patch",
        f"--init-image {sdxl}/model_index.json": "--init-image",
        "--lora a.safetensors:big": "scale",
        f"--prompt {'x' * 601}": "shorten it to 600",
    }.items():
        assert cause in refusal(capsys, sample, f"--model {sdxl} --prompt a --steps 2 --out {tmp_path}/out {flags}")
    assert not list(tmp_path.glob("out/*"))
    with pytest.raises(RuntimeError, match="at most 2 bands, not 3"):
        run_ranks(3, draw, sdxl, [({}, {"height": 64})])
