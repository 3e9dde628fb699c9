"""The questions that a model is asked: rows of the data, and the user's own, for recall.

A run asks them before and after training, within a small share of its cost.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tunesmith.config import DataOptions, Options
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.prompts import with_context
from tunesmith.data.formats.questions import read_questions
from tunesmith.data.prompting import Prompting
from tunesmith.data.references import Reference, References
from tunesmith.data.sources.find import require_sources
from tunesmith.errors import DataError
from tunesmith.evaluation import metrics
from tunesmith.evaluation.retrieval import Index, read_passages
from tunesmith.inference.request import prompt_ids
from tunesmith.ops.sequence import TokenSequence
from tunesmith.runs.answers import REPLY_TOKENS, Answer, Kind
from tunesmith.setup import defaults
from tunesmith.setup.run_spec import RunSpec
from tunesmith.setup.task import Subject

# Samples are prompts of free text, whose replies are shown and not scored.
_SAMPLES = 4
_CHECKED_SAMPLES = 12  # where the loss is not enough, to see if replies stop and know their facts
_CANDIDATES = 64  # examples to choose the samples from
_MAX_SAMPLE_TOKENS = 256
_DOCUMENT_PROMPT_TOKENS = 48  # how much of a document the model is given to continue

_FEWEST_SCORED, _MOST_SCORED = 20, 1000  # held-out rows
_TRAINED_ROWS = 20
_DECODING_COST = 2  # of a generated token, in tokens of a forward pass
_SHARE_OF_RUN = 0.05  # that the replies may cost. The held-out losses take as much again.
_LEAST_BUDGET = 40_000  # in tokens of a forward pass: even a short run deserves a sound verdict


def questions_for(spec: RunSpec, own_metric: metrics.Metric | None) -> list[Answer]:
    """All that a run asks its model. Raises now if the metric cannot score one of these rows."""
    settings, chat, evaluation = spec.settings, spec.chat, spec.settings.evaluation
    is_slow = spec.plan.levers.stream_layers or spec.plan.levers.shard
    count = 0 if evaluation.samples is None and is_slow else evaluation.samples
    subject = None
    learns_chats = settings.traits.learns_text and spec.data.train.has_chats
    if count != 0 and learns_chats and evaluation.metric in ("loss", "fact_recall"):
        subject = Subject.of(spec.data.train, chat)

    if count != 0 and (metric := own_metric or metrics.built_in(evaluation.metric, chat)):
        rows = _scored_rows(spec, count)
        for row in without_reasoning(rows[:1], chat):
            metric(metrics.Response(row.prompt, row.expected[0], row.expected[0]))
    else:
        rows = _samples(spec, count, has_facts=subject is not None)
    if subject:
        rows = [replace(row, facts=subject.facts_in(row.expected[0], row.ids)) for row in rows]

    read = partial(from_files, chat, spec.prompting, settings, spec.base.context)
    rows += read("question", evaluation.questions)
    if passages := read_passages(evaluation.passages, settings.data.keep_secrets):
        rows += read("open_book", evaluation.questions, passages)
    return rows + read("other", evaluation.other_questions)


def from_files(
    chat: ChatFormat,
    trained: Prompting,
    options: Options,
    context: int | None,
    kind: Kind,
    files: list[str] | None,
    passages: Sequence[str] = (),
) -> list[Answer]:
    """The questions in `files`. Each begins with the best suited of `passages`, if that fits."""
    if not files:
        return []
    # The options that name columns are for the training data, but may suit these files too.
    names = ("prompt_column", "answer_column", "keep_secrets")
    reading = DataOptions.parse(
        {name: options[name] for name in names} | {"system": trained.system}
    )
    found, index = [], Index(passages)
    for question in read_questions(require_sources(files, reading), reading):
        arguments = trained.chat_template_kwargs | question.asked.chat_template_kwargs
        asked = replace(question.asked, chat_template_kwargs=arguments)
        try:
            ids = prompt_ids(chat, asked, context)
        except DataError as error:
            raise DataError(f"{question.where}: {error.problem}", "Correct that row.") from None
        if passages:
            with suppress(DataError):
                asked = with_context(asked, passages[index.best(question.text)])
                ids = prompt_ids(chat, asked, context)
        expected = list(question.answers)
        longest = max(len(chat.tokenizer.encode(answer)) for answer in expected)
        limit = max(REPLY_TOKENS, _room_for(longest))
        found.append(Answer(kind, question.text, expected, ids, chat.stop_ids, limit=limit))
    return found


def from_references(
    kind: Kind, rows: Sequence[Reference], chat: ChatFormat, limit: int | None = None
) -> list[Answer]:
    """Rows of the data as questions. By default, each reply has room for the longest answer."""
    limit, stops = limit or _room_for_all(rows), chat.stop_ids
    return [Answer(kind, row.prompt, [row.answer], row.ids, stops, limit=limit) for row in rows]


def without_reasoning(asked: Sequence[Answer], chat: ChatFormat) -> list[Answer]:
    """Questions as they are scored: their right answers and their replies without reasoning."""
    parser = chat.parser
    return [
        replace(
            one,
            expected=[parser.parse_answer(answer).said for answer in one.expected],
            before=one.before and parser.parse(one.before, one.ids).said,
            after=one.after and parser.parse(one.after, one.ids).said,
        )
        for one in asked
    ]


def _scored_rows(spec: RunSpec, count: int | None) -> list[Answer]:
    """Held-out rows, and some training rows, which show whether the run was long enough."""
    reader, examples = References(spec.chat), spec.batches.examples
    held_out = reader.sample(spec.held_out, count or _MOST_SCORED)
    if count is None and held_out and (affordable := _affordable(spec, held_out)) < len(held_out):
        held_out = reader.sample(spec.held_out, affordable)
    trained = reader.sample(examples, _TRAINED_ROWS) if isinstance(examples, Subset) else []
    limit = _room_for_all(held_out + trained)
    return [
        *from_references("held_out", held_out, spec.chat, limit),
        *from_references("trained", trained, spec.chat, limit),
    ]


def _affordable(spec: RunSpec, rows: list[Reference]) -> int:
    """How many such rows can be answered twice. A base model may well write up to the limit."""
    limit, batches = _room_for_all(rows), spec.batches
    cost = sum(2 * len(row.ids) + _DECODING_COST * (limit + row.answer_tokens) for row in rows)
    run_cost = defaults.training_cost(batches.steps, batches.batch_size, batches.examples)
    budget = max(_LEAST_BUDGET, _SHARE_OF_RUN * run_cost)
    return max(_FEWEST_SCORED, int(budget * len(rows) / cost) - _TRAINED_ROWS // 2)


def _samples(spec: RunSpec, count: int | None, has_facts: bool) -> list[Answer]:
    """Prompts for a run that has no metric. A reply must stop if the data's own answer would."""
    traits, chat = spec.settings.traits, spec.chat
    if count is None:
        count = _CHECKED_SAMPLES if has_facts or not traits.learns_text else _SAMPLES
    examples = spec.held_out if len(spec.held_out) else Subset.whole(spec.data.train)
    rows = _shortest(examples, count, chat) if count else []
    if traits.samples:
        limit = spec.settings.objective.max_new_tokens
        return [replace(row, limit=limit or row.limit) for row in rows]
    if traits.ranks_answers:  # a preference may make replies longer than any answer in the data
        rows = [replace(row, limit=_MAX_SAMPLE_TOKENS) for row in rows]
    needed = [_room_for(len(chat.tokenizer.encode(row.expected[0]))) for row in rows]
    return [
        replace(row, should_stop=row.should_stop and tokens <= row.limit)
        for row, tokens in zip(rows, needed, strict=True)
    ]


def _shortest(examples: Subset, count: int, chat: ChatFormat) -> list[Answer]:
    """The `count` shortest of some chats, or the beginnings of that many documents."""
    if chats := References(chat).sample(examples, max(count, _CANDIDATES)):
        distinct = {tuple(row.ids): row for row in chats}.values()
        chosen = sorted(distinct, key=lambda row: len(row.ids) + row.answer_tokens)[:count]
        limit = 2 * max(row.answer_tokens for row in chosen) + REPLY_TOKENS
        return from_references("sample", chosen, chat, min(limit, _MAX_SAMPLE_TOKENS))
    texts = [example[0] for example in examples.take(slice(max(count, _CANDIDATES)))]
    found = [_continuation(text, chat) for text in texts if len(text) > 1 and text.ids.min() >= 0]
    return list({tuple(row.ids): row for row in found}.values())[:count]


def _continuation(text: TokenSequence, chat: ChatFormat) -> Answer:
    """The start of a document as a prompt, with the tokens that follow as its answer."""
    decode, stops = chat.tokenizer.decode, chat.declared_stops
    length = max(int(text.trained.argmax()), min(_DOCUMENT_PROMPT_TOKENS, len(text) // 2))
    ids, rest = text.ids[:length].tolist(), text.ids[length:][:REPLY_TOKENS].tolist()
    end = next((place for place, token in enumerate(rest) if token in stops), len(rest))
    return Answer("sample", decode(ids), [decode(rest[:end])], ids, stops, should_stop=False)


def _room_for(answer_tokens: int) -> int:
    """The tokens that a reply may have, so that a right one fits even if it is a little wordier."""
    return answer_tokens + answer_tokens // 4 + 8


def _room_for_all(rows: Sequence[Reference]) -> int:
    return _room_for(max((row.answer_tokens for row in rows), default=0))
