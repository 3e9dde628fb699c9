"""What a run or an evaluation has found, in the words that the terminal and the pages share."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rich.console import RenderableType, group
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tunesmith.data.tally import count
from tunesmith.errors import shell_word
from tunesmith.evaluation.harness import with_errors
from tunesmith.evaluation.metrics import shown, title
from tunesmith.evaluation.result import Evaluation, perplexity
from tunesmith.reports.terminal import clock, one_line, printable, shortened
from tunesmith.runs.layout import SCHEMA
from tunesmith.runs.metrics import named_losses, task_scores
from tunesmith.runs.summary import Summary
from tunesmith.storage import format_bytes


class Change(NamedTuple):
    """One measure, before and after training."""

    name: str
    before: str
    after: str
    remark: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.before} -> {self.after} {self.remark}".strip()


def describe(run: Summary, folder: Path) -> str:
    """The lines that a run ends with: its cost, what it changed, and its verdict."""
    lines = [
        f"Trained {count(run.steps, 'step')} on {run.tokens:,} tokens in {clock(run.train_seconds)}"
        f", with a peak memory of {format_bytes(run.peak_memory_bytes)}.",
        *map(str, changes(run)),
        f"Report:    {one_line(folder / 'report.html')}",
    ]
    if verdict := run.verdict:
        lines.append(f"Verdict:   {verdict.status}")
        lines += [f"  {reason}" for reason in verdict.reasons]
        lines.append(f"Next:      {verdict.next}")
    if (folder / SCHEMA).exists():
        command = f"tunesmith predict {shell_word(str(folder))} FILE -o out.jsonl --known-schema"
        lines += [f"Schema:    {one_line(folder / SCHEMA)}", f"  To keep replies to it: {command}"]
    return printable("\n".join(lines))


def changes(run: Summary) -> Iterator[Change]:
    """Each measure that the run took both before and after training."""
    for name, value in run.metrics.items():
        before, interval = shown(name, run.metrics_before[name]), shown(name, *run.intervals[name])
        yield Change(title(name), before, shown(name, value), f"(95% interval: {interval})")
    if run.recall_after is not None:
        open_book = run.recall_open_book
        remark = "" if open_book is None else f"(open book: {open_book:.0%})"
        yield Change("Recall", f"{run.recall_before:.0%}", f"{run.recall_after:.0%}", remark)
    if run.leaks_after is not None:
        name = "Taught answers about other subjects"
        yield Change(name, f"{run.leaks_before:.0%}", f"{run.leaks_after:.0%}")
    first, last = run.eval_loss_before, run.eval_loss_after
    if first is not None and last is not None:
        if list(run.eval_losses.values()) != [last]:  # one named set gets only its own line
            yield Change("Held-out loss", f"{first:.4f}", f"{last:.4f}")
        if run.next_line_after is not None:
            yield _relative("Perplexity", perplexity(first), perplexity(last), digits=2)
            shares = f"{run.next_line_before:.1%}", f"{run.next_line_after:.1%}"
            lines = f"(of {run.scores_before['eval_lines']:,.0f} lines)"
            yield Change("Next-line exact match", *shares, lines)
    for name, loss in named_losses(run.scores_before).items():
        yield _relative(f"Loss on the {name} set", loss, run.eval_losses[name])
    if run.chat_loss_before and run.chat_loss_after is not None:
        yield _relative("Loss on ordinary chat", run.chat_loss_before, run.chat_loss_after)
    for task, scores in task_scores(run.scores_before).items():
        after = with_errors(run.tasks.get(task, {}))
        for metric, before in with_errors(scores).items():
            yield Change(f"{task} {metric}", before, after.get(metric, ""))


def _relative(name: str, before: float, after: float, digits: int = 4) -> Change:
    remark = f"({after / before - 1:+.1%})" if before else ""
    return Change(name, f"{before:.{digits}f}", f"{after:.{digits}f}", remark)


@group()
def show_evaluation(result: Evaluation) -> Iterator[RenderableType]:
    """The result of `evaluate`, for the terminal."""
    for one in result.answers:
        mark = ("right  ", "green") if one.right else ("wrong  ", "red")
        yield Text.assemble(mark, _line(one.question), (f"  ({_line(one.answer)})", "dim"))
        yield Padding(Text(_line(one.reply)), (0, 0, 0, 7), expand=False)
    if result.answers:
        right = sum(one.right for one in result.answers)
        yield Text(f"Recall {result.recall:.0%}: {right:,} of {len(result.answers):,} questions.")
    for name, value in result.metrics.items():
        interval = shown(name, *result.intervals[name])
        yield Text(f"{title(name)} {shown(name, value)} (95% interval: {interval})")
    if result.replies:
        yield Text(f"Of {result.replies:,} replies, {result.unstopped:,} did not stop.")
    if result.confusions:
        yield Text("Commonest confusions:")
    for wrong in result.confusions:
        answer, reply = shortened(wrong.answer, 60), shortened(wrong.reply, 60)
        yield Text(f"  {wrong.count:,} x {answer} taken for {reply}")
    if result.loss is not None:
        whose = "the chosen answers in " if "preference_accuracy" in result.metrics else ""
        yield Text(
            f"Loss {result.loss:.4f}, perplexity {result.perplexity:.2f}, "
            f"on {result.tokens:,} tokens of {whose}{result.examples:,} examples."
        )
    if result.lines:
        yield Text(f"Next-line exact match {result.next_line:.1%}, on {result.lines:,} lines.")
    if not result.tasks:
        return
    columns = {"Base": result.base_tasks} if result.base else {}
    columns["Result"] = result.tasks
    table = Table("Task", "Metric", *columns, box=None, pad_edge=False)
    for task, scores in result.tasks.items():
        for metric in with_errors(scores):
            cells = [with_errors(tasks.get(task, {})).get(metric, "") for tasks in columns.values()]
            table.add_row(*map(Text, (task, metric, *cells)))
    yield table
    yield Text("± is one standard error.", "dim")


def _line(text: str) -> str:
    return " ".join(text.split())
