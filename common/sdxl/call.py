"""The arguments of an `SDXLPipeline` call. Their names and meanings are diffusers', where it has them."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import UserError
from ..sampling.guidance import Interval

Text = str | Sequence[str] | None
Size = tuple[int, int]  # (height, width)
Generators = torch.Generator | list[torch.Generator]  # one for the batch, or one for each picture
Pictures = Any  # a PIL picture or a list of them; or a tensor or an array, as diffusers takes those
OUTPUT_TYPES = ("pil", "latent", "pt", "np")
CALLBACK_TENSORS = ("latents", "prompt_embeds", "add_text_embeds", "add_time_ids")
INSTEAD = {
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "init_image": "image",
    "mask": "mask_image",
    "callback": "callback_on_step_end",
    "callback_steps": "callback_on_step_end",
}


@dataclass(frozen=True, kw_only=True)
class Call:
    """The arguments of one call, checked against each other."""

    prompt: Text = None
    prompt_2: Text = None
    negative_prompt: Text = None
    negative_prompt_2: Text = None
    prompt_embeds: Tensor | None = None
    pooled_prompt_embeds: Tensor | None = None
    negative_prompt_embeds: Tensor | None = None
    negative_pooled_prompt_embeds: Tensor | None = None
    prompt_weights: bool = False
    clip_skip: int | None = None
    num_images_per_prompt: int = 1
    cross_attention_kwargs: Mapping[str, float] | None = None  # only a LoRA's "scale" is supported

    height: int | None = None
    width: int | None = None
    original_size: Size | None = None
    crops_coords_top_left: Size = (0, 0)
    target_size: Size | None = None
    negative_original_size: Size | None = None
    negative_crops_coords_top_left: Size = (0, 0)
    negative_target_size: Size | None = None
    aesthetic_score: float = 6.0  # only a refiner reads the two scores
    negative_aesthetic_score: float = 2.5

    num_inference_steps: int = 50
    timesteps: Sequence[int] | None = None
    sigmas: Sequence[float] | None = None
    denoising_start: float | None = None
    denoising_end: float | None = None
    eta: float = 0.0
    forecast: float = 0.0
    guidance_scale: float = 5.0
    guidance_rescale: float = 0.0
    guidance_interval: Interval | None = None

    seed: int | Sequence[int] = 0  # picture i uses `seed + i`, or `seed[i]`
    generator: Generators | None = None  # it replaces `seed`
    latents: Tensor | None = None

    image: Pictures = None
    strength: float | None = None
    mask_image: Pictures = None
    two_pass: bool = False  # compose at the native size, enlarge, and redraw `strength` of that
    first_pass_size: Size | None = None
    second_pass_steps: int | None = None  # the steps that are run, after `strength` has cut the schedule

    control_image: Pictures = None  # with several ControlNets, a list with an entry for each
    controlnet_conditioning_scale: float | Sequence[float] | None = None
    control_guidance_start: float | Sequence[float] = 0.0
    control_guidance_end: float | Sequence[float] = 1.0
    guess_mode: bool = False

    output_type: str = "pil"
    return_dict: bool = True
    callback_on_step_end: Callable[..., Any] | None = None
    callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",)
    on_step: Callable[[], object] = dataclasses.field(default_factory=lambda: lambda: None)

    @classmethod
    def read(cls, arguments: Mapping[str, Any]) -> Self:
        """Builds a call from keyword arguments, and refuses unknown ones. None stands for an argument's default."""
        given = {name: value for name, value in arguments.items() if value is not None}
        known = {field.name for field in dataclasses.fields(cls)}
        if unknown := [name for name in given if name not in known]:
            hints = "".join(f"; use {INSTEAD[name]} for {name}" for name in unknown if name in INSTEAD)
            raise UserError(f"not supported: {', '.join(unknown)}. docs/sdxl-python.md lists what is{hints}")
        return cls(**given)

    def __post_init__(self) -> None:
        callback = self.callback_on_step_end
        passes = self.first_pass_size or self.second_pass_steps
        starts = self.image is not None or self.latents is not None
        has_prompt = bool(self.prompt or self.prompt == "")
        two_negatives = self.negative_prompt is not None and self.negative_prompt_embeds is not None
        mask_alone = self.mask_image is not None and self.image is None
        problems = {
            f"output_type must be one of {', '.join(OUTPUT_TYPES)}": self.output_type not in OUTPUT_TYPES,
            "give either at least one prompt or prompt_embeds": has_prompt == (self.prompt_embeds is not None),
            "give negative_prompt or negative_prompt_embeds, not both": two_negatives,
            "prompt_embeds need pooled_prompt_embeds, and so do the negative ones": any(
                (a is None) > (b is None)
                for a, b in (
                    (self.pooled_prompt_embeds, self.prompt_embeds),
                    (self.negative_pooled_prompt_embeds, self.negative_prompt_embeds),
                )
            ),
            "num_images_per_prompt must be at least 1": self.num_images_per_prompt < 1,
            "of cross_attention_kwargs, only 'scale' is supported": set(self.cross_attention_kwargs or ()) - {"scale"},
            "give timesteps or sigmas, not both": self.timesteps is not None and self.sigmas is not None,
            "--mask needs --init-image, the picture that it marks a part of": mask_alone,
            "denoising_start needs the latents to go on from, as `image`": self.denoising_start and not starts,
            "--two-pass needs no --init-image and no latents: leave one out": self.two_pass and starts,
            "--first-pass-size and --second-pass-steps need --two-pass": passes and not self.two_pass,
            "--second-pass-steps can't change --timesteps": self.second_pass_steps and (self.timesteps or self.sigmas),
            "a forecast takes some steps twice, so it has no callback_on_step_end": self.forecast and callback,
            f"a callback can be given {', '.join(CALLBACK_TENSORS)}": set(self.callback_tensors)
            - set(CALLBACK_TENSORS),
        }
        for message, wrong in problems.items():
            if wrong:
                raise UserError(message)

    @property
    def callback_tensors(self) -> Sequence[str]:
        return getattr(self.callback_on_step_end, "tensor_inputs", self.callback_on_step_end_tensor_inputs)

    @property
    def prompts(self) -> int:
        if self.prompt_embeds is not None:
            return len(self.prompt_embeds)
        return 1 if isinstance(self.prompt, str) else len(self.prompt or ())

    @property
    def batch(self) -> int:
        return self.prompts * self.num_images_per_prompt

    @property
    def redrawn(self) -> float:
        """Returns the share of the steps that are run."""
        if self.image is None:
            return 1.0
        return default_strength(self.mask_image is not None) if self.strength is None else self.strength

    def in_two_passes(self) -> tuple[Self, Self]:
        """Returns the call that composes and the call that refines. The second's `image` is yet to be drawn."""
        strength = default_strength(masked=False) if self.strength is None else self.strength
        steps = self.num_inference_steps
        if self.second_pass_steps and strength:
            steps = math.ceil((self.second_pass_steps + 1e-6) / strength) if strength < 1 else self.second_pass_steps
        plain = dataclasses.replace(self, two_pass=False, first_pass_size=None, second_pass_steps=None)
        first = dataclasses.replace(plain, denoising_end=None)
        return first, dataclasses.replace(plain, image=torch.empty(0), strength=strength, num_inference_steps=steps)


def default_strength(masked: bool) -> float:
    return 1.0 if masked else 0.4
