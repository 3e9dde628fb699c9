"""Writes `config/keywords.py`: the options models as TypedDicts, for `**options: Unpack[...]`."""

from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from tunesmith import config
from tunesmith.config.base import takes_auto
from tunesmith.config.commands import Quantization
from tunesmith.config.data import FileOptions
from tunesmith.config.evaluation import MetricOptions
from tunesmith.config.machine import Device
from tunesmith.config.objective import RewardOptions

HEADER = '''"""The keywords of the public functions, for editors and type checkers.

Each is described where `config` declares it, and in the options reference.
Generated from those declarations by `python -m scripts.generate`. Do not edit.
"""

import datetime
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from tunesmith.config.commands import Quantization
from tunesmith.config.machine import Device
from tunesmith.config.objective import ObjectiveChoice

Auto = Literal["auto"]
PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
'''

# Each TypedDict: who takes it, its model, and the fields that are parameters in their own right.
KEYWORDS = {
    "DeviceKeywords": ("`load`", config.DeviceOptions, ()),
    "FileKeywords": ("every function that opens data", FileOptions, ()),
    "DataKeywords": ("every function that tokenises data", config.DataOptions, ()),
    "TaskKeywords": ("every function that runs benchmarks", config.TaskOptions, ()),
    "RewardKeywords": ("every function that rewards replies", RewardOptions, ()),
    "MetricKeywords": ("every function that scores replies", MetricOptions, ()),
    "PrepareKeywords": ("`inspect` and `prepare`", config.PrepareOptions, ()),
    "TrainKeywords": ("`train`", config.Settings, ("model", "data", "eval_data", "output")),
    "PlanKeywords": ("`plan`", config.Settings, ("model", "data", "eval_data")),
    "TeachKeywords": ("`teach`", config.TeachSettings, ("model", "data", "output")),
    "ResumeKeywords": ("`resume`", config.ResumeOptions, ()),
    "MeasureKeywords": ("`Model.evaluate`", config.MeasureOptions, ()),
    "EvaluateKeywords": ("`evaluate`", config.EvaluateOptions, ()),
    "CompareKeywords": ("`compare`", config.CompareOptions, ()),
    "ReplyKeywords": ("`Model.generate` and `Model.chat`", config.ReplyOptions, ()),
    "GenerateKeywords": ("`generate` and `chat`", config.GenerateOptions, ()),
    "RowKeywords": ("`Model.predict`", config.RowOptions, ()),
    "PredictKeywords": ("`predict`", config.PredictOptions, ()),
    "ServeKeywords": ("`serve`", config.ServeOptions, ()),
    "ExportKeywords": ("`export` and `Model.export`", config.ExportOptions, ()),
}

# Where a field's validator accepts more than its annotation says.
WIDER = {
    **dict.fromkeys(
        ("chat_template", "task_folder", "teacher", "tokenizer", "output", "initial_adapter"),
        "PathLike",
    ),
    "data_root": "PathLike",
    **dict.fromkeys(("questions", "other_questions", "passages"), "Paths"),
    **dict.fromkeys(("prompt_column", "answer_column", "text_column", "subset"), "str | int"),
    **dict.fromkeys(("tasks", "target_modules", "report_to"), "str | Sequence[str]"),
    "eval_data": "Paths | Mapping[str, Paths]",
    "template_date": "str | datetime.date",
    "max_tokens": "float",
    "objective": "ObjectiveChoice | object",
    "metric": "str | Callable[..., float]",
    "reward": "str | Callable[..., Any] | Sequence[str | Callable[..., Any]]",
    "callbacks": "str | Callable[..., Any] | Sequence[str | Callable[..., Any]]",
    "method": 'Literal["lora", "qlora", "full"]',
    "phases": "Sequence[Mapping[str, Any]]",
    "architecture": "Mapping[str, Any]",
    "schema": "PathLike | Mapping[str, Any] | type",
    "chat_template_kwargs": "Mapping[str, Any] | str",
    "teacher_extra_body": "Mapping[str, Any] | str",
}


def source() -> str:
    """The module's text, before it is formatted."""
    written: dict[str, set[str]] = {}
    blocks = [HEADER]
    for name, (taker, model, parameters) in KEYWORDS.items():
        entries = [
            _entry(option, field)
            for option, field in model.fields().items()
            if option not in parameters
        ]
        left, bases = set(entries), []
        for base, held in sorted(written.items(), key=lambda item: -len(item[1])):
            if held <= left:
                bases.append(base)
                left -= held
        written[name] = set(entries)
        blocks.append(f"class {name}({', '.join(bases) or 'TypedDict'}, total=False):")
        blocks.append(f'    """The keywords of {taker}."""\n')
        blocks += [entry for entry in entries if entry in left]
    return "\n".join(blocks)


def _entry(name: str, field: FieldInfo) -> str:
    kind = WIDER.get(name) or _spelled(field.annotation)
    auto = " | Auto" if takes_auto(name, field) and "str" not in kind.split() else ""
    return f"    {name}: {kind}{auto} | None"


def _spelled(annotation: object) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation in (Device, Quantization):
        return "Device" if annotation == Device else "Quantization"
    if origin in (Union, UnionType):
        return " | ".join(_spelled(one) for one in arguments if one is not NoneType)
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin is list:
        return f"Sequence[{_spelled(arguments[0])}]"
    return annotation.__name__
