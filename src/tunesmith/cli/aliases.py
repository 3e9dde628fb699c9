"""Takes other trainers' flags off a command line, so that the parser and `--help` need none."""

import os
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from cyclopts import App, Argument

from tunesmith.cli.flags import OPTIONS
from tunesmith.config.aliases import (
    ALIASES,
    VALUE_ALIASES,
    Alias,
    Needless,
    Refused,
    Same,
    Switch,
    aliases_for,
)
from tunesmith.config.base import misspelt
from tunesmith.errors import ConfigError
from tunesmith.shell import as_flag

# With a config file these need no MODEL or DATA in place, so either may come as a flag.
_TAKE_NAMED_ARGUMENTS = ("train", "plan")
_ARGUMENTS = ("model", "data")


def take_aliases(app: App, words: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The words that are left for the parser, and the aliases among them, as keywords."""
    if not words or words[0] not in OPTIONS or {"--help", "-h"} & set(words):
        return words, {}
    command, *queue = words
    arguments = app[command].assemble_argument_collection(default_parameter=app.default_parameter)
    own = {
        name.removeprefix("--").replace("-", "_"): argument
        for argument in arguments
        for name in argument.names
        if argument.parse and name.startswith("--")
    }
    named = _ARGUMENTS if command in _TAKE_NAMED_ARGUMENTS else ()
    aliases = aliases_for({*own, *named}) | {name: Same(name) for name in named}
    left, taken = [command], dict[str, Any]()
    while queue and queue[0] != "--":
        flag, equals, attached = (word := queue.pop(0)).partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        following = [attached] if equals else list(takewhile(_is_value, queue))
        alias, used = aliases.get(name), 0
        if not flag.startswith("--") or flag == "--version":
            left.append(word)
        elif name in own:
            first = following[0] if following else ""
            if first.lower() in VALUE_ALIASES.get(name, ()):
                taken[name], used = first, 1
            elif _is_switch(own[name]) and _is_truth_value(first) and _is_spare(first, command):
                left, used = [*left, f"{flag}={first}"], 1
            else:
                left.append(word)
        elif alias is None:
            raise _unknown(flag, name, command, own)
        elif alias == Same("output"):  # some commands require it, so the parser has to see it
            left.append(f"--output{equals}{attached}")
        else:
            value, used = _value(flag, alias, following, own, is_attached=bool(equals))
            if taken.setdefault(name, value) != value:
                raise ConfigError(f"{flag} is given twice.", "Leave one out.")
        del queue[: 0 if equals else used]
    if twice := {as_flag(name) for name in taken} & {word.partition("=")[0] for word in left}:
        raise ConfigError(f"{min(twice)} is given twice.", "Leave one out.")
    return left + queue, taken


def _value(
    flag: str, alias: Alias, following: list[str], own: Mapping[str, Argument], is_attached: bool
) -> tuple[Any, int]:
    """An alias's value, and how many of the following words it takes."""
    option = own.get(alias.option or "") if isinstance(alias, Same) else None
    is_switch = (
        isinstance(alias, Switch)
        or (isinstance(alias, Needless) and alias.is_switch)
        or (option is not None and _is_switch(option))
    )
    if is_switch and not (is_attached or (following and _is_truth_value(following[0]))):
        return True, 0
    if not following:
        if isinstance(alias, Refused):
            return True, 0
        raise ConfigError(f"{flag} needs a value.", f"Write it as `{flag} VALUE`.")
    if alias == Same("data") or (option is not None and option.parameter.consume_multiple):
        return following, len(following)
    return following[0], 1


def _unknown(flag: str, name: str, command: str, own: Mapping[str, Argument]) -> ConfigError:
    remedy = f"See `tunesmith {command} --help-all`."
    alias = ALIASES.get(name)
    if (alias.option if isinstance(alias, Same) else name) in (*_ARGUMENTS, "prompt"):
        remedy = f"Give it as an argument, with no flag. {remedy}"
    elif not alias and (meant := misspelt(name, own)):
        remedy = f"Did you mean {as_flag(meant)}?"
    return ConfigError(f"Unknown option: {flag}.", remedy)


def _is_switch(argument: Argument) -> bool:
    return argument.resolved_hint is bool  # `is_flag` is false of `bool | None`


def _is_value(word: str) -> bool:
    return not word.startswith("-") or word[1:2].isdigit()


def _is_truth_value(word: str) -> bool:
    return word.lower() in ("true", "false")


def _is_spare(word: str, command: str) -> bool:
    """Whether a word after one of our own switches cannot be a prompt or a path."""
    return command != "generate" and not os.path.exists(word)  # noqa: PTH110 (never raises)
