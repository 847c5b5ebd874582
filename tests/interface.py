"""The public interface as lines of text. `python -m tests.interface` adds today's to stored/interface.txt.

It is the scripts' flags and `main`, the names in an `__all__`, and those of their methods that the manual has.
"""

import importlib
import inspect
import pkgutil
import re

import common
from tests.helpers import ROOT, SCRIPTS

RELEASED = ROOT / "tests/stored/interface.txt"
MANUAL = "\n".join(path.read_text() for path in ROOT.glob("docs/*.md") if path.stem != "architecture")


def optional(parameter):
    return parameter.default is not parameter.empty or parameter.kind == parameter.VAR_KEYWORD


def parameters(function):
    """Their names, with = after an optional one and * before one that can't be given by position."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception class
        return []
    return ["*" * (p.kind > p.POSITIONAL_OR_KEYWORD) + p.name + "=" * optional(p) for p in found]


def in_manual(name):
    return bool(re.search(rf"[`.]{name}\b", MANUAL))


def offering_modules():
    modules = [importlib.import_module(found.name) for found in pkgutil.iter_modules(common.__path__, "common.")]
    return [module for module in modules if hasattr(module, "__all__")]


def offered(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isroutine(value) or inspect.isclass(value):
            yield name, value
        for member in vars(value) if inspect.isclass(value) else ():
            if inspect.isroutine(getattr(value, member)) and (member == "__call__" or in_manual(member)):
                yield f"{name}.{member}", getattr(value, member)


def lines():
    for script in map(importlib.import_module, SCRIPTS):
        yield " ".join([script.__name__, *sorted(script.make_parser()._option_string_actions)])
        yield " ".join([f"{script.__name__}:main", *parameters(script.main)])
    for module in offering_modules():
        for path, function in offered(module):
            yield " ".join([f"{module.__name__}:{path}", *parameters(function)])


if __name__ == "__main__":
    earlier = RELEASED.read_text().splitlines()
    RELEASED.write_text("".join(f"{line}\n" for line in sorted({*earlier, *lines()})))
