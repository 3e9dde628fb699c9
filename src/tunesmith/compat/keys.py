"""Reading another tool's config key by key, and reporting each key that was not imported."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tunesmith.config.translating import brief
from tunesmith.errors import ConfigError

Values = dict[str, Any]

_OFF: tuple[object, ...] = (None, False, "", [], {}, "none")


@dataclass(frozen=True, slots=True)
class Section:
    """One mapping in a config file, with case-insensitive keys and a record of their use."""

    file: str
    path: str  # the dotted keys that lead here
    values: dict[Any, Any]
    # By path, for the whole file: why a key was dropped, or None if it was used.
    outcomes: dict[str, str | None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.values)

    def __contains__(self, name: str) -> bool:
        return self.peek(name) is not None

    def peek(self, name: str) -> Any:
        """The value of a key, or None, without marking the key as used."""
        return self.values.get(self._key(name))

    def take(self, name: str, kind: type = object, default: Any = None) -> Any:
        """The value of a key, or `default`, checked against the type `kind` and marked as used."""
        self.outcomes[self._path(name)] = None
        if (value := self.peek(name)) is None:
            return default
        try:
            if kind in (int, float) and not isinstance(value, bool) and kind(value) == float(value):
                return kind(value)  # YAML reads 1e-5 as text
            if kind not in (int, float) and isinstance(value, kind):
                return value
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.refusal(name, f"it should be of the type {kind.__name__}", "Correct that value.")

    def need(self, name: str, kind: type) -> Any:
        """The value of a required key, checked against the type `kind` and marked as used."""
        if (value := self.take(name, kind)) is None:
            raise ConfigError(f"{self.file}: {self._path(name)} is missing.", "Add it.")
        return value

    def drop(self, name: str, reason: str) -> None:
        """Mark a key as ignored, with the reason to show the user."""
        self.outcomes[self._path(name)] = reason

    def section(self, name: str) -> "Section":
        """The mapping under a key, which is empty if there is none."""
        value = self.peek(name)
        values = value if isinstance(value, dict) else {}
        return Section(self.file, self._path(name), values, self.outcomes)

    def sections(self, name: str) -> list["Section"]:
        """The mappings in the list under a key. A single mapping counts as a list of one."""
        if not isinstance(items := self.peek(name), list):
            return [section] if (section := self.section(name)) else []
        places = ((f"{self._path(name)}[{n}]", item) for n, item in enumerate(items))
        return [Section(self.file, at, x, self.outcomes) for at, x in places if isinstance(x, dict)]

    def pass_over_idle_keys(self, but: Container[str] = ()) -> None:
        """Mark the keys that are empty or off as used, since they ask for nothing."""
        for name, value in self.values.items():
            if value in _OFF and name not in but:
                self.outcomes.setdefault(_joined(self.path, name), None)

    def refusal(self, name: str, why: str, remedy: str) -> ConfigError:
        """The error to raise for a key whose value cannot be imported."""
        value = brief(self.peek(name))
        return ConfigError(f"{self.file}: {self._path(name)} cannot be {value}: {why}.", remedy)

    def left(self) -> Iterator[tuple[str, str | None]]:
        """Yield the path of each unused key, with the reason if it was dropped explicitly."""
        for path, reason in self.outcomes.items():  # a default may be what cannot be honoured
            if reason and not self.path and path.isidentifier() and path not in self.values:
                yield path, reason
        stack: list[tuple[str, Any]] = [(self.path, self.values)]
        while stack:
            path, value = stack.pop()
            if path in self.outcomes:
                if reason := self.outcomes[path]:
                    yield path, reason
            elif isinstance(value, dict) and value:
                stack += [(_joined(path, key), item) for key, item in reversed(value.items())]
            elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
                stack += [(f"{path}[{n}]", item) for n, item in reversed([*enumerate(value)])]
            else:
                yield path, None

    def _key(self, name: str) -> Any:
        return next((key for key in self.values if str(key).strip().lower() == name.lower()), name)

    def _path(self, name: str) -> str:
        return _joined(self.path, self._key(name))


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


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
    """The options that a config stands for. Those that are None keep tunesmith's defaults."""

    values: Values
    dropped: list[Dropped]
    missing: list[str]


class Changes(str):
    """The reason for dropping a key that changes how the model learns its data."""


class Stops(Changes):
    """The reason why a key cannot be honoured that decides the rows, the tokens or the loss."""


_UNKNOWN = Stops("tunesmith has no such setting")


def dropped(file: str, key: str, reason: str) -> Dropped:
    """A dropped key. The class of `reason` says if it changes the result or stops the import."""
    return Dropped(file, key, str(reason), isinstance(reason, Changes), isinstance(reason, Stops))


def dropped_from(file: Section, reasons: Mapping[str, str]) -> list[Dropped]:
    """The unused keys that are set. The first of `reasons` that matches a key's name explains it.

    A dataset's key goes by its own name. A key that nothing explains stops the import.
    """
    file.pass_over_idle_keys()
    found = []
    for key, own in file.left():
        name = re.split(r"[.\[]", key.partition("].")[2] if "datasets[" in key else key)[0]
        usual = (why for pattern, why in reasons.items() if re.fullmatch(pattern, name))
        found.append(dropped(file.file, key, own or next(usual, _UNKNOWN)))
    return found
