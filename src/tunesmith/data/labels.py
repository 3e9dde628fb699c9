"""Finding a class whose every row was left out, which a classifier would then never predict."""

import re
from collections.abc import Mapping
from contextlib import suppress

from tunesmith.data.formats import messages, prompts
from tunesmith.data.formats.content import SkippedRowError
from tunesmith.data.formats.fields import fields_of, first_of, unpacked
from tunesmith.data.readers.json_files import JsonText
from tunesmith.data.readers.records import LimitError, Unreadable
from tunesmith.data.tally import OTHER_TEXTS, Tally

_PAIR = re.compile(r'"([^"\\]{1,40})"\s*:\s*"?([^"\\{}\[\],]{1,100})')  # in a line of broken JSON
_NEARLY_ALL = 0.9
_ROWS_OF_A_CLASS = 3  # on average, for short answers to be classes
_FEWEST_LOST = 2  # one row may well have a misread label


def of_skipped(written: object, value: object, answer_column: str | None) -> str:
    """The answer of a row that is left out, as far as it can be made out, or "".

    `written` is the record as it was read, and `value` as it was parsed.
    """
    if isinstance(value, Unreadable):
        is_a_line = isinstance(written, JsonText)
        value = dict(_PAIR.findall(str(written))) if is_a_line else value.remains
    if isinstance(value, Mapping):
        with suppress(SkippedRowError, LimitError):
            fields = fields_of(value)
            turns = unpacked(first_of(fields, *messages.CHAT_KEYS))
            last = {"answer": turns[-1:] if isinstance(turns, list) else fields.get("content")}
            answer = prompts.right_answer(fields, answer_column) or prompts.right_answer(last, None)
            return answer.content if answer and answer.role == "assistant" else ""
    return ""


def vanished(total: Tally) -> list[str]:
    """The classes that only skipped rows have, if the answers are classes."""
    labelled = sum(total.labels.values())
    are_classes = labelled >= max(_NEARLY_ALL * total.used, _ROWS_OF_A_CLASS * len(total.labels))
    if OTHER_TEXTS in total.labels or not are_classes:
        return []
    known = {*total.labels, OTHER_TEXTS}
    return [k for k, rows in total.lost_labels.items() if rows >= _FEWEST_LOST and k not in known]
