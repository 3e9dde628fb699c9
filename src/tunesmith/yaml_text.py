"""The limits on YAML, for config files and data files alike. PyYAML's loaders have none."""

from collections.abc import Iterator
from typing import Any

import yaml

MAX_DEPTH = 100

FastLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class YamlTooLargeError(yaml.MarkedYAMLError):
    """The text is past the size limit once its aliases are written out."""


def bounded_events(text: str | bytes, max_size: int, value_size: int) -> Iterator[Any]:
    """Yield the parser's events, and raise before loading `text` could exhaust the memory.

    The size is counted in characters, with every alias written out and `value_size` added for each
    value. Past `max_size` this raises YamlTooLargeError, and past MAX_DEPTH MarkedYAMLError.
    """
    anchors: dict[str | None, tuple[int, int]] = {}  # the size and depth of each anchor's value
    unclosed: list[tuple[str | None, int]] = []  # each collection's anchor, and the total before it
    deepest = [0]  # of the values so far in each unclosed collection
    total = 0
    event: Any
    for event in yaml.parse(text, FastLoader):
        depth = 0
        if isinstance(event, yaml.ScalarEvent):
            size = value_size + len(event.value)
            anchors[event.anchor] = (size, 0)
            total += size
        elif isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (max_size, 0)  # an alias inside its own anchor is endless
            unclosed.append((event.anchor, total))
            deepest.append(0)
            total += value_size
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            depth = deepest.pop() + 1
            anchors[anchor] = (total - before, depth)
        elif isinstance(event, yaml.AliasEvent):
            size, depth = anchors.get(event.anchor, (0, 0))
            total += size
        deepest[-1] = max(deepest[-1], depth)
        if len(unclosed) + depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem="nested too deeply", problem_mark=event.start_mark)
        if total > max_size:
            raise YamlTooLargeError(problem="too large", problem_mark=event.start_mark)
        yield event
