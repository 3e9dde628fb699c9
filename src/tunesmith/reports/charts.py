"""A run's curves as line charts: the points and ticks of each, laid out for SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 520, 170
_MAX_POINTS = 260  # a longer curve is averaged in bins
_TITLES = {
    "reward": "Reward",
    "flat_groups": "Share of prompts whose replies all got the same reward",
    "reply_tokens": "Tokens in a reply",
    "preference_accuracy": "Preference accuracy",
    "margin": "Reward margin",
    "loss": "Loss",
    "exact_match": "Share of rows that are exactly right",
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens per second",
}
"""The figures of `metrics.jsonl` that get a chart, each with its `eval_` form, if there is one."""

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True, slots=True)
class Chart:
    """A line chart, in pixels. A tick is a position and a label."""

    title: str
    lines: dict[str, Points]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    width: int = WIDTH
    height: int = HEIGHT


def of_run(rows: Sequence[Mapping[str, float | None]], steps: int) -> list[Chart]:
    """A chart of each figure that these rows of `metrics.jsonl` have."""

    def points(key: str) -> Points:
        return [(row["step"] or 0, value) for row in rows if (value := row.get(key)) is not None]

    keys, charts = dict.fromkeys(key for row in rows for key in row), []
    for name, title in _TITLES.items():
        sets = {k.partition("/")[2]: points(k) for k in keys if k.startswith(f"eval_{name}/")}
        lines = {"in training": points(name)} | (sets or {"held out": points(f"eval_{name}")})
        if any(lines.values()):
            charts.append(chart(title, lines, steps))
    return charts


def chart(title: str, series: Mapping[str, Points], steps: int) -> Chart:
    """Lay out named series of (step, value) over `steps` steps."""
    series = {name: _downsampled(points) for name, points in series.items() if points}
    values = [value for points in series.values() for _, value in points]
    ticks = _ticks(min(values), max(values))
    low, span = ticks[0], ticks[-1] - ticks[0]

    def x(step: float) -> float:
        return round(WIDTH * step / steps, 1)

    def y(value: float) -> float:
        return round(HEIGHT * (1 - (value - low) / span), 1)

    lines: dict[str, Points] = {}
    for name, points in series.items():
        lines[name] = [(x(step), y(value)) for step, value in points]
    whole_steps = [step for step in _ticks(0, steps) if step <= steps and step == int(step)]
    x_ticks = [(x(step), f"{step:,.0f}") for step in whole_steps]
    y_ticks = [(y(tick), format(tick, ",.0f" if span >= 1000 else ".4g")) for tick in ticks]
    return Chart(title, lines, x_ticks, y_ticks)


def _downsampled(points: Points) -> Points:
    bins = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
    return [tuple(one.mean(0).tolist()) for one in bins]


def _ticks(low: float, high: float) -> list[float]:
    """Evenly spaced round values, from at or below `low` to at or above `high`."""
    if high - low <= 1e-3 * abs(high):
        low, high = low - 0.1 * abs(low), high + (0.1 * abs(high) or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * size for size in (1, 2, 5, 10) if (high - low) / (unit * size) <= 5.001)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
