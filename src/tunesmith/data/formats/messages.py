"""Turns of a chat: their roles, parts, reasoning, calls and replies, in one form."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tunesmith.data.formats.content import BrokenRowError, Call, Message
from tunesmith.data.formats.fields import (
    Fields,
    fields_of,
    first_of,
    is_blank,
    key_of,
    kind_of,
    text_of,
)
from tunesmith.data.formats.tools import read_calls
from tunesmith.data.readers.records import as_json

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "ai", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_CONTENT_KEYS = ("content", "value", "text", "parts")
_INLINE = re.compile(r"(\s*<think>)?(?P<reasoning>.*?)</think>[ \t]*\n*(?P<rest>.*)", re.DOTALL)


@dataclass(slots=True)
class _Parts:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    replies: list[Message] = field(default_factory=list)


def holds_turns(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(i, Mapping) and {*map(key_of, i)} & {"role", "from"} for i in items)


def read_turns(value: object, where: str) -> list[Message]:
    turns: list[Message] = []
    for index, item in enumerate(value if isinstance(value, list) else [value]):
        place = f"{where}[{index}]"
        fields = fields_of(item, f"`{place}`")
        role = _role(fields, place)
        found = _read_turn(fields, role, place)
        if role == "call" and turns and turns[-1].role == "assistant":  # ShareGPT sets it apart
            last, (call,) = turns[-1], found
            reasoning = "\n\n".join(filter(None, (last.reasoning, call.reasoning))) or None
            turns[-1] = replace(last, reasoning=reasoning, calls=last.calls + call.calls)
        else:
            turns += found
    return turns


def read_content(role: str, content: object, where: str, beside: Fields) -> list[Message]:
    """One turn, after any replies of tools that are among its parts."""
    if role != "assistant" and isinstance(content, str):
        return [Message(role, text_of(content, where))]
    parts = _read_parts(content, where)
    text = "".join(parts.texts)
    if role != "assistant":
        if parts.calls or parts.thoughts:
            raise BrokenRowError(f"`{where}` holds a call or reasoning, but is not the assistant's")
        return parts.replies + [Message(role, text)] * bool(text or not parts.replies)
    if (thought := first_of(beside, *REASONING_KEYS)) is not None:
        parts.thoughts.insert(0, "".join(_read_parts(thought, "reasoning").texts))
    for key in ("tool_calls", "function_call"):
        parts.calls += read_calls(beside[key], key) if key in beside else ()
    text, reasoning = _separate_reasoning(text, parts.thoughts, where)
    is_context = "weight" in beside and as_json(beside["weight"]) in (0, "0")
    return [Message(role, text, not is_context, reasoning, tuple(parts.calls))]


def link_replies(turns: list[Message]) -> list[Message]:
    """Give each tool's reply its call: by id, else by name, else in order."""
    linked: list[Message] = []
    calls: list[Call] = []
    for number, turn in enumerate(turns, 1):
        if turn.role != "tool":
            calls = list(turn.calls)
        elif not calls:
            raise BrokenRowError(f"turn {number} is a tool's reply that does not follow a call")
        else:
            named = turn.replies_to or Call("", {})
            call = max(calls, key=lambda c: (c.id == named.id is not None, c.name == named.name))
            if len(calls) > 1:  # the last may have several replies
                calls.remove(call)
            turn = replace(turn, replies_to=call)
        linked.append(turn)
    return linked


def _role(fields: Fields, where: str) -> str:
    if (name := fields.get("role") or fields.get("from")) is None:
        raise BrokenRowError(f"`{where}` has no `role`")
    if role := _ROLES.get(key_of(text_of(name, f"{where}.role"))):
        return role
    raise BrokenRowError(f"`{where}` has the role {name!r}, not system, user, assistant or tool")


def _read_turn(fields: Fields, role: str, where: str) -> list[Message]:
    content = first_of(fields, *_CONTENT_KEYS)
    if content is None and fields.keys().isdisjoint(
        (*_CONTENT_KEYS, "tool_calls", "function_call")
    ):
        raise BrokenRowError(f"`{where}` has no `content`")
    if role == "call":
        reasoning = None
        if isinstance(content, str):
            content, reasoning = _separate_reasoning(content, [], where)
        return [Message("assistant", "", True, reasoning, read_calls(content, where))]
    if role == "tool":
        return [_reply(content, fields, where)]
    return read_content(role, content, f"{where}.content", fields)


def _reply(content: object, fields: Fields, where: str) -> Message:
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(_read_parts(content, where).texts)
    elif isinstance(content, list | dict | bool):
        content = json.dumps(as_json(content), ensure_ascii=False)
    name = text_of(fields.get("name"), f"{where}.name")
    id_ = text_of(first_of(fields, "tool_call_id", "tool_use_id"), f"{where}.tool_call_id")
    return Message("tool", text_of(content, where), replies_to=Call(name, {}, id_ or None))


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text"


def _read_parts(content: object, where: str) -> _Parts:
    if not isinstance(content, list):
        return _Parts([text_of(content, where)])
    parts = _Parts()
    for index, part in enumerate(content):
        place = f"{where}[{index}]"
        if not isinstance(part, Mapping):
            if len(content) > 1:  # these may be rival answers
                raise BrokenRowError(f"`{where}` is {kind_of(content)} of plain values, not text")
            return _Parts([text_of(part, place)])
        fields = fields_of(part)
        kind = key_of(text_of(fields.get("type"), place) or ("text" if "text" in fields else ""))
        body = first_of(fields, "text", "value", "content", kind)
        if kind in ("text", "input_text", "output_text"):
            parts.texts.append(text_of(fields.get("text") if is_blank(body) else body, place))
        elif kind in ("reasoning", "thinking"):
            parts.thoughts.append("".join(_read_parts(body, place).texts))
        elif kind in ("tool_call", "tool_use", "function_call"):
            parts.calls += read_calls(part if body is None else body, place)
        elif kind == "tool_result":
            parts.replies.append(_reply(body, fields, place))
        else:
            raise BrokenRowError(f"`{place}` is a part of the type {kind or 'none'}, not text")
    return parts


def _separate_reasoning(text: str, thoughts: list[str], where: str) -> tuple[str, str | None]:
    """Tags around it, a closing tag alone and a field of its own all give the same."""
    thoughts = [t.strip().removeprefix("<think>").removesuffix("</think>") for t in thoughts]
    if thoughts and "<think>" not in text and text.rstrip().endswith("</think>"):
        text = text.rstrip().removesuffix("</think>").rstrip()  # a stray, after the answer
    elif "</think>" in text:
        inline = _INLINE.fullmatch(text)
        if inline and "<think>" not in inline["reasoning"]:  # or the text only speaks of the tags
            text, thoughts = inline["rest"], [*thoughts, inline["reasoning"]]
    elif text.lstrip().startswith("<think>"):
        raise BrokenRowError(f"`{where}` opens <think> and never closes it")
    return text, "\n\n".join(dict.fromkeys(filter(None, map(str.strip, thoughts)))) or None
