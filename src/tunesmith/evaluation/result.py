"""The result of `evaluate`, and how the terminal shows it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tunesmith.evaluation.harness import Scores, with_errors
from tunesmith.evaluation.measure import Measurement
from tunesmith.evaluation.metrics import Confusion, Metric, score, shown, shown_range, title
from tunesmith.evaluation.questions import is_right
from tunesmith.reports.terminal import printable, shortened
from tunesmith.runs.answers import Answer


@dataclass(frozen=True, slots=True)
class Answered:
    """One recall question, with the expected answer and the model's reply."""

    question: str
    answer: str
    reply: str
    right: bool


@dataclass(frozen=True, slots=True)
class Evaluation:
    """A model's scores. A measure that was not requested is None, or empty."""

    loss: float | None = None  # the mean over trained tokens
    perplexity: float | None = None
    examples: int | None = None
    tokens: int | None = None  # trained tokens, over which the loss is taken
    next_line: float | None = None  # of code: the share of lines that would be written exactly
    lines: int | None = None
    recall: float | None = None
    answers: list[Answered] = field(default_factory=list)
    tasks: Scores = field(default_factory=dict)
    base: str | None = None  # the model that this one was tuned from, if it was scored too
    base_tasks: Scores = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # the task's own; the first is the main
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # of those, at 95%
    replies: int = 0  # that were scored
    unstopped: int = 0  # of those, the ones that were cut off
    confusions: list[Confusion] = field(default_factory=list)

    @classmethod
    def of(cls, measured: Measurement, metric: Metric | None) -> "Evaluation":
        """The figures of a loss, and of the replies if there is a metric."""
        loss, rows = measured.loss, list(measured.rows.values())
        result = cls(examples=len(rows))
        if loss:
            result = cls(
                loss.loss, loss.perplexity, loss.examples, loss.tokens, loss.next_line, loss.lines
            )
        if not (scores := score(metric, rows) if metric and rows else measured.scores):
            return result
        result = replace(result, metrics=scores.metrics, intervals=scores.intervals)
        return replace(
            result, replies=len(rows), unstopped=scores.unstopped, confusions=scores.confusions
        )

    def with_answers(self, asked: list[Answer], replies: Sequence[str]) -> "Evaluation":
        """A copy with the replies to the recall questions, and the share that were right."""
        answers = [
            Answered(one.prompt, " / ".join(one.expected), str(reply), is_right(one, reply))
            for one, reply in zip(asked, replies, strict=True)
        ]
        return replace(self, recall=sum(a.right for a in answers) / len(answers), answers=answers)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for one in self.answers:
            verdict = ("right  ", "green") if one.right else ("wrong  ", "red")
            yield Text.assemble(verdict, _line(one.question), (f"  ({_line(one.answer)})", "dim"))
            yield Padding(Text(_line(one.reply)), (0, 0, 0, 7), expand=False)
        if self.answers:
            right = sum(one.right for one in self.answers)
            yield Text(f"Recall {self.recall:.0%}: {right:,} of {len(self.answers):,} questions.")
        for name, share in self.metrics.items():
            interval = shown_range(name, self.intervals[name])
            yield Text(f"{title(name)} {shown(name, share)} (95%: {interval})")
        if self.replies:
            yield Text(f"Of {self.replies:,} replies, {self.unstopped:,} did not stop.")
        yield from map(Text, confusion_lines(self.confusions))
        if self.loss is not None:
            whose = "the chosen answers in " * ("preference_accuracy" in self.metrics)
            yield Text(
                f"Loss {self.loss:.4f}, perplexity {self.perplexity:.2f}, "
                f"on {self.tokens:,} tokens of {whose}{self.examples:,} examples."
            )
        if self.lines:
            yield Text(f"Next-line exact match {self.next_line:.1%}, on {self.lines:,} lines.")
        if not self.tasks:
            return
        columns = ["Task", "Metric", *(["Base"] if self.base else []), "Result"]
        table = Table(*columns, box=None, pad_edge=False)
        for task, metrics in self.tasks.items():
            before = with_errors(self.base_tasks.get(task, {}))
            for metric, value in with_errors(metrics).items():
                cells = [task, metric, *([before.get(metric, "")] if self.base else []), value]
                table.add_row(*(Text(printable(cell)) for cell in cells))
        yield table
        yield Text("± is one standard error.", "dim")


def confusion_lines(confusions: Sequence[Confusion]) -> Iterator[str]:
    """The commonest mistakes of a classifier, under a heading."""
    if confusions:
        yield "Commonest confusions:"
    for one in confusions:
        yield f"  {one.count:,} x {shortened(one.answer, 60)} taken for {shortened(one.reply, 60)}"


def _line(text: str) -> str:
    return printable(" ".join(text.split()))
