"""The machines that `plan --hardware` can name or describe, as CHIP[-NNgb][,KEY=VALUE...]."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import NamedTuple

from tunesmith.config.machine import Precision
from tunesmith.errors import ConfigError

DISK_SPEED = 1.5e9  # of an SSD, in bytes per second

_NUMBER = r"([1-9]\d{0,4}(?:\.\d+)?)"
_DESCRIBE = "Describe another machine as in cuda-48gb,tflops=150,host=128gb or mps-64gb,tflops=20."


class DataSheet(NamedTuple):
    """The published figures of a device, for planning without access to it."""

    kind: str
    gib: float  # device memory that a process can use
    host_gib: float  # assumed: what such a machine is usually rented or built with
    precision: Precision  # what `auto` takes there
    half_tflops: float  # dense
    fp32_tflops: float
    disk_speed: float = DISK_SPEED

    def with_memory(self, gib: float) -> "DataSheet":
        """The same chip, sold with `gib` of memory."""
        if self.host_gib:  # the driver and a display take 1 GiB, or on a large card 2%
            return self._replace(gib=max(gib / 2, gib - max(1, 0.02 * gib)))
        lent = gib * (2 / 3 if gib <= 32 else 3 / 4)  # the least that macOS lends its GPU
        return self._replace(gib=lent, host_gib=lent)


_ROWS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
DATA_SHEETS = {name: DataSheet(*row) for name, row in _ROWS.items()}


def data_sheet(description: str) -> DataSheet:
    """The figures of a machine such as `rtx4060`, `m4-24gb` or `cuda-48gb,tflops=150`."""
    hyphenated = re.sub(rf"(?<=\w) +(?={_NUMBER} ?gi?b)", "-", description.lower())  # as "m4 24gb"
    name, *changes = hyphenated.replace(" ", "").split(",")
    sheet = _named(name)
    for change in changes:
        if host := re.fullmatch(rf"host={_NUMBER}gi?b", change):
            sheet = sheet._replace(host_gib=float(host[1]))
        elif rate := re.fullmatch(rf"tflops={_NUMBER}", change):
            fp32 = sheet.fp32_tflops * float(rate[1]) / sheet.half_tflops
            sheet = sheet._replace(half_tflops=float(rate[1]), fp32_tflops=fp32)
        else:
            raise ConfigError(f"--hardware cannot set {change!r}.", _DESCRIBE)
    return sheet


def _named(name: str) -> DataSheet:
    sized = None if name in DATA_SHEETS else re.fullmatch(rf"(.+)-{_NUMBER}gi?b", name)
    chip = sized[1] if sized else name
    sheet = DATA_SHEETS.get(chip) or DATA_SHEETS.get(chip.replace("-", ""))
    if sheet is None:
        near = [known for known in DATA_SHEETS if chip and (chip in known or known in chip)]
        near = near or difflib.get_close_matches(chip, DATA_SHEETS, 6) or list(DATA_SHEETS)
        raise ConfigError(f"Unknown hardware {name!r}.", f"Try {', '.join(near)}. {_DESCRIBE}")
    if not (sized or sheet.gib):
        raise ConfigError(f"{name} comes with several sizes of memory.", f"Add it: {name}-24gb.")
    return sheet.with_memory(float(sized[2])) if sized else sheet
