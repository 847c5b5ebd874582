"""Sharding a model with FSDP2, and giving each shard its first values without building the whole."""

import math
import warnings
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ..errors import UserError
from .ranks import World

# A source takes a parameter's name, its whole shape and this rank's rows, and returns the values of those rows.
Source = Callable[[str, torch.Size, slice], Tensor]


def shard_count(world_size: int, shard_dim: int | None) -> int:
    if world_size % (shard_dim or world_size):
        raise UserError(f"--hsdp-shard-dim {shard_dim} must divide the {world_size} ranks")
    return shard_dim or world_size


def make_mesh(world: World, shard_dim: int | None = None) -> DeviceMesh:
    """Returns a device mesh with one axis for FSDP, or with the axes (replicas, shards) for HSDP."""
    shards = shard_count(world.size, shard_dim)
    if shards == world.size:
        return init_device_mesh(world.device.type, (shards,), mesh_dim_names=("shard",))
    return init_device_mesh(world.device.type, (world.size // shards, shards), mesh_dim_names=("replicate", "shard"))


def shard(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    mesh: DeviceMesh,
    dtype: torch.dtype,
    reshard_after_forward: bool = True,
    cpu_offload: bool = False,
    pin_memory: bool = True,
) -> None:
    """Shards the blocks and the model, except for frozen weights that have been loaded already.

    Shards keep their dtype and are gathered as `dtype`; gradients sum in fp32.
    """
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # no output is edited in place
    # Casting the inputs would round the timestep and the RoPE table.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory and mesh.device_type == "cuda") if cpu_offload else OffloadPolicy()
    for module in (*blocks, model):
        reshards = reshard_after_forward and module is not model
        loaded = {p for p in module.parameters() if not p.is_meta and not p.requires_grad}
        options: dict[str, Any] = {"mp_policy": policy, "offload_policy": offload, "ignored_params": loaded}
        fully_shard(module, mesh=mesh, reshard_after_forward=reshards, **options)


def check_host_memory(needed: float) -> None:
    """Refuses a model that the host can't hold. Linux would promise any amount, and kill later."""
    present = psutil.virtual_memory().total + psutil.swap_memory().total
    if needed > present:
        sizes = f"needs {needed / 2**30:,.0f} GiB on each rank, and this host has {present / 2**30:,.0f}"
        raise UserError(f"out of host memory: the model {sizes}: check its config, or use more nodes")


def unallocated_bytes(model: nn.Module) -> int:
    return sum(local(parameter).nbytes for parameter in model.parameters() if parameter.is_meta)


def allocate(model: nn.Module, device: torch.device | str) -> None:
    """Allocates the weights that are on the meta device. `to_empty` would also wipe the others, and the buffers."""
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)
    for name, buffer in list(model.named_buffers()) if torch.device(device).type != "cpu" else ():
        owner, _, own_name = name.rpartition(".")
        setattr(model.get_submodule(owner), own_name, buffer.to(device))


def cast(model: nn.Module, dtype: torch.dtype, wanted: Callable[[str], bool] = lambda _: True) -> None:
    """Casts the parameters whose names are `wanted`. Buffers are left, since position tables need their precision."""
    for name, parameter in model.named_parameters():
        if wanted(name):
            parameter.data = parameter.data.to(dtype)


def reshard(model: nn.Module) -> None:
    """Drops the gathered weights that a forward pass without a backward pass leaves behind."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def defer(model: nn.Module, resharding: bool, replica_sum: bool, every_sum: bool = False) -> None:
    """Sets what the next backward pass leaves to a later micro-batch, which saves gathering and summing again."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_reshard_after_backward(not resharding, recurse=False)
            module.set_requires_gradient_sync(not every_sum, recurse=False)
            module.set_requires_all_reduce(not (replica_sum or every_sum), recurse=False)


def local(tensor: Tensor) -> Tensor:
    """Returns this rank's rows of a tensor, without copying them."""
    # to_local() is too slow: the optimizer calls this thousands of times a step, while the GPU waits.
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).data


def gather(tensor: Tensor) -> Tensor:
    """Returns the whole of a sharded tensor. All ranks must call it."""
    if not isinstance(tensor, DTensor):
        return tensor
    on_device: Any = tensor.detach().to(tensor.device_mesh.device_type)
    return on_device.full_tensor()


def first_row(tensor: Tensor) -> int:
    """Returns where this rank's rows begin in the whole tensor."""
    if not isinstance(tensor, DTensor):
        return 0
    mesh = tensor.device_mesh
    return mesh.get_local_rank("shard") * math.ceil(len(tensor) / mesh.shape[-1])


def fill(model: nn.Module, source: Source, wanted: Callable[[str], bool] = lambda _: True) -> None:
    """Sets each `wanted` parameter, sharded or not, to the values that `source` gives."""
    for name, parameter in model.named_parameters():
        mine = local(parameter)
        start = first_row(parameter)
        if len(mine) and wanted(name):
            mine.copy_(source(name, parameter.shape, slice(start, start + len(mine))))


def _zero_bias(name: str) -> float | None:
    return 0.0 if name.endswith("bias") else None


def seeded_weights(seed: int, device: torch.device, constant: Callable[[str], float | None] = _zero_bias) -> Source:
    """Returns a source of initial weights. Each tensor is drawn whole from its own seed, so sharding changes nothing.

    constant: takes a parameter's name, and returns the value to fill it with instead, or None.
    """

    def source(name: str, shape: torch.Size, rows: slice) -> Tensor:
        value = constant(name)
        if value is not None:
            return torch.tensor(value)
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        bound = (6 / (shape[0] + shape[1:].numel())) ** 0.5  # Xavier initialisation
        return torch.empty(shape, device=device).uniform_(-bound, bound, generator=generator)[rows]

    return source
