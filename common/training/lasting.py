"""The defaults that a run keeps from its start, which more --steps and new releases leave as they are."""

from pathlib import Path

from ..errors import UserError
from ..models.settings import Settings
from .checkpoints import newest_record
from .flags import Flags
from .rates import cautious_lr, default_lr


class Lasting:
    """Those of the run in --out, or of a new one. A checkpoint of version 2 has none, and gets that release's."""

    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._record = record = newest_record(Path(flags.out) / "checkpoints")
        # Whether the run takes its text encoding and shift from --init.
        self.follows_init: bool = record is None or record.get("follows_init", False)
        # Whether the teacher's features go through `objective.with_contrast`.
        self.teacher_contrast: bool = record is None or record.get("teacher_contrast", False)
        # What all of a LoRA's files and checkpoints have in common, once it has a checkpoint.
        self.run_id: str | None = (record or {}).get("model", {}).get("run")

    def local_start(self, settings: Settings | None) -> bool:
        """Whether the run has its family's tuned first weights."""
        flags = self._flags
        if self._record is None:
            clips = settings is not None and settings.shape[0] > 1  # there it learns the prompted motion later
            return not (flags.init or flags.plain_start or clips)
        began_so = not flags.init and self._record.get("local_start", False)
        if began_so and flags.plain_start:
            raise UserError(f"the run in {flags.out} began without --plain-start: leave it out, or use another --out")
        return began_so

    def default_lr(self, width: int) -> float:
        if self._record is None or self._flags.init:
            return default_lr(self._flags, width)
        return self._record.get("default_lr", cautious_lr(self._flags, width))

    def to_record(self, settings: Settings, width: int) -> dict[str, float]:
        """For the next checkpoint's state.json."""
        return {
            "follows_init": self.follows_init,
            "default_lr": self.default_lr(width),
            "local_start": self.local_start(settings),
            "teacher_contrast": self.teacher_contrast,
        }
