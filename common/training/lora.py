"""Training a LoRA: a frozen base, and a few fp32 matrices beside it."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ..cli import Flags
from ..console import warn
from ..errors import UserError
from ..models.checkpoint_files import is_checkpoint
from ..models.load import Model
from ..runtime import fsdp

# This matches attention and MLP. Modulation sees only the timestep, and has no use for a new subject.
DEFAULT_TARGETS = r"^(?!.*(norm|_mod\b|modulation))"


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def secure_base(init: Model, flags: Flags) -> None:
    """Protects an --init checkpoint from --keep, since a LoRA and a resumed run need it. Refuses a LoRA of a LoRA."""
    if flags.lora_rank and "base" in init.record:
        cure = "raise --steps in that run, with --new-data for other pictures, or merge it with export_model.py"
        raise UserError(f"--init '{init.name}' is a LoRA itself: {cure}")
    note = Path(init.name, "KEPT.txt")  # --keep spares a checkpoint that has any other file in it
    if is_checkpoint(note.parent) and not note.exists():
        try:
            note.write_text(f"The run in {Path(flags.out).name} starts from this checkpoint.\n", errors="replace")
        except OSError as error:
            warn(f"this run needs {init.name}, which can't be marked for its own run to keep: {error}")


class LoraLinear(nn.Module):
    """A frozen layer with a LoRA beside it. Its parts have peft's names, which checkpoints hold."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base_layer = base
        self.lora_A = nn.ModuleDict({"default": nn.Linear(base.in_features, rank, bias=False, device="meta")})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank, base.out_features, bias=False, device="meta")})

    @property
    def bias(self) -> Tensor:
        return self.base_layer.bias

    def forward(self, x: Tensor) -> Tensor:
        down, up = self.lora_A["default"], self.lora_B["default"]
        return self.base_layer(x) + up(down(x))


def add_lora(model: nn.Module, blocks: Sequence[nn.Module], rank: int, targets: str | None, dtype: torch.dtype) -> None:
    """Adds a LoRA to a model on the meta device. Alpha is the rank, as every loader assumes of a file without one."""
    inside = {id(module) for block in blocks for module in block.modules()}
    layers = {
        name: module
        for name, module in model.named_modules()
        if id(module) in inside and isinstance(module, nn.Linear) and module.weight.requires_grad
    }
    chosen = [name for name in layers if re.search(targets or DEFAULT_TARGETS, name)]
    if not chosen:
        some = ", ".join(list(layers)[:8])
        raise UserError(f"--lora-targets {targets} matches none of the blocks' layers, such as {some}")
    fsdp.cast(model.requires_grad_(False), dtype)
    for name in chosen:
        model.set_submodule(name, LoraLinear(layers[name], rank))


def start_adapters(model: nn.Module, seed: int) -> None:
    """Initialises the LoRA's matrices as peft does, but each from its own seed, so that no sharding changes them."""

    def source(name: str, shape: torch.Size, rows: slice) -> Tensor:
        if ".lora_B." in name:
            return torch.tensor(0.0)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        bound = shape[1] ** -0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)[rows]

    fsdp.fill(model, source, is_adapter)
