"""`SDXLPipeline` under diffusers' class names, with each one's own defaults and its meaning of `image`.

Here a picture is stretched to the size, not cropped, and without a generator the noise is torch's global one.
"""

import copy
from typing import Any, Self

import torch
from PIL import Image

from ..errors import UserError
from .call import Pictures, Size, Text
from .img2img import own_size
from .pipeline import SDXLPipeline

PICTURES = ("image", "mask_image", "control_image")


def _stretched(pictures: Pictures, size: Size) -> Pictures:
    if isinstance(pictures, list | tuple):
        return [_stretched(picture, size) for picture in pictures]
    return pictures.resize(size[::-1], Image.Resampling.LANCZOS) if isinstance(pictures, Image.Image) else pictures


class DiffusionPipeline(SDXLPipeline):
    """A pipeline for any task, which the arguments of a call decide."""

    diffusers_vae = True
    keeps_controlnet = True  # whether `from_pipe` keeps the other pipeline's ControlNet
    image_is_control = True  # whether a ControlNet takes `image` if the call has no `control_image`

    @classmethod
    def from_pipe(cls, pipe: SDXLPipeline, **parts: Any) -> Self:
        """Returns a pipeline that shares the weights, ranks and LoRAs of `pipe`, which must stay open."""
        if unknown := set(parts) - {"controlnet", "scheduler", "vae", "torch_dtype"}:
            raise UserError(f"not supported in from_pipe: {', '.join(sorted(unknown))}")
        if parts.get("torch_dtype") not in (None, pipe.dtype):  # its graphs hold the addresses of the shared weights
            pipe._release_graphs()
        twin: Any = copy.copy(pipe)
        twin.__class__ = cls
        twin._share()
        twin.to(dtype=parts.pop("torch_dtype", None))
        for name, part in (({} if cls.keeps_controlnet else {"controlnet": None}) | parts).items():
            setattr(twin, name, part)
        return twin

    def _size(self, arguments: dict[str, Any]) -> Size:
        """Returns the size that diffusers' pipeline for this task takes if the call has no height or width."""
        followed = arguments.get("image") if "image" in arguments else arguments.get("control_image")
        is_latent = isinstance(followed, torch.Tensor) and followed.shape[1:2] == (4,)
        if followed is None or ("mask_image" in arguments and not (self._controlnets or is_latent)):
            return self.native, self.native
        while isinstance(followed, list | tuple):
            followed = followed[0]
        return own_size(followed, self._codec.spatial)

    def __call__(self, prompt: Text = None, prompt_2: Text = None, **arguments: Any) -> Any:  # type: ignore[override]
        arguments = {name: value for name, value in arguments.items() if value is not None}
        masked = "mask_image" in arguments
        if self.image_is_control and self._controlnets and "control_image" not in arguments and "image" in arguments:
            arguments["control_image"] = arguments.pop("image")
        if "image" in arguments:
            steered = bool(self._controlnets)
            arguments.setdefault("strength", 0.9999 if masked else 0.8 if steered else 0.3)
            if masked and not steered:
                arguments.setdefault("guidance_scale", 7.5)
            if steered and not masked:
                arguments.setdefault("controlnet_conditioning_scale", 0.8)
        height, width = self._size(arguments)
        size = arguments.setdefault("height", height), arguments.setdefault("width", width)
        arguments |= {name: _stretched(arguments[name], size) for name in PICTURES if name in arguments}
        if "seed" not in arguments:
            on_gpu = self.device.type == "cuda"
            default = torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
            arguments.setdefault("generator", default)
        return super().__call__(prompt, prompt_2=prompt_2, **arguments)


class StableDiffusionXLPipeline(DiffusionPipeline):
    keeps_controlnet = False


class AutoPipelineForImage2Image(DiffusionPipeline):
    image_is_control = False


StableDiffusionXLImg2ImgPipeline = StableDiffusionXLInpaintPipeline = StableDiffusionXLPipeline
AutoPipelineForText2Image = StableDiffusionXLControlNetPipeline = DiffusionPipeline
AutoPipelineForInpainting = AutoPipelineForImage2Image
StableDiffusionXLControlNetImg2ImgPipeline = StableDiffusionXLControlNetInpaintPipeline = AutoPipelineForImage2Image
