"""What comes of another tool's config: our options, and each key that is not among them."""

import re
from collections.abc import Mapping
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


@dataclass(frozen=True, slots=True)
class Conversion:
    """Options, of which those that are None are left open."""

    values: Values
    dropped: list[Dropped]
    missing: list[str]


class Changes(str):
    """The reason for dropping a key that changes the result."""


_UNKNOWN = Changes("tunesmith has no such setting")


def dropped_from(file: Section, reasons: Mapping[str, str]) -> list[Dropped]:
    """Each unused key that asks for something. The first pattern that is its name gives the reason.

    A key that nothing explains is taken to change the result.
    """
    for name, value in file.values.items():
        if value in _OFF:
            file.outcomes.setdefault(str(name), None)
    dropped = []
    for key, own in file.left():
        name = re.split(r"[.\[]", key)[0]
        usual = (why for pattern, why in reasons.items() if re.fullmatch(pattern, name))
        reason = own or next(usual, _UNKNOWN)
        dropped.append(Dropped(file.file, key, str(reason), isinstance(reason, Changes)))
    return dropped
