"""What Slurm says about a job, and putting the job back into its queue."""

import math
import os
import re
import subprocess

import psutil

from ..console import log
from ..errors import UserError

GPU_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND", "SLURM_TRES_BIND")


def first_host(nodes: str) -> str:
    """Returns the first host of a Slurm node list, such as 'gpu03' of 'gpu[03-05,09],gpu12'."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _tasks() -> int:
    """Returns how many tasks this `srun` has. A batch script or `srun --pty` shell is one, whatever SLURM_NTASKS is."""
    # An `srun` from that shell inherits the variable, but not the terminal.
    in_a_shell = "SLURM_PTY_PORT" in os.environ and psutil.Process().terminal()
    return 1 if in_a_shell else int(os.environ.get("SLURM_STEP_NUM_TASKS", "1"))


def take_ranks() -> None:
    """Sets the variables that torchrun would, under a plain `srun`. A launcher's or a user's own are kept."""
    env = os.environ
    if _tasks() == 1 or "RANK" in env or env.get("WORLD_SIZE") == "1":
        return
    env["RANK"] = env["SLURM_PROCID"]
    env["WORLD_SIZE"] = str(_tasks())
    sees_one_gpu = any(name in env for name in GPU_BINDINGS) and "," not in env.get("CUDA_VISIBLE_DEVICES", "")
    env.setdefault("LOCAL_RANK", "0" if sees_one_gpu else env["SLURM_LOCALID"])
    one_node = env["SLURM_STEP_NUM_NODES"] == "1"
    env.setdefault("MASTER_ADDR", "127.0.0.1" if one_node else first_host(env["SLURM_STEP_NODELIST"]))
    # Jobs and steps that share a node need ports of their own, below those that the system hands out.
    env.setdefault("MASTER_PORT", str(20_000 + (97 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])) % 12_000))


def cores_of_task() -> int | None:
    """Returns this task's share of its node's cores, or None unless `srun` started several tasks."""
    env = os.environ
    if _tasks() == 1:
        return None
    neighbours = math.ceil(_tasks() / int(env["SLURM_STEP_NUM_NODES"]))
    return int(env.get("SLURM_CPUS_PER_TASK", 0)) or max(int(env.get("SLURM_CPUS_ON_NODE", 1)) // neighbours, 1)


def was_requeued() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT", "0")) > 0


def job_id() -> str:
    if "SLURM_JOB_ID" not in os.environ:
        raise UserError("--requeue needs a Slurm job: submit the command with sbatch, or leave the flag out")
    return os.environ["SLURM_JOB_ID"]


def _scontrol(*words: str) -> str:
    done = subprocess.run(["scontrol", *words, job_id()], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise UserError(f"the run is saved, but `scontrol {words[0]}` failed: submit it again [{done.stderr.strip()}]")
    return done.stdout


def requeue(warned: bool) -> None:
    """Requeues a job that has stopped, if it was `warned` of its time limit or is being pre-empted.

    scancel stops a job with the same signal as pre-emption does, and `scontrol requeue` would revive it.
    """
    job = _scontrol("show", "job")
    preempted = re.search(r"\bPreemptTime=\d", job)
    if "JobState=RUNNING" in job and (warned or preempted):
        log(f"requeueing job {job_id()}")
        _scontrol("requeue")
