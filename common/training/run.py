"""The parts of a training run, and what it does with them: load, step, validate and preview."""

import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

from ..console import warn
from ..data.order import Order, split_batch
from ..models.dit_files import Weights
from ..models.family import Config, Family
from ..models.packing import RUN
from ..models.settings import Settings
from ..models.vae import VAE
from ..runtime import fsdp
from ..runtime.prefetch import prefetch
from ..runtime.ranks import World, together
from ..sample_logger import SampleLogger
from ..sparse import patch_grid
from . import previews
from .flags import Flags
from .lasting import Lasting
from .metrics import peak_flops, peak_memory_gib
from .objective import Batch, Objective, Recipe
from .optimizer import Optimizer
from .plan import Plan, learning_rate

ADJUSTABLE = "steps batch lr warmup_steps decay weight_decay grad_clip ema timesteps caption_dropout repa token_drop"


@dataclass
class Run:
    flags: Flags
    plan: Plan
    family: Family
    world: World
    settings: Settings
    config: Config
    model: nn.ModuleDict  # the denoiser and, with --repa, its head
    optimizer: Optimizer
    objective: Objective
    order: Order
    recipe: Recipe
    lasting: Lasting

    def identity(self) -> dict[str, object]:
        """Returns what a run must share with a checkpoint to resume from it, as JSON gives it back."""
        flags, dataset = self.flags, self.objective.dataset
        identity = vars(self.config) | {
            "seed": flags.seed,
            "batch": flags.batch,
            "optimizer": flags.optimizer,
            "val_samples": self.plan.val_samples,
            "shift": flags.shift,
            "t5_len": flags.t5_len,
            "data": dataset.fingerprint,
            "captions": dataset.captions_fingerprint,
            "text encoder": self.objective.encoder.digest(),
            "--init": flags.init and self.family.fingerprint(flags.init),
            "repa": bool(self.plan.repa),
            "the LoRA's base": flags.lora_rank and Weights(str(flags.init)).base_digest(),
            "lora_rank": flags.lora_rank,
            "lora_targets": flags.lora_targets,
        }
        return json.loads(json.dumps(identity))

    def adjustable_flags(self) -> dict[str, object]:
        """Returns the recipe's flags that a resumed run may change, with their defaults filled in."""
        values = vars(self.flags) | vars(self.plan)
        return {f"--{name.replace('_', '-')}": values[name] for name in ADJUSTABLE.split()}

    def load(self, ids: np.ndarray, step: int, recipe: Recipe) -> list[Batch]:
        """This rank's micro-batches of the samples `ids`."""
        parts = split_batch(ids, self.world.rank, self.world.size, self.plan.micro_batch, pad=self.plan.compile)
        batches = [self.objective.draw(samples, weights, step, recipe) for samples, weights in parts]
        if not self.flags.pin_memory or self.world.device.type != "cuda":
            return batches
        with torch.cuda.device(self.world.device):  # this is the loader's thread, whose own device is GPU 0
            return tree_map_only(torch.Tensor, torch.Tensor.pin_memory, batches)

    def loader(self, steps: range) -> Iterator[tuple[int, list[Batch]]]:
        """Each step's global sample count and this rank's micro-batches, made ahead by a thread."""

        def load_step(step: int) -> tuple[int, list[Batch]]:
            ids = self.order[step - 1]
            return len(ids), self.load(ids, step, self.recipe)

        return prefetch(map(load_step, steps), ahead=2)

    def _backward(self, batches: list[Batch]) -> torch.Tensor:
        """Adds up the micro-batches' gradients. Returns this rank's share of (flow loss, alignment loss)."""
        total = torch.zeros(2, device=self.world.device)
        for batch in batches:
            if len(batches) > 1:
                more = batch is not batches[-1]
                # Deferring holds GPU memory, which these two flags ask to save.
                resharding = more and not self.plan.reshard_after_forward
                replica_sum = more and not self.flags.cpu_offload
                # A GPU hides its sums behind the backward pass. On a CPU they take the cores that compute.
                every_sum = resharding and replica_sum and self.world.device.type == "cpu"
                fsdp.defer(self.model, resharding, replica_sum, every_sum)
            losses = self.objective.losses(self.model, batch)
            loss = losses[0] + self.plan.repa * losses[1]
            (loss * self.world.size).backward()  # FSDP averages over the ranks
            total += losses.detach()
        return total

    def step(self, step: int, batches: list[Batch], stop: bool) -> tuple[dict[str, float], bool]:
        """One update. Returns its metrics, and whether any rank was told to stop."""
        totals = torch.zeros(4, device=self.world.device)  # summed over the ranks in one message
        totals[:2] += self._backward(batches)
        totals[2] += self.optimizer.collect_gradients()
        totals[3] += stop
        dist.all_reduce(totals)
        loss, alignment, squared_norm, stopping = totals.tolist()  # the step's only read from the device

        norm = math.sqrt(squared_norm)
        lr = learning_rate(self.flags, self.plan, step)
        if math.isfinite(loss + norm):
            limit = self.flags.grad_clip
            self.optimizer.step(lr, limit / norm if norm > limit > 0 else 1, self.flags.ema)
        else:
            self.optimizer.skip()
            warn(f"step {step} is skipped: its loss or gradient is not finite")
        metrics = {"step": step, "loss": loss, "lr": lr, "grad_norm": norm}
        if self.plan.repa:
            metrics["repa_loss"] = alignment
        return metrics, bool(stopping)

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
                for batch in together(functools.partial(self.load, ids, 0, Recipe(timesteps="uniform"))):
                    total += self.objective.losses(self.model, batch)[0] * len(ids)
        dist.all_reduce(total)
        return total.item() / self.plan.val_samples

    def preview(self, step: int, vae: VAE | None, logger: SampleLogger) -> None:
        previews.preview(self, step, vae, logger)

    def speed(self, batches: list[Batch], samples: int, seconds: float) -> dict[str, float]:
        values = {"samples_per_second": samples / seconds, "memory_gib": peak_memory_gib(self.world.device)}
        peak = peak_flops(self.world.device)
        if peak:
            tokens = math.prod(patch_grid(batches[0]["latents"].shape[2:], self.config.patch_size))
            passes = 2 if self.flags.lora_rank else 3  # a frozen matrix needs no gradient of its own
            text = self.objective.text_length_of(batches[0])
            if runs := batches[0].get("text_runs"):  # padding that is left out is no work
                text = round(runs * RUN / len(batches[0]["latents"]))
            flops = passes * self.config.flops(tokens, text, self.recipe.kept(tokens))
            values["mfu"] = flops * samples / seconds / (peak * self.world.size)
        return values
