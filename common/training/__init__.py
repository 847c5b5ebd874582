"""The parts of a training run: its set-up, objective, optimizer, evaluation, checkpoints and metrics."""
