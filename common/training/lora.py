"""Training a LoRA: a frozen base, and a few fp32 matrices beside it."""

import contextlib
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from ..cli import Flags
from ..console import warn
from ..errors import UserError
from ..models.checkpoint_files import is_checkpoint
from ..models.experts import split_prefix
from ..models.family import ATTENTION_AND_MLP
from ..models.load import Model
from ..runtime import fsdp

DEFAULT_TARGETS = ATTENTION_AND_MLP  # modulation sees only the timestep, and has no use for a new subject
EVERY_LAYER = "(?#every linear layer, also outside the blocks)"  # a pattern that is only a comment
Start = Mapping[str, tuple[Tensor, Tensor, float]]  # a layer's up and down matrices, and its alpha / rank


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

    def __init__(self, base: nn.Linear, rank: int, scale: float = 1.0) -> None:
        """scale: alpha / rank."""
        super().__init__()
        self.base_layer, self.scale = base, scale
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
        if not self.is_on:
            return self.base_layer(x)
        return self.base_layer(x) + up(down(x) if self.scale == 1 else self.scale * down(x))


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


def _trainable(model: nn.Module, parts: Sequence[nn.Module]) -> dict[str, nn.Linear]:
    inside = {module for part in parts for module in part.modules()}
    layers = {name: module for name, module in model.named_modules() if module in inside}
    return {name: each for name, each in layers.items() if isinstance(each, nn.Linear) and each.weight.requires_grad}


def take_start(init: Model) -> Start:
    """Returns the matrices of --init-lora that are to be trained. All else in it stays merged into the base."""
    if init.spec.sigmas != init.recorded.sigmas:
        raise UserError("--init-lora is distilled, and training would undo that: continue the LoRA that it was made of")
    with torch.device("meta"):
        model = init.family.build(init.config)
    init.weights.merger.check_clip(bool(init.config.pooled_dim))
    start = init.weights.merger.take_factors(_trainable(model, [model]))
    if not start:
        raise UserError(
            "--init-lora has no matrices for the transformer's linear layers, which are all that is trained"
        )
    if init.family.has_experts and len({split_prefix(name)[0] for name in start}) == 1:
        raise UserError("--init-lora is for one of the two experts: give it twice, with the other's file too")
    init.weights.as_plain_lora()  # this refuses what the result could not hold
    return start


def add_lora(model: nn.Module, blocks: Sequence[nn.Module], flags: Flags, dtype: torch.dtype) -> None:
    """Adds the LoRA that the flags ask for to a model on the meta device. Alpha is the rank by default."""
    targets, rank = flags.lora_targets, flags.lora_rank
    layers = _trainable(model, [model] if targets == EVERY_LAYER or flags.lora_start else blocks)
    usual = (rank, (flags.lora_alpha or rank) / rank)
    chosen = {name: usual for name in layers if re.search(targets or DEFAULT_TARGETS, name)}
    if flags.lora_start:
        chosen = {name: (len(down), scale) for name, (_, down, scale) in flags.lora_start.items()}
    if not chosen:
        some = ", ".join(list(layers)[:8])
        raise UserError(f"--lora-targets {targets} matches none of the blocks' layers, such as {some}")
    fsdp.cast(model.requires_grad_(False), dtype)
    for name, own in chosen.items():
        model.set_submodule(name, LoraLinear(layers[name], *own))


def start_adapters(model: nn.Module, seed: int, start: Start) -> None:
    """Gives the LoRA its `start`, or else peft's. Each matrix has its own seed, so that no sharding changes it."""

    def source(name: str, shape: torch.Size, rows: slice) -> Tensor:
        if start:
            up, down, _ = start[name.partition(".lora_")[0]]
            return (down if ".lora_A." in name else up)[rows]
        if ".lora_B." in name:
            return torch.tensor(0.0)
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        bound = shape[1] ** -0.5
        return torch.empty(shape).uniform_(-bound, bound, generator=generator)[rows]

    fsdp.fill(model, source, is_adapter)
