"""Checking that what a row supplied is in what the template wrote."""

import re
from collections.abc import Iterator, Sequence

from tunesmith.data.chat.rendering import UncarriedError
from tunesmith.data.formats.content import Json, Message
from tunesmith.data.formats.tools import properties_of
from tunesmith.data.tokenize.tokenizer import ESCAPE

_WORD = re.compile(r"[^\W_]+")


def check_prompt(history: Sequence[Message], tools: Sequence[Json], prompt: str) -> None:
    """Earlier answers are the template's to rewrite, as long as something of each is left."""
    for tool in tools:
        function = tool["function"]
        if function["name"] not in prompt:
            raise UncarriedError("cannot carry a list of tools")
        described = _texts([function.get("description"), *properties_of(function)])
        if not all(_has_words(text, prompt) for text in described):
            raise UncarriedError("drops part of a tool's description")
    for message in history:
        if message.role == "tool":
            if not _has_words(message.content, prompt):
                raise UncarriedError("drops a tool's reply")
        elif message.calls:
            _check_calls(message, prompt)
        elif not has_text(message.content, prompt):
            raise UncarriedError(f"drops or rewrites its {message.role} turn")


def check_answer(answer: Message, text: str) -> None:
    if not has_text(answer.content, text):
        part = "the text beside a tool call" if answer.calls else "part of its answer"
        raise UncarriedError(f"drops {part}")
    if answer.reasoning and not has_text(answer.reasoning, text):
        raise UncarriedError("drops its reasoning")
    _check_calls(answer, text)


def has_text(text: str, rendered: str) -> bool:
    """Templates may change white space."""
    return text in rendered or "".join(text.split()) in "".join(rendered.split())


def _check_calls(message: Message, rendered: str) -> None:
    names = [call.name for call in message.calls]
    for call in message.calls:
        is_whole = all(_has_words(text, rendered) for text in _texts(call.arguments))
        if not is_whole or rendered.count(call.name) < names.count(call.name):
            raise UncarriedError("drops a tool call, or part of one")


def _has_words(text: str, rendered: str) -> bool:
    """Templates quote and escape these in many ways."""
    if ESCAPE in text and ascii(ESCAPE).strip("'") in rendered:
        return False  # the mark that keeps a control token's spelling text has been spelled out
    return text in rendered or all(word in rendered for word in _WORD.findall(text))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value)
