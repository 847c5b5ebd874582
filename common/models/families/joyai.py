"""JoyAI-Image, which draws and edits. It has our DiT's layers, and reads prompts and pictures through Qwen3-VL."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ...console import log, warn, warn_once
from ...errors import UserError
from ...files import read_json
from ..family import EULER, MAX_ASPECT, SCHEDULER_FILE, Size, Sized
from ..picture_text import PictureTextEncoder, copy_processor
from ..spec import ModelSpec
from ..text import TextEncoder, pipeline_with, text_config
from ..tokens import ORIGINAL_ENCODER, ChatTokenizer, companion_folder
from ..vae_files import WAN_FILE
from .dit import DiTFamily

PIPELINES = {"JoyImageEditPipeline": "edit", "JoyImageEditPlusPipeline": "edit-plus"}
# The original layout has these values in infer_config.py, which is code and is never run.
PUBLISHED = {"t5_len": 2048, "shift": 4.0, "template": "joyai", "rescale_guidance": True}
MAX_STATES = 4096  # of pictures and prompt together; upstream keeps the last ones
OTHER_SCHEDULES = (
    *("use_dynamic_shifting", "shift_terminal", "invert_sigmas", "stochastic_sampling"),
    *("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"),
)


@functools.cache
def chat_template() -> tuple[str, int]:
    """Returns the text around a prompt, which goes where {} is, and how many of its first states the DiT never sees."""
    bare = pipeline_with("JoyImageEditPipeline")
    return bare.prompt_template_encode["image"], bare.prompt_template_encode_start_idx["image"]


def _read_shift(path: Path) -> float:
    if not path.exists():
        warn(f"{path} is missing, so the shift is taken to be the original's, {PUBLISHED['shift']}")
    config = read_json(path) if path.exists() else {}
    ignored = [key for key in OTHER_SCHEDULES if config.get(key)]
    for key, usual in (("_class_name", EULER), ("num_train_timesteps", 1000)):
        if config.get(key, usual) != usual:
            ignored.append(f"{key} {config[key]}")
    if ignored:
        cure = "JoyAI-Image takes Euler's steps with a fixed shift, so remove that"
        raise UserError(f"{path} asks for {', '.join(ignored)}, which can't be applied: {cure}")
    return config.get("shift", PUBLISHED["shift"])


def _is_plus(spec: ModelSpec, references: int) -> bool:
    """Returns whether Edit-Plus's rules hold. In the original layout, only the number of references tells."""
    return spec.editing == "edit-plus" or references > 1


def _image_processor() -> Any:
    from diffusers.pipelines.joyimage.image_processor import JoyImageEditImageProcessor

    return JoyImageEditImageProcessor()


class JoyTextEncoder(PictureTextEncoder):
    def read(self, text: str, patches: Any) -> Tensor:
        states = super().read(text, patches)
        if len(states) > MAX_STATES:
            warn_once(f"the pictures and the prompt make over {MAX_STATES} tokens: as upstream, the last are kept")
        return states[-MAX_STATES:]


class JoyAI(DiTFamily):
    name = "joyai"
    title = "JoyAI-Image"
    pipelines = tuple(PIPELINES)
    lora_in_original_names = True
    encodes_fitted = True
    max_edit_tokens = MAX_STATES
    max_reference_pixels = 1024 * 1024

    def has_weights(self, record: Mapping[str, Any], spec: ModelSpec) -> bool:
        return super().has_weights(record, spec) and spec.text_family == self.name

    def matches(self, root: Path, index: Mapping[str, Any]) -> bool:
        is_original = not index and ((root / ORIGINAL_ENCODER).exists() or (root / WAN_FILE).exists())
        return is_original or super().matches(root, index)

    def describe(self, root: Path, index: Mapping[str, Any], name: str) -> dict[str, Any]:
        if not index:  # Edit and Edit-Plus have the same files in the original layout
            return PUBLISHED | {"vae": f"{name}/{WAN_FILE}", "t5": f"{name}/{ORIGINAL_ENCODER}", "editing": "either"}
        return PUBLISHED | {
            "vae": f"{name}/vae",
            "t5": f"{name}/text_encoder",
            "t5_len": index.get("text_token_max_length", PUBLISHED["t5_len"]),
            "shift": _read_shift(root / SCHEDULER_FILE),
            "editing": PIPELINES[index["_class_name"]],
        }

    def claim_bare_weights(self, name: str, spec: ModelSpec) -> ModelSpec | None:
        """Claims the weights if the shards were made for JoyAI-Image. Refuses its encoder without its template."""
        if spec.text_family == self.name:
            log(
                f"'{name}' does not say how it was trained: it is taken for JoyAI-Image, for which the shards were made"
            )
            return ModelSpec.from_stored(PUBLISHED | {"editing": "either"})
        if self.takes_encoder(str(spec.t5)):
            cure = "if it is JoyAI-Image, give the whole pipeline's folder, with these weights in transformer/"
            raise UserError(f"'{name}' does not say how it was trained: {cure}, or else keep its config.json beside it")
        return None

    def takes_encoder(self, name: str) -> bool:
        return text_config(name).model_type == "qwen3_vl"

    def load_tokenizer(self, name: str, length: int) -> ChatTokenizer:
        return ChatTokenizer(name, length, *chat_template())

    def load_text_encoder(
        self, spec: ModelSpec, pooled: bool, device: torch.device, dtype: torch.dtype, offload: bool = False
    ) -> TextEncoder:
        return JoyTextEncoder(spec, self.load_tokenizer(str(spec.t5), spec.t5_len), pooled, device, dtype, offload)

    def negative_prompt(self, spec: ModelSpec, references: int) -> str:
        return " " if _is_plus(spec, references) else super().negative_prompt(spec, references)

    def sees_references(self, spec: ModelSpec) -> bool:
        return True

    def reference_tokens(self, spec: ModelSpec, size: Size) -> int:
        return size[0] * size[1] // 32**2

    def check_references(self, spec: ModelSpec, count: int) -> None:
        if count > 1 and spec.editing == "edit":
            raise UserError(f"this model edits one picture, not {count}: use JoyAI-Image-Edit-Plus for several")
        super().check_references(spec, count)

    def check_editing_files(self, spec: ModelSpec) -> None:
        companion_folder(str(spec.t5), "processor")

    def edit_size(self, spec: ModelSpec, reference: Sized) -> Size:
        """Returns the nearest of the published buckets, which have about a megapixel."""
        return _image_processor().get_default_height_width(None, reference.height, reference.width)

    def reference_sizes(self, spec: ModelSpec, references: Sequence[Sized], target: Size) -> list[Size]:
        """Returns the target's size for Edit, which crops its reference, and each one's own bucket for Edit-Plus."""
        if _is_plus(spec, len(references)):
            return super().reference_sizes(spec, references, target)
        if references and max(target) > MAX_ASPECT * min(target):
            raise UserError(f"an edit's sides may differ {MAX_ASPECT}-fold at most, not {target[0]}x{target[1]}")
        return [target] * len(references)

    def fit_reference(self, reference: Image.Image, size: Size) -> Image.Image:
        return _image_processor().resize_center_crop(reference, size)

    def exported_classes(self, spec: ModelSpec) -> tuple[str | None, str]:
        stem = "JoyImageEditPlus" if spec.editing == "edit-plus" else "JoyImageEdit"
        return f"{stem}Pipeline", f"{stem}Transformer3DModel"

    def export_parts(self, spec: ModelSpec, folder: Path) -> dict[str, Any]:
        copy_processor(str(spec.t5), folder)
        return {"processor": ["transformers", "Qwen3VLProcessor"], "text_token_max_length": spec.t5_len}

    def call_arguments(self, spec: ModelSpec) -> dict[str, Any]:
        """Gives the original's schedule as `sigmas`, since the scheduler would shift its own twice."""
        steps = spec.usual_steps
        return {"guidance_scale": spec.usual_guidance, "sigmas": [round(1 - step / steps, 6) for step in range(steps)]}


JOYAI = JoyAI()
