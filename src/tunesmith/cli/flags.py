"""Each command's flags and the sections of its help, made from the options in `config`.

The parser only converts the flags' text. The API checks their values.
"""

from dataclasses import field, make_dataclass
from functools import cache
from typing import Annotated, Any

from cyclopts import Group, Parameter
from cyclopts.help import DefaultFormatter, HelpPanel
from pydantic.fields import FieldInfo
from rich.console import Console, ConsoleOptions

from tunesmith import config
from tunesmith.config.aliases import Same, aliases_for
from tunesmith.config.base import description
from tunesmith.config.objective import ObjectiveGroup
from tunesmith.shell import as_flag

COMMON, OTHER = "Common options", config.Options.title

OPTIONS: dict[str, type[config.Options]] = {
    "train": config.Settings,
    "teach": config.TeachSettings,
    "resume": config.ResumeOptions,
    "plan": config.Settings,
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

TRAINING = ("train", "teach", "plan")  # the commands that take a config file

# What `--help` shows. A command that is not listed shows all of its options.
_READING = "prompt_column answer_column text_column max_length system"
_COMMON = {
    "train": "method quantize objective epochs learning_rate batch_size max_length rank "
    "eval_data prompt_column answer_column",
    "plan": "method quantize max_length batch_size rank memory devices",
    "teach": "teacher subject questions write_only method quantize epochs learning_rate",
    "inspect": _READING,
    "prepare": _READING,
    "compare": "metric samples prompt_column answer_column trained_rows",
    "evaluate": "metric questions tasks prompt_column answer_column",
    "predict": "prompt_column known_labels labels known_schema schema overwrite system "
    "max_new_tokens temperature devices",
}
# These settings are a command's arguments, or have a structure that only a config file can hold.
_NOT_FLAGS = {"model", "data", "output", "initial_adapter", "architecture", "phases"}
_NOT_FLAGS |= {"custom_objective", "custom_objective_hash"}  # --objective takes FILE.py:CLASS


class CommonHelp(DefaultFormatter):
    """Prints a command's help without the sections that are left to `--help-all`."""

    def __call__(self, console: Console, options: ConsoleOptions, panel: HelpPanel) -> None:
        if panel.title in ("Commands", "Arguments", COMMON, OTHER):
            super().__call__(console, options, panel)


def flag_fields(command: str) -> dict[str, FieldInfo]:
    """The options that a command takes as flags."""
    left_out = set(_NOT_FLAGS)
    if command == "teach":  # which trains by SFT
        suited = {"objective", "preserve", *config.WriteOptions.fields()}
        left_out |= ObjectiveGroup.fields().keys() - suited
    return {k: info for k, info in OPTIONS[command].fields().items() if k not in left_out}


def sections(command: str) -> dict[str, list[str]]:
    """A command's options under their headings, starting with those that most people need."""
    names = list(flag_fields(command))
    found = {COMMON: _COMMON[command].split() if command in _COMMON else names}
    for name in names:
        if name not in found[COMMON]:
            found.setdefault(OPTIONS[command].title_of(name), []).append(name)
    return found


def flags(command: str) -> Any:
    """The annotation for one parameter that stands for all of a command's options."""
    known = flag_fields(command)
    usual_aliases = {
        alias.option: name
        for name, alias in reversed(aliases_for(known).items())
        if isinstance(alias, Same)
    }
    fields = []
    for title, names in sections(command).items():
        for name in names:
            parameter = _parameter(name, known[name], group(title), usual_aliases.get(name))
            kind: Any = str if name == "objective" else known[name].annotation
            fields.append((name, Annotated[kind | None, parameter], field(default=None)))
    holder = make_dataclass(OPTIONS[command].__name__, fields, kw_only=True)
    holder.__module__ = __name__  # cyclopts takes a class from the standard library for one value
    return Annotated[holder | None, Parameter(name="*")]


@cache
def group(title: str) -> Group:
    """The section of the help with this heading. Sections come in the order of `train`'s."""
    titles = [*sections("train"), OTHER]
    return Group(title, sort_key=titles.index(title) + 1 if title in titles else 1.5)


def described(info: FieldInfo) -> str:
    """An option's description, ending with its default where that is a plain value."""
    has_value = not isinstance(info.default, bool | None)
    default = f" Default: {info.default}".removesuffix(".") + "."
    return f"{description(info)}{default if has_value else ''}"


def has_negative(info: FieldInfo) -> bool:
    """Whether an option can be on without being asked for, and so needs a `--no-` flag."""
    return info.default is True or info.annotation == bool | None


def _parameter(name: str, info: FieldInfo, section: Group, alias: str | None) -> Parameter:
    return Parameter(
        help=described(info) + (f" Also `{as_flag(alias)}`." if alias else ""),
        group=section,
        negative=as_flag(f"no_{name}") if has_negative(info) else (),
        consume_multiple="list" in str(info.annotation),
    )
