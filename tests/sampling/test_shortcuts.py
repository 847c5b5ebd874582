"""The multistep solver, forecasts and the guidance interval, against exact flows and diffusers."""

import math

import diffusers
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sample_dit
import sample_sdxl
from common.runtime import ranks
from common.sampling.shortcuts import Shortcuts
from common.sampling.solvers import evaluated_steps, follow_scheduler, forecast_euler, forecast_scheduler, multistep
from common.sdxl.pipeline import SDXLPipeline
from common.sdxl.schedules import choose_scheduler
from testbed import models
from testbed.flows import dit_flow
from testbed.local_ranks import run_ranks
from testbed.recorder import capture
from tests.helpers import call, dit_inputs, error, pngs, refusal, sample_with, seeded

NOISE = torch.randn(64, 1, 1, 2, 2, generator=seeded(), dtype=torch.float64)
MEAN, SPREAD = 0.5, 0.4  # of Gaussian "pictures", whose flow ends at MEAN + SPREAD * noise


def ideal_velocity(x, timestep, *_):
    s = timestep.view(-1, 1, 1, 1, 1) / 1000
    return (s - (1 - s) * SPREAD**2) / (s**2 + (1 - s) ** 2 * SPREAD**2) * (x - (1 - s) * MEAN) - MEAN


def test_multistep_is_of_third_order():
    def solve(steps):
        return multistep(lambda x, *_: x, torch.tensor(1.0, dtype=torch.float64), np.linspace(0.9, 0.1, steps + 1))

    errors = [abs(float(solve(steps)) - math.exp(-0.8)) for steps in (160, 320)]
    assert errors[0] / errors[1] == pytest.approx(8, rel=0.15)


@pytest.mark.parametrize("steps", [4, 5, 6, 8, 10, 15])
def test_multistep_is_no_worse_than_euler_on_a_model_that_has_memorised(steps):
    """It predicts its prompt's picture, blended with a share of the noise that it has not learned to remove."""
    pictures, text = torch.randn(64, 1, 1, 2, 2, generator=seeded(1), dtype=torch.float64), torch.zeros(64)

    def model(x, timestep, *_):
        sigma = timestep.view(-1, 1, 1, 1, 1) / 1000
        return pictures * (1 + 0.5 * sigma**2) + 0.2 * (1 - sigma) * torch.tanh(x - (1 - sigma) * pictures)

    def run(steps, solver):
        flow = dit_flow("clean", least_shift=5)
        return sample_with(flow, model, NOISE, text, text, steps, 1, shortcuts=Shortcuts(solver))

    converged = run(1000, "euler")
    assert error(run(steps, "multistep"), converged) <= error(run(steps, "euler"), converged)


@pytest.mark.parametrize("guidance", [1, 4, 7])
@pytest.mark.parametrize("steps", [4, 5, 7, 8, 10, 15])
def test_multistep_is_no_worse_than_euler_on_a_guided_mixture(steps, guidance):
    """The exact flow to four Gaussians, of which a prompt picks one."""
    means = 0.7 * torch.randn(4, 64, generator=seeded(), dtype=torch.float64)
    noise = torch.randn(32, 4, 1, 4, 4, generator=seeded(1), dtype=torch.float64)
    picked = torch.where(torch.arange(4) == torch.arange(32)[:, None] % 4, 0.0, -1e30)

    def model(x, timestep, prior, _):
        sigma = float(timestep[0]) / 1000
        variance, away = (0.3 * (1 - sigma)) ** 2 + sigma**2, x.flatten(1)[:, None] - (1 - sigma) * means
        chances = (prior - away.square().sum(-1) / 2 / variance).softmax(1)
        return (chances[..., None] * (means + (1 - sigma) * 0.09 / variance * away)).sum(1).view_as(x)

    def run(steps, solver):
        job = (model, noise, picked, 0 * picked, steps, guidance)
        return sample_with(dit_flow("clean", shift=3), *job, shortcuts=Shortcuts(solver))

    converged = run(400, "euler")
    assert error(run(steps, "multistep"), converged) <= error(run(steps, "euler"), converged)


def test_a_third_of_the_evaluations_do_as_well_on_an_exact_flow():
    def run(steps, **shortcuts):
        calls = []
        model = lambda *inputs: calls.append(1) or ideal_velocity(*inputs)  # noqa: E731
        text = torch.zeros(len(NOISE))
        return sample_with(dit_flow(), model, NOISE, text, text, steps, 1, shortcuts=Shortcuts(**shortcuts)), len(calls)

    exact, (default, _), (fewer, _) = MEAN + SPREAD * NOISE, run(30), run(10)
    (solved, solver_calls), (forecast, forecast_calls) = run(10, solver="multistep"), run(30, forecast=2 / 3)
    assert solver_calls == forecast_calls == 10
    assert error(solved, exact) < error(default, exact) < error(fewer, exact) / 2
    assert error(forecast, default) < error(fewer, default) / 4


def test_a_forecast_crosses_each_gap_on_a_line_and_again_on_a_parabola():
    seen = []

    def velocity(x, sigma, step):
        seen.append(x)
        return float(step**2)

    # Steps of -1. Step 2 is 2 on the line through steps 0 and 1, and 4 on the parabola. Step 4 is on a line: 13.
    assert forecast_euler(velocity, 0.0, [5, 4, 3, 2, 1, 0], [0, 1, 3]) == pytest.approx(-(0 + 1 + 4 + 9 + 13))
    assert seen == pytest.approx([0, 0, -(0 + 1 + 2)])


@given(st.integers(1, 300), st.floats(0, 0.99), st.floats(0, 0.4), st.floats(0.6, 1))
def test_phases_hold_each_step_once(steps, share, start, stop):
    evaluated = evaluated_steps(steps, share)
    assert evaluated == sorted(set(evaluated)) and evaluated[0] == 0 and evaluated[-1] < steps
    assert len(evaluated) == min(steps, 3) or abs(len(evaluated) - steps * (1 - share)) <= 0.5
    if steps > 5:
        phases = Shortcuts(forecast=share, guidance_interval=(start, stop)).phases(steps, True)
        assert [i for phase in phases for i in phase.steps] == list(range(steps))
        assert {phase.steps[i] for phase in phases for i in phase.evaluated} >= set(evaluated)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize(("name", "karras"), [("euler", False), ("euler", True), ("ddim", False), ("unipc", True)])
def test_a_forecast_follows_any_scheduler_without_noise(name, karras, prediction):
    own = models.sdxl("tiny").scheduler
    own.register_to_config(prediction_type=prediction, _use_default_values=[])

    def ideal(z, timestep, _):
        signal = float(np.interp(float(timestep), np.arange(1000), own.alphas_cumprod))
        a, b = math.sqrt(signal), math.sqrt(1 - signal)
        noise = b * (z - a * MEAN) / (b**2 + a**2 * SPREAD**2)
        return noise if prediction == "epsilon" else (noise - b * z) / a

    def run(solver, option):
        scheduler = choose_scheduler(own, name, karras)
        scheduler.set_timesteps(30)
        return solver(ideal, NOISE[:, 0].float() * scheduler.init_noise_sigma, scheduler, scheduler.timesteps, option)

    whole = run(follow_scheduler, [None])
    assert error(run(forecast_scheduler, range(30)), whole) < 1e-5
    assert 1e-5 < error(run(forecast_scheduler, evaluated_steps(30, 0.6)), whole) < 0.03


def guided_at(step, steps, start, stop):
    guider = diffusers.guiders.ClassifierFreeGuidance(3, start=start, stop=stop)
    guider.set_state(step, steps, None)
    return guider.num_conditions == 2


def test_the_dit_is_guided_on_the_steps_that_diffusers_guides(dit):
    noise, _, text = dit_inputs()
    scheduler, x = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), noise
    scheduler.set_timesteps(sigmas=np.linspace(1, 0, 8)[:-1])
    for i, t in enumerate(scheduler.timesteps):
        without, with_text = dit(x, t.expand(2), -text), dit(x, t.expand(2), text)
        x = scheduler.step(without.lerp(with_text, 3 if guided_at(i, 7, 0.25, 0.8) else 1), t, x).prev_sample
    shortcuts = Shortcuts(guidance_interval="0.25:0.8")
    assert error(sample_with(dit_flow(shift=3.0), dit, noise, text, -text, 7, 3, shortcuts=shortcuts), x) < 1e-4


JOB = dict(height=64, width=40, num_inference_steps=7, guidance_scale=3, output_type="latent")


def draw_sdxl(model):
    interval = {"guidance_interval": (0.25, 0.8)}
    with ranks.launch("cpu"):
        with SDXLPipeline.from_pretrained(model, device="cpu", sync="exact") as pipe:
            pipe.capture = capture
            found = [pipe("a cat", **JOB | job).latents for job in (interval, interval | {"forecast": 0.4})]
            graphs = sum(len(denoiser.model.graphs) for denoiser in pipe._denoisers.values())
        stale = []
        for how in (capture, None):
            with SDXLPipeline.from_pretrained(model, device="cpu", warmup_steps=1) as pipe:
                pipe.capture = how
                stale.append(pipe("a cat", **JOB | interval | {"num_inference_steps": 20, "forecast": 0.4}).latents)
    return *found, graphs, torch.equal(*stale)


@pytest.mark.slow
def test_sdxl_on_an_interval_equals_diffusers_on_any_ranks_and_under_replay(sdxl):
    stock, steps = diffusers.StableDiffusionXLPipeline.from_pretrained(sdxl), iter(range(7))

    def unguide(module, inputs, output):
        return output if guided_at(next(steps), 7, 0.25, 0.8) else (output[0][[1, 1]],)

    stock.unet.register_forward_hook(unguide)
    wanted = stock("a cat", generator=seeded(), **JOB).images
    alone = draw_sdxl(sdxl)
    # Two ranks become bands where there is no guidance. Four would be too many, and stay as they are.
    for count, expected_graphs in ((2, 2), (4, 1)):
        for interval, forecast, graphs, replays in [alone] * (count == 2) + run_ranks(count, draw_sdxl, sdxl):
            assert error(interval, wanted) < 1e-5 and error(forecast, alone[1]) < 1e-5 < error(forecast, wanted)
            assert graphs == expected_graphs and replays


def test_fast_stands_for_other_flags(trained, sdxl, tmp_path):
    cases = [
        (sample_dit, trained, "", "--solver multistep --steps 9"),
        (sample_dit, trained, "--solver euler", "--forecast 0.667"),
        (sample_sdxl, sdxl, "", "--scheduler unipc --spacing trailing --steps 9"),
        (sample_sdxl, sdxl, "--scheduler ddim", "--forecast 0.667"),
    ]
    for i, (script, model, chosen, meant) in enumerate(cases):
        job = f"--model {model} --prompt cat --height 32 --width 32 --steps 27 {chosen} --out {tmp_path}/{i}"
        for name, flags in {"fast": "--fast", "meant": meant, "plain": ""}.items():
            call(script, f"{job}{name} {flags}")
        assert np.array_equal(pngs(tmp_path / f"{i}fast"), pngs(tmp_path / f"{i}meant"))
        assert not np.array_equal(pngs(tmp_path / f"{i}fast"), pngs(tmp_path / f"{i}plain"))
    call(sample_dit, f"--model {trained} --prompt cat --steps 4 --fast --out {tmp_path}/few")
    assert Image.open(tmp_path / "few/00000.png").info["steps"] == "4"


def test_refusals(trained, sdxl, tmp_path, capsys):
    for script, model, flags, cause in [
        (sample_dit, trained, "--forecast 1", "below 1"),
        (sample_dit, trained, "--forecast 0.5 --solver multistep", "leave out --forecast"),
        (sample_dit, trained, "--guidance-interval 0.8:0.2", "START:STOP"),
        (sample_dit, trained, "--guidance-interval 0.5", "START:STOP"),
        (sample_dit, trained, "--guidance-interval 0.5:0.51", "none of the 30 steps"),
        (sample_sdxl, sdxl, "--fast --scheduler euler_a", "adds noise"),
        (sample_sdxl, sdxl, "--solver multistep --scheduler ddim", "one of the two"),
    ]:
        assert cause in refusal(capsys, call, script, f"--model {model} --prompt a --out {tmp_path} {flags}")
