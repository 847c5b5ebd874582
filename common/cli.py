"""What every command shares: its parser, flag types and precisions, and how it ends on an error."""

import argparse
import codecs
import functools
import math
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from .console import escape, is_main
from .errors import UserError, explain

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Main = Callable[[Sequence[str] | None], None]


class _Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        shown = action.default not in (None, argparse.SUPPRESS, [], "") and action.nargs != 0
        return f"{action.help} (default: %(default)s)" if shown else str(action.help)


class Parser(argparse.ArgumentParser):
    """An argument parser with the flags that all scripts have."""

    def __init__(self, doc: str | None, out: str, dtype_help: str = "auto is half precision on a GPU") -> None:
        super().__init__(description=doc, formatter_class=_Help, allow_abbrev=False)
        self.add_argument("--out", default=out, metavar="DIR", help="where the results go")
        self.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"], help="auto prefers a GPU")
        self.add_argument("--dtype", default="auto", choices=["auto", *DTYPES], help=dtype_help)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


class Accumulate(argparse.Action):
    """With nargs="+": a flag that is repeated adds to its values. argparse's "extend" would keep the default too."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if earlier is self.default else [*earlier, *values])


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


def encoding(name: str) -> str:
    """An argparse type for a text encoding."""
    try:
        "a".encode(name)
    except LookupError as error:
        raise argparse.ArgumentTypeError(f"{name} is none of Python's, such as cp1252, cp1251 or gbk") from error
    return codecs.lookup(name).name


def pick_dtype(name: str, device: torch.device, half: torch.dtype = torch.bfloat16) -> torch.dtype:
    if name != "auto":
        return DTYPES[name]
    if device.type != "cuda":
        return torch.float32
    emulated = half == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float32 if emulated else half


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, value in DTYPES.items() if value == dtype)


def model_name(name: str | None) -> str | None:
    """A model's name as files record it: a local path is made absolute, to work from any directory."""
    if name in (None, "none"):
        return None
    return os.path.abspath(name) if name != "pixels" and os.path.exists(name) else name


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """{"lora": ["a", "b"], "vae": None} -> ["--lora", "a", "--lora", "b"]."""
    pairs = [(k, v) for k, value in values.items() for v in (value if isinstance(value, list | tuple) else [value])]
    return [word for k, v in pairs if v is not None for word in (f"--{k.replace('_', '-')}", str(v))]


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
            message = explain(error)
            if message is None:
                raise
            if os.environ.get("LOCAL_RANK", "0") != "0":
                time.sleep(3)  # if every rank has this error, rank 0 says it and torchrun ends the rest
            print(f"error: {escape(message)}", file=sys.stderr, flush=True)
            if int(os.environ.get("WORLD_SIZE", "1")) > 1:
                os._exit(1)  # an orderly shutdown would wait for ranks that are inside a collective
            raise SystemExit(1) from None

    return run
