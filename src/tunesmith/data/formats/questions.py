"""Reading questions that have a short answer, for the recall check and for `teach`."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tunesmith.config import DataOptions
from tunesmith.data.formats import columns
from tunesmith.data.formats.content import Conversation, SkippedRowError, UnknownFormatError
from tunesmith.data.formats.fields import fields_of, text_of
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers.json_files import parsed
from tunesmith.data.readers.records import Notice, Passage, Record
from tunesmith.data.replies import words_of
from tunesmith.data.secrets import removal
from tunesmith.data.sources.source import Source
from tunesmith.errors import DataError

log = logging.getLogger(__name__)

_REMEDY = "Each row needs a `question` and a short `answer`."


@dataclass(frozen=True, slots=True)
class Question:
    """A chat up to its last answer, and the answers that count as right."""

    asked: Conversation
    answers: tuple[str, ...]
    where: str

    @property
    def text(self) -> str:
        return self.asked.messages[-1].content


def read_questions(sources: list[Source], options: DataOptions) -> list[Question]:
    """Every question in the sources. An unusable row is an error: skipping it changes the score."""
    formats, questions = RowFormats(options), list[Question]()
    for source in sources:
        if source.prepared:
            raise DataError(f"{source.name} holds tokens, not questions.", _REMEDY)
        for record in removal.scrubbed(source.read(formats.hints), source.name, options):
            if isinstance(record, Notice):
                log.warning(f"{source.name}: {record}.")
            else:
                questions += questions_in(record, source.name, formats)
    if not questions:
        raise DataError(f"{sources[0].name}: it has no questions.", _REMEDY)
    return questions


def questions_in(record: Record, name: str, formats: RowFormats) -> Iterator[Question]:
    """The questions in one record of the file `name`. Raises DataError if it has none."""
    where = f"{name}, row {record.row}"
    try:
        if isinstance(record.value, Passage):
            raise SkippedRowError("it is a document")
        value, others = _first_answer(parsed(record.value))
        for content in formats.read(value).contents:
            if not isinstance(content, Conversation):
                raise SkippedRowError("it is a document")
            last = max(i for i, turn in enumerate(content.messages) if turn.is_answer)
            answers = (content.messages[last].content.strip(), *others)
            if not words_of(answers[0]):
                raise SkippedRowError("its answer has no word in it")
            yield Question(replace(content, messages=content.messages[:last]), answers, where)
    except UnknownFormatError as error:
        remedy = error.remedy or columns.suggestion(columns.profile(parsed(record.value)))
        raise DataError(f"{where}: {error}.", remedy) from None
    except SkippedRowError as error:
        raise DataError(f"{where}: {error}.", error.remedy or _REMEDY) from None


def _first_answer(value: object) -> tuple[object, list[str]]:
    """The row with only the first of the answers that `answer` lists, and the other answers."""
    fields = fields_of(value) if isinstance(value, dict) else {}
    listed = fields.get("answer")
    if not (listed and isinstance(listed, list)) or any(isinstance(a, dict) for a in listed):
        return value, []
    first, *others = (text_of(answer, "answer") for answer in listed)
    return fields | {"answer": first}, others
