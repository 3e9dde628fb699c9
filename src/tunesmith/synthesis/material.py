"""Reading the DOCS of `teach`: the facts in the user's documents, and their own questions."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from tunesmith.config import DataOptions
from tunesmith.data.formats.content import Document, SkippedRowError, Task
from tunesmith.data.formats.questions import Question, questions_in
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers import qna, yaml_files
from tunesmith.data.readers.files import File
from tunesmith.data.readers.json_files import parsed
from tunesmith.data.readers.records import Notice, Passage, Record
from tunesmith.data.secrets.removal import scrubbed, without_secrets
from tunesmith.data.sources.reach import Reach
from tunesmith.data.sources.source import Source
from tunesmith.data.tally import count
from tunesmith.errors import DataError
from tunesmith.synthesis.facts import Fact, facts_in

log = logging.getLogger(__name__)

MOST_CHARACTERS = 2**22

_RETRIEVAL = "Teach a part of it, or look passages up at question time (retrieval) instead."


@dataclass(slots=True)
class Material:
    """What there is to teach: the documents' sentences, and the user's own questions."""

    facts: list[Fact] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)


def read_material(sources: list[Source], options: DataOptions, subject: str | None) -> Material:
    """Read the sources of `teach`. `subject` overrides what each document is taken to be about."""
    formats, material, size = RowFormats(options), Material(), 0
    texts: dict[str, str] = {}
    for source in _with_their_documents(sources, texts, options):
        if source.prepared:
            raise DataError(f"{source.name} holds tokens.", "Name the documents themselves.")
        asked_before, unusable = len(material.questions), list[str]()
        for record in scrubbed(source.read(formats.hints), source.name, options):
            if isinstance(record, Notice):
                if record != qna.DOCUMENT_IS_NOT_READ:
                    log.warning(f"{source.name}: {record}.")
                continue
            if (size := size + record.size) > MOST_CHARACTERS:
                problem = f"there are over {MOST_CHARACTERS:,} characters to teach"
                raise DataError(f"{source.name}: {problem}.", _RETRIEVAL)
            if (text := _text_of(record, formats)) is None:
                try:
                    material.questions += questions_in(record, source.name, formats)
                except DataError as error:
                    if not source.is_optional:
                        raise
                    unusable.append(error.problem)
            else:
                name = source.name if record.row == 1 else f"{source.name}, row {record.row}"
                texts[name] = texts.get(name, "") + text
        _check_unusable(unusable, len(material.questions) - asked_before, options.max_broken)
    for name, text in texts.items():
        if not (facts := facts_in(text, name, subject)):
            log.warning(f"{name}: it has no sentence to teach.")
            continue
        material.facts += facts
        log.info(f"{name}: {count(len(facts), 'sentence')} about {facts[0].subject}.")
    if material.questions:
        log.info(f"{count(len(material.questions), 'question')} of your own.")
    elif not material.facts:
        raise DataError(
            f"{sources[0].name}: there is nothing to teach.",
            "Name Markdown, text or PDF files, or rows of a `question` and an `answer`.",
        )
    return material


def _check_unusable(problems: list[str], used: int, max_broken: float) -> None:
    """Report the rows of a folder's file that are no questions. Raise if it loses too many."""
    if used and len(problems) > max_broken * (used + len(problems)):
        raise DataError(
            f"{problems[0]} {len(problems):,} of that file's rows cannot be taught.",
            "Mend them, or to teach the others, add --max-broken 1.",
        )
    for problem in problems:
        log.warning(f"Not taught: {problem}")


def _text_of(record: Record, formats: RowFormats) -> str | None:
    """A record's text if it is a document, or None if it should be read as a question."""
    if isinstance(record.value, Passage):
        return record.value.text
    try:
        reading = formats.read(parsed(record.value))
    except SkippedRowError:
        value = record.value
        return "" if isinstance(value, dict) and value.keys() == {"text"} else None
    if isinstance(first := reading.contents[0], Document):
        return first.text
    # Here the text holds the facts, and its label is only how it is filed.
    is_filed = reading.format.task is Task.CLASSIFICATION and reading.format.keys[0] == "text"
    return first.messages[-2].content if is_filed else None


def _with_their_documents(
    sources: list[Source], texts: dict[str, str], options: DataOptions
) -> list[Source]:
    """The sources, and the documents that each `qna.yaml` names. Quotes replace missing ones."""
    found = {source.path or source.name: source for source in sources}
    for source in sources:
        if not (source.path and Path(source.path).suffix.lower() in (".yaml", ".yml")):
            continue
        folder = Path(source.name).parent
        reach = Reach.of(folder, options.data_root)
        for document in yaml_files.documents_in(File(source.name, options.encoding)):
            patterns, quotes = qna.knowledge(document)
            files = [f for f in sorted(folder.iterdir()) if any(map(f.match, patterns))]
            for file in filter(_is_a_document, files):
                if not reach.allows(file):
                    problem = f"{file} is a link to a file outside its folder."
                    raise DataError(problem, f"{reach.remedy_for(file)}.")
                found.setdefault(str(file.absolute()), Source(str(file), str(file.absolute())))
            documents = filter(_is_a_document, map(Path, found))
            named = [file for file in documents if any(map(file.match, patterns))]
            if quotes and not named:
                log.warning(
                    f"{source.name}: its document is not beside it and is not fetched, so only "
                    "the passages that it quotes are taught."
                )
                text = "\n\n".join(quotes)
                texts[source.name] = text if options.keep_secrets else without_secrets(text)[0]
    return list(found.values())


def _is_a_document(path: Path) -> bool:
    is_hidden = path.name.startswith(".")
    return path.suffix.lower() in (".md", ".txt", ".pdf") and not is_hidden and path.is_file()
