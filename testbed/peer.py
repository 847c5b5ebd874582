"""The samplers' peers on gloo and today's diffusers: `distrifuser` for SDXL, and `cache-dit` for the DiT."""

import dataclasses
import re
import sys
from typing import Any

import torch
import torch.distributed as dist
from diffusers import JoyImageEditTransformer3DModel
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


def as_diffusers(dit: Any) -> Any:
    """diffusers' class on the very tensors of our `dit`."""
    fields = dataclasses.asdict(dit.config)
    del fields["pooled_dim"], fields["prediction"]
    with torch.device("meta"):
        model = JoyImageEditTransformer3DModel(**fields)
    weights = {re.sub(r"\.(img|txt)_attn_", r".attn.\1_attn_", name): value for name, value in dit.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    return model.eval().requires_grad_(False)


def _adapter(model: Any) -> Any:
    import cache_dit

    pattern = cache_dit.ForwardPattern.Pattern_0
    return cache_dit.BlockAdapter(transformer=model, blocks=model.double_blocks, forward_pattern=pattern)


def cache_dit_ulysses(model: Any) -> Any:
    """`model` of diffusers' class, changed in place to share its tokens over all ranks."""
    import cache_dit

    how = cache_dit.ParallelismConfig(ulysses_size=dist.get_world_size())
    cache_dit.enable_cache(_adapter(model), parallelism_config=how, attention_backend="native")
    return model


def cache_dit_pipeline(pipe: Any) -> Any:
    """A FLUX or Wan pipeline, changed in place to share its tokens over all ranks.

    cache-dit rewrites the class of the attention processors, so this pipeline's get a subclass and the rest are spared.
    """
    import cache_dit

    processors = pipe.transformer.attn_processors.values()
    kind = type(next(iter(processors)))
    stock_call = kind.__call__
    how = cache_dit.ParallelismConfig(ulysses_size=dist.get_world_size())
    cache_dit.enable_cache(pipe, parallelism_config=how, attention_backend="native")
    patched = type(kind.__name__, (kind,), {"__call__": kind.__call__})
    kind.__call__ = stock_call
    for processor in processors:
        processor.__class__ = patched
    return pipe


def cache_dit_dbcache(model: Any, threshold: float, steps: int) -> None:
    """At its fastest: one block decides, 4 steps warm up, and TaylorSeer forecasts. Each branch is a call."""
    import cache_dit

    cache = cache_dit.DBCacheConfig(
        Fn_compute_blocks=1,
        max_warmup_steps=4,
        residual_diff_threshold=threshold,
        enable_separate_cfg=True,
        num_inference_steps=steps,
    )
    calibrator = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=1)
    cache_dit.enable_cache(_adapter(model), cache_config=cache, calibrator_config=calibrator)
