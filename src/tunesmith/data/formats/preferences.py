"""Reading preference pairs and labelled answers. Each answer is read as SFT would read it."""

from collections.abc import Mapping
from dataclasses import replace

from tunesmith.config import DataOptions
from tunesmith.data.formats import messages, metadata, vendors
from tunesmith.data.formats.catalog import RowFormat
from tunesmith.data.formats.content import (
    BrokenRowError,
    Conversation,
    IncompleteRowError,
    Judged,
    Notes,
    UnknownFormatError,
)
from tunesmith.data.formats.fields import Fields, fields_of, is_blank, key_of, unpacked
from tunesmith.data.formats.rows import Reading, RowFormats, last_exchange_only
from tunesmith.objectives import traits

JudgedReading = tuple[RowFormat, Judged, Notes]

# Beside a pair, such fields only say how it was judged, or hold the answer that it was made from.
_JUDGING = ("chosen", "rejected", "score", "rating", "model", "output")


class JudgedRows:
    """Reads preference pairs, and also labelled answers if that kind of row is wanted."""

    def __init__(self, options: DataOptions, reads_images: bool = False) -> None:
        self._takes_labels = traits.named(options.objective).rows is traits.RowKind.LABELLED
        self._usual = RowFormats(options, reads_images)
        self._of_pairs = RowFormats(options.replace(answer_column="chosen"), reads_images)

    def read(self, value: object) -> JudgedReading:
        """What a record holds. Raises SkippedRowError if it gives nothing to train on."""
        record = self._usual.as_record(value)
        fields = vendors.standardised(fields_of(record))
        if vendors.rejected_key(fields):
            return self._pair(record, fields)
        if not self._takes_labels:
            raise BrokenRowError(
                "it is not a preference pair",
                "Name a pair's columns `chosen` and `rejected`. For answers with a true or false "
                "`label`, use --objective kto. For answers alone, leave --objective out.",
            )
        labels = {name: metadata.judgement(key_of(name), item) for name, item in record.items()}
        verdicts = set(labels.values()) - {None}
        if len(verdicts) != 1:
            raise BrokenRowError(
                "its labels disagree" if verdicts else "its labels are missing",
                "Give each row a `label` that is true for a good answer and false for a bad one.",
            )
        reading = self._usual.read({k: item for k, item in record.items() if labels[k] is None})
        if len(reading.contents) > 1:
            raise BrokenRowError("it has several examples, and only one label")
        chat = _judged_chat(reading)
        judged = Judged(chat, None) if True in verdicts else Judged(None, chat)
        return reading.format, judged, reading.notes

    def _pair(self, record: Mapping[str, object], fields: Fields) -> JudgedReading:
        chosen, rejected = vendors.chosen_key(fields), vendors.rejected_key(fields)
        for key in (chosen, rejected):
            if is_blank(fields.get(key)):
                raise IncompleteRowError(f"`{key}` is empty")
        try:
            reading = self._of_pairs.read(record)
        except UnknownFormatError as error:
            remedy = "Name the pair's prompt with --prompt-column, or give each answer as a chat."
            raise UnknownFormatError(str(error), remedy) from None
        better = _judged_chat(reading)
        if chosen == "messages" and not messages.holds_turns(unpacked(fields[rejected])):
            turns = messages.read_answer(fields[rejected], rejected, {}, Notes())  # as in ms-swift
            worse = replace(better, messages=(*better.messages[:-1], *turns))
        else:
            swapped = fields | {chosen: fields[rejected], rejected: fields[chosen]}
            worse = _judged_chat(self._of_pairs.read(swapped))
        unused = reading.notes.unused
        unused |= {key: False for key in unused if any(word in key for word in _JUDGING)}
        unused.pop(rejected, None)
        return reading.format, _from_where_they_differ(better, worse), reading.notes


def _judged_chat(reading: Reading) -> Conversation:
    """A row's chat with only its last exchange trained, since a judgement is of that alone."""
    chat = reading.contents[0]
    if not isinstance(chat, Conversation):
        raise BrokenRowError("it is a document, not a prompt and its answer")
    turns = last_exchange_only(chat.messages)
    if not any(turn.is_answer for turn in turns):
        raise IncompleteRowError("its last answer is empty")
    return replace(chat, messages=tuple(turns))


def _from_where_they_differ(better: Conversation, worse: Conversation) -> Judged:
    """The pair, with the turns that both share as context, such as a tool call and its reply."""
    ours, theirs = ([n for n, t in enumerate(c.messages) if t.is_answer] for c in (better, worse))
    if better.messages[: ours[0]] != worse.messages[: theirs[0]]:
        remedy = "Give both answers the same system prompt and history."
        raise BrokenRowError("its two answers follow different prompts", remedy)
    shared = ours[0]
    while shared < min(ours[-1], theirs[-1]) and better.messages[shared] == worse.messages[shared]:
        shared += 1
    context = tuple(replace(turn, is_answer=False) for turn in better.messages[:shared])
    return Judged(*(replace(c, messages=context + c.messages[shared:]) for c in (better, worse)))
