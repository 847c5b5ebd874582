"""Log lines, warnings and progress bars, which only rank 0 prints, and a filter for the libraries' warnings."""

import contextlib
import functools
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator

from tqdm import tqdm

IGNORED = re.compile(r"ignor|not used|unused|newly initiali|not initiali|MISSING")
# Two warnings are harmless: one of the buffers in older CLIP files, and one of a setting that we read from the UNet.
HARMLESS = re.compile(r"\[[^,]*position_ids'\]|\{'requires_aesthetics_score': \w+\}")


def is_main() -> bool:
    """Returns whether this process is rank 0, also before it has joined a process group."""
    distributed = sys.modules.get("torch.distributed")  # --help must not wait for its import
    if distributed and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def escape(text: str) -> str:
    """Escapes what can't be printed, since a file's name may hold line breaks, control codes or invalid bytes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def log(message: str) -> None:
    if is_main():
        tqdm.write(escape(message))
        sys.stdout.flush()


def warn(message: str) -> None:
    if is_main():
        warn_from_any_rank(message)


@functools.cache
def warn_once(message: str) -> None:
    warn(message)


def warn_from_any_rank(message: str) -> None:
    """Prints a warning on this rank, for a problem that rank 0 may not know of."""
    tqdm.write(f"warning: {escape(message)}", file=sys.stderr)
    sys.stderr.flush()


class _Lines:
    """A stream that turns tqdm's redraws into the plain lines that suit a log file."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


def progress(iterable: Iterable[object] | None = None, **options: object) -> tqdm:
    """Returns a progress bar on a terminal, and a line every 15 seconds elsewhere. Only rank 0 shows either."""
    if not sys.stderr.isatty():
        options = {"file": _Lines(), "mininterval": 15, "maxinterval": 600, "delay": 5, "ncols": 0} | options
    return tqdm(iterable, **options | {"disable": options.get("disable") or not is_main()})


class _Relay(logging.Handler):
    """A log handler that passes on a library's errors, and its warnings of ignored or missing weights and settings."""

    def emit(self, record: logging.LogRecord) -> None:
        text = " ".join(re.sub(r"\x1b\[[\d;]*m", "", record.getMessage()).split())
        library = record.name.partition(".")[0]
        # transformers' report ends with a legend that says "can be ignored" of keys that nothing needs.
        matters = "MISSING" in text if "LOAD REPORT" in text else IGNORED.search(text)
        if record.levelno > logging.WARNING or (matters and not HARMLESS.search(text)):
            warn(f"{library}: {text[:600]}")


@contextlib.contextmanager
def relayed() -> Iterator[None]:
    """Shows the warnings that matter from diffusers and transformers while they are muted, and only then."""
    import diffusers.utils.logging
    import transformers.utils.logging

    loggers = [diffusers.utils.logging.get_logger(), transformers.utils.logging.get_logger()]
    muted = [(logger, logger.level, logger.handlers) for logger in loggers if logger.level > logging.WARNING]
    for logger, _, _ in muted:
        logger.setLevel(logging.WARNING)
        logger.handlers = [_Relay()]
    try:
        yield
    finally:
        for logger, level, handlers in muted:
            logger.setLevel(level)
            logger.handlers = handlers
