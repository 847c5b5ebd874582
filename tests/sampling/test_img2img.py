"""--init-image, --strength and --mask for the DiT, against diffusers' classes in its FLUX pipelines' loop."""

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxInpaintPipeline
from PIL import Image

import sample_dit
from common.sampling import load_pipeline
from common.sampling.img2img import latent_mask
from testbed.flows import dit_flow
from tests.helpers import call, error, picture, pngs, refusal, seeded


def box_mask(height=32, width=48):
    mask = Image.new("L", (width, height))
    mask.paste(255, (width // 6, 0, width // 2, height // 2))
    return mask


@pytest.mark.parametrize(("strength", "masked"), [(0.5, False), (0.8, True), (1.0, True)])
@torch.no_grad()
def test_redrawing_equals_diffusers_loop(strength, masked, joyai, upstream):
    photo, ours = picture(0, 32, 48), load_pipeline(joyai)
    vae = upstream.vae
    pixels = torch.tensor(np.array(photo)).permute(2, 0, 1)[None, :, None] / 127.5 - 1
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    clean = (vae.encode(pixels).latent_dist.mean - mean) / std
    noise = torch.randn(clean.shape, generator=seeded(3))
    mask = torch.tensor(np.array(box_mask()))[::8, ::8] / 255 if masked else 1

    holder = type("Holder", (), {"scheduler": FlowMatchEulerDiscreteScheduler(shift=4.0)})
    scheduler = holder.scheduler
    scheduler.set_timesteps(sigmas=np.linspace(1, 0, 8)[:-1])
    timesteps, _ = FluxInpaintPipeline.get_timesteps(holder, 7, strength, "cpu")
    text = upstream.encode_prompt("a cat")[0]
    x = scheduler.scale_noise(clean, timesteps[:1], noise)
    for i, t in enumerate(timesteps):
        x = scheduler.step(upstream.transformer(x, t[None], text)[0], t, x).prev_sample
        kept = scheduler.scale_noise(clean, timesteps[i + 1 : i + 2], noise) if i + 1 < len(timesteps) else clean
        x = (1 - mask) * kept + mask * x
    job = dict(steps=7, guidance=1, init_image=photo, strength=strength, mask=box_mask() if masked else None)
    assert error(ours.denoise(["a cat"], [3], **job), x) < 1e-5
    if masked:
        for shortcut in ({"solver": "multistep"}, {"forecast": 0.5}):
            assert error(ours.denoise(["a cat"], [3], **job, **shortcut) * (1 - mask), clean * (1 - mask)) < 1e-5


def test_a_latent_cell_is_redrawn_if_any_of_its_pixels_is():
    mask = Image.new("L", (24, 16))
    mask.putpixel((9, 15), 255)
    assert latent_mask(mask, (16, 24), 8).flatten().tolist() == [False, False, False, False, True, False]


def test_every_solver_starts_from_the_same_noise_level():
    for shift in (None, 7.0):
        flow = dit_flow(shift=shift, least_shift=5)
        euler, multistep = (flow.schedule(10, (1, 64, 64), solver, 0.5) for solver in ("euler", "multistep"))
        assert len(euler) == len(multistep) == 6 and euler[0] == pytest.approx(multistep[0]) and multistep[-1] == 0


def test_the_command_keeps_the_users_pixels_outside_the_mask(trained, tmp_path, capsys):
    (photo := picture(0, 30, 50)).save(tmp_path / "a.png")  # no multiple of the VAE's 8
    box_mask(60, 100).convert("1").save(tmp_path / "large.png")
    holes = Image.new("RGBA", photo.size, "black")
    holes.putalpha(box_mask(30, 50).point(lambda value: 255 - value))
    holes.save(tmp_path / "holes.png")
    job = f"--model {trained} --prompt cat --steps 3 --init-image {tmp_path}/a.png"
    for name in ("large", "holes"):
        call(sample_dit, f"{job} --mask {tmp_path}/{name}.png --out {tmp_path}/{name}")
        change = np.abs(pngs(tmp_path / name)[0] - np.asarray(photo))
        assert change[18:].max() == change[:, 28:].max() == 0 and change[:14, 10:24].mean() > 10
    call(sample_dit, f"{job} --mask {tmp_path}/holes.png --frames 3 --out {tmp_path}/clip")
    assert (tmp_path / "clip/00000.mp4").exists()

    Image.new("LA", photo.size).save(tmp_path / "clear.png")
    call(sample_dit, f"{job} --mask {tmp_path}/clear.png --out {tmp_path}/clear")
    assert "nothing is kept" in capsys.readouterr().err
    call(sample_dit, f"--model {trained} --prompt cat --steps 1 --strength 0.5 --out {tmp_path}/idle")
    assert "--strength is not applied" in capsys.readouterr().err
    box_mask(50, 30).save(tmp_path / "turned.png")
    for flags, cause in {
        f"{job} --mask {tmp_path}/turned.png": "of the picture's shape",
        f"{job} --mask {tmp_path}/absent.png": "--mask: cannot use",
        f"{job} --strength 0": "above 0",
        f"--model {trained} --prompt cat --mask {tmp_path}/holes.png": "needs --init-image",
    }.items():
        assert cause in refusal(capsys, call, sample_dit, f"{flags} --out {tmp_path}/bad")
