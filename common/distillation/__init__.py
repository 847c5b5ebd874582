"""Distilling a model into a few steps: the prompts, the teacher's trajectories, the report and the LoRA."""
