"""The message schema that a chat template expects, found by rendering probe messages."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from tunesmith.data.chat.rendering import UncarriedError
from tunesmith.data.formats.content import IMAGE, Call, Json, Message

Render = Callable[[list[Json], list[Json] | None, bool], str]

QUESTION, ANSWER = Message("user", "Which0?"), Message("assistant", "This1")
THOUGHT = replace(ANSWER, reasoning="Because2")
CALL = Message("assistant", "", calls=(Call("tool3", {"key4": "Value5"}, "call_6"),))
REPLY = Message("tool", "Reply7", replies_to=CALL.calls[0])
_PARAMETERS = {
    "type": "object",
    "properties": {"key4": {"type": "string", "description": "A key"}},
    "required": ["key4"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "tool3", "description": "Does8", "parameters": _PARAMETERS},
    }
]
_CLOSES_REASONING = re.compile(r"(</think>|<channel\|>)\s*\Z")


@dataclass(frozen=True, slots=True)
class Dialect:
    """How a template takes content, reasoning and tool calls."""

    parts: bool = False  # content is a list of parts, as some templates for images need
    reasoning: str = "inline"  # or a `field`, or `off` where the prompt closes it
    quoted_arguments: bool = False  # a JSON string, and not an object
    bare_calls: bool = False  # a turn with only calls has no content, not an empty one
    numbered_calls: bool = False  # ids must be nine letters or digits
    carries_tools: bool = False
    image: str | None = None  # the text for an image, if the template takes no image parts

    def turns(self, messages: Sequence[Message]) -> list[Json]:
        """Return the `messages` variable to render the template with."""
        ids: dict[int, str] = {}
        return [self._turn(message, ids) for message in messages]

    def _turn(self, message: Message, ids: dict[int, str]) -> Json:
        turn: Json = {"role": message.role, "content": message.content}
        if message.reasoning and self.reasoning == "inline":
            turn["content"] = f"<think>\n{message.reasoning}\n</think>\n\n{message.content}"
        elif message.reasoning:
            turn |= dict.fromkeys(("reasoning_content", "thinking"), message.reasoning)
        if message.calls:
            turn["tool_calls"] = [self._call(call, ids) for call in message.calls]
            if self.bare_calls and not turn["content"]:
                return turn | {"content": None}
        if call := message.replies_to:
            turn |= {"name": call.name, "tool_call_id": self._id(call, ids)}
        if message.images and self.image is None:
            first, *rest = message.content.split(IMAGE)
            parts = [{"type": "text", "text": first}]
            parts += [
                p for text in rest for p in ({"type": "image"}, {"type": "text", "text": text})
            ]
            return turn | {"content": [part for part in parts if part.get("text") != ""]}
        if message.images:
            turn["content"] = message.content.replace(IMAGE, str(self.image))
        if self.parts:
            turn["content"] = [{"type": "text", "text": turn["content"]}]
        return turn

    def _call(self, call: Call, ids: dict[int, str]) -> Json:
        arguments = call.arguments
        given = json.dumps(arguments, ensure_ascii=False) if self.quoted_arguments else arguments
        function = {"name": call.name, "arguments": given}
        return {"id": self._id(call, ids), "type": "function", "function": function}

    def _id(self, call: Call, ids: dict[int, str]) -> str:
        if call.id and not self.numbered_calls:
            return call.id
        return ids.setdefault(hash(repr(call)), f"call{len(ids):05}")


def find_dialect(render: Render) -> Dialect:
    """Return the first dialect in which the probes' text reaches the template's output."""

    def written(dialect: Dialect, *messages: Message, tools: bool = False) -> str:
        prompt = messages[-1].role != "assistant"
        try:
            return render(dialect.turns(messages), TOOLS if tools else None, prompt)
        except UncarriedError:
            return ""

    dialect = Dialect()
    if ANSWER.content not in written(dialect, QUESTION, ANSWER):
        dialect = Dialect(parts=True)

    prompt, with_field = written(dialect, QUESTION), replace(dialect, reasoning="field")
    if _CLOSES_REASONING.search(prompt):
        dialect = replace(dialect, reasoning="off")
    elif str(THOUGHT.reasoning) in written(with_field, QUESTION, THOUGHT):
        dialect = with_field

    for quoted, bare, numbered in product((False, True), repeat=3):
        tried = replace(
            dialect,
            quoted_arguments=quoted,
            bare_calls=bare,
            numbered_calls=numbered,
            carries_tools=True,
        )
        call = written(tried, QUESTION, CALL, tools=True).rpartition(QUESTION.content)[2]
        is_mangled = "{'key4'" in call or '\\"Value5' in call
        if "Value5" in call and not is_mangled:
            return tried
    return dialect
