"""Passing on the libraries' warnings that something was ignored, while their other messages stay muted."""

import contextlib
import logging
import re
from collections.abc import Iterator

from ..console import warn

IGNORED = re.compile(r"ignor|not used|unused|newly initiali|not initiali|MISSING")
# Buffers of older CLIP files; a setting that we read from the UNet itself.
HARMLESS = re.compile(r"\[[^,]*position_ids'\]|\{'requires_aesthetics_score': \w+\}")


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = " ".join(re.sub(r"\x1b\[[\d;]*m", "", record.getMessage()).split())
        library = record.name.partition(".")[0]
        # transformers' report ends with a legend that says "can be ignored" of keys that nothing needs.
        matters = "MISSING" in text if "LOAD REPORT" in text else IGNORED.search(text)
        if record.levelno > logging.WARNING or (matters and not HARMLESS.search(text)):
            warn(f"{library}: {text[:600]}")


@contextlib.contextmanager
def relayed() -> Iterator[None]:
    """A library that is not muted speaks for itself."""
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
