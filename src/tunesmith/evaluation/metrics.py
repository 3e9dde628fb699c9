"""Task metrics: scoring replies against the answers in the data."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from tunesmith.data import replies
from tunesmith.data.replies import CallSyntax, as_label, words_of
from tunesmith.evaluation import mathematics, statistics
from tunesmith.evaluation.statistics import Interval

_CONFUSIONS, _FIELDS = 5, 20  # that are reported
_F1_RESAMPLES = 400

TITLES = {
    "exact_match": "Accuracy",
    "macro_f1": "Macro F1",
    "json_valid": "Valid JSON",
    "field_f1": "Field F1",
    "tool_name": "Right tool",
    "tool_call": "Right tool and arguments",
    "final_number": "Final number",
    "fact_recall": "Recall of the answers' terms",
    "edit_similarity": "Edit similarity",
    "recall": "Recall",
    "preference_accuracy": "Preference accuracy",
    "likelihood_accuracy": "Chosen answer is likelier",
}
"""What the terminal and the pages call each built-in metric. All of these run from 0 to 1."""


class Row(NamedTuple):
    """A prompt, the answer that the data gives, and a model's reply."""

    prompt: str
    answer: str
    reply: str
    stopped: bool = True

    @property
    def said(self) -> str:
        """The reply without its reasoning. One that was cut off has given no answer."""
        return replies.final_part(self.reply) if self.stopped else ""


RowMetric = Callable[[Row], float]


@dataclass(frozen=True, slots=True)
class Metric:
    """The metric that a task is judged by. Those of its family are reported beside it."""

    name: str
    function: RowMetric | None = None  # if it is the user's own
    syntax: CallSyntax | None = None  # for tool calls


@dataclass(frozen=True, slots=True)
class Confusion:
    """A right label, the wrong reply that it got, and how often."""

    answer: str
    reply: str
    count: int


@dataclass(frozen=True, slots=True)
class Scores:
    """One model's scores on a set of rows. The first metric is the one that it is judged by."""

    metrics: dict[str, float]
    intervals: dict[str, Interval]
    rows: list[float]  # each row's score by the first metric; for macro F1, right or wrong
    unstopped: int  # replies that were cut off at their limit
    confusions: list[Confusion] = field(default_factory=list)

    @classmethod
    def of(cls, rows: Mapping[str, list[float]], unstopped: int = 0) -> "Scores":
        """The means of each named measure's scores, of which the first is judged by.

        A row that was not scored is NaN, and is outside the mean.
        """
        scored = {name: [x for x in scores if not math.isnan(x)] for name, scores in rows.items()}
        means = {name: float(np.mean(scores)) for name, scores in scored.items()}
        intervals = {name: statistics.interval(scores) for name, scores in scored.items()}
        return cls(means, intervals, next(iter(rows.values())), unstopped)

    @property
    def name(self) -> str:
        return next(iter(self.metrics))

    @property
    def value(self) -> float:
        return self.metrics[self.name]


def score(metric: Metric, rows: Sequence[Row]) -> Scores:
    """Score replies by `metric` and its family."""
    of_rows = {name: list(map(one, rows)) for name, one in _family(metric, rows).items()}
    values = {name: float(np.mean(scores)) for name, scores in of_rows.items()}
    intervals = {name: statistics.interval(scores) for name, scores in of_rows.items()}
    confusions = []
    if "exact_match" in values and (metric.name == "macro_f1" or are_labels(rows)):
        values["macro_f1"], intervals["macro_f1"] = _macro_f1(rows)
        confusions = _confusions(rows)
    values = {metric.name: values[metric.name]} | values
    judged = of_rows.get(metric.name) or of_rows["exact_match"]
    return Scores(values, intervals, judged, sum(not row.stopped for row in rows), confusions)


def of_one_row(metric: Metric, row: Row) -> float:
    """A single reply's score by `metric` alone."""
    return _family(metric, [row])[metric.name](row)


def of_guessing(metric: Metric, rows: Sequence[Row]) -> float:
    """The score of giving the commonest answer to every prompt, which takes no understanding."""
    ((commonest, _),) = Counter(row.answer for row in rows).most_common(1)
    return score(metric, [Row(row.prompt, row.answer, commonest) for row in rows]).value


def are_labels(rows: Sequence[Row]) -> bool:
    """Whether the answers repeat, as classes do."""
    return len({as_label(row.answer) for row in rows}) <= len(rows) / 2


def title(name: str) -> str:
    """A metric's name for people."""
    return (TITLES | {"reward": "Reward"}).get(name) or name.replace("field/", "Field ", 1)


def shown(name: str, value: float) -> str:
    """A metric's value for people: a percentage, unless the metric is the user's own."""
    return f"{value:.1%}" if name in TITLES or name.startswith("field/") else f"{value:.4g}"


def shown_range(name: str, interval: Sequence[float]) -> str:
    """A metric's interval for people."""
    return " to ".join(shown(name, end) for end in interval)


def exact_match(row: Row) -> float:
    """Whether the reply is the answer: as a label, or if the answer is JSON, as a value."""
    if (wanted := replies.as_structure(row.answer)) is not None:
        return float(_is_same(replies.as_structure(row.said), wanted))
    return float(as_label(row.said) == as_label(row.answer))


def json_valid(row: Row) -> float:
    """Whether the reply is a JSON object or list, and nothing else."""
    return float(replies.as_structure(row.said) is not None)


def field_f1(row: Row) -> float:
    """The F1 of the reply's values against the answer's. It is 1 only for an exact match."""
    ours, theirs = (replies.as_structure(text) for text in (row.said, row.answer))
    if ours is None or theirs is None:
        return 0.0
    return 2 * _shared_leaves(ours, theirs) / (_leaves(ours) + _leaves(theirs))


def final_number(row: Row) -> float:
    """Whether the number, fraction or formula that the reply ends on has the answer's value."""
    wanted, given = map(mathematics.final_result, (replies.final_part(row.answer), row.said))
    return float(bool(wanted and given and mathematics.are_equal(wanted, given)))


def fact_recall(row: Row) -> float:
    """The share of the answer's numbers and longer words, new to the prompt, that the reply has."""
    reply = replies.final_part(row.reply)
    if not (terms := replies.new_terms(row.prompt, row.answer)):
        return float(replies.states(reply, replies.final_part(row.answer)))
    return len(terms.intersection(words_of(replies.with_digits(reply)))) / len(terms)


def edit_similarity(row: Row) -> float:
    """One less the characters to edit from the reply to the answer, as a share of the longer."""
    ours, theirs = (" ".join(replies.final_part(text).split()) for text in (row.reply, row.answer))
    return Levenshtein.normalized_similarity(ours, theirs)


def _tool_name(syntax: CallSyntax, row: Row) -> float:
    ours, theirs = ([c.name for c in syntax.calls_in(text)] for text in (row.said, row.answer))
    return float(bool(row.said) and ours == theirs)  # where no call is wanted, an answer is


def _tool_call(syntax: CallSyntax, row: Row) -> float:
    ours, theirs = ([c.arguments for c in syntax.calls_in(text)] for text in (row.said, row.answer))
    return _tool_name(syntax, row) * _is_same(ours, theirs)


def _field(name: str, row: Row) -> float:
    ours, theirs = (replies.as_structure(text) for text in (row.said, row.answer))
    if not isinstance(ours, dict) or not isinstance(theirs, dict):
        return 0.0
    return float(_is_same(ours.get(name), theirs.get(name)))


def _family(metric: Metric, rows: Sequence[Row]) -> dict[str, RowMetric]:
    if metric.function:
        return {metric.name: metric.function}
    if syntax := metric.syntax:
        return {"tool_name": partial(_tool_name, syntax), "tool_call": partial(_tool_call, syntax)}
    if metric.name in ("json_valid", "field_f1"):
        answers = (replies.as_structure(row.answer) for row in rows)
        names = Counter(name for one in answers if isinstance(one, dict) for name in one)
        each = {f"field/{name}": partial(_field, name) for name, _ in names.most_common(_FIELDS)}
        return {"json_valid": json_valid, "field_f1": field_f1, "exact_match": exact_match, **each}
    single = {f.__name__: f for f in (final_number, fact_recall, edit_similarity)}.get(metric.name)
    return {metric.name: single} if single else {"exact_match": exact_match}


def _is_same(ours: Any, theirs: Any) -> bool:
    """Whether two JSON values are equal. The order of lists counts, and true is not 1."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_is_same(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    return bool(ours == theirs) and isinstance(ours, bool) == isinstance(theirs, bool)


def _leaves(value: Any) -> int:
    """How many single values a JSON value holds. An empty list or object is one."""
    count, pending = 0, [value]
    while pending:
        if isinstance(one := pending.pop(), dict | list) and one:
            pending += one.values() if isinstance(one, dict) else one
        else:
            count += 1
    return count


def _shared_leaves(ours: Any, theirs: Any) -> int:
    """How many leaves two JSON values have in the same place.

    Lists are aligned in order, as in a diff, so that a missing item costs only itself.
    """
    if isinstance(ours, dict) and isinstance(theirs, dict) and theirs:
        return sum(_shared_leaves(ours[key], theirs[key]) for key in theirs if key in ours)
    if isinstance(ours, list) and isinstance(theirs, list) and theirs:
        best = [0] * (len(theirs) + 1)  # for our items so far, against each start of theirs
        for item in ours:
            before = best.copy()
            for n, other in enumerate(theirs):
                best[n + 1] = max(best[n], before[n + 1], before[n] + _shared_leaves(item, other))
        return best[-1]
    return int(_is_same(ours, theirs))


def _macro_f1(rows: Sequence[Row]) -> tuple[float, Interval]:
    """The mean F1 of the classes in the answers. A reply that is no class is only a miss."""
    classes = {label: n for n, label in enumerate(sorted({as_label(row.answer) for row in rows}))}
    wanted = np.array([classes[as_label(row.answer)] for row in rows])
    given = np.array([classes.get(as_label(row.said), len(classes)) for row in rows])

    def of(draw: Any) -> float:
        a, b = wanted[draw], given[draw]
        right, real, said = (np.bincount(x, minlength=len(classes) + 1) for x in (a[a == b], a, b))
        return float(np.mean(2 * right[real > 0] / (real + said)[real > 0]))

    draws = statistics.resamples(len(rows), _F1_RESAMPLES)
    return of(slice(None)), statistics.central([of(draw) for some in draws for draw in some])


def _confusions(rows: Sequence[Row]) -> list[Confusion]:
    wrong = (row for row in rows if not exact_match(row))
    counts = Counter((replies.final_part(r.answer), replies.final_part(r.reply)) for r in wrong)
    return [Confusion(*pair, count) for pair, count in counts.most_common(_CONFUSIONS)]
