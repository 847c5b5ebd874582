"""`common` under the name that it has when installed, so that a program runs alike in a checkout."""

import importlib
import importlib.util
import sys
from pathlib import Path

_ours = Path(__file__).resolve().with_name("common") / "__init__.py"
_found = importlib.util.find_spec("common")

if _found and Path(str(_found.origin)).resolve() == _ours:
    importlib.import_module("common.compat.imports").install(__name__)
else:  # a `common` of the user's own hides ours
    _spec = importlib.util.spec_from_file_location(__name__, _ours)
    assert _spec and _spec.loader
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
