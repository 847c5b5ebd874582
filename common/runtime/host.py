"""What this machine has: an NVIDIA device, a compiler, free memory, and a folder for caches."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import psutil
import torch

SYSTEM = Path("/")
NVIDIA, GRAPHICS = "0x10de", "0x03"  # a PCI device's vendor and class
TRITON_CAPABILITY = (7, 0)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "diffusion-stages"


def has_nvidia_device() -> bool:
    """Returns whether this process was given an NVIDIA GPU, whatever the state of its driver."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if files := list(SYSTEM.glob("dev/nvidia[0-9]*")):
        return any(os.access(file, os.R_OK) for file in files)  # Slurm denies a job the GPUs that it did not ask for
    for card in SYSTEM.glob("sys/bus/pci/devices/*"):  # a GPU without a driver has no file in /dev
        if (card / "vendor").read_text().startswith(NVIDIA) and (card / "class").read_text().startswith(GRAPHICS):
            return True
    return (SYSTEM / "usr/lib/wsl/lib/libcuda.so.1").exists()


def why_not_compile(device: torch.device) -> str | None:
    """Returns what torch.compile lacks on this device and how to get it, or None if it can run.

    Triton builds a C module for a GPU, and Inductor a C++ one for a CPU. Both include Python's headers.
    """
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device) < TRITON_CAPABILITY:
            return "this GPU is too old for Triton"
        if not importlib.util.find_spec("triton"):
            return "Triton is missing: pip install triton"
        language, package, compiler = "C", "gcc", os.environ.get("CC") or shutil.which("gcc") or "clang"
    else:
        language, package, compiler = "C++", "g++", os.environ.get("CXX") or "g++"
    if not shutil.which(compiler):
        return f"there is no {language} compiler: install one, such as with apt install {package} python3-dev"
    command = [compiler, "-E", "-x", language.lower(), f"-I{sysconfig.get_path('include')}", "-"]
    if subprocess.run(command, input=b"#include <Python.h>", capture_output=True).returncode:
        return f"{compiler} can't read Python's headers: install them, such as with apt install python3-dev libc6-dev"
    return None


def _room_in_cgroups() -> list[int]:
    """Returns the bytes left under each memory limit that Slurm or a container has set, in either cgroup version."""
    rooms = []
    groups = SYSTEM / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit = "memory.limit_in_bytes" if controllers else "memory.max"
        kinds = ("total_rss", "total_shmem") if controllers else ("anon", "shmem")  # the rest is cache, which gives way
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = SYSTEM / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # this level has no limit
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                rooms.append(int((folder / limit).read_text()) - sum(int(statistics.get(kind, 0)) for kind in kinds))
    return rooms


def free_memory() -> int:
    """Returns the bytes of host memory that this job can still take."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])
