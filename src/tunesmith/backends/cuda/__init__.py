"""Faster implementations of the operations in `ops`, and the choice among them for a device."""
