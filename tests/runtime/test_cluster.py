"""Ranks, cores, caches and errors on a cluster. `make slurm-check` runs the example jobs under a real Slurm."""

import os
import socket

import pytest
import torch

from common.errors import explain
from common.runtime import compiling, ranks, slurm
from testbed.local_ranks import run_ranks
from tests.helpers import error_of, train

STEP = {
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
    "SLURM_NTASKS": "16",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_PROCID": "11",
    "SLURM_LOCALID": "3",
}


@pytest.fixture
def env(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(STEP))
    return os.environ


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("a,b", "a"), ("gpu[03,07-09],x", "gpu03"), ("r[1-2]n[10-12]-ib", "r1n10-ib")]
)
def test_the_first_host(nodes, first):
    assert slurm.first_host(nodes) == first


def test_srun_gives_the_ranks(env):
    slurm.take_ranks()
    assert [env[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")] == ["11", "16", "3", "gpu07"]
    ports = {env["MASTER_PORT"]}
    for other in ({"SLURM_JOB_ID": "42"}, {"SLURM_STEP_ID": "1"}):
        env.clear()
        env.update(STEP | other, SLURM_GPUS_PER_TASK="1", CUDA_VISIBLE_DEVICES="3")
        slurm.take_ranks()
        ports.add(env["MASTER_PORT"])
    assert len(ports) == 3 and env["LOCAL_RANK"] == "0"


@pytest.mark.parametrize("change", [{"RANK": "5"}, {"WORLD_SIZE": "1"}, {"SLURM_STEP_NUM_TASKS": "1"}])
def test_a_launcher_or_a_lone_task_is_left_alone(change, env):
    env.update(change)
    before = dict(env)
    slurm.take_ranks()
    assert env == before


def test_each_node_has_its_own_compile_cache(env, tmp_path):
    env["XDG_CACHE_HOME"] = str(tmp_path)
    compiling.prepare_compiler()
    assert env["TORCHINDUCTOR_CACHE_DIR"] == f"{tmp_path}/diffusion-stages/inductor/{socket.gethostname()}"


def launch_as_a_node_named_by_loopback(said):
    socket.gethostbyname = lambda _: "127.0.1.1"
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ["GROUP_WORLD_SIZE"] = "2"
    with open(said / os.environ["RANK"], "w") as file:
        os.dup2(file.fileno(), 2)
        ranks._warn_of_loopback()


def test_every_node_whose_name_is_a_loopback_address_says_what_to_set(tmp_path):
    run_ranks(2, launch_as_a_node_named_by_loopback, tmp_path)
    for rank in "01":
        assert "127.0.1.1, which no other node can reach: set GLOO_SOCKET_IFNAME" in (tmp_path / rank).read_text()


def threads_after_training(latents, out, flags):
    os.environ.update(TORCHELASTIC_RUN_ID="none", OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE="1")
    train(latents, out, f"--steps 1 {flags}")
    return torch.get_num_threads()


def test_an_offloaded_optimizer_gets_the_ranks_cores(latents, tmp_path):
    assert run_ranks(1, threads_after_training, latents, tmp_path / "a", "") == [1]
    cores = len(os.sched_getaffinity(0))
    assert run_ranks(1, threads_after_training, latents, tmp_path / "b", "--cpu-offload") == [cores]


def test_nccls_own_errors_keep_their_cause():
    def said(kind, cause):
        head = f"NCCL error in: {'torch/csrc/' * 30}NCCLUtils.hpp:268, unhandled system error, NCCL version 2.21.5"
        return explain(torch.distributed.DistBackendError(f"{head}\n{kind}: A call failed.\nLast error:\n{cause}"))

    small = said("ncclSystemError", "Error while creating shared memory segment /dev/shm/nccl-x (size 9637888)")
    assert "enlarge /dev/shm" in small and "size 9637888" in small and "\n" not in small
    assert "Duplicate GPU detected" in said("ncclInvalidUsage", "Duplicate GPU detected : rank 0 and rank 1")
    assert said("ncclRemoteError", "socketProgress: Connection closed by remote peer").startswith("lost contact")


def fail_on_rank_1():
    with ranks.launch("cpu") as world:
        values = ranks.gather(ranks.all_or_raise(lambda: world.rank)), ranks.on_rank_zero(lambda: 7 + world.rank)
        if world.rank == 0:
            return values, error_of(ranks.all_or_raise, lambda: None)
        with pytest.raises(ZeroDivisionError):
            ranks.all_or_raise(lambda: 1 / 0)
        return values, None


def test_ranks_share_values_and_failures():
    first, second = run_ranks(2, fail_on_rank_1)
    assert first == (([0, 1], 7), "ZeroDivisionError on rank 1: division by zero") and second == (([0, 1], 7), None)
