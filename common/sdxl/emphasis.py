"""A1111's prompt syntax: `(word:1.2)`, `(word)`, `[word]`, `BREAK`, and a backslash before a plain bracket."""

import itertools
import re

STEP = 1.1  # what round brackets multiply by, and square ones divide by
NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)"
MARK = re.compile(rf"(\\[\\()\[\]]|[(\[\]]|(?::\s*{NUMBER}\s*)?\)|\bBREAK\b)")
LOOKS_WEIGHTED = re.compile(rf":\s*{NUMBER}\s*\)|\bBREAK\b|\(\(")
Fragment = tuple[str, float]


def parse(text: str) -> list[list[Fragment]]:
    """The sections between BREAKs, each as texts with their weights. A bracket left open runs to the end."""
    texts: list[str | None] = []  # None for a BREAK
    weights: list[float] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}

    def multiply(start: int, factor: float) -> None:
        weights[start:] = [weight * factor for weight in weights[start:]]

    for i, piece in enumerate(MARK.split(text)):
        mark = piece if i % 2 else ""
        if mark in opened:
            opened[mark].append(len(texts))
        elif mark.endswith(")") and mark != "\\)" and opened["("]:
            multiply(opened["("].pop(), float(mark[1:-1]) if mark != ")" else STEP)
        elif mark == "]" and opened["["]:
            multiply(opened["["].pop(), 1 / STEP)
        elif piece:
            texts.append(None if mark == "BREAK" else piece[1:] if mark.startswith("\\") else piece)
            weights.append(1.0)
    for bracket, factor in (("(", STEP), ("[", 1 / STEP)):
        for start in opened[bracket]:
            multiply(start, factor)

    sections: list[list[Fragment]] = [[]]
    for (is_break, weight), run in itertools.groupby(zip(texts, weights), lambda pair: (pair[0] is None, pair[1])):
        pieces = [piece or "" for piece, _ in run]
        if is_break:
            sections += [[] for _ in pieces]
        else:
            sections[-1].append(("".join(pieces), weight))
    return sections
