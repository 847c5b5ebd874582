"""Joining the process group, with no launcher, under torchrun or on several nodes, and small collectives over it."""

import contextlib
import json
import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from ..console import log, warn_from_any_rank
from ..errors import UserError, explain, one_line
from . import slurm
from .devices import pick_device

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device


def announce(device: torch.device, precision: str) -> None:
    """Prints a script's first line, so that nobody waits for a run that is on the wrong device."""
    name = "the CPU"
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)} ({torch.cuda.mem_get_info(device)[1] / 2**30:.0f} GiB)"
    _, size = position()
    log(f"running on {name} in {precision}" + (f", with {size} ranks" if size > 1 else ""))


def own_cores() -> int:
    """Returns this rank's share of the cores that it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if "LOCAL_WORLD_SIZE" in os.environ:
        return max(cores // int(os.environ["LOCAL_WORLD_SIZE"]), 1)
    return min(cores, slurm.cores_of_task() or cores)


def on_several_nodes() -> bool:
    return max(int(os.environ.get(name, "1")) for name in ("GROUP_WORLD_SIZE", "SLURM_STEP_NUM_NODES")) > 1


def _warn_of_loopback() -> None:
    """Warns if gloo would give other nodes a loopback address. Debian's /etc/hosts maps a host's name to 127.0.1.1."""
    if "GLOO_SOCKET_IFNAME" in os.environ or not on_several_nodes() or os.environ.get("LOCAL_RANK", "0") != "0":
        return
    node = socket.gethostname()
    try:
        address = socket.gethostbyname(node)
    except OSError:
        address = "127.0.0.1"  # gloo falls back to this address too
    if address.startswith("127."):
        interfaces = ", ".join(name for name in psutil.net_if_addrs() if name != "lo")
        cure = f"set GLOO_SOCKET_IFNAME to the interface that joins the nodes ({interfaces})"
        warn_from_any_rank(f"{node} will listen on {address}, which no other node can reach: {cure}")


@contextlib.contextmanager
def _polite_threads(wanted: bool) -> Iterator[None]:
    """Keeps threads that start inside the block from pre-empting others when they wake.

    With all cores busy, gloo's socket thread would otherwise displace the thread whose lock it needs, and spin. That
    triples the cost of an exchange.
    """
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
            _warn_of_loopback()
            if "OMP_NUM_THREADS" not in os.environ and slurm.cores_of_task():  # torchrun sets it, and srun doesn't
                torch.set_num_threads(own_cores())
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


def subgroup(size: int) -> dist.ProcessGroup:
    """Divides the ranks into groups of `size` neighbours, and returns this rank's group. All ranks must call it."""
    with _polite_threads(dist.get_backend() == "gloo"):
        return dist.new_subgroups(size)[0]


def barrier() -> None:
    """Waits for all ranks over gloo, which notices a dead peer at once."""
    if dist.is_initialized():
        on_host = "cpu:" in dist.get_backend_config()  # a caller's own group may have only NCCL
        dist.all_reduce(token := torch.zeros(1, device="cpu" if on_host else "cuda"))
        token.item()


@contextlib.contextmanager
def patient_barrier() -> Iterator[Callable[[], object]]:
    """Yields a barrier for ranks whose work may differ by hours, where `barrier` would time out. All ranks call it."""
    if position()[1] == 1:
        yield lambda: None
        return
    group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=30))
    yield lambda: dist.barrier(group)
    dist.destroy_process_group(group)


def position() -> tuple[int, int]:
    """Returns this process's rank and the number of ranks, which are (0, 1) outside a process group."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def gather(value: T) -> list[T]:
    """Returns every rank's `value`, which should be small."""
    _, size = position()
    values = [value] * size
    if size > 1:
        dist.all_gather_object(values, value)
    return values


def add_up(values: Mapping[str, float | torch.Tensor], device: torch.device) -> dict[str, float]:
    """Sums numbers and scalar tensors over the ranks, in one message and with one wait for the device."""
    totals = torch.zeros(len(values), device=device)
    for i, value in enumerate(values.values()):
        totals[i] += value
    dist.all_reduce(totals)
    return dict(zip(values, totals.tolist()))


def all_or_raise(function: Callable[[], T]) -> T:
    """Returns this rank's `function()`. If it fails on any rank it fails on all, so that they stay in step."""
    try:
        value = function()
    except Exception as error:
        gather(explain(error) or f"{type(error).__name__} on rank {position()[0]}: {one_line(error)}")
        raise
    for failure in filter(None, gather("")):
        raise UserError(failure)
    return value


def once(key: str, function: Callable[[], Any]) -> Any:
    """Returns `function()`, as JSON gives it back, from the first rank that asks under `key`. No rank has to ask."""
    if position()[1] == 1:
        return function()
    store = dist.distributed_c10d._get_default_store()
    key = f"once/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{key}"  # torchrun's store outlives a restart
    if store.add(f"{key}/askers", 1) == 1:
        try:
            store.set(key, json.dumps({"value": function()}))
        except UserError as error:
            store.set(key, json.dumps({"error": str(error)}))
    outcome = json.loads(store.get(key))
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["value"]


def on_rank_zero(function: Callable[[], T]) -> T:
    """Runs `function` on rank 0, and returns its result or raises its failure on every rank."""
    rank, size = position()
    box: list[Any] = [all_or_raise(function if rank == 0 else lambda: None)]
    if size > 1:
        dist.broadcast_object_list(box, 0)
    return box[0]
