"""Turning aliases into the options that they stand for."""

import logging
import reprlib
from collections.abc import Container, Mapping
from typing import Any, TypeVar

from pydantic import PositiveInt, TypeAdapter, ValidationError

from tunesmith.config.aliases import (
    ACCUMULATION,
    VALUE_ALIASES,
    Needless,
    Refused,
    Same,
    Switch,
    aliases_for,
)
from tunesmith.errors import ConfigError

log = logging.getLogger(__name__)

T = TypeVar("T")

_BETAS = {"adam_beta1": 0.9, "adam_beta2": 0.999}  # transformers' defaults


def translate(
    values: Mapping[str, Any], options: Container[str], beneath: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`values` under the names in `options`. Unknown names are kept, for the caller to report.

    `beneath` is the config file that `values` will override: a switch that is off undoes its own
    value there, and no other. `gradient_accumulation_steps` is kept for `accumulate`, since the
    batch size that it multiplies may come from either.
    """
    aliases = aliases_for(options)
    given = {name: v for name, v in values.items() if v is not None or name not in aliases}
    chosen, switched_off = _Choices(given), set()
    for name, value in given.items():
        match aliases.get(name):
            case Same(option):
                if name == "warmup_ratio" and _checked(float, name, value) >= 1:
                    raise ConfigError(f"{name} must be below 1.", "For steps, use warmup_steps.")
                chosen.set_all(name, _meant(option, value))
            case Switch(option, on):
                if _word(value) == "auto":  # as Axolotl's `bf16: auto`
                    chosen.set_all(name, {option: None})
                elif _checked(bool, name, value):
                    chosen.set_all(name, {option: on})
                else:
                    switched_off.add(name)
            case Needless(notice=notice):
                log.info(f"{name} is not needed. {notice}")
            case Refused(remedy=remedy, harmless=harmless):
                if _word(value) not in harmless:
                    raise ConfigError(f"tunesmith has no option {name}.", remedy)
            case _ if name in _BETAS and name in aliases:
                chosen.set_all(name, {"betas": [given.get(*beta) for beta in _BETAS.items()]})
            case _:
                chosen.set_all(name, _meant(name, value) if name in options else {name: value})
    for name, alias in aliases.items():
        if name in switched_off and isinstance(alias, Switch):
            chosen.switch_off(name, alias, beneath or {})
    return chosen.values


def accumulate(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` with `gradient_accumulation_steps` multiplied into the batch size."""
    rest = {name: value for name, value in values.items() if name != ACCUMULATION}
    if (steps := _checked(PositiveInt, ACCUMULATION, values[ACCUMULATION])) == 1:
        return rest
    if rest.get("per_device_batch_size") in (None, "auto"):
        # Tools disagree on whether `batch_size` is before or after accumulation.
        raise ConfigError(
            f"{ACCUMULATION} needs per_device_train_batch_size, which it multiplies.",
            "Or leave it out, and give --batch-size: the examples in a whole optimizer step, over "
            "all devices. Gradient accumulation is automatic, so a large batch needs no more "
            "memory.",
        )
    each = _checked(PositiveInt, "per_device_batch_size", rest["per_device_batch_size"])
    log.info(f"A step takes {each} x {steps} = {each * steps} examples on each device.")
    return rest | {"per_device_batch_size": each * steps}


def brief(value: object) -> str:
    """A `repr` of bounded length, for a message."""
    shortener = reprlib.Repr()
    shortener.maxstring = 80
    return shortener.repr(value)


class _Choices:
    """Options' values, with the name that set each, so that two names cannot disagree."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = {}
        self._given = given
        self._set_by: dict[str, str] = {}

    def set_all(self, name: str, meant: Mapping[str, Any]) -> None:
        for option, value in meant.items():
            earlier = self.values.get(option)
            if earlier is None:
                self.values[option], self._set_by[option] = value, name
            elif value is not None and _comparable(earlier) != _comparable(value):
                raise self._conflict(option, name)

    def switch_off(self, name: str, switch: Switch, beneath: Mapping[str, Any]) -> None:
        option = switch.option
        current = self.values.get(option, beneath.get(option))
        is_on = _comparable(current) == _comparable(switch.on)
        if option in self._set_by and current is not None:
            # TRL's two switches for masking are for different data, so one may well be off.
            if is_on and not name.endswith("_only_loss"):
                raise self._conflict(option, name)
        elif is_on or current in (None, "auto"):
            self.values[option] = switch.off

    def _conflict(self, option: str, name: str) -> ConfigError:
        both = (f"{one} is {brief(self._given[one])}" for one in (self._set_by[option], name))
        return ConfigError(f"{' and '.join(both)}, but both set {option}.", "Leave one out.")


def _meant(option: str, value: object) -> Mapping[str, Any]:
    """The options that this value of an option stands for."""
    if option == "objective" and isinstance(value, str) and ".py:" in value:
        return {"custom_objective": value}
    return VALUE_ALIASES.get(option, {}).get(_word(value), {option: value})


def _word(value: object) -> str:
    """A value as the tables spell it: `torch.bfloat16` is `bfloat16`, and `["none"]` is `none`."""
    if isinstance(value, list | tuple | Mapping):
        return ",".join(map(_word, value)) or "none"
    return str(value).lower().removeprefix("torch.")


def _comparable(value: object) -> object:
    """A form in which a flag's text equals the number, truth value or list that it spells."""
    try:
        return float(str(value))
    except ValueError:
        return _word(value) if isinstance(value, bool | list | tuple) else _folded(str(value))


def _folded(text: str) -> str:
    return text.lower() if text.lower() in ("true", "false") else text


def _checked(kind: type[T], name: str, value: object) -> T:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].replace("Input", "it")
        raise ConfigError(f"{name} cannot be {brief(value)}: {reason}.", "Correct it.") from None
