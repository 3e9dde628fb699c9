"""`Options`, the base of every set of options, and the types that their fields share.

A field declares an option once: its name, type, default, limits and description give the flag, the
config file's key, the Python keyword, the help and the reference page.
"""

import difflib
import json
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo

from tunesmith.config.aliases import ACCUMULATION, Needless, Refused, aliases_for
from tunesmith.config.translating import accumulate, brief, translate
from tunesmith.errors import ConfigError

_MOST_UNKNOWN = 20
_SMALLEST, _LARGEST = 1e-37, 1e37  # just inside what fp32 can hold

OptionsT = TypeVar("OptionsT", bound="Options")


def as_text(value: object) -> object:
    """A path as its string. Any other value is left for pydantic to judge."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(value: object) -> object:
    """One name or path, or several, as a list of strings."""
    items = [value] if isinstance(value, str | os.PathLike) else value
    return [as_text(item) for item in items] if isinstance(items, list | tuple) else value


def as_words(value: object) -> object:
    """Names that were written as `a,b`, as `a b` or as a list, as a list of single names."""
    names = as_list(value)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return value
    return [word for name in names for word in name.replace(",", " ").split()]


def _as_json_object(value: object) -> str:
    fields = json.loads(value) if isinstance(value, str) else value
    if not isinstance(fields, Mapping):
        raise ValueError("it should be a JSON object")
    return json.dumps(dict(fields), default=str)


def _none_is_blank(names: list[str]) -> list[str]:
    if not all(name.strip() for name in names):
        raise ValueError("none of them may be blank")
    return names


JsonObject = Annotated[str, BeforeValidator(_as_json_object)]  # from its text, or a mapping
PathText = Annotated[str | None, BeforeValidator(as_text)]
Names = Annotated[list[str] | None, BeforeValidator(as_list)]
Texts = Annotated[Names, AfterValidator(_none_is_blank)]


class Options(BaseModel):
    """A set of options. `None` leaves one to tunesmith; a config file may spell that `auto`.

    A field may be a group of options. Users never see that nesting: every method here takes and
    gives the flat names of flags, keys and keywords.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        use_attribute_docstrings=True,
    )

    title: ClassVar[str] = "Other options"
    """The heading, in `--help` and the reference page, of the options that a class declares."""

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "") -> Self:
        """The checked `values`, which may use aliases. `where` names the file that held them."""
        known = cls.fields()
        with in_file(where):
            values = translate(values, known)
            if ACCUMULATION in values and ACCUMULATION in aliases_for(known):
                values = accumulate(values)
            if unknown := [name for name in values if name not in known]:
                raise _unknown(unknown, known)
            return cls._validated(values)

    @classmethod
    def fields(cls) -> dict[str, FieldInfo]:
        """Each option's declaration."""
        places = _places(cls)
        return {name: owner.model_fields[field] for name, (_, owner, field) in places.items()}

    @classmethod
    def title_of(cls, name: str) -> str:
        """The heading of an option, which is that of the class that first declared it."""
        _, owner, field = _places(cls)[name]
        classes = [base for base in owner.__mro__ if issubclass(base, Options)]
        return next(base.title for base in reversed(classes) if field in base.model_fields)

    def __getitem__(self, name: str) -> Any:
        group, _, field = _places(type(self))[name]
        return getattr(getattr(self, group) if group else self, field)

    def flat(self, exclude: Collection[str] = (), **dumping: bool) -> dict[str, Any]:
        """The options as plain values. `dumping` is for pydantic, as `exclude_none=True`."""
        values = self.model_dump(by_alias=True, **dumping)  # type: ignore[arg-type]
        groups = values.values() if _groups(type(self)) else [values]
        return {k: v for group in groups for k, v in group.items() if k not in exclude}

    def given(self) -> dict[str, Any]:
        """The options that were set, and not left at their defaults."""
        return self.flat(exclude_unset=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with these values, which are not checked."""
        updates: dict[str, Any] = {}
        for name, value in changes.items():
            group, _, field = _places(type(self))[name]
            if group:
                current = updates.get(group, getattr(self, group))
                updates[group] = current.model_copy(update={field: value})
            else:
                updates[field] = value
        return self.model_copy(update=updates)

    def select(self, kind: type[OptionsT]) -> OptionsT:
        """The part of these options that another, flat set of options has too."""
        names = kind.fields().keys() & self.fields().keys()
        values = {name: self[name] for name in names}
        given = {_places(kind)[name][2] for name in names & self.given().keys()}
        return kind.model_construct(given, **values)

    @classmethod
    def _validated(cls, values: Mapping[str, Any]) -> Self:
        known = cls.fields()
        nested: dict[str, Any] = {group: {} for group in _groups(cls)}
        for name, value in values.items():
            if value is None or (_is_auto(value) and takes_auto(name, known[name])):
                continue
            group, _, _ = _places(cls)[name]
            is_choice = isinstance(value, str) and _has_choices(known[name])
            holder = nested[group] if group else nested
            holder[name] = value.lower() if is_choice else value
        try:
            return cls.model_validate(nested)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][1 if _groups(cls) else 0])
            if first["type"] == "missing" and name not in values:
                raise ConfigError(f"{name} is missing.", "Restore that line.") from None
            reason = first["msg"].removeprefix("Value error, ").replace("Input", "it")
            raise ConfigError(
                f"{name} cannot be {brief(values[name])}: {reason}.",
                f"{name}: {description(known[name])}",
            ) from None

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_no_number(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[str(info.field_name)].annotation
        if value is True and kind in (int, float, int | None, float | None):
            raise ValueError("it should be a number")  # pydantic would take it for 1
        return value


class Group(Options):
    """One group of a run's settings. Training computes with its numbers, so they must fit fp32."""

    @field_validator("*")
    @classmethod
    def _fits_fp32(cls, value: object, info: ValidationInfo) -> object:
        largest = math.inf if info.field_name == "max_grad_norm" else _LARGEST  # as good as off
        for one in value if isinstance(value, list) else [value]:
            if isinstance(one, int | float) and one and not _SMALLEST <= abs(one) <= largest:
                size = "large" if abs(one) > 1 else "small"
                raise ValueError(f"it is too {size} to compute with")
        return value


@contextmanager
def in_file(where: str) -> Iterator[None]:
    """Puts a file's name, if there is one, in front of an error about its options."""
    try:
        yield
    except ConfigError as error:
        if not where:
            raise
        raise ConfigError(f"{where}: {error.problem}", error.remedy) from None


def description(field: FieldInfo) -> str:
    """An option's docstring, on one line."""
    return " ".join((field.description or "").split())


def misspelt(name: str, options: Collection[str]) -> str | None:
    """The option or alias that is one slip of the finger away from `name`, if there is one.

    Nothing further is offered, because unrelated options often share most of their letters:
    `min_length` and `max_length`.
    """
    from rapidfuzz.distance import OSA  # late, like every import that `--help` can do without

    aliases = aliases_for(options)
    usable = [other for other in aliases if not isinstance(aliases[other], Needless | Refused)]
    typed = name.lower().replace("-", "_")
    close = [other for other in (*options, *usable) if OSA.distance(typed, other) <= 1]
    return close[0] if close and len(typed) > 3 else None


def suggest(name: str, known: Iterable[str]) -> str:
    """A remedy for a name that is not among `known`: the nearest one, or else the whole list."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose among: {', '.join(names)}."


def takes_auto(name: str, field: FieldInfo) -> bool:
    """Whether `auto` stands for this option's default. To `ray` and `device` it is a value."""
    return field.default is None and name not in ("ray", "device")


@cache
def _groups(kind: type[Options]) -> dict[str, type[Options]]:
    """The fields that are groups, each with its class."""
    return {
        name: field.annotation
        for name, field in kind.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, Group)
    }


@cache
def _places(kind: type[Options]) -> dict[str, tuple[str, type[Options], str]]:
    """For each flat name: its group, or "" in a flat set, and the class and field that hold it."""
    return {
        field.alias or name: (group, owner, name)
        for group, owner in (_groups(kind) or {"": kind}).items()
        for name, field in owner.model_fields.items()
    }


def _unknown(names: list[str], known: Collection[str]) -> ConfigError:
    """One error for all of the unknown names, since another trainer's config may have many."""
    shown = names[:_MOST_UNKNOWN]
    more = f" and {len(names) - len(shown):,} more" if shown != names else ""
    problem = f"unknown option{'s' * (len(names) > 1)} {', '.join(map(brief, shown))}{more}."
    if meant := [repr(near) for name in shown if (near := misspelt(name, known))]:
        return ConfigError(problem, f"Did you mean {', '.join(meant)}?")
    return ConfigError(problem, "Leave out what the command's --help-all does not list.")


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def _has_choices(field: FieldInfo) -> bool:
    return Literal in map(get_origin, (field.annotation, *get_args(field.annotation)))
