"""All that a verdict is based on, gathered from a finished run's folder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tunesmith.config import RunSettings
from tunesmith.data.replies import states
from tunesmith.data.store import TokenStore
from tunesmith.evaluation import metrics, recall, statistics
from tunesmith.evaluation.metrics import Metric, Row, Scores
from tunesmith.runs import answers
from tunesmith.runs.answers import Answer
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.metrics import rows_through
from tunesmith.runs.summary import Status, Summary
from tunesmith.setup.task import asks_a_fact, is_narrow


@dataclass(frozen=True, slots=True)
class Scored:
    """The base model's and the result's scores on the same rows."""

    before: Scores
    after: Scores
    guessing: float  # the score of always giving the commonest answer
    limit: int  # on a reply's tokens

    @property
    def change(self) -> statistics.Difference:
        return statistics.paired(self.before.rows, self.after.rows)


@dataclass(frozen=True, slots=True)
class Evidence:
    """What a run measured. A part is None, or empty, if it was not measured."""

    settings: RunSettings
    summary: Summary
    losses: list[float]  # of each training step that had a finite one
    held_out: Scored | None = None  # by the task's metric
    questions: Scored | None = None  # the user's own, by recall
    trained: Scores | None = None  # some training rows, after training
    samples: Sequence[Answer] = ()
    asks_facts: bool = False  # the rows are short questions, whose answers have to be known
    has_chats: bool = True
    leaked: float = 0.0  # the share of the evaluation data that is in the training data too
    flat_groups: float | None = None  # of GRPO's groups, the share whose rewards were all alike
    unstopped_rollouts: float | None = None  # the share of GRPO's last replies that were cut off
    is_narrow: bool = False  # a classifier or the like, which need not chat any more
    facts_known: Sequence[bool] = ()  # for each name and number in the held-out answers
    likeness: Scored | None = None  # of the samples' replies to the data's answers

    @property
    def scored(self) -> Scored | None:
        """The scores that the run is judged by, unless that is the loss."""
        return self.questions or self.held_out


@dataclass(frozen=True, slots=True)
class Finding:
    """What one check has found. `at_best` is the best verdict that it leaves open."""

    at_best: Status
    reason: str
    cause: str | None = None
    next: str | None = None


def gather(folder: RunFolder, summary: Summary, metric: Metric | None) -> Evidence:
    """Score the run's stored replies by `metric`, and read its curve and its data."""
    asked = [one for one in answers.read(folder.answers) if one.after is not None]
    held_out, trained, questions, samples = (
        [one for one in asked if one.kind == kind]
        for kind in ("held_out", "trained", "question", "sample")
    )
    tokens, leaked, rows = TokenStore(folder.train_tokens), 0.0, held_out + trained
    if folder.eval_tokens.exists():
        theirs = TokenStore(folder.eval_tokens).column("content")
        leaked = float(np.isin(theirs, tokens.column("content")).mean())
    facts = sum(asks_a_fact(one.prompt, one.expected[0]) for one in rows)
    steps = list(rows_through(folder.path, summary.steps))
    flat = [share for row in steps if (share := row.get("flat_groups")) is not None]
    losses = [] if flat else [row.get("loss") for row in steps]  # GRPO's stays near 0
    settings = folder.read_settings()
    is_own_task = bool(metric and metric.function and not settings.objective.preserve)
    answered = [one for one in samples if one.expected[0]]
    return Evidence(
        settings,
        summary,
        [loss for loss in losses if loss is not None],
        _scored(metric, held_out) if metric and held_out else None,
        _recalled(questions) if questions else None,
        metrics.score(metric, _after(trained)) if metric and trained else None,
        samples,
        asks_facts=facts > 0.8 * len(rows) and not metrics.are_labels(_after(rows)),
        has_chats=tokens.has_chats,
        leaked=leaked,
        flat_groups=float(np.mean(flat)) if flat else None,
        unstopped_rollouts=steps[-1].get("unstopped") if steps else None,
        is_narrow=not summary.metric_change
        and (is_own_task or is_narrow(settings.evaluation.metric, tokens)),
        facts_known=[states(a.after or "", fact) for a in held_out + samples for fact in a.facts],
        likeness=_scored(Metric("fact_recall"), answered) if answered else None,
    )


def _after(asked: Sequence[Answer]) -> list[Row]:
    return [Row(a.prompt, a.expected[0], a.after or "", a.stopped_after) for a in asked]


def _scored(metric: Metric, asked: Sequence[Answer]) -> Scored:
    before = [Row(a.prompt, a.expected[0], a.before or "", a.stopped_before) for a in asked]
    guessing = 0.0 if metric.function else metrics.of_guessing(metric, before)
    scores = (metrics.score(metric, rows) for rows in (before, _after(asked)))
    return Scored(next(scores), next(scores), guessing, max(one.limit for one in asked))


def _recalled(asked: Sequence[Answer]) -> Scored:
    def scores(replies: list[str | None]) -> Scores:
        rows = [float(recall.is_right(*pair)) for pair in zip(asked, replies, strict=True)]
        # A reply may go on after its answer, so none counts as cut off.
        return Scores(
            {"recall": float(np.mean(rows))}, {"recall": statistics.interval(rows)}, rows, 0
        )

    before, after = scores([a.before for a in asked]), scores([a.after for a in asked])
    return Scored(before, after, 0.0, max(one.limit for one in asked))
