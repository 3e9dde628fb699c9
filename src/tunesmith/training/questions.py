"""What a run asks its model before and after training, within a small share of the run's cost."""

from dataclasses import replace

from tunesmith.data.batching.ordering import Subset
from tunesmith.data.references import Reference, References
from tunesmith.evaluation import recall, user_metric
from tunesmith.evaluation.metrics import Metric, Row, score
from tunesmith.evaluation.retrieval import read_passages
from tunesmith.runs.answers import Answer
from tunesmith.setup import defaults
from tunesmith.setup.run_spec import RunSpec
from tunesmith.setup.task import Subject

_SAMPLES = 4  # of free text, which are shown and not scored
_CHECKED_SAMPLES = 12  # where the loss is not enough, to see if replies stop and know their facts
_DRIFTING_TOKENS = 256  # a preference may make replies longer than any answer in the data
_FEWEST_SCORED, _MOST_SCORED = 20, 1000
_TRAINED_ROWS = 20
_DECODING_COST = 2  # of a written token, in tokens of a forward pass
_LEAST_BUDGET = 40_000  # such tokens: a short run is worth more than a twentieth to judge
_SHARE = 0.05  # of the run. The held-out losses take as much again.


def questions_for(spec: RunSpec, own_metric: Metric | None) -> list[Answer]:
    """Rows of the data, and the user's questions. Raises if the metric cannot score such a row."""
    settings, chat, context = spec.settings, spec.chat, spec.base.context
    is_slow = spec.plan.levers.stream_layers or spec.plan.levers.shard
    count = 0 if settings.evaluation.samples is None and is_slow else settings.evaluation.samples
    may_state_facts = count != 0 and settings.objective.name in ("sft", "distill")
    may_state_facts &= spec.data.train.has_chats and settings.evaluation.metric in (
        "loss",
        "fact_recall",
    )
    subject = Subject.of(spec.data.train, chat) if may_state_facts else None
    if count != 0 and (own_metric or settings.evaluation.metric != "loss"):
        rows = _scored_rows(spec, count)
        metric = own_metric or user_metric.built_in(settings.evaluation.metric, lambda: chat)
        for row in rows[:1]:
            score(metric, [Row(row.prompt, row.expected[0], row.expected[0])])
    else:
        rows = _samples(spec, count, has_facts=subject is not None)
    if subject:
        rows = [replace(row, facts=subject.facts_in(row.expected[0], row.ids)) for row in rows]
    # Questions are asked as they will be in use.
    reading = settings.reading.replace(system=spec.prompting.system)
    files, passages = (
        settings.evaluation.questions,
        read_passages(settings.evaluation.passages, settings.data.keep_secrets),
    )
    return [
        *rows,
        *recall.from_files("question", files, chat, reading, context),
        *recall.from_files("open_book", passages and files, chat, reading, context, passages),
        *recall.from_files("other", settings.evaluation.other_questions, chat, reading, context),
    ]


def _samples(spec: RunSpec, count: int | None, has_facts: bool) -> list[Answer]:
    """Prompts of a run that has no metric. A reply must stop if the data's own answer would."""
    settings, chat = spec.settings, spec.chat
    examples = spec.held_out if len(spec.held_out) else Subset.whole(spec.data.train)
    may_drift = settings.objective.name not in ("sft", "distill")
    usual = _CHECKED_SAMPLES if may_drift or has_facts else _SAMPLES
    rows = recall.samples(examples, usual if count is None else count, chat)
    if settings.objective.name == "grpo":
        return [replace(row, limit=settings.objective.max_new_tokens or row.limit) for row in rows]
    if may_drift:
        rows = [replace(row, limit=_DRIFTING_TOKENS) for row in rows]
    lengths = (recall.room_for(len(chat.tokenizer.encode(row.expected[0]))) for row in rows)
    return [
        replace(row, should_stop=row.should_stop and length <= row.limit)
        for row, length in zip(rows, lengths, strict=True)
    ]


def _scored_rows(spec: RunSpec, count: int | None) -> list[Answer]:
    """Held-out rows, and some training rows, which show whether it has trained for long enough."""
    reader, trained = References(spec.chat), spec.batches.examples
    held_out = reader.sample(spec.held_out, count or _MOST_SCORED)
    if count is None and (affordable := _affordable(spec, held_out)) < len(held_out):
        held_out = reader.sample(spec.held_out, affordable)
    own = reader.sample(trained, _TRAINED_ROWS) if isinstance(trained, Subset) else []
    limit = recall.room_for(max((one.answer_tokens for one in held_out + own), default=0))
    return [
        *recall.from_references("held_out", held_out, spec.chat, limit),
        *recall.from_references("trained", own, spec.chat, limit),
    ]


def _affordable(spec: RunSpec, rows: list[Reference]) -> int:
    """How many such rows can be answered twice. A base model may well write up to the limit."""
    if not rows:
        return 0
    limit = recall.room_for(max(row.answer_tokens for row in rows))
    each = sum(2 * len(row.ids) + _DECODING_COST * (limit + row.answer_tokens) for row in rows)
    batches = spec.batches
    cost = defaults.training_cost(batches.steps, batches.batch_size, batches.examples)
    budget = max(_LEAST_BUDGET, _SHARE * cost)
    return max(_FEWEST_SCORED, int(budget * len(rows) / each) - _TRAINED_ROWS // 2)
