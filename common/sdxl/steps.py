"""One run of a scheduler's steps: the guided prediction at each, and what follows each."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..sampling.guidance import classifier_free, guide
from ..sampling.shortcuts import Shortcuts
from ..sampling.solvers import follow_scheduler, forecast_scheduler
from .call import CALLBACK_TENSORS, Call, Generators
from .controlnet import Control, Steering
from .denoiser import BandDenoiser
from .img2img import InitState
from .unet import guidance_embedding, text_keys_and_values


class Interrupted(Exception):
    """The exception that ends a run early. It carries the latents as they are."""


@dataclass
class SchedulerRun:
    """One denoising loop, in which every rank steps the whole latent alike."""

    pipe: Any  # the `SDXLPipeline`, whose `guidance_scale` and `interrupt` a callback may change
    call: Call
    start: InitState
    timesteps: Tensor
    condition: Sequence[Tensor]  # text, pooled text and sizes; with guidance, the negative prompt's rows come first
    steering: Sequence[Steering]
    denoiser_for: Callable[[bool], BandDenoiser]  # True asks for both branches, False for the prompt's alone
    can_drop_negative: bool  # whether the ranks can take the prompt alone; if not, the negative one is run and ignored

    def _prepare(self, guided: bool) -> None:
        """Sets up the denoiser and its inputs, at a phase's start or when a callback changes the text or guidance."""
        batch = len(self.start.latents)
        condition = self.condition
        both = len(condition[0]) > batch and (guided or not self.can_drop_negative)
        self._guided = guided and both
        condition = condition if both else [rows[-batch:] for rows in condition]
        self._denoiser = denoiser = self.denoiser_for(both)
        self._prepared = denoiser.condition(*condition)
        self._evaluations = 0  # stale and cached steps follow the last evaluation, however long ago it was

        copies = 1 + both
        steered = condition[1].new_ones(copies, batch, 1, dtype=torch.float32)
        steered[:-1] = not self.call.guess_mode  # in guess mode, the ControlNet acts on the prompt's rows only
        self._steered = denoiser.own_rows(steered.flatten(0, 1))
        text = denoiser.own_rows(condition[0])
        self._controls = [
            (text_keys_and_values(net, text), denoiser.own_rows(steering.hint.repeat(copies, 1, 1, 1)))
            for net, steering in zip(denoiser.controlnets, self.steering)
        ]
        width = denoiser.unet.config.time_cond_proj_dim  # a distilled UNet takes the guidance as an input
        self._embedded = guidance_embedding(self.call.guidance_scale, width).to(text) if width else None

    def _branches(self, first: int, x: Tensor, timestep: Tensor, step: int) -> Sequence[Tensor]:
        if self.start.beside is not None:
            x = torch.cat([x, self.start.beside], dim=1)
        controls = [
            Control(text_kv, hint, self._steered * steering.scales[first + step])
            for (text_kv, hint), steering in zip(self._controls, self.steering)
        ]
        # The timestep is fp32, since Karras timesteps are fractional. A copy from the host would wait; a fill doesn't.
        on_device = x.new_full((), float(timestep), dtype=torch.float32)
        found = self._denoiser.predict(x, on_device, self._evaluations, self._prepared, controls, self._embedded)
        self._evaluations += 1
        return found if self._guided else found[-1:]

    def _predict(self, first: int, x: Tensor, timestep: Tensor, step: int) -> Tensor:
        mix = functools.partial(classifier_free, rescale=self.call.guidance_rescale)
        return guide(functools.partial(self._branches, first), self.pipe.guidance_scale, mix=mix)(x, timestep, step)

    def _after(self, first: int, x: Tensor, step: int, scheduler: Any) -> Tensor:
        step += first
        x = self.start.restore(x, scheduler, self.timesteps[step + 1 : step + 2])
        if self.call.callback_on_step_end is None:
            return x
        tensors = dict(zip(CALLBACK_TENSORS, (x, *self.condition)))
        shown = {name: tensors[name] for name in self.call.callback_tensors}
        scale = self.pipe.guidance_scale
        tensors |= self.call.callback_on_step_end(self.pipe, step, self.timesteps[step], shown) or {}
        x, *condition = (tensors[name] for name in CALLBACK_TENSORS)
        if self.pipe.interrupt:
            raise Interrupted(x)
        if any(new is not old for new, old in zip(condition, self.condition)) or self.pipe.guidance_scale <= 1 < scale:
            self.condition = condition
            self._prepare(self._guided and self.pipe.guidance_scale > 1)
        return x

    def denoise(self, scheduler: Any, generators: Generators, on_step: Callable[[], object]) -> Tensor:
        call = self.call
        x = self.start.latents
        guidance = call.guidance_scale if len(self.condition[0]) > len(x) else 1
        shortcuts = Shortcuts(forecast=call.forecast, guidance_interval=call.guidance_interval)
        try:
            for phase in shortcuts.phases(len(self.timesteps), guidance > 1):
                self._prepare(phase.guided and self.pipe.guidance_scale > 1)
                model, after = (functools.partial(method, phase.steps.start) for method in (self._predict, self._after))
                part = self.timesteps[phase.steps.start : phase.steps.stop]
                if call.forecast:
                    x = forecast_scheduler(model, x, scheduler, part, phase.evaluated, on_step, after)
                else:
                    x = follow_scheduler(model, x, scheduler, part, generators, on_step, after, call.eta)
        except Interrupted as interruption:
            (x,) = interruption.args
        return x
