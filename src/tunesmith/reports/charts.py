"""A run's curves: the points and ticks of each chart, ready for SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tunesmith.runs.metrics import Row

WIDTH, HEIGHT = 520, 170
_MAX_POINTS = 260  # longer curves are averaged in bins
_OF_OBJECTIVES = {
    "reward": "Reward",
    "flat_groups": "Share of groups with equal rewards",
    "reply_tokens": "Tokens in a reply",
    "preference_accuracy": "Preference accuracy",
    "margin": "Reward margin",
}
_CURVES = {
    "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_second": "Tokens a second",
}

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True, slots=True)
class Chart:
    """A line chart laid out in pixels, with the ticks of both axes."""

    title: str
    lines: dict[str, Points]  # in pixels
    across: list[tuple[float, str]]  # the x axis: each tick's position and label
    up: list[tuple[float, str]]  # the same for the y axis


def of_run(rows: Sequence[Row], steps: int) -> list[Chart]:
    """A chart of each figure that these rows of `metrics.jsonl` have."""

    def points(key: str) -> Points:
        return [(r["step"] or 0, value) for r in rows if (value := r.get(key)) is not None]

    sets = dict.fromkeys(key for row in rows for key in row if key.startswith("eval_loss/"))
    held_out = {key.partition("/")[2]: points(key) for key in sets}
    exact = [(step, 100 * share) for step, share in points("eval_exact_match")]
    series: dict[str, dict[str, Points]] = {
        **{
            title: {"in training": points(key), "held out": points(f"eval_{key}")}
            for key, title in _OF_OBJECTIVES.items()
        },
        "Loss": {"in training": points("loss"), **(held_out or {"held out": points("eval_loss")})},
        "Held-out rows exactly right, in percent,": {"": exact},
        **{title: {"": points(key)} for key, title in _CURVES.items()},
    }
    return [found for title, lines in series.items() if (found := chart(title, lines, steps))]


def chart(title: str, series: Mapping[str, Points], steps: int) -> Chart | None:
    """Lay out named series of (step, value) over `steps` steps, or return None if all are empty."""
    series = {name: _downsampled(points) for name, points in series.items() if points}
    if not (values := [value for points in series.values() for _, value in points]):
        return None
    ticks = _ticks(min(values), max(values))
    low, span = ticks[0], ticks[-1] - ticks[0]

    def to_pixels(step: float, value: float) -> tuple[float, float]:
        return round(WIDTH * step / steps, 1), round(HEIGHT * (1 - (value - low) / span), 1)

    whole = [step for step in _ticks(0, steps) if step <= steps and step == int(step)]
    return Chart(
        title,
        {name: [to_pixels(*point) for point in points] for name, points in series.items()},
        [(to_pixels(step, low)[0], f"{step:,.0f}") for step in whole],
        [
            (to_pixels(0, tick)[1], f"{tick:,.0f}" if span >= 1000 else f"{tick:.4g}")
            for tick in ticks
        ],
    )


def _downsampled(points: Points) -> Points:
    bins = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
    return [(float(step), float(value)) for step, value in (s.mean(0) for s in bins)]


def _ticks(low: float, high: float) -> list[float]:
    """Evenly spaced round values, from at or below `low` to at or above `high`."""
    if high - low <= 1e-3 * abs(high):
        low, high = low - 0.1 * abs(low), high + (0.1 * abs(high) or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * size for size in (1, 2, 5, 10) if (high - low) / (unit * size) <= 5.001)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
