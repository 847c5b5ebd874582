"""The plans of a training run, from the fastest to the smallest, and the memory that each takes."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from ..cli import Flags
from ..errors import UserError
from ..models import footprint, planner
from ..models.experts import experts_of
from ..models.families import text_family
from ..models.family import Config, Family
from ..models.footprint import Activations, Work, weight_bytes
from ..models.frozen import Frozen, Placement
from ..models.load import vae_dtype
from ..models.planner import Budget, MemoryPlan, Usage
from ..models.spec import ModelSpec
from ..models.text import TEXTS_AT_ONCE
from ..models.vae import VAE
from ..runtime import fsdp
from ..runtime.teams import check_team_size
from .lora import EVERY_LAYER, add_lora
from .optimizer import CHUNK_ELEMENTS, block_matrices

LARGE = 1e9  # parameters in the blocks, above which one sample fills a GPU in a LoRA's run
RESHARD_ABOVE = 2e9
REPLICATED_ON_CPU = 2e8  # trained parameters, up to which each rank keeps them all where there is no plan
NODE = 8  # ranks. A team that only keeps ranks busy is no larger, since its traffic should stay within a node.
KEPT_BATCHES = 32  # of the teacher's trajectories, in distilling


@dataclass(frozen=True)
class TrainingMemory(MemoryPlan):
    """`batch` is the micro-batch. `placement` is for a LoRA's base, and FSDP has all that is trained."""

    team: int = 1  # the ranks that share each sample's tokens
    shards: int = 1  # the ranks that share the trained weights and their optimizer
    recomputed: int = 0  # the first so many blocks
    inputs_on_host: bool = False  # of the recomputed blocks
    reshard: bool = False  # after the forward pass
    offload: bool = False  # of the trained weights and their optimizer

    def choices(self, blocks: int) -> list[str]:
        return [
            f"micro-batches of {self.batch}",
            *[f"each sample is cut over {self.team} ranks"] * (self.team > 1),
            *[f"the trained weights are sharded over {self.shards} ranks"] * (self.shards > 1),
            *[f"{self.recomputed} of {blocks} blocks are recomputed"] * bool(self.recomputed),
            *["their inputs wait on the host"] * self.inputs_on_host,
            *["the trained weights and the optimizer are on the host"] * self.offload,
            *super().choices(blocks),
        ]


@dataclass
class Planner:
    """Plans one rank's memory. `work` is one sample of the largest size, of which a step has up to `samples`."""

    flags: Flags
    family: Family
    config: Config
    spec: ModelSpec | None  # a dry run may not know the VAE and the text encoder
    work: Work
    samples: int
    ranks: int
    dtype: torch.dtype
    in_fp8: Mapping[str, torch.dtype]

    def __post_init__(self) -> None:
        flags = self.flags
        with torch.device("meta"):
            self.model = self.family.build(self.config)
        self.blocks = self.family.blocks(self.model)
        self._experts = len(experts_of(self.model))
        self.depth = len(self.blocks) // self._experts
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self._in_blocks = sum(parameter.numel() for block in self.blocks for parameter in block.parameters())
        fsdp.cast(self.model, self.dtype)
        self.frozen = None
        if flags.lora_rank:
            add_lora(self.model, self.blocks, flags, self.dtype)
            self.frozen = Frozen(self.family, self.model, flags.quantize, self.in_fp8)
        self._shards = fsdp.shard_count(self.ranks, flags.hsdp_shard_dim)
        check_team_size(flags.ranks_per_sample or 1, "--ranks-per-sample", self.ranks)
        self._teams = [size for size in range(1, self.ranks + 1) if self.ranks % size == 0]
        self._activations = functools.cache(self._count_activations)
        self._decoding = functools.cache(self._count_decoding)
        self._trained = functools.cache(self._count_trained)

    def share(self, team: int) -> int:
        """Returns the samples that each team of this size takes in a step."""
        return math.ceil(self.samples * team / self.ranks)

    def _count_activations(self, batch: int, team: int) -> Activations:
        work = self.work._replace(rows=batch, team=team)
        return footprint.training_activations(self.family, self.config, self.model, work, self.dtype)

    @functools.cached_property
    def _vae(self) -> VAE:
        flags, spec = self.flags, self.spec
        if spec and spec.vae and (flags.preview_every or flags.quality):
            with contextlib.suppress(UserError):  # the run then goes on without previews
                return spec.vae_on_meta(vae_dtype(spec, flags.dtype, self.dtype))
        return VAE()

    def _count_decoding(self, tiles: bool) -> int:
        frames, height, width = self.work.extent
        shape = (1 + (frames - 1) * self._vae.temporal, height * self._vae.spatial, width * self._vae.spatial)
        return footprint.vae_activations(self._vae, shape, tiles)

    @functools.cached_property
    def _encoder(self) -> footprint.EncoderSizes:
        if not (self.spec and self.spec.t5):
            return footprint.EncoderSizes(0, 0, 0, 0)
        has_clip = bool(self.config.pooled_dim)
        return footprint.encoder_sizes(self.spec, text_family(self.spec), has_clip, self.dtype, self.work.text)

    def _count_trained(self, reshard: bool, shards: int) -> tuple[float, ...]:
        """Returns the bytes of the lasting state, the gradients, FSDP's two kinds of buffer and Muon's iteration."""

        def count(module: nn.Module) -> int:
            return sum(p.numel() for p in module.parameters() if p.requires_grad or not self.frozen)

        total, in_blocks = count(self.model), [count(block) for block in self.blocks]
        named = dict(self.model.named_parameters())
        muon = block_matrices(self.model, self.blocks) if self.flags.optimizer == "muon" else set()
        matrices = collections.Counter(named[name].shape for name in muon if named[name].requires_grad)
        with_muon = sum(shape.numel() * number for shape, number in matrices.items())
        gathered = total - sum(in_blocks) + 2 * max(in_blocks) if reshard else total / self._experts
        largest = max(*in_blocks, total - sum(in_blocks))
        chunks = (
            shape.numel() * math.ceil(number / (shards if shards > 1 else self.ranks))
            for shape, number in matrices.items()
        )
        return (
            4 * (4 * total - with_muon) / shards,  # weights, EMA, momenta and AdamW's variances
            4 * total / shards,
            self.dtype.itemsize * gathered,
            (self.dtype.itemsize + 4) * largest,  # one block's gradients, as they are summed over the ranks
            4 * self.dtype.itemsize * min(max(chunks, default=0), CHUNK_ELEMENTS),
        )

    def usage(self, plan: TrainingMemory) -> Usage:
        state, gradients, gathered, summing, muon = self._trained(plan.reshard, plan.shards)
        counts, share = self._activations(plan.batch, plan.team), self.share(plan.team)
        host: dict[str, float] = {"trained weights and optimizer": (state + gradients) * plan.offload}
        host["blocks' inputs"] = sum(counts.inputs) * plan.inputs_on_host * self._experts
        is_student = self.flags.lora_targets == EVERY_LAYER
        if is_student and self.spec:
            states = (self.spec.usual_steps + 1) * 4 * self.config.out_channels * math.prod(self.work.extent)
            host["trajectories"] = KEPT_BATCHES * share * states
        state, gradients = (0, 0) if plan.offload else (state, gradients)
        lasting: dict[str, float] = {"trained weights and optimizer": state, "VAE": weight_bytes(self._vae.model)}
        activations = counts.peak(plan.recomputed, plan.inputs_on_host)
        if self.frozen:
            sizes = self.frozen.sizes(plan.placement)
            lasting = {"frozen weights": sizes.resident + sizes.slots, "modulation": 2 * sizes.table} | lasting
            activations += self.frozen.widened
            host["frozen weights"] = sizes.host
        # Gradients appear as activations go, unless an earlier pass has left them or few activations were kept.
        early = gradients if plan.batch < share * self._experts or is_student or plan.recomputed else 0
        early += max(summing - (counts.least - sum(counts.inputs)), 0)  # a block's activations have gone by then
        stages = {
            "training": lasting | {"gradients and gathered weights": early + gathered, "activations": activations},
            "updating": lasting | {"gradients and gathered weights": gradients + max(gathered + summing, muon)},
            "decoding previews": lasting | {"activations": self._decoding(plan.tiles)},
        }
        texts = max(plan.batch if plan.encoder_stays else 1, TEXTS_AT_ONCE if plan.encoder_streams else 1)
        return planner.with_encoder(plan, self._encoder, texts, stages, host)

    def as_given(self, encoder_stays: bool, is_planned: bool = False) -> TrainingMemory:
        """Returns the fastest plan that the flags allow. Unplanned, on a CPU, the ranks share one base."""
        flags, blocks = self.flags, self.depth
        is_large = bool(self.frozen) and self._in_blocks > LARGE
        is_small = self._trained(False, 1)[1] / 4 <= REPLICATED_ON_CPU
        is_replicated = (is_planned or is_small) and not (flags.hsdp_shard_dim or flags.cpu_offload)
        busy = [size for size in self._teams if size <= NODE] if self.samples < self.ranks else [1]
        team = flags.ranks_per_sample or min(busy, key=lambda size: self.share(size) / size)
        placement = Placement()
        if self.frozen:
            shards = self._shards if flags.hsdp_shard_dim or flags.cpu_offload or not is_planned else 1
            placement = replace(self.frozen.offloaded() if flags.cpu_offload else placement, shards=shards)
        reshard = self._in_blocks > RESHARD_ABOVE and not self.frozen
        return TrainingMemory(
            batch=min(flags.micro_batch or (1 if is_large else self.share(team)), self.share(team)),
            team=team,
            shards=1 if is_replicated else self._shards,
            placement=placement,
            encoder_stays=encoder_stays,
            recomputed=blocks if flags.activation_checkpointing or (is_large and not is_planned) else 0,
            reshard=reshard if flags.reshard_after_forward is None else flags.reshard_after_forward,
            offload=flags.cpu_offload,
        )

    def _recomputing_more(self, plan: TrainingMemory) -> Iterator[TrainingMemory]:
        return (replace(plan, recomputed=count) for count in range(plan.recomputed, self.depth + 1))

    def _smaller(self, plan: TrainingMemory) -> Iterator[TrainingMemory]:
        """Yields ever smaller plans. A saving that costs little is taken before one that costs much."""
        flags, frozen = self.flags, self.frozen
        yield plan
        plan = replace(plan, shards=self._shards)
        for batch in [plan.batch] if flags.micro_batch else planner.halvings(plan.batch):
            yield (plan := replace(plan, batch=batch))
        if frozen and frozen.can_modulate_ahead:
            yield (plan := replace(plan, placement=replace(plan.placement, ahead=True)))
        if not frozen and flags.reshard_after_forward is None:
            yield (plan := replace(plan, reshard=True))
        yield from self._recomputing_more(plan)
        if frozen and self._shards > plan.placement.shards:
            plan = replace(plan, placement=replace(plan.placement, shards=self._shards))
            yield from self._recomputing_more(plan)
        if plan.encoder_stays and not plan.encoder_streams:
            plan = replace(plan, encoder_streams=True)
            yield from self._recomputing_more(plan)
        plan = replace(plan, recomputed=self.depth)
        for team in () if flags.ranks_per_sample else (size for size in self._teams if size > plan.team):
            yield (plan := replace(plan, team=team))
        for offload, inputs_on_host in ((plan.offload, False), (plan.offload, True), (True, False), (True, True)):
            yield (plan := replace(plan, offload=offload, inputs_on_host=inputs_on_host))
            yield from planner.streaming_more(plan, frozen) if frozen else ()

    def _faster(self, plan: TrainingMemory, first: TrainingMemory, budget: Budget) -> TrainingMemory:
        """Gives back the earlier savings that a later, larger one has made needless."""

        def fitting(field: str, values: Iterable[object]) -> TrainingMemory:
            plans = (replace(plan, **{field: value}) for value in values)  # type: ignore[arg-type]
            return next((each for each in plans if self.usage(each).fits(budget)), plan)

        plan = fitting("encoder_streams", [first.encoder_streams])
        plan = fitting("team", [size for size in self._teams if first.team <= size < plan.team])
        plan = fitting("batch", [] if self.flags.micro_batch else planner.halvings(first.batch))
        plan = fitting("recomputed", [] if plan.inputs_on_host else range(first.recomputed, plan.recomputed))
        plan = fitting("shards", [] if plan.offload else [first.shards])
        return planner.without_needless_turns(plan, self.usage, budget)

    def choose(self, budget: Budget | None, encoder_stays: bool) -> TrainingMemory:
        first = self.as_given(encoder_stays, is_planned=bool(budget))
        if not budget:
            return first
        encoding = self._encoder.weights + self._encoder.clip + self._encoder.activations
        first = replace(first, encoder_streams=encoding > budget.gpu)
        # Only previews are decoded, so they take tiles before a step is slowed for them.
        smaller = (plan for each in planner.with_and_without_turns(first, self.frozen) for plan in self._smaller(each))
        plans = (replace(plan, tiles=tiles) for plan in smaller for tiles in (False, True))
        return self._faster(planner.choose(plans, self.usage, budget, self._cures()), first, budget)

    def _cures(self) -> dict[str, str]:
        flags = self.flags
        on_gpu = ["lower --micro-batch"] * ((flags.micro_batch or 1) > 1)
        on_gpu += ["prepare the data at a smaller --size" + " or with fewer --frames" * (self.work.extent[0] > 1)]
        on_gpu += ["share each sample among more GPUs"] * (self.work.extent[0] > 1)
        on_host = ["add --quantize int8"] * bool(self.frozen and not flags.quantize)
        on_host += ["train a LoRA with --lora-rank"] * bool(flags.init and not self.frozen)
        return {"gpu": ", or ".join(on_gpu), "host": ", or ".join([*on_host, "use more host memory or more GPUs"])}

    def describe(self, plan: TrainingMemory, budget: Budget) -> None:
        planner.describe(plan, self.usage(plan), budget, self.depth)
