"""The DiT, the VAEs and the text encoders, their files, and the settings that say which of them belong together."""

from .load import load_dit

__all__ = ["load_dit"]
