"""Reading a message's content: text, or a list of parts with reasoning, tool calls and replies."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tunesmith.data.formats import marks, media, tasks
from tunesmith.data.formats.content import IMAGE, BrokenRowError, Call, Message, Task
from tunesmith.data.formats.fields import Fields, fields_of, first_of, key_of, kind_of, text_of
from tunesmith.data.formats.tools import read_calls
from tunesmith.data.readers.records import as_json

# OpenAI and Anthropic give a part a `type`. Gemini and Bedrock use these names as its only key.
_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("reasoning", "thinking", "reasoningcontent"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use", "tooluse", "function_call", "functioncall"), "call"),
    **dict.fromkeys(
        ("tool_result", "toolresult", "function_response", "functionresponse"), "reply"
    ),
}
_FILE_KEYS = ("filedata", "file_data", "inlinedata", "inline_data")
_INLINE = re.compile(r"(\s*<think>)?(?P<reasoning>.*?)</think>[ \t]*\n*(?P<rest>.*)", re.DOTALL)


@dataclass(slots=True)
class Parts:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    replies: list[Message] = field(default_factory=list)
    images: dict[int, str] = field(default_factory=dict)  # by their places in `texts`
    is_learned: bool = True  # no part is marked otherwise

    @property
    def text(self) -> str:
        if not self.images:
            return "".join(self.texts)
        texts = (text.replace(IMAGE, "") for text in self.texts)
        return "".join(IMAGE if n in self.images else text for n, text in enumerate(texts))


def read_parts(content: object, where: str, takes_images: bool = False) -> Parts:
    """The parts of a message's content, sorted by kind."""
    if not isinstance(content, list):
        return Parts([text_of(content, where)])
    parts = Parts()
    for index, part in enumerate(content):
        place = f"{where}[{index}]"
        if isinstance(part, Mapping):
            fields = {k: v for k, v in fields_of(part).items() if v is not None}
            _add_part(parts, fields, place, takes_images)
        elif len(content) > 1:  # these may be rival answers
            raise BrokenRowError(f"`{where}` is {kind_of(content)} of plain values, not text")
        else:
            parts.texts.append(text_of(part, place))
    return parts


def read_reply(content: object, fields: Fields, where: str) -> Message:
    """A tool's reply, with whatever `fields` say about the call that it answers."""
    if isinstance(content, list):
        for index, part in enumerate(content):
            if isinstance(part, Mapping) and part.get("type") in ("image", "image_url"):
                _refuse_part(fields_of(part), part["type"], f"{where}[{index}]")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = read_parts(content, where).text
    elif isinstance(content, list | dict | bool):
        content = json.dumps(as_json(content), ensure_ascii=False)
    name = text_of(fields.get("name"), f"{where}.name")
    id_ = first_of(fields, "tool_call_id", "tool_use_id", "tooluseid")
    call = Call(name, {}, text_of(id_, f"{where}.tool_call_id") or None)
    return Message("tool", text_of(content, where), replies_to=call)


def separate_reasoning(text: str, thoughts: list[str], where: str) -> tuple[str, str | None]:
    """An answer and its reasoning, which may be in `thoughts`, in tags, or before a closing tag."""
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


def _add_part(parts: Parts, fields: Fields, where: str, takes_images: bool) -> None:
    name = key_of(text_of(fields.get("type"), where))
    name = name or next((key for key in _KINDS if key in fields), "")
    kind, body = _KINDS.get(name), first_of(fields, "text", "value", "content", name)
    parts.is_learned &= marks.is_learned(fields)
    if kind == "text":
        is_thought = fields.get("thought") is True  # as Gemini marks it
        texts = parts.thoughts if is_thought else parts.texts
        texts.append(text_of(fields.get("text") if body is None else body, where))
    elif kind == "reasoning":
        if isinstance(body, Mapping):  # Bedrock's
            body = [body.get("reasoningText", body)]
        parts.thoughts.append(read_parts(body, where).text)
    elif kind == "call":
        parts.calls += read_calls(fields if body is None else body, where)
    elif kind == "reply" and "type" in fields:
        parts.replies.append(read_reply(body, fields, where))
    elif kind == "reply":
        parts.replies.append(_wrapped_reply(fields_of(body, f"`{where}`"), where))
    elif takes_images and tasks.media_of(_type_of(fields, name)) is Task.IMAGES:
        parts.images[len(parts.texts)] = media.source_of(fields | {"type": None}, where)
        parts.texts.append("")
    else:
        _refuse_part(fields, name, where)


def _wrapped_reply(fields: Fields, where: str) -> Message:
    """A reply from Gemini's `functionResponse` or Bedrock's `toolResult`."""
    content = first_of(fields, "response", "content")
    if isinstance(content, list) and "tooluseid" in fields:
        blocks = [fields_of(block, f"`{where}`") for block in content]
        texts = [
            json.dumps(as_json(block["json"]), ensure_ascii=False)
            if block.get("json") is not None
            else read_parts([block], where).text
            for block in blocks
        ]
        content = "\n".join(texts)
    return read_reply(content, {"tool_call_id": fields.get("id")} | fields, where)


def _type_of(fields: Fields, name: str) -> str:
    if isinstance(file := first_of(fields, *_FILE_KEYS), Mapping):
        return str(first_of(fields_of(file), "mimetype", "mime_type"))
    return name or next(iter(fields), "none")


def _refuse_part(fields: Fields, name: str, where: str) -> None:
    name = _type_of(fields, name)
    problem = f"`{where}` is a part of the type {name}, not text"
    raise BrokenRowError(problem, task=tasks.media_of(name))


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text"
