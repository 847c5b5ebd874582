"""Failures that a user can put right, each told in one line that names the cause and the cure."""

import contextlib
import errno
import importlib
import os
import re
from collections.abc import Iterator, Mapping
from types import ModuleType

__all__ = ["UserError"]


class UserError(ValueError):
    """A mistake that the user can put right. The message names the cause and the cure."""


def one_line(error: BaseException, limit: int = 300) -> str:
    return " ".join(str(error).split())[:limit] or type(error).__name__


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> str:
    """Describes the entries that differ between two mappings. Returns an empty string if there are none."""
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return "; ".join(f"{key} was {old.get(key)!r}, now {new.get(key)!r}" for key in keys)


def require(module: str, package: str | None = None) -> ModuleType:
    """Imports an optional package, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"this needs {module} ({one_line(error)}): pip install {package or module}") from error


@contextlib.contextmanager
def loading(what: str, name: object, flag: str | None = None) -> Iterator[None]:
    """Reports a model that can't be fetched or read in one line, whichever library failed. `flag` names the model."""
    import torch

    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if os.path.isabs(str(name)) and not os.path.exists(str(name)):
            cure = f"restore it, or give {flag} its new place" if flag else "check the path"
            raise UserError(f"cannot load the {what} '{name}', which does not exist: {cure}") from error
        cure = "check that it is complete and of the right kind"
        if not os.path.exists(str(name)):
            cure = "check the name, the network and `hf auth login`, or give a local folder"
        raise UserError(f"cannot load the {what} '{name}': {cure} [{one_line(error, 200)}]") from error


@contextlib.contextmanager
def memory_advice(cures: Mapping[str, object]) -> Iterator[None]:
    """Reports running out of GPU memory with the cures that would help this job: those whose value is true."""
    import torch

    try:
        yield
    except torch.OutOfMemoryError as error:
        helpful = [cure for cure, helps in cures.items() if helps] or ["use a GPU with more memory"]
        raise UserError(f"out of GPU memory: {', or '.join(helpful)} [{one_line(error, 120)}]") from error


def _explain_nccl(text: str) -> str:
    cause = " ".join(text.rpartition("Last error:")[2].split())[-400:]  # NCCL gives the cause last
    if "/dev/shm" in cause:
        return f"NCCL has too little shared memory: enlarge /dev/shm (docker run --shm-size 8g) [{cause}]"
    return f"NCCL failed: run again with NCCL_DEBUG=WARN for more [{cause}]"


def explain(error: Exception) -> str | None:
    """Returns a one-line message for a failure that the user can put right, or None for what looks like a bug."""
    text = str(error)
    if isinstance(error, UserError):
        return text
    import torch  # it is imported this late so that a mistyped flag is answered at once

    if isinstance(error, torch.OutOfMemoryError):
        return f"out of GPU memory [{one_line(error, 120)}]"
    refused = getattr(error, "errno", None) == errno.ENOMEM or re.search("DefaultCPUAllocator|bad_alloc", text)
    if isinstance(error, MemoryError) or refused:
        return f"out of host memory: lower the batch, the size or --workers, or ask for more [{one_line(error, 200)}]"
    if isinstance(error, OSError):
        return text
    lost = re.search("Connection (closed|reset)|Timed out waiting|Broken pipe|ncclRemoteError", text)
    if isinstance(error, RuntimeError) and re.search(r"nccl\w+(Error|Usage|Argument)", text) and not lost:
        return _explain_nccl(text)
    if isinstance(error, torch.distributed.DistError) or (isinstance(error, RuntimeError) and lost):
        return f"lost contact with another rank: see its log, then run the command again [{one_line(error)}]"
    return None
