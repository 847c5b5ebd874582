"""What every command shares: one-line errors, common flags, logging and progress."""

import argparse
import contextlib
import functools
import importlib
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NoReturn

import torch
from tqdm import tqdm

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Main = Callable[[Sequence[str] | None], None]


class UserError(ValueError):
    """A mistake that the user can put right. The message names the cause and the cure."""


class _Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        shown = action.default not in (None, argparse.SUPPRESS, [], "") and action.nargs != 0
        return f"{action.help} (default: %(default)s)" if shown else str(action.help)


class Parser(argparse.ArgumentParser):
    """An argument parser with the flags that all scripts have."""

    def __init__(self, doc: str | None, out: str) -> None:
        super().__init__(description=doc, formatter_class=_Help, allow_abbrev=False)
        self.add_argument("--out", default=out, metavar="DIR", help="where the results go")
        self.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"], help="auto prefers a GPU")
        self.add_argument("--dtype", default="auto", choices=["auto", *DTYPES], help="auto is half precision on a GPU")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for a finite number in [low, high]."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and abs(value) != math.inf):
            wanted = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse words "invalid int value" from this
    return parse


positive, count, fraction, seed = number(int, 1), number(int, 0), number(float, 0, 1), number(int, 0, 2**62)


def pick_dtype(name: str, device: torch.device, half: torch.dtype = torch.bfloat16) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    if device.type != "cuda":
        return torch.float32
    emulated = half == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float32 if emulated else half


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, value in DTYPES.items() if value == dtype)


def is_main() -> bool:
    if torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def log(message: str) -> None:
    if is_main():
        tqdm.write(message)
        sys.stdout.flush()


def warn(message: str) -> None:
    if is_main():
        tqdm.write(f"warning: {message}", file=sys.stderr)


class _Lines:
    """Turns tqdm's redraws into the plain lines that suit a log file."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress(iterable: Any = None, **options: Any) -> tqdm:
    """A bar on a terminal, a line every 15 seconds elsewhere, nothing off rank 0."""
    if not sys.stderr.isatty():
        options = {"file": _Lines(), "mininterval": 15, "maxinterval": 600, "delay": 5, "ncols": 0} | options
    return tqdm(iterable, **options | {"disable": options.get("disable") or not is_main()})


def one_line(error: BaseException, limit: int = 300) -> str:
    return " ".join(str(error).split())[:limit] or type(error).__name__


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """The entries that differ, in words; empty if there are none."""
    keys = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return "; ".join(f"{key} was {old.get(key)!r}, now {new.get(key)!r}" for key in keys)


def model_name(name: str | None) -> str | None:
    """A model's name as files record it: a local path is made absolute, to work from any directory."""
    if name in (None, "none"):
        return None
    return os.path.abspath(name) if name != "pixels" and os.path.exists(name) else name


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """{"lora": ["a", "b"], "vae": None} -> ["--lora", "a", "--lora", "b"]."""
    pairs = [(k, v) for k, value in values.items() for v in (value if isinstance(value, list | tuple) else [value])]
    return [word for k, v in pairs if v is not None for word in (f"--{k.replace('_', '-')}", str(v))]


def require(module: str, package: str | None = None) -> ModuleType:
    """Imports an optional package."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"this needs {module} ({one_line(error)}): pip install {package or module}") from error


@contextlib.contextmanager
def loading(what: str, name: object) -> Iterator[None]:
    """Reports a model that can't be fetched or read in one line, whichever library failed."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cure = "check that it is complete and of the right kind"
        if not os.path.exists(str(name)):
            cure = "check the name, the network and `hf auth login`, or give a local folder"
        raise UserError(f"cannot load the {what} '{name}': {cure} [{one_line(error, 200)}]") from error


def _explain(error: Exception) -> str | None:
    if isinstance(error, UserError | OSError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return f"out of GPU memory: lower the batch or the size, or use more GPUs [{one_line(error, 120)}]"
    lost = re.search("Connection (closed|reset)|Timed out waiting|Broken pipe", str(error))
    if isinstance(error, torch.distributed.DistError) or (isinstance(error, RuntimeError) and lost):
        return f"lost contact with another rank: see its log, then run the command again [{one_line(error)}]"
    return None


def command(main: Main) -> Callable[..., None]:
    """Makes `main(argv)` a command: a failure that is not our bug ends in one line and status 1."""

    @functools.wraps(main)
    def run(argv: Sequence[str] | None = None) -> None:
        # The libraries' download bars and retry notices would bury that line.
        for name in ("TRANSFORMERS_VERBOSITY", "DIFFUSERS_VERBOSITY", "HF_HUB_VERBOSITY"):
            os.environ.setdefault(name, "error")
        if not (sys.stderr.isatty() and is_main()):
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        try:
            main(argv)
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        except Exception as error:
            message = _explain(error)
            if message is None:
                raise
            if os.environ.get("LOCAL_RANK", "0") != "0":
                time.sleep(3)  # if every rank has this error, rank 0 says it and torchrun ends the rest
            print(f"error: {message}", file=sys.stderr, flush=True)
            if int(os.environ.get("WORLD_SIZE", "1")) > 1:
                os._exit(1)  # an orderly shutdown would wait for ranks that are inside a collective
            raise SystemExit(1) from None

    return run
