"""The trainer's released helpers, which took the parser's namespace and wrote the settled defaults into it."""

import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..data.dataset import Dataset
from ..data.order import Order
from ..models.dit import DiT, DiTConfig
from ..models.dit_family import DIT
from ..models.dit_files import Weights
from ..models.family import Request
from ..models.settings import Settings
from ..runtime import fsdp
from ..runtime.ranks import World
from ..training import plan, run, setup
from ..training.dry_run import estimate_memory, print_plan
from ..training.lasting import Lasting
from ..training.objective import Objective, Recipe
from ..training.optimizer import Optimizer
from ..training.settings import choose_settings, recorded_by_init


@dataclasses.dataclass(init=False)
class Run(run.Run):
    """A settled namespace has the fields of both `Flags` and `Plan`, so it stands for both."""

    args: Any
    flags: Any = dataclasses.field(init=False)
    plan: Any = dataclasses.field(init=False)
    family: Any = dataclasses.field(init=False)
    lasting: Any = dataclasses.field(init=False)

    def __init__(
        self,
        args: Any,
        world: World,
        settings: dict[str, Any],
        config: DiTConfig,
        model: nn.ModuleDict,
        optimizer: Optimizer,
        objective: Objective,
        order: Order,
        recipe: Recipe,
    ) -> None:
        parts = (model, optimizer, objective, order, recipe)
        super().__init__(args, args, DIT, world, Settings.read(settings), config, *parts, Lasting(args))
        self.args = args

    def __setattr__(self, name: str, value: Any) -> None:
        for each in ("args", "flags", "plan") if name == "args" else (name,):
            super().__setattr__(each, value)


def make_run(args: Any, world: World) -> Run:
    made: Any = setup.set_up(args, DIT, world)
    vars(args).update(dataclasses.asdict(made.plan))
    return Run(
        args, world, made.settings, made.config, made.model, made.optimizer, made.objective, made.order, made.recipe
    )


def data_settings(args: Any, dataset: Dataset) -> Settings:
    settings = choose_settings(args, dataset, recorded_by_init(args, DIT, Lasting(args)))
    args.repa = plan.repa_weight(args, bool(settings.dino_dim))
    return settings


def choose_config(args: Any, settings: dict[str, Any], init: Weights | None) -> DiTConfig:
    request = Request(init.name if init else None, args.model, args.pooled_clip, bool(args.token_drop))
    return DIT.configure(request, Settings.read(settings))


def settle_defaults(args: Any, config: DiTConfig, samples: int, world_size: int) -> None:
    settled = plan.make_plan(
        args, DIT, config, Lasting(args), samples=samples, ranks=world_size, has_teacher=False, on_gpu=False
    )
    for name in ("micro_batch", "lr", "warmup_steps", "val_samples", "reshard_after_forward"):
        setattr(args, name, getattr(settled, name))


def build_model(args: Any, config: DiTConfig, teacher_dim: int, mesh: DeviceMesh, dtype: torch.dtype) -> nn.ModuleDict:
    settled: Any = SimpleNamespace(**vars(args) | {"recompute": args.activation_checkpointing, "sizes_vary": False})
    return setup.build_sharded(args, settled, DIT, config, teacher_dim, mesh, dtype)


def learning_rate(args: Any, step: int) -> float:
    return plan.learning_rate(args, args, step)


def dry_run(args: Any) -> None:
    print_plan(args, DIT)


def memory_plan(
    config: DiTConfig, *, shards: int, tokens: int, dtype: torch.dtype, muon: bool, recompute: bool, reshard: bool
) -> dict[str, float]:
    return estimate_memory(
        DIT, config, shards=shards, tokens=tokens, dtype=dtype, muon=muon, recompute=recompute, reshard=reshard
    )


def random_weights(seed: int, device: torch.device) -> Callable[[str, torch.Size, slice], Tensor]:
    return fsdp.seeded_weights(seed, device, DiT.start_value)
