"""Rectified flow, x = (1 - sigma) * picture + sigma * noise: its schedule and its loss, and sampling with it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..models.family import EULER, Config, Family, shift_sigma
from ..models.modulation import ROWS, ModulationAhead
from ..models.sequence_parallel import Share
from ..models.spec import ModelSpec
from ..models.text import Condition
from ..runtime.teams import Team
from ..sparse import batch_tensor_to_sparse, patch_grid
from ..tensors import average_with_scatter_add
from .guidance import Branches, Predictor, guide
from .img2img import InitLatents, steps_run
from .shortcuts import Shortcuts
from .solvers import euler, follow_scheduler, forecast_euler, multistep

CLEAN_SIGMA_FLOOR = 0.2
MULTISTEP_SHIFT = 4.0  # the multistep solver shifts by the geometric mean of this and the model's shift
MULTISTEP_FROM = 8  # steps. With fewer, guidance bends the path too much for a trend, so Euler is used.
ALONE, NO_SHORTCUTS = Team(), Shortcuts()

# `Family.predict` with its model: (latents, timestep, condition, this rank's share of the tokens) -> a prediction
Denoiser = Callable[[Tensor, Tensor, Condition, Share], Tensor]
Extent = Sequence[int]  # (T, H, W) of the latents


class Prompts(NamedTuple):
    """What steers a batch."""

    positive: Condition
    negative: Condition
    guidance: float
    apart: bool = True  # whether the two need a call each, because their lengths differ
    true_cfg: float | None = None  # the scale of the negative prompt, for a model whose `guidance` runs none
    guidance_2: float | None = None  # a second expert's, if it is not to follow `guidance`


def multistep_sigmas(even: Tensor, shift: float, start: float = 1.0) -> Tensor:
    """Turns even places between 0 and 1 into sigmas between 0 and `start`.

    Paths bend most at their two ends, so the steps lie halfway between even ones and a cosine's.
    """
    return shift_sigma(shift_sigma(start, 1 / shift) * (even + torch.sin(even * math.pi / 2).square()) / 2, shift)


def check_student(
    spec: ModelSpec, steps: int, shortcuts: Shortcuts, guidance: float | None = None, true_cfg: float | None = None
) -> None:
    """Refuses to take a model of distill_dit.py off its sigmas, where it would draw noise, or off its guidance."""
    if not spec.sigmas:
        return
    if spec.guidance_rule == "embedded" and (guidance not in (None, spec.guidance) or (true_cfg or 0) > 1):
        cure = "leave out --guidance and --true-cfg-scale"
        raise UserError(f"this model was distilled for a guidance of {spec.guidance:g}, and knows no other: {cure}")
    why = f"this model was distilled for exactly {spec.usual_steps} steps"
    if shortcuts.forecast or shortcuts.solver == "multistep":
        raise UserError(f"{why}, which can't be cut further: leave out --fast, --forecast and --solver")
    if steps != spec.usual_steps:
        raise UserError(f"{why}, and can't take {steps}: leave out --steps, or distil it again with --sample-steps")


def _modulated(
    conditions: Sequence[Condition], ahead: ModulationAhead, sigmas: Sequence[float]
) -> Callable[[float], Sequence[Condition]]:
    """Returns what gives the conditions their modulation at a sigma. One pass serves the next of `sigmas` too."""
    known: dict[float, list[Condition]] = {}
    steps = max(ROWS // sum(len(each.text) for each in conditions), 1)

    def at(sigma: float) -> list[Condition]:
        if sigma not in known:
            known.clear()
            coming = [sigma, *(later for later in sigmas if later < sigma)][:steps]
            calls = [
                (c.text.new_full((len(c.text),), 1000 * s, dtype=torch.float32), c) for s in coming for c in conditions
            ]
            tables = iter(ahead.compute(calls))
            known.update({s: [replace(each, modulation=next(tables)) for each in conditions] for s in coming})
        return known[sigma]

    return at


def branches_of(
    denoiser: Denoiser,
    conditions: Sequence[Condition],
    apart: bool,
    team: Team,
    ahead: ModulationAhead | None = None,
    sigmas: Sequence[float] = (),
    prepare: Callable[[Condition], Condition] | None = None,
) -> Branches:
    """Returns the predictions under one or two conditions.

    A team's halves take one condition each, which needs next to no traffic, and then share that one's tokens.
    """
    half = team.half if len(conditions) == 2 else None
    share = Share(half or team)
    if half:
        conditions = [conditions[team.rank // half.size]]
    elif not apart:
        conditions = [functools.reduce(Condition.followed_by, conditions)]
    conditions = list(map(prepare, conditions)) if prepare else conditions
    conditions_at = _modulated(conditions, ahead, sigmas) if ahead else lambda _: conditions

    def branches(x: Tensor, sigma: float, step: int) -> Sequence[Tensor]:
        predictions: list[Tensor] = []
        for condition in conditions_at(sigma):
            rows = len(condition.text)
            copies, timestep = torch.cat([x] * (rows // len(x))), x.new_full((rows,), 1000 * sigma)
            predictions += denoiser(copies, timestep, condition, share).float().split(len(x))
        return team.gather(predictions[0])[:: half.size].unbind() if half else predictions

    return branches


@dataclass(frozen=True)
class Flow:
    """One model's flow. Its family has the sigmas and the rule of guidance."""

    family: Family
    config: Config
    spec: ModelSpec

    def tokens(self, extent: Extent) -> int:
        return math.prod(patch_grid(extent, self.config.patch_size))

    def shift_at(self, extent: Extent) -> float:
        """Returns the shift with which the model is trained at this size."""
        return self.spec.shift or self.family.shift(self.spec, self.tokens(extent), None)

    def shifted(self, sigma: Tensor, extent: Extent) -> Tensor:
        return shift_sigma(sigma, self.shift_at(extent))

    def schedule(self, steps: int, extent: Extent, solver: str | None, strength: float = 1.0) -> list[float]:
        """Returns the sigmas that a solver visits. A `strength` below 1 leaves out the first ones."""
        spec, tokens, first = self.spec, self.tokens(extent), steps - steps_run(steps, strength)
        if spec.sigmas:
            return spec.sigmas[first:]
        if solver != "multistep" or steps - first < MULTISTEP_FROM:
            return self.family.sigmas(spec, tokens, steps)[first:].tolist()
        start = float(self.family.sigmas(spec, tokens, steps)[first]) if first else 1.0
        places = torch.linspace(1, 0, steps - first + 1, dtype=torch.float64)[1:]
        return [start, *multistep_sigmas(places, self.multistep_shift(extent, steps), start).tolist()]

    def multistep_shift(self, extent: Extent, steps: int) -> float:
        # `least_shift` only weights the training, and says nothing of where the paths bend.
        own = self.spec.shift or max(self.family.shift(self.spec.replace(least_shift=1), self.tokens(extent), steps), 1)
        return math.sqrt(MULTISTEP_SHIFT * own)

    def loss(self, output: Tensor, clean: Tensor, noise: Tensor, sigma: Tensor, masks: Tensor | None = None) -> Tensor:
        """Returns each sample's squared error in velocity, (B,). sigma is (B, 1, 1, 1, 1).

        masks: uint8 (B, H, W), of which 255 gives a cell its full weight.
        """
        if self.config.prediction == "clean":  # the floor keeps nearly clean samples from drowning the rest
            error = (output.float() - clean) / sigma.clamp(min=CLEAN_SIGMA_FLOOR)
        else:
            error = output.float() - (noise - clean)
        squares = error.square() if masks is None else error.square() * (masks[:, None, None] / 255)
        tokens = batch_tensor_to_sparse(squares, self.config.patch_size)
        return average_with_scatter_add(tokens.feats.mean(1), tokens.coords[:, 0], len(error))

    def expert_at(self, sigma: float) -> int:
        return int(np.float32(1000 * sigma) < 1000 * (self.spec.boundary or 0))  # as diffusers compares timesteps

    def expert_range(self, expert: int, extent: Extent) -> tuple[float, float]:
        """Returns the least and the greatest of an expert's sigmas, before the shift."""
        boundary = shift_sigma(self.spec.boundary or 0.0, 1 / self.shift_at(extent))
        return (0.0, boundary) if expert else (boundary, 1.0)

    def given_frames(self, condition: Condition) -> int:
        """Returns how many of the first latent frames are the condition's own, and not the model's to draw."""
        return len(condition.references) if self.spec.first_frame == "in-place" else 0

    def scales(self, guidance: float, guidance_2: float | None) -> list[float]:
        """Returns each expert's guidance."""
        if self.spec.boundary:
            return [guidance, self.spec.second_guidance(guidance) if guidance_2 is None else guidance_2]
        if guidance_2 is not None:
            raise UserError("--guidance-2 does not apply: it is for the second of two experts, as Wan 2.2 A14B has")
        return [guidance]

    def is_guided(self, scale: float, true_cfg: float | None = None) -> bool:
        return self.family.is_guided(self.spec, scale, true_cfg)

    @property
    def usual_branches(self) -> int:
        """Returns 2 if any step runs a negative prompt at the spec's own guidance, and else 1."""
        return 1 + self.is_guided(max(self.scales(self.spec.usual_guidance, None)))

    def own_solver(self, shortcuts: Shortcuts) -> str | None:
        """Returns the pipeline's scheduler's class name, if that takes the steps in place of one of our solvers."""
        kind = (self.spec.scheduler or {}).get("_class_name", EULER)
        return None if kind == EULER or shortcuts.solver or shortcuts.forecast or self.spec.sigmas else kind

    def as_velocity(self, output: Tensor, x: Tensor, sigma: float) -> Tensor:
        return (x - output) / sigma if self.config.prediction == "clean" else output

    def told(self, condition: Condition, guidance: float) -> Condition:
        """Gives a condition the guidance scale, for a model that is told it."""
        if self.spec.guidance_rule != "embedded":
            return condition
        return replace(condition, guidance=condition.text.new_full((len(condition.text),), guidance, dtype=torch.float))

    def _velocity(self, branches: Branches, guidance: float, noise: Tensor, start: InitLatents | None) -> Predictor:
        guided = guide(branches, guidance, functools.partial(self.family.guide, self.spec))

        def velocity(x: Tensor, sigma: float, step: int) -> Tensor:
            output = guided(x, sigma, step)
            found = self.as_velocity(output, x, sigma)
            if start is None or start.redrawn is None:
                return found
            # What is kept moves on the straight line to its picture, which every solver follows exactly.
            return torch.where(start.redrawn, found, noise - start.latents)

        return velocity

    def _conditions(self, prompts: Prompts, expert: int, may_guide: bool = True) -> tuple[list[Condition], float]:
        """Returns what an expert is run with, the negative prompt first, and the scale by which those are mixed."""
        scale = self.scales(prompts.guidance, prompts.guidance_2)[expert]
        texts = [prompts.negative] * (may_guide and self.is_guided(scale, prompts.true_cfg)) + [prompts.positive]
        return [replace(self.told(each, scale), expert=expert) for each in texts], prompts.true_cfg or scale

    @torch.no_grad()
    def trajectory(
        self, denoiser: Denoiser, noise: Tensor, prompts: Prompts, sigmas: Sequence[float], team: Team = ALONE
    ) -> list[Tensor]:
        """Returns the latents at each of `sigmas`, as the multistep solver reaches them."""
        x, states = noise, list[Tensor]()

        def recording(velocity: Predictor, x: Tensor, sigma: float, step: int) -> Tensor:
            states.append(x)
            return velocity(x, sigma, step)

        for expert, own in itertools.groupby(sigmas[:-1], self.expert_at):
            conditions, scale = self._conditions(prompts, expert)
            velocity = self._velocity(branches_of(denoiser, conditions, prompts.apart, team), scale, noise, None)
            x = multistep(functools.partial(recording, velocity), x, sigmas[len(states) :][: len(list(own)) + 1])
        return [*states, x]

    @torch.no_grad()
    def sample(
        self,
        denoiser: Denoiser,
        noise: Tensor,
        prompts: Prompts,
        steps: int,
        *,
        shortcuts: Shortcuts = NO_SHORTCUTS,
        start: InitLatents | None = None,
        team: Team = ALONE,
        ahead: ModulationAhead | None = None,
        prepare: Callable[[Tensor, Condition], Condition] | None = None,
        on_step: Callable[[], object] = lambda: None,
    ) -> Tensor:
        """Turns noise (B, C, T, H, W) into latents. `prepare` is `Family.prepare` with its model."""
        check_student(self.spec, steps, shortcuts, prompts.guidance, prompts.true_cfg)
        strength = start.strength if start else 1.0
        sigmas = self.schedule(steps, noise.shape[2:], shortcuts.solver, strength)
        is_guided = self.is_guided(max(self.scales(prompts.guidance, prompts.guidance_2)), prompts.true_cfg)
        experts = list(map(self.expert_at, sigmas[:-1]))
        phases = shortcuts.phases(len(experts), is_guided, switch=experts.count(0))

        @functools.lru_cache(1)  # an expert is prepared only once its turn has come
        def velocity_in(number: int) -> Predictor:
            phase, once = phases[number], functools.partial(prepare, noise) if prepare else None
            conditions, scale = self._conditions(prompts, experts[phase.steps.start], phase.guided)
            evaluated = [sigmas[phase.steps[step]] for step in phase.evaluated]
            branches = branches_of(denoiser, conditions, prompts.apart, team, ahead, evaluated, once)
            return self._velocity(branches, scale, noise, start)

        x = torch.lerp(start.latents, noise, sigmas[0]) if start else noise
        if self.own_solver(shortcuts):
            each_step = (velocity_in(number) for number, phase in enumerate(phases) for _ in phase.steps)
            x = self._follow_own_solver(each_step, x, range(steps - len(experts), steps), on_step)
        for number, phase in () if self.own_solver(shortcuts) else enumerate(phases):
            part = sigmas[phase.steps.start : phase.steps.stop + 1]
            if shortcuts.forecast:
                x = forecast_euler(velocity_in(number), x, part, phase.evaluated, on_step)
            elif shortcuts.solver == "multistep" and len(sigmas) > MULTISTEP_FROM:
                x = multistep(velocity_in(number), x, part, on_step)
            else:
                x = euler(velocity_in(number), x, part, on_step)
        if given := self.given_frames(prompts.positive):
            x[:, :, :given] = prompts.positive.references[0]
        return x

    def _follow_own_solver(
        self, velocities: Iterator[Predictor], x: Tensor, steps: range, on_step: Callable[[], object]
    ) -> Tensor:
        """Takes the last `steps` of the pipeline's scheduler, each with the next of `velocities`."""
        scheduler = self.family.scheduler(self.spec, self.tokens(x.shape[2:]), steps.stop)
        scheduler.set_begin_index(steps.start)

        def velocity(x: Tensor, timestep: Tensor, step: int) -> Tensor:
            return next(velocities)(x, float(timestep) / 1000, step)

        return follow_scheduler(velocity, x, scheduler, scheduler.timesteps[steps.start :], None, on_step)
