"""Objectives: what a step minimises. One training loop serves all of them."""
