"""Checking options, with errors that name the nearest right one."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from tunesmith.errors import ConfigError


class Options(BaseModel):
    """`None` means that tunesmith chooses; a config file may also spell that `auto`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], where: str = "") -> Self:
        """Check `values`, which came from the file `where` if one is named."""
        where = f"{where}: " if where else ""
        known = cls.model_fields
        for name in values:
            if name not in known:
                raise ConfigError(f"{where}unknown option {name!r}.", suggest(name, known))
        chosen = {
            name: value.lower() if isinstance(value, str) and _is_a_choice(known[name]) else value
            for name, value in values.items()
            if not (value is None or (value == "auto" and takes_auto(name, known[name])))
        }
        try:
            return cls.model_validate(chosen)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            if first["type"] == "missing":
                raise ConfigError(f"{where}{name} is missing.", "Restore that line.") from None
            reason = first["msg"].removeprefix("Value error, ").replace("Input", "it")
            raise ConfigError(
                f"{where}{name} cannot be {brief(values[name])}: {reason}.",
                f"{name}: {known[name].description}",
            ) from None


def suggest(name: str, known: Iterable[str]) -> str:
    """A remedy for a misspelt name."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose among: {', '.join(names)}."


def brief(value: object) -> str:
    """Bounded, so that a YAML alias bomb is never spelled out."""
    return reprlib.repr(value)


def takes_auto(name: str, field: FieldInfo) -> bool:
    """Whether `auto` stands for this option's default. To `ray` and `device` it is a value."""
    return field.default is None and name not in ("ray", "device")


def _is_a_choice(field: FieldInfo) -> bool:
    return Literal in map(get_origin, (field.annotation, *get_args(field.annotation)))
