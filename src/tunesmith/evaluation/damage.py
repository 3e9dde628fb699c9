"""The verdict's checks for damage, which a run's own measure does not show."""

from tunesmith.evaluation.next_steps import NextSteps
from tunesmith.evaluation.record import Evidence, Finding

_FORGETTING = 1.25  # times the loss on ordinary chats


def unstopped_replies(evidence: Evidence, steps: NextSteps) -> Finding | None:
    """A model that does not end its replies is of no use, however well they begin."""
    if scored := evidence.held_out:
        cut, rows, limit = scored.after.unstopped, len(scored.after.rows), scored.limit
    else:
        samples = [one for one in evidence.samples if one.should_stop]
        cut, rows = sum(not one.stopped_after for one in samples), len(samples)
        limit = max((one.limit for one in samples), default=0)
    if not rows and (share := evidence.unstopped_rollouts or 0) > 1 / 2:
        reason = f"In its last step, {share:.0%} of the sampled replies did not stop."
        return Finding("unproven", reason, "unstopped", steps.allow_longer_replies())
    if not cut:
        return None
    reason = f"{cut:,} of {rows:,} replies did not stop within {limit:,} tokens."
    if not evidence.summary.metric_change:
        if cut > rows / 2:
            return Finding("unproven", reason, "unstopped", steps.train_longer())
        return Finding("learned", reason)
    # No loss on an answer's end is there to teach it to stop.
    before = scored.before.unstopped if scored else sum(not one.stopped_before for one in samples)
    reason = f"{reason} Before training, {before or 'none'} ran on like that."
    if cut - before > rows / 4:
        return Finding("unproven", reason, "unstopped", steps.lower_rate())
    if cut <= rows / 2:
        return Finding("learned", reason)
    if evidence.settings.objective.name == "grpo":
        reason += " Give them more room, or have the reward ask for an end."
        return Finding("unproven", reason, "unstopped", steps.allow_longer_replies())
    reason += " Read them whole. If they never end, first train by SFT on the good answers."
    return Finding("unproven", reason, "unstopped", steps.compare())


def degenerate_replies(evidence: Evidence, steps: NextSteps) -> Finding | None:
    """A reward or a margin can rise while the replies turn into noise, or into nothing."""
    if not evidence.summary.metric_change:
        return None
    samples, likeness = evidence.samples, evidence.likeness
    blank = sum(one.stopped_after and not (one.after or "").strip() for one in samples)
    if blank > len(samples) / 2:
        reason = f"{blank} of {len(samples)} replies are empty."
    elif likeness and likeness.change.is_lower and likeness.after.value < likeness.before.value / 2:
        reason = (
            f"Its replies have {likeness.after.value:.0%} of the terms in the data's answers, and "
            f"had {likeness.before.value:.0%} before training."
        )
    else:
        return None
    if evidence.settings.objective.name == "grpo":
        reason += " Check that the reward pays for the right answers, and for nothing else."
    return Finding("worse", reason, "degenerate", steps.lower_rate())


def lost_chat(evidence: Evidence, steps: NextSteps) -> Finding | None:
    """Only a model for a narrow task, such as a classifier, may lose its ordinary chat."""
    before, after = evidence.summary.chat_loss_before, evidence.summary.chat_loss_after
    if not (before and after and after > _FORGETTING * before):
        return None
    reason = f"It has got worse at ordinary chat, where its loss rose by {after / before - 1:.0%}."
    if evidence.is_narrow:
        return Finding(
            "learned", f"{reason} If it must still chat, add --preserve 1.", "forgetting"
        )
    return Finding("unproven", reason, "forgetting", steps.preserve_more())
