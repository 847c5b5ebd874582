"""Processes and devices: ranks, sharding, CUDA graphs, background work, and hashes of weights. It knows no model."""

from .ranks import launch

__all__ = ["launch"]
