"""The values of the flags whose defaults depend on the model and the data. `memory` has those for the GPU."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..cli import Flags
from ..console import warn
from ..errors import UserError
from ..models import hub
from ..models.family import Config, Family
from ..models.spec import ModelSpec
from .checkpoints import newest_record
from .optimizer import ADAMW_SHARE

MUON_RATE = 0.012  # at width 128, for 2,000 steps
SHORT_RUN = 500  # steps. The best rate of a shorter run lies close to those that diverge.
LORA_RATE = 0.4  # divided by the width, it gives the customary 1e-4 for published models, and more for small ones

T = TypeVar("T")

PUBLISHED_DEFAULTS = ("t5_len", "shift", "steps", "guidance", "negative_prompt")
LEAST_JUDGED = 16  # held-out samples for --quality


def _base_lr(flags: Flags) -> float:
    return MUON_RATE * (1 if flags.optimizer == "muon" else ADAMW_SHARE)


def cautious_lr(flags: Flags, width: int) -> float:
    """Returns a low rate for this width, which for XL with AdamW is about the customary 1e-4."""
    return _base_lr(flags) * min(1, 128 / width) ** 1.5


def default_lr(flags: Flags, width: int) -> float:
    """Returns the rate of a new run. From scratch, it follows benchmarks/learning_rates.py."""
    if flags.lora_rank:
        return LORA_RATE / width
    if flags.init:
        return cautious_lr(flags, width) / 10
    # Above 512, the widest that was measured, it falls faster: too high a rate costs more than too low a one.
    for_width = min(1, math.sqrt(128 / width), 256 / width)
    for_length = (2000 / max(flags.steps, SHORT_RUN)) ** (1 / 3)
    return _base_lr(flags) * for_width * for_length


class RunDefaults:
    """The defaults that a run keeps from its start, which more --steps and new releases leave as they are."""

    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._record = record = newest_record(Path(flags.out) / "checkpoints")
        # Whether the run takes its text encoding and shift from --init.
        self.follows_init: bool = record is None or record["follows_init"]
        # Whether the teacher's features go through `objective.with_contrast`.
        self.teacher_contrast: bool = record is None or record["teacher_contrast"]
        # Whether a LoRA's run holds out a few pictures of a small set.
        self.validates_small_sets: bool = record is None or record["validates_small_sets"]
        self.least_shift: float | None = record["least_shift"] if record else None
        # What all of a LoRA's files and checkpoints have in common, until it is given other data.
        self.run_id: str | None = record.get("model", {}).get("run") if record and not flags.new_data else None
        began = record.get("model", {}).get("pipeline", {}) if record else {}
        # What a published model's defaults were, as fields of the spec.
        self.published: dict[str, Any] = {name: began[name] for name in PUBLISHED_DEFAULTS if began.get("scheduler")}
        hub.pin(began.get("commits"))

    def local_start(self, spec: ModelSpec | None) -> bool:
        """Returns whether the run has its family's tuned first weights."""
        flags = self._flags
        if self._record is None:
            clips = spec is not None and spec.shape[0] > 1  # there it learns the prompted motion later
            return not (flags.init or flags.plain_start or clips)
        began_so = not flags.init and self._record["local_start"]
        if began_so and flags.plain_start:
            raise UserError(f"the run in {flags.out} began without --plain-start: leave it out, or use another --out")
        return began_so

    def default_lr(self, width: int) -> float:
        if self._record is None or self._flags.init:
            return default_lr(self._flags, width)
        return self._record["default_lr"] or cautious_lr(self._flags, width)

    def to_record(self, spec: ModelSpec, width: int) -> dict[str, float]:
        """Returns the entries for the next checkpoint's state.json."""
        return {
            "least_shift": spec.least_shift,
            "follows_init": self.follows_init,
            "default_lr": self.default_lr(width),
            "local_start": self.local_start(spec),
            "teacher_contrast": self.teacher_contrast,
            "validates_small_sets": self.validates_small_sets,
        }


@dataclass(frozen=True)
class Plan:
    lr: float
    warmup_steps: int
    val_samples: int
    repa: float
    compile: bool = False
    sizes_vary: bool = False  # whether the buckets differ in their number of tokens


def _given_or(value: T | None, default: T) -> T:
    return default if value is None else value


def wants_compiling(flags: Flags, on_gpu: bool) -> bool:
    return _given_or(flags.compile, on_gpu)


def repa_weight(flags: Flags, has_teacher: bool) -> float:
    return _given_or(flags.repa, 0.5 if has_teacher and not flags.lora_rank else 0.0)


def _choose_lr(flags: Flags, defaults: RunDefaults, width: int) -> float:
    if flags.lr is not None:
        return flags.lr
    kept, fresh = defaults.default_lr(width), default_lr(flags, width)
    if kept > 2 * fresh:
        cure = "give --lr, or another --out"
        warn(f"the run in {flags.out} keeps its rate of {kept:.3g}, where a new one would get {fresh:.3g}: {cure}")
    return kept


def make_plan(
    flags: Flags,
    family: Family,
    config: Config,
    defaults: RunDefaults,
    *,
    held_out: int,
    has_teacher: bool,
    on_gpu: bool,
) -> Plan:
    """Fills in the defaults."""
    if flags.fused_kernels and not on_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("--fused-kernels needs a GPU: leave it out")
    if flags.quality and held_out < LEAST_JUDGED:
        raise UserError(f"--quality needs held-out pictures: give --val-samples {LEAST_JUDGED} or, better, 200")
    return Plan(
        lr=_choose_lr(flags, defaults, config.hidden_size),
        warmup_steps=_given_or(flags.warmup_steps, min(flags.steps // 20, 1000)),
        val_samples=held_out,
        repa=repa_weight(flags, has_teacher and "--repa" in family.training_flags),
    )


def learning_rate(flags: Flags, plan: Plan, step: int) -> float:
    """Warms up, stays level, and decays linearly. A run can be made longer at no cost until its decay begins."""
    rising = step / max(plan.warmup_steps, 1)
    falling = (flags.steps - step + 1) / max(flags.decay * flags.steps, 1)
    return plan.lr * min(1, rising, falling)
