"""What comes of another tool's config: our options, and each key that is not among them."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from tunesmith.compat.keys import Section

Values = dict[str, Any]

_OFF: tuple[object, ...] = (None, False, "", [], {}, "none")


@dataclass(frozen=True, slots=True)
class Dropped:
    """A key of the other tool's config that was not imported, and why."""

    file: str
    key: str
    reason: str
    changes_result: bool = False  # whether the run will differ for want of it, or may
    stops_import: bool = False  # whether the model would learn something else, or may


@dataclass(frozen=True, slots=True)
class Conversion:
    """Options, of which those that are None are left open."""

    values: Values
    dropped: list[Dropped]
    missing: list[str]


class Changes(str):
    """The reason for dropping a key that changes how the model learns its data."""


class Stops(Changes):
    """The reason why a key cannot be honoured that decides the rows, the tokens or the loss."""


_UNKNOWN = Stops("tunesmith has no such setting")


def dropped(file: str, key: str, reason: str) -> Dropped:
    """A dropped key, as grave as the class of its reason says."""
    return Dropped(file, key, str(reason), isinstance(reason, Changes), isinstance(reason, Stops))


def pass_over_idle_keys(section: Section, but: Container[str] = ()) -> None:
    """Mark the keys that are empty or off as used, since they ask for nothing."""
    for name, value in section.values.items():
        if value in _OFF and name not in but and not section.is_marked(str(name)):
            section.take(str(name))


def dropped_from(file: Section, reasons: Mapping[str, str]) -> list[Dropped]:
    """Each unused key that asks for something. The first pattern that is its name gives the reason.

    A dataset's key goes by its own name. A key that nothing explains stops the import.
    """
    pass_over_idle_keys(file)
    found = []
    for key, own in file.left():
        name = re.split(r"[.\[]", key.partition("].")[2] if "datasets[" in key else key)[0]
        usual = (why for pattern, why in reasons.items() if re.fullmatch(pattern, name))
        found.append(dropped(file.file, key, own or next(usual, _UNKNOWN)))
    return found
