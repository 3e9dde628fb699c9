"""Replies that must be JSON: for a `response_format`, or for a tool call that is forced.

A forced call is written as `{"name": ..., "arguments": ...}`, whatever syntax the template has for
calls, so that one JSON Schema can keep it to the tools' parameters.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import QUESTION, TOOLS
from tunesmith.data.chat.parsing import Deltas, Parsed, Stream
from tunesmith.data.formats.content import BrokenRowError, Call, Conversation, Json, Message

ANSWER_TOOL = "answer_the_user"

_NO_PARAMETERS = {"additionalProperties": False}
_HOW_TO_CALL = 'Reply with a call of one of these functions, as {"name": ..., "arguments": {...}}:'


class ForcedCalls:
    """Reads a reply that was kept to `schema_of_calls`. One that was cut stays content."""

    def __init__(self, stream: Stream, may_answer: bool) -> None:
        self._stream, self._may_answer = stream, may_answer

    def add(self, piece: str) -> Deltas:
        return self._stream.add(piece)._replace(content="")

    def finish(self) -> tuple[Deltas, Parsed]:
        rest, parsed = self._stream.finish()
        with suppress(ValueError, RecursionError):
            value = json.loads(parsed.content)
            calls = tuple(Call(**one) for one in (value if isinstance(value, list) else [value]))
            if self._may_answer and calls[0].name == ANSWER_TOOL:
                _, _, as_written = parsed.content.split(":", 2)  # past the name and its own key
                parsed = replace(parsed, content=as_written.rpartition("}")[0].strip())
            else:
                parsed = replace(parsed, content="", calls=calls)
        return rest._replace(content=parsed.content), parsed


Reader = Stream | ForcedCalls


def answer_tool(schema: Json) -> Json:
    """A tool that stands for the answer, so that a model can choose between it and real tools."""
    description = "Give the final answer, once no other function is needed."
    function = {"name": ANSWER_TOOL, "description": description, "parameters": schema}
    return {"type": "function", "function": function}


def schema_of_calls(tools: Sequence[Json], may_be_several: bool) -> Json:
    """The JSON Schema of a call of one of `tools`, or also of a list of calls."""
    calls = {tool["function"]["name"]: _call(n, tool["function"]) for n, tool in enumerate(tools)}
    choices = list(calls.values())
    if may_be_several:
        real = [call for name, call in calls.items() if name != ANSWER_TOOL] or choices
        choices = [*choices, {"type": "array", "items": {"anyOf": real}, "minItems": 1}]
    return {"anyOf": choices}


def _call(number: int, function: Json) -> Json:
    parameters = given if isinstance(given := function.get("parameters"), dict) else {}
    if function["name"] != ANSWER_TOOL:  # an answer may be any value, and arguments are an object
        takes_none = not parameters or parameters.get("properties") == {}
        parameters = (_NO_PARAMETERS if takes_none else {}) | parameters | {"type": "object"}
    # With an $id of its own, a schema's $refs still count from its own root.
    arguments = {"$id": f"urn:tool:{number}", **parameters}
    properties = {"name": {"const": function["name"]}, "arguments": arguments}
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def lists_tools(chat: ChatFormat) -> bool:
    """Whether the template writes the tools that a chat offers."""
    with suppress(BrokenRowError):
        return bool(chat.prompt_text([QUESTION], TOOLS))
    return False


def with_tools_as_text(asked: Conversation, chat: ChatFormat) -> Conversation:
    """A chat for a template that lists no tools. They go in front of its first question.

    If the template writes no calls either, earlier calls and their results become text.
    """
    turns = list(asked.messages) if chat.parser.syntax else _without_calls(asked.messages)
    first = next((n for n, turn in enumerate(turns) if turn.role == "user"), None)
    if asked.tools and first is not None:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in asked.tools)
        text = f"{_HOW_TO_CALL}\n{listed}\n\n{turns[first].content}"
        turns[first] = replace(turns[first], content=text)
    return replace(asked, messages=tuple(turns), tools=())


def _without_calls(messages: Sequence[Message]) -> list[Message]:
    """Calls are told in the user's turn, since a small model would only repeat its own."""
    turns: list[Message] = []
    for turn in messages:
        if call := turn.replies_to:
            given = json.dumps(call.arguments, ensure_ascii=False)
            told = f"The function {call.name}, called with {given}, returned: {turn.content}"
            if turns and turns[-1].role == "user":
                turns[-1] = replace(turns[-1], content=f"{turns[-1].content}\n\n{told}")
            else:
                turns.append(Message("user", told))
        elif turn.content or not turn.calls:
            turns.append(replace(turn, calls=()))
    return turns
