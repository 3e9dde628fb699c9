"""Recall: asking a model questions, and counting the replies that contain the answer."""

from collections.abc import Callable, Sequence

import numpy as np

from tunesmith.config import DataOptions, ReplyOptions
from tunesmith.data.batching.ordering import Subset
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import Conversation, Message
from tunesmith.data.formats.questions import holds, read_questions
from tunesmith.data.sources.find import require_sources
from tunesmith.errors import DataError
from tunesmith.inference import batched, generate
from tunesmith.inference.engine import Engine
from tunesmith.ops.sequence import TokenSequence
from tunesmith.runs.answers import Answer, Kind

REPLY_TOKENS = 48

_CANDIDATES = 64  # examples to choose the samples from
_DOCUMENT_PROMPT_TOKENS = 48  # how much of a document the model is given to continue


def from_files(
    kind: Kind, files: list[str] | None, chat: ChatFormat, options: DataOptions, context: int | None
) -> list[Answer]:
    """The questions in `files`, tokenised as prompts, with their expected answers."""
    if not files:
        return []
    # The options that name columns are for the training data, but may suit these files too.
    reading = DataOptions.parse(
        options.model_dump(include={"system", "prompt_column", "answer_column"})
    )
    found = []
    for question in read_questions(require_sources(files, reading), reading):
        try:
            ids = generate.prompt_ids(chat, question.asked, context)
        except DataError as error:
            raise DataError(f"{question.where}: {error.problem}", "Correct that row.") from None
        found.append(Answer(kind, question.text, list(question.answers), ids, chat.stop_ids))
    return found


def from_examples(examples: Subset, count: int, chat: ChatFormat) -> list[Answer]:
    """Prompts for sample generations: the `count` shortest among the first examples."""
    sequences = [example[0] for example in examples.take(slice(_CANDIDATES))] if count else []
    found = {tuple(s.ids[: _prompt_length(s)].tolist()): s for s in sequences if len(s) > 1}
    shortest = sorted(found, key=lambda ids: max(len(ids), _DOCUMENT_PROMPT_TOKENS))[:count]
    return [_sample(list(ids), found[ids], chat) for ids in shortest]


def ask(
    engine: Engine,
    chat: ChatFormat,
    answers: Sequence[Answer],
    context: int | None,
    between: Callable[[], None] = lambda: None,
) -> list[str]:
    """The model's greedy reply to each question, with no document in the prompt.

    `context` is the model's context length, and `between` is called between decoding steps.
    """
    requests = []
    for answer in answers:
        max_new_tokens = min(REPLY_TOKENS, context - len(answer.ids)) if context else REPLY_TOKENS
        options = ReplyOptions.parse({"max_new_tokens": max(1, max_new_tokens)})
        requests.append(batched.Request(answer.ids, answer.stops, options))
    return list(map(str, batched.write_all(engine, chat.tokenizer, requests, between)))


def is_right(answer: Answer, reply: str | None) -> bool:
    """Whether `reply` contains one of the expected answers, as whole words."""
    return any(holds(reply or "", expected) for expected in answer.expected)


def shares(answers: Sequence[Answer], kind: Kind) -> tuple[float | None, float | None]:
    """Recall on the questions of one kind, before and after training, or None if there are none."""
    if not (chosen := [answer for answer in answers if answer.kind == kind]):
        return None, None
    before, after = np.mean([[is_right(a, a.before), is_right(a, a.after)] for a in chosen], 0)
    return float(before), float(after)


def _prompt_length(sequence: TokenSequence) -> int:
    first = int(sequence.trained.argmax())
    return first if first > 2 else max(first, min(_DOCUMENT_PROMPT_TOKENS, len(sequence) // 2))


def _sample(ids: list[int], sequence: TokenSequence, chat: ChatFormat) -> Answer:
    """An example as a prompt and its reference. The chat template is stripped for display."""
    decode, placeholder = chat.tokenizer.decode, "Question0"
    frame = decode(generate.prompt_ids(chat, Conversation((Message("user", placeholder),)), None))
    opening, _, closing = frame.partition(placeholder)
    prompt, rest = decode(ids), sequence.ids[len(ids) :][:REPLY_TOKENS].tolist()
    stops = chat.stop_ids if prompt.endswith(closing) else chat.declared_stops
    end = next((place for place, id_ in enumerate(rest) if id_ in stops), len(rest))
    shown = prompt.removeprefix(opening).removesuffix(closing)
    return Answer("sample", shown, [decode(rest[:end])], ids, stops)
