"""Matrix products in 8 bits, through torchao. Weights, gradients and checkpoints keep their precision."""

import re
from collections.abc import Sequence

import torch
from torch import nn

from ..errors import UserError, require
from .lora import DEFAULT_TARGETS, is_adapter

FIRST_GPU = (8, 9)  # Ada
ALIGNED = 16  # what the kernels need of a matrix's sides


def check(device: torch.device) -> None:
    """Refuses --fp8 without torchao or on too old a GPU, before the long work of starting a run."""
    require("torchao")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < FIRST_GPU:
        name = torch.cuda.get_device_name(device)
        raise UserError(f"--fp8 needs an RTX 40, L40, H100 or later, and this is a {name}: leave it out")


def _suits_fp8(layer: nn.Linear, name: str) -> bool:
    """Returns True for attention and MLP layers. Modulation and a LoRA's own matrices are too small to gain."""
    aligned = layer.in_features % ALIGNED == 0 and layer.out_features % ALIGNED == 0
    return aligned and bool(re.search(DEFAULT_TARGETS, name)) and not is_adapter(name)


def convert(blocks: Sequence[nn.Module], emulate: bool) -> None:
    """Converts the blocks' layers to FP8. `emulate` rounds to 8 bits and multiplies in fp32, which needs no GPU."""
    from torchao import float8

    # A weight's gradient sums over the tokens, of which there may be any number.
    config = float8.Float8LinearConfig(pad_inner_dim=True, emulate=emulate)
    for block in blocks:
        float8.convert_to_float8_training(block, module_filter_fn=_suits_fp8, config=config)
    if not any(type(layer).__name__ == "Float8Linear" for layer in blocks[0].modules()):
        raise UserError(f"--fp8 needs a model whose width is a multiple of {ALIGNED}: leave it out")
