"""The ways to fewer evaluations, as both samplers offer them, and what --fast stands for."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from ..cli import Flags
from ..defaults import SOLVERS
from ..errors import UserError
from .guidance import Interval, guided_steps
from .solvers import evaluated_steps

FAST_STEPS = 8  # evaluations, below which --fast does not go


class Phase(NamedTuple):
    """Steps of one expert, all guided or all not. The prediction jumps between phases, so no trend carries over."""

    steps: range
    guided: bool
    evaluated: list[int]  # counted from the phase's first step


@dataclass(frozen=True)
class Shortcuts:
    """The flags that save evaluations. By default none is taken."""

    solver: str | None = None
    forecast: float = 0.0  # the share of the steps that don't run the model
    guidance_interval: Interval | None = None

    def __post_init__(self) -> None:
        if self.solver not in (None, *SOLVERS):
            raise UserError(f"--solver must be one of {', '.join(SOLVERS)}, not {self.solver!r}")
        if not 0 <= self.forecast < 1:
            raise UserError(f"--forecast must be at least 0 and below 1, not {self.forecast}")
        if self.forecast and self.solver == "multistep":
            raise UserError("--solver multistep already follows the trend: leave out --forecast, and lower --steps")

    def phases(self, steps: int, is_guided: bool, switch: int = 0) -> list[Phase]:
        """Cuts the steps at a `switch` of experts and at the ends of the guidance interval, which must hold some."""
        guided = guided_steps(steps, self.guidance_interval) if is_guided else range(0)
        runs = itertools.starmap(range, itertools.pairwise(sorted({0, guided.start, guided.stop, switch, steps})))
        evaluated = evaluated_steps(steps, self.forecast)
        return [
            Phase(run, run.start in guided, [i - run.start for i in run if i == run.start or i in evaluated])
            for run in runs
        ]


def fast_steps(steps: int) -> int:
    """Returns the evaluations that --fast takes in place of so many steps."""
    return max(math.ceil(steps / 3), min(steps, FAST_STEPS))


def fast_forecast(steps: int) -> float:
    """Returns the share of so many steps that --fast forecasts."""
    return round(1 - fast_steps(steps) / steps, 4)


def spelled_out(solver: str | None, steps: int, forecast: float, keeps_solver: bool) -> tuple[str | None, int, float]:
    """Returns the solver, the steps and the forecast that --fast makes of these.

    keeps_solver: the user has chosen a solver. Its steps then stay, and two thirds of them are forecast.
    """
    if (keeps_solver and solver != "multistep") or forecast:
        return solver, steps, forecast or fast_forecast(steps)
    return "multistep", fast_steps(steps), forecast


def resolve_shortcuts(flags: Flags, keeps_solver: bool) -> Flags:
    """Checks the shortcuts, and spells --fast as other flags, so that a picture's metadata outlives a better --fast."""
    if flags.fast:
        solver, steps, forecast = spelled_out(flags.solver, flags.steps, flags.forecast, keeps_solver)
        flags = flags.replace(solver=solver, steps=steps, forecast=forecast)
    Shortcuts(flags.solver, flags.forecast, flags.guidance_interval)  # this refuses what doesn't go together
    return flags
