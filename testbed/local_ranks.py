"""Runs a function on real ranks on loopback, forked from a process that has done the slow imports."""

import multiprocessing
import os
import queue
import socket
import time
import traceback
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import torch

# Those imports start CUDA where there is a GPU, and it does not survive a fork.
CONTEXT: Any = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
CONTEXT.set_forkserver_preload(["testbed.preload"])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(environment: dict[str, str], results: Any, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)
    torch.manual_seed(0)  # every run alike, and spawned ranks as alike as forked ones
    try:
        outcome = (
            True,
            torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.float().cpu().numpy(), function(*args)),
        )
    except BaseException:
        outcome = False, traceback.format_exc()
    results.put((int(environment["RANK"]), *outcome))


def start_ranks(count: int, function: Callable[..., Any], *args: Any) -> tuple[list[BaseProcess], Any]:
    """Each rank sees itself as a node of its own, so on a GPU machine they share GPU 0."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "LOCAL_RANK": "0"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}
    results, processes = CONTEXT.Queue(), list[BaseProcess]()
    for rank in range(count):
        environment = shared | {"RANK": str(rank), "NCCL_HOSTID": f"rank{rank}"}  # NCCL allows one rank a GPU and host
        processes.append(CONTEXT.Process(target=_rank, args=(environment, results, function, args)))
        processes[-1].start()
    return processes, results


def run_ranks(count: int, function: Callable[..., Any], *args: Any, timeout: float = 300) -> list[Any]:
    """Each rank's result, with tensors as NumPy arrays."""
    processes, results = start_ranks(count, function, *args)
    found, deadline = dict[int, Any](), time.monotonic() + timeout
    try:
        while len(found) < count:
            try:
                rank, succeeded, value = results.get(timeout=0.5)
            except queue.Empty:
                if time.monotonic() > deadline or any(process.exitcode for process in processes):
                    raise RuntimeError(
                        f"ranks hung or died, with exit codes {[p.exitcode for p in processes]}"
                    ) from None
                continue
            found[rank] = value
            if not succeeded:
                raise RuntimeError(f"rank {rank} failed:\n{found[rank]}")
        return [found[rank] for rank in range(count)]
    finally:
        for process in processes:
            process.join(5 if len(found) == count else 0)
            process.kill()
            process.join()
