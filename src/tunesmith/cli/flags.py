"""Flags made from the fields of an options model. The API checks their values, not the parser."""

from dataclasses import asdict, field, make_dataclass
from typing import Annotated, Any

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from tunesmith import config
from tunesmith.cli import groups
from tunesmith.config.aliases import Same, aliases_for

GROUPS = {title: Group(title, sort_key=place) for place, title in enumerate(groups.TITLES, 1)}

OPTIONS: dict[str, type[config.Options]] = {
    "train": config.TrainOptions,
    "teach": config.TeachOptions,
    "resume": config.ResumeOptions,
    "plan": config.TrainOptions,
    "inspect": config.PrepareOptions,
    "prepare": config.PrepareOptions,
    "evaluate": config.EvaluateOptions,
    "compare": config.CompareOptions,
    "generate": config.GenerateOptions,
    "chat": config.GenerateOptions,
    "predict": config.PredictOptions,
    "serve": config.ServeOptions,
    "export": config.ExportOptions,
}
"""The options model of each command that has one."""


def flags(command: str) -> Any:
    """The annotation for one parameter that stands for all of a command's options."""
    known = OPTIONS[command].model_fields
    usual_names = {
        alias.option: name
        for name, alias in reversed(aliases_for(known).items())
        if isinstance(alias, Same)
    }
    fields = []
    for title, names in groups.sections(command, list(known)).items():
        for name in names:
            parameter = _parameter(name, known[name], GROUPS[title], usual_names.get(name))
            kind: Any = known[name].annotation
            fields.append((name, Annotated[kind | None, parameter], field(default=None)))
    holder = make_dataclass(OPTIONS[command].__name__, fields, kw_only=True)
    holder.__module__ = __name__  # cyclopts takes a class from the standard library for one value
    return Annotated[holder | None, Parameter(name="*")]


def given(parsed: Any) -> dict[str, Any]:
    """Only the flags that were typed, so that the rest do not override a config file."""
    values = asdict(parsed) if parsed else {}
    return {name: value for name, value in values.items() if value is not None}


def as_flag(name: str) -> str:
    """An option's name as it is typed on the command line."""
    return f"--{name.replace('_', '-')}"


def described(info: FieldInfo) -> str:
    """An option's description, ending with its default where that is a plain value."""
    has_value = not isinstance(info.default, bool | None)
    default = f" Default: {info.default}".removesuffix(".") + "."
    return f"{info.description}{default if has_value else ''}"


def has_negative(info: FieldInfo) -> bool:
    """Whether an option can be on without being asked for, and so needs a `--no-` flag."""
    return info.default is True or info.annotation == bool | None


def _parameter(name: str, info: FieldInfo, group: Group, alias: str | None) -> Parameter:
    return Parameter(
        help=described(info) + (f" Also `{as_flag(alias)}`." if alias else ""),
        group=group,
        negative=as_flag(f"no_{name}") if has_negative(info) else (),
        consume_multiple="list" in str(info.annotation),
    )
