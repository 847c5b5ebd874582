"""From flags to a run at step 0, and from its checkpoints to the step where it stopped."""

import dataclasses
import hashlib
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..cli import Flags
from ..console import log, warn
from ..data.dataset import Dataset, read_sets
from ..data.index import open_shards
from ..data.order import Order
from ..data.shards import Shard
from ..errors import UserError, differences, memory_advice
from ..models import hub
from ..models.adapters import merge
from ..models.dino import check_teacher
from ..models.experts import experts_of
from ..models.families import text_family
from ..models.families.dit import DIT
from ..models.family import Family
from ..models.footprint import Work
from ..models.frozen import Frozen
from ..models.load import Model, load_text_encoder, load_tokenizer, open_model
from ..models.modulation import ModulationAhead
from ..models.planner import find_budget
from ..models.quantize import check_fp8, suits_fp8
from ..models.spec import ModelSpec
from ..models.text import Condition, TextEncoder
from ..runtime import devices, fsdp, ranks
from ..runtime.compiling import can_compile, wrap_blocks
from ..runtime.devices import pick_dtype
from ..runtime.ranks import World, own_cores
from ..runtime.teams import form_teams
from ..sampling.flow import Flow
from . import lora
from .checkpoints import Checkpoints
from .config import check_captions, check_encoder, check_vae, choose_config, choose_spec, some_samples, start_spec
from .evaluate import previewed
from .memory import Planner, TrainingMemory
from .objective import DENOISER, REPA_HEAD, Loss, Recipe, flow_loss, repa_head
from .optimizer import Optimizer, block_matrices
from .plan import Plan, RunDefaults, make_plan, wants_compiling
from .run import Run, count_pictures
from .text_cache import TextCache, encode_alone

LARGE_SET = 1000  # pictures, from which on one in 100 is held out by default
MOST_HELD_OUT = 8  # pictures of a smaller set, of which a LoRA's run holds out one in 10
SMALL_SET_DRAWS = 32  # of noise and a timestep, over those pictures


def open_init(flags: Flags) -> tuple[Flags, Model | None]:
    """Returns the model of --init, and the flags with the matrices of --init-lora as `lora_start`."""
    if not flags.init:
        return flags, None
    loras = flags.init_lora
    init = open_model(flags.init, flags.model, loras, flag="--init", **flags.pick("transformer text_encoder"))
    init.check_files()
    if flags.lora_rank and "base" in init.record:
        cure = "give its base model as --init, and this as --init-lora"
        raise UserError(f"--init '{init.name}' is a LoRA itself: {cure}")
    return flags.replace(lora_start=lora.take_start(init)) if loras else flags, init


def _convert_to_fp8(blocks: Sequence[nn.Module], emulate: bool) -> None:
    """Gives the blocks 8-bit products. Weights, gradients and checkpoints keep their precision.

    `emulate` rounds to 8 bits and multiplies in fp32, which needs no GPU.
    """
    from torchao import float8

    def suits(layer: nn.Linear, name: str) -> bool:
        return suits_fp8(layer, name) and not lora.is_adapter(name)

    # A weight's gradient sums over the tokens, of which there may be any number.
    config = float8.Float8LinearConfig(pad_inner_dim=True, emulate=emulate)
    for block in blocks:
        float8.convert_to_float8_training(block, module_filter_fn=suits, config=config)


def build_model(
    flags: Flags,
    plan: Plan,
    memory: TrainingMemory,
    flow: Flow,
    mesh: DeviceMesh,
    dtype: torch.dtype,
    load_base: Callable[[nn.Module], ModulationAhead | None],
) -> tuple[nn.ModuleDict, ModulationAhead | None]:
    """Returns the sharded model, with memory for the trained weights and no values in it. `load_base` is a LoRA's.

    The order matters: activation checkpointing, then compile, then FSDP.
    """
    family, ahead = flow.family, None
    with torch.device("meta"):
        model = nn.ModuleDict({DENOISER: family.build(flow.config)})
        if plan.repa:
            model[REPA_HEAD] = repa_head(flow.config, flow.spec.dino_dim)
    blocks = family.blocks(model[DENOISER])
    if flags.lora_rank:
        lora.add_lora(model[DENOISER], blocks, flags, dtype)
    if flags.fp8:
        _convert_to_fp8(blocks, emulate=mesh.device_type == "cpu")
    if flags.fused_kernels:
        family.fuse_kernels(model[DENOISER])
    if flags.lora_rank:
        ahead = load_base(model[DENOISER])
    for name, whole in model.items():
        for part in experts_of(whole):
            own = family.blocks(part) if name == DENOISER else []
            wrap_blocks(own, memory.recomputed, plan.compile, plan.sizes_vary, memory.inputs_on_host, flags.pin_memory)
            fsdp.shard(part, own, mesh, dtype, memory.reshard, memory.offload, flags.pin_memory)
    home = "cpu" if memory.offload else mesh.device_type
    if home == "cpu":
        fsdp.check_host_memory(4 * fsdp.unallocated_bytes(model))  # weights, gradients, momenta and the EMA
    fsdp.allocate(model, home)
    return model, ahead


def make_planner(
    flags: Flags, init: Model | None, flow: Flow, dataset: Dataset, order: Order, count: int, dtype: torch.dtype
) -> Planner:
    """Returns the planner of the memory for this data on `count` ranks."""
    spec, extent = flow.spec, max(dataset.buckets, key=math.prod)
    text = spec.t5_len
    if dataset.captioned and spec.text_family and not text_family(spec).reads_padding:
        text = max(load_tokenizer(spec).lengths(dataset.captions(some_samples(dataset))))  # its limit is far higher
    text += flow.family.reference_tokens(spec, spec.shape[1:]) if dataset.edits else 0
    work = Work(1, extent, text, [spec.reference_extent(extent)] if dataset.edits or spec.first_frame else [])
    samples = min(flags.batch, max(order.bucket_draws))
    return Planner(flags, flow.family, flow.config, spec, work, samples, count, dtype, kept_in_fp8(flags, init))


def kept_in_fp8(flags: Flags, init: Model | None) -> dict[str, torch.dtype]:
    return init.in_fp8 if init and flags.lora_rank and not flags.fp8 else {}  # --fp8 has layers of its own


def _count(dataset: Dataset) -> int:
    return len(dataset) if dataset.pictures is None else int(dataset.pictures.max()) + 1


def _held_out(flags: Flags, dataset: Dataset, defaults: RunDefaults) -> int | np.ndarray:
    """Returns the samples for validation, or how many to choose. A picture is held out with all its copies."""
    pictures, total = dataset.pictures, _count(dataset)
    if flags.val_samples is not None or total >= LARGE_SET:
        count = min(total // 100, 1024) if flags.val_samples is None else flags.val_samples
        if pictures is None:
            return count
        if count >= total:
            raise UserError(f"--val-samples {count} leaves none of the {total} pictures to train on")
        return np.flatnonzero(np.isin(pictures, np.random.default_rng(0).choice(total, count, replace=False)))
    pictures, chosen = np.arange(total) if pictures is None else pictures, []
    for part in dataset.parts if flags.lora_rank and defaults.validates_small_sets else ():
        own = np.unique(pictures[part.samples])
        count = min(len(own) // 10, MOST_HELD_OUT) if len(own) >= 20 else 0
        chosen += np.random.default_rng(0).choice(own, count, replace=False).tolist()
    return np.flatnonzero(np.isin(pictures, chosen))


def plan_order(flags: Flags, dataset: Dataset, defaults: RunDefaults) -> tuple[Flags, Order]:
    """Returns the order of the batches, and the flags with the steps that --epochs makes."""
    is_small = flags.val_samples is None and _count(dataset) < LARGE_SET
    order = Order(dataset, flags.batch, flags.seed, _held_out(flags, dataset, defaults), SMALL_SET_DRAWS * is_small)
    return flags.replace(steps=flags.epochs * order.steps_per_epoch) if flags.epochs else flags, order


def reads_first_frames(init: Model | None) -> bool:
    return bool(init and init.recorded.first_frame == "beside")


def _open_data(flags: Flags, init: Model | None) -> Dataset:
    """Opens the shards, with every row checked as it is read. All ranks call it, and share an index in --out."""
    sets = ranks.on_rank_zero(lambda: read_sets(flags.data))
    folders = [folder for each in sets for folder in each.folders]
    index = Path(flags.out) / "index"
    shards: list[Shard] = []
    for folder in folders:
        name = hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:12]
        shards += open_shards(folder, index / name if len(folders) > 1 else index, len(shards), flags.data_as_is)
    return Dataset(sets, shards, reads_first_frames(init))


def _give_the_optimizer_cores() -> None:
    """Raises torchrun's default of one thread a rank, since an offloaded optimizer runs on the host."""
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("OMP_NUM_THREADS") == "1":
        torch.set_num_threads(own_cores())
        log(f"--cpu-offload: {own_cores()} threads on each rank")


def _uncaptioned(flags: Flags, dataset: Dataset, order: Order, spec: ModelSpec) -> np.ndarray:
    """Returns the samples that the model may meet with the empty caption."""
    if flags.caption_dropout:
        return np.arange(len(dataset))
    return np.concatenate([previewed(order, spec), *(order.validation if flags.quality else ())])


def _encode_texts(
    flags: Flags, order: Order, dataset: Dataset, spec: ModelSpec, encoder: TextEncoder, guides: bool
) -> tuple[TextCache, list[Condition]]:
    """Returns the captions and the previews' prompts. The encoder is freed, before the model arrives, if it can be."""
    is_costly = bool(spec.text_family or flags.lora_rank)
    uncaptioned = np.arange(len(dataset)) if guides else _uncaptioned(flags, dataset, order, spec)
    empty = spec.negative_prompt or "" if guides else ""  # a teacher's negative prompt may see each sample's picture
    texts = TextCache(dataset, encoder, uncaptioned, is_costly, flags.shuffle_tags, empty)
    pictures = texts.pictures(int(previewed(order, spec)[0]))
    prompts = (spec.negative_prompt or "", *flags.preview_prompt) if flags.preview_prompt else ()
    previews = [encode_alone(encoder, text, pictures) for text in prompts]
    if is_costly and texts.needs_encoder:
        size = sum(weight.nbytes for weight in encoder.model.parameters())
        log(f"the captions are too many to keep encoded, so each rank holds the text encoder: {size / 2**30:.1f} GiB")
    elif is_costly:
        log("the captions are encoded, and the text encoder is no longer needed")
    if not texts.needs_encoder:
        encoder.release()
    return texts, previews


def effective_batch(flags: Flags, order: Order) -> int:
    batch = min(flags.batch, max(order.bucket_draws))
    if batch < flags.batch:
        why = f"a batch comes from one bucket, and the largest has {batch} samples"
        warn(f"--batch {flags.batch} is not reached: {why}")
    return batch


def _check_distilled(flags: Flags, spec: ModelSpec) -> None:
    if spec.is_distilled:
        effect = f"Training undoes that, so its {spec.usual_steps} steps will give blurrier pictures"
        cure = "train on its base model, whose LoRAs it takes" if flags.lora_rank else "train its base model instead"
        warn(f"'{flags.init}' is distilled to draw in few steps without guidance. {effect}: {cure}")


def log_start(run: Run) -> None:
    flags, plan, order, dataset = run.flags, run.plan, run.order, run.texts.dataset
    sizes = {name: parameter.numel() for name, parameter in run.model[DENOISER].named_parameters()}
    adapters = sum(size for name, size in sizes.items() if lora.is_adapter(name))
    base = sum(map(math.prod, run.init.weights.shapes.values())) if run.init and adapters else sum(sizes.values())
    model = f"{base:,} parameters" + (f" and a LoRA of {adapters:,}" if adapters else "")
    log(f"{model}, {len(dataset):,} samples, {order.steps_per_epoch:,} steps an epoch")
    for line in order.describe_mix(flags.steps):
        log(line)
    batch = effective_batch(flags, order)
    where = f"{run.world.size} ranks" + f", {run.team.size} for each sample" * (run.team.size > 1)
    log(f"{flags.steps:,} steps of batch {batch}, in micro-batches of {run.memory.batch} on {where}")
    if boundary := run.flow.spec.boundary:
        log(f"each step trains both experts: the first on timesteps from {1000 * boundary:.0f}, and the second below")
    log(f"{flags.optimizer} at a rate of {plan.lr:.3g}, after {plan.warmup_steps} steps of warm-up")
    held = f"{count_pictures(run, order.validation):,} samples are held out"
    held += "" if dataset.pictures is None else ", with their copies"
    log(held if plan.val_samples else "no validation without --val-samples")
    shifts = sorted({f"{run.flow.shift_at(extent):.3g}" for extent in dataset.buckets}, key=float)
    log(f"{flags.timesteps} timesteps, shifted by {' to '.join(dict.fromkeys([shifts[0], shifts[-1]]))}")


def set_up(flags: Flags, world: World, loss: Loss = flow_loss, new_family: Family = DIT) -> Run:
    """Returns a run at step 0. Without --init, it trains a model of `new_family` from scratch."""
    defaults = RunDefaults(flags)
    flags, init = open_init(flags)
    family = init.family if init else new_family
    if flags.fused_kernels and world.device.type == "cuda" and (problem := devices.why_not_compile(world.device)):
        raise UserError(f"--fused-kernels can't be built, because {problem}")
    dataset = _open_data(flags, init)
    hub.pin(dataset.spec.commits)
    if init:
        ranks.on_rank_zero(lambda: lora.keep_checkpoint(init, flags))
    if flags.shuffle_tags is not None and not dataset.captioned:
        raise UserError("--shuffle-tags needs captions, and these shards have only token ids")
    if flags.quality:
        check_teacher(flags.quality)
    spec = choose_spec(flags, dataset, init, defaults)
    ranks.on_rank_zero(lambda: check_vae(spec))
    check_captions(dataset, spec)
    config = choose_config(flags, family, init, spec, defaults.local_start(spec))
    _check_distilled(flags, spec)
    flags, order = plan_order(flags, dataset, defaults)
    return assemble(flags, world, RunDefaults(flags), init, Flow(family, config, spec), dataset, order, loss)


def assemble(
    flags: Flags,
    world: World,
    defaults: RunDefaults,
    init: Model | None,
    flow: Flow,
    dataset: Dataset,
    order: Order,
    loss: Loss,
    teacher: Flow | None = None,
) -> Run:
    """Plans the memory, encodes the texts, and builds the model and its optimizer. Distilling has a `teacher`."""
    family, config, spec, local = flow.family, flow.config, flow.spec, defaults.local_start(flow.spec)
    if flags.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if flags.fp8:
        check_fp8(world.device, config.hidden_size)
    on_gpu = world.device.type == "cuda"
    compiles = wants_compiling(flags, on_gpu) and all(ranks.gather(can_compile(world.device)))
    has_dino = bool(spec.dino_dim) and not dataset.edits
    plan = make_plan(
        flags, family, config, defaults, held_out=order.held_out * (not teacher), has_teacher=has_dino, on_gpu=on_gpu
    )
    plan = dataclasses.replace(plan, compile=compiles, sizes_vary=len(set(map(math.prod, dataset.buckets))) > 1)
    dtype = pick_dtype(flags.dtype, world.device)
    planner = make_planner(flags, init, flow, dataset, order, world.size, dtype)
    budget = find_budget(world.device, flags.gpu_memory)
    memory = planner.choose(budget, encoder_stays=False)  # if even this does not fit, nothing has been loaded in vain

    with memory_advice({"give a smaller --gpu-memory": True, "lower --t5-len": dataset.captioned}):
        encoder = load_text_encoder(spec, bool(config.pooled_dim), world.device, dtype, memory.encoder_streams)
        check_encoder(start_spec(init, defaults), encoder)
        commits = (spec.commits or {}) | (hub.commits() or {})
        spec = spec.replace(text_digest=encoder.fingerprint(), commits=commits or None)
        if init and flags.lora_rank:
            merge(init.weights.merger.for_encoders(encoder.model, encoder.clip))
            init.weights.as_plain_lora()  # now with the encoders' parts, or the first save would refuse them
        texts, previews = _encode_texts(
            flags, order, dataset, teacher.spec if teacher else spec, encoder, bool(teacher)
        )
    memory = planner.choose(budget, texts.needs_encoder)
    if budget:
        planner.describe(memory, budget)
    mesh, team = fsdp.make_mesh(world, memory.shards), form_teams(memory.team)
    if memory.encoder_stays and memory.encoder_streams:
        encoder.offload()
    if memory.offload:
        _give_the_optimizer_cores()
    # The compiler tunes for the first sizes that it meets, and a resumed run would meet other packed ones.
    packs = family.is_dit and not (flags.deterministic and plan.compile) and not teacher and team.size == 1
    recipe = Recipe(
        **flags.pick("seed timesteps caption_dropout token_drop"),
        shuffles=flags.shuffle_tags is not None,
        repa=bool(plan.repa),
        teacher_contrast=defaults.teacher_contrast,
        packs=packs,
        gives_first_frame=spec.first_frame == "in-place" and not teacher,
    )

    def load_base(denoiser: nn.Module) -> ModulationAhead | None:
        assert init
        frozen = Frozen(family, denoiser, flags.quantize, kept_in_fp8(flags, init))
        return init.load_frozen(frozen, memory.placement, world.device, flags.pin_memory)

    flow = Flow(family, config, spec)
    model, ahead = build_model(flags, plan, memory, flow, mesh, dtype, load_base)
    slow: Sequence[str] = ()
    if flags.lora_rank:
        lora.start_adapters(model[DENOISER], flags.seed, flags.lora_start)
    elif init:
        init.weights.load_into(model[DENOISER])
    else:
        slow = family.initialise(model[DENOISER], flags.seed, world.device, local)
    if plan.repa:
        fsdp.fill(model[REPA_HEAD], fsdp.seeded_weights(flags.seed, world.device))
    muon = block_matrices(model, family.blocks(model[DENOISER])) if flags.optimizer == "muon" else set()
    optimizer = Optimizer(
        model, mesh, muon, dtype, flags.weight_decay, not flags.lora_rank, slow, rising_momentum=local
    )
    parts = (flow, model, ahead, optimizer, texts, previews, order, recipe, loss, teacher)
    return Run(flags, plan, memory, defaults, world, team, init, *parts)


def _describe_changes(run: Run, record: dict[str, Any]) -> str:
    """Returns the flags that differ from the checkpoint's, in words. Older checkpoints record no recipe."""
    now = run.adjustable_flags()
    return differences(now | record["recipe"], now)


def resume(run: Run) -> tuple[Checkpoints, int]:
    """Returns the run's checkpoints, and the step of the one that was restored."""
    flags = run.flags
    checkpoints = Checkpoints(Path(flags.out) / "checkpoints", run.optimizer.mesh, run.identity, flags.keep)
    checkpoints.check_memory(run.optimizer.state_dict())
    record = checkpoints.restore(run.optimizer.state_dict(), flags.steps, flags.new_data)
    if record is None:
        return checkpoints, 0
    run.optimizer.updates = record["updates"]
    changes = _describe_changes(run, record)
    if record["step"] < flags.steps:
        log(f"resuming after step {record['step']}" + (f", with changes: {changes}" if changes else ""))
    else:
        cure = "raise --steps to train on, or use another --out to start again"
        log(f"the run in {flags.out} is finished at step {flags.steps}, so nothing is trained: {cure}")
        ends_early = record["recipe"].get("--steps", 0) > flags.steps  # fewer --steps change other defaults too
        if (changes and not ends_early) or flags.new_data:
            warn(f"not applied to a finished run: {changes or '--new-data'}")
    return checkpoints, record["step"]
