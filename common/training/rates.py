"""The default learning rate."""

import math

from .flags import Flags
from .optimizer import ADAMW_SHARE

MUON_RATE = 0.012  # at width 128, for 2,000 steps
SHORT_RUN = 500  # steps. The best rate of a shorter run lies close to those that diverge.
LORA_RATE = 0.4  # over the width: the customary 1e-4 for published models, and more for small ones


def _optimizers_lr(flags: Flags) -> float:
    return MUON_RATE * (1 if flags.optimizer == "muon" else ADAMW_SHARE)


def cautious_lr(flags: Flags, width: int) -> float:
    """Gives XL with AdamW about the customary 1e-4."""
    return _optimizers_lr(flags) * min(1, 128 / width) ** 1.5


def default_lr(flags: Flags, width: int) -> float:
    """Of a new run. From scratch, it follows benchmarks/learning_rates.py."""
    if flags.lora_rank:
        return LORA_RATE / width
    if flags.init:
        return cautious_lr(flags, width) / 10
    # Above 512, the widest that was measured, it falls faster: too high a rate costs more than too low a one.
    for_width = min(1, math.sqrt(128 / width), 256 / width)
    for_length = (2000 / max(flags.steps, SHORT_RUN)) ** (1 / 3)
    return _optimizers_lr(flags) * for_width * for_length
