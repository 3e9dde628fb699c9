"""The settings: what they are, how they are checked, and where they come from."""

from tunesmith.config.base import Options, suggest
from tunesmith.config.commands import (
    UNKNOWN_REPLY,
    CompareOptions,
    DataOptions,
    EvaluateOptions,
    ExportOptions,
    GenerateOptions,
    MeasureOptions,
    PredictOptions,
    PrepareOptions,
    ReplyOptions,
    ResumeOptions,
    RowOptions,
    SchemaOptions,
    ServeOptions,
    WriteOptions,
)
from tunesmith.config.evaluation import LEARNABLE_METRICS, METRICS, TaskOptions
from tunesmith.config.files import combine, read_config, read_yaml
from tunesmith.config.machine import MEMORY_OPTIONS, Device, DeviceOptions, MemoryOptions, Precision
from tunesmith.config.objective import FROM_PYTHON
from tunesmith.config.optimizer import Phase
from tunesmith.config.settings import FORMAT, RunSettings, Settings, TeachSettings
