"""The verdict on a finished run: learned, unproven, worse or diverged, with why and what next.

Each check looks at the evidence and may give a Finding. The gravest finding decides, and of equally
grave ones the first, so a check for a cause stands before those for its symptoms.
"""

from collections.abc import Callable
from typing import Any, get_args

import numpy as np

from tunesmith.config import LEARNABLE_METRICS
from tunesmith.data.batching.ordering import FEWEST_HELD_OUT
from tunesmith.data.tally import count
from tunesmith.evaluation import damage, metrics
from tunesmith.evaluation.next_steps import NextSteps
from tunesmith.evaluation.record import Evidence, Finding, Scored
from tunesmith.evaluation.statistics import Difference
from tunesmith.runs.summary import Status, Verdict

_LEAST_FALL = 0.03  # of the held-out loss
_BLOWN_UP = 1.25  # times the first training loss
_HIGH_RATE = 4  # times the default
_FAILING, _MASTERED = 0.5, 0.9  # scores on the training rows
_RUINED = 2.5  # times the loss on ordinary chats
_LEAKY = 0.2
_MOST_SKIPPED = 0.05  # of the steps
_FEWEST_FACTS = 4
_RETRIEVALS_LEAD = 0.1  # of open-book recall over the trained model's
_SYMPTOMS_OF_THE_RATE = ("undertrained", "overfit", "forgetting")
_MOSTLY_FLAT = 0.9


Check = Callable[[Evidence, NextSteps], Finding | None]


def judge(evidence: Evidence, steps: NextSteps) -> Verdict:
    """Weigh the evidence. A run has learned only if a paired test on held-out rows shows it."""
    if evidence.scored:
        measured = _by_metric(evidence.scored, evidence, steps)
    else:
        measured = (_by_objective if evidence.summary.metric_change else _by_loss)(evidence, steps)
    found = [finding for check in _CHECKS if (finding := check(evidence, steps))]
    if any(one.cause == "rate" and one.at_best != "learned" for one in found):
        found = [one for one in found if one.cause not in _SYMPTOMS_OF_THE_RATE]
    gravity = get_args(Status).index
    status = max((one.at_best for one in (measured, *found)), key=gravity)
    # What explains a failure knows its remedy better than the bare measurement does.
    ranked = sorted([*found, measured], key=lambda one: one.at_best == "learned")
    return Verdict(
        status,
        [one.reason for one in (measured, *found)],
        next((one.next for one in ranked if one.next), steps.use(evidence.has_chats)),
        list(dict.fromkeys(one.cause for one in ranked if one.cause)),
    )


def _by_metric(scored: Scored, evidence: Evidence, steps: NextSteps) -> Finding:
    name, change = scored.after.name, scored.change
    values = (scored.before.value, scored.after.value, scored.guessing)
    before, after, guessing = (metrics.shown(name, value) for value in values)
    interval = metrics.shown_range(name, scored.after.intervals[name])
    rows = count(change.rows, "question" if name == "recall" else "held-out row")
    said = f"{metrics.title(name)} went from {before} to {after} on {rows} (95%: {interval})"
    if change.is_lower:
        loss = _difference(evidence.summary.eval_loss_change)
        # A model that is halfway to a new style repeats itself, and a lower rate makes that worse.
        if loss and loss.is_lower and scored.after.unstopped > scored.before.unstopped:
            return Finding("worse", f"{said}.", "unstopped", steps.train_longer())
        return Finding("worse", f"{said}.", next=steps.lower_rate())
    if not change.is_higher:
        is_all_right = scored.before.value == scored.after.value == 1 and name in metrics.TITLES
        why = (
            "so these rows are too easy to show a gain" if is_all_right else "which chance could do"
        )
        return Finding("unproven", f"{said}, {why}.", next=steps.compare())
    if scored.guessing and scored.after.intervals[name][0] <= scored.guessing < 1:
        reason = f"{said}. Always giving the commonest answer would get {guessing}."
        return Finding("unproven", reason, "guessing", steps.train_longer())
    if name in ("recall", "fact_recall") and scored.after.value < _FAILING:
        return Finding("unproven", f"{said}, which is under half.", next=steps.train_longer())
    return Finding("learned", f"{said}.")


def _by_objective(evidence: Evidence, steps: NextSteps) -> Finding:
    """By preference accuracy or reward, on the held-out rows."""
    summary, change = evidence.summary, _difference(evidence.summary.metric_change)
    assert change
    name, after = next(iter(summary.metrics.items()))
    said = (
        f"{metrics.title(name)} went from {metrics.shown(name, summary.metrics_before[name])} to "
        f"{metrics.shown(name, after)} on "
        f"{count(change.rows, 'held-out prompt' if name == 'reward' else 'held-out pair')} "
        f"(95%: {metrics.shown_range(name, summary.intervals[name])})"
    )
    if change.is_lower:
        return Finding("worse", f"{said}.", next=steps.lower_rate())
    if change.is_higher:
        caution = " A reward can be gamed, so read the replies in the report." * (name == "reward")
        return Finding("learned", f"{said}.{caution}")
    if _has_gained(evidence):  # the pairs that it ranked rightly before have moved apart
        losses = f"{summary.eval_loss_before:.3f} to {summary.eval_loss_after:.3f}"
        return Finding("learned", f"{said}, and their loss fell from {losses}.")
    if change.rows < FEWEST_HELD_OUT or _has_memorised(evidence):
        return Finding("unproven", f"{said}, which chance could do.", next=steps.hold_out_more())
    return Finding(
        "unproven", f"{said}, which chance could do.", "undertrained", steps.train_longer()
    )


def _by_loss(evidence: Evidence, steps: NextSteps) -> Finding:
    summary, metric = evidence.summary, evidence.settings.evaluation.metric
    before, after = summary.eval_loss_before, summary.eval_loss_after
    if before is None or after is None:
        reason = "Nothing was held out, so nothing shows what it does on new rows."
        if trained := evidence.trained:
            score = metrics.shown(trained.name, trained.value)
            reason += f" It scores {score} on {len(trained.rows)} of its own training rows."
        can_hold_out = steps.examples >= 2 * FEWEST_HELD_OUT
        return Finding(
            "unproven", reason, "few_rows", steps.hold_out_more() if can_hold_out else None
        )
    settings, change = evidence.settings, _difference(summary.eval_loss_change)
    is_kl = settings.objective.name == "distill" and not settings.objective.teacher_writes
    name = "The KL divergence from the teacher on held-out rows" if is_kl else "Held-out loss"
    said = f"{name} went from {before:.3f} to {after:.3f}"
    if change:
        said += f" (95%: {max(0, before + change.low):.3f} to {before + change.high:.3f})"
    if after > before and ((change and change.is_higher) or after > _BLOWN_UP * before + 0.5):
        return Finding("worse", f"{said}.", next=steps.lower_rate())
    if metric != "loss":
        reason = f"{said}, but no replies were written, so the task's own metric is unknown."
        return Finding("unproven", reason, "unmeasured", steps.compare())
    if change is None and settings.objective.name == "kto":
        reason = f"{said}, but the held-out answers all have the same label."
        return Finding("unproven", reason, "few_rows", steps.hold_out_more())
    if change is None:
        return Finding("unproven", f"{said}, with no test of that.", "unmeasured", steps.compare())
    if change.is_lower and after <= (1 - _LEAST_FALL) * before:
        return Finding("learned", f"{said}.")
    why = f"which is under {_LEAST_FALL:.0%}" if change.is_lower else "which chance could do"
    if change.rows < FEWEST_HELD_OUT or _has_memorised(evidence):
        return Finding("unproven", f"{said}, {why}.", next=steps.compare())
    return Finding("unproven", f"{said}, {why}.", "undertrained", steps.train_longer())


def _rate(evidence: Evidence, steps: NextSteps) -> Finding | None:
    """A rate that is too high shows as a training loss that ends, or peaks, far above its start."""
    if len(losses := evidence.losses) < 2:
        return None
    rate, window = evidence.settings.optimizer.learning_rate, max(1, len(losses) // 10)
    means = np.convolve(losses, np.ones(window) / window, "valid")
    # Batches differ, and the first steps may be harmed already, so take the harder of two starts.
    start = max(losses[0], evidence.summary.eval_loss_before or 0)
    high = f"The learning rate of {rate:g} is too high"
    if means[-1] > _BLOWN_UP * start + 0.5:
        reason = f"{high}: the training loss rose from {losses[0]:.2f} to {means[-1]:.2f}."
        return Finding("diverged", reason, "rate", steps.lower_rate())
    # One that recovers leaves a model that has lost what it knew, and writes the likeliest answer.
    before, after = evidence.summary.chat_loss_before, evidence.summary.chat_loss_after
    if rate < _HIGH_RATE * steps.usual_rate or _has_memorised(evidence):
        return None
    if means.max() > _BLOWN_UP * start:
        sign = f"the training loss leapt to {means.max():.2f}"
    elif before and after and after > _RUINED * before:
        sign = f"the loss on ordinary chat is {after / before:.1f} times what it was"
    elif means[-1] > losses[0]:
        sign = "the training loss did not fall"
    else:
        return None
    reason = f"{high}, most likely: {sign}, and the default is {steps.usual_rate:g}."
    return Finding(
        "learned" if _has_gained(evidence) else "unproven", reason, "rate", steps.lower_rate()
    )


def _skipped_steps(evidence: Evidence, steps: NextSteps) -> Finding | None:
    if not (skipped := evidence.summary.skipped_steps):
        return None
    reason = (
        f"{skipped:,} of {evidence.summary.steps:,} steps were not finite, and trained nothing."
    )
    if skipped > _MOST_SKIPPED * evidence.summary.steps:
        return Finding("unproven", reason, "skipped", steps.lower_rate())
    return Finding("learned", reason)


def _no_signal(evidence: Evidence, steps: NextSteps) -> Finding | None:
    if (evidence.flat_groups or 0) < _MOSTLY_FLAT or _has_gained(evidence):
        return None
    reason = (
        f"In {evidence.flat_groups:.0%} of the groups, every reply got the same reward, which "
        "teaches nothing. Check the reward on the report's sampled replies. If none is ever right, "
        "first train on some answers."
    )
    more = steps.again(generations=2 * evidence.settings.objective.generations)
    return Finding("unproven", reason, "flat_groups", more)


def _facts(evidence: Evidence, steps: NextSteps) -> Finding | None:
    scored, trained = evidence.held_out, evidence.trained
    if not (evidence.asks_facts and trained and trained.name in ("fact_recall", "exact_match")):
        return None
    if evidence.questions or (scored and scored.after.value >= _FAILING):
        return None
    reason = (
        "The rows ask for facts, each in about one wording. Training on those teaches their style, "
        "which lowers the loss, and seldom an answer to a question in other words."
    )
    return Finding("unproven", reason, "facts", steps.teach())


def _style_only(evidence: Evidence, steps: NextSteps) -> Finding | None:
    known = evidence.facts_known
    if evidence.questions or len(known) < _FEWEST_FACTS or np.mean(known) >= _FAILING:
        return None
    reason = (
        f"Its replies have only {sum(known)} of the {len(known)} names and numbers in the right "
        "answers. It has taken on their style, which lowers the loss, and not their facts."
    )
    return Finding("unproven", reason, "facts", steps.teach())


def _too_little_training(evidence: Evidence, steps: NextSteps) -> Finding | None:
    if not (trained := evidence.trained) or trained.name not in LEARNABLE_METRICS:
        return None
    if (value := float(np.mean(trained.rows))) >= _MASTERED:
        return None
    scores = f"it scores {value:.0%} on {len(trained.rows)} of its own training rows"
    if value < _FAILING or not _has_gained(evidence):
        reason = f"It has trained too little: {scores}."
        return Finding("unproven", reason, "undertrained", steps.train_longer())
    return Finding("learned", f"It can gain more: {scores}.", "undertrained", steps.train_longer())


def _overfitting(evidence: Evidence, steps: NextSteps) -> Finding | None:
    summary, scored, trained = evidence.summary, evidence.held_out, evidence.trained
    at_best: Status = "learned" if _has_gained(evidence) else "unproven"
    if best := summary.best_step:
        reason = f"After step {best:,} of {summary.steps:,} it got worse on the held-out rows"
        if summary.result_step == best:
            return Finding(at_best, f"{reason}, so that step is the result.", "overfit")
        return Finding(at_best, f"{reason}.", "overfit", steps.again(max_steps=best))
    if scored and trained and trained.name in LEARNABLE_METRICS:
        if not trained.value >= _MASTERED > scored.after.value + 0.15:
            return None
        gap = f"It scores {trained.value:.0%} on its own training rows"
    elif _has_memorised(evidence):
        gap = f"Its training loss is down to {_last_loss(evidence):.2f}"
    else:
        return None
    reason = f"{gap}, so it has overfitted. More rows would help, and more epochs would not."
    shorter = None if at_best == "learned" else steps.again(max_steps=max(1, summary.steps // 4))
    return Finding(at_best, reason, "overfit", None if scored else shorter)


def _unsound_rows(evidence: Evidence, steps: NextSteps) -> Finding | None:
    scored, summary = evidence.scored, evidence.summary
    change = summary.metric_change or summary.eval_loss_change
    if evidence.leaked > _LEAKY and not evidence.questions:
        reason = f"{evidence.leaked:.0%} of the evaluation data is in the training data too."
        return Finding("unproven", reason, "leaked", steps.hold_out_more())
    rows = len(scored.after.rows) if scored else change and int(change["rows"])
    if not rows or rows >= FEWEST_HELD_OUT:
        return None
    noun = "question" if evidence.questions else "held-out row"
    reason = (
        f"It has only {count(rows, noun)} to be judged by, and a verdict needs {FEWEST_HELD_OUT}."
    )
    if evidence.questions:
        reason = f"{reason} Write more in a file, and measure them with --questions."
        return Finding("unproven", reason, "few_rows", steps.use(is_a_chat_model=True))
    if (
        change
        and int(change["rows"]) >= FEWEST_HELD_OUT
        and rows == evidence.settings.evaluation.samples
    ):
        reason = f"{reason} More were held out, but --samples had only those answered."
        return Finding("unproven", reason, "few_rows", steps.compare())
    if steps.examples < 2 * FEWEST_HELD_OUT:
        return Finding(
            "unproven", f"{reason} Add more rows, or name some with --eval-data.", "few_rows"
        )
    return Finding("unproven", reason, "few_rows", steps.hold_out_more())


def _retrieval_is_better(evidence: Evidence, _: NextSteps) -> Finding | None:
    taught, open_book = evidence.summary.recall_after, evidence.summary.recall_open_book
    if taught is None or open_book is None or open_book < taught + _RETRIEVALS_LEAD:
        return None
    reason = (
        "With a passage looked up and put in its prompt, the untrained model gets "
        f"{open_book:.0%}. Retrieval would serve better, if you have room for it."
    )
    return Finding("learned", reason)


def _stopped_early(evidence: Evidence, steps: NextSteps) -> Finding | None:
    if not evidence.summary.stopped_early:
        return None
    if evidence.summary.stopped_by_callback:
        return Finding("learned", f"A callback stopped it at step {evidence.summary.steps:,}.")
    waited = count(evidence.settings.evaluation.patience or 0, "evaluation")
    return Finding(
        "learned", f"It stopped at step {evidence.summary.steps:,}, after {waited} with no gain."
    )


def _has_gained(evidence: Evidence) -> bool:
    """Whether the run's measure is clearly better than the base's and a guess."""
    if scored := evidence.scored:
        low = scored.after.intervals[scored.after.name][0]
        return scored.change.is_higher and not low <= scored.guessing < 1
    summary = evidence.summary
    own, loss = _difference(summary.metric_change), _difference(summary.eval_loss_change)
    if own is None:
        return bool(loss and loss.is_lower)
    # Against a reference, accuracy starts at chance, and only a rise in it is a gain.
    by_loss = summary.objective in ("orpo", "simpo") and loss and loss.is_lower and own.change >= 0
    return own.is_higher or bool(by_loss and min(summary.metrics_before.values()) >= _MASTERED)


def _difference(values: dict[str, Any] | None) -> Difference | None:
    return Difference(**values) if values else None


def _has_memorised(evidence: Evidence) -> bool:
    """Whether the training loss has ended far below the held-out loss."""
    held_out = evidence.summary.eval_loss_after
    if held_out is None or evidence.questions or not evidence.losses:
        return False
    return _last_loss(evidence) < min(held_out / 2 - 0.1, evidence.losses[0] / 2)


def _last_loss(evidence: Evidence) -> float:
    return float(np.mean(evidence.losses[-max(1, len(evidence.losses) // 10) :]))


_CHECKS: tuple[Check, ...] = (
    _rate,
    _skipped_steps,
    _no_signal,
    damage.degenerate_replies,
    _facts,
    _style_only,
    _too_little_training,
    _unsound_rows,
    _overfitting,
    damage.unstopped_replies,
    damage.lost_chat,
    _retrieval_is_better,
    _stopped_early,
)
