"""Turning a chunk of records into a block of tokens. Each tokenising process runs this."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from tunesmith.data import store
from tunesmith.data.chat import images
from tunesmith.data.code import chunks
from tunesmith.data.formats import columns, content, layouts, media, metadata, prompts
from tunesmith.data.formats.catalog import RowFormat
from tunesmith.data.formats.content import BrokenRowError, Code, Conversation, Json, Notes, Task
from tunesmith.data.formats.fields import fields_of, flag_of
from tunesmith.data.formats.rows import require_understood
from tunesmith.data.readers.json_files import parsed
from tunesmith.data.readers.records import Passage, Record
from tunesmith.data.secrets import removal
from tunesmith.data.sources.reach import Reach
from tunesmith.data.tally import Tally
from tunesmith.data.tokenize import examples
from tunesmith.data.tokenize.cleaning import Cleaner
from tunesmith.data.tokenize.examples import Example, Ids, PromptTooLongError
from tunesmith.data.tokenize.preprocessor import Preprocessor
from tunesmith.objectives.traits import RowKind
from tunesmith.ops.sequence import Role, TokenSequence, images_in
from tunesmith.vision.decoding import with_clean_images

T = TypeVar("T")
Chunk = list[tuple[int, Record]]  # each record, after the number of its source

_ANCHOR = "anchor"
_MAX_TEACHER_LENGTH = 2**20  # the teacher's own limit is checked once it is known


class PassageIds(NamedTuple):
    """The ids of one passage of a long document. The main process splits it into examples."""

    source: int
    ids: Ids
    is_first: bool
    is_last: bool


class EncodedChunk(NamedTuple):
    tokens: store.Block | PassageIds
    tallies: dict[int, Tally]  # by source
    characters: int
    pictures: Sequence[tuple[bytes, int]] = ()  # each one's record, and its tokens


class _EncodedRow(NamedTuple):
    format: str
    examples: list[Example]
    extras: Sequence[Json] = ()


def encode_chunk(rules: Preprocessor, folders: Mapping[int, Reach], chunk: Chunk) -> EncodedChunk:
    """Tokenise some records. `folders` says where each source's image paths begin."""
    rows, tallies, pictures = list[store.StoredRow](), dict[int, Tally](), dict[int, bytes]()
    characters = sum(record.size for _, record in chunk)
    for source, records in groupby(chunk, itemgetter(0)):
        encoder = _Encoder(rules, folders.get(source))
        tallies[source] = encoder.tally
        for _, record in records:
            if not isinstance(passage := record.value, Passage):
                if found := encoder.row(record):
                    rows.append(store.StoredRow(found.examples, source, record.row, found.extras))
            elif rules.traits.learns_text:  # a passage has a chunk to itself
                ids = PassageIds(
                    source, encoder.passage(passage), passage.is_first, passage.is_last
                )
                return EncodedChunk(ids, tallies, characters)
            elif passage.is_first:
                encoder.tally.skipped.append((1, "it is a document, and has no prompt"))
        if reader := encoder.images:
            encoder.tally.image_files |= {path: images.fingerprint(path) for path in reader.files}
            pictures |= {picture.key: picture.record for picture in reader.read.values()}
    block = store.block_of(rows)
    spans = images_in(block.ids) if pictures else []
    used = [(pictures[span.key], span.stop - span.start) for span in spans]
    return EncodedChunk(block, tallies, characters, used)


class _Encoder:
    """Encodes one source's rows, and enters in `tally` what became of each."""

    def __init__(self, rules: Preprocessor, folder: Reach | None) -> None:
        self.rules, self.chat, self.options = rules, rules.chat, rules.options
        self.tally = Tally()
        self.notes = Notes()  # about the row that is being encoded
        processor = self.chat.processor
        self.images = processor and images.ImageReader(processor, folder, self.options.fetch_images)
        self._cleaner = Cleaner(self.chat, self.options)

    def row(self, record: Record) -> _EncodedRow | None:
        """Encode a row for the objective, or return None if the row is skipped."""
        value = self.rules.trained.fitted(self._without_secrets(parsed(record.value), record.row))
        objective, self.notes = self.rules.traits, Notes()
        try:
            if objective.learns_text:
                row = self._for_teacher(value) if objective.has_teacher else self._text(value)
            elif isinstance(value, TokenSequence | Code):
                raise BrokenRowError(f"it has no prompt, which {objective.name} needs")
            else:
                row = self._prompt(value) if objective.samples else self._judged_answers(value)
                self.tally.chats += 1
        except content.SkippedRowError as error:
            self._count_skipped(record, value, error)
            return None
        self._count_used(row.format, record.row)
        count_examples(row.examples, self.tally)
        if metadata.is_held_out(value):
            self.tally.held_out_rows.append(record.row)
        return row

    def passage(self, passage: Passage) -> Ids:
        """Encode a part of a long document. The document counts as one row."""
        passage = self._cleaner.passage(self._without_secrets(passage, 1), self.notes)
        self._count_used("text" if passage.is_first else None, 1)
        keep = self.options.keep_special_tokens
        return examples.encode_passage(passage, self.chat.tokenizer, keep)

    def _text(self, value: object) -> _EncodedRow:
        """A row as SFT learns it: tokens, a source file, or chats and documents."""
        if isinstance(value, TokenSequence):
            if len(value) > self.rules.max_length + 1:
                self.notes.flaws["split"] = ""
            pieces = examples.encode_tokens(value, self.chat.tokenizer, self.rules.max_length)
            return _EncodedRow("tokens", pieces)
        if isinstance(value, Code):
            return _EncodedRow(store.CODE, self._code(value))
        format_, contents, self.notes, is_asked = self.rules.formats.read(value)
        is_anchor = flag_of(fields_of(value)[_ANCHOR]) if _ANCHOR in self.notes.unused else None
        if is_anchor is not None:
            del self.notes.unused[_ANCHOR]
        self._require_understood(format_)
        found = self._contents(contents)
        if is_anchor:
            found = [tuple(replace(one, role=Role.ANCHOR) for one in example) for example in found]
            self.notes.chat = None
            self.notes.flaws.pop("replaced", None)  # a model wrote it, and its text is not learned
        if isinstance(contents[0], Conversation):
            self.tally.chats += 1
            if is_asked:
                columns.merge(self.tally.named_columns, _profile(contents[0]))
            elif self.rules.formats.names_a_pair and format_.is_pair:
                self.notes.flaws["other_columns"] = ""
        return _EncodedRow(format_.name, found)

    def _for_teacher(self, value: object) -> _EncodedRow:
        """A row as for SFT. With a `teacher_context`, the extras hold the teacher's own prompts."""
        context = None
        if isinstance(value, Mapping) and prompts.TEACHER_CONTEXT in value:
            value = dict(value)
            context = layouts.context(value.pop(prompts.TEACHER_CONTEXT)).strip()
        row = self._text(value)
        if not context:
            return row._replace(extras=[{} for _ in row.examples])
        chat, *others = self.rules.formats.read(value).contents
        if others or not isinstance(chat, Conversation) or self.options.train_on_prompt:
            raise BrokenRowError("`teacher_context` needs one chat, with only its answers trained")
        seen = self._ready(prompts.with_context(chat, context), Notes())
        (theirs,) = examples.encode_conversation(
            seen, self.chat, _MAX_TEACHER_LENGTH, False
        ).examples
        prefixes = []
        for own, other in zip(row.examples[0], theirs, strict=False):
            answers, their_answers = own.ids[own.prompt_length :], other.ids[other.prompt_length :]
            if not np.array_equal(answers, their_answers[: len(answers)]):
                raise BrokenRowError("its `teacher_context` changes how its answers are written")
            prefixes.append(other.ids[: other.prompt_length].tolist())
        return row._replace(extras=[{"teacher_prefixes": prefixes}])

    def _prompt(self, value: object) -> _EncodedRow:
        """A prompt to sample replies to. The extras hold what a reward function is given."""
        name, prompt, self.notes = prompts.read_prompt(value, self.options, self.rules.formats)
        chat, max_length = self._ready(prompt.chat, self.notes), self.rules.chat_length
        ids = np.array(self.chat.ids_to_answer(chat), np.int32)
        if len(ids) >= max_length:
            raise PromptTooLongError(len(ids), 2 * len(ids), max_length)
        self.notes.length = min(2 * len(ids), max_length)  # with room for a reply
        answer = prompt.answer
        if prompt.calls:  # as the template writes them, which is what a reply is compared with
            right = content.Message("assistant", answer or "", True, calls=prompt.calls)
            own = self.chat.of_chat(chat)
            whole = own.history(replace(chat, messages=(*chat.messages, right)))
            answer = own.tokenizer.decode(own.encode_answer(whole)[1][:-1])
        extras = {
            "messages": list(map(_as_json, chat.messages)),
            "has_tools": bool(chat.tools or prompt.calls) or any(m.calls for m in chat.messages),
            "is_text": prompt.is_text,
            "answer": answer,
            "columns": with_clean_images(prompt.columns) if chat.images else prompt.columns,
        }
        extras |= {"tools": chat.tools} if chat.tools else {}  # they give arguments their types
        sequence = TokenSequence(ids, np.zeros(len(ids), bool), Role.PROMPT)
        return _EncodedRow(name, [(sequence,)], [extras])

    def _judged_answers(self, value: object) -> _EncodedRow:
        """One example for a pair, or one for each labelled answer. Each answer is cut alone."""
        format_, judged, self.notes = self.rules.judged_formats.read(value)
        self._require_understood(format_)
        sequences = []
        for role, chat in ((Role.CHOSEN, judged.chosen), (Role.REJECTED, judged.rejected)):
            if chat is None:
                continue
            ((sequence, *branches),) = self._content(chat)
            if branches:
                raise BrokenRowError(
                    "its answer has several turns, and the chat template rewrites the earlier ones",
                    "Use --chat-template builtin.",
                )
            sequences.append(replace(sequence, role=role))
        if len({sequence.key for sequence in sequences}) < len(sequences):
            where = "" if judged.chosen == judged.rejected else " within --max-length"
            raise content.IncompleteRowError(f"its two answers are the same{where}")
        is_pair = self.rules.traits.rows is RowKind.PAIRS
        return _EncodedRow(
            format_.name, [tuple(sequences)] if is_pair else [(s,) for s in sequences]
        )

    def _contents(self, contents: list[content.Content]) -> list[Example]:
        """Encode a row's chats and documents. One that is too long does not lose the others."""
        found, errors = [], []
        for one in contents:
            try:
                found += self._content(one)
            except PromptTooLongError as error:
                errors.append(error)
                self.notes.flaws.setdefault("too_long", str(error.needed))
                self.notes.length = max(self.notes.length, error.needed)
        if not found and errors:
            raise errors[0]
        return found

    def _content(self, one: content.Content) -> list[Example]:
        notes, tokenizer, max_length = self.notes, self.chat.tokenizer, self.rules.max_length
        if isinstance(one, Conversation):
            ready, whole = self._ready(one, notes), self.options.train_on_prompt
            encoded = examples.encode_conversation(ready, self.chat, self.rules.chat_length, whole)
        elif one.segments:
            segments = self._cleaner.segments(one.segments, notes)
            encoded = examples.encode_segments(segments, tokenizer, max_length)
        else:
            text = self._cleaner.passage(Passage(one.text, True, True), notes).text
            keep = self.options.keep_special_tokens
            return examples.encode_document(text, tokenizer, max_length, keep)
        notes.length = max(notes.length, encoded.length)
        if encoded.cut:
            notes.flaws["cut"] = ""
        if encoded.lost_reasoning:
            notes.flaws["lost_reasoning"] = ""
        return encoded.examples

    def _code(self, source: Code) -> list[Example]:
        tokenizer, notices = self.chat.tokenizer, list[str]()
        if not self.options.keep_secrets:
            text, notices = removal.without_secret_lines(source)
            source = replace(source, text=text)
        self.tally.notices += notices
        if not source.text.strip():
            raise content.SkippedRowError("it holds a secret" if notices else "it is empty")
        if not chunks.keeps_white_space(source.text, tokenizer):
            self.notes.flaws["folded"] = ""
        fill = self.options.fill_in_middle
        return chunks.encode_code(source, tokenizer, self.rules.max_length, fill)

    def _ready(self, chat: Conversation, notes: Notes) -> Conversation:
        """A chat as it is rendered: with its text checked, and its images read."""
        if self.rules.trained.tools and not chat.tools:
            chat = replace(chat, tools=tuple(self.rules.trained.tools))
        if arguments := self.rules.trained.chat_template_kwargs:
            chat = replace(chat, chat_template_kwargs=arguments | chat.chat_template_kwargs)
        notes.chat = chat = self._cleaner.conversation(chat, notes)
        return self.images.with_pictures(chat) if self.images else chat

    def _without_secrets(self, value: T, row: int | None) -> T:
        """Remove any secrets, and report them under the number `row` if one is given."""
        if self.options.keep_secrets:
            return value
        value, kinds = removal.without_secrets(value)
        if kinds and row is not None:
            self.tally.secrets.append((row, kinds))
        return value

    def _require_understood(self, format_: RowFormat) -> None:
        known = self.rules.trained.columns  # a run's record of them is as good as naming them
        if not (known and {*known.used, *known.answers}.issuperset(format_.keys)):
            require_understood(format_, self.notes, self.options)

    def _count_used(self, format_: str | None, row: int) -> None:
        """Count a row with its notes. Without `format_`, the notes are of a row counted before."""
        tally, notes = self.tally, self.notes
        if format_:
            tally.used += 1
            tally.shapes[format_] = tally.shapes.get(format_, 0) + 1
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
                list(notes.unused), [key for key in notes.unused if notes.unused[key]]
            )
        self._count_length(notes.length)

    def _count_skipped(self, record: Record, value: object, error: content.SkippedRowError) -> None:
        tally = self.tally
        if error.task is Task.IMAGES and self.images:  # the model is not what stands in the way
            remedy = (
                "An image belongs in an `image` or `images` column, or in a part of a user's turn."
            )
            error = BrokenRowError(str(error), remedy)
        tally.skipped.append(
            (record.row, f"{record.where}: {error}" if record.where else str(error))
        )
        is_unknown = isinstance(error, content.UnknownFormatError)
        tally.unknown += is_unknown
        tally.broken += is_unknown or (isinstance(error, BrokenRowError) and not error.task)
        tally.misread += isinstance(error, content.MisreadRowError)
        tally.incomplete += isinstance(error, content.IncompleteRowError)
        if error.task:
            tally.refuse(error.task.value, record.row)
        if error.remedy:
            tally.remedies[error.remedy] = tally.remedies.get(error.remedy, 0) + 1
        elif is_unknown or error.task is Task.PROMPTS:
            columns.merge(tally.unknown_columns, columns.profile(value))
        if isinstance(error, PromptTooLongError):
            tally.too_long += 1
            self._count_length(error.needed)
        is_on_purpose = type(error) is content.SkippedRowError or error.task is Task.LABELLED
        if not is_on_purpose:
            label = prompts.answer_of_skipped(record.value, value, self.options.answer_column)
            tally.count_label(self._without_secrets(label, None), is_lost=True)

    def _count_length(self, needed: int) -> None:
        """Note the tokens that a row needs, and whether the model's context holds them."""
        possible = min(needed, self.rules.context or needed)
        self.tally.needed_length = max(self.tally.needed_length, possible)
        self.tally.beyond_context += needed > possible


def count_examples(found: list[Example], tally: Tally) -> None:
    tally.examples += len(found)
    for sequence in chain.from_iterable(found):
        tally.tokens += len(sequence)
        tally.trained_tokens += int(np.count_nonzero(sequence.trained))


def _as_json(turn: content.Message) -> Json:
    calls = [call.as_json() for call in turn.calls]
    text = turn.content.replace(content.IMAGE, media.MARK) if turn.images else turn.content
    return {"role": turn.role, "content": text} | ({"tool_calls": calls} if calls else {})


def _profile(chat: Conversation) -> columns.Columns:
    """The profile of a chat's prompt and of its last answer, as if they were two columns."""
    *prompt, answer = (f"{m.content}{m.calls or ''}{m.images or ''}" for m in chat.messages)
    return {"prompt": columns.column_of("".join(prompt)), "answer": columns.column_of(answer)}
