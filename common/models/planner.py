"""Choosing the fastest plan that fits the GPU and the host. Training and sampling each list their own plans."""

import math
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch

from ..console import log
from ..errors import UserError
from ..runtime import devices, ranks
from .footprint import EncoderSizes
from .frozen import Frozen, Placement

GIB = 2**30
CONTEXT = 0.75 * GIB  # for CUDA's own memory, or a tenth of a smaller GPU
SLACK = 0.05  # the share of a GPU that is left for the kernels' workspaces and the allocator's gaps
ASSUMED_GIB = 80  # in a dry run on a machine without a GPU


class Budget(NamedTuple):
    """The bytes that one rank has."""

    card: float
    host: float

    @property
    def gpu(self) -> float:
        """Returns what a plan may take of the card."""
        return self.card * (1 - SLACK) - min(CONTEXT, self.card / 10)


def find_budget(device: torch.device, gib: float | None) -> Budget | None:
    """Returns the least that any rank has, or None on a CPU, where --gpu-memory may still ask for a plan."""
    if device.type != "cuda" and not gib:
        return None
    everyone = ranks.gather(
        (socket.gethostname(), gib * GIB if gib else torch.cuda.mem_get_info(device)[0], devices.free_memory())
    )
    nodes = [node for node, _, _ in everyone]
    return Budget(min(card for _, card, _ in everyone), min(free / nodes.count(node) for node, _, free in everyone))


def dry_run_budget(gib: float | None) -> Budget:
    """Returns a budget without a limit on the host, since the job may run on another machine."""
    if not (gib or torch.cuda.is_available()):
        log(f"there is no GPU here, so the plan is for {ASSUMED_GIB} GiB: --gpu-memory gives another size")
    card = gib * GIB if gib else torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else ASSUMED_GIB * GIB
    return Budget(card, math.inf)


@dataclass(frozen=True)
class MemoryPlan:
    """What training's and sampling's plans share. The default keeps everything on the GPU."""

    batch: int = 1  # samples in one call
    placement: Placement = Placement()  # noqa: RUF009
    encoder_stays: bool = False  # whether texts are still encoded once the transformer is there
    encoder_streams: bool = False
    tiles: bool = False  # whether the VAE works in tiles, which is the only choice that changes a result
    prepares: bool = True  # whether what no step changes is computed once, if the weights are all on the GPU

    @property
    def is_prepared(self) -> bool:
        return self.prepares and not self.placement.streamed and self.placement.shards == 1

    def choices(self, blocks: int) -> list[str]:
        """Returns, in words, what the plan does to save memory."""
        placement = self.placement
        where = "streams from the host" if self.encoder_streams else "stays on the GPU"
        return [
            *[f"the frozen weights are sharded over {placement.shards} ranks"] * (placement.shards > 1),
            *["one expert is on the GPU at a time"] * placement.turns,
            *["modulation is computed ahead"] * placement.ahead,
            *[f"{placement.streamed} of {blocks} blocks stream from the host"] * bool(placement.streamed),
            f"the text encoder {where}" if self.encoder_stays else "the text encoder leaves before the model arrives",
            *["until then it streams from the host"] * (self.encoder_streams and not self.encoder_stays),
            *["the VAE works in tiles, which changes its result slightly"] * self.tiles,
        ]


Plan = TypeVar("Plan", bound=MemoryPlan)


class Usage(NamedTuple):
    """A plan's bytes on one rank, by what they are for."""

    stages: Mapping[str, Mapping[str, float]]  # on the GPU
    host: Mapping[str, float]
    host_at_first: float = 0  # while only the text encoder is there

    @property
    def fullest(self) -> str:
        return max(self.stages, key=lambda stage: sum(self.stages[stage].values()))

    @property
    def gpu_bytes(self) -> float:
        return sum(self.stages[self.fullest].values())

    @property
    def host_bytes(self) -> float:
        return max(sum(self.host.values()), self.host_at_first)

    def fits(self, budget: Budget) -> bool:
        return self.gpu_bytes <= budget.gpu and self.host_bytes <= budget.host


def with_encoder(
    plan: MemoryPlan, sizes: EncoderSizes, texts: int, stages: Mapping[str, dict[str, float]], host: dict[str, float]
) -> Usage:
    """Adds the text encoders, which take so many texts at once, to the stages and the host of the other models."""
    working = {"text encoders": sizes.clip + (sizes.visiting if plan.encoder_streams else sizes.weights)}
    working["activations"] = sizes.activations * texts
    waiting = sizes.weights * plan.encoder_streams
    if not plan.encoder_stays:
        return Usage({**stages, "encoding texts": dict(working)}, host, waiting)
    resting = sizes.clip + sizes.weights - waiting
    stages = {stage: parts | {"text encoders": resting} for stage, parts in stages.items()}
    return Usage(stages | {"encoding texts": next(iter(stages.values())) | working}, host | {"text encoder": waiting})


def with_and_without_turns(plan: Plan, frozen: Frozen | None) -> list[Plan]:
    """Returns the plan with two experts taking turns, and then as it is, which needs less of the host's memory."""
    has_experts = frozen and frozen.depth < len(frozen.blocks)
    return [replace(plan, placement=replace(plan.placement, turns=True)), plan] if has_experts else [plan]


def without_needless_turns(plan: Plan, usage: Callable[[Plan], Usage], budget: Budget) -> Plan:
    """Returns the plan with both experts on the GPU, if they fit there."""
    together = replace(plan, placement=replace(plan.placement, turns=False))
    return together if usage(together).fits(budget) and not plan.placement.streamed else plan


def streaming_more(plan: Plan, frozen: Frozen) -> Iterator[Plan]:
    """Yields the plan with one more block on the host each time."""
    for streamed in range(plan.placement.streamed + 1, frozen.depth + 1):
        yield replace(plan, placement=replace(plan.placement, streamed=streamed))


def in_gib(size: float) -> str:
    return f"{size / GIB:,.1f}" if size >= GIB / 10 else f"{size / GIB:.2g}"


def _listed(parts: Mapping[str, float]) -> str:
    total = sum(parts.values())
    return ", ".join(f"{in_gib(size)} {name}" for name, size in parts.items() if size > total / 200)


def describe(plan: MemoryPlan, usage: Usage, budget: Budget, blocks: int) -> None:
    """Prints the plan in three lines."""
    log(f"plan: {'; '.join(plan.choices(blocks))}")
    room = f"{in_gib(usage.gpu_bytes)} of {in_gib(budget.card)} GiB"
    log(f"  GPU: {room}, while {usage.fullest} ({_listed(usage.stages[usage.fullest])})")
    parts = usage.host if sum(usage.host.values()) >= usage.host_at_first else {"text encoder": usage.host_at_first}
    log(f"  host: {in_gib(usage.host_bytes)} GiB for each rank" + f" ({_listed(parts)})" * bool(usage.host_bytes))


def choose(plans: Iterable[Plan], usage: Callable[[Plan], Usage], budget: Budget, cures: Mapping[str, str]) -> Plan:
    """Returns the first of `plans` that fits. cures: what would help on the "gpu" and on the "host"."""
    least_gpu, least_host = math.inf, math.inf
    for plan in plans:
        needs = usage(plan)
        if needs.fits(budget):
            return plan
        least_gpu = min(least_gpu, needs.gpu_bytes)
        least_host = min(least_host, needs.host_bytes if needs.gpu_bytes <= budget.gpu else math.inf)
    if least_host < math.inf:
        sizes = f"needs {in_gib(least_host)} GiB of host memory for each rank, and has {in_gib(budget.host)}"
        raise UserError(f"on a GPU of {in_gib(budget.card)} GiB this job {sizes}: {cures['host']}")
    card = min(least_gpu / (0.9 - SLACK), (least_gpu + CONTEXT) / (1 - SLACK))
    raise UserError(f"this job needs a GPU of {in_gib(card * 1.02)} GiB, and has {in_gib(budget.card)}: {cures['gpu']}")


def halvings(largest: int) -> list[int]:
    """Returns a batch size, its half, and so on down to 1."""
    return [largest, *halvings(math.ceil(largest / 2))] if largest > 1 else [1]
