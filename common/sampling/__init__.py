"""Prompts, guidance and solvers, which both samplers share, and the DiT's pipeline."""
