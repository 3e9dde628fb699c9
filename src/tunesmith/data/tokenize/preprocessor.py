"""From a chunk of records to a block of tokens. This is what each process that tokenises runs."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tunesmith import storage
from tunesmith.config import DataOptions
from tunesmith.data import store
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.code import chunks
from tunesmith.data.formats.content import (
    BrokenRowError,
    Code,
    Content,
    Conversation,
    Document,
    SkippedRowError,
)
from tunesmith.data.formats.fields import fields_of
from tunesmith.data.formats.rows import RowFormats, UnknownFormatError
from tunesmith.data.readers.json_files import parsed
from tunesmith.data.readers.records import Passage, Record
from tunesmith.data.store import CODE, Block, Recipe, Row
from tunesmith.data.tally import Tally
from tunesmith.data.tokenize import examples
from tunesmith.data.tokenize.examples import Encoded, Example, Ids, PromptTooLongError
from tunesmith.ops.sequence import Role, TokenSequence

Chunk = list[tuple[int, Record]]  # each record, after the number of its source

_ANCHOR = "anchor"
# How UTF-8 looks once it has been read as Latin-1 or Windows-1252. ftfy has the last word.
_MAYBE_GARBLED = re.compile(
    "[\xc2-\xf4][\x80-\xbf\u0152-\u0192\u02c6\u02dc\u2013-\u2122]|Ã |\ufffd"
)


class Stretch(NamedTuple):
    """A passage's ids. Only whoever has the whole document can cut it into pieces."""

    source: int
    ids: Ids
    is_first: bool
    is_last: bool


class Result(NamedTuple):
    tokens: Block | Stretch
    tallies: dict[int, Tally]
    size: int


@dataclass(frozen=True)
class Preprocessor:
    """All that decides which tokens a row gives."""

    chat: ChatFormat
    max_length: int
    options: DataOptions = field(default_factory=lambda: DataOptions.parse({}))

    @cached_property
    def shapes(self) -> RowFormats:
        return RowFormats(self.options)

    @property
    def recipe(self) -> Recipe:
        tokenizer = self.chat.tokenizer
        return Recipe(tokenizer.identity, tokenizer.chat_template, self.chat.source, self._decisive)

    def on(self, day: str | None) -> "Preprocessor":
        if day is None:
            return self
        options = self.options.model_copy(update={"template_date": day})
        return replace(self, chat=self.chat.on(date.fromisoformat(day)), options=options)

    def fingerprint(self) -> str:
        chat = self.chat
        written = [chat.template, chat.stop_ids, chat.tokenizer.rows, chat.tokenizer.chat_template]
        versions = [storage.code_digest(), store.FORMAT]
        return storage.digest(versions, chat.tokenizer.fingerprint(), written, self._decisive)

    def encode_chunk(self, chunk: Chunk) -> Result:
        tallies: dict[int, Tally] = defaultdict(Tally)
        size = sum(record.size for _, record in chunk)
        source, first = chunk[0]
        if isinstance(passage := first.value, Passage):
            ids = self._encode_passage(passage, tallies[source])
            return Result(Stretch(source, ids, passage.is_first, passage.is_last), tallies, size)
        rows = [
            Row(found, source, record.row)
            for source, record in chunk
            if (found := self._encode_row(record, tallies[source]))
        ]
        return Result(store.block_of(rows), tallies, size)

    @property
    def _decisive(self) -> dict[str, object]:
        """The options that can change a token. The template stands for the one that names it."""
        names = DataOptions.model_fields.keys() - {"chat_template", "max_broken"}
        return self.options.model_dump(include=names) | {"max_length": self.max_length}

    def _encode_row(self, record: Record, tally: Tally) -> list[Example]:
        flaws: set[str] = set()
        try:
            shape, encoded, unused = self._encode_value(record.value, flaws, tally)
        except SkippedRowError as error:
            _count_skipped(record, error, tally)
            return []
        found = [example for one in encoded for example in one.examples]
        tally.used += 1
        tally.shapes[shape] = tally.shapes.get(shape, 0) + 1
        count_examples(found, tally)
        for flaw in sorted(flaws):
            tally.flag(flaw, record.row)
        if unused and unused != tally.unused_fields:
            tally.leave_unused(unused)
        return found

    def _encode_value(
        self, value: object, flaws: set[str], tally: Tally
    ) -> tuple[str, list[Encoded], list[str]]:
        """The name of its shape, its examples, and its unused fields."""
        if isinstance(value, TokenSequence):
            flaws.update(["split"] * (len(value) > self.max_length + 1))
            return (
                "tokens",
                [examples.encode_tokens(value, self.chat.tokenizer, self.max_length)],
                [],
            )
        if isinstance(value, Code):
            return CODE, [self._encode_code(value, flaws, tally)], []
        shape, contents, unused = self.shapes.read(value := parsed(value))
        encoded = [self._encode(content, flaws) for content in contents]
        if _ANCHOR in unused and str(fields_of(value)[_ANCHOR]).lower() == "true":
            unused.remove(_ANCHOR)
            encoded = list(map(_as_anchors, encoded))
        if shape.is_pair and self.shapes.names_a_pair and shape not in self.shapes.asked:
            flaws.add("other_columns")
        tally.chats += isinstance(contents[0], Conversation)
        return shape.name, encoded, unused

    def _encode(self, content: Content, flaws: set[str]) -> Encoded:
        options = self.options
        if isinstance(content, Conversation):
            content = content.rewritten(lambda text: self._mended(text, flaws))
            encoded = examples.encode_conversation(
                content, self.chat, self.max_length, options.train_on_prompt
            )
            flaws.update(["cut"] * encoded.cut + ["lost_reasoning"] * encoded.lost_reasoning)
            return encoded
        document = Document(self._examined(content.text, flaws))
        return examples.encode_document(
            document, self.chat.tokenizer, self.max_length, options.keep_special_tokens
        )

    def _encode_code(self, source: Code, flaws: set[str], tally: Tally) -> Encoded:
        from tunesmith.data.code.secrets import scrub  # its scanner takes a while to import

        scrubbed, tokenizer = scrub(source), self.chat.tokenizer
        tally.notices += scrubbed.findings
        if not (scrubbed.text and scrubbed.text.strip()):
            raise SkippedRowError("it holds a secret" if scrubbed.findings else "it is empty")
        if not chunks.keeps_white_space(scrubbed.text, tokenizer):
            flaws.add("folded")
        source = replace(source, text=scrubbed.text)
        return chunks.encode_code(source, tokenizer, self.max_length, self.options.fill_in_middle)

    def _encode_passage(self, passage: Passage, tally: Tally) -> Ids:
        flaws: set[str] = set()
        passage = replace(passage, text=self._examined(passage.text, flaws))
        for flaw in sorted(flaws):
            tally.flag(flaw, 1)
        if passage.is_first:
            tally.used, tally.shapes = 1, {"text": 1}
        keep = self.options.keep_special_tokens
        return examples.encode_passage(passage, self.chat.tokenizer, keep)

    def _examined(self, text: str, flaws: set[str]) -> str:
        if not self.options.keep_special_tokens and self.chat.looks_rendered(text):
            flaws.add("rendered")
        return self._mended(text, flaws)

    def _mended(self, text: str, flaws: set[str]) -> str:
        if text.isascii() or not (self.options.fix_text or _MAYBE_GARBLED.search(text)):
            return text
        import ftfy

        if "\ufffd" in text:
            flaws.add("replaced")
        lines = text.split("\n")  # a file is often garbled only in part
        mended = "\n".join(line if line.isascii() else ftfy.fix_encoding(line) for line in lines)
        if mended != text:
            flaws.add("mended" if self.options.fix_text else "garbled")
        return mended if self.options.fix_text else text


def _as_anchors(encoded: Encoded) -> Encoded:
    marked = [tuple(replace(s, role=Role.ANCHOR) for s in example) for example in encoded.examples]
    return replace(encoded, examples=marked)


def count_examples(found: list[Example], tally: Tally) -> None:
    tally.examples += len(found)
    for example in found:
        for sequence in example:
            tally.tokens += len(sequence)
            tally.trained_tokens += int(np.count_nonzero(sequence.trained))


def _count_skipped(record: Record, error: SkippedRowError, tally: Tally) -> None:
    tally.skipped.append((record.row, f"{record.where}: {error}" if record.where else str(error)))
    tally.broken += isinstance(error, BrokenRowError)
    tally.unknown += isinstance(error, UnknownFormatError)
    if error.remedy:
        tally.remedies[error.remedy] = tally.remedies.get(error.remedy, 0) + 1
    if isinstance(error, PromptTooLongError):
        tally.need_length(error.needed)
