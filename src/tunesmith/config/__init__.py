"""The settings: what they are, how they are checked, and where they come from."""

from tunesmith.config.files import combine, read_config, read_yaml
from tunesmith.config.options import (
    DataOptions,
    Device,
    DeviceOptions,
    EvaluateOptions,
    ExportOptions,
    GenerateOptions,
    MeasureOptions,
    Precision,
    PrepareOptions,
    ReplyOptions,
    TaskOptions,
    WriteOptions,
)
from tunesmith.config.parsing import Options, suggest
from tunesmith.config.training import (
    FORMAT,
    LEVERS,
    Levers,
    Phase,
    RunSettings,
    Settings,
    TeachOptions,
    TeachSettings,
    TrainOptions,
)

__all__ = [
    "FORMAT",
    "LEVERS",
    "DataOptions",
    "Device",
    "DeviceOptions",
    "EvaluateOptions",
    "ExportOptions",
    "GenerateOptions",
    "Levers",
    "MeasureOptions",
    "Options",
    "Phase",
    "Precision",
    "PrepareOptions",
    "ReplyOptions",
    "RunSettings",
    "Settings",
    "TaskOptions",
    "TeachOptions",
    "TeachSettings",
    "TrainOptions",
    "WriteOptions",
    "combine",
    "read_config",
    "read_yaml",
    "suggest",
]
