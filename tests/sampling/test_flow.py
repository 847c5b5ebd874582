"""Guidance, the solvers and the flow's schedule, against diffusers' schedulers."""

import functools
import math

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from common.models.families.dit import DIT
from common.models.text import Condition
from common.runtime.graphs import Graphed
from common.sampling.guidance import guide
from common.sampling.solvers import euler, follow_scheduler
from testbed.flows import dit_flow
from testbed.recorder import capture
from tests.helpers import dit_inputs, error, sample_with, seeded


def test_sampling_equals_diffusers_euler_and_replays(dit):
    noise, _, text = dit_inputs()
    scheduler, x = FlowMatchEulerDiscreteScheduler(shift=3.0), noise
    scheduler.set_timesteps(sigmas=np.linspace(1, 0, 8)[:-1])
    for t in scheduler.timesteps:
        without, with_text = dit(x, t.expand(2), -text), dit(x, t.expand(2), text)
        x = scheduler.step(without + 2.5 * (with_text - without), t, x).prev_sample
    flow, graphed = dit_flow(shift=3.0), Graphed(functools.partial(DIT.predict, dit), capture)
    assert error(sample_with(flow, dit, noise, text, -text, 7, 2.5), x) < 1e-4
    for prompt in (text, text.flip(0)):
        masked = Condition(prompt, prompt[..., 0] > 0)
        assert torch.equal(
            sample_with(flow, graphed, noise, masked, masked, 4, 2), sample_with(flow, dit, noise, masked, masked, 4, 2)
        )
    assert len(graphed.graphs) == 1


def test_euler_follows_a_known_flow():
    """dx / dsigma = x has the solution exp(sigma - 1), and Euler's error falls with the step."""
    errors = [abs(euler(lambda x, *_: x, 1.0, np.linspace(1, 0, n + 1)) - math.exp(-1)) for n in (100, 200)]
    assert errors[0] < 2e-3 and errors[0] / errors[1] == pytest.approx(2, rel=0.01)


def test_either_solver_takes_a_guided_model():
    def branches(x, level, step):
        return x.sin() * step, x.cos()

    noise = dit_inputs()[0]
    scheduler = FlowMatchEulerDiscreteScheduler(shift=2.0)
    scheduler.set_timesteps(5)
    scheduler.scale_model_input = lambda x, _: x  # a flow's scheduler has none
    by_hand = euler(lambda x, _, i: 3 * x.cos() - 2 * i * x.sin(), noise, scheduler.sigmas.tolist())
    assert error(euler(guide(branches, 3), noise, scheduler.sigmas.tolist()), by_hand) < 1e-6
    assert error(follow_scheduler(guide(branches, 3), noise, scheduler, scheduler.timesteps, [None]), by_hand) < 1e-6


def test_a_model_that_predicts_the_picture_is_sampled_as_its_velocity(dit):
    def clean(x, timestep, text, mask):
        return x - timestep.view(-1, 1, 1, 1, 1) / 1000 * dit(x, timestep, text)

    noise, _, text = dit_inputs()
    found = sample_with(dit_flow("clean", shift=2), clean, noise, text, -text, 5, 3)
    assert error(found, sample_with(dit_flow(shift=2), dit, noise, text, -text, 5, 3)) < 1e-4


def test_the_loss_is_the_squared_error_in_velocity():
    clean, noise, wrong = torch.randn(3, 3, 4, 1, 4, 6, generator=seeded())
    sigma = torch.tensor([0.9, 0.5, 0.05]).view(-1, 1, 1, 1, 1)
    wanted = wrong.square().mean((1, 2, 3, 4))
    assert error(dit_flow().loss(noise - clean + wrong, clean, noise, sigma), wanted) < 1e-6
    floored = wanted * torch.tensor([1, 1, (0.05 / 0.2) ** 2])
    assert error(dit_flow("clean").loss(clean + sigma * wrong, clean, noise, sigma), floored) < 1e-5
