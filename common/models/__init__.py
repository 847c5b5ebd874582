"""The transformers, VAEs and text encoders, their files, and the spec that says which of them belong together."""

from .load import load_dit

__all__ = ["load_dit"]
