"""SDXL with each picture spread over the ranks, from its files to its pipeline."""

from .pipeline import SDXLPipeline

__all__ = ["SDXLPipeline"]
