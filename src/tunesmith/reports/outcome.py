"""What a run changed, in the words that the terminal and the report both use."""

from collections.abc import Iterator
from dataclasses import dataclass

from tunesmith.evaluation.harness import with_errors
from tunesmith.evaluation.loss import perplexity
from tunesmith.evaluation.metrics import shown, shown_range, title
from tunesmith.runs.metrics import named_losses, task_scores
from tunesmith.runs.summary import Summary


@dataclass(frozen=True, slots=True)
class Change:
    """One measure, before and after training."""

    name: str
    before: str
    after: str
    remark: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.before} -> {self.after} {self.remark}".strip()


def changes(summary: Summary) -> Iterator[Change]:
    """Each measure that the run took both before and after training."""
    s = summary
    for name, value in s.metrics.items():
        remark = f"(95%: {shown_range(name, s.intervals[name])})"
        yield Change(title(name), shown(name, s.metrics_before[name]), shown(name, value), remark)
    if s.recall_after is not None:
        remark = "" if s.recall_open_book is None else f"(open book: {s.recall_open_book:.0%})"
        yield Change("Recall", f"{s.recall_before:.0%}", f"{s.recall_after:.0%}", remark)
    if s.leaks_after is not None:
        name = "Taught answers about other subjects"
        yield Change(name, f"{s.leaks_before:.0%}", f"{s.leaks_after:.0%}")
    first, last = s.eval_loss_before, s.eval_loss_after
    if first is not None and last is not None:
        if list(s.eval_losses.values()) != [last]:
            yield Change("Held-out loss", f"{first:.4f}", f"{last:.4f}")
        if s.next_line_after is not None:
            pair = (perplexity(first), perplexity(last))
            yield Change("Perplexity", f"{pair[0]:.2f}", f"{pair[1]:.2f}", _by(*pair))
            lines = f"(of {s.scores_before['eval_lines']:,.0f} lines)"
            shares = (f"{s.next_line_before:.1%}", f"{s.next_line_after:.1%}")
            yield Change("Next-line exact match", *shares, lines)
    for name, before in named_losses(s.scores_before).items():
        after = s.eval_losses[name]
        yield Change(f"Loss on the {name} set", f"{before:.4f}", f"{after:.4f}", _by(before, after))
    if s.chat_loss_before and s.chat_loss_after is not None:
        pair = (s.chat_loss_before, s.chat_loss_after)
        yield Change("Loss on ordinary chat", f"{pair[0]:.4f}", f"{pair[1]:.4f}", _by(*pair))
    for task, metrics in task_scores(s.scores_before).items():
        now = with_errors(s.tasks.get(task, {}))
        for metric, then in with_errors(metrics).items():
            yield Change(f"{task} {metric}", then, now.get(metric, ""))


def _by(before: float, after: float) -> str:
    return f"({after / before - 1:+.1%})" if before else ""
