"""What the commands share: their parser, their flags, and how they end on an error. It must not import torch."""

import argparse
import codecs
import difflib
import functools
import math
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from .console import escape, is_main
from .defaults import DEFAULT_LINFUSION, MAX_SIDE, MAX_STEPS, SOLVERS, TRACKERS
from .errors import UserError, explain

PRECISIONS = ("fp32", "bf16", "fp16")
Main = Callable[[Sequence[str] | None], object]
Number = TypeVar("Number", int, float)


class _Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        shown = action.default not in (None, argparse.SUPPRESS, [], "") and action.nargs != 0
        return f"{action.help} (default: %(default)s)" if shown else str(action.help)


class Flags(argparse.Namespace):
    """A script's flags, which its `make_parser` declares and explains. They are immutable."""

    def __init__(self, **values: object) -> None:
        vars(self).update(values)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"flags can't be changed: use replace({name}=...)")

    def replace(self, **changes: object) -> "Flags":
        return Flags(**vars(self) | changes)

    def pick(self, names: str) -> dict[str, Any]:
        """Returns the values of some flags, whose names are separated by spaces."""
        return {name: getattr(self, name) for name in names.split()}


class Parser(argparse.ArgumentParser):
    """An argument parser with the flags that all scripts have, except one that runs no model and has no `out`."""

    def __init__(self, doc: str | None, out: str | None, dtype_help: str = "auto is half precision on a GPU") -> None:
        super().__init__(description=doc, formatter_class=_Help, allow_abbrev=False)
        if out is None:
            return
        self.add_argument("--out", default=out, metavar="DIR", help="where the results go")
        self.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"], help="auto prefers a GPU")
        self.add_argument("--dtype", default="auto", choices=["auto", *PRECISIONS], help=dtype_help)

    def parse(self, argv: Sequence[str] | None) -> Flags:
        """Returns the flags. A mistyped one is reported first, since it often explains why another is missing."""
        words = sys.argv[1:] if argv is None else argv
        known = list(self._option_string_actions)
        for word in words if {"-h", "--help"}.isdisjoint(words) else ():
            typed = re.fullmatch(r"(--?[A-Za-z][\w-]*)(=\S*)?", word)
            if typed and typed[1] not in known:
                name = "--" + typed[1].lstrip("-").lower().replace("_", "-")
                longer = [flag for flag in known if flag.startswith(name)]
                guesses = [name] if name in known else longer or difflib.get_close_matches(name, known, 1, 0.75)
                advice = f": did you mean {' or '.join(guesses)}?" if guesses else ""
                self.error(f"there is no flag {typed[1]}{advice}")
        return Flags(**vars(self.parse_args(words)))

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


class Accumulate(argparse.Action):
    """An action for nargs="+" that adds up a repeated flag's values. argparse's "extend" would keep the default."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, option: str | None = None
    ) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, values if earlier is self.default else [*earlier, *values])


def number(kind: type[Number], low: float, high: float = math.inf) -> Callable[[str], Number]:
    """Returns an argparse type for a finite number in [low, high]."""

    def parse(text: str) -> Number:
        value = kind(text)
        if not (low <= value <= high and abs(value) != math.inf):
            wanted = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse takes the "int" of "invalid int value" from this name
    return parse


positive, count, fraction, seed = number(int, 1), number(int, 0), number(float, 0, 1), number(int, 0, 2**62)


def encoding(name: str) -> str:
    """Parses the name of a text encoding for argparse, and returns Python's canonical name for it."""
    try:
        "a".encode(name)
    except LookupError as error:
        raise argparse.ArgumentTypeError(f"{name} is none of Python's, such as cp1252, cp1251 or gbk") from error
    return codecs.lookup(name).name


def interval_bounds(interval: str | Sequence[float]) -> tuple[float, float]:
    """Returns the two shares of the steps that a guidance interval gives, as "START:STOP" or as a pair."""
    try:
        start, stop = map(float, interval.split(":") if isinstance(interval, str) else interval)
    except ValueError:
        start = stop = 0
    if not 0 <= start < stop <= 1:
        raise UserError(f"--guidance-interval must be START:STOP between 0 and 1, such as 0.1:0.7, not {interval!r}")
    return start, stop


def interval(text: str) -> str:
    """Parses --guidance-interval."""
    try:
        return "{:g}:{:g}".format(*interval_bounds(text))
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("--guidance-interval ")) from error


def add_sampler_flags(parser: Parser, steps: int, guidance: float, batch: int | None) -> None:
    """Adds the flags that both samplers have, with these defaults."""
    group = parser.add_argument_group("what to draw")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", action="append", metavar="TEXT", help="repeat it for more pictures")
    source.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="one prompt a line, with kohya's options, or a .jsonl or .csv table",
    )
    add = group.add_argument
    side = number(int, 1, MAX_SIDE)
    add("--encoding", type=encoding, metavar="NAME", help="of a --prompts file that is not Unicode, such as cp1252")
    add("--negative-prompt", metavar="TEXT", help="what guidance steers away from")
    add("--per-prompt", type=number(int, 1, 100_000), default=1, help="pictures for each prompt")
    add("--height", type=side, help="in pixels; the model's own by default")
    add("--width", type=side, help="in pixels; the model's own by default")
    add("--steps", type=number(int, 1, MAX_STEPS), default=steps, help="denoising steps")
    add("--guidance", type=number(float, 0), default=guidance, help="1 or below turns guidance off")
    add("--seed", type=seed, default=0, help="picture i uses seed + i")
    add("--overwrite", action="store_true", help="draw all again, and replace an earlier job's pictures")
    add = parser.add_argument_group("fewer evaluations, which changes the picture").add_argument
    add("--fast", action="store_true", help="a third of the evaluations of --steps, in the best way measured")
    add("--solver", choices=SOLVERS, help="multistep needs about a third of euler's steps")
    add("--forecast", type=fraction, default=0.0, metavar="SHARE", help="of the steps, which then skip the model")
    add("--guidance-interval", type=interval, metavar="START:STOP", help="guide on these shares of the steps only")
    add = parser.add_argument_group("speed").add_argument
    add("--ranks-per-picture", type=positive, metavar="N", help="teams of N ranks, each with its own pictures")
    by_size = "" if batch else "; by default 8, or fewer of very large ones"
    add("--batch", type=positive, default=batch, help=f"pictures denoised together{by_size}")
    add("--no-cuda-graph", action="store_true", help="launch kernels one by one")
    add("--compile", action="store_true", help="fuse kernels with torch.compile; the first start is slower")
    add("--engine", type=Path, metavar="DIR", help="run what build_trt.py left in DIR")
    add("--runtime", choices=["tensorrt", "onnx"], default="tensorrt", help="onnx runs DIR's export in ONNX Runtime")


def add_sdxl_flags(add: Callable[..., object]) -> None:
    """Adds the flags that change an SDXL model, for its sampler and the engine builder."""
    add("--config", metavar="NAME|DIR", help="configs and tokenizers for a single-file checkpoint; SDXL's by default")
    add("--unet", metavar="NAME|DIR|FILE", help="another UNet, such as LCM's, Lightning's or DMD2's")
    add("--vae", metavar="NAME|DIR", help="another VAE, such as madebyollin/sdxl-vae-fp16-fix")
    add("--lora", action="append", default=[], metavar="PATH[:SCALE]", help="repeat it for more")
    add("--linfusion", nargs="?", const=DEFAULT_LINFUSION, metavar="NAME|DIR", help="linear attention, for 2K and up")


def add_file_flags(add: Callable[..., object]) -> None:
    """Adds the flags for single files, which take the place of a model's own weights."""
    weights = "weights in place of the model's: .safetensors (also FP8) or .gguf; twice for two experts"
    add("--transformer", action="append", default=[], metavar="FILE", help=weights)
    add("--text-encoder", action="append", default=[], metavar="FILE", help="the same for an encoder; one for each")


def add_memory_flags(add: Callable[..., object]) -> None:
    """Adds the flags that training and sampling a DiT share for their memory."""
    add("--gpu-memory", type=number(float, 1e-6), metavar="GIB", help="plan for so much; by default what is free")
    add("--quantize", choices=["int8", "fp8"], help="keep frozen weights in 8 bits, which changes the result slightly")
    add("--dry-run", action="store_true", help="print the plan and its memory, and stop; needs no GPU")


def add_run_flags(parser: Parser, save_every: int) -> None:
    """Adds the flags that training and distilling share, for their memory, their speed and their checkpoints."""
    switch = argparse.BooleanOptionalAction
    add = parser.add_argument_group("memory and speed").add_argument
    add_memory_flags(add)
    add("--micro-batch", type=positive, help="samples a rank takes at once; by default as many as fit")
    add("--activation-checkpointing", action="store_true", help="recompute every block, and not only as many as needed")
    add("--hsdp-shard-dim", type=positive, help="shard over this many ranks, and replicate; by default as memory asks")
    add("--ranks-per-sample", type=positive, metavar="N", help="cut each sample over N ranks; by default as needed")
    add("--cpu-offload", action="store_true", help="keep weights and optimizer in host memory")
    add("--pin-memory", action=switch, default=True, help="for batches and offloaded weights; on by default")
    add("--compile", action=switch, help="torch.compile each block; on by default on a GPU")
    add("--fp8", action="store_true", help="the blocks' matrix products in 8 bits, by torchao; emulated on a CPU")
    add("--deterministic", action="store_true", help="repeat bit for bit on a GPU too, at some cost in speed")
    add("--world-size", type=positive, default=1, help="ranks that --dry-run plans for")
    add = parser.add_argument_group("checkpoints").add_argument
    add("--save-every", type=positive, default=save_every, help="steps between checkpoints")
    add("--keep", type=positive, default=3, help="checkpoints kept")
    add("--new-data", action="store_true", help="resume although the data, its mix or --batch has changed")
    add("--requeue", action="store_true", help="under Slurm: requeue the job after SIGUSR1 or pre-emption")
    add("--tracker", action="append", choices=TRACKERS, default=[], help="also report there")


def check_run_flags(flags: Flags) -> None:
    if flags.quantize and flags.fp8:
        raise UserError("--fp8 has its own 8-bit products: leave out it or --quantize")
    if flags.dtype == "fp16" and not flags.dry_run:
        raise UserError("gradients underflow in fp16: train with --dtype bf16 or fp32")


def add_guidance_2(add: Callable[..., object]) -> None:
    add("--guidance-2", type=number(float, 0), help="of a second, low-noise expert; by default it follows --guidance")


def add_model_flags(add: Callable[..., object], required: bool = True, other_encoders: bool = True) -> None:
    """Adds the flags that name a trained model, its LoRAs and its encoders."""
    add("--model", required=required, metavar="NAME|DIR", help="a run, a checkpoint, a pipeline, weights or a hub name")
    add("--lora", action="append", default=[], metavar="PATH[:SCALE]", help="merged in; repeat it for more")
    add_file_flags(add)
    add("--vae", metavar="NAME|DIR|FILE", help="a single file, or if the model doesn't name its own, or it has moved")
    for name in ("t5", "clip"):
        add(f"--{name}", metavar="NAME|DIR", help="if the model doesn't name its own, or it has moved")
    add("--vae-config", metavar="NAME|DIR", help="the model that a bare --vae file is for, if not this one")
    if other_encoders:
        add("--other-encoders", action="store_const", const=True, help="take a --vae, --t5 or --clip not its own")


def model_name(name: str | None) -> str | None:
    """Returns a model's name as files record it: a local path is made absolute, to work from any directory."""
    if name in (None, "none"):
        return None
    return os.path.abspath(name) if name != "pixels" and os.path.exists(name) else name


def as_flags(values: Mapping[str, object]) -> list[str]:
    """Returns values as command-line words: {"lora": ["a", "b"], "vae": None} gives --lora a --lora b."""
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
                time.sleep(3)  # if every rank has this error, rank 0 prints it and torchrun ends the rest
            print(f"error: {escape(message)}", file=sys.stderr, flush=True)
            if int(os.environ.get("WORLD_SIZE", "1")) > 1:
                os._exit(1)  # an orderly shutdown would wait for ranks that are inside a collective
            raise SystemExit(1) from None

    return run


def is_running(module: str) -> bool:
    """Returns whether the script with this `__name__` is the program, by its file or as an installed command."""
    return module == "__main__" or os.path.basename(sys.argv[0]) == module.replace("_", "-")


def check_flags_first(module: str, make_parser: Callable[[], Parser]) -> None:
    """Answers --help and wrong flags at once. A script calls it before its other imports, which take seconds."""
    if is_running(module):
        command(make_parser().parse)()
