"""The machines that `plan --hardware` can name."""

from typing import NamedTuple

from tunesmith.config.base import suggest
from tunesmith.config.machine import Precision
from tunesmith.errors import ConfigError

DISK_SPEED = 1.5e9  # of an SSD, in bytes per second


class DataSheet(NamedTuple):
    """The published figures of a device, for planning without access to it."""

    kind: str
    gib: float  # device memory that a process can use
    host_gib: float  # assumed: what such a machine is usually rented or built with
    precision: Precision  # what `auto` takes there
    half_tflops: float  # dense
    fp32_tflops: float
    disk_speed: float = DISK_SPEED


DATA_SHEETS = {
    "h100-80gb": DataSheet("cuda", 78.5, 128, "bf16", 989, 67),
    "a100-80gb": DataSheet("cuda", 78.5, 128, "bf16", 312, 19.5),
    "a100-40gb": DataSheet("cuda", 39, 80, "bf16", 312, 19.5),
    "rtx4090": DataSheet("cuda", 23, 64, "bf16", 165, 82.6),
    "t4": DataSheet("cuda", 14.5, 12, "fp16", 65, 8.1, 0.2e9),  # as on Colab
    "tpu-v5e": DataSheet("xla", 15, 45, "bf16", 197, 33),
    "m1-16gb": DataSheet("mps", 10.6, 10.6, "fp32", 2.6, 2.6),  # macOS lends its GPU two thirds
}


def data_sheet(name: str) -> DataSheet:
    if (sheet := DATA_SHEETS.get(name.lower())) is None:
        raise ConfigError(f"Unknown hardware {name!r}.", suggest(name.lower(), DATA_SHEETS))
    return sheet
