"""The `distrifuser` package on gloo and today's diffusers, as the peer of sample_sdxl.py."""

import sys
from typing import Any

import torch.distributed as dist
from diffusers.models import resnet
from diffusers.models.unets import unet_2d_condition


def distrifuser(
    stock: Any, height: int, width: int, mode: str, split_batch: bool = False, warmup_steps: int = 4
) -> Any:
    """Wraps `stock`, whose UNet is replaced. `mode` is corrected_async_gn, full_sync or naive_patch."""
    sys.modules["diffusers.models.unet_2d_condition"] = unet_2d_condition  # it has moved
    resnet.USE_PEFT_BACKEND = True  # so has this
    from distrifuser import pipelines, utils

    ranks, config = dist.get_world_size(), utils.DistriConfig.__new__(utils.DistriConfig)  # __init__ needs NCCL
    per_branch = max(ranks // 2, 1) if split_batch else ranks
    vars(config).update(
        world_size=ranks, rank=dist.get_rank(), height=height, width=width, do_classifier_free_guidance=True,
        split_batch=split_batch, warmup_steps=warmup_steps, comm_checkpoint=60, mode=mode, use_cuda_graph=False,
        parallelism="naive_patch" if mode == "naive_patch" else "patch", split_scheme="row", verbose=False,
        n_device_per_batch=per_branch, device=stock.device, split_group=None,
        batch_group=dist.new_subgroups(per_branch)[0] if split_batch else None,
    )  # fmt: skip
    stock.unet = (pipelines.NaivePatchUNet if mode == "naive_patch" else pipelines.DistriUNetPP)(stock.unet, config)
    return pipelines.DistriSDXLPipeline(stock, config)
