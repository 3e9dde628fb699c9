"""The message schema that a chat template expects, found by rendering probe messages."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from tunesmith.data.chat.markers import INLINE, WELL_KNOWN, ReasoningMarkers
from tunesmith.data.chat.rendering import RenderError
from tunesmith.data.formats.content import IMAGE, Call, Json, Message

# The probes. Each text is numbered, so that no template has it already.
QUESTION, ANSWER = Message("user", "Which0?"), Message("assistant", "This1")
THOUGHT = replace(ANSWER, reasoning="Because2")
CALL = Message("assistant", "", calls=(Call("tool3", {"key4": "Value5"}, "call_6"),))
REPLY = Message("tool", "Reply7", replies_to=CALL.calls[0])
_PROPERTIES = {"key4": {"type": "string", "description": "A key"}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": ["key4"]}
_FUNCTION = {"name": "tool3", "description": "Does8", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": _FUNCTION}]

THINKING = {"enable_thinking": True, "thinking": True}  # the arguments that switch reasoning on

_NO_EFFORT = '"reasoning_effort": "none"'  # as Mistral's prompts say that reasoning is off


@dataclass(frozen=True, slots=True)
class ChatDialect:
    """How a template takes content, reasoning and tool calls."""

    parts: bool = False  # content is a list of parts, as some templates for images need
    reasoning: str = "inline"  # or a `field`, or `off` where the prompt closes it
    quoted_arguments: bool = False  # a JSON string, and not an object
    bare_calls: bool = False  # a turn with only calls has no content, not an empty one
    numbered_calls: bool = False  # ids must be nine letters or digits
    carries_tools: bool = False
    markers: ReasoningMarkers | None = None  # around the reasoning, if the template has its own
    image: str | None = None  # the text for an image, if the template takes no image parts

    @classmethod
    def find(cls, source: str, render: Callable[..., str]) -> "ChatDialect":
        """Return the first dialect in which the probes' text reaches the template's output."""

        def written(dialect: ChatDialect, *answer: Message, **arguments: object) -> str:
            tools = TOOLS if CALL in answer else ()
            with suppress(RenderError):
                return render(
                    source, dialect.turns([QUESTION, *answer]), tools, not answer, arguments
                )
            return ""

        dialect = cls(parts=ANSWER.content not in written(cls(), ANSWER))
        in_field = replace(dialect, reasoning="field")
        markers = _reasoning_markers(partial(written, in_field, **THINKING), source)
        dialect, prompt = replace(dialect, markers=markers), written(dialect).rstrip()
        closing = (markers if markers and not markers.header else INLINE).closing.strip()
        if prompt.endswith(closing) or _NO_EFFORT in prompt:
            dialect = replace(dialect, reasoning="off")
        elif str(THOUGHT.reasoning) in written(in_field, THOUGHT):
            dialect = replace(dialect, reasoning="field")

        for quoted, bare, numbered in product((False, True), repeat=3):
            tried = cls(dialect.parts, dialect.reasoning, quoted, bare, numbered, True, markers)
            call = written(tried, CALL).rpartition(QUESTION.content)[2]
            is_mangled = "{'key4'" in call or '\\"Value5' in call
            if "Value5" in call and not is_mangled:
                return tried
        return dialect

    def turns(self, messages: Sequence[Message]) -> list[Json]:
        """Return the `messages` variable to render the template with."""
        ids: dict[str, str] = {}
        return [self._turn(message, ids) for message in messages]

    def _turn(self, message: Message, ids: dict[str, str]) -> Json:
        turn: Json = {"role": message.role, "content": message.content}
        if message.reasoning and self.reasoning == "inline":
            turn["content"] = INLINE.opening + message.reasoning + INLINE.closing + message.content
        elif message.reasoning:
            turn |= dict.fromkeys(("reasoning_content", "thinking"), message.reasoning)
        if message.calls:
            turn["tool_calls"] = [self._call(call, ids) for call in message.calls]
            if self.bare_calls and not turn["content"]:
                return turn | {"content": None}
        if call := message.replies_to:
            turn |= {"name": call.name, "tool_call_id": self._id(call, ids)}
        if message.images and self.image is not None:
            turn["content"] = message.content.replace(IMAGE, self.image)
        elif message.images:
            pieces = filter(None, re.split(f"({IMAGE})", message.content))
            return turn | {"content": list(map(_part, pieces))}
        if self.parts:
            turn["content"] = [_part(turn["content"])]
        return turn

    def _call(self, call: Call, ids: dict[str, str]) -> Json:
        arguments = call.arguments
        given = json.dumps(arguments, ensure_ascii=False) if self.quoted_arguments else arguments
        function = {"name": call.name, "arguments": given}
        return {"id": self._id(call, ids), "type": "function", "function": function}

    def _id(self, call: Call, ids: dict[str, str]) -> str:
        if call.id and not self.numbered_calls:
            return call.id
        return ids.setdefault(repr(call), f"call{len(ids):05}")


def _reasoning_markers(written: Callable[..., str], source: str) -> ReasoningMarkers | None:
    """The markers with which a template writes reasoning, or else those that its source names."""
    prompt, plain, reasoned = (
        written(*answer).rpartition(QUESTION.content)[2].partition(ANSWER.content)[0]
        for answer in ((), (ANSWER,), (THOUGHT,))
    )
    before, _, after = reasoned.partition(str(THOUGHT.reasoning))
    if after.strip():
        return ReasoningMarkers.between(prompt, before, after, plain)
    return next((one for one in WELL_KNOWN if one.is_named_in(source)), None)


def _part(text: str) -> Json:
    return {"type": "image"} if text == IMAGE else {"type": "text", "text": text}
