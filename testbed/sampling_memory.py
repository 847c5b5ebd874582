"""The GPU memory of drawing one picture in bf16 with sharded or offloaded weights, counted on fake tensors.

FSDP runs on the CPU here, where an offloaded block needs no upload, so one block's bytes are added for that.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only

from common.models.family import Family
from common.models.load import sharding
from common.runtime import fsdp
from testbed.counting import FusedAttention, Memory

SHARDED = {"--cpu-offload": (1, True), "--shard on 8": (8, False)}  # ranks, and whether the weights are offloaded


def weight_bytes(model: nn.Module) -> int:
    return sum(fsdp.local(parameter).nbytes for parameter in model.parameters())


@torch.no_grad()
def _count_sharded(family: Family, config: Any, call: Any, ranks: int, offload: bool) -> tuple[int, int]:
    """Returns the bytes that the transformer keeps on a GPU between calls, and the most that it has during `call`."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        shard = sharding(torch.device("cpu"), torch.bfloat16, cpu_offload=offload)
        with torch.device("meta"):
            model = family.build(config)
        fsdp.cast(model, torch.bfloat16)
        upload = weight_bytes(family.blocks(model)[0]) if offload else 0
        shard(model, family.blocks(model))
        shards = 0 if offload else weight_bytes(model)
        with FakeTensorMode(allow_non_fake_inputs=True), FusedAttention():
            model.to_empty(device="cpu")
            args = tree_map_only(torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype), call)
            with Memory() as memory:
                family.predict(model, *args)
        return shards + memory.alive, shards + memory.peak + upload
    finally:
        dist.destroy_process_group()


class Stages(NamedTuple):
    """The bytes of all but the transformer: the other models' weights, and the peaks while they run."""

    encoder: int
    vae: int
    encoding: int
    decoding: int

    def peak_when_sharded(self, family: Family, config: Any, call: Any, ranks: int, offload: bool) -> float:
        """Returns the GiB of the fullest stage. `call` has the arguments of `family.predict`."""
        idle, busy = _count_sharded(family, config, call, ranks, offload)
        resting_encoder = 0 if offload else self.encoder
        stages = (self.encoder + idle + self.encoding, resting_encoder + busy, resting_encoder + idle + self.decoding)
        return (self.vae + max(stages)) / 2**30
