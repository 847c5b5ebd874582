"""A call's control pictures and scales, as tensors for each ControlNet."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import UserError
from .call import Call, Size
from .controlnet import embed_hint
from .start import as_pixels


class Steering(NamedTuple):
    hint: Tensor  # (B, C, h, w)
    scales: Tensor  # (steps, residuals)


def _for_each(value: Any, name: str, count: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise UserError(f"{count} ControlNets need as many of {name}, not {len(values)}")
    return values


def control_pictures(call: Call, count: int) -> list[Any]:
    """An entry for each ControlNet: one picture, or one for each prompt."""
    given = call.control_image
    pictures = [] if given is None else list(given) if count > 1 and isinstance(given, list | tuple) else [given]
    if len(pictures) != count:
        raise UserError(f"give a --control-image for each --controlnet, not {len(pictures)} for {count}")
    return pictures


def steer(nets: Sequence[Any], own_scales: Sequence[float], call: Call, size: Size, steps: int) -> list[Steering]:
    """own_scales: those of --controlnet, which the call's replace."""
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
