"""Solvers: plain functions that take a model from noise to a sample."""

import collections
import copy
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .guidance import Predictor

State = TypeVar("State")
CROWDING = 2.0  # above 1, evaluations lie closer together at the start, where the composition is decided

After = Callable[[Tensor, int, Any], Tensor]  # (x after a step, that step, the scheduler) -> the x to go on from


def through(points: Sequence[tuple[float, Any]], at: float) -> Any:
    """Evaluates the polynomial through `points` at `at`, in Lagrange's form."""
    places = [place for place, _ in points]
    return sum(value * math.prod((at - b) / (a - b) for b in places if b != a) for a, value in points)


def evaluated_steps(steps: int, share: float) -> list[int]:
    """Returns the steps that run the model if `share` of them are forecast. No data decides, so all ranks agree."""
    count = max(round(steps * (1 - share)), min(steps, 3))
    spare = steps - count
    return [i + round(spare * (i / (count - 0.5)) ** CROWDING) for i in range(count)]


def forecast(
    evaluate: Callable[[State, int], Tensor],
    advance: Callable[[State, int, Tensor], State],
    state: State,
    steps: range,
    evaluated: Sequence[int],
    on_step: Callable[[], object] = lambda: None,
) -> State:
    """Returns the state after `steps`, of which only the first and those among `evaluated` run the model.

    A gap is crossed twice. The line through the last two predictions leads to the next step that is evaluated. With
    that one known, the gap is crossed again on the parabola through all three, which costs no evaluation.

    evaluate: the model's prediction at a step.
    advance: the solver's step with a prediction. It may change the state that it is given.
    """
    known: collections.deque[tuple[float, Tensor]] = collections.deque(maxlen=3)

    def cross(state: State, gap: range, points: int) -> State:
        for step in gap:
            state = advance(state, step, through(list(known)[-points:], step))
        return state

    gap = range(0)
    for step in steps:
        if known and step not in evaluated:
            gap = range(gap.start, step + 1)
        else:
            prediction = evaluate(cross(copy.deepcopy(state), gap, 2) if gap else state, step)
            known.append((step, prediction))
            state = advance(cross(state, gap, 3), step, prediction)
            gap = range(step + 1, step + 1)
        on_step()
    return cross(state, gap, 2)


def make_generators(seeds: Sequence[int]) -> list[torch.Generator]:
    return [torch.Generator("cpu").manual_seed(seed) for seed in seeds]


def draw_noise(shape: Sequence[int], generators: Sequence[torch.Generator]) -> torch.Tensor:
    """Draws (len(generators), *shape) on the CPU, so that a picture depends on neither its batch nor the device."""
    return torch.stack([torch.randn(tuple(shape), generator=generator) for generator in generators])


def euler(
    velocity: Predictor, x: Tensor, sigmas: Sequence[float], on_step: Callable[[], object] = lambda: None
) -> Tensor:
    """Follows dx / dsigma from the first of `sigmas` to the last."""
    for step, (sigma, following) in enumerate(itertools.pairwise(sigmas)):
        x = x + (following - sigma) * velocity(x, sigma, step)
        on_step()
    return x


def _log_snr(sigma: float) -> float:
    return math.log((1 - sigma) / sigma)


def _cross(x: Tensor, pictures: Sequence[tuple[float, Tensor]], start: float, end: float) -> Tensor:
    """Takes x from sigma `start` to `end`, exactly if the predicted picture is the polynomial through `pictures`.

    With s = log((1 - sigma) / sigma), x / sigma grows by the integral of e^s P(s), which is e^s (P - P' + P'').
    Pure noise lies at an infinite s, so its picture has no part in a trend. A step from there takes the plain mean.
    """
    points = [(_log_snr(sigma), picture) for sigma, picture in pictures if sigma < 1]
    if start >= 1:
        return torch.lerp(torch.stack([picture for _, picture in pictures]).mean(0), x, end / start)
    if len(points) < 2 or end == 0:
        return torch.lerp(pictures[-1][1], x, end / start)

    def weight(place: float, sigma: float) -> float:
        basis, s = [(other, float(other == place)) for other, _ in points], _log_snr(sigma)
        integral = 1.5 * through(basis, s - 1) - through(basis, s) + 0.5 * through(basis, s + 1)  # for a parabola
        return (1 - sigma) / sigma * integral

    return sum((end * (weight(place, end) - weight(place, start)) * each for place, each in points), end / start * x)


def multistep(
    velocity: Predictor, x: Tensor, sigmas: Sequence[float], on_step: Callable[[], object] = lambda: None
) -> Tensor:
    """Follows the flow with one evaluation a step, as `euler` does, but to third order (UniPC, arXiv 2302.04867).

    A step follows the line through the last two predicted pictures. Once the next is known, it is taken again on the
    parabola through the three. Extrapolating the velocity in their place is unstable for a model that has memorised.
    """
    pictures: collections.deque[tuple[float, Tensor]] = collections.deque(maxlen=3)
    predicted = x
    for step, (sigma, following) in enumerate(itertools.pairwise(sigmas)):
        pictures.append((sigma, predicted - sigma * velocity(predicted, sigma, step)))
        if step:
            x = _cross(x, pictures, sigmas[step - 1], sigma)
        predicted = _cross(x, list(pictures)[-2:], sigma, following)
        on_step()
    return predicted


def forecast_euler(
    velocity: Predictor,
    x: Tensor,
    sigmas: Sequence[float],
    evaluated: Sequence[int],
    on_step: Callable[[], object] = lambda: None,
) -> Tensor:
    """Takes `euler`'s steps, with the model run on the `evaluated` steps only."""

    def advance(x: Tensor, step: int, prediction: Tensor) -> Tensor:
        return x + (sigmas[step + 1] - sigmas[step]) * prediction

    def evaluate(x: Tensor, step: int) -> Tensor:
        return velocity(x, sigmas[step], step)

    return forecast(evaluate, advance, x, range(len(sigmas) - 1), evaluated, on_step)


def follow_scheduler(
    model: Predictor,
    x: Tensor,
    scheduler: Any,
    timesteps: Iterable[Tensor],
    generators: torch.Generator | Sequence[torch.Generator] | None,
    on_step: Callable[[], object] = lambda: None,
    after: After = lambda x, *_: x,
    eta: float = 0.0,
) -> Tensor:
    """Steps any diffusers scheduler whose timesteps are set. One that adds noise uses each picture's generator."""
    taken = inspect.signature(scheduler.step).parameters
    options = {name: value for name, value in (("generator", generators), ("eta", eta)) if name in taken}
    for step, timestep in enumerate(timesteps):
        prediction = model(scheduler.scale_model_input(x, timestep), timestep, step)
        x = after(scheduler.step(prediction, timestep, x, **options, return_dict=False)[0], step, scheduler)
        on_step()
    return x


def _mixture(scheduler: Any, timestep: Tensor) -> tuple[float, float]:
    """Returns (a, b), such that the model's output is a * v + b * its input. v is smoother in time than the noise."""
    if scheduler.config.prediction_type != "epsilon" or not hasattr(scheduler, "alphas_cumprod"):
        return 1.0, 0.0
    signal = float(scheduler.alphas_cumprod[int(timestep)])
    return math.sqrt(signal), math.sqrt(1 - signal)


def forecast_scheduler(
    model: Predictor,
    x: Tensor,
    scheduler: Any,
    timesteps: Tensor,
    evaluated: Sequence[int],
    on_step: Callable[[], object] = lambda: None,
    after: After = lambda x, *_: x,
) -> Tensor:
    """Steps a diffusers scheduler that adds no noise, with the model run on the `evaluated` steps only."""

    def evaluate(state: tuple[Tensor, Any], step: int) -> Tensor:
        x, scheduler = state
        scaled = scheduler.scale_model_input(x, timesteps[step])
        a, b = _mixture(scheduler, timesteps[step])
        return (model(scaled, timesteps[step], step) - b * scaled) / a

    def advance(state: tuple[Tensor, Any], step: int, v: Tensor) -> tuple[Tensor, Any]:
        x, scheduler = state
        a, b = _mixture(scheduler, timesteps[step])
        output = a * v + b * scheduler.scale_model_input(x, timesteps[step])
        return after(scheduler.step(output, timesteps[step], x, return_dict=False)[0], step, scheduler), scheduler

    return forecast(evaluate, advance, (x, scheduler), range(len(timesteps)), evaluated, on_step)[0]
