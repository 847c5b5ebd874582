"""A training run: its flags, set-up, objective, optimizer, loop, checkpoints and metrics."""
