"""Asking a model questions: the user's own, and rows of the data. Recall is the share it knows."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from tunesmith.config import DataOptions, ReplyOptions
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.prompts import with_context
from tunesmith.data.formats.questions import read_questions
from tunesmith.data.references import Reference, References
from tunesmith.data.replies import states
from tunesmith.data.sources.find import require_sources
from tunesmith.errors import DataError
from tunesmith.evaluation.retrieval import Index
from tunesmith.inference import batched, generate
from tunesmith.inference.engine import Engine
from tunesmith.inference.generate import Reply
from tunesmith.ops.sequence import TokenSequence
from tunesmith.runs.answers import REPLY_TOKENS, Answer, Kind

_CANDIDATES = 64  # examples to choose the samples from
_MAX_SAMPLE_TOKENS = 256
_DOCUMENT_PROMPT_TOKENS = 48  # how much of a document the model is given to continue


def from_files(
    kind: Kind,
    files: list[str] | None,
    chat: ChatFormat,
    options: DataOptions,
    context: int | None,
    passages: Sequence[str] = (),
) -> list[Answer]:
    """The questions in `files`, tokenised as prompts, with their expected answers.

    Each prompt begins with the one of `passages` that suits it best, if that fits.
    """
    if not files:
        return []
    # The options that name columns are for the training data, but may suit these files too.
    reading = DataOptions.parse(
        options.model_dump(include={"system", "prompt_column", "answer_column", "keep_secrets"})
    )
    found, index = [], Index(passages)
    for question in read_questions(require_sources(files, reading), reading):
        try:
            ids = generate.prompt_ids(chat, question.asked, context)
        except DataError as error:
            raise DataError(f"{question.where}: {error.problem}", "Correct that row.") from None
        if passages:
            with suppress(DataError):
                asked = with_context(question.asked, passages[index.best(question.text)])
                ids = generate.prompt_ids(chat, asked, context)
        longest = max(len(chat.tokenizer.encode(answer)) for answer in question.answers)
        limit = max(REPLY_TOKENS, room_for(longest))
        found.append(
            Answer(kind, question.text, list(question.answers), ids, chat.stop_ids, limit=limit)
        )
    return found


def from_references(
    kind: Kind, references: Sequence[Reference], chat: ChatFormat, limit: int | None = None
) -> list[Answer]:
    """Rows of the data as questions. Every reply has room for the longest of their answers."""
    limit = limit or room_for(max((one.answer_tokens for one in references), default=0))
    stops = chat.stop_ids
    return [Answer(kind, r.prompt, [r.answer], r.ids, stops, limit=limit) for r in references]


def samples(examples: Subset, count: int, chat: ChatFormat) -> list[Answer]:
    """Prompts whose replies are shown and not scored: the `count` shortest of some examples."""
    if not count:
        return []
    if chats := References(chat).sample(examples, max(count, _CANDIDATES)):
        distinct = {tuple(one.ids): one for one in chats}.values()
        chosen = sorted(distinct, key=lambda one: len(one.ids) + one.answer_tokens)[:count]
        limit = 2 * max(one.answer_tokens for one in chosen) + REPLY_TOKENS
        return from_references("sample", chosen, chat, min(limit, _MAX_SAMPLE_TOKENS))
    texts = [example[0] for example in examples.take(slice(max(count, _CANDIDATES)))]
    found = [_continuation(text, chat) for text in texts if len(text) > 1 and text.ids.min() >= 0]
    return list({tuple(one.ids): one for one in found}.values())[:count]


def room_for(answer_tokens: int) -> int:
    """The tokens that a reply may have, so that a right one which is a little wordier fits."""
    return answer_tokens + answer_tokens // 4 + 8


def ask(
    engine: Engine,
    chat: ChatFormat,
    answers: Sequence[Answer],
    context: int | None,
    between: Callable[[], None] = lambda: None,
) -> list[Reply]:
    """The model's greedy reply to each question, with no document in the prompt.

    `context` is the model's context length, and `between` is called between decoding steps.
    """
    requests = []
    for answer in answers:
        max_new_tokens = min(answer.limit, context - len(answer.ids)) if context else answer.limit
        options = ReplyOptions.parse({"max_new_tokens": max(1, max_new_tokens)})
        requests.append(generate.Request(answer.ids, answer.stops, options))
    return batched.write_all(engine, chat.tokenizer, requests, between)


def is_right(answer: Answer, reply: str | None) -> bool:
    """Whether `reply` states one of the expected answers, as whole words."""
    return any(states(reply or "", expected) for expected in answer.expected)


def shares(answers: Sequence[Answer], kind: Kind) -> tuple[float | None, float | None]:
    """Recall on the questions of one kind, before and after training, or None if there are none."""
    if not (chosen := [answer for answer in answers if answer.kind == kind]):
        return None, None
    before, after = np.mean([[is_right(a, a.before), is_right(a, a.after)] for a in chosen], 0)
    return float(before), float(after)


def _continuation(sequence: TokenSequence, chat: ChatFormat) -> Answer:
    """The start of a text as a prompt, and how it goes on."""
    first, decode, stops = (
        int(sequence.trained.argmax()),
        chat.tokenizer.decode,
        chat.declared_stops,
    )
    length = max(first, min(_DOCUMENT_PROMPT_TOKENS, len(sequence) // 2))
    ids, rest = sequence.ids[:length].tolist(), sequence.ids[length:][:REPLY_TOKENS].tolist()
    end = next((place for place, id_ in enumerate(rest) if id_ in stops), len(rest))
    return Answer("sample", decode(ids), [decode(rest[:end])], ids, stops, should_stop=False)
