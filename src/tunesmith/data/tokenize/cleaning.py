"""Checking text before it is tokenised: for mojibake, and for special tokens typed by hand."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tunesmith.config import DataOptions
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import Conversation, Message, Notes
from tunesmith.data.readers.records import Passage

# How UTF-8 looks once it has been read as Latin-1 or Windows-1252. ftfy has the last word.
_MAYBE_GARBLED = re.compile(
    "[\xc2-\xf4][\x80-\xbf\u0152-\u0192\u02c6\u02dc\u2013-\u2122]|Ã |\ufffd"
)
# The end tokens of well-known model families. Data is often written for another model.
_KNOWN_ENDS = (
    *("</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eot|>"),
    *("<|eom_id|>", "<end_of_turn>", "<turn|>", "<|end|>", "<|return|>", "<|end_of_turn|>"),
    *("<|END_OF_TURN_TOKEN|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
_MOST_REPEATS = 8  # of an end token
# The first marker of a chat in a well-known template, after any start token.
_FIRST_TURN = re.compile(
    r"\s*(<[^<>\s]{1,30}>\s*)?"
    r"(<\|(im_start|start_header_id|start|system|user)\|>|<start_of_turn>|<\|turn>|\[INST\]"
    "|<\uff5cUser\uff5c>)"
)


@dataclass(frozen=True)
class Cleaner:
    """Returns each kind of content as it should be trained, and notes the flaws that it finds."""

    chat: ChatFormat
    options: DataOptions

    def conversation(self, conversation: Conversation, notes: Notes) -> Conversation:
        turns = tuple(self._turn(turn, notes) for turn in conversation.messages)
        return replace(conversation, messages=turns).rewritten(partial(self._mended, notes=notes))

    def passage(self, passage: Passage, notes: Notes) -> Passage:
        text, keeps_special = passage.text, self.options.keep_special_tokens
        is_rendered = not keeps_special and self.chat.looks_rendered(text)
        opens_a_chat = _FIRST_TURN.match(text) or (is_rendered and text.startswith(("<", "[")))
        if opens_a_chat and passage.is_first and not keeps_special:
            notes.flaws["rendered_chat"] = ""
        elif is_rendered:
            notes.flaws["rendered"] = ""
        if passage.is_last and not is_rendered:
            before, token = _without_end(text, self._document_ends)
            is_real = keeps_special and token in self.chat.tokenizer.control
            if token and not is_real and (before.strip() or not passage.is_first):
                text, notes.flaws["end_token"] = before, token
        return replace(passage, text=self._mended(text, notes))

    def segments(
        self, segments: Sequence[tuple[str, bool]], notes: Notes
    ) -> list[tuple[str, bool]]:
        *others, (last, is_trained) = segments
        before, token = _without_end(last, self._document_ends)
        if token and token not in self.chat.tokenizer.control:
            last, notes.flaws["end_token"] = before, token
        return [(self._mended(text, notes), flag) for text, flag in (*others, (last, is_trained))]

    @cached_property
    def _answer_ends(self) -> tuple[str, ...]:
        return self._end_tokens(self.chat.stop_ids)

    @cached_property
    def _document_ends(self) -> tuple[str, ...]:
        return self._end_tokens(self.chat.declared_stops)  # documents never need the template

    def _end_tokens(self, ids: list[int]) -> tuple[str, ...]:
        """These end tokens and the well-known ones. An ordinary word is never an end token."""
        own = (self.chat.tokenizer.decode([id_]) for id_ in ids)
        return (*(token for token in own if token.startswith(("<", "["))), *_KNOWN_ENDS)

    def _turn(self, turn: Message, notes: Notes) -> Message:
        if turn.role != "assistant":
            return turn
        before, token = _without_end(turn.content, self._answer_ends)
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


def _without_end(text: str, tokens: tuple[str, ...]) -> tuple[str, str]:
    """The text before its trailing end tokens, and the first such token, or "" if it has none."""
    found = ""
    for _ in range(_MOST_REPEATS):
        if not (trimmed := text.rstrip()).endswith(tokens):
            break
        token = next(token for token in tokens if trimmed.endswith(token))
        before = trimmed.removesuffix(token)
        if token == "</s>" and before.rfind("<s>") > max(before.rfind("</s>"), 0):
            break  # it closes HTML's strikethrough
        text, found = before.rstrip(" "), token
    return text, found
