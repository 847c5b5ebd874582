"""The library behind the scripts, also importable as `diffusion_stages`. docs/architecture.md has the map."""

from .compat import imports as _imports

_imports.install(__name__)
__getattr__ = _imports.released_module
