"""Distilling a model into a few steps: the set-up, the prompts, the teacher's trajectories and the report."""
