"""The inverse of a chat template: tool calls out of a reply, and the system prompt out of ids."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import CALL, QUESTION
from tunesmith.data.formats.content import BrokenRowError, Call, Json, Message
from tunesmith.data.formats.tools import properties_of
from tunesmith.data.replies import CallSyntax, common_start
from tunesmith.data.tokenize.tokenizer import ESCAPE

_PROBE = {"key4": "Value5", "key6": 7777, "key8": "Value9"}
_PROBED = re.compile("key4(.*)Value5(.*)key6(.*)7777.*Value9(.*)", re.DOTALL)
_CONSTANTS = {"True": True, "False": False, "None": None}  # as Jinja writes them
_SYSTEM = Message("system", "System0")
_FUNCTION_START = re.compile(r'\{\s*"(name|description)":')


@dataclass(frozen=True, slots=True)
class CallReader:
    """A template's syntax for calls, with its marks around an argument if that is not JSON."""

    syntax: CallSyntax
    before_text: str = ""  # between an argument's name and a value that is text
    after_text: str = ""
    before_other: str = ""  # the same for a number or any other value

    @classmethod
    def of(cls, chat: ChatFormat) -> Self | None:
        """The reader for a template, or None if the template writes no call that can be read."""
        if not (syntax := CallSyntax.of(chat)) or syntax.has_json_arguments:
            return cls(syntax) if syntax else None
        call = replace(CALL, calls=(replace(CALL.calls[0], arguments=_PROBE),))
        with suppress(BrokenRowError):
            if found := _PROBED.search(chat.decoded_answer(call)):
                return cls(syntax, found[1], common_start(found[2], found[4]), found[3])
        return None

    def split(self, text: str, tools: Sequence[Json]) -> tuple[str, list[Call]]:
        """Split a reply into its text and its calls. With a broken call, all of it stays text."""
        reasoning_end = text.rfind("</think>") + 1
        if not (first := self.syntax.opening.search(text, reasoning_end)):
            return text, []
        known = {tool["function"]["name"]: properties_of(tool["function"]) for tool in tools}
        _, *parts = self.syntax.opening.split(text[first.start() :])
        named = zip(parts[::2], parts[1::2], strict=True)
        try:
            calls = [Call(name, self._arguments(rest, known.get(name, {}))) for name, rest in named]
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
            elif word := next((word for word in _CONSTANTS if text.startswith(word, at)), None):
                arguments[name] = _CONSTANTS[word]
            else:
                arguments[name], at = json.JSONDecoder().raw_decode(text, at)
        return arguments


def system_and_tools(chat: ChatFormat, ids: list[int]) -> tuple[str, list[Json]]:
    """Recover a prompt's system prompt and tools, for a token store that did not record them.

    Either is empty if the tokens do not prove it.
    """
    prompt = chat.tokenizer.decode(ids)
    # A system prompt may spell tools out itself, so the template must be seen to write them.
    for tools in (_tools_in(prompt), []):
        bare = _before_question(chat, [QUESTION], tools)
        if bare and prompt.startswith(bare):
            return "", tools  # any system prompt is the template's own
        opening = _before_question(chat, [_SYSTEM, QUESTION], tools)
        before, _, after = opening.partition(_SYSTEM.content)
        system, separator, _ = prompt.removeprefix(before).partition(after or ESCAPE)
        # White space alone could not tell the system prompt from the question.
        if prompt.startswith(before) and after.strip() and separator:
            # Tools that are not JSON may follow it, behind a control token.
            return chat.tokenizer.escape(system).partition(ESCAPE)[0], tools
    return "", []


def _before_question(chat: ChatFormat, turns: Sequence[Message], tools: Sequence[Json]) -> str:
    """What the template writes before the probe question, or "" if it refuses these turns."""
    with suppress(BrokenRowError):
        return chat.tokenizer.decode(chat.prompt_ids(turns, tools)).partition(QUESTION.content)[0]
    return ""


def _tools_in(prompt: str) -> list[Json]:
    """The tools that a prompt lists as JSON."""
    tools = []
    for start in _FUNCTION_START.finditer(prompt):
        with suppress(ValueError):
            function = json.JSONDecoder().raw_decode(prompt, start.start())[0]
            if function.keys() >= {"description", "parameters"}:
                tools.append({"type": "function", "function": function})
    return tools
