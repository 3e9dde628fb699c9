"""The result of `compare`: models side by side, with paired tests and the rows that differ."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from tunesmith import storage
from tunesmith.errors import DataError
from tunesmith.evaluation import loss, metrics, statistics
from tunesmith.evaluation.measure import Measurement
from tunesmith.evaluation.metrics import Metric, Scores
from tunesmith.evaluation.statistics import Difference
from tunesmith.reports import pages
from tunesmith.reports.terminal import shortened

_SHOWN_ROWS, _PAGE_ROWS = 5, 500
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
    better: str | None  # the one that is, if chance is no likely explanation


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
        is_plain = not self.scores or (self.right and {*self.scores} <= {0, 1})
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
        cls, measured: Mapping[str, Measurement], bases: set[str], metric: Metric | None
    ) -> "Comparison":
        """Compare by `metric` on the rows that all have answered, or else by the loss."""
        first, *others = measured.values()
        keys = [key for key in first.rows if all(key in other.rows for other in others)]
        rows = {name: [one.rows[key] for key in keys] for name, one in measured.items()}
        scores = {n: metrics.score(metric, rows[n]) for n in rows} if metric and keys else {}
        scores = scores or {name: one.scores for name, one in measured.items() if one.scores}
        if len({len(one.rows) for one in scores.values()}) > 1:
            raise DataError("Some rows fit only some of the models.", "Raise --max-length.")
        models = [_figures(n, n in bases, one, scores.get(n)) for n, one in measured.items()]
        tests = []
        for a, b in combinations(measured, 2):
            if scores:
                tests.append(_test(a, b, statistics.paired(scores[a].rows, scores[b].rows), True))
            elif change := loss.compare(_spans(measured[a]), _spans(measured[b])):
                tests.append(_test(a, b, change, False))
        judged = next(iter(scores.values()), None)
        name = judged.name if judged else "loss"
        count = len(judged.rows) if judged else first.loss.examples if first.loss else 0
        return cls(name, count, models, tests, _differing(rows, scores, bases))

    def columns(self) -> Iterator[tuple[str, list[str]]]:
        """Each figure's title, and its value for every model."""
        for name in self.models[0].metrics:
            cells = [metrics.shown(name, one.metrics[name]) for one in self.models]
            if name == self.metric:
                ranges = (metrics.shown_range(name, one.intervals[name]) for one in self.models)
                cells = [f"{cell} ({span})" for cell, span in zip(cells, ranges, strict=True)]
            yield metrics.title(name), cells
        if self.models[0].loss is not None:
            yield "Loss", [f"{one.loss:.4f}" for one in self.models]
        if any(one.unstopped for one in self.models):
            yield "Did not stop", [f"{one.unstopped:,}" for one in self.models]

    def findings(self) -> Iterator[str]:
        """A sentence for each paired test."""
        is_share = self.metric in metrics.TITLES
        for test in self.tests:
            change, low, high = (
                f"{100 * x:+.1f}" if is_share else f"{x:+.4g}"
                for x in (test.change, test.low, test.high)
            )
            unit = "points" if is_share else f"in {self.metric}"
            p = "p < 0.001" if test.p < 0.001 else f"p = {test.p:.2g}"
            outcome = {test.second: "is better than", test.first: "is worse than"}
            verb = outcome.get(test.better or "", "is not significantly different from")
            # Where every row changes alike, nothing shows how much that varies.
            span = f"95%: {low} to {high}" if test.low < test.high else "alike on every row"
            yield f"{test.second} {verb} {test.first}: {change} {unit} ({span}; {p})."
        if len(self.tests) < len(list(combinations(self.models, 2))):
            yield "Losses under different tokenizers or templates cannot be compared."

    def write_page(self, path: Path, allowed: int = storage.UNRESTRICTED) -> None:
        """Write the comparison as one self-contained page, with at most those permissions."""
        pages.write(path, "compare", allowed, result=self, most=_PAGE_ROWS)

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
            yield Text.assemble(
                "\n", (shortened(row.prompt), "bold"), (f"  ({shortened(row.answer)})", "dim")
            )
            for place, (one, reply) in enumerate(zip(self.models, row.replies, strict=True)):
                mark = _MARKS[row.right[place] if row.right else None]
                name = f"{one.name}{row.shown_score(place)}: "
                yield Text.assemble(mark, (name, "dim"), shortened(reply))


def _figures(name: str, is_base: bool, measured: Measurement, scores: Scores | None) -> Compared:
    mean = measured.loss.loss if measured.loss else None
    if scores is None:
        return Compared(name, is_base, mean, {}, {}, 0)
    return Compared(name, is_base, mean, scores.metrics, scores.intervals, scores.unstopped)


def _spans(measured: Measurement) -> loss.Spans:
    return measured.loss.spans if measured.loss else {}


def _test(first: str, second: str, found: Difference, higher_is_better: bool) -> PairedTest:
    is_clear = found.is_higher or found.is_lower
    better = (second if found.is_higher == higher_is_better else first) if is_clear else None
    return PairedTest(first, second, found.change, found.low, found.high, found.p, better)


def _differing(
    rows: Mapping[str, list[metrics.Row]], scores: Mapping[str, Scores], bases: set[str]
) -> list[DifferingRow]:
    """The rows with unlike scores, or unlike replies. Those that part the tuned models lead."""
    tuned, found = [name not in bases for name in rows], []
    is_a_share = all(one.name in metrics.TITLES for one in scores.values())
    for place, alike in enumerate(zip(*rows.values(), strict=True)):
        replies, values = [row.reply for row in alike], [s.rows[place] for s in scores.values()]
        marks: list[object] = [*(values or replies)]
        if len(set(marks)) > 1 and not any(map(math.isnan, values)):
            of_tuned = {mark for mark, counts in zip(marks, tuned, strict=True) if counts}
            right = [value == 1 for value in values] if is_a_share else []
            row = DifferingRow(alike[0].prompt, alike[0].answer, replies, values, right)
            found.append((len(of_tuned) < 2, row))
    return [row for _, row in sorted(found, key=lambda pair: pair[0])]
