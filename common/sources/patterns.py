"""Brace patterns such as part-{000..099}.tar."""

import re

from braceexpand import braceexpand

from ..errors import UserError

MAX_NAMES = 1_000_000
BRACE_TOKEN = re.compile(r"\{(-?\w+)\.\.(-?\w+)(?:\.\.-?(\d+))?\}|[{},]")


def _range_length(first: str, last: str, step: str | None) -> int:
    ends = [int(end) if end.lstrip("-").isdecimal() else ord(end[0]) for end in (first, last)]
    return abs(ends[1] - ends[0]) // max(int(step or 1), 1) + 1


def count_names(pattern: str) -> int:
    """Counts a pattern's names without expanding it, since braceexpand builds them all before it yields the first."""
    finished, current = [0], [1]  # for each open brace: the names of its past choices, and of the present one
    for token in BRACE_TOKEN.finditer(pattern):
        if token[1]:
            current[-1] *= _range_length(*token.groups())
        elif token[0] == "{":
            finished.append(0)
            current.append(1)
        elif len(current) > 1 and token[0] == ",":
            finished[-1] += current[-1]
            current[-1] = 1
        elif len(current) > 1:
            names = finished.pop() + current.pop()
            current[-1] *= names
    return max(current)


def expand_braces(pattern: str) -> list[str]:
    if count_names(pattern) > MAX_NAMES:
        raise UserError(f"{pattern} names over the limit of {MAX_NAMES:,} files: narrow the range")
    try:
        return list(braceexpand(pattern))
    except ValueError:  # unbalanced braces are part of the name
        return [pattern]
