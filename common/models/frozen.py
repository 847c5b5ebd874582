"""Where a transformer's frozen weights live, in sampling and under a LoRA: their sizes, and loading them there.

The blocks' matrices may be quantised, streamed from the host, or sharded over ranks. All else stays whole on the GPU.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..errors import UserError
from ..runtime import fsdp, ranks
from ..runtime.fsdp import Source
from ..runtime.streaming import SLOTS, Copy, Streamer, Turns, host_arena
from .experts import Experts, experts_of
from .family import Family
from .fusing import fuse, pieces
from .modulation import ROWS, ModulationAhead
from .quantize import KINDS, FP8Linear, QuantizedLinear, quantize, suits_fp8
from .weights import Weights

ALIGNMENT = 256  # bytes, at a multiple of which each matrix begins
# It returns some rows of a matrix that a file has in FP8, and their scales.
ReadFP8 = Callable[[str, slice], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Placement:
    """How frozen weights are kept. By default they are all on each GPU."""

    streamed: int = 0  # blocks whose matrices wait on the host, of each expert
    shards: int = 1  # ranks that share each block's matrices
    ahead: bool = False  # whether the modulation layers wait on the host, and are computed ahead
    turns: bool = False  # whether the other blocks are on the GPU only while their expert runs

    def is_streamed(self, block: int, blocks: int) -> bool:
        """Spreads the streamed blocks evenly, so that the others' work hides their journey."""
        return (block + 1) * self.streamed // blocks > block * self.streamed // blocks


class Sizes(NamedTuple):
    """The bytes that a placement takes on one rank."""

    resident: int
    slots: int  # on the GPU, for blocks in transit
    host: int
    traffic: int  # from the host, in one pass over the blocks
    modulation: int  # from the host, in one pass over the modulation layers
    table: int  # the outputs of that pass
    visit: int  # the largest modulation layer, as that pass has it on the GPU


@dataclass(eq=False)
class _Matrix:
    name: str  # in the files
    layer: Any
    dtype: torch.dtype  # as it is kept
    is_modulation: bool

    def rows_of_shard(self, shards: int) -> int:
        return math.ceil(self.layer.out_features / shards)

    def shard_bytes(self, shards: int = 1) -> int:
        return self.rows_of_shard(shards) * self.layer.in_features * self.dtype.itemsize

    @property
    def widened_bytes(self) -> int:
        """Returns the size of the copy that an 8-bit matrix needs for its product."""
        return self.layer.weight.nbytes if self.dtype.itemsize == 1 else 0

    def view(self, memory: Tensor) -> Tensor:
        """Returns some bytes as rows. `.data` hides from autograd that a slot is written to between the passes."""
        return memory.data.view(self.dtype).view(-1, self.layer.in_features)


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _carve(memory: Tensor, sizes: Sequence[int]) -> Iterator[Tensor]:
    start = 0
    for size in sizes:
        yield memory[start : start + size]
        start += _aligned(size)


def stored_name(name: str) -> str:
    """Returns the name that a parameter had before a LoRA was put around its layer."""
    return name.replace(".base_layer.", ".")


class Frozen:
    """The frozen weights of a model on the meta device, whose parameters have their precision already.

    kind: "int8" or "fp8", to quantise the blocks' matrices. in_fp8: those that stay in their file's FP8, by name.
    fused: for a model that only samples. fp8_products: the blocks multiply in 8 bits, and need a `kind` of "fp8".
    """

    def __init__(
        self,
        family: Family,
        model: nn.Module,
        kind: str | None = None,
        in_fp8: Mapping[str, torch.dtype] | None = None,
        fused: bool = False,
        fp8_products: bool = False,
    ) -> None:
        self.family, self.model, self._kind, self._fp8_products = family, model, kind, fp8_products
        self._homes: dict[_Matrix, tuple[Tensor, dist.ProcessGroup | None]] = {}
        self.shapes = {stored_name(name): tuple(p.shape) for name, p in model.named_parameters() if not p.requires_grad}
        stored = in_fp8 or {}
        self._parts = fuse(family, model, stored) if fused else {}
        self.in_fp8 = {
            **stored,
            **{name: stored[parts[0]] for name, parts in self._parts.items() if parts[0] in stored},
        }
        self.blocks = family.blocks(model)
        self.depth = len(self.blocks) // len(experts_of(model))  # an expert's blocks
        self._turns: Turns | None = None
        names: dict[Tensor, str] = {parameter: stored_name(name) for name, parameter in model.named_parameters()}

        def matrix(layer: nn.Linear, within: str) -> _Matrix:
            dtype = self.in_fp8.get(names[layer.weight]) or (KINDS[kind] if kind else layer.weight.dtype)
            return _Matrix(names[layer.weight], layer, dtype, within in family.modulation_layers)

        self._matrices = [
            [matrix(layer, name) for name, layer in block.named_modules() if _is_frozen_linear(layer)]
            for block in self.blocks
        ]
        inside = {each.layer.weight for block in self._matrices for each in block}
        self._others = {name: p for name, p in model.named_parameters() if not p.requires_grad and p not in inside}
        found = {name for block in self.blocks for name, _ in block.named_modules()} & family.modulation_layers.keys()
        is_trained = (name in found and not _is_frozen_linear(m) for b in self.blocks for name, m in b.named_modules())
        self.can_modulate_ahead = bool(found) and not any(is_trained)

    @property
    def widened(self) -> int:
        """Returns the bytes of the largest copy that an 8-bit matrix needs for its product."""
        return max((m.widened_bytes for block in self._matrices for m in block), default=0)

    def offloaded(self) -> Placement:
        """Returns the placement that leaves the least on the GPU."""
        return Placement(self.depth, ahead=self.can_modulate_ahead)

    def _split(self, placement: Placement) -> tuple[list[list[_Matrix]], list[_Matrix]]:
        """Returns each block's matrices, and those that are computed ahead."""
        ahead = [m for block in self._matrices for m in block if m.is_modulation and placement.ahead]
        return [[m for m in block if not (m.is_modulation and placement.ahead)] for block in self._matrices], ahead

    def _on_host(self, placement: Placement) -> list[bool]:
        return [placement.is_streamed(number % self.depth, self.depth) for number in range(len(self.blocks))]

    def _staying(self, placement: Placement) -> list[list[int]]:
        """Returns, for each expert, this rank's bytes of each matrix in the blocks that do not stream."""
        blocks = [[] if away else each for each, away in zip(self._split(placement)[0], self._on_host(placement))]
        experts = (blocks[start : start + self.depth] for start in range(0, len(blocks), self.depth))
        return [[m.shard_bytes(placement.shards) for block in own for m in block] for own in experts]

    def sizes(self, placement: Placement) -> Sizes:
        blocks, ahead = self._split(placement)
        shards = placement.shards
        own = [sum(_aligned(m.shard_bytes(shards)) for m in block) for block in blocks]
        on_host, staying = self._on_host(placement), [sum(map(_aligned, each)) for each in self._staying(placement)]
        whole = [sum(_aligned(m.shard_bytes(shards) * shards) for m in block) for block in blocks]
        travelling = [size for size, away in zip(whole, on_host) if away or shards > 1]
        scales = sum(4 * m.layer.out_features for block in self._matrices for m in block if m.dtype.itemsize == 1)
        traffic = sum(size for size, away in zip(own, on_host) if away)
        modulation = sum(_aligned(m.shard_bytes()) for m in ahead)
        return Sizes(
            resident=(max if placement.turns else sum)(staying)
            + scales
            + sum(x.nbytes for x in (*self._others.values(), *self.model.buffers())),
            slots=sum(max(travelling[slot::SLOTS], default=0) for slot in range(SLOTS)),
            host=traffic + modulation + sum(staying) * placement.turns,
            traffic=traffic // len(staying),
            modulation=modulation,
            table=sum(ROWS * m.layer.out_features * m.layer.bias.itemsize for m in ahead),
            visit=max((m.shard_bytes() + m.widened_bytes for m in ahead), default=0),
        )

    def load(
        self, placement: Placement, source: Source, read_fp8: ReadFP8 | None, device: torch.device, pin: bool = True
    ) -> ModulationAhead | None:
        """Reads the weights into their places, a tensor at a time. With shards, all ranks call it."""
        if device.type == "cpu":
            fsdp.check_host_memory(sum(self.sizes(placement)[:3]))
        for name, parameter in self._others.items():
            values = self._read(source, stored_name(name), slice(None)).to(device, parameter.dtype, copy=True)
            owner, _, own_name = name.rpartition(".")
            self._others[name] = nn.Parameter(values, requires_grad=False)
            setattr(self.model.get_submodule(owner), own_name, self._others[name])
        blocks, ahead = self._split(placement)
        shards = placement.shards
        group = ranks.subgroup(shards) if shards > 1 else None
        on_host = self._on_host(placement)

        def fill(matrix: _Matrix, home: Tensor, group: dist.ProcessGroup | None) -> None:
            self._homes[matrix] = home, group
            self._fill(matrix, matrix.view(home), source, read_fp8, device, group)

        waiting = [m.shard_bytes() for m in ahead]
        waiting += [m.shard_bytes(shards) for block, away in zip(blocks, on_host) if away for m in block]
        arena = host_arena(self.sizes(placement).host, pin and device.type == "cuda")
        homes, staying = _carve(arena, waiting), self._places(placement, arena[sum(map(_aligned, waiting)) :], device)
        for matrix, home in zip(ahead, homes):
            fill(matrix, home, None)
            _set_weight(matrix, home)

        travelling = [number for number, away in enumerate(on_host) if away or group]
        sizes = {number: [m.shard_bytes(shards) * shards for m in blocks[number]] for number in range(len(blocks))}
        longest = (
            max((sum(map(_aligned, sizes[n])) for n in travelling[slot::SLOTS]), default=0) for slot in range(SLOTS)
        )
        slots = [torch.empty(size, dtype=torch.uint8, device=device) for size in longest]
        copies: dict[int, list[Copy]] = {number: [] for number in travelling}
        for number, block in enumerate(blocks):
            places = _carve(slots[travelling.index(number) % SLOTS], sizes[number]) if number in copies else None
            for matrix in block:
                stored, home = [next(homes)] * 2 if on_host[number] else next(staying)
                fill(matrix, stored, group)
                _set_weight(matrix, place := next(places) if places else home)
                copies.get(number, []).append((home, place))
        if copies:
            experts = enumerate(experts_of(self.model))
            own = {each: [self.blocks[n] for n in copies if n // self.depth == number] for number, each in experts}
            Streamer(own, list(copies.values()), device, group)
        layers, embed = self.family.modulation_layers, self.family.modulation_input
        return ModulationAhead(self.model, self.blocks, layers, embed) if ahead else None

    def _places(self, placement: Placement, arena: Tensor, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Returns where each matrix that does not stream is kept, and its place on the GPU. Turns part the two."""
        staying = self._staying(placement)
        if not (placement.turns and isinstance(self.model, Experts)):
            return ((x := torch.empty(size, dtype=torch.uint8, device=device), x) for own in staying for size in own)
        homes = list(_carve(arena, [sum(map(_aligned, own)) for own in staying]))
        turns = self._turns = Turns(homes, device)
        self.model.bring = turns.bring
        return (pair for home, own in zip(homes, staying) for pair in zip(_carve(home, own), _carve(turns.memory, own)))

    def refill(self, changed: Set[str], weights: Weights, device: torch.device) -> None:
        """Reads the stored tensors that have `changed` again, into the places that they have."""

        def is_changed(name: str) -> bool:
            return not changed.isdisjoint(self._parts.get(name, [name]))

        matrices = [matrix for matrix in self._homes if is_changed(matrix.name)]
        if not self._kind and any(matrix.name in self.in_fp8 for matrix in matrices):
            cure = 'give it to load_pipeline as `lora`, or pass quantize="fp8" to have the result rounded'
            raise UserError(f"this LoRA changes matrices that are kept in their file's FP8: {cure}")
        if device.type == "cuda":
            torch.cuda.synchronize()  # the side stream may still be reading the host's copies
        if self._turns:
            self._turns.held = None

        def source(name: str, shape: torch.Size, rows: slice) -> Tensor:
            return weights.read(name, rows, device)

        for name in filter(is_changed, self._others):
            self._others[name].copy_(self._read(source, name, slice(None)))
        untouched = weights.in_fp8

        def read_fp8(dtype: torch.dtype, name: str, rows: slice) -> tuple[Tensor, Tensor]:
            if name in untouched:
                return weights.read_fp8(name, rows)
            return quantize(weights.read(name, rows, device).to(device), dtype)

        for matrix in matrices:
            home, group = self._homes[matrix]
            self._fill(matrix, matrix.view(home), source, functools.partial(read_fp8, matrix.dtype), device, group)

    def _pieces(self, name: str, rows: slice) -> list[tuple[str, slice]]:
        parts = self._parts.get(name)
        return pieces(parts, self.shapes[parts[0]][0], rows) if parts else [(name, rows)]

    def _read(self, source: Source, name: str, rows: slice) -> Tensor:
        found = [source(part, torch.Size(self.shapes[part]), span) for part, span in self._pieces(name, rows)]
        return torch.cat(found) if found[1:] else found[0]

    def _fill(
        self,
        matrix: _Matrix,
        home: Tensor,
        source: Source,
        read_fp8: ReadFP8 | None,
        device: torch.device,
        group: dist.ProcessGroup | None,
    ) -> None:
        """Reads this rank's rows into `home`. An 8-bit layer gets the scales of all its rows."""
        layer, start = matrix.layer, len(home) * (group.rank() if group else 0)
        rows = slice(start, min(start + len(home), layer.out_features))
        scale, is_narrow, done = torch.ones(len(home), 1, device=device), matrix.dtype.itemsize == 1, 0
        for part, span in self._pieces(matrix.name, rows) if start < rows.stop else ():
            if read_fp8 and matrix.name in self.in_fp8:
                values, scales = read_fp8(part, span)
            else:
                values = source(part, torch.Size(self.shapes[part]), span)
                values, scales = quantize(values.to(device), matrix.dtype) if is_narrow else (values, scale)
            home[done : done + span.stop - span.start].copy_(values)
            if is_narrow:
                scale[done : done + span.stop - span.start].copy_(scales)
            done += span.stop - span.start
        if not is_narrow:
            return
        if group:
            own, scale = scale, scale.new_empty(len(home) * group.size(), 1)
            dist.all_gather_into_tensor(scale, own, group)
        if isinstance(layer, QuantizedLinear):  # it is being refilled, and a graph may hold its scales' address
            layer.scale.copy_(scale[: layer.out_features])
            return
        multiplies = self._fp8_products and matrix.dtype == KINDS["fp8"] and suits_fp8(layer, matrix.name)
        layer.__class__, layer.scale = FP8Linear if multiplies else QuantizedLinear, scale[: layer.out_features]


def _is_frozen_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and not layer.weight.requires_grad


def _set_weight(matrix: _Matrix, memory: Tensor) -> None:
    matrix.layer.weight = nn.Parameter(matrix.view(memory)[: matrix.layer.out_features], requires_grad=False)
