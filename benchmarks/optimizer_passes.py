"""A step's passes over XL's weights in the optimizer and the EMA, counted from the real code on fake tensors.

python -m benchmarks.optimizer_passes

A pass is four bytes for each parameter. Muon's iteration is left out: it is matrix products.
"""

from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.timing import show
from common.defaults import PRESETS
from common.models.dit import DiT, DiTConfig
from common.runtime import fsdp, ranks
from common.training import optimizer as optimizing


def _bytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))


class Moved(TorchDispatchMode):
    """An operation reads its arguments, and writes its results or those that it changes."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if name == "_fused_adamw_":  # it writes the weights, both moments, and the gradients if it scales them
            self.total += _bytes(args[0]) * (7 + (kwargs.get("grad_scale") is not None))
        elif name.endswith("_"):
            self.total += _bytes(args) + (0 if "copy" in name else _bytes(args[0]))
        elif _bytes(result) and not func.is_view and name != "empty":
            self.total += _bytes(args) + _bytes(result)
        return result


def count(muon: bool, clipped: bool) -> float:
    with torch.device("meta"):
        model = DiT(DiTConfig(**PRESETS["XL"], text_dim=768))  # type: ignore[arg-type]
    with ranks.launch("cpu") as world:
        mesh = fsdp.make_mesh(world)
        with FakeTensorMode(allow_non_fake_inputs=True), mock.patch.object(optimizing, "orthogonalise", lambda x: x):
            model.to_empty(device="cpu")
            matrices = optimizing.block_matrices(model, model.double_blocks if muon else ())
            optimizer = optimizing.Optimizer(model, mesh, matrices, torch.bfloat16, weight_decay=0.01)
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
            with Moved() as moved:
                optimizer.collect_gradients()
                optimizer.step(1e-3, 0.5 if clipped else 1, 0.999)
    return moved.total / _bytes(list(model.parameters()))


if __name__ == "__main__":
    kinds = {"Muon": True, "AdamW": False}
    show({name: {"passes": count(muon, False), "when clipped": count(muon, True)} for name, muon in kinds.items()})
