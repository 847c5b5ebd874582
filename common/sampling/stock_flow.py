"""The time and the guidance of a published family: its pipeline's scheduler, and its rule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.known import EULER, FAMILIES
from ..models.settings import Settings
from ..runtime.teams import Team
from ..sparse import patch_grid
from .branches import divided
from .flow import ALONE, NO_SHORTCUTS, FlowScheduler
from .guidance import Branches, Model, guide, keeping_patch_norm, lerp_as_diffusers
from .redraw import Start, steps_run
from .shortcuts import Shortcuts
from .solvers import follow_scheduler


@dataclass(frozen=True, kw_only=True)
class StockFlow(FlowScheduler):
    scheduler: dict[str, Any]  # its config
    even_sigmas: bool
    rule: str | None  # `Settings.guidance_rule`

    def _mu(self, extent: Sequence[int]) -> float:
        """On the line through two sizes' values. The defaults are the pipelines'."""
        get = self.scheduler.get
        tokens = math.prod(patch_grid(extent, self.patch_size))
        few, many = get("base_image_seq_len", 256), get("max_image_seq_len", 4096)
        low, high = get("base_shift", 0.5), get("max_shift", 1.15)
        return low + (high - low) * (tokens - few) / (many - few)

    def _shift_for(self, extent: Sequence[int]) -> float:
        if not self.scheduler.get("use_dynamic_shifting"):
            return self.scheduler.get("shift" if self.scheduler["_class_name"] == EULER else "flow_shift", 1.0)
        return self._mu(extent) if self.scheduler.get("time_shift_type") == "linear" else math.exp(self._mu(extent))

    def _stock(self, steps: int, extent: Sequence[int]) -> Any:
        """The scheduler, with its timesteps set."""
        import diffusers

        kind = self.scheduler["_class_name"]
        fixed = {"use_dynamic_shifting": False, "shift" if kind == EULER else "flow_shift": self.shift}
        stock = getattr(diffusers, kind).from_config(self.scheduler | (fixed if self.shift else {}))
        options: dict[str, Any] = {"mu": self._mu(extent)} if stock.config.get("use_dynamic_shifting") else {}
        if self.even_sigmas and kind == EULER:
            options["sigmas"] = np.linspace(1, 1 / steps, steps)
        with np.errstate(invalid="ignore"):  # see `sigmas`
            stock.set_timesteps(steps, **options)
        return stock

    def sigmas(self, steps: int, extent: Sequence[int]) -> Tensor:
        return self._stock(steps, extent).sigmas.nan_to_num(1.0)  # one step can't be stretched to `shift_terminal`

    def _guide(self, branches: Branches, guidance: float) -> Model:
        return guide(branches, guidance, mix=keeping_patch_norm if self.rule == "patch-norm" else lerp_as_diffusers)

    @torch.no_grad()
    def sample(
        self,
        model: Callable[..., Tensor],
        noise: Tensor,
        text: Sequence[Tensor],
        negative: Sequence[Tensor],
        steps: int,
        guidance: float,
        on_step: Callable[[], object] = lambda: None,
        apart: bool = False,
        *,
        shortcuts: Shortcuts = NO_SHORTCUTS,
        start: Start | None = None,
        team: Team = ALONE,
        by_tokens: bool = True,
    ) -> Tensor:
        if self.rule == "embedded":
            text = [*text, noise.new_full((len(noise),), guidance)]
        if self.rule in ("embedded", "none"):
            guidance = 1
        if self.scheduler["_class_name"] == EULER or shortcuts.solver or shortcuts.forecast:
            how: dict[str, Any] = {"shortcuts": shortcuts, "start": start, "team": team, "by_tokens": by_tokens}
            return super().sample(model, noise, text, negative, steps, guidance, on_step, apart, **how)

        stock = self._stock(steps, noise.shape[2:])
        first = steps - steps_run(steps, start.strength if start else 1.0)
        stock.set_begin_index(first)
        velocities = []  # for each step
        for phase in shortcuts.phases(steps - first, guidance):
            branches = divided(model, [negative, text] if phase.guided else [text], apart, team, by_tokens)
            velocities += [self._velocity(self._guide(branches, guidance), noise, start)] * len(phase.steps)

        def velocity(x: Tensor, timestep: Tensor, step: int) -> Tensor:
            return velocities[step](x, float(timestep) / 1000, step)

        x = torch.lerp(start.latents, noise, float(stock.sigmas[first])) if start else noise
        return follow_scheduler(velocity, x, stock, stock.timesteps[first:], None, on_step)


def make_flow(config: Any, settings: Settings) -> FlowScheduler:
    """`config` has the model's `prediction` and `patch_size`."""
    if not settings.scheduler:
        return FlowScheduler.for_model(config, settings)
    return StockFlow(
        patch_size=config.patch_size,
        shift=settings.shift,
        least_shift=0,
        scheduler=settings.scheduler,
        even_sigmas=FAMILIES[str(settings.template)].even_sigmas,
        rule=settings.guidance_rule,
    )
