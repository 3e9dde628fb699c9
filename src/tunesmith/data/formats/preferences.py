"""Reading preference pairs and labelled answers. Each answer is read as SFT would read it."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from tunesmith.config import DataOptions
from tunesmith.data.formats import messages, tasks, vendors
from tunesmith.data.formats.catalog import RowFormat
from tunesmith.data.formats.content import (
    BrokenRowError,
    Conversation,
    IncompleteRowError,
    Judged,
    Message,
    Notes,
    UnknownFormatError,
)
from tunesmith.data.formats.fields import Fields, fields_of, is_blank, key_of, unpacked
from tunesmith.data.formats.rows import RowFormats

_NO_PAIR = (
    "Rename the columns of a pair's answers to `chosen` and `rejected`. For answers with a true or "
    "false `label`, use --objective kto, and for answers alone, leave --objective out."
)
_NO_LABEL = "Give each row a `label` that is true for a good answer and false for a bad one."
_NAME_THE_PROMPT = (
    "A pair needs a prompt, which --prompt-column can name, or else a whole chat as each answer."
)
_SAME_PROMPT = "Give both answers the same system prompt and history."
# Beside a pair, such fields only say how it was judged, or hold the answer that it was made from.
_JUDGING = ("chosen", "rejected", "score", "rating", "model", "output")


class JudgedReading(NamedTuple):
    format: RowFormat
    content: Judged
    notes: Notes


class JudgedRows:
    """Reads rows for DPO, ORPO and SimPO, or for KTO, which takes labelled answers too."""

    def __init__(self, options: DataOptions, reads_images: bool = False) -> None:
        self._takes_labels = options.objective == "kto"
        self._usual = RowFormats(options, reads_images)
        of_pairs = options.model_copy(update={"answer_column": "chosen"})
        self._of_pairs = RowFormats(of_pairs, reads_images)

    def read(self, value: object) -> JudgedReading:
        """What a record holds. Raises SkippedRowError if it gives nothing to train on."""
        record = self._usual.as_record(value)
        fields = vendors.standardised(fields_of(record))
        if rejected := tasks.rejected_key(fields):
            return self._pair(record, fields, rejected)
        if not self._takes_labels:
            raise BrokenRowError("it is no preference pair", _NO_PAIR)
        labels = {k: v for k, item in record.items() if (v := _label(k, item)) is not None}
        if len(set(labels.values())) != 1:
            raise BrokenRowError(f"its labels {'disagree' if labels else 'are missing'}", _NO_LABEL)
        reading = self._usual.read({k: item for k, item in record.items() if k not in labels})
        chat = _last_answer(reading.contents[0] if len(reading.contents) == 1 else None)
        judged = Judged(chat, None) if any(labels.values()) else Judged(None, chat)
        return JudgedReading(reading.format, judged, reading.notes)

    def _pair(self, record: Mapping[str, object], fields: Fields, rejected: str) -> JudgedReading:
        chosen = vendors.chosen_key(fields)
        for key in (chosen, rejected):
            if is_blank(fields.get(key)):
                raise IncompleteRowError(f"`{key}` is empty")
        try:
            better = self._of_pairs.read(record)
        except UnknownFormatError as error:
            raise UnknownFormatError(str(error), _NAME_THE_PROMPT) from None
        first = _last_answer(better.contents[0])
        worse = unpacked(fields[rejected])
        if chosen == "messages" and not messages.holds_turns(worse):  # ms-swift's has no history
            turns = messages.read_content("assistant", fields[rejected], rejected, {})
            second = replace(first, messages=(*first.messages[:-1], *turns))
        else:
            swapped = fields | {chosen: fields[rejected], rejected: fields[chosen]}
            second = _last_answer(self._of_pairs.read(swapped).contents[0])
        if _prompt(first) != _prompt(second):
            raise BrokenRowError("its two answers follow different prompts", _SAME_PROMPT)
        first, second = _from_where_they_differ(first, second)
        unused = better.notes.unused
        unused |= {key: False for key in unused if any(word in key for word in _JUDGING)}
        unused.pop(rejected, None)
        return JudgedReading(better.format, Judged(first, second), better.notes)


def _label(name: str, value: object) -> bool | None:
    return tasks.verdict(key_of(name), value)


def _prompt(chat: Conversation) -> tuple[Message, ...]:
    return chat.messages[: next(n for n, turn in enumerate(chat.messages) if turn.is_answer)]


def _from_where_they_differ(*pair: Conversation) -> list[Conversation]:
    """Both chats, with the turns that they share as context, such as a tool call and its reply."""
    turns = zip(*(chat.messages for chat in pair), strict=False)
    differing = (n for n, (ours, theirs) in enumerate(turns) if ours != theirs)
    last_answers = (max(n for n, t in enumerate(c.messages) if t.is_answer) for c in pair)
    shared = min(*last_answers, *islice(differing, 1))
    context = [replace(turn, is_answer=False) for turn in pair[0].messages[:shared]]
    return [replace(chat, messages=(*context, *chat.messages[shared:])) for chat in pair]


def _last_answer(chat: object) -> Conversation:
    """The chat with only its last exchange trained, since a judgement is of that alone."""
    if not isinstance(chat, Conversation):
        raise BrokenRowError("it is not one prompt and its answer")
    turns = list(chat.messages)
    last = max(n for n, turn in enumerate(turns) if turn.role == "user")
    if not any(turn.is_answer for turn in turns[last:]):
        raise IncompleteRowError("its last answer is empty")
    history = (replace(turn, is_answer=False) for turn in turns[:last])
    return replace(chat, messages=(*history, *turns[last:]))
