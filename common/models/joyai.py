"""JoyAI-Image as published: what its two layouts say about the model, and how it sizes reference pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from ..console import warn
from ..errors import UserError
from ..files import read_json
from .tokens import ORIGINAL_ENCODER
from .vae_files import WAN_FILE

TEMPLATE = "joyai"
PIPELINES = {"JoyImageEditPipeline": "edit", "JoyImageEditPlusPipeline": "edit-plus"}
SCHEDULER = "scheduler/scheduler_config.json"
DESCRIBING_FILES = ("model_index.json", SCHEDULER, f"{ORIGINAL_ENCODER}/config.json")
MAX_REFERENCES = 16  # Edit-Plus is published for up to 6
BUCKET_PIXELS = 1024 * 1024  # of the largest
MAX_ASPECT = 200  # the limit of Qwen's picture processor
# The original layout has these in infer_config.py, which is code and is never run.
PUBLISHED = {"t5_len": 2048, "shift": 4.0, "template": TEMPLATE, "rescale_guidance": True}
OTHER_SCHEDULES = (
    "use_dynamic_shifting",
    "shift_terminal",
    "invert_sigmas",
    "stochastic_sampling",
    "use_karras_sigmas",
    "use_exponential_sigmas",
    "use_beta_sigmas",
)


def _scheduler_shift(path: Path) -> float:
    if not path.exists():
        warn(f"{path} is missing, so the shift is taken to be the original's, {PUBLISHED['shift']}")
    config = read_json(path) if path.exists() else {}
    unapplied = [key for key in OTHER_SCHEDULES if config.get(key)]
    for key, usual in (("_class_name", "FlowMatchEulerDiscreteScheduler"), ("num_train_timesteps", 1000)):
        if config.get(key, usual) != usual:
            unapplied.append(f"{key} {config[key]}")
    if unapplied:
        cure = "JoyAI-Image takes Euler's steps with a fixed shift, so remove that"
        raise UserError(f"{path} asks for {', '.join(unapplied)}, which can't be applied: {cure}")
    return config.get("shift", PUBLISHED["shift"])


def describe(root: Path, name: str) -> dict[str, Any] | None:
    """The settings of the pipeline in `root`, with its parts named under `name`; None if it holds no pipeline."""
    if (root / "model_index.json").exists():
        index = read_json(root / "model_index.json")
        return PUBLISHED | {
            "vae": f"{name}/vae",
            "t5": f"{name}/text_encoder",
            "t5_len": index.get("text_token_max_length", PUBLISHED["t5_len"]),
            "shift": _scheduler_shift(root / SCHEDULER),
            "editing": PIPELINES[index["_class_name"]],
        }
    if (root / ORIGINAL_ENCODER).exists() or (root / WAN_FILE).exists():
        # Edit and Edit-Plus have the same files in this layout.
        return PUBLISHED | {"vae": f"{name}/{WAN_FILE}", "t5": f"{name}/{ORIGINAL_ENCODER}", "editing": "either"}
    return None


def is_plus(editing: str | None, references: int) -> bool:
    """Whether Edit-Plus's rules hold for this many references. Refuses more than the model takes."""
    if references and editing is None:
        cure = "leave out --image, or give JoyAI-Image-Edit's whole folder"
        raise UserError(f"this model was not trained to edit, or lacks the files that say so: {cure}")
    if references > 1 and editing == "edit":
        raise UserError(f"this model edits one picture, not {references}: use JoyAI-Image-Edit-Plus for several")
    if references > MAX_REFERENCES:
        raise UserError(f"{references} pictures are over the limit of {MAX_REFERENCES} references")
    return editing == "edit-plus" or references > 1


def _sizer() -> Any:
    from diffusers.pipelines.joyimage.image_processor import JoyImageEditImageProcessor

    return JoyImageEditImageProcessor()


class Sized(Protocol):
    """A picture, or what is known of one."""

    @property
    def height(self) -> int: ...
    @property
    def width(self) -> int: ...


def nearest_bucket(picture: Sized) -> tuple[int, int]:
    """(height, width), of about a megapixel."""
    return _sizer().get_default_height_width(None, picture.height, picture.width)


def reference_sizes(pictures: Sequence[Sized], target: Sequence[int], plus: bool) -> list[Sequence[int]]:
    """Edit crops its reference to the target's (height, width). Edit-Plus gives each one its own bucket."""
    if pictures and not plus and max(target) > MAX_ASPECT * min(target):
        raise UserError(f"an edit's sides may differ {MAX_ASPECT}-fold at most, not {target[0]}x{target[1]}")
    return [nearest_bucket(picture) if plus else target for picture in pictures]


def crop_reference(picture: Image.Image, size: Sequence[int]) -> Image.Image:
    return _sizer().resize_center_crop(picture, size)
