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
    MEMORY_OPTIONS,
    MemoryOptions,
    Phase,
    ResumeOptions,
    RunSettings,
    Settings,
    TeachOptions,
    TeachSettings,
    TrainOptions,
)

Levers = MemoryOptions  # its released name, as the type of `Plan.levers`

__all__ = [
    "FORMAT",
    "MEMORY_OPTIONS",
    "DataOptions",
    "Device",
    "DeviceOptions",
    "EvaluateOptions",
    "ExportOptions",
    "GenerateOptions",
    "Levers",
    "MeasureOptions",
    "MemoryOptions",
    "Options",
    "Phase",
    "Precision",
    "PrepareOptions",
    "ReplyOptions",
    "ResumeOptions",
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
