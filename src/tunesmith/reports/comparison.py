"""The result of `compare`: models side by side, with paired tests and the rows that differ."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from tunesmith.errors import DataError
from tunesmith.evaluation import metrics, statistics
from tunesmith.evaluation.result import Evaluation, span_difference
from tunesmith.reports.terminal import shortened

_SHOWN_ROWS = 5
_MARKS = {True: ("  + ", "green"), False: ("  - ", "red"), None: ("    ", "")}


@dataclass(frozen=True, slots=True)
class Compared:
    """One model's figures in a comparison."""

    name: str
    is_base: bool
    loss: float | None  # prompts alone have none
    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]  # at 95%
    unstopped: int  # replies that were cut off


@dataclass(frozen=True, slots=True)
class PairedTest:
    """How much higher `second` scores than `first` on the same rows, with its 95% interval."""

    first: str
    second: str
    change: float
    low: float
    high: float
    p: float
    better: str | None  # the better model, if the difference is significant


@dataclass(frozen=True, slots=True)
class DifferingRow:
    """A row on which the models differ, with each one's reply and score, in their order."""

    prompt: str
    answer: str
    replies: list[str]
    scores: list[float]  # empty if they are judged by the loss
    right: list[bool] = field(default_factory=list)  # empty unless the metric has a full score

    def shown_score(self, place: int) -> str:
        """One model's score in brackets, unless right or wrong says all that there is to say."""
        is_plain = not self.scores or (self.right and set(self.scores) <= {0, 1})
        return "" if is_plain else f" ({self.scores[place]:.3g})"


@dataclass(frozen=True, slots=True)
class Comparison:
    """Several models on the same rows. `metric` is what the tests compare."""

    metric: str
    rows: int
    models: list[Compared]
    tests: list[PairedTest]
    differences: list[DifferingRow] = field(default_factory=list)

    @classmethod
    def of(
        cls, results: Mapping[str, Evaluation], bases: set[str], metric: metrics.Metric | None
    ) -> "Comparison":
        """Compare by `metric` on the rows that all models have answered, or else by the loss."""
        results = {name: _comparable(one, results, metric) for name, one in results.items()}
        if len({len(one.row_scores) for one in results.values()}) > 1:
            raise DataError("Some rows fit only some of the models.", "Raise --max-length.")
        models = [
            Compared(name, name in bases, one.loss, one.metrics, one.intervals, one.unstopped)
            for name, one in results.items()
        ]
        tests = [test for pair in combinations(results, 2) if (test := _test(*pair, results))]
        first = next(iter(results.values()))
        rows = len(first.row_scores) or first.examples or 0
        return cls(first.metric, rows, models, tests, _differing(results, bases))

    def columns(self) -> Iterator[tuple[str, list[str]]]:
        """Each figure's title, and its value for every model."""
        for name in self.models[0].metrics:
            cells = []
            for one in self.models:
                interval = f" ({metrics.shown(name, *one.intervals[name])})"
                cell = metrics.shown(name, one.metrics[name])
                cells.append(cell + interval if name == self.metric else cell)
            yield metrics.title(name), cells
        if self.models[0].loss is not None:
            yield "Loss", [f"{one.loss:.4f}" for one in self.models]
        if any(one.unstopped for one in self.models):
            yield "Did not stop", [f"{one.unstopped:,}" for one in self.models]

    def findings(self) -> Iterator[str]:
        """A sentence for each paired test."""
        scale, style, unit = 1, "+.4g", f"in {self.metric}"
        if self.metric in metrics.TITLES:
            scale, style, unit = 100, "+.1f", "points"
        for test in self.tests:
            change, low, high = (
                format(scale * x, style) for x in (test.change, test.low, test.high)
            )
            p = "p < 0.001" if test.p < 0.001 else f"p = {test.p:.2g}"
            verbs = {test.second: "is better than", test.first: "is worse than"}
            verb = verbs.get(test.better or "", "is not significantly different from")
            # Where every row changes alike, nothing shows how much the change varies.
            span = (
                f"95% interval: {low} to {high}" if test.low < test.high else "alike on every row"
            )
            yield f"{test.second} {verb} {test.first}: {change} {unit} ({span}; {p})."
        if len(self.tests) < math.comb(len(self.models), 2):
            yield "Losses under different tokenizers or templates cannot be compared."

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = Table(f"On {self.rows:,} rows", box=None, pad_edge=False)
        for one in self.models:
            table.add_column(Text(one.name + " (base)" * one.is_base), overflow="fold")
        for title, cells in self.columns():
            table.add_row(*map(Text, (title, *cells)))
        yield table
        yield Text("\n" + "\n".join(self.findings()))
        if self.differences:
            some = ", such as" if len(self.differences) > _SHOWN_ROWS else ""
            yield Text(f"\nRows on which they differ: {len(self.differences):,}{some}")
        for row in self.differences[:_SHOWN_ROWS]:
            prompt, answer = shortened(row.prompt), shortened(row.answer)
            yield Text.assemble("\n", (prompt, "bold"), (f"  ({answer})", "dim"))
            for place, (one, reply) in enumerate(zip(self.models, row.replies, strict=True)):
                mark = _MARKS[row.right[place] if row.right else None]
                name = f"{one.name}{row.shown_score(place)}: "
                yield Text.assemble(mark, (name, "dim"), shortened(reply))


def _comparable(
    result: Evaluation, results: Mapping[str, Evaluation], metric: metrics.Metric | None
) -> Evaluation:
    """One model's result, on the rows and by a measure that all of the models share."""
    if result.metric == "preference_accuracy":  # with no reference model, it is just the likelihood
        return result.with_scores({"likelihood_accuracy": result.row_scores})
    first, *others = results.values()
    shared = [row for row in first.responses if all(row in other.responses for other in others)]
    responses = {row: result.responses[row] for row in shared}
    return replace(result, responses=responses).scored_by(metric)


def _test(first: str, second: str, results: Mapping[str, Evaluation]) -> PairedTest | None:
    """None if the two have only losses, on tokens that differ."""
    a, b = results[first], results[second]
    change = statistics.paired(a.row_scores, b.row_scores) if a.metrics else span_difference(a, b)
    if change is None:
        return None
    better = None
    if change.is_higher or change.is_lower:
        higher_is_better = bool(a.metrics)
        better = second if change.is_higher == higher_is_better else first
    return PairedTest(first, second, change.change, change.low, change.high, change.p, better)


def _differing(results: Mapping[str, Evaluation], bases: set[str]) -> list[DifferingRow]:
    """The rows whose scores, or else replies, differ. Differences of tuned models lead."""
    first = next(iter(results.values()))
    among_tuned: list[DifferingRow] = []
    from_the_base: list[DifferingRow] = []
    for place, (key, response) in enumerate(first.responses.items()):
        replies = [one.responses[key].reply for one in results.values()]
        scores = [one.row_scores[place] for one in results.values() if one.metrics]
        marks = dict(zip(results, scores or replies, strict=True))
        if len(set(marks.values())) < 2 or any(map(math.isnan, scores)):
            continue
        right = [score == 1 for score in scores] if first.metric in metrics.TITLES else []
        row = DifferingRow(response.prompt, response.answer, replies, scores, right)
        of_tuned = {mark for name, mark in marks.items() if name not in bases}
        (among_tuned if len(of_tuned) > 1 else from_the_base).append(row)
    return among_tuned + from_the_base
