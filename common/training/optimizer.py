"""Muon, AdamW and an EMA, on each rank's own rows of FSDP2 parameters."""

import collections
import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.adamw import adamw

from ..runtime.fsdp import local, reshard

MOMENTUM = 0.95
FIRST_MOMENTUM, MOMENTUM_RISE = 0.85, 1000  # the momentum rises over so many updates, as early gradients soon age
ADAMW_SHARE = 1 / 3  # AdamW's share of Muon's rate. At the full rate the embeddings learn to ignore the text.
SLOW_SHARE = 0.03
CHUNK_ELEMENTS = 1 << 27  # of whole matrices that one rank holds at a time


def _polynomial(gram: Tensor) -> Tensor:
    result = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
    result.diagonal(dim1=1, dim2=2).add_(3.4445)
    return result


def orthogonalise(x: Tensor) -> Tensor:
    """Brings the singular values of (K, m, n) near 1, by Muon's five Newton-Schulz steps (Jordan et al., 2024).

    A step multiplies x by a polynomial of its Gram matrix. If x is oblong, a run of steps is cheaper on that small
    square alone, with one product for x at the end. A long run diverges in half precision, and in a GPU's TF32.
    """
    tall, oblong = x.shape[1] > x.shape[2], max(x.shape[1:]) >= 2 * min(x.shape[1:])
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    runs = [5] if x.is_cpu and x.dtype == torch.float32 else [2, 2, 1]
    for run in runs if oblong else [1] * 5:
        gram = x.mT @ x if tall else x @ x.mT
        product = factor = _polynomial(gram)
        for _ in range(run - 1):
            gram = factor @ gram @ factor
            factor = _polynomial(gram)
            product = product @ factor if tall else factor @ product
        x = x @ product if tall else product @ x
    return x


def block_matrices(model: nn.Module, blocks: Iterable[nn.Module]) -> set[str]:
    """Returns the names, within `model`, of the parameters that suit Muon."""
    inside = {id(parameter) for block in blocks for parameter in block.parameters()}
    return {name for name, parameter in model.named_parameters() if parameter.ndim == 2 and id(parameter) in inside}


class Optimizer:
    """AdamW, or Muon on the matrices that `muon` names and AdamW on the rest.

    torch.optim.Muon runs its iteration on the sharded tensors: over ten collectives a matrix, and an update that
    depends on the sharding. Here one all-to-all deals whole matrices out to the ranks and another returns them.
    """

    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh,
        muon: set[str],
        dtype: torch.dtype,
        weight_decay: float = 0.0,
        with_frozen: bool = True,
        slow: Sequence[str] = (),
        rising_momentum: bool = False,
    ) -> None:
        """Allocates the momenta, the variances and the EMA.

        with_frozen: frozen weights have an EMA and a place in the state too, so that those make a whole model.
        slow: AdamW's parameters with one of these in their name get SLOW_SHARE of the rate.
        rising_momentum: Muon's momentum begins at FIRST_MOMENTUM.
        """
        self.model = model
        self.mesh = mesh
        self.dtype = dtype
        self.weight_decay = weight_decay
        self.rising_momentum = rising_momentum
        self.parameters = {name: p for name, p in model.named_parameters() if with_frozen or p.requires_grad}
        trained = {name: p for name, p in self.parameters.items() if p.requires_grad}
        self._by_shape: dict[torch.Size, list[str]] = collections.defaultdict(list)
        self._adam: list[str] = []
        for name, p in trained.items():
            (self._by_shape[p.shape] if name in muon else self._adam).append(name)
        self._slow = {name for name in self._adam if any(part in name for part in slow)}
        self.state: dict[str, Tensor] = {f"model.{name}": p.detach() for name, p in self.parameters.items()}
        self.state |= {f"ema.{name}": p.detach().clone() for name, p in self.parameters.items()}
        self.state |= {f"momentum.{name}": torch.zeros_like(p) for name, p in trained.items()}
        self.state |= {f"variance.{name}": torch.zeros_like(trained[name]) for name in self._adam}
        self._local = {key: local(tensor) for key, tensor in self.state.items()}
        self._device = next(iter(self._local.values())).device  # the host, with CPU offload
        self._gradients: dict[str, Tensor] = {}
        self.updates = 0  # fewer than the steps, if some were skipped

    def _rows(self, kind: str, names: list[str]) -> list[Tensor]:
        if kind == "model":  # asked for each time: FSDP moves the shards when it first pins or pads them
            return [local(self.parameters[name]) for name in names]
        return [self._local[f"{kind}.{name}"] for name in names]

    def state_dict(self) -> dict[str, Tensor]:
        """Returns every tensor that a checkpoint holds, without copying any."""
        return self.state | {f"model.{name}": p.detach() for name, p in self.parameters.items()}

    def average(self, prefix: str) -> dict[str, Tensor]:
        """Returns the EMA of the parameters under `prefix`."""
        return {n.removeprefix(prefix): self.state[f"ema.{n}"] for n in self.parameters if n.startswith(prefix)}

    def collect_gradients(self) -> Tensor:
        """Takes the gradients off the model. Returns this rank's part of their squared norm, summed over ranks."""
        self._gradients = {name: local(p.grad) for name, p in self.parameters.items() if p.grad is not None}
        for parameter in self.parameters.values():
            parameter.grad = None
        norms = torch.stack(torch._foreach_norm([g for g in self._gradients.values() if g.numel()]))
        return norms.square().sum() * self.mesh.shape[-1] / self.mesh.size()

    def _orthogonalise_in_turns(self, x: Tensor) -> Tensor:
        """Orthogonalises whole matrices. Every replica has them all, and does its share."""
        replicas = self.mesh.size()
        if replicas == 1:
            return orthogonalise(x)
        shares = F.pad(x, (0, 0, 0, 0, 0, -len(x) % replicas)).chunk(replicas)
        done = x.new_empty(replicas * len(shares[0]), *x.shape[1:])
        dist.all_gather_into_tensor(done, orthogonalise(shares[self.mesh.get_rank()]).contiguous())
        return done[: len(x)]

    def _orthogonalise_shards(self, x: Tensor, shape: torch.Size) -> Tensor:
        """Orthogonalises some matrices of one shape, of which x holds this rank's rows, and returns those rows."""
        ranks = self.mesh.shape[-1]
        x = x.to(self.mesh.device_type)
        if ranks == 1:
            return self._orthogonalise_in_turns(x)
        count, mine, columns = x.shape
        rows = math.ceil(shape[0] / ranks)
        x = F.pad(x, (0, 0, 0, rows - mine, 0, -count % ranks))  # zero rows and zero matrices stay zero
        dealt = torch.empty_like(x)
        group = self.mesh.get_group("shard")
        dist.all_to_all_single(dealt, x, group=group)
        whole = dealt.view(ranks, -1, rows, columns).transpose(0, 1).flatten(1, 2)  # (count / ranks, m, n)
        dealt = orthogonalise(whole).unflatten(1, (ranks, rows)).transpose(0, 1).contiguous().view_as(x)
        dist.all_to_all_single(x, dealt, group=group)
        return x[:count, :mine]

    def _momentum(self) -> float:
        to_come = max(0, 1 - self.updates / MOMENTUM_RISE) if self.rising_momentum else 0
        return MOMENTUM - to_come * (MOMENTUM - FIRST_MOMENTUM)

    def _muon(self, names: list[str], grads: list[Tensor], lr: float, gradient_scale: float) -> None:
        """Takes a Muon step. The casts to and from the iteration's precision are part of the sums, so cost no pass."""
        shape = self.parameters[names[0]].shape
        weights, momenta = self._rows("model", names), self._rows("momentum", names)
        if gradient_scale != 1:
            torch._foreach_mul_(grads, gradient_scale)
        beta = self._momentum()
        torch._foreach_lerp_(momenta, grads, 1 - beta)
        directions = torch.empty(len(names), *grads[0].shape, dtype=self.dtype, device=self._device)
        for grad, momentum, direction in zip(grads, momenta, directions):
            torch.add(momentum, grad, alpha=(1 - beta) / beta, out=direction)  # Nesterov, up to its scale
        updates = self._orthogonalise_shards(directions, shape).to(self._device)
        if self.weight_decay:
            torch._foreach_mul_(weights, 1 - lr * self.weight_decay)
        for weight, update in zip(weights, updates):
            weight.add_(update, alpha=-lr * 0.2 * max(shape) ** 0.5)  # AdamW's typical size (arXiv 2502.16982)

    def _adamw(self, names: list[str], grads: list[Tensor], lr: float, gradient_scale: float, decay: float) -> None:
        """Clips, decays and updates in one kernel. The decay is that of the full rate, whatever share AdamW has."""
        share = ADAMW_SHARE if self._by_shape else 1
        steps = list(torch.full((len(names),), self.updates - 1.0, device=self._device).unbind())
        divisor = None if gradient_scale == 1 else torch.full((), 1 / gradient_scale, device=self._device)
        adamw(
            self._rows("model", names), grads, self._rows("momentum", names), self._rows("variance", names), [], steps,
            fused=True, grad_scale=divisor, amsgrad=False, beta1=0.9, beta2=0.95, lr=lr * share,
            weight_decay=decay / share, eps=1e-8, maximize=False,
        )  # fmt: skip

    @torch.no_grad()
    def step(self, lr: float, gradient_scale: float, ema_decay: float) -> None:
        """Applies the collected gradients, times `gradient_scale`."""
        gradients, self._gradients = self._gradients, {}
        self.updates += 1
        for shape, group in self._by_shape.items():
            chunk = self.mesh.shape[-1] * max(1, CHUNK_ELEMENTS // shape.numel())
            for names in (group[i : i + chunk] for i in range(0, len(group), chunk)):
                self._muon(names, [gradients.pop(name) for name in names], lr, gradient_scale)

        groups = collections.defaultdict(list)
        for name in self._adam:
            is_matrix = name.endswith("weight") and gradients[name].ndim > 1
            share = SLOW_SHARE if name in self._slow else 1
            if gradients[name].numel():
                groups[share, self.weight_decay if is_matrix else 0.0].append(name)
        for (share, decay), names in groups.items():
            self._adamw(names, [gradients[name] for name in names], lr * share, gradient_scale, decay)

        # The average starts short, so that it forgets the random start.
        names = list(self.parameters)
        decay = min(ema_decay, self.updates / (self.updates + 9))
        torch._foreach_lerp_(self._rows("ema", names), self._rows("model", names), 1 - decay)

    def skip(self) -> None:
        self._gradients = {}

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Runs the model with the EMA weights, swapped in place: a second sharded model would cost their memory."""

        def swap() -> None:
            reshard(self.model)
            if self.mesh.device_type == "cuda":
                torch.cuda.synchronize()  # with CPU offload, the GPU may still be reading these weights
            names = list(self.parameters)
            for weight, average in zip(self._rows("model", names), self._rows("ema", names)):
                kept = weight.clone()
                weight.copy_(average)
                average.copy_(kept)

        swap()
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # not worth compiling new shapes for
                yield
        finally:
            swap()
