"""Prompts, guidance and solvers, which both samplers share, and the DiT's pipeline."""

from .pipeline import DiTPipeline, load_pipeline

__all__ = ["DiTPipeline", "load_pipeline"]
