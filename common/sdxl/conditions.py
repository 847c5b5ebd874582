"""The UNet's text and size conditioning, with the negative prompt's rows first, and warnings of ignored arguments."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from .call import Call, Size, Text
from .embeddings import Embeddings
from .text import Reading, count_windows, encode_prompt, unread_syntax


def _per_prompt(text: Text, name: str, count: int) -> Sequence[str | None]:
    texts = [text] * count if text is None or isinstance(text, str) else list(text)
    if len(texts) != count:
        raise UserError(f"{name} has {len(texts)} texts for {count} prompts: give one, or one for each")
    return texts


def encode_text(stock: Any, call: Call, guided: bool, embeddings: Embeddings) -> tuple[Tensor, Tensor]:
    """Returns the features (rows, L, D) and the pooled features (rows, P) of a call's prompts."""
    reading = Reading(call.prompt_weights, embeddings)
    sides = ["negative_", ""] if guided else [""]
    texts = {}  # each side's pairs of texts for the two encoders
    for side in sides:
        names = (f"{side}prompt", f"{side}prompt_2")
        texts[side] = list(zip(*(_per_prompt(getattr(call, name), name, call.prompts) for name in names)))
    given = {side: getattr(call, f"{side}prompt_embeds") for side in sides}
    window = stock.tokenizer_2.model_max_length
    windows = max(
        count_windows(stock, *(text for pair in texts[side] for text in pair), reading=reading)
        if given[side] is None
        else max(given[side].shape[1] // window, 1)
        for side in sides
    )

    @functools.cache
    def encode(text: str | None, text_2: str | None, clip_skip: int) -> tuple[Tensor, Tensor]:
        return encode_prompt(stock, text, windows, reading._replace(clip_skip=clip_skip), text_2)

    halves = []
    for side in sides:
        features, pooled = given[side], getattr(call, f"{side}pooled_prompt_embeds")
        if features is None:
            clip_skip = 0 if side else call.clip_skip or 0  # diffusers skips for the prompt only
            features, own = map(torch.cat, zip(*(encode(*pair, clip_skip) for pair in texts[side])))
            pooled = own if pooled is None else pooled
        halves.append([x.to(stock.text_encoder_2.device, stock.unet.dtype) for x in (features, pooled)])
    shapes = {tuple(features.shape) for features, _ in halves}
    if len(shapes) > 1 or halves[0][0].shape[2] != stock.unet.config.cross_attention_dim:
        wanted = f"(prompts, tokens, {stock.unet.config.cross_attention_dim})"
        raise UserError(f"prompt_embeds and the negative ones must both be {wanted}, not {sorted(shapes)}")
    features, pooled = (torch.cat(parts).repeat_interleave(call.num_images_per_prompt, 0) for parts in zip(*halves))
    return features, pooled


def size_count(stock: Any) -> int:
    """Returns how many time ids the UNet takes: 6, or 5 if it is a refiner."""
    config = stock.unet.config
    sizes = config.projection_class_embeddings_input_dim - stock.text_encoder_2.config.projection_dim
    return sizes // config.addition_time_embed_dim


def time_ids(stock: Any, call: Call, size: Size, guided: bool) -> Tensor:
    """Returns (rows, 6): the original size, the crop's corner and the target size.

    A refiner takes an aesthetic score in place of the target size, which makes (rows, 5).
    """
    original, target = call.original_size or size, call.target_size or size
    own: list[float] = [*original, *call.crops_coords_top_left, *target]
    negative = own
    corner = call.negative_crops_coords_top_left
    if call.negative_original_size or call.negative_target_size or any(corner):
        negative = [*(call.negative_original_size or original), *corner, *(call.negative_target_size or target)]
    if size_count(stock) == 5:
        own, negative = [*own[:4], call.aesthetic_score], [*negative[:4], call.negative_aesthetic_score]
    return torch.tensor([negative, own] if guided else [own], dtype=torch.float32).repeat_interleave(call.batch, 0)


def ignored(call: Call, guided: bool, steered: bool) -> dict[str, str]:
    """Returns a warning for each kind of argument that the call ignores. `steered` says if there is a ControlNet."""
    given = (call.prompt, call.prompt_2, call.negative_prompt, call.negative_prompt_2)
    texts = [text for each in given for text in ([each] if isinstance(each, str) else each or ())]
    idle = {  # for each argument: whether it is ignored, and what it needs
        "the negative prompt": (call.negative_prompt and not guided, "guidance, by a UNet that is not distilled"),
        "--guidance-rescale": (call.guidance_rescale and not guided, "guidance"),
        "--strength": (call.strength is not None and call.image is None and not call.two_pass, "--init-image"),
        "controlnet_conditioning_scale": (call.controlnet_conditioning_scale and not steered, "a ControlNet"),
    }
    found = unread_syntax(texts, call.prompt_weights)
    return found | {name: f"{name} is not applied: it needs {need}" for name, (unused, need) in idle.items() if unused}
