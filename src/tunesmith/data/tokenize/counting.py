"""Entering in a Tally what became of a row."""

import numpy as np

from tunesmith.data.formats import columns
from tunesmith.data.formats.content import (
    BrokenRowError,
    IncompleteRowError,
    MisreadRowError,
    Notes,
    SkippedRowError,
    Task,
    UnknownFormatError,
)
from tunesmith.data.readers.records import Record
from tunesmith.data.tally import Tally
from tunesmith.data.tokenize.examples import Example, PromptTooLongError


def count_examples(found: list[Example], tally: Tally) -> None:
    tally.examples += len(found)
    for example in found:
        for sequence in example:
            tally.tokens += len(sequence)
            tally.trained_tokens += int(np.count_nonzero(sequence.trained))


def count_notes(notes: Notes, row: int, tally: Tally) -> None:
    for flaw, detail in sorted(notes.flaws.items()):
        tally.flag(flaw, row, detail=detail)
    for key in notes.prompt_fields:
        tally.prompt_fields[key] = tally.prompt_fields.get(key, 0) + 1
    if notes.chat:
        tally.count_chat(notes.chat)
        if (last := notes.chat.messages[-1]).is_answer:
            tally.count_label(last.content, is_lost="cut" in notes.flaws)
    tally.labelled += notes.is_labelled
    if notes.unused:
        tally.leave_unused(
            [*notes.unused], [key for key, matters in notes.unused.items() if matters]
        )


def count_length(needed: int, context: int | None, tally: Tally) -> None:
    """Note the tokens that a row needs, and whether the model's `context` holds them."""
    possible = min(needed, context or needed)
    tally.needed_length = max(tally.needed_length, possible)
    tally.beyond_context += needed > possible


def count_skipped(
    record: Record, error: SkippedRowError, context: int | None, tally: Tally
) -> None:
    reason = f"{record.where}: {error}" if record.where else str(error)
    tally.skipped.append((record.row, reason))
    is_unknown = isinstance(error, UnknownFormatError)
    tally.unknown += is_unknown
    tally.broken += is_unknown or (isinstance(error, BrokenRowError) and not error.task)
    tally.misread += isinstance(error, MisreadRowError)
    tally.incomplete += isinstance(error, IncompleteRowError)
    if error.task:
        tally.refuse(error.task.value, record.row)
    if error.remedy:
        tally.remedies[error.remedy] = tally.remedies.get(error.remedy, 0) + 1
    elif is_unknown or error.task is Task.PROMPTS:
        columns.merge(tally.unknown_columns, columns.profile(record.value))
    if isinstance(error, PromptTooLongError):
        tally.too_long += 1
        count_length(error.needed, context, tally)
