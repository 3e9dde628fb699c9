"""Running a model without training it: generation, batched generation and log-probabilities."""
