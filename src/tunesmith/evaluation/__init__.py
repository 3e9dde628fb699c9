"""Evaluating a model: held-out loss, recall and benchmarks."""
