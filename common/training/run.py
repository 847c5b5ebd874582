"""The parts of a training run, and the feed of its batches."""

import collections
import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..cli import Flags
from ..console import warn
from ..data.order import Order, split_batch
from ..errors import UserError, explain
from ..models.load import Model
from ..models.modulation import ROWS, ModulationAhead
from ..models.sequence_parallel import Share
from ..models.text import TEXTS_AT_ONCE, Condition
from ..runtime import fsdp, ranks
from ..runtime.teams import Team
from ..runtime.workers import prefetch
from ..sampling.flow import Flow
from .memory import TrainingMemory
from .objective import Loss, Recipe, draw_batch
from .optimizer import Optimizer
from .plan import Plan, RunDefaults, learning_rate
from .text_cache import Batch, TextCache, on_device

ADJUSTABLE = "steps batch lr warmup_steps decay weight_decay grad_clip ema timesteps caption_dropout repa token_drop"
ADJUSTABLE += " quantize shuffle_tags"


@dataclass
class Run:
    flags: Flags
    plan: Plan
    memory: TrainingMemory
    defaults: RunDefaults
    world: ranks.World
    team: Team  # the ranks that share this one's samples
    init: Model | None  # the model that the run starts from
    flow: Flow  # with the model's family, config and spec
    model: nn.ModuleDict  # the denoiser and, with --repa, its head
    ahead: ModulationAhead | None
    optimizer: Optimizer
    texts: TextCache  # with the data and the text encoder
    previews: list[Condition]  # the negative prompt and then each --preview-prompt, encoded, where they are needed
    order: Order
    recipe: Recipe
    loss: Loss
    teacher: Flow | None  # in distilling: how the model draws without its LoRA

    @functools.cached_property
    def identity(self) -> dict[str, object]:
        """Returns what a run must share with a checkpoint to resume from it, as JSON gives it back."""
        flags, dataset = self.flags, self.texts.dataset
        identity = vars(self.flow.config) | {
            "seed": flags.seed,
            "batch": flags.batch,
            "optimizer": flags.optimizer,
            "val_samples": self.plan.val_samples,
            "shift": flags.shift,
            "t5_len": flags.t5_len,
            "data": dataset.fingerprint,
            "captions": dataset.captions_fingerprint,
            "text encoder": self.texts.encoder.digest(),
            "--init": self.init and self.init.fingerprint(),
            "repa": bool(self.plan.repa),
            "the LoRA's base": flags.lora_rank and self.init and self.init.weights.base_digest(),
            "lora_rank": "that of --init-lora" if flags.init_lora else flags.lora_rank,
            "lora_targets": flags.lora_targets,
        }
        identity |= {"--init or --init-lora": identity.pop("--init")} if flags.init_lora else {}
        identity |= {"lora_alpha": flags.lora_alpha} if flags.lora_alpha else {}
        if self.teacher:
            guidance = {"guidance": self.teacher.spec.guidance, "negative_prompt": self.teacher.spec.negative_prompt}
            identity |= {
                "val_samples": sum(map(len, self.order.validation)),
                "--model or --lora": identity.pop("--init"),
            }
            guidance |= {"guidance_2": self.teacher.spec.guidance_2} if self.teacher.spec.boundary else {}
            identity |= guidance | {"sample_steps": self.flow.spec.steps, "sigmas": self.flow.spec.sigmas}
        return json.loads(json.dumps(identity))

    def adjustable_flags(self) -> dict[str, object]:
        """Returns the recipe's flags that a resumed run may change, with their defaults filled in."""
        values = vars(self.flags) | vars(self.plan)
        return {f"--{name.replace('_', '-')}": values[name] for name in ADJUSTABLE.split()}

    def load(self, ids: np.ndarray, step: int, recipe: Recipe) -> list[Batch]:
        """Returns this rank's micro-batches of the samples `ids`, each with its samples' weights in the whole.

        Each expert takes all the samples, and the one that ended the last step goes first. A team's ranks all compute
        the whole loss, so each counts for a share of it.
        """
        parts = split_batch(ids, *self.team.place(), self.memory.batch, pad=self.plan.compile)
        experts = range(1 if self.teacher else len(self.flow.family.denoisers))[:: 1 if step % 2 else -1]
        batches = [
            draw_batch(self.texts, self.flow, samples, step, recipe, expert)
            | {"weights": torch.from_numpy(weights / (self.team.size * len(experts))), "share": Share(self.team)}
            for expert in experts
            for samples, weights in parts
        ]
        if not self.flags.pin_memory or self.world.device.type != "cuda":
            return batches
        with torch.cuda.device(self.world.device):  # the loader's thread has GPU 0 as its own device
            return tree_map_only(Tensor, Tensor.pin_memory, batches)

    def look_ahead(self, batches: list[Batch]) -> None:
        """Gives the batches their `condition` and `modulation`, in few passes over the weights that are on the host."""
        # A text's rounding depends on the others in its batch.
        is_shared = self.memory.encoder_streams and not self.flags.deterministic
        self.texts.encode_together(batches, TEXTS_AT_ONCE if is_shared else 1)
        known = [batch for batch in batches if "condition" in batch]
        if self.ahead and known:
            calls = [
                (1000 * batch["sigma"], Condition(batch["sigma"], pooled=batch["condition"].pooled)) for batch in known
            ]
            for batch, table in zip(known, self.ahead.compute(on_device(calls, self.world.device))):
                batch["modulation"] = table

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Runs the model. Returns this micro-batch's share of each of the step's losses."""
        batch = self.texts.complete(batch)
        return {name: (each * batch["weights"]).sum() for name, each in self.loss(self.flow, self.model, batch).items()}

    def defer(self, more: bool) -> None:
        """Has FSDP leave what communication it can to a later backward pass, if the step has `more`."""
        # Deferring holds GPU memory, which these two flags ask to save.
        resharding = more and not self.memory.reshard
        replica_sum = more and not self.memory.offload
        # A GPU hides its sums behind the backward pass. On a CPU they take the cores that compute.
        every_sum = resharding and replica_sum and self.world.device.type == "cpu"
        fsdp.defer(self.model, resharding, replica_sum, every_sum)

    def accumulating(self, batches: list[Batch]) -> Iterator[Batch]:
        """Yields the micro-batches, each of which gets one backward pass."""
        for batch, following in itertools.zip_longest(batches, batches[1:]):
            if len(batches) > 1:
                self.defer(more=following is not None and following["expert"] == batch["expert"])
            yield batch

    def update(self, step: int, losses: dict[str, Any], stop: bool) -> tuple[dict[str, float], bool]:
        """Clips and applies the gradients. Returns the step's metrics, and whether any rank was told to `stop`."""
        flags, optimizer = self.flags, self.optimizer
        metrics = ranks.add_up(losses | {"norm": optimizer.collect_gradients(), "stop": stop}, self.world.device)
        norm, stopping = math.sqrt(metrics.pop("norm")), bool(metrics.pop("stop"))
        lr = learning_rate(flags, self.plan, step)
        if math.isfinite(metrics["loss"] + norm):
            optimizer.step(lr, flags.grad_clip / norm if norm > flags.grad_clip > 0 else 1, flags.ema)
        else:
            optimizer.skip()
            warn(f"step {step} is skipped: its loss or gradient is not finite")
        return {"step": step, **metrics, "lr": lr, "grad_norm": norm}, stopping

    @torch.no_grad()
    def is_sound(self, batches: list[Batch]) -> bool:
        """Returns whether the weights give a finite loss, since finite weights can still have diverged."""
        with torch.compiler.set_stance("force_eager"):
            of_each_expert = {batch["expert"]: batch for batch in reversed(batches)}.values()
            losses = torch.stack([loss for batch in of_each_expert for loss in self.losses(batch).values()])
        fsdp.reshard(self.model)
        dist.all_reduce(losses)
        return bool(losses.isfinite().all())


def count_pictures(run: Run, batches: Sequence[np.ndarray]) -> int:
    """Counts the pictures of some samples, each once, whatever its copies and repeats."""
    dataset = run.texts.dataset
    samples = np.concatenate([np.empty(0, int), *batches]) % len(dataset)
    return len(np.unique(samples if dataset.pictures is None else dataset.pictures[samples]))


class Feed:
    """The batches of some steps, which a thread makes ahead.

    It stays ahead of its caller, so that a rank whose data fails can tell the others during an earlier step.
    """

    def __init__(self, run: Run, steps: range) -> None:
        self._run = run
        self._loader = prefetch(map(self._load, steps), ahead=2)
        self._coming = collections.deque([ranks.all_or_raise(lambda: next(self._loader))])
        self._looks_ahead = bool(run.ahead) or (run.memory.encoder_stays and run.memory.encoder_streams)
        # The steps that share those passes, and how many of them are left.
        self._together = max(ROWS // math.ceil(run.flags.batch / run.team.place()[1]), 1) if self._looks_ahead else 1
        self._ready = 0
        self.failure: Exception | None = None

    def _load(self, step: int) -> tuple[int, list[Batch]]:
        ids = self._run.order[step - 1]
        return len(ids), self._run.load(ids, step, self._run.recipe)

    def take(self) -> tuple[int, list[Batch]]:
        """Returns the next step's number of samples over all ranks, and this rank's micro-batches."""
        try:
            self._coming += itertools.islice(self._loader, self._together + 1 - len(self._coming))
        except Exception as error:
            self.failure = error
        if self._looks_ahead and not self._ready:
            self._run.look_ahead([batch for _, step in list(self._coming)[: self._together] for batch in step])
        self._ready = (self._ready - 1) % self._together
        return self._coming.popleft()

    def raise_failure(self, step: int) -> None:
        """Raises, on all ranks, what has gone wrong with any rank's data."""

        def own() -> None:
            if self.failure:
                cause = explain(self.failure)
                raise UserError(f"stopped and saved step {step}, because {cause}") if cause else self.failure

        ranks.all_or_raise(own)
