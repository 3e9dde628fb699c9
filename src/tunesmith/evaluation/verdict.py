"""The verdict on a finished run: learned, unproven, worse or diverged, with why and what next.

A paired test of the run's main measure comes first. Then each check may add a remark that limits
the verdict, and the gravest remark decides.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np

from tunesmith.config import LEARNABLE_METRICS
from tunesmith.data.batching.ordering import FEWEST_HELD_OUT
from tunesmith.data.replies import states
from tunesmith.data.tally import count
from tunesmith.evaluation import metrics
from tunesmith.evaluation.record import NextSteps, RunRecord, responses_of
from tunesmith.evaluation.result import Evaluation
from tunesmith.evaluation.statistics import Difference, paired
from tunesmith.objectives.traits import RowKind
from tunesmith.runs.summary import Status, Verdict
from tunesmith.setup.task import asks_a_fact, is_narrow

_LEAST_FALL = 0.03  # of the held-out loss
_BLOWN_UP = 1.25  # times the first training loss
_HIGH_RATE = 4  # times the default learning rate
_FAILING, _MASTERED = 0.5, 0.9  # scores
_FORGETTING, _RUINED = 1.25, 2.5  # times the loss on ordinary chats before training
_MOST_LEAKED = 0.2  # of the evaluation data
_MOST_SKIPPED = 0.05  # of the steps
_MOST_FLAT = 0.9  # of the groups of rollouts
_FEWEST_FACTS = 4
_RETRIEVALS_LEAD = 0.1  # of open-book recall over the trained model's
_SYMPTOMS_OF_THE_RATE = ("undertrained", "overfit", "forgetting")


class Remark(NamedTuple):
    """What one check has found."""

    at_best: Status  # the best verdict that it leaves open
    reason: str
    cause: str | None = None
    next: str | None = None


def judge(before: Evaluation, after: Evaluation, run: RunRecord) -> Verdict:
    """The verdict. A run has learned only if a paired test on held-out rows shows it."""
    checks = _Checks(before, after, run)
    main, others = checks.main_measure(), checks.others()
    if any(one.cause == "rate" and one.at_best != "learned" for one in others):
        others = [one for one in others if one.cause not in _SYMPTOMS_OF_THE_RATE]
    status = max((one.at_best for one in (main, *others)), key=get_args(Status).index)
    # A check that explains a failure knows the remedy better than the bare measurement does.
    ranked = sorted([*others, main], key=lambda one: one.at_best == "learned")
    return Verdict(
        status,
        reasons=[one.reason for one in (main, *others)],
        next=next((one.next for one in ranked if one.next), checks.steps.use()),
        causes=list(dict.fromkeys(one.cause for one in ranked if one.cause)),
    )


class _Checks:
    """The checks on one run, with the figures that several of them need."""

    def __init__(self, before: Evaluation, after: Evaluation, run: RunRecord) -> None:
        self.before, self.after, self.run = before, after, run
        self.summary, self.settings, self.steps = run.summary, run.settings, NextSteps(run)
        self.trained = run.on_training_rows()

        # Replies are judged by the recall questions if there are any, or else by the metric.
        self.old, self.new = _judged(before), _judged(after)
        self.guessing = 0.0 if after.answers else score_of_guessing(after, run.metric)
        self.reply_change = None
        if self.new.metrics:
            self.reply_change = paired(self.old.row_scores, self.new.row_scores)
        self.own_change = Difference.from_json(run.summary.metric_change)  # accuracy or reward
        self.loss_change = Difference.from_json(run.summary.eval_loss_change)

    def main_measure(self) -> Remark:
        if self.reply_change:
            return self._by_replies(self.reply_change)
        return self._by_objective(self.own_change) if self.own_change else self._by_loss()

    def others(self) -> list[Remark]:
        """The first of equally grave remarks names the next step, so causes precede symptoms."""
        remarks = [
            self._learning_rate(),
            self._skipped_steps(),
            self._flat_groups(),
            self._degenerate_replies(),
            self._facts_in_one_wording(),
            self._style_without_facts(),
            self._too_little_training(),
            self._unsound_rows(),
            self._overfitting(),
            self._unstopped_replies(),
            self._lost_chat(),
            self._retrieval_is_better(),
            self._stopped_early(),
        ]
        return [remark for remark in remarks if remark]

    def _by_replies(self, change: Difference) -> Remark:
        old, new, name, steps = self.old, self.new, self.new.metric, self.steps
        first, last = old.metrics[name], new.metrics[name]
        rows = count(change.rows, "question" if name == "recall" else "held-out row")
        said = _went(name, first, last, rows, new.intervals[name])
        if change.is_lower:
            # A model that is halfway to a new style repeats itself, which a lower rate makes worse.
            if self.loss_change and self.loss_change.is_lower and new.unstopped > old.unstopped:
                return Remark("worse", said, "unstopped", steps.train_longer())
            return Remark("worse", said, next=steps.lower_rate())
        if not change.is_higher:
            is_all_right = first == last == 1 and name in metrics.TITLES
            why = "These rows are too easy to show a gain." if is_all_right else _unproven(change)
            return Remark("unproven", f"{said} {why}", next=steps.compare())
        if self.guessing and new.intervals[name][0] <= self.guessing < 1:
            guessed = metrics.shown(name, self.guessing)
            reason = f"{said} Always giving the commonest answer would score {guessed}."
            return Remark("unproven", reason, "guessing", steps.train_longer())
        if name in ("recall", "fact_recall") and last < _FAILING:
            return Remark("unproven", f"{said} That is under half.", next=steps.train_longer())
        return Remark("learned", said)

    def _by_objective(self, change: Difference) -> Remark:
        """By preference accuracy or reward, on the held-out rows."""
        summary, steps = self.summary, self.steps
        name, last = next(iter(summary.metrics.items()))
        rows = count(change.rows, "held-out prompt" if name == "reward" else "held-out pair")
        said = _went(name, summary.metrics_before[name], last, rows, summary.intervals[name])
        if change.is_lower:
            return Remark("worse", said, next=steps.lower_rate())
        if change.is_higher:
            caution = " A reward can be gamed, so read the replies in the report."
            return Remark("learned", said + caution if name == "reward" else said)
        if self._has_gained():  # the pairs that it ranked rightly before have moved apart
            losses = f"{self.before.loss:.3f} to {self.after.loss:.3f}"
            return Remark("learned", f"{said} The loss on those pairs fell from {losses}.")
        reason = f"{said} {_unproven(change)}"
        if change.rows < FEWEST_HELD_OUT or self._has_memorised():
            return Remark("unproven", reason, next=steps.hold_out_more())
        return Remark("unproven", reason, "undertrained", steps.train_longer())

    def _by_loss(self) -> Remark:
        first, last, change, steps = self.before.loss, self.after.loss, self.loss_change, self.steps
        if first is None or last is None:
            reason = "Nothing was held out, so nothing shows how the model does on new rows."
            if self.trained.metrics:
                reason += f" It {self._scores(self.trained.metrics[self.trained.metric])}."
            can_hold_out = len(self.run.tokens) >= 2 * FEWEST_HELD_OUT
            command = steps.hold_out_more() if can_hold_out else None
            return Remark("unproven", reason, "few_rows", command)

        traits = self.settings.traits
        name = "Held-out loss" if self.settings.objective.teacher_writes else traits.loss_title
        said = f"{name} went from {first:.3f} to {last:.3f}"
        if change:
            said += (
                f" (95% interval: {max(0, first + change.low):.3f} to {first + change.high:.3f})"
            )
        if last > first and ((change and change.is_higher) or _has_blown_up(first, last)):
            return Remark("worse", f"{said}.", next=steps.lower_rate())
        if self.settings.evaluation.metric != "loss":
            reason = f"{said}, but no replies were written, so the task's own metric is unknown."
            return Remark("unproven", reason, "unmeasured", steps.compare())
        if change is None and traits.rows is RowKind.LABELLED:
            reason = f"{said}, but the held-out answers all have the same label."
            return Remark("unproven", reason, "few_rows", steps.hold_out_more())
        if change is None:
            reason = f"{said}, but the difference could not be tested."
            return Remark("unproven", reason, "unmeasured", steps.compare())
        if change.is_lower and last <= (1 - _LEAST_FALL) * first:
            return Remark("learned", f"{said}.")
        why = f"The fall is under {_LEAST_FALL:.0%}." if change.is_lower else _unproven(change)
        if change.rows < FEWEST_HELD_OUT or self._has_memorised():
            return Remark("unproven", f"{said}. {why}", next=steps.compare())
        return Remark("unproven", f"{said}. {why}", "undertrained", steps.train_longer())

    def _learning_rate(self) -> Remark | None:
        """A rate that is too high makes the training loss end, or peak, far above its start."""
        losses, rate = self.run.losses, self.settings.optimizer.learning_rate
        if len(losses) < 2:
            return None
        window = max(1, len(losses) // 10)
        means = np.convolve(losses, np.ones(window) / window, "valid")
        # Batches differ, and the first steps may be harmed already, so take the higher start.
        start = max(losses[0], self.before.loss or 0)
        too_high = f"The learning rate of {rate:g} is too high"
        if _has_blown_up(start, means[-1]):
            reason = f"{too_high}: the training loss rose from {losses[0]:.2f} to {means[-1]:.2f}."
            return Remark("diverged", reason, "rate", self.steps.lower_rate())
        if rate < _HIGH_RATE * self.run.usual_rate or self._has_memorised():
            return None
        # A run that recovers from a spike leaves a model that has lost what it knew.
        if means.max() > _BLOWN_UP * start:
            sign = f"the training loss leapt to {means.max():.2f}"
        elif self._chat_loss_ratio() > _RUINED:
            sign = f"the loss on ordinary chat is {self._chat_loss_ratio():.1f} times what it was"
        elif means[-1] > losses[0]:
            sign = "the training loss did not fall"
        else:
            return None
        reason = f"{too_high}, most likely: {sign}, and the default is {self.run.usual_rate:g}."
        at_best: Status = "learned" if self._has_gained() else "unproven"
        return Remark(at_best, reason, "rate", self.steps.lower_rate())

    def _skipped_steps(self) -> Remark | None:
        skipped, total = self.summary.skipped_steps, self.summary.steps
        reason = f"{skipped:,} of {total:,} steps had a NaN or an infinity, and were skipped."
        if skipped > _MOST_SKIPPED * total:
            return Remark("unproven", reason, "skipped", self.steps.lower_rate())
        return Remark("learned", reason) if skipped else None

    def _flat_groups(self) -> Remark | None:
        if (self.run.flat_groups or 0) < _MOST_FLAT or self._has_gained():
            return None
        reason = (
            f"For {self.run.flat_groups:.0%} of the prompts, every sampled reply got the same "
            "reward, which teaches nothing. Check the reward on the replies in the report. If none "
            "is ever right, first train by SFT on some answers."
        )
        command = self.steps.again("generations", 2 * self.settings.objective.generations)
        return Remark("unproven", reason, "flat_groups", command)

    def _degenerate_replies(self) -> Remark | None:
        """A reward or a margin can rise while the replies turn into noise, or into nothing."""
        if not self.own_change:
            return None
        samples = self.run.asked["sample"]
        blank = sum(one.stopped_after and not one.reply("after").strip() for one in samples)
        answered = [one for one in samples if one.expected[0]]
        old = list(map(metrics.fact_recall, responses_of(answered, "before").values()))
        new = list(map(metrics.fact_recall, responses_of(answered, "after").values()))
        if blank > len(samples) / 2:
            reason = f"{blank} of {len(samples)} replies are empty."
        elif paired(old, new).is_lower and np.mean(new) < np.mean(old) / 2:
            reason = (
                f"The replies have {np.mean(new):.0%} of the terms in the data's answers, and had "
                f"{np.mean(old):.0%} before training."
            )
        else:
            return None
        if self.settings.traits.samples:
            reason += " Check that the reward pays for the right answers, and for nothing else."
        return Remark("worse", reason, "degenerate", self.steps.lower_rate())

    def _facts_in_one_wording(self) -> Remark | None:
        after = self.after
        if after.answers or self.trained.metric not in ("fact_recall", "exact_match"):
            return None
        rows = [*after.responses.values(), *self.trained.responses.values()]
        facts = sum(asks_a_fact(row.prompt, row.answer) for row in rows)
        knows_them = after.metrics.get(after.metric, 0) >= _FAILING
        if facts <= 0.8 * len(rows) or metrics.are_labels(rows) or knows_them:
            return None
        reason = (
            "The rows ask for facts, each in about one wording. That teaches their style, which "
            "lowers the loss, but seldom the answer to a question in other words."
        )
        return Remark("unproven", reason, "facts", self.steps.teach())

    def _style_without_facts(self) -> Remark | None:
        asked = self.run.asked["held_out"] + self.run.asked["sample"]
        known = [states(one.reply("after"), fact) for one in asked for fact in one.facts]
        if self.after.answers or len(known) < _FEWEST_FACTS or np.mean(known) >= _FAILING:
            return None
        reason = (
            f"The replies have only {sum(known)} of the {len(known)} names and numbers in the "
            "right answers. The model has learned the style of the answers, which lowers the loss, "
            "but not their facts."
        )
        return Remark("unproven", reason, "facts", self.steps.teach())

    def _too_little_training(self) -> Remark | None:
        if self.trained.metric not in LEARNABLE_METRICS:
            return None
        if (score := float(np.mean(self.trained.row_scores))) >= _MASTERED:
            return None
        scores, command = f"it {self._scores(score)}", self.steps.train_longer()
        if score < _FAILING or not self._has_gained():
            reason = f"The model has trained too little: {scores}."
            return Remark("unproven", reason, "undertrained", command)
        return Remark("learned", f"The model can gain more: {scores}.", "undertrained", command)

    def _unsound_rows(self) -> Remark | None:
        """Rows that were trained on, or too few rows, cannot show what the model has learned."""
        steps, has_questions = self.steps, bool(self.after.answers)
        if self.run.leaked > _MOST_LEAKED and not has_questions:
            reason = f"{self.run.leaked:.0%} of the evaluation data is in the training data too."
            return Remark("unproven", reason, "leaked", steps.hold_out_more())
        change = self.own_change or self.loss_change
        held_out = change.rows if change else 0
        rows = len(self.new.row_scores) or held_out
        if not 0 < rows < FEWEST_HELD_OUT:
            return None
        few = count(rows, "question" if has_questions else "held-out row")
        reason = f"The run has only {few} to be judged by, and a verdict needs {FEWEST_HELD_OUT}."
        if has_questions:
            reason += " Write more in a file, and measure them with --questions."
            return Remark("unproven", reason, "few_rows", steps.chat())
        if held_out >= FEWEST_HELD_OUT and rows == self.settings.evaluation.samples:
            reason += " More were held out, but --samples had only those answered."
            return Remark("unproven", reason, "few_rows", steps.compare())
        if len(self.run.tokens) < 2 * FEWEST_HELD_OUT:
            reason += " Add more rows, or name some with --eval-data."
            return Remark("unproven", reason, "few_rows")
        return Remark("unproven", reason, "few_rows", steps.hold_out_more())

    def _overfitting(self) -> Remark | None:
        summary, after, trained = self.summary, self.after, self.trained
        at_best: Status = "learned" if self._has_gained() else "unproven"
        if best := summary.best_step:
            reason = f"After step {best:,} of {summary.steps:,}, the held-out rows scored worse"
            if summary.result_step == best:
                return Remark(at_best, f"{reason}, so that step is the result.", "overfit")
            return Remark(at_best, f"{reason}.", "overfit", self.steps.again("max_steps", best))
        if after.metrics and trained.metric in LEARNABLE_METRICS:
            score = trained.metrics[trained.metric]
            if not score >= _MASTERED > after.metrics[after.metric] + 0.15:
                return None
            gap = f"The model scores {score:.0%} on its own training rows"
        elif self._has_memorised():
            gap = f"The model's training loss is down to {self._last_loss():.2f}"
        else:
            return None
        reason = f"{gap}, so it has overfitted. More rows would help, and more epochs would not."
        if at_best == "learned" or after.metrics:
            return Remark(at_best, reason, "overfit")
        command = self.steps.again("max_steps", max(1, summary.steps // 4))
        return Remark(at_best, reason, "overfit", command)

    def _unstopped_replies(self) -> Remark | None:
        """A model that does not end its replies is of no use, however well they begin."""
        asked, steps = self.run.asked, self.steps
        rows = [one for one in asked["sample"] if one.should_stop]
        rows = asked["held_out"] if self.after.metrics else rows
        if not rows and (share := self.run.unstopped_rollouts or 0) > 1 / 2:
            reason = f"In the last step, {share:.0%} of the sampled replies did not stop."
            return Remark("unproven", reason, "unstopped", steps.allow_longer_replies())
        if not (cut := sum(not one.stopped_after for one in rows)):
            return None
        limit = max(one.limit for one in rows)
        reason = f"{cut:,} of {len(rows):,} replies did not stop within {limit:,} tokens."
        if self.own_change:  # its objective has no loss on an answer's end to teach it to stop
            cut_before = sum(not one.stopped_before for one in rows)
            reason += f" Before training, {cut_before or 'none'} ran on like that."
            if cut - cut_before > len(rows) / 4:
                return Remark("unproven", reason, "unstopped", steps.lower_rate())
        if cut <= len(rows) / 2:
            return Remark("learned", reason)
        if not self.own_change:
            return Remark("unproven", reason, "unstopped", steps.train_longer())
        if self.settings.traits.samples:
            reason += " Give them more room, or have the reward ask for an end."
            return Remark("unproven", reason, "unstopped", steps.allow_longer_replies())
        reason += " Read them whole. If they never end, first train by SFT on the good answers."
        return Remark("unproven", reason, "unstopped", steps.compare())

    def _lost_chat(self) -> Remark | None:
        """Only a model for a narrow task, such as a classifier, may lose its ordinary chat."""
        ratio, metric = self._chat_loss_ratio(), self.run.metric
        if not ratio > _FORGETTING:
            return None
        reason = f"The model got worse at ordinary chat, where its loss rose by {ratio - 1:.0%}."
        preserve = self.settings.objective.preserve
        is_own_task = bool(metric and metric.own_function) and not preserve
        is_narrow_task = is_own_task or is_narrow(self.settings.evaluation.metric, self.run.tokens)
        if is_narrow_task and not self.own_change:
            reason += " If it must still chat, add --preserve 1."
            return Remark("learned", reason, "forgetting")
        command = self.steps.again("preserve", max(1, 4 * preserve))
        return Remark("unproven", reason, "forgetting", command)

    def _retrieval_is_better(self) -> Remark | None:
        taught, open_book = self.summary.recall_after, self.summary.recall_open_book
        if taught is None or open_book is None or open_book < taught + _RETRIEVALS_LEAD:
            return None
        reason = (
            f"With the right passage in its prompt, the untrained model answers {open_book:.0%} of "
            "the questions. Retrieval would serve better, if you have room for it."
        )
        return Remark("learned", reason)

    def _stopped_early(self) -> Remark | None:
        step = f"step {self.summary.steps:,}"
        if not self.summary.stopped_early:
            return None
        if self.summary.stopped_by_callback:
            return Remark("learned", f"A callback stopped the run at {step}.")
        waited = count(self.settings.evaluation.patience or 0, "evaluation")
        return Remark("learned", f"The run stopped at {step}, after {waited} with no gain.")

    def _has_gained(self) -> bool:
        """Whether the run's measure is clearly better than the base model's, and than guessing."""
        if self.reply_change:
            low, _ = self.new.intervals[self.new.metric]
            return self.reply_change.is_higher and not low <= self.guessing < 1
        loss_fell = bool(self.loss_change and self.loss_change.is_lower)
        if self.own_change is None:
            return loss_fell
        # With no reference model, accuracy may be high from the start, and only the loss can show
        # a gain. Against a reference it starts at chance.
        traits = self.settings.traits
        was_high = min(self.summary.metrics_before.values()) >= _MASTERED
        goes_by_loss = was_high and traits.ranks_answers and not traits.has_reference
        has_held = self.own_change.change >= 0
        return self.own_change.is_higher or (goes_by_loss and has_held and loss_fell)

    def _has_memorised(self) -> bool:
        """Whether the training loss has ended far below the held-out loss."""
        if self.after.loss is None or self.after.answers or not self.run.losses:
            return False
        return self._last_loss() < min(self.after.loss / 2 - 0.1, self.run.losses[0] / 2)

    def _last_loss(self) -> float:
        """The mean training loss of the last tenth of the steps."""
        losses = self.run.losses
        return float(np.mean(losses[-max(1, len(losses) // 10) :]))

    def _chat_loss_ratio(self) -> float:
        before, after = self.summary.chat_loss_before, self.summary.chat_loss_after
        return after / before if before and after else 1.0

    def _scores(self, score: float) -> str:
        shown = metrics.shown(self.trained.metric, score)
        return f"scores {shown} on {self.trained.replies} of its own training rows"


def _judged(result: Evaluation) -> Evaluation:
    """A result whose main metric is recall, if the model was asked recall questions."""
    recalled = [float(answer.right) for answer in result.answers]
    return Evaluation().with_scores({"recall": recalled}) if recalled else result


def score_of_guessing(result: Evaluation, metric: metrics.Metric | None) -> float:
    """The score of giving the commonest answer to every prompt, which takes no understanding."""
    if not metric or metric.own_function or not result.responses:
        return 0.0
    ((commonest, _),) = Counter(row.answer for row in result.responses.values()).most_common(1)
    guesses = {
        k: row._replace(reply=commonest, stopped=True) for k, row in result.responses.items()
    }
    return Evaluation(responses=guesses).scored_by(metric).metrics[metric.name]


def _went(name: str, first: float, last: float, rows: str, interval: Sequence[float]) -> str:
    change = f"went from {metrics.shown(name, first, last)} on {rows}"
    return f"{metrics.title(name)} {change} (95% interval: {metrics.shown(name, *interval)})."


def _unproven(change: Difference) -> str:
    return f"The difference is not significant (p = {change.p:.2g})."


def _has_blown_up(first_loss: float, last_loss: float) -> bool:
    return last_loss > _BLOWN_UP * first_loss + 0.5
