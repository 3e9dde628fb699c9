"""Reading a model's tool calls back into names and arguments, as its template writes them."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import CALL, QUESTION, TOOLS
from tunesmith.data.formats.content import BrokenRowError, Call, Conversation, Json
from tunesmith.data.formats.tools import properties_of
from tunesmith.data.replies import CallSyntax, common_start

_PROBE = {"key4": "Value5", "key6": 7777, "key8": "Value9"}
_PROBED = re.compile("key4(.*)Value5(.*)key6(.*)7777.*Value9(.*)", re.DOTALL)
_PYTHONS = {"True": True, "False": False, "None": None}  # as Jinja writes them


@dataclass(frozen=True, slots=True)
class CallReader:
    """A template's syntax for calls, with its marks around an argument if that is not JSON."""

    syntax: CallSyntax
    before_text: str = ""  # between an argument's name and a value that is text
    after_text: str = ""
    before_other: str = ""  # the same for a number or any other value

    @classmethod
    def of(cls, chat: ChatFormat) -> Self | None:
        """The reader for a template, or None if it writes no call that can be read."""
        if not (syntax := CallSyntax.of(chat)) or syntax.has_json_arguments:
            return cls(syntax) if syntax else None
        call = replace(CALL, calls=(replace(CALL.calls[0], arguments=_PROBE),))
        with suppress(BrokenRowError):
            ids = chat.encode_answer(chat.history(Conversation((QUESTION, call), tuple(TOOLS))))[1]
            if found := _PROBED.search(chat.tokenizer.decode(ids)):
                return cls(syntax, found[1], common_start(found[2], found[4]), found[3])
        return None

    def split(self, text: str, tools: Sequence[Json]) -> tuple[str, list[Call]]:
        """A reply's text before its calls, and those. If one is broken, all of it stays text."""
        reasoning_end = text.rfind("</think>") + 1
        if not (first := self.syntax.opening.search(text, reasoning_end)):
            return text, []
        known = {tool["function"]["name"]: properties_of(tool["function"]) for tool in tools}
        _, *parts = self.syntax.opening.split(text[first.start() :])
        try:
            calls = [
                Call(name, self._arguments(rest, known.get(name, {})))
                for name, rest in zip(parts[::2], parts[1::2], strict=True)
            ]
        except (ValueError, RecursionError):
            return text, []
        return text[: first.start()].rstrip(), calls

    def possible_start(self, text: str) -> int:
        """Where in an unfinished reply a call may prove to begin, with the space before it."""
        marks = self.syntax.marks
        for found in re.finditer(re.escape(marks[0]), text):
            rest = "".join(text[found.start() :].split())
            if rest.startswith(marks) or marks.startswith(rest):
                return len(text[: found.start()].rstrip())
        return len(text.rstrip())

    def _arguments(self, text: str, properties: Any) -> Json:
        if self.syntax.has_json_arguments:
            return dict(json.JSONDecoder().raw_decode(text, text.index("{"))[0])
        arguments: Json = {}
        at = 0
        marks = "|".join(map(re.escape, (self.before_text, self.before_other)))
        names = re.compile(rf"\b({'|'.join(map(re.escape, properties))})(?:{marks})")
        while properties and (found := names.search(text, at)):
            name, at = found[1], found.end()
            schema = properties[name] if isinstance(properties[name], dict) else {}
            if "string" in schema.get("type", "string"):
                end = text.index(self.after_text, at)
                arguments[name], at = text[at:end], end
            elif word := next((word for word in _PYTHONS if text.startswith(word, at)), None):
                arguments[name] = _PYTHONS[word]
            else:
                arguments[name], at = json.JSONDecoder().raw_decode(text, at)
        return arguments
