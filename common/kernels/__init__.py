"""Triton kernels for the work between a DiT block's matrix products. Each file imports Triton."""
