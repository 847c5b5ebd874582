"""Trains a diffusion transformer on the shards of prep_latents.py, with rectified flow and FSDP2.

    python train_dit.py --data latents --model B --out run
    torchrun --nproc-per-node 8 train_dit.py --data latents --model XL --batch 1024 --micro-batch 64 --out run
    torchrun --nproc-per-node 8 train_dit.py --data more --init run/model --out tuned
    python train_dit.py --model 16B --dry-run --world-size 64 --activation-checkpointing

Run the same command again to resume. SIGTERM or SIGUSR1 saves and exits. docs/train.md has the details.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import os
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from common import cli
from common.console import is_main, log, progress, warn
from common.data.dataset import Dataset, Order, split_batch
from common.errors import UserError
from common.models.dit import PRESETS, DiT, DiTConfig
from common.models.dit_files import Weights, config_fields, make_config, read_settings, save_dit
from common.models.encoders import text_width
from common.models.settings import Settings
from common.models.vae import VAE
from common.runtime import fsdp, ranks
from common.runtime.graphs import prepare_compiler
from common.runtime.hashes import hash_tensors
from common.runtime.prefetch import prefetch
from common.sample_logger import TRACKERS, SampleLogger
from common.sampling.prompts import draw_noise, make_generators
from common.sparse import patch_grid
from common.training.checkpoints import Checkpoints, newest_record
from common.training.metrics import MetricsFile, memory_plan, peak_flops, peak_memory_gib
from common.training.objective import Batch, Objective, Recipe, repa_head
from common.training.optimizer import ADAMW_SHARE, Optimizer
from common.training.settings import check_captions, choose_settings, some_samples

MAX_BAD_STEPS = 10


def make_parser() -> cli.Parser:
    parser = cli.Parser(__doc__, out="run")
    switch, amount = argparse.BooleanOptionalAction, cli.number(float, 0)
    add = parser.add_argument_group("data and model").add_argument
    add("--data", type=Path, metavar="DIR", help="latent shards")
    add("--model", metavar="PRESET|CONFIG.json", help=f"{', '.join(PRESETS)}; by default B, or the shape of --init")
    add("--init", metavar="PATH", help="start from this model: a folder, a file or a hub name")
    add("--pooled-clip", action="store_true", help="also condition on CLIP's pooled caption")
    add("--vae", metavar="NAME|DIR|FILE", help="for shards that don't name theirs, or if it has moved")
    add("--vae-config", metavar="NAME|DIR", help="the model that a bare --vae file is for")
    for name in ("t5", "clip"):
        add(f"--{name}", metavar="NAME|DIR", help="by default that of --init, or else the one that the shards name")
    add("--t5-len", type=cli.number(int, 2, 8192), help="tokens kept of a caption; as in prep by default")
    add = parser.add_argument_group("recipe").add_argument
    add("--steps", type=cli.positive, default=100_000, help="raise it later to train on")
    add("--batch", type=cli.positive, default=256, help="samples a step, over all ranks")
    add("--seed", type=cli.seed, default=0, help="decides the weights, data order, noise and dropout")
    add("--optimizer", choices=["muon", "adamw"], default="muon", help="muon leaves the embeddings to AdamW")
    add("--lr", type=amount, help="by default from the width and the optimizer; a tenth of that with --init")
    add("--warmup-steps", type=cli.count, help="by default 5%% of --steps, at most 1000")
    add("--decay", type=cli.fraction, default=0.3, help="last share of the steps, over which the rate falls to 0")
    add("--weight-decay", type=amount, default=0.01, help="on matrices")
    add("--grad-clip", type=amount, default=1.0, help="largest gradient norm; 0 for no limit")
    add("--ema", type=cli.fraction, default=0.9999, help="decay of the average that is saved and sampled")
    add("--timesteps", choices=["logit-normal", "uniform"], default="logit-normal", help="how sigma is drawn")
    add("--shift", type=cli.number(float, 0.01), help="that of --init, or sqrt(tokens / 256): at least 1, 5 for pixels")
    add("--caption-dropout", type=cli.fraction, default=0.1, help="needed for guidance")
    add("--repa", type=amount, metavar="WEIGHT", help="align with DINOv2; by default 0.5 if the shards have --dino")
    add("--token-drop", type=cli.number(float, 0, 0.95), default=0.0, help="share that skips the middle blocks")
    add = parser.add_argument_group("memory and speed").add_argument
    add("--micro-batch", type=cli.positive, help="samples a rank takes at once; lower it if memory runs out")
    add("--activation-checkpointing", action="store_true", help="recompute each block in the backward pass")
    add("--hsdp-shard-dim", type=cli.positive, help="shard over this many ranks, such as a node, and replicate")
    add("--reshard-after-forward", action=switch, help="saves memory, costs traffic; on above 2B parameters")
    add("--cpu-offload", action="store_true", help="keep weights and optimizer in host memory")
    add("--pin-memory", action=switch, default=True, help="for batches and offloaded weights; on by default")
    add("--compile", action=switch, help="torch.compile each block; on by default on a GPU")
    add("--deterministic", action="store_true", help="repeat bit for bit on a GPU too, at some cost in speed")
    add("--dry-run", action="store_true", help="print the size, memory and batch plan; needs no GPU")
    add("--world-size", type=cli.positive, default=1, help="ranks that --dry-run plans for")
    add = parser.add_argument_group("checkpoints and reports").add_argument
    add("--save-every", type=cli.positive, default=1000, help="steps between checkpoints")
    add("--keep", type=cli.positive, default=3, help="checkpoints kept")
    add("--val-samples", type=cli.count, help="held out; by default 1%% of a set of 1000 or more, at most 1024")
    add("--val-every", type=cli.positive, default=1000, help="steps between validations")
    add("--preview-every", type=cli.count, default=1000, help="steps between sample sheets; 0 for none")
    add("--tracker", action="append", choices=TRACKERS, default=[], help="also report there")
    return parser


def follows_init(args: argparse.Namespace) -> bool:
    """Whether the run takes its text encoding and shift from --init. One begun with version 2 checkpoints doesn't."""
    record = newest_record(Path(args.out) / "checkpoints")
    return record is None or record.get("follows_init", False)


def init_settings(args: argparse.Namespace) -> Settings | None:
    if not args.init:
        return None
    return read_settings(args.init) if follows_init(args) else Settings()


def data_settings(args: argparse.Namespace, dataset: Dataset) -> Settings:
    """How the run reads its shards, which the saved model records for sampling. It also settles --repa."""
    flags = {name: getattr(args, name) for name in ("vae", "vae_config", "t5", "t5_len", "clip", "shift")}
    settings = choose_settings(dataset, init_settings(args), **flags)
    if args.pooled_clip and not settings.clip_len:
        raise UserError("--pooled-clip needs a CLIP model: give --clip, or make the shards again without --clip none")
    if args.repa is None:
        args.repa = 0.5 if settings.dino_dim else 0.0
    if args.repa and not settings.dino_dim:
        raise UserError("--repa needs teacher features: make the shards again with --dino")
    return settings


def choose_config(args: argparse.Namespace, settings: Settings, init: Weights | None) -> DiTConfig:
    settings = Settings.read(settings)
    needed = {"out_channels": settings.channels, "text_dim": text_width(str(settings.t5))}
    needed |= {"pooled_dim": text_width(str(settings.clip))} if args.pooled_clip else {}
    if init:
        config = init.config(args.model)
    else:
        # A large patch of raw pixels has more noise values than the model has width, so it predicts the picture.
        fields: dict[str, Any] = {"in_channels": settings.channels, "patch_size": (1, settings.patch, settings.patch)}
        fields["prediction"] = "clean" if settings.vae == "pixels" else "velocity"
        config = make_config(fields | needed | config_fields(args.model or "B"))
    for name, value in needed.items():
        if getattr(config, name) != value:
            raise UserError(f"the model has {name} {getattr(config, name)} and the data needs {value}: match them")
    if config.pooled_dim and not settings.clip_len:
        raise UserError("the model takes pooled CLIP features: make the shards again without --clip none")
    if config.in_channels < config.out_channels:
        raise UserError(f"the model has in_channels {config.in_channels} and the data needs {config.out_channels}")
    if args.token_drop and not config.route:
        raise UserError("--token-drop needs a model with at least 3 layers")
    return config


def settle_defaults(args: argparse.Namespace, config: DiTConfig, samples: int, world_size: int) -> None:
    """Fills in the flags whose defaults depend on the model and the data."""
    share = -(-min(args.batch, samples) // world_size)
    args.micro_batch = min(args.micro_batch or share, share)
    # Tuned on the tiny model, and scaled so that XL with AdamW gets about the customary 1e-4.
    rate = 0.012 * (1 if args.optimizer == "muon" else ADAMW_SHARE) * min(1, 128 / config.hidden_size) ** 1.5
    defaults = {
        "lr": rate / (10 if args.init else 1),
        "warmup_steps": min(args.steps // 20, 1000),
        "val_samples": min(samples // 100, 1024) if samples >= 1000 else 0,
        "reshard_after_forward": 24 * config.num_layers * config.hidden_size**2 > 2e9,  # the blocks' parameters
    }
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})


def build_model(
    args: argparse.Namespace, config: DiTConfig, teacher_dim: int, mesh: DeviceMesh, dtype: torch.dtype
) -> nn.ModuleDict:
    """Sharded and empty. The order matters: activation checkpointing, then compile, then FSDP."""
    with torch.device("meta"):
        dit = DiT(config)
        model = nn.ModuleDict({"dit": dit} | ({"repa": repa_head(config, teacher_dim)} if args.repa else {}))
    if args.compile:
        prepare_compiler()
    for block in dit.double_blocks:
        block.recompute = args.activation_checkpointing
        if args.compile:
            block.compile(fullgraph=True)
    for part in model.values():
        blocks = list(dit.double_blocks) if part is dit else []
        fsdp.shard(part, blocks, mesh, dtype, args.reshard_after_forward, args.cpu_offload, args.pin_memory)
    return model.to_empty(device="cpu" if args.cpu_offload else mesh.device_type)


def learning_rate(args: argparse.Namespace, step: int) -> float:
    """Warm-up, a plateau, then linear decay. A run can be made longer at no cost until its decay begins."""
    return args.lr * min(1, step / max(args.warmup_steps, 1), (args.steps - step + 1) / max(args.decay * args.steps, 1))


@dataclasses.dataclass
class Run:
    """The parts of a training run, and what it does with them."""

    args: argparse.Namespace
    world: ranks.World
    settings: Settings
    config: DiTConfig
    model: nn.ModuleDict
    optimizer: Optimizer
    objective: Objective
    order: Order
    recipe: Recipe

    def load(self, ids: np.ndarray, step: int, recipe: Recipe) -> list[Batch]:
        """This rank's micro-batches of the samples `ids`."""
        parts = split_batch(ids, self.world.rank, self.world.size, self.args.micro_batch, pad=self.args.compile)
        batches = [self.objective.draw(samples, weights, step, recipe) for samples, weights in parts]
        if not self.args.pin_memory or self.world.device.type != "cuda":
            return batches
        with torch.cuda.device(self.world.device):  # this is the loader's thread, whose own device is GPU 0
            return [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in batches]

    def loader(self, steps: range) -> Iterator[tuple[int, list[Batch]]]:
        """Each step's global sample count and this rank's micro-batches, made ahead by a thread."""
        orders = ((step, self.order[step - 1]) for step in steps)
        return prefetch(((len(ids), self.load(ids, step, self.recipe)) for step, ids in orders), ahead=2)

    def step(self, step: int, batches: list[Batch], stop: bool) -> tuple[dict[str, float], bool]:
        """One update. Returns its metrics, and whether any rank was told to stop."""
        args, totals = self.args, torch.zeros(4, device=self.world.device)  # summed over the ranks in one message
        for batch in batches:
            if len(batches) > 1:
                more = batch is not batches[-1]
                # Deferring holds GPU memory, which these two flags ask to save.
                resharding, replica_sum = more and not args.reshard_after_forward, more and not args.cpu_offload
                fsdp.defer(self.model, resharding, replica_sum)
            losses = self.objective.losses(self.model, batch)
            ((losses[0] + args.repa * losses[1]) * self.world.size).backward()  # FSDP averages over the ranks
            totals[:2] += losses.detach()
        totals[2] += self.optimizer.collect_gradients()
        totals[3] += stop
        dist.all_reduce(totals)
        loss, alignment, squared_norm, stopping = totals.tolist()  # the step's only read from the device
        norm, lr = math.sqrt(squared_norm), learning_rate(args, step)
        if math.isfinite(loss + norm):
            self.optimizer.step(lr, args.grad_clip / norm if norm > args.grad_clip > 0 else 1, args.ema)
        else:
            self.optimizer.skip()
            warn(f"step {step} is skipped: its loss or gradient is not finite")
        metrics = {"step": step, "loss": loss, "lr": lr, "grad_norm": norm}
        return metrics | ({"repa_loss": alignment} if args.repa else {}), bool(stopping)

    @torch.no_grad()
    def is_sound(self, batches: list[Batch]) -> bool:
        """Whether the weights give a finite loss: finite weights can still have diverged."""
        with torch.compiler.set_stance("force_eager"):
            loss = self.objective.losses(self.model, batches[0])
        fsdp.reshard(self.model)
        dist.all_reduce(loss)
        return bool(loss.isfinite().all())

    def validate(self) -> float:
        """The EMA's loss on the held-out samples, with the same noise every time and for every recipe."""
        total = torch.zeros(1, device=self.world.device)
        with self.optimizer.averaged():
            for ids in self.order.validation:
                for batch in self.load(ids, 0, Recipe(timesteps="uniform")):
                    total += self.objective.losses(self.model, batch)[0] * len(ids)
        dist.all_reduce(total)
        return total.item() / self.args.val_samples

    def preview(self, step: int, vae: VAE | None, logger: SampleLogger) -> None:
        """Training pictures beside the EMA's samples for their captions. Every rank runs the sharded model."""
        bucket = max(self.order.buckets, key=len)
        ids = bucket[:: -(-len(bucket) // min(4, self.args.micro_batch))]

        def read(caption_dropout: float) -> Batch:
            batch = self.objective.draw(ids, np.ones(len(ids)), 0, Recipe(caption_dropout=caption_dropout))
            return {name: tensor.to(self.world.device) for name, tensor in batch.items()}

        batch, empty = read(0), read(1)
        noise = draw_noise(batch["noise"].shape[1:], make_generators(range(len(ids)))).to(self.world.device)
        with self.optimizer.averaged():
            text, negative = self.objective.text(batch), self.objective.text(empty)
            guidance = 2 if self.args.caption_dropout else 1
            latents = self.objective.flow.sample(self.model["dit"], noise, text, negative, 20, guidance, apart=True)
        try:
            if vae:
                logger.log("preview", vae.decode(latents), vae.decode(batch["latents"]), step)
        except UserError as error:
            warn(f"no preview: {error}")

    def speed(self, batches: list[Batch], samples: int, seconds: float) -> dict[str, float]:
        values = {"samples_per_second": samples / seconds, "memory_gib": peak_memory_gib(self.world.device)}
        if peak := peak_flops(self.world.device):
            tokens = math.prod(patch_grid(batches[0]["latents"].shape[2:], self.config.patch_size))
            flops = 3 * self.config.flops(tokens, self.objective.text_length_of(batches[0]), self.recipe.kept(tokens))
            values["mfu"] = flops * samples / seconds / (peak * self.world.size)
        return values


def make_run(args: argparse.Namespace, world: ranks.World) -> Run:
    """A run at step 0."""
    dataset = Dataset(args.data)
    settings = data_settings(args, dataset)
    check_captions(dataset, settings)
    init = Weights(args.init) if args.init else None
    config = choose_config(args, settings, init)
    settle_defaults(args, config, len(dataset), world.size)
    args.compile = world.device.type == "cuda" if args.compile is None else args.compile
    order = Order(dataset, args.batch, args.seed, args.val_samples)
    dtype, mesh = cli.pick_dtype(args.dtype, world.device), fsdp.make_mesh(world, args.hsdp_shard_dim)

    encoder = settings.load_text_encoder(config, world.device, dtype)
    start = init_settings(args)
    if start and not start.same_text(encoder, config):
        cure = "leave out --t5 and --clip, or give the folder that it has moved to"
        raise UserError(f"--init was trained with the text encoder '{start.t5}', and '{settings.t5}' differs: {cure}")
    settings = settings.but(text_digest=encoder.digest())
    objective = Objective(dataset, encoder, settings.flow(config))
    model = build_model(args, config, settings.dino_dim, mesh, dtype)
    for part in model.values():
        if init and isinstance(part, DiT):
            init.load_into(part)
        else:
            fsdp.fill(part, fsdp.random_weights(args.seed, world.device))
    parameters = sum(p.numel() for p in model["dit"].parameters())
    log(f"{parameters:,} parameters, {len(dataset):,} samples, {order.steps_per_epoch:,} steps an epoch")
    optimizer = Optimizer(model, mesh, args.optimizer == "muon", dtype, args.weight_decay)
    recipe = Recipe(args.seed, args.timesteps, args.caption_dropout, args.token_drop, args.repa)
    return Run(args, world, settings, config, model, optimizer, objective, order, recipe)


def resume(run: Run) -> tuple[Checkpoints, int]:
    """The run's checkpoints, and the step that the newest one restored."""
    args, out = run.args, Path(run.args.out)
    identity = dataclasses.asdict(run.config)
    identity |= {name: getattr(args, name) for name in ("seed", "batch", "optimizer", "val_samples", "shift", "t5_len")}
    identity |= {"data": run.objective.dataset.fingerprint, "text encoder": run.objective.encoder.digest()}
    init = args.init and hash_tensors({"": Weights(args.init).read("proj_out.weight", slice(None))})[:12]
    identity |= {"--init": init, "repa": bool(args.repa)}
    checkpoints = Checkpoints(out / "checkpoints", run.optimizer.mesh, json.loads(json.dumps(identity)), args.keep)
    if record := checkpoints.restore(run.optimizer.state_dict()):
        run.optimizer.updates = record["updates"]
        run.objective.flow = dataclasses.replace(run.objective.flow, least_shift=record.get("least_shift", 1.0))
        log(f"resuming after step {record['step']}")
    elif (out / "model").exists():
        raise UserError(f"{out / 'model'} exists and has no checkpoint to resume from: use another --out")
    return checkpoints, record["step"] if record else 0


@contextlib.contextmanager
def stop_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    before = {s: signal.signal(s, lambda number, _: caught.append(number)) for s in (signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def preview_vae(run: Run) -> VAE | None:
    if run.args.preview_every and is_main():
        try:
            dtype = cli.pick_dtype(run.args.dtype, run.world.device)
            return Settings.read(run.settings).load_vae(run.world.device, dtype)
        except UserError as error:
            warn(f"training without previews: {error}")
    return None


def train(run: Run, checkpoints: Checkpoints, start: int) -> bool:
    """Steps from `start`. Returns False if a signal stopped it early."""
    args, out, vae = run.args, Path(run.args.out), preview_vae(run)
    steps = range(start + 1, args.steps + 1)
    loader, metrics_file = run.loader(steps), MetricsFile(out / "metrics.jsonl", start)
    bad_steps, good_batches = 0, None
    lasting = {"least_shift": run.objective.flow.least_shift, "follows_init": follows_init(args)}
    with (
        contextlib.closing(SampleLogger(out / "previews", trackers=args.tracker)) as logger,
        stop_signals() as signals,
        progress(steps, initial=start, total=args.steps, unit="step") as bar,
    ):
        for step in bar:
            began, last = time.perf_counter(), step == args.steps
            samples, batches = next(loader)
            waited = time.perf_counter() - began
            metrics, stopping = run.step(step, batches, stop=bool(signals))
            seconds = time.perf_counter() - began

            metrics |= run.speed(batches, samples, seconds) | {"seconds": seconds, "data_seconds": waited}
            if args.val_samples and (last or step % args.val_every == 0):
                metrics["val_loss"] = run.validate()
            if args.preview_every and (last or step % args.preview_every == 0):
                run.preview(step, vae, logger)
            metrics_file.write(metrics)
            logger.scalars(metrics, step)
            bar.set_postfix(loss=f"{metrics['loss']:.4f}", refresh=False)

            # One bad sample must not stop a save, so the weights are judged on the last batch that was good.
            bad_steps = 0 if math.isfinite(metrics["loss"] + metrics["grad_norm"]) else bad_steps + 1
            good_batches = good_batches if bad_steps else batches
            saving = last or stopping or step % args.save_every == 0
            if bad_steps == MAX_BAD_STEPS or (saving and not run.is_sound(good_batches or batches)):
                checkpoints.wait()
                cure = "lower --lr, or check the shards"
                raise UserError(f"the loss is not finite at step {step}, which is not saved: {cure}")
            if saving:
                checkpoints.save(step, run.optimizer.state_dict(), lasting | {"updates": run.optimizer.updates})
            checkpoints.wait(block=last or stopping)
            if stopping and not last:
                log(f"stopped by a signal and saved step {step}: run the same command to resume")
                return False
    return True


def dry_run(args: argparse.Namespace) -> None:
    """Prints what the run would be, on --world-size ranks."""
    if args.data:
        dataset = Dataset(args.data)
        settings = data_settings(args, dataset)
        config = choose_config(args, settings, Weights(args.init) if args.init else None)
        buckets, text = {extent: len(ids) for extent, ids in dataset.buckets.items()}, settings.t5_len
        if settings.template and dataset.captioned:  # its limit is far above what captions fill
            text = max(settings.load_tokenizer().lengths(dataset.captions(some_samples(dataset))))
    else:
        config = Weights(args.init).config(args.model) if args.init else make_config(config_fields(args.model or "B"))
        buckets, text = {(1, 32, 32): 1_000_000}, 32
        log("no --data: assuming a million 256 px pictures, the published channels and text width, 32 text tokens")
    settle_defaults(args, config, sum(buckets.values()), args.world_size)
    shards = fsdp.shard_count(args.world_size, args.hsdp_shard_dim)
    with torch.device("meta"):
        log(f"{sum(p.numel() for p in DiT(config).parameters()):,} parameters: {config}")
    rounds = -(-min(args.batch, sum(buckets.values())) // (args.world_size * args.micro_batch))
    log(f"{args.world_size} ranks: {args.world_size // shards} replicas of {shards} shards")
    log(f"batch {args.batch}: {rounds} micro-batches of {args.micro_batch} on each rank")
    tokens = {extent: math.prod(patch_grid(extent, config.patch_size)) for extent in buckets}
    for extent, count in buckets.items():
        log(f"  latents {extent}: {count:,} samples of {tokens[extent]:,} tokens, {-(-count // args.batch):,} steps")
    plan = memory_plan(
        config,
        shards=shards,
        tokens=args.micro_batch * (max(tokens.values()) + text),
        dtype=cli.DTYPES.get(args.dtype, torch.bfloat16),
        muon=args.optimizer == "muon",
        recompute=args.activation_checkpointing,
        reshard=args.reshard_after_forward,
    )
    log(f"estimated memory on each rank, without the text encoder: {sum(plan.values()):.1f} GiB")
    for kind, gib in plan.items():
        log(f"  {gib:7.1f} GiB {kind}{' (in host memory)' if args.cpu_offload and 'optimizer' in kind else ''}")


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    args = make_parser().parse_args(argv)
    if args.dry_run:
        return dry_run(args)
    if not args.data:
        raise UserError("--data is required: the folder that prep_latents.py wrote")
    if args.dtype == "fp16":
        raise UserError("gradients underflow in fp16: train with --dtype bf16 or fp32")
    if args.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    with ranks.launch(args.device) as world:
        run = make_run(args, world)
        if train(run, *resume(run)):
            pipeline = run.settings.but(least_shift=run.objective.flow.least_shift)
            save_dit(folder := Path(args.out) / "model", run.config, run.optimizer.average("dit."), pipeline)
            log(f"the model is in {folder}")


if __name__ == "__main__":
    main()
