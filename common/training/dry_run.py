"""What a run would be and need, worked out with no GPU."""

import math

import numpy as np
import torch

from ..cli import Flags
from ..console import log
from ..data.dataset import Dataset, read_sets
from ..models.families.dit import DIT
from ..models.footprint import Work
from ..models.load import without_downloads
from ..models.planner import dry_run_budget
from ..runtime.devices import DTYPES
from ..sampling.flow import Flow
from ..sparse import patch_grid
from .config import choose_config, choose_spec, start_spec
from .memory import Planner
from .plan import RunDefaults, make_plan
from .setup import effective_batch, kept_in_fp8, make_planner, open_init, plan_order, reads_first_frames
from .text_cache import MOST_BYTES, MOST_SAMPLES, MOST_TEXTS, SHUFFLES

ASSUMED_SAMPLES = 1_000_000


def encoder_stays(planner: Planner, dataset: Dataset) -> bool:
    """Foresees whether the captions are too many to keep encoded."""
    is_costly = planner.flags.lora_rank or (planner.spec and planner.spec.text_family)
    if not (is_costly and dataset.captioned and len(dataset) <= MOST_SAMPLES):
        return True
    sees_pictures = dataset.edits and planner.spec and planner.family.sees_references(planner.spec)
    texts = len(dataset) if sees_pictures else len(set(dataset.captions(np.arange(len(dataset)))))
    texts *= 1 if planner.flags.shuffle_tags is None else 1 + SHUFFLES
    return (
        texts > MOST_TEXTS or texts * planner.work.text * planner.config.text_dim * planner.dtype.itemsize > MOST_BYTES
    )


def print_plan(flags: Flags) -> None:
    """Prints the plan of a run on --world-size ranks."""
    flags = without_downloads(flags)
    defaults = RunDefaults(flags)
    flags, init = open_init(flags)
    family, ranks, dtype = init.family if init else DIT, flags.world_size, DTYPES.get(flags.dtype, torch.bfloat16)
    if flags.data:
        dataset = Dataset(read_sets(flags.data), None, reads_first_frames(init))
        spec = choose_spec(flags, dataset, init, defaults)
        config = choose_config(flags, family, init, spec, defaults.local_start(spec))
        flags, order = plan_order(flags, dataset, defaults)
        effective_batch(flags, order)
        held, buckets, mix = (
            order.held_out,
            dict(zip(dataset.buckets, order.bucket_draws)),
            order.describe_mix(flags.steps),
        )
        planner = make_planner(flags, init, Flow(family, config, spec), dataset, order, ranks, dtype)
        stays = encoder_stays(planner, dataset)
    else:
        start, side = start_spec(init, defaults), 1024 if flags.lora_rank else 256
        config = choose_config(flags, family, init, None, defaults.local_start(None))
        cells = side // 8 if config.patch_size[1] > 1 else side // 16
        text = start.t5_len if start.scheduler else 128 if flags.lora_rank else 32
        held, buckets, mix = 1024, {(1, cells, cells): ASSUMED_SAMPLES}, []
        work = Work(1, (1, cells, cells), text, [(1, cells, cells)] * family.needs_reference(start))
        planner = Planner(
            flags,
            family,
            config,
            init.spec if init else None,
            work,
            flags.batch,
            ranks,
            dtype,
            kept_in_fp8(flags, init),
        )
        stays = not flags.lora_rank
        log(f"no --data: assuming {side} px pictures, the published widths, {text} text tokens")
    plan = make_plan(flags, family, config, RunDefaults(flags), held_out=held, has_teacher=False, on_gpu=True)
    budget = dry_run_budget(flags.gpu_memory)
    memory = planner.choose(budget, stays)

    log(f"{planner.parameters:,} parameters: {config}")
    log(f"{ranks} ranks: {ranks // memory.shards} replicas of {memory.shards} shards")
    log(f"{flags.optimizer} at a rate of {plan.lr:.3g} for {flags.steps:,} steps")
    for extent, count in buckets.items():
        tokens, steps = math.prod(patch_grid(extent, config.patch_size)), math.ceil(count / flags.batch)
        log(f"  latents {extent}: an epoch draws {count:,} samples of {tokens:,} tokens, {steps:,} steps")
    if mix:
        log(f"the data, over {flags.steps:,} steps:")
    for line in mix:
        log(line)
    count = math.ceil(planner.share(memory.team) / memory.batch)
    log(f"batch {flags.batch}: {count} micro-batches of {memory.batch} on each rank")
    planner.describe(memory, budget)
