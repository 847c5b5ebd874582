"""Training a LoRA: a frozen base, and a few fp32 matrices beside it."""

import contextlib
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ..cli import Flags
from ..console import warn
from ..errors import UserError
from ..models.checkpoint_files import is_checkpoint
from ..models.family import ATTENTION_AND_MLP
from ..models.load import Model
from ..runtime import fsdp

DEFAULT_TARGETS = ATTENTION_AND_MLP  # modulation sees only the timestep, and has no use for a new subject
EVERY_LAYER = "(?#every linear layer, also outside the blocks)"  # a pattern that is only a comment


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def keep_checkpoint(init: Model, flags: Flags) -> None:
    """Protects the checkpoint that a run starts from against --keep, since a LoRA and a resumed run need it."""
    note = Path(init.name, "KEPT.txt")  # --keep spares a checkpoint that has any other file in it
    if is_checkpoint(note.parent) and not note.exists():
        try:
            note.write_text(f"The run in {Path(flags.out).name} starts from this checkpoint.\n", errors="replace")
        except OSError as error:
            warn(f"this run needs {init.name}, which can't be marked for its own run to keep: {error}")


class LoraLinear(nn.Module):
    """A frozen layer with a LoRA beside it. Its parts have peft's names, which checkpoints hold."""

    is_on = True

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base_layer = base
        self.lora_A = nn.ModuleDict({"default": nn.Linear(base.in_features, rank, bias=False, device="meta")})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(rank, base.out_features, bias=False, device="meta")})

    @property
    def weight(self) -> Tensor:
        return self.base_layer.weight

    @property
    def bias(self) -> Tensor:
        return self.base_layer.bias

    def forward(self, x: Tensor) -> Tensor:
        down, up = self.lora_A["default"], self.lora_B["default"]
        return self.base_layer(x) + up(down(x)) if self.is_on else self.base_layer(x)


@contextlib.contextmanager
def switched_off(model: nn.Module, off: bool = True) -> Iterator[None]:
    """Runs the base model alone, if `off`."""
    layers = [layer for layer in model.modules() if isinstance(layer, LoraLinear)]
    try:
        for layer in layers:
            layer.is_on = not off
        yield
    finally:
        for layer in layers:
            layer.is_on = True


def add_lora(model: nn.Module, blocks: Sequence[nn.Module], rank: int, targets: str | None, dtype: torch.dtype) -> None:
    """Adds a LoRA to a model on the meta device. Alpha is the rank, as every loader assumes of a file without one."""
    inside = {id(module) for part in ([model] if targets == EVERY_LAYER else blocks) for module in part.modules()}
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
