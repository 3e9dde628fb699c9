"""Turning a chunk of records into a block of tokens. Each tokenising process runs this."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

from tunesmith import storage
from tunesmith.config import DataOptions
from tunesmith.data import store
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.images import ImageReader, fingerprint
from tunesmith.data.code import chunks
from tunesmith.data.formats import columns, endings, layouts, metadata, prompts
from tunesmith.data.formats.catalog import RowFormat
from tunesmith.data.formats.content import (
    BrokenRowError,
    Code,
    Content,
    Conversation,
    Document,
    IncompleteRowError,
    Json,
    Notes,
    SkippedRowError,
    Task,
)
from tunesmith.data.formats.fields import fields_of, flag_of
from tunesmith.data.formats.preferences import JudgedRows
from tunesmith.data.formats.rows import Reading, RowFormats, require_understood
from tunesmith.data.prompting import Prompting
from tunesmith.data.readers.json_files import parsed
from tunesmith.data.readers.records import Passage, Record, Unreadable
from tunesmith.data.secrets import removal
from tunesmith.data.sources.reach import Reach
from tunesmith.data.store import CODE, Block, Recipe, Row
from tunesmith.data.tally import Tally
from tunesmith.data.tokenize import counting, examples, objectives
from tunesmith.data.tokenize.cleaning import Cleaner
from tunesmith.data.tokenize.examples import Encoded, Example, Ids, PromptTooLongError
from tunesmith.objectives import traits
from tunesmith.objectives.traits import RowKind, Traits
from tunesmith.ops.sequence import Role, TokenSequence, images_in

T = TypeVar("T")
Chunk = list[tuple[int, Record]]  # each record, after the number of its source

_ANCHOR = "anchor"
_MISPLACED_IMAGE = (
    "An image belongs in an `image` or `images` column, or in a part of a user's turn."
)


class Stretch(NamedTuple):
    """The ids of one passage of a long document. The main process splits it into examples."""

    source: int
    ids: Ids
    is_first: bool
    is_last: bool


class Result(NamedTuple):
    tokens: Block | Stretch
    tallies: dict[int, Tally]
    size: int
    pictures: Sequence[tuple[bytes, int]] = ()  # each one's record, and its tokens


class _EncodedRow(NamedTuple):
    format: str
    examples: list[Example]
    notes: Notes  # what to tell the user about it
    extras: Sequence[Json] = ()


@dataclass(frozen=True)
class Preprocessor:
    """The chat format and the options that decide which tokens a row gives."""

    chat: ChatFormat
    max_length: int
    options: DataOptions = field(default_factory=lambda: DataOptions.parse({}))
    folders: Mapping[int, Reach] = field(default_factory=dict)  # where each source's paths begin
    trained: Prompting = field(default_factory=Prompting)  # of the model that will be scored
    context: int | None = None  # the model's, which chats may fill unless the user set a length
    _images: ImageReader | None = None  # for the source that is being read

    @cached_property
    def shapes(self) -> RowFormats:
        return RowFormats(self.options, self.chat.processor is not None)

    @cached_property
    def _judged(self) -> JudgedRows:
        return JudgedRows(self.options, self.chat.processor is not None)

    @cached_property
    def _cleaner(self) -> Cleaner:
        return Cleaner(self.chat, self.options)

    @property
    def recipe(self) -> Recipe:
        tokenizer = self.chat.tokenizer
        return Recipe(tokenizer.identity, tokenizer.chat_template, self.chat.source, self._decisive)

    def on(self, day: str | None) -> "Preprocessor":
        if day is None:
            return self
        options = self.options.model_copy(update={"template_date": day})
        return replace(self, chat=self.chat.on(date.fromisoformat(day)), options=options)

    def fitted_to(self, reports: Sequence[Tally]) -> "Preprocessor":
        """A copy whose `max_length` holds these files' chats, unless the user has set it."""
        needed = max(self.max_length, *(report.needed_length for report in reports))
        return replace(self, max_length=min(needed, self._chat_length))

    @property
    def traits(self) -> Traits:
        """The objective that rows are read for."""
        return traits.named(self.options.objective)

    def reading_for(self, objective: str) -> "Preprocessor":
        """A copy that reads rows for that objective."""
        return replace(self, options=self.options.model_copy(update={"objective": objective}))

    def fingerprint(self) -> str:
        chat = self.chat
        written = [chat.template, chat.stop_ids, chat.tokenizer.rows, chat.tokenizer.chat_template]
        written.append(chat.processor and chat.processor.fingerprint())
        written += [self.trained.tools, self.trained.columns and asdict(self.trained.columns)]
        versions = [storage.code_digest(), store.FORMAT, self.context, self._chat_length]
        return storage.digest(versions, chat.tokenizer.fingerprint(), written, self._decisive)

    def encode_chunk(self, chunk: Chunk) -> Result:
        tallies: dict[int, Tally] = defaultdict(Tally)
        size = sum(record.size for _, record in chunk)
        source, first = chunk[0]
        if isinstance(passage := first.value, Passage):
            if not self.traits.learns_text:
                if passage.is_first:
                    tallies[source].skipped.append((1, "it is a document, and has no prompt"))
                return Result(store.block_of([]), tallies, size)
            ids = self._encode_passage(passage, tallies[source])
            return Result(Stretch(source, ids, passage.is_first, passage.is_last), tallies, size)
        rows, pictures = list[Row](), dict[int, bytes]()
        for source, records in groupby(chunk, itemgetter(0)):
            own, tally = self._for_source(source), tallies[source]
            rows += [
                Row(found.examples, source, record.row, extras=found.extras)
                for _, record in records
                if (found := own._encode_row(record, tally))
            ]
            if images := own._images:
                tally.image_files |= {path: fingerprint(path) for path in images.files}
                pictures |= {picture.key: picture.record for picture in images.read.values()}
        block = store.block_of(rows)
        used = images_in(block.ids) if pictures else []
        return Result(block, tallies, size, [(pictures[k], end - at) for k, at, end in used])

    def _for_source(self, source: int) -> "Preprocessor":
        if not (processor := self.chat.processor):
            return self
        folder = self.folders.get(source, Reach(Path()))
        return replace(self, _images=ImageReader(processor, folder, self.options.fetch_images))

    def _ready(self, chat: Conversation, notes: Notes) -> Conversation:
        """A chat as it is rendered: with its text checked, and its images read."""
        if self.trained.tools and not chat.tools:
            chat = replace(chat, tools=tuple(self.trained.tools))
        notes.chat = chat = self._cleaner.conversation(chat, notes)
        return self._images.with_pictures(chat) if self._images else chat

    @property
    def _chat_length(self) -> int:
        """The length at which a chat is cut."""
        return self.max_length if self.options.max_length else self.context or self.max_length

    @property
    def _decisive(self) -> dict[str, object]:
        """The options that can change a token. The template's text covers `chat_template`."""
        names = DataOptions.model_fields.keys() - {"chat_template", "max_broken"}
        names -= {"objective"} if self.traits.is_supervised else set()
        return self.options.model_dump(include=names) | {"max_length": self.max_length}

    def _encode_row(self, record: Record, tally: Tally) -> _EncodedRow | None:
        value = self.trained.fitted(self._without_secrets(parsed(record.value), record.row, tally))
        try:
            row = self._encode_for_objective(value, tally)
        except SkippedRowError as error:
            self._count_skipped(record, value, error, tally)
            return None
        tally.used += 1
        tally.shapes[row.format] = tally.shapes.get(row.format, 0) + 1
        counting.count_examples(row.examples, tally)
        counting.count_notes(row.notes, record.row, tally)
        counting.count_length(row.notes.length, self.context, tally)
        if metadata.is_held_out(value):
            tally.held_out_rows.append(record.row)
        return row

    def _without_secrets(self, value: T, row: int, tally: Tally) -> T:
        if self.options.keep_secrets:
            return value
        value, kinds = removal.without_secrets(value)
        tally.secrets += [(row, kinds)] if kinds else []
        return value

    def _encode_for_objective(self, value: object, tally: Tally) -> _EncodedRow:
        objective = self.traits
        if objective.is_supervised:
            return self._encode_value(value, tally)
        if objective.has_teacher:
            return self._encode_with_context(value, tally)
        if isinstance(value, TokenSequence | Code):
            raise BrokenRowError(f"it has no prompt, which {objective.name} needs")
        if objective.samples:
            name, prompt, notes = prompts.read_prompt(value, self.options, self.shapes)
            prompt = replace(prompt, chat=self._ready(prompt.chat, notes))
            example, extras = objectives.encode_prompt(prompt, self.chat, self._chat_length)
            notes.length = min(2 * len(example[0]), self._chat_length)  # with room for a reply
            row = _EncodedRow(name, [example], notes, [extras])
        else:
            format_, judged, notes = self._judged.read(value)
            self._require_understood(format_, notes)
            encode = partial(self._encode, notes=notes)
            found = objectives.encode_judged(
                judged, encode, as_pair=objective.rows is RowKind.PAIRS
            )
            row = _EncodedRow(format_.name, found, notes)
        tally.chats += 1
        return row

    def _encode_with_context(self, value: object, tally: Tally) -> _EncodedRow:
        """A row as for SFT, with what the teacher reads if it has a context of its own."""
        context = None
        if isinstance(value, Mapping) and prompts.TEACHER_CONTEXT in value:
            value = dict(value)
            context = layouts.context(value.pop(prompts.TEACHER_CONTEXT)).strip()
        row = self._encode_value(value, tally)
        if not context:
            return row._replace(extras=[{} for _ in row.examples])
        chat, *others = self.shapes.read(value).contents
        if others or not isinstance(chat, Conversation) or self.options.train_on_prompt:
            raise BrokenRowError("`teacher_context` needs one chat, with only its answers trained")
        seen = self._ready(prompts.with_context(chat, context), Notes())
        return row._replace(extras=[objectives.teachers_view(seen, row.examples[0], self.chat)])

    def _encode_value(self, value: object, tally: Tally) -> _EncodedRow:
        notes = Notes()
        if isinstance(value, TokenSequence):
            if len(value) > self.max_length + 1:
                notes.flaws["split"] = ""
            encoded = examples.encode_tokens(value, self.chat.tokenizer, self.max_length)
            return _EncodedRow("tokens", encoded.examples, notes)
        if isinstance(value, Code):
            return _EncodedRow(CODE, self._encode_code(value, notes, tally).examples, notes)
        reading = self.shapes.read(value)
        notes, is_an_anchor = reading.notes, None
        if _ANCHOR in notes.unused:
            is_an_anchor = flag_of(fields_of(value)[_ANCHOR])
        if is_an_anchor is not None:
            del notes.unused[_ANCHOR]
        self._require_understood(reading.format, notes)
        found = self._encode_contents(reading)
        if is_an_anchor:
            found, notes.chat = list(map(_as_anchor, found)), None
            notes.flaws.pop("replaced", None)  # a model wrote it, and its text is not learned
        if isinstance(first := reading.contents[0], Conversation):
            tally.chats += 1
            if reading.is_asked:
                columns.merge(tally.named_columns, _profile(first))
            elif self.shapes.names_a_pair and reading.format.is_pair:
                notes.flaws["other_columns"] = ""
        return _EncodedRow(reading.format.name, found, notes)

    def _require_understood(self, format_: RowFormat, notes: Notes) -> None:
        known = self.trained.columns  # a run's record of them is as good as naming them
        if not (known and {*known.used, *known.answers}.issuperset(format_.keys)):
            require_understood(format_, notes, self.options)

    def _encode_contents(self, reading: Reading) -> list[Example]:
        """A row's examples. Where it has several, one that is too long does not lose the rest."""
        found, errors = [], []
        for content in reading.contents:
            try:
                found += self._encode(content, reading.notes).examples
            except PromptTooLongError as error:
                errors.append(error)
                reading.notes.flaws.setdefault("too_long", str(error.needed))
                reading.notes.length = max(reading.notes.length, error.needed)
        if not found and errors:
            raise errors[0]
        return found

    def _encode(self, content: Content, notes: Notes) -> Encoded:
        options = self.options
        if isinstance(content, Conversation):
            chat = self._ready(content, notes)
            encoded = examples.encode_conversation(
                chat, self.chat, self._chat_length, options.train_on_prompt
            )
        elif content.segments:
            segments = self._cleaner.segments(content.segments, notes)
            encoded = examples.encode_segments(segments, self.chat.tokenizer, self.max_length)
        else:
            document = Document(self._cleaned(Passage(content.text, True, True), notes))
            encoded = examples.encode_document(
                document, self.chat.tokenizer, self.max_length, options.keep_special_tokens
            )
        notes.length = max(notes.length, encoded.length)
        if encoded.cut:
            notes.flaws["cut"] = ""
        if encoded.lost_reasoning:
            notes.flaws["lost_reasoning"] = ""
        return encoded

    def _encode_code(self, source: Code, notes: Notes, tally: Tally) -> Encoded:
        tokenizer, notices = self.chat.tokenizer, list[str]()
        if not self.options.keep_secrets:
            text, notices = removal.without_secret_lines(source)
            source = replace(source, text=text)
        tally.notices += notices
        if not source.text.strip():
            raise SkippedRowError("it holds a secret" if notices else "it is empty")
        if not chunks.keeps_white_space(source.text, tokenizer):
            notes.flaws["folded"] = ""
        return chunks.encode_code(source, tokenizer, self.max_length, self.options.fill_in_middle)

    def _encode_passage(self, passage: Passage, tally: Tally) -> Ids:
        notes, passage = Notes(), self._without_secrets(passage, 1, tally)
        passage = replace(passage, text=self._cleaned(passage, notes))
        counting.count_notes(notes, 1, tally)
        if passage.is_first:
            tally.used, tally.shapes = 1, {"text": 1}
        keep = self.options.keep_special_tokens
        return examples.encode_passage(passage, self.chat.tokenizer, keep)

    def _cleaned(self, passage: Passage, notes: Notes) -> str:
        text = self._cleaner.passage(passage, notes)
        is_ours = "rendered" in notes.flaws and text.startswith(("<", "["))
        is_a_chat = passage.is_first and (is_ours or endings.opens_a_chat(text))
        if is_a_chat and not self.options.keep_special_tokens:
            notes.flaws.pop("rendered", None)
            notes.flaws["rendered_chat"] = ""
        return text

    def _count_skipped(
        self, record: Record, value: object, error: SkippedRowError, tally: Tally
    ) -> None:
        if error.task is Task.IMAGES and self._images:  # the model is not what stands in the way
            error = BrokenRowError(str(error), _MISPLACED_IMAGE)
        if isinstance(value, Unreadable) and value.remains and not value.is_broken:
            error = IncompleteRowError(str(error))  # it has too few cells
        counting.count_skipped(record._replace(value=value), error, self.context, tally)
        is_on_purpose = type(error) is SkippedRowError or error.task is Task.LABELLED
        if not is_on_purpose:
            label = prompts.answer_of_skipped(record.value, value, self.options.answer_column)
            tally.count_label(self._without_secrets(label, record.row, Tally()), is_lost=True)


def _as_anchor(example: Example) -> Example:
    return tuple(replace(sequence, role=Role.ANCHOR) for sequence in example)


def _profile(chat: Conversation) -> columns.Columns:
    """The profile of a chat's prompt and of its last answer, as if they were two columns."""
    *prompt, answer = (
        f"{turn.content}{turn.calls or ''}{turn.images or ''}" for turn in chat.messages
    )
    return {"prompt": columns.column_of("".join(prompt)), "answer": columns.column_of(answer)}
