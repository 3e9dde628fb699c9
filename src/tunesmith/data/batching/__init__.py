"""Batching: the split, the order of examples, and sample packing."""
