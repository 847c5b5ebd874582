"""The teacher, which is the student without its LoRA and with guidance, and the batches that its trajectories make."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..models.family import shift_sigma
from ..models.spec import ModelSpec
from ..models.text import Condition
from ..sampling.flow import Extent, Flow, Prompts, multistep_sigmas
from ..training import lora
from ..training.memory import KEPT_BATCHES
from ..training.objective import DENOISER
from ..training.run import Feed, Run
from ..training.text_cache import Batch

TEACHER_STEPS = 16  # of the multistep solver, for one trajectory
USES = 4  # of each batch of trajectories, since drawing it costs more than learning from it
GROUP = KEPT_BATCHES  # batches that take turns, so that the uses of one lie this many steps apart


def student_spec(teacher: Flow, steps: int, extent: Extent) -> ModelSpec:
    """Returns the teacher's spec with the student's sigmas, and without guidance.

    A model's own shift crowds its steps at the start, which would leave a student too long a last step.
    """
    shift = round(math.sqrt(max(teacher.shift_at(extent), 1)), 2)
    even = np.linspace(1, 0, steps + 1)
    if boundary := teacher.spec.boundary:  # each expert takes half of the steps, and the second begins just below this
        if steps < 2:
            raise UserError("each of this model's two experts needs a step: give --sample-steps 2 or more")
        middle = shift_sigma(boundary - 0.001, 1 / shift)
        even = np.interp(range(steps + 1), [0, steps // 2, steps], [1, middle, 0])
    sigmas = shift_sigma(even, shift).round(6).tolist()
    spec = teacher.spec.replace(sigmas=sigmas, steps=steps, shift=shift, negative_prompt=None, guidance_2=None)
    return spec if spec.guidance_rule == "embedded" else spec.replace(guidance=0.0, guidance_rule="none")


def teacher_sigmas(sigmas: Sequence[float], shift: float) -> list[float]:
    """Cuts each of the student's steps into equally many, spaced as the multistep solver's are under this shift."""
    places, parts = np.linspace(0, 1, 1001), math.ceil(TEACHER_STEPS / (len(sigmas) - 1))
    dense = multistep_sigmas(torch.from_numpy(places), shift).numpy()
    found = []
    for ends in itertools.pairwise(sigmas):
        first, last = np.interp(ends, dense, places)
        inner = np.linspace(first, last, parts + 1)[1:-1]
        found += [ends[0], *np.interp(inner, places, dense).tolist()]
    return [*found, sigmas[-1]]


def batch_of(step: int) -> int:
    """Returns the number of the batch that a step learns from. Both count from 1."""
    turn, place = divmod(step - 1, GROUP)
    return turn // USES * GROUP + place + 1


def prompts_for(run: Run, flow: Flow, ids: np.ndarray, positive: Condition) -> Prompts:
    """Returns what steers the teacher or the student for some samples, whichever has this flow."""
    if flow.usual_branches == 1:
        return Prompts(positive, positive, flow.spec.usual_guidance)
    negative = run.texts.complete(run.texts.read(ids, ["latents"], dropped=np.ones(len(ids), bool)))["condition"]
    return Prompts(positive, replace(negative, references=positive.references), flow.spec.usual_guidance)


def trajectories(run: Run, batch: Batch) -> Tensor:
    """Returns the teacher's latents at each of the student's sigmas, (B, steps + 1, C, T, H, W)."""
    teacher, sigmas, noise = run.teacher, run.flow.spec.sigmas, batch["noise"]
    assert teacher and sigmas
    fine = teacher_sigmas(sigmas, teacher.multistep_shift(noise.shape[2:], TEACHER_STEPS))
    denoiser = functools.partial(teacher.family.predict, run.model[DENOISER])
    prompts = prompts_for(run, teacher, batch["ids"], batch["condition"])
    with lora.switched_off(run.model):
        states = teacher.trajectory(denoiser, noise, prompts, fine, run.team)
    return torch.stack(states[:: (len(fine) - 1) // (len(sigmas) - 1)], dim=1)


class TeacherFeed(Feed):
    """Gives each micro-batch its trajectories as `states`, which the teacher draws when they are first needed.

    They wait on the host. A resumed run draws them again, from the same noise and in the same micro-batches.
    """

    def __init__(self, run: Run, steps: range) -> None:
        self._numbers = map(batch_of, steps)
        self._drawn: dict[int, list[Tensor]] = {}
        super().__init__(run, steps)

    def _load(self, step: int) -> tuple[int, list[Batch]]:
        return super()._load(batch_of(step))

    def take(self) -> tuple[int, list[Batch]]:
        run, number = self._run, next(self._numbers)
        samples, batches = super().take()
        if number not in self._drawn:
            self._drawn = {n: each for n, each in self._drawn.items() if (n - 1) // GROUP == (number - 1) // GROUP}
            on_device = map(run.texts.complete, batches)
            self._drawn[number] = [trajectories(run, each).cpu() for each in on_device]
        return samples, [batch | {"states": states} for batch, states in zip(batches, self._drawn[number])]
