"""The exports for mlx-lm, which runs models on Apple silicon."""
