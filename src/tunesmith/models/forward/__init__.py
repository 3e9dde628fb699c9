"""The forward passes, and the probe that proves the fast one against stock transformers."""
