"""Prompts, guidance and solvers, which both samplers share, and the DiT's pipeline."""

from .load import load_pipeline
from .pipeline import DiTPipeline

__all__ = ["DiTPipeline", "load_pipeline"]
