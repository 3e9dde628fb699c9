"""A foreign config whose keys are taken one by one, so that what is left can be listed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tunesmith.config.parsing import brief
from tunesmith.errors import ConfigError

_MOST_KEYS, _MOST_DEPTH = 10_000, 30


@dataclass(frozen=True, slots=True)
class Section:
    """A mapping in a file. Names are matched whatever their letter case."""

    file: str
    path: str
    values: dict[Any, Any]
    fates: dict[str, str | None] = field(default_factory=dict)  # a reason, or None if it was used

    def __bool__(self) -> bool:
        return bool(self.values)

    def __contains__(self, name: str) -> bool:
        return self.peek(name) is not None

    def peek(self, name: str) -> Any:
        return self.values.get(self._key(name))

    def take(self, name: str, kind: type = object, default: Any = None) -> Any:
        self.fates[self._path(name)] = None
        if (value := self.peek(name)) is None:
            return default
        try:
            if kind in (int, float) and not isinstance(value, bool) and kind(value) == float(value):
                return kind(value)  # YAML reads 1e-5 as text
            if kind not in (int, float) and isinstance(value, kind):
                return value
        except (TypeError, ValueError, OverflowError):
            pass
        raise self.refusal(name, f"it should be of the type {kind.__name__}", "Mend that value.")

    def need(self, name: str, kind: type) -> Any:
        if (value := self.take(name, kind)) is None:
            raise ConfigError(f"{self.file}: {self._path(name)} is missing.", "Add it.")
        return value

    def drop(self, name: str, reason: str) -> None:
        self.fates[self._path(name)] = reason

    def section(self, name: str) -> "Section":
        value = self.peek(name)
        return Section(
            self.file, self._path(name), value if isinstance(value, dict) else {}, self.fates
        )

    def sections(self, name: str) -> list["Section"]:
        """The items of a list, or a lone mapping."""
        if not isinstance(items := self.peek(name), list):
            return [section] if (section := self.section(name)) else []
        places = ((f"{self._path(name)}[{n}]", item) for n, item in enumerate(items))
        return [Section(self.file, at, x, self.fates) for at, x in places if isinstance(x, dict)]

    def refusal(self, name: str, why: str, remedy: str) -> ConfigError:
        value = brief(self.peek(name))
        return ConfigError(f"{self.file}: {self._path(name)} cannot be {value}: {why}.", remedy)

    def left(self) -> Iterator[tuple[str, str | None]]:
        """Each key that was not used, with the reason if one was given."""
        waiting: list[tuple[str, Any, int]] = [(self.path, self.values, 0)]
        for _ in range(_MOST_KEYS):
            if not waiting:
                return
            path, value, depth = waiting.pop()
            if path in self.fates:
                if reason := self.fates[path]:
                    yield path, reason
            elif depth > _MOST_DEPTH:
                break
            elif isinstance(value, dict) and value:
                waiting += [(_joined(path, k), v, depth + 1) for k, v in reversed(value.items())]
            elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
                waiting += [
                    (f"{path}[{n}]", v, depth + 1) for n, v in reversed([*enumerate(value)])
                ]
            else:
                yield path, None
        raise ConfigError(
            f"{self.file}: over {_MOST_KEYS:,} keys or {_MOST_DEPTH} levels.", "Check its aliases."
        )

    def _key(self, name: str) -> Any:
        return next((key for key in self.values if str(key).strip().lower() == name.lower()), name)

    def _path(self, name: str) -> str:
        return _joined(self.path, self._key(name))


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)
