"""The training loop, and around it the optimizer, evaluation, checkpoints and OOM recovery."""
