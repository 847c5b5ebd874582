"""What a run would be and need, worked out with no GPU."""

import math

import torch
from torch import nn

from ..cli import Flags
from ..console import log
from ..data.dataset import Dataset, read_sets
from ..models.families import text_family
from ..models.families.dit import DIT
from ..models.family import Config, Family
from ..models.load import load_tokenizer
from ..models.spec import ModelSpec
from ..models.tokens import ChatTokenizer
from ..runtime import fsdp
from ..runtime.devices import DTYPES
from ..sparse import patch_grid
from .config import choose_config, choose_spec, some_samples, start_spec
from .lora import add_lora
from .optimizer import block_matrices
from .plan import RunDefaults, make_plan
from .setup import effective_batch, open_init, plan_order

PIXELS_PER_TEXT_TOKEN = 32 * 32  # of a reference, in Qwen3-VL


def _count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def estimate_memory(
    family: Family,
    config: Config,
    *,
    shards: int,
    tokens: int,
    dtype: torch.dtype,
    muon: bool,
    recompute: bool,
    reshard: bool,
    lora_rank: int | None = None,
    lora_targets: str | None = None,
) -> dict[str, float]:
    """Returns the GiB that one rank needs, by kind, for `tokens` picture and text tokens in a micro-batch."""
    with torch.device("meta"):
        model = family.build(config)
    blocks = family.blocks(model)
    if lora_rank:
        add_lora(model, blocks, lora_rank, lora_targets, dtype)
    total = _count_parameters(model)
    largest = max(map(_count_parameters, blocks))
    in_blocks = sum(map(_count_parameters, blocks))
    with_muon = block_matrices(model, blocks) if muon else set()
    trained = {name: p.numel() for name, p in model.named_parameters() if p.requires_grad or not lora_rank}
    with_adam = sum(size for name, size in trained.items() if name not in with_muon)

    gathered = total - in_blocks + 3 * largest if reshard else total + largest
    saved = config.saved_widths()
    widths = len(blocks) + 2 * saved if recompute else (len(blocks) + 1) * saved
    sizes = {
        "weights, gradients, optimizer and EMA": 4 * (4 * sum(trained.values()) + with_adam) / shards,
        "gathered weights and gradients": dtype.itemsize * gathered + (0 if lora_rank else 4 * largest),
        "activations": dtype.itemsize * tokens * config.hidden_size * widths,
    }
    if lora_rank:
        sizes = {"frozen weights": dtype.itemsize * (total - sum(trained.values())) / shards} | sizes
    return {name: size / 2**30 for name, size in sizes.items()}


def _text_tokens(dataset: Dataset, spec: ModelSpec) -> int:
    """Returns the most text tokens of a sample. A chat template's limit is far above what captions fill."""
    tokenizer = load_tokenizer(spec)
    if dataset.captioned and isinstance(tokenizer, ChatTokenizer) and not text_family(spec).reads_padding:
        return max(tokenizer.lengths(dataset.captions(some_samples(dataset))))
    return spec.t5_len


def print_plan(flags: Flags) -> None:
    """Prints the plan of a run on --world-size ranks."""
    defaults = RunDefaults(flags)
    init = open_init(flags)
    family = init.family if init else DIT
    start = start_spec(init, defaults)
    if flags.data:
        dataset = Dataset(read_sets(flags.data))
        spec = choose_spec(flags, dataset, init, defaults)
        order = plan_order(flags, dataset)
        samples = len(dataset)
        buckets = dict(zip(dataset.buckets, order.bucket_draws))
        mix = order.describe_mix(flags.steps)
        text = _text_tokens(dataset, spec)
        pictures = 2 if dataset.edits else 1
        text += math.prod(spec.shape) // PIXELS_PER_TEXT_TOKEN if dataset.edits else 0
        effective_batch(flags, order)
    else:
        spec = None
        samples = 1_000_000
        side = 1024 if flags.lora_rank else 256
        buckets = {(1, side // 8, side // 8): samples}
        mix = []
        pictures = 1
        text = start.t5_len if start.scheduler else 128 if flags.lora_rank else 32
        log(f"no --data: assuming a million {side} px pictures, the published widths, {text} text tokens")
    config = choose_config(flags, family, init, spec, defaults.local_start(spec))
    draws = sum(buckets.values())
    ranks = flags.world_size
    plan = make_plan(
        flags, family, config, defaults, samples=samples, ranks=ranks, has_teacher=False, on_gpu=True, draws=draws
    )
    shards = fsdp.shard_count(ranks, flags.hsdp_shard_dim)
    rounds = math.ceil(min(flags.batch, draws) / (ranks * plan.micro_batch))

    with torch.device("meta"):
        log(f"{_count_parameters(family.build(config)):,} parameters: {config}")
    log(f"{ranks} ranks: {ranks // shards} replicas of {shards} shards")
    log(f"batch {flags.batch}: {rounds} micro-batches of {plan.micro_batch} on each rank")
    recomputing = ", with activation checkpointing" if plan.recompute else ""
    log(f"{flags.optimizer} at a rate of {plan.lr:.3g} for {flags.steps:,} steps{recomputing}")
    tokens = {extent: math.prod(patch_grid(extent, config.patch_size)) for extent in buckets}
    for extent, count in buckets.items():
        steps = math.ceil(count / flags.batch)
        log(f"  latents {extent}: an epoch draws {count:,} samples of {tokens[extent]:,} tokens, {steps:,} steps")
    if mix:
        log(f"the data, over {flags.steps:,} steps:")
    for line in mix:
        log(line)
    memory = estimate_memory(
        family,
        config,
        shards=shards,
        tokens=plan.micro_batch * (max(tokens.values()) * pictures + text),
        dtype=DTYPES.get(flags.dtype, torch.bfloat16),
        muon=flags.optimizer == "muon",
        recompute=plan.recompute,
        lora_rank=flags.lora_rank,
        lora_targets=flags.lora_targets,
        reshard=plan.reshard_after_forward,
    )
    log(f"estimated memory on each rank, without the text encoder: {sum(memory.values()):.1f} GiB")
    for kind, gib in memory.items():
        on_host = flags.cpu_offload and kind.startswith(("weights", "frozen"))
        log(f"  {gib:7.1f} GiB {kind}{' (in host memory)' if on_host else ''}")
