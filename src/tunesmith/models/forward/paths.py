"""The forward passes under one import."""

from tunesmith.models.forward.base import Forward, rope_thresholds
from tunesmith.models.forward.packed import PackedForward

__all__ = ["Forward", "PackedForward", "rope_thresholds"]
