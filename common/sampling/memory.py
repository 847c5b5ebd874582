"""The plans of a sampling job, from the fastest to the smallest, and the memory that each takes."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..cli import Flags
from ..models import footprint, planner
from ..models.families import text_family
from ..models.footprint import Work, weight_bytes
from ..models.frozen import Frozen, Placement
from ..models.load import Model, load_tokenizer
from ..models.planner import Budget, MemoryPlan, Usage
from ..models.text import TEXTS_AT_ONCE
from ..models.vae import VAE
from ..runtime import fsdp
from .batching import default_batch, picture_tokens, texts_of, with_sizes
from .job import Job, Seen
from .pipeline import DiTPipeline
from .prompts import Request

MOST_KEPT_TEXTS = 256  # up to this many are encoded at the start, after which the text encoder leaves


class Precisions(NamedTuple):
    dit_dtype: torch.dtype
    vae_dtype: torch.dtype
    text_dtype: torch.dtype


@dataclass(frozen=True)
class SamplingMemory(MemoryPlan):
    """`batch` counts pictures of the job's largest size."""

    room: float = math.inf  # the tokens of such a batch
    graphs: bool = True

    def choices(self, blocks: int) -> list[str]:
        return [f"batches of {self.batch}", *["no CUDA graphs"] * (not self.graphs), *super().choices(blocks)]


@dataclass
class _Planner:
    """Plans one rank's memory. `work` is the largest picture's, with a row for each branch of its guidance."""

    flags: Flags
    model: Model
    frozen: Frozen  # on the meta device, like `vae`
    vae: VAE
    shape: Sequence[int]  # (T, H, W) in pixels
    work: Work
    team: int  # the fewest ranks that share a picture
    texts: int
    precisions: Precisions

    def __post_init__(self) -> None:
        self._activations = functools.cache(self._count_activations)
        self._prepared = functools.cache(self._count_prepared)
        self._decoding = functools.cache(functools.partial(footprint.vae_activations, self.vae, self.shape))
        spec, has_clip = self.model.spec, bool(self.model.config.pooled_dim)
        self._encoder = footprint.encoder_sizes(
            spec, text_family(spec), has_clip, self.precisions.text_dtype, self.work.text
        )

    def _count_activations(self, batch: int) -> int:
        model, work = self.model, self.work._replace(rows=batch * self.work.rows)
        count = footprint.sampling_activations(
            model.family, model.config, self.frozen.model, work, self.precisions.dit_dtype
        )
        return count // self.team + self.frozen.widened

    def _count_prepared(self, batch: int) -> int:
        model, work = self.model, self.work._replace(rows=batch * self.work.rows)
        return footprint.prepared_bytes(model.family, model.config, self.frozen.model, work, self.precisions.dit_dtype)

    def usage(self, plan: SamplingMemory) -> Usage:
        sizes, activations = self.frozen.sizes(plan.placement), self._activations(plan.batch)
        lasting = {"weights": sizes.resident + sizes.slots, "VAE": weight_bytes(self.vae.model)}
        prepared = self._prepared(plan.batch) if plan.is_prepared else 0
        # A graph keeps its memory, and copies of its inputs. Each expert has its own.
        graph = (activations + prepared * len(self.model.family.denoisers)) * plan.graphs
        pixels = 4 * 3 * plan.batch * math.prod(self.shape)
        stages: dict[str, dict[str, float]] = {
            "denoising": lasting
            | {"CUDA graph": graph, "activations": max(activations - graph, sizes.visit) + sizes.table + prepared},
            "decoding": lasting | {"CUDA graph": graph, "activations": self._decoding(plan.tiles) + 2 * pixels},
        }
        texts = plan.batch + 1 if plan.encoder_stays else min(self.texts, TEXTS_AT_ONCE)
        return planner.with_encoder(plan, self._encoder, texts, stages, {"weights": sizes.host})

    def _smaller(self, plan: SamplingMemory) -> Iterator[SamplingMemory]:
        """Yields ever smaller plans. A saving that costs little is taken before one that costs much."""
        for batch in [plan.batch] if self.flags.batch else planner.halvings(plan.batch):
            yield (plan := replace(plan, batch=batch))
        yield (plan := replace(plan, prepares=False))
        if self.frozen.can_modulate_ahead:
            yield (plan := replace(plan, placement=replace(plan.placement, ahead=True)))
        yield (plan := replace(plan, graphs=False))  # they gain little where memory is short
        if plan.encoder_stays:
            yield (plan := replace(plan, encoder_streams=True))
        yield from planner.streaming_more(plan, self.frozen)

    def choose(self, budget: Budget, first: SamplingMemory) -> SamplingMemory:
        """Returns the plan, and prints it."""
        if not first.encoder_stays and sum(self.usage(first).stages["encoding texts"].values()) > budget.gpu:
            first = replace(first, encoder_streams=True)
        firsts = planner.with_and_without_turns(first, self.frozen)
        plans = (
            plan for tiles in (False, True) for each in firsts for plan in self._smaller(replace(each, tiles=tiles))
        )
        on_gpu = ["lower --batch"] * ((self.flags.batch or 1) > 1) + ["lower --frames"] * (self.shape[0] > 1)
        on_host = ["add --quantize int8"] * (not self.flags.quantize) + [
            "use more host memory, or more GPUs with --shard"
        ]
        cures = {"gpu": ", or ".join([*on_gpu, "lower --height and --width"]), "host": ", or ".join(on_host)}
        plan = planner.without_needless_turns(planner.choose(plans, self.usage, budget, cures), self.usage, budget)
        planner.describe(plan, self.usage(plan), budget, self.frozen.depth)
        return plan


def plan_for_calls(
    model: Model, device: torch.device, precisions: Precisions, gib: float | None, batch: int, team: int, **options: Any
) -> SamplingMemory:
    """Returns the plan for any prompts, at the model's own size, with one reference. `options` are flags."""
    fixed = {"out": "", "engine": None, "shard": False, "hsdp_shard_dim": None}
    flags = Flags(per_prompt=batch, batch=batch, ranks_per_picture=team, **fixed, **options)
    spec, (frames, height, width) = model.spec, model.spec.shape
    request = Request("", 0, None, height, width, frames, steps=spec.usual_steps, guidance=spec.usual_guidance)
    job = Job("", flags, [request], {})
    if spec.takes_references and (frames == 1 or spec.first_frame):
        job.requests, job.inputs.seen = [request._replace(image=(Path(),))], {Path(): Seen(1024, 1024, "")}
    return plan_memory(
        flags, model, job, team, planner.find_budget(device, gib), precisions, device.type == "cuda", True
    )


def plan_memory(
    flags: Flags,
    model: Model,
    job: Job,
    ranks: int,
    budget: Budget | None,
    precisions: Precisions,
    has_graphs: bool,
    keeps_encoder: bool = False,
) -> SamplingMemory:
    """Returns the fastest plan that the flags allow and that fits the budget, if there is one. No weights are read."""
    texts = texts_of(model, job)
    sees_pictures = model.family.sees_references(model.spec) and any(request.image for request in job.requests)
    stays = keeps_encoder or len(texts) > MOST_KEPT_TEXTS or sees_pictures
    first = SamplingMemory(encoder_stays=stays, encoder_streams=flags.cpu_offload, graphs=has_graphs)
    shards = fsdp.shard_count(ranks, flags.hsdp_shard_dim) if flags.shard or flags.hsdp_shard_dim else 1
    if flags.engine or not (budget or flags.cpu_offload):
        return replace(first, placement=Placement(shards=shards))
    frozen = model.frozen(precisions.dit_dtype, flags.quantize, bool(flags.fp8))
    first = replace(first, placement=replace(frozen.offloaded() if flags.cpu_offload else Placement(), shards=shards))
    if not budget:
        return first

    model.check_parts()
    no_encoder: Any = None
    vae = model.spec.vae_on_meta(precisions.vae_dtype)
    outline = DiTPipeline(model, vae, no_encoder, frozen.model, blocks=frozen.blocks)
    kinds = {request._replace(prompt="", seed=0, negative_prompt=None) for request in job.requests}
    sized = [with_sizes(outline, job, request) for request in kinds]
    largest = max(sized, key=functools.partial(picture_tokens, outline, job))
    references = outline.reference_sizes([job.inputs.seen[path] for path in largest.image], largest.shape)
    text = model.spec.t5_len
    if not (text_family(model.spec).reads_padding or keeps_encoder):
        text = max(load_tokenizer(model.spec).lengths(sorted(texts, key=len)[-MOST_KEPT_TEXTS:]))
    text += sum(model.family.reference_tokens(model.spec, size) for size in references)

    def extent(frames: int, *sides: int) -> tuple[int, ...]:
        return 1 + (frames - 1) // vae.temporal, *(math.ceil(side / vae.spatial) for side in sides)

    team = flags.ranks_per_picture or (ranks if job.count == 1 else 1)
    is_guided = any(outline.scheduler.is_guided(*each.scales) for each in sized)
    extents = [model.spec.reference_extent(extent(largest.shape[0], *size)) for size in references]
    work = Work(1 + is_guided, extent(*largest.shape), text, extents)
    tokens = picture_tokens(outline, job, largest) + text
    first = replace(
        first, batch=min(flags.batch or default_batch(outline, tokens), math.ceil(job.count * team / ranks))
    )
    planner = _Planner(flags, model, frozen, vae, largest.shape, work, team, len(texts), precisions)
    plan = planner.choose(budget, first)
    return replace(plan, room=plan.batch * tokens)
