"""Processes and devices: ranks, sharding, CUDA graphs, background work, and hashes of weights. It knows no model."""
