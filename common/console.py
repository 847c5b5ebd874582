"""Lines and progress bars, which only rank 0 prints."""

import os
import sys
from typing import Any

from tqdm import tqdm


def is_main() -> bool:
    distributed = sys.modules.get("torch.distributed")  # --help must not wait for its import
    if distributed and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def escape(text: str) -> str:
    """A file's name may hold line breaks, a terminal's control codes, or bytes that are no text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def log(message: str) -> None:
    if is_main():
        tqdm.write(escape(message))
        sys.stdout.flush()


def warn(message: str) -> None:
    if is_main():
        warn_from_any_rank(message)


def warn_from_any_rank(message: str) -> None:
    """For what rank 0 may not know of."""
    tqdm.write(f"warning: {escape(message)}", file=sys.stderr)
    sys.stderr.flush()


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
