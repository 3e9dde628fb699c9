"""Verifying that everything in a chat is in the text that the template rendered from it."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property

from tunesmith.data.chat.rendering import RenderError
from tunesmith.data.formats.content import IMAGE, Json, Message
from tunesmith.data.formats.tools import properties_of
from tunesmith.data.tokenize.tokenizer import ESCAPE

_WORD = re.compile(r"[^\W_]+")
_NEAR = 2**11  # characters


class Rendered:
    """A template's output, to search in.

    Messages mostly come in order, so each search starts near the last find. Starting from the top
    would make a long chat quadratic.
    """

    def __init__(self, text: str) -> None:
        self._text, self._cursor = text, 0

    def has_text(self, text: str) -> bool:
        """Whether `text` is there, apart from white space, which templates may change."""
        return self._has(text.strip()) or "".join(text.split()) in self._without_spaces

    def has_words(self, text: str) -> bool:
        """Whether each word of `text` is there. Templates quote and escape JSON in many ways."""
        if ESCAPE in text and self._count("\\ufdd0"):
            return False  # JSON has spelled out the escape mark, which would be trained as text
        return self._has(text, only_near=True) or all(map(self._has, _WORD.findall(text)))

    def require_calls(self, message: Message) -> None:
        """Raise unless the name and the arguments of each of a message's tool calls are there."""
        names = [call.name for call in message.calls]
        for call in message.calls:
            is_whole = all(map(self.has_words, _texts(call.arguments)))
            if not is_whole or self._count(call.name) < names.count(call.name):
                raise RenderError("drops a tool call, or part of one")

    @cached_property
    def _count(self) -> Callable[[str], int]:
        return cache(self._text.count)

    @cached_property
    def _without_spaces(self) -> str:
        return "".join(self._text.split())

    def _has(self, text: str, only_near: bool = False) -> bool:
        end = self._cursor + len(text) + _NEAR if only_near else None
        found = self._text.find(text, max(self._cursor - _NEAR, 0), end)
        if found >= 0:
            self._cursor = max(self._cursor, found + len(text))
        elif not only_near and (found := self._text.find(text)) >= 0:
            self._cursor = found + len(text)
        return found >= 0


def check_prompt(history: Sequence[Message], tools: Sequence[Json], prompt: str) -> None:
    """Raise if a tool or a message is missing from `prompt`. Earlier reasoning may be left out."""
    rendered = Rendered(prompt)
    for function in (tool["function"] for tool in tools):
        if function["name"] not in prompt:
            raise RenderError("cannot carry a list of tools")
        described = _texts([function.get("description"), *properties_of(function)])
        if not all(map(rendered.has_words, described)):
            raise RenderError("drops part of a tool's description")
    for message in history:
        if message.role == "tool":
            if not rendered.has_words(message.content):
                raise RenderError("drops a tool's reply")
        elif message.calls:
            rendered.require_calls(message)
        elif not all(map(rendered.has_text, message.content.split(IMAGE))):
            raise RenderError(f"drops or rewrites its {message.role} turn")


def check_answer(answer: Message, text: str) -> None:
    """Raise if an answer's content, reasoning or tool calls are missing from `text`."""
    rendered = Rendered(text)
    if not rendered.has_text(answer.content):
        part = "the text beside a tool call" if answer.calls else "part of its answer"
        raise RenderError(f"drops {part}")
    if answer.reasoning and not rendered.has_text(answer.reasoning):
        raise RenderError("drops its reasoning")
    rendered.require_calls(answer)


def _texts(value: object) -> Iterator[str]:
    """Yield every key, string and integer in a JSON value."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value)
