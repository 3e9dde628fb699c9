"""Reading a chat's turns as Messages: their roles, text, reasoning, tool calls and images."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tunesmith.data.formats import media, metadata
from tunesmith.data.formats.content import IMAGE, BrokenRowError, Call, Message, Notes, Task
from tunesmith.data.formats.fields import (
    Fields,
    as_list,
    fields_of,
    first_of,
    is_blank,
    json_text,
    key_of,
    text_of,
    unpacked,
)
from tunesmith.data.formats.tools import read_calls

CHAT_KEYS = ("messages", "conversations", "conversation", "contents")
PROMPT_KEYS = ("instruction", "prompt", "question", "query", "problem", "input", "user")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot", "ai", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response"), "tool"),
}
_ROLE_KEYS = ("role", "from", "author", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "message", "refusal")
_CALL_KEYS = ("tool_calls", "function_call")
_KEYS_OF_ROLE = {  # the other fields that are read from a turn
    "user": ("images",),
    "assistant": (*REASONING_KEYS, *_CALL_KEYS),
    "tool": ("name", "tool_call_id", "tool_use_id"),
}
_HARMLESS = (("prefix", False), ("finish_reason", "stop"))  # as clients write on every answer
# The two halves of an exchange that is given as one object, as Firefly and XTuner give it.
_ASKING = ("human", "user", "input", "question", "prompt", "query", "instruction")
_ANSWERING = ("assistant", "bot", "gpt", "output", "answer", "response", "completion")
# OpenAI and Anthropic give a part of a message a `type`. Gemini and Bedrock make that its only key.
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking", "reasoningcontent")
_CALL_PARTS = ("tool_call", "tool_use", "tooluse", "function_call", "functioncall")
_REPLY_PARTS = ("tool_result", "toolresult", "function_response", "functionresponse")
_PART_TYPES = (*_TEXT_PARTS, *_REASONING_PARTS, *_CALL_PARTS, *_REPLY_PARTS)
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_THINK = re.compile(r"(\s*<think>)?(?P<reasoning>.*?)</think>[ \t]*\n*(?P<rest>.*)", re.DOTALL)


@dataclass(slots=True)
class Parts:
    """The parts of one message's content, sorted by kind."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    replies: list[Message] = field(default_factory=list)
    images: dict[int, str] = field(default_factory=dict)  # by their places in `texts`
    is_trained: bool = True  # no part is marked otherwise

    @property
    def text(self) -> str:
        if not self.images:
            return "".join(self.texts)
        texts = (text.replace(IMAGE, "") for text in self.texts)
        return "".join(IMAGE if n in self.images else text for n, text in enumerate(texts))


def holds_turns(value: object) -> bool:
    """Whether a value is a message with a role, or a list that has one."""
    return any(
        key_of(name) in ("role", "from")
        or (key_of(name) in _ROLE_KEYS and str(role).lower() in _ROLES)
        for item in as_list(value)
        if isinstance(item, Mapping)
        for name, role in item.items()
    )


def holds_chat(value: object) -> bool:
    """Whether a value is a list of messages with known roles, or of questions with answers."""
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, Mapping):
        fields = fields_of(first)
        is_turn = key_of(str(first_of(fields, *_ROLE_KEYS))) in _ROLES or "parts" in fields
        return is_turn or bool(_halves(fields))
    return isinstance(first, list) and len(first) == 2 and all(isinstance(t, str) for t in first)


def read_transcript(text: object) -> list[Fields] | None:
    """The turns of a `Human:` and `Assistant:` transcript, as Anthropic's older files have them.

    Text before the first turn is a system prompt. A last `Assistant:` with no words is left out.
    """
    if not isinstance(text, str) or "\n\nAssistant:" not in text:
        return None
    system, *rest = _SPEAKER.split(text)
    if rest[0] != "Human":
        return None
    turns = [("system", system), *zip(rest[::2], rest[1::2], strict=True)]
    turns = turns if turns[-1][1].strip() else turns[:-1]
    return [{"role": role, "content": words.strip()} for role, words in turns]


def read_turns(value: object, where: str, notes: Notes | None = None) -> list[Message]:
    """A list of turns as Messages. The fields of a turn that are left out go into `notes`."""
    turns: list[Message] = []
    notes, speakers = notes or Notes(), set[tuple[str, str]]()
    for place, fields in _turn_fields(as_list(value), where, notes):
        role = _role(fields, place)
        found = _read_turn(fields, role, place, notes)
        _note_unread(fields, role, f"{where}[].", notes)
        if role in ("user", "assistant") and fields.get("name"):
            speakers.add((role, str(fields["name"])))
        if role == "call" and turns and turns[-1].role == "assistant":  # ShareGPT sets it apart
            said, call = turns.pop(), found[0]
            reasoning = "\n\n".join(filter(None, (said.reasoning, call.reasoning))) or None
            is_answer, calls = said.is_answer and call.is_answer, said.calls + call.calls
            found = [Message("assistant", said.content, is_answer, reasoning, calls)]
        turns += found
    if len(speakers) > len(dict(speakers)):  # only their names tell two speakers in one role apart
        notes.unused[f"{where}[].name"] = True
    return turns


def read_content(role: str, content: object, where: str) -> list[Message]:
    """A turn that is not the assistant's, after any tool replies among its parts."""
    if isinstance(content, str):
        return [Message(role, text_of(content, where))]
    parts = read_parts(content, where, takes_images=role == "user")
    if parts.calls or parts.thoughts:
        raise BrokenRowError(f"`{where}` holds a call or reasoning, but is not the assistant's")
    if parts.replies and not parts.text:
        return parts.replies
    return [*parts.replies, Message(role, parts.text, images=tuple(parts.images.values()))]


def read_answer(content: object, where: str, beside: Fields, notes: Notes) -> list[Message]:
    """The assistant's turn. `beside` holds its other fields: reasoning, calls and marks."""
    parts = read_parts(content, where)
    if parts.replies:
        if parts.text or parts.calls:
            raise BrokenRowError(f"`{where}` holds a tool's reply beside the assistant's own words")
        return parts.replies  # Gemini's tuning files give a tool's reply the role `model`
    if (thought := first_of(beside, *REASONING_KEYS)) is not None:
        parts.thoughts.insert(0, read_parts(thought, "reasoning").text)
    for key in _CALL_KEYS:
        parts.calls += read_calls(beside[key], key) if key in beside else ()
    if isinstance(beside.get("train_detail"), list):  # Axolotl's marks on ranges of characters
        for span in beside["train_detail"]:
            parts.is_trained &= metadata.is_trained(fields_of(span, "`train_detail`"))
    if not parts.is_trained:
        notes.flaws.setdefault("partly_masked", where)
    text, reasoning = _separate_reasoning(parts.text, parts.thoughts)
    is_answer = parts.is_trained and metadata.is_trained(beside)
    return [Message("assistant", text, is_answer, reasoning, tuple(parts.calls))]


def read_parts(content: object, where: str, takes_images: bool = False) -> Parts:
    """A message's content, which is a text or a list of parts."""
    if not isinstance(content, list):
        return Parts([text_of(content, where)])
    parts = Parts()
    for index, part in enumerate(content):
        place = f"{where}[{index}]"
        if isinstance(part, Mapping):
            fields = {key: value for key, value in fields_of(part).items() if value is not None}
            _add_part(parts, fields, place, takes_images)
        elif len(content) > 1:  # these may be rival answers
            raise BrokenRowError(f"`{where}` is a list of plain values, not text")
        else:
            parts.texts.append(text_of(part, place))
    return parts


def _halves(fields: Fields) -> list[str]:
    """The keys of the question and the answer, if an object is a whole exchange."""
    if "role" in fields or "from" in fields:
        return []
    keys = [next((key for key in half if key in fields), "") for half in (_ASKING, _ANSWERING)]
    return keys if all(keys) else []


def _turn_fields(items: list[object], where: str, notes: Notes) -> Iterator[tuple[str, Fields]]:
    """Each turn's place and fields. An exchange gives two turns, and bare texts take turns."""
    if all(isinstance(item, str) for item in items):
        items = list(map(unpacked, items))
    are_bare = len(items) > 1 and all(isinstance(item, str) for item in items)
    for index, item in enumerate(items):
        place = f"{where}[{index}]"
        if are_bare:
            notes.flaws["no_roles"] = where
            item = {"role": "assistant" if index % 2 else "user", "content": item}
        elif isinstance(item, list) and len(item) == 2 and isinstance(item[0], str):
            names = ("role", "content") if item[0] in _ROLES else ("user", "assistant")
            item = dict(zip(names, item, strict=True))
        fields = fields_of(item, f"`{place}`")
        if halves := _halves(fields):
            question, answer = map(fields.pop, halves)
            if not is_blank(system := fields.pop("system", None)):
                yield place, {"role": "system", "content": system}
            yield place, {"role": "user", "content": question}
            fields |= {"role": "assistant", "content": answer}
        elif "parts" in fields and len(items) == 1:  # Gemini lets a lone turn go without a role
            fields.setdefault("role", "user")
        yield place, fields


def _role(fields: Fields, where: str) -> str:
    if (name := first_of(fields, *_ROLE_KEYS)) is None:
        raise BrokenRowError(f"`{where}` has no `role`")
    if role := _ROLES.get(key_of(text_of(name, f"{where}.role"))):
        return role
    raise BrokenRowError(f"`{where}` has the role {name!r}, not system, user, assistant or tool")


def _read_turn(fields: Fields, role: str, where: str, notes: Notes) -> list[Message]:
    if fields.keys().isdisjoint((*_CONTENT_KEYS, *_CALL_KEYS)):
        raise BrokenRowError(f"`{where}` has no `content`")
    content = first_of(fields, *_CONTENT_KEYS)
    if role == "assistant":
        return read_answer(content, f"{where}.content", fields, notes)
    if role == "call":
        reasoning = None
        if isinstance(content, str):
            content, reasoning = _separate_reasoning(content, [])
        calls = read_calls(content, where)
        return [Message("assistant", "", metadata.is_trained(fields), reasoning, calls)]
    if role == "tool" and "parts" not in fields:
        return [_tool_reply(content, fields, where)]
    *replies, turn = read_content(role, content, f"{where}.content")
    if role == "user" and (sources := media.sources_of(fields.get("images"), f"{where}.images")):
        (turn,) = media.placed([turn], sources)  # as Ollama lists them
    return [*replies, turn]


def _note_unread(fields: Fields, role: str, prefix: str, notes: Notes) -> None:
    """Note the fields of a turn that were not read. Media, or a bad label, refuses the row."""
    if len(fields) <= 2:
        return
    is_answer = role in ("assistant", "call")
    unread = {key: value for key, value in fields.items() if not is_blank(value)}
    for keys in (_ROLE_KEYS, _CONTENT_KEYS):
        unread.pop(next((key for key in keys if key in unread), ""), None)
    for key, value in list(unread.items()):
        mark = metadata.training_mark(key, value)
        is_obeyed = mark is False or (mark and is_answer)  # only answers can be trained
        if is_obeyed or key in (*_KEYS_OF_ROLE.get(role, ()), "train_detail"):
            del unread[key]
    media.refuse_media(unread, prefix)
    if is_answer:
        metadata.refuse_bad_answer(unread, prefix)
    for key, value in unread.items():
        is_harmless = metadata.is_metadata(key, value) or (key, value) in _HARMLESS
        notes.unused[prefix + key] = notes.unused.get(prefix + key) or not is_harmless


def _add_part(parts: Parts, fields: Fields, where: str, takes_images: bool) -> None:
    kind = key_of(text_of(fields.get("type"), where))
    kind = kind or next((key for key in _PART_TYPES if key in fields), "")
    body = first_of(fields, "text", "value", "content", kind)
    parts.is_trained &= metadata.is_trained(fields)
    if kind in _TEXT_PARTS:
        texts = parts.thoughts if fields.get("thought") is True else parts.texts  # Gemini's mark
        texts.append(text_of(fields.get("text") if body is None else body, where))
    elif kind in _REASONING_PARTS:
        if isinstance(body, Mapping):  # Bedrock's
            body = [body.get("reasoningText", body)]
        parts.thoughts.append(read_parts(body, where).text)
    elif kind in _CALL_PARTS:
        parts.calls += read_calls(fields if body is None else body, where)
    elif kind in _REPLY_PARTS and "type" in fields:
        parts.replies.append(_tool_reply(body, fields, where))
    elif kind in _REPLY_PARTS:
        parts.replies.append(_wrapped_reply(fields_of(body, f"`{where}`"), where))
    else:
        file = first_of(fields, "filedata", "file_data", "inlinedata", "inline_data")  # Gemini's
        if isinstance(file, Mapping):
            kind = str(first_of(fields_of(file), "mimetype", "mime_type"))
        kind = kind or next(iter(fields), "none")
        medium = media.medium_of(kind)
        if not (takes_images and medium is Task.IMAGES):
            raise BrokenRowError(f"`{where}` is a part of the type {kind}, not text", task=medium)
        parts.images[len(parts.texts)] = media.source_of(fields | {"type": None}, where)
        parts.texts.append("")


def _tool_reply(content: object, fields: Fields, where: str) -> Message:
    """A tool's reply, with whatever `fields` say about the call that it answers."""
    if isinstance(content, list):
        kinds = {str(part.get("type")) if isinstance(part, Mapping) else "" for part in content}
        if kinds <= {"text"} or kinds & {"image", "image_url"}:
            content = read_parts(content, where).text  # which refuses an image
    if isinstance(content, list | dict | bool):
        content = json_text(content)
    name = text_of(fields.get("name"), f"{where}.name")
    id_ = first_of(fields, "tool_call_id", "tool_use_id", "tooluseid")
    call = Call(name, {}, text_of(id_, f"{where}.tool_call_id") or None)
    return Message("tool", text_of(content, where), replies_to=call)


def _wrapped_reply(fields: Fields, where: str) -> Message:
    """A reply from Gemini's `functionResponse` or Bedrock's `toolResult`."""
    content = first_of(fields, "response", "content")
    if isinstance(content, list) and "tooluseid" in fields:
        texts = []
        for block in content:
            value = fields_of(block, f"`{where}`").get("json")
            texts.append(read_parts([block], where).text if value is None else json_text(value))
        content = "\n".join(texts)
    return _tool_reply(content, {"tool_call_id": fields.get("id")} | fields, where)


def _separate_reasoning(text: str, thoughts: list[str]) -> tuple[str, str | None]:
    """An answer and its reasoning, which may be in `thoughts`, in tags, or before a closing tag."""
    thoughts = [t.strip().removeprefix("<think>").removesuffix("</think>") for t in thoughts]
    if thoughts and "<think>" not in text and text.rstrip().endswith("</think>"):
        text = text.rstrip().removesuffix("</think>").rstrip()  # a stray, after the answer
    elif "</think>" in text:
        inline = _THINK.fullmatch(text)
        if inline and "<think>" not in inline["reasoning"]:  # or the text only speaks of the tags
            text, thoughts = inline["rest"], [*thoughts, inline["reasoning"]]
    distinct = dict.fromkeys(thought.strip() for thought in thoughts if thought.strip())
    return text, "\n\n".join(distinct) or None
