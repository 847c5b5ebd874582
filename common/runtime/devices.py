"""This machine's devices: choosing one and its precision, and what the host has in compilers and free memory."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from torch import nn

from ..errors import UserError, one_line

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SYSTEM = Path("/")
NVIDIA, GRAPHICS = "0x10de", "0x03"  # a PCI device's vendor and class
TRITON_CAPABILITY = (7, 0)


@contextlib.contextmanager
def _starting_cuda() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        cure = "install PyTorch's CUDA build"
        if torch.version.cuda:
            cure = f"this PyTorch needs a free GPU and a driver for CUDA {torch.version.cuda}, so check nvidia-smi"
        raise UserError(
            f"CUDA does not start: {cure}, or use --device cpu or CUDA_VISIBLE_DEVICES= [{one_line(error)}]"
        ) from error


def pick_device(name: str = "auto") -> torch.device:
    """Returns this rank's device, and makes it current. "auto" takes the CPU only where there is no GPU to use."""
    with warnings.catch_warnings(action="ignore"):  # the refusal below gives the cause
        if name == "cpu" or (name == "auto" and not (torch.cuda.is_available() or has_nvidia_device())):
            return torch.device("cpu")
    with _starting_cuda():
        torch.cuda.init()
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", device.index + 1))
    gpus = torch.cuda.device_count()
    if ranks > gpus:
        cure = "lower --nproc-per-node or Slurm's tasks, or use --device cpu"
        raise UserError(f"{ranks} ranks on a node with {gpus} GPUs: {cure}")
    with _starting_cuda():
        torch.cuda.set_device(device)
        torch.ones(1, device=device)  # a build may have no kernels for an old GPU
    return device


def pick_dtype(name: str, device: torch.device, half: torch.dtype = torch.bfloat16) -> torch.dtype:
    """Returns the named dtype. "auto" is `half` on a GPU that supports it natively, and otherwise fp32."""
    if name != "auto":
        return DTYPES[name]
    if device.type != "cuda":
        return torch.float32
    emulated = half == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float32 if emulated else half


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, value in DTYPES.items() if value == dtype)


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
        kinds = ("total_rss", "total_shmem") if controllers else ("anon", "shmem")  # the rest is reclaimable cache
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


@contextlib.contextmanager
def moved(model: nn.Module, target: torch.dtype) -> Iterator[None]:
    """Applies `model.to(target)` inside the block. The originals are kept, so undoing it copies and rounds nothing."""
    originals = [tensor.data for tensor in (*model.parameters(), *model.buffers())]
    try:
        nn.Module.to(model, target)
        yield
    finally:
        for tensor, data in zip((*model.parameters(), *model.buffers()), originals):
            tensor.data = data
