"""NF4 weights, under the name that the exporters import."""

from tunesmith.ops.quantized import Nf4

__all__ = ["Nf4"]
