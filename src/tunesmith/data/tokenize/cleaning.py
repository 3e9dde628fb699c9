"""Checking text before it is tokenised: for mojibake, and end tokens typed by hand."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from tunesmith.config import DataOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import Conversation, Message, Notes
from tunesmith.data.formats.endings import end_tokens, without_end
from tunesmith.data.readers.records import Passage

Segments = tuple[tuple[str, bool], ...]

# How UTF-8 looks once it has been read as Latin-1 or Windows-1252. ftfy has the last word.
_MAYBE_GARBLED = re.compile(
    "[\xc2-\xf4][\x80-\xbf\u0152-\u0192\u02c6\u02dc\u2013-\u2122]|Ã |\ufffd"
)


@dataclass(frozen=True)
class Cleaner:
    """Returns each kind of content as it should be trained, and notes what it found there."""

    chat: ChatFormat
    options: DataOptions

    def conversation(self, conversation: Conversation, notes: Notes) -> Conversation:
        turns = tuple(self._turn(turn, notes) for turn in conversation.messages)
        return replace(conversation, messages=turns).rewritten(
            lambda text: self._mended(text, notes)
        )

    def passage(self, passage: Passage, notes: Notes) -> str:
        text = passage.text
        if not self.options.keep_special_tokens and self.chat.looks_rendered(text):
            notes.flaws["rendered"] = ""
        elif passage.is_last:
            before, token = without_end(text, self._document_ends)
            is_real = self.options.keep_special_tokens and token in self.chat.tokenizer.control
            if token and not is_real and (before.strip() or not passage.is_first):
                text, notes.flaws["end_token"] = before, token
        return self._mended(text, notes)

    def segments(self, segments: Segments, notes: Notes) -> Segments:
        *others, (last, is_trained) = segments
        before, token = without_end(last, self._document_ends)
        if token and token not in self.chat.tokenizer.control:
            last, notes.flaws["end_token"] = before, token
        return tuple(
            (self._mended(text, notes), flag) for text, flag in (*others, (last, is_trained))
        )

    @cached_property
    def _answer_ends(self) -> tuple[str, ...]:
        return end_tokens(self.chat.tokenizer.decode([id_]) for id_ in self.chat.stop_ids)

    @cached_property
    def _document_ends(self) -> tuple[str, ...]:
        """The end tokens that are known without the chat template, which documents never need."""
        return end_tokens(self.chat.tokenizer.decode([id_]) for id_ in self.chat.declared_stops)

    def _turn(self, turn: Message, notes: Notes) -> Message:
        if turn.role != "assistant":
            return turn
        before, token = without_end(turn.content, self._answer_ends)
        if not token or not (before.strip() or turn.calls):  # the token may be the whole answer
            return turn
        notes.flaws.setdefault("end_token", token)
        return replace(turn, content=before.rstrip())

    def _mended(self, text: str, notes: Notes) -> str:
        if text.isascii() or not (self.options.fix_text or _MAYBE_GARBLED.search(text)):
            return text
        import ftfy

        if "\ufffd" in text:
            notes.flaws["replaced"] = ""
        lines = text.split("\n")  # a file is often garbled only in part
        mended = "\n".join(line if line.isascii() else ftfy.fix_encoding(line) for line in lines)
        if mended != text:
            notes.flaws["mended" if self.options.fix_text else "garbled"] = ""
        return mended if self.options.fix_text else text
