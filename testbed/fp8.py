"""Once diffusers finds torchao, it prints notices in every script. So the Makefile keeps it off the path."""

import importlib.util
import sys
from pathlib import Path


def find_torchao() -> bool:
    """Puts it on this process's path. Returns whether it is installed, there or anywhere."""
    sys.path.append(str(Path(sys.prefix) / "fp8"))
    return importlib.util.find_spec("torchao") is not None
