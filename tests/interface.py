"""The public interface as lines of text. `python -m tests.interface` adds today's to stored/interface.txt."""

import importlib
import inspect

from tests.helpers import ROOT, SCRIPTS

RELEASED = ROOT / "tests/stored/interface.txt"
MODULES = [*SCRIPTS, *(f"common.{path.stem}" for path in sorted(ROOT.glob("common/[!_]*.py")))]


def parameters(function):
    """Their names, with = after an optional one and * before one that can't be given by position."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception class
        return []
    return ["*" * (p.kind > p.POSITIONAL_OR_KEYWORD) + p.name + "=" * (p.default is not p.empty) for p in found]


def lines():
    for module in map(importlib.import_module, MODULES):
        if module.__name__ in SCRIPTS:
            yield f"{module.__name__} " + " ".join(sorted(module.make_parser()._option_string_actions))
        for name, value in vars(module).items():
            if name[0] != "_" and callable(value) and getattr(value, "__module__", None) == module.__name__:
                members = vars(value) if inspect.isclass(value) else ()
                methods = {f"{name}.{m}": getattr(value, m) for m in members if m[0] != "_" or m == "__call__"}
                for path, function in {name: value, **methods}.items():
                    if inspect.isroutine(function) or inspect.isclass(function):
                        yield " ".join([f"{module.__name__}:{path}", *parameters(function)])


if __name__ == "__main__":
    earlier = RELEASED.read_text().splitlines() if RELEASED.exists() else []
    RELEASED.write_text("".join(f"{line}\n" for line in sorted({*earlier, *lines()})))
