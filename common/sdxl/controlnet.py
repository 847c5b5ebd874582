"""ControlNets (arXiv 2302.05543): loading one, its inputs in a call, and its forward pass in the UNet's bands."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import UserError, loading
from ..models import hub
from ..models.adapter_files import find_files, read_tensors
from .call import Call, Size
from .img2img import as_pixels
from .unet import UNet

SAME_AS_UNET: tuple[str, ...] = ("block_out_channels", "layers_per_block", "cross_attention_dim", "addition_embed_type")
SAME_AS_UNET += ("projection_class_embeddings_input_dim",)


class Control(NamedTuple):
    """What one ControlNet is given in a step."""

    text_kv: Tensor
    hint: Tensor  # (B, C, h, w): the embedded control picture, of this rank's band
    scales: Tensor  # (B, residuals)


def _load_file(name: str, dtype: torch.dtype) -> Any:
    from diffusers import ControlNetModel
    from diffusers.loaders.single_file_utils import fetch_diffusers_config

    (path,) = find_files(name)
    tensors, _ = read_tensors(path)
    if any(word in key for key in tensors for word in ("task_embedding", "lllite", "lora_controlnet", "adapter.body")):
        raise UserError(f"'{name}' is a Union, LLLite, LoRA or T2I adapter: use a plain ControlNet for SDXL")
    config = str(path.parent)
    if not path.with_name("config.json").is_file():
        config = hub.locate(fetch_diffusers_config(tensors)["pretrained_model_name_or_path"], weights=False)
    return ControlNetModel.from_single_file(str(path), dtype=dtype, config=config)


def load_controlnet(name: str, dtype: torch.dtype) -> Any:
    """Loads a ControlNet from a folder, a hub name or a single file.

    A single file takes the config that lies beside it, or else diffusers' config for its size.
    """
    from diffusers import ControlNetModel

    def load_folder(variant: str | None) -> Any:
        model, report = ControlNetModel.from_pretrained(path, variant=variant, dtype=dtype, output_loading_info=True)
        return model, [*report["unexpected_keys"], *report["missing_keys"]]

    with loading("ControlNet", name):
        if hub.is_weights_file(name):
            return _load_file(name, dtype)
        path = hub.locate(name, prefer_fp16=dtype != torch.float32)
        if not Path(path).is_dir():
            raise UserError(f"there is no ControlNet at '{name}': give a folder, a file or a hub name")
        model, unfit = hub.either_variant(load_folder, dtype != torch.float32)
    if unfit:
        raise UserError(f"'{name}' is no plain ControlNet, and differs in {len(unfit)} tensors: {', '.join(unfit[:3])}")
    return model


def check_controlnet(net: Any, unet: Any) -> None:
    if type(net).__name__ != "ControlNetModel" or net.config.global_pool_conditions:
        raise UserError(f"a {type(net).__name__} is not supported here: use a plain ControlNet, without global pooling")
    for key in SAME_AS_UNET:
        ours, theirs = (list(v) if isinstance(v, tuple) else v for v in (unet.config[key], net.config[key]))
        if ours != theirs:
            raise UserError(f"the ControlNet has {key}={theirs!r} and the UNet {ours!r}: use one made for SDXL")


def embed_hint(net: Any, pixels: Tensor) -> Tensor:
    """Embeds control pictures, (B, 3, H, W) in [-1, 1], as (B, C, h, w). The result serves every step."""
    pixels = (pixels + 1) / 2
    if net.config.controlnet_conditioning_channel_order == "bgr":
        pixels = pixels.flip(1)
    return net.controlnet_cond_embedding(pixels.to(net.device, net.dtype))


class ControlNet(UNet):
    """A ControlNet's forward pass, which is the UNet's down path on other weights."""

    def residuals(
        self, sample: Tensor, timestep: Tensor, pooled: Tensor, time_ids: Tensor, control: Control, shallow: bool
    ) -> list[Tensor]:
        """Returns the residual for the output of `conv_in` and, unless `shallow`, for each skip and the middle."""
        net = self.unet
        features = [self.layers.conv_in(net.conv_in, sample[:, : net.config.in_channels]) + control.hint]
        if not shallow:
            middle, skips = self.down(features[0], self.embed(timestep, control.text_kv, pooled, time_ids))
            self._descend(1 - len(net.down_blocks))
            features += [*skips, middle]
        convolutions = [*net.controlnet_down_blocks, net.controlnet_mid_block]  # all are 1 x 1, so they need no halo
        scales = control.scales.to(sample.dtype).T[..., None, None, None]
        return [convolve(x) * scale for convolve, x, scale in zip(convolutions, features, scales)]


class Steering(NamedTuple):
    """One ControlNet's inputs for a whole call."""

    hint: Tensor  # (B, C, h, w)
    scales: Tensor  # (steps, residuals)


def _for_each(value: Any, name: str, count: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise UserError(f"{count} ControlNets need as many of {name}, not {len(values)}")
    return values


def control_pictures(call: Call, count: int) -> list[Any]:
    """Returns an entry for each ControlNet, which is one picture or one for each prompt."""
    given = call.control_image
    pictures = [] if given is None else list(given) if count > 1 and isinstance(given, list | tuple) else [given]
    if len(pictures) != count:
        raise UserError(f"give a --control-image for each --controlnet, not {len(pictures)} for {count}")
    return pictures


def steer(nets: Sequence[Any], own_scales: Sequence[float], call: Call, size: Size, steps: int) -> list[Steering]:
    """Returns each ControlNet's hint and scales. `own_scales` are those of --controlnet, which the call's replace."""
    count = len(nets)
    asked = own_scales if call.controlnet_conditioning_scale is None else call.controlnet_conditioning_scale
    scales = _for_each(asked, "controlnet_conditioning_scale", count) if nets else []
    starts = _for_each(call.control_guidance_start, "control_guidance_start", count)
    ends = _for_each(call.control_guidance_end, "control_guidance_end", count)
    found = []
    for net, picture, scale, start, end in zip(nets, control_pictures(call, count), scales, starts, ends):
        if not 0 <= start < end <= 1:
            raise UserError(f"control_guidance_start and _end must rise within 0 to 1, not {start} and {end}")
        hint = embed_hint(net, as_pixels(picture, size))
        if len(hint) not in (1, call.prompts):
            raise UserError(f"{len(hint)} control pictures can't serve {call.prompts} prompts: give one, or one each")
        active = torch.tensor([start <= i / steps and (i + 1) / steps <= end for i in range(steps)])
        residuals = len(net.controlnet_down_blocks) + 1
        by_depth = torch.logspace(-1, 0, residuals) if call.guess_mode else torch.ones(residuals)
        table = scale * active[:, None] * by_depth
        found.append(Steering(hint.repeat_interleave(call.batch // len(hint), 0), table.to(hint.device)))
    return found
