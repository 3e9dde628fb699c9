"""Converting Model Zoo's schedulers into options with the same learning rate at every step."""

from itertools import pairwise
from typing import Any

from tunesmith.compat.keys import Section
from tunesmith.errors import ConfigError

_CURVES = {"constant": "constant", "linear": "linear", "cosinedecay": "cosine"}
_REMEDY = (
    "Use ConstantLR, LinearLR, CosineDecayLR or SequentialLR, or remove it and set `schedule`."
)


def schedule_of(init: Section, steps: int | None) -> dict[str, Any]:
    """The learning-rate options for a trainer's `schedulers`: a named schedule, or `phases`."""
    rates = [one for one in init.sections("schedulers") if not _name(one).endswith("wd")]
    if not rates:
        return {}
    if len(rates) > 1:
        raise init.refusal("schedulers", "all weights share one learning rate", _REMEDY)
    phases = _phases(rates[0])
    first = phases[0]
    if len(phases) > 1 or first["start"] < first["end"] or not first["start"]:
        return {"phases": phases}
    if first["curve"] != "constant" and first["steps"] != steps:
        return {"phases": phases}
    simple = {"learning_rate": first["start"], "schedule": first["curve"], "warmup": 0}
    return simple | ({} if first["curve"] == "constant" else {"final_learning_rate": first["end"]})


def _name(entry: Section) -> str:
    return str(next(iter(entry.values), "")).strip().lower()


def _phases(
    entry: Section, length: int | None = None, is_last: bool = True
) -> list[dict[str, Any]]:
    """One scheduler as a list of phases. `length` is its steps up to the next milestone, if any."""
    name = _name(entry)
    kind, values = name.removesuffix("lr"), entry.section(name)
    if kind == "sequential" and length is None and is_last:
        inner, milestones = values.sections("schedulers"), values.take("milestones", list)
        bounds = [0, *(milestones or ())]
        is_increasing = all(isinstance(bound, int) for bound in bounds) and bounds == sorted(
            {*bounds}
        )
        if not inner or (milestones and not (is_increasing and len(bounds) == len(inner))):
            raise values.refusal(
                "milestones",
                "there must be one between each pair of schedulers, in increasing order",
                _REMEDY,
            )
        lengths = [*(high - low for low, high in pairwise(bounds)), *[None] * len(inner)]
        found = (_phases(one, lengths[n], one is inner[-1]) for n, one in enumerate(inner))
        return [phase for phases in found for phase in phases]
    if kind not in _CURVES or values.take("cycle"):
        raise ConfigError(f"{entry.file}: {values.path} has no counterpart.", _REMEDY)
    if kind == "constant":
        rate, own = values.need("learning_rate", float), values.take("total_iters", int)
        steps = length or own or (1 if is_last else values.need("total_iters", int))
        return [{"curve": "constant", "steps": steps, "start": rate, "end": rate}]
    start, end = (values.need(f"{which}_learning_rate", float) for which in ("initial", "end"))
    steps = values.need("total_iters", int)
    if length and length < steps:
        if kind != "linear":
            raise values.refusal("total_iters", "a milestone cuts this curve short", _REMEDY)
        end, steps = start + (end - start) * length / steps, length
    phases = [{"curve": _CURVES[kind], "steps": steps, "start": start, "end": end}]
    if length and length > steps:
        phases.append({"curve": "constant", "steps": length - steps, "start": end, "end": end})
    return phases
