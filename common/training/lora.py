"""Training a LoRA, through peft: a frozen base in the precision of the compute, and a few fp32 matrices beside it."""

import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..cli import Flags
from ..console import warn
from ..errors import UserError, require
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


def add_lora(model: nn.Module, blocks: Sequence[nn.Module], rank: int, targets: str | None, dtype: torch.dtype) -> None:
    """Adds a LoRA to a model on the meta device. Alpha is the rank, as every loader assumes of a file without one."""
    peft = require("peft")
    inside = {id(module) for block in blocks for module in block.modules()}
    layers = [
        name
        for name, module in model.named_modules()
        if id(module) in inside and isinstance(module, nn.Linear) and module.weight.requires_grad
    ]
    chosen = [name for name in layers if re.search(targets or DEFAULT_TARGETS, name)]
    if not chosen:
        raise UserError(f"--lora-targets {targets} matches none of the blocks' layers, such as {', '.join(layers[:8])}")
    fsdp.cast(model, dtype)
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="|".join(map(re.escape, chosen)))
    with torch.device("meta"):
        peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    fsdp.cast(model, torch.float32, is_adapter)


class _View:
    """Some of a model's parameters, under the names that they had without peft."""

    def __init__(self, model: nn.Module, adapters: bool) -> None:
        named = model.named_parameters()
        self._named = [(name.replace(".base_layer.", "."), p) for name, p in named if is_adapter(name) == adapters]

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self._named)

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self._named)


def base_of(model: nn.Module) -> Any:
    """Returns the model without any LoRA's parameters, as `Weights` can fill it."""
    return _View(model, adapters=False)


def start_adapters(model: nn.Module, seed: int) -> None:
    """Initialises the LoRA's matrices as peft does, but each from its own seed, so that no sharding changes them."""

    def source(name: str, shape: torch.Size, rows: slice) -> Tensor:
        if ".lora_B." in name:
            return torch.tensor(0.0)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        bound = shape[1] ** -0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)[rows]

    adapters: Any = _View(model, adapters=True)
    fsdp.fill(adapters, source)
