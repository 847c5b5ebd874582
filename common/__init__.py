"""The library behind the scripts, which is installed as `diffusion_stages`. docs/architecture.md has the map."""

__version__ = "0.1.0"
