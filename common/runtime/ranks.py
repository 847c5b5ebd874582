"""Joining the process group: the same code with no launcher, under torchrun and on several nodes."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from ..errors import UserError


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device


def pick_device(name: str = "auto") -> torch.device:
    """This rank's device, made current."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError("--device cuda, but PyTorch sees no GPU: check the driver, or use --device cpu")
    ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if ranks > gpus:
        raise UserError(f"{ranks} ranks on a node with {gpus} GPUs: lower --nproc-per-node, or use --device cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    return device


@contextlib.contextmanager
def _polite_threads(wanted: bool) -> Iterator[None]:
    """Threads started inside don't pre-empt others on waking. With all cores busy, gloo's socket thread would
    otherwise displace the thread whose lock it needs, and spin: that triples the cost of an exchange."""
    if not (wanted and sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER):
        yield
        return
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@contextlib.contextmanager
def launch(device_name: str = "auto", timeout: timedelta = timedelta(minutes=30)) -> Iterator[World]:
    """Joins torchrun's group, or makes a group of one. A group that exists already is used and left open."""
    device = pick_device(device_name)
    ours = not dist.is_initialized()
    if ours:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "MASTER_ADDR" in os.environ:
            with _polite_threads(device.type == "cpu"):
                dist.init_process_group(backend, timeout=timeout)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    world = World(dist.get_rank(), dist.get_world_size(), device)
    try:
        yield world
        barrier()
    except BaseException:
        ours = ours and world.size == 1  # after a failure the peers may never reach the shutdown
        raise
    finally:
        if ours:
            dist.destroy_process_group()


def barrier() -> None:
    """Waits for all ranks over gloo, which notices a dead peer at once."""
    if dist.is_initialized():
        on_host = "cpu:" in dist.get_backend_config()  # a caller's own group may have only NCCL
        dist.all_reduce(token := torch.zeros(1, device="cpu" if on_host else "cuda"))
        token.item()
