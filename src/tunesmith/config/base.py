"""The base of the options models: checks values, and words what is wrong with them."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from tunesmith.config.aliases import ACCUMULATION, Needless, Refused, aliases_for
from tunesmith.config.translating import accumulate, brief, translate
from tunesmith.errors import ConfigError

__all__ = ["Options", "brief", "in_file", "misspelt", "suggest", "takes_auto"]

_MOST_UNKNOWN = 20


class Options(BaseModel):
    """A set of options. `None` leaves one to tunesmith; a config file may spell that `auto`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[str(info.field_name)].annotation
        if value is True and kind in (int, float, int | None, float | None):
            raise ValueError("it should be a number")  # pydantic would take it for 1
        return value

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "") -> Self:
        """The checked `values`, which may use aliases. `where` names the file that held them."""
        with in_file(where):
            values = translate(values, cls.model_fields)
            if ACCUMULATION in values and ACCUMULATION in aliases_for(cls.model_fields):
                values = accumulate(values)
            return cls._validated(values)

    @classmethod
    def _validated(cls, values: Mapping[str, Any]) -> Self:
        known = cls.model_fields
        if unknown := [name for name in values if name not in known]:
            raise _unknown(unknown, known)
        chosen = {
            name: value.lower() if isinstance(value, str) and _is_a_choice(known[name]) else value
            for name, value in values.items()
            if not (value is None or (_is_auto(value) and takes_auto(name, known[name])))
        }
        try:
            return cls.model_validate(chosen)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            if first["type"] == "missing" and name not in values:
                raise ConfigError(f"{name} is missing.", "Restore that line.") from None
            reason = first["msg"].removeprefix("Value error, ").replace("Input", "it")
            raise ConfigError(
                f"{name} cannot be {brief(values[name])}: {reason}.",
                f"{name}: {known[name].description}",
            ) from None


@contextmanager
def in_file(where: str) -> Iterator[None]:
    """Puts a file's name, if there is one, in front of an error about its options."""
    try:
        yield
    except ConfigError as error:
        if not where:
            raise
        raise ConfigError(f"{where}: {error.problem}", error.remedy) from None


def misspelt(name: str, options: Collection[str]) -> str | None:
    """The option or alias that `name` is a slip of the keyboard for, if there is one.

    Every word has to be close. Whole names are not compared, because unrelated options often share
    most of their letters: `save_steps` and `max_steps`, `min_length` and `max_length`.
    """
    aliases = [
        other
        for other, alias in aliases_for(options).items()
        if not isinstance(alias, Needless | Refused)
    ]
    close = [other for other in (*options, *aliases) if _is_slip(name.lower(), other)]
    return max(close, key=lambda other: _likeness(name, other), default=None)


def suggest(name: str, known: Iterable[str]) -> str:
    """A remedy for a name that is not among `known`: the nearest one, or else the whole list."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose among: {', '.join(names)}."


def takes_auto(name: str, field: FieldInfo) -> bool:
    """Whether `auto` stands for this option's default. To `ray` and `device` it is a value."""
    return field.default is None and name not in ("ray", "device")


def _unknown(names: list[str], known: Collection[str]) -> ConfigError:
    """One error for all of the unknown names, since another trainer's config may have many."""
    shown = names[:_MOST_UNKNOWN]
    more = f" and {len(names) - len(shown):,} more" if shown != names else ""
    problem = f"unknown option{'s' * (len(names) > 1)} {', '.join(map(brief, shown))}{more}."
    if meant := [repr(near) for name in shown if (near := misspelt(name, known))]:
        return ConfigError(problem, f"Did you mean {', '.join(meant)}?")
    return ConfigError(problem, "Leave out what the command's --help does not list.")


def _is_slip(typed: str, name: str) -> bool:
    ours, theirs = name.split("_"), typed.replace("-", "_").split("_")
    if len(ours) != len(theirs):
        return "".join(ours) == "".join(theirs)
    return all(
        a[:1] == b[:1] and abs(len(a) - len(b)) <= 1 and _likeness(a, b) >= 0.75
        for a, b in zip(ours, theirs, strict=True)
    )


def _likeness(a: str, b: str) -> float:
    return difflib.SequenceMatcher(None, a, b).ratio()


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _is_a_choice(field: FieldInfo) -> bool:
    return Literal in map(get_origin, (field.annotation, *get_args(field.annotation)))
