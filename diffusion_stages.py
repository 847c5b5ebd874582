"""`common/` under the name that it has when installed, so that a program runs alike in a checkout."""

import runpy
from pathlib import Path

__path__ = [str(Path(__file__).resolve().with_name("common"))]  # which makes this module a package of that folder
__version__ = runpy.run_path(f"{__path__[0]}/__init__.py")["__version__"]
