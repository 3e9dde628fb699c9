"""Reading a chat's turns as Messages, from each of the layouts that datasets use."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

from tunesmith.data.formats import marks, media, metadata, tasks
from tunesmith.data.formats.content import BrokenRowError, Call, Message, Notes, Task
from tunesmith.data.formats.fields import (
    Fields,
    fields_of,
    first_of,
    is_blank,
    key_of,
    text_of,
    unpacked,
)
from tunesmith.data.formats.parts import read_parts, read_reply, separate_reasoning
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
_READ_KEYS = {
    "user": ("images",),
    "assistant": (*REASONING_KEYS, *_CALL_KEYS),
    "tool": ("name", "tool_call_id", "tool_use_id"),
}
# The two halves of an exchange that is given as one object, as Firefly and XTuner give it.
_ASKING = ("human", "user", "input", "question", "prompt", "query", "instruction")
_ANSWERING = ("assistant", "bot", "gpt", "output", "answer", "response", "completion")
_PLAIN = (("prefix", False), ("finish_reason", "stop"))  # as clients write on every answer
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def holds_turns(value: object) -> bool:
    """Whether a value is a message with a role, or a list that has one."""
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, Mapping) and _has_role(item) for item in items)


def holds_chat(value: object) -> bool:
    """Whether a value is a list of messages with known roles, or of questions with answers."""
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, Mapping):
        fields = fields_of(first)
        is_turn = key_of(str(first_of(fields, *_ROLE_KEYS))) in _ROLES or "parts" in fields
        return is_turn or bool(_halves(fields))
    return isinstance(first, list) and len(first) == 2 and all(isinstance(t, str) for t in first)


def read_turns(value: object, where: str, notes: Notes | None = None) -> list[Message]:
    """A list of turns as Messages. The fields of a turn that are left out go into `notes`."""
    turns: list[Message] = []
    notes, speakers = notes or Notes(), set[tuple[str, str]]()
    for place, fields in _turn_fields(value if isinstance(value, list) else [value], where, notes):
        role = _role(fields, place)
        found = _read_turn(fields, role, place, notes)
        _note_unread(fields, role, where, notes)
        if role in ("user", "assistant") and fields.get("name"):
            speakers.add((role, str(fields["name"])))
        if role == "call" and turns and turns[-1].role == "assistant":  # ShareGPT sets it apart
            last, (call,) = turns[-1], found
            turns[-1] = replace(
                last,
                is_answer=last.is_answer and call.is_answer,
                reasoning="\n\n".join(filter(None, (last.reasoning, call.reasoning))) or None,
                calls=last.calls + call.calls,
            )
        else:
            turns += found
    if len(speakers) > len(dict(speakers)):  # only their names tell two speakers in one role apart
        notes.unused[f"{where}[].name"] = True
    return turns


def read_content(
    role: str, content: object, where: str, beside: Fields, notes: Notes | None = None
) -> list[Message]:
    """One turn, after any tool replies among its parts. `beside` holds the turn's other fields."""
    if role != "assistant" and isinstance(content, str):
        return [Message(role, text_of(content, where))]
    parts = read_parts(content, where, takes_images=role == "user")
    if role != "assistant":
        if parts.calls or parts.thoughts:
            raise BrokenRowError(f"`{where}` holds a call or reasoning, but is not the assistant's")
        own = Message(role, parts.text, images=tuple(parts.images.values()))
        return parts.replies + [own] * bool(parts.text or not parts.replies)
    if parts.replies and not (parts.text or parts.calls):
        return parts.replies  # Gemini's tuning files give a tool's reply the role `model`
    if parts.replies:
        raise BrokenRowError(f"`{where}` holds a tool's reply beside the assistant's own words")
    if (thought := first_of(beside, *REASONING_KEYS)) is not None:
        parts.thoughts.insert(0, read_parts(thought, "reasoning").text)
    for key in _CALL_KEYS:
        parts.calls += read_calls(beside[key], key) if key in beside else ()
    text, reasoning = separate_reasoning(parts.text, parts.thoughts, where)
    spans = beside.get("train_detail")  # Axolotl's marks on ranges of characters
    spans = [fields_of(span, "`train_detail`") for span in spans] if isinstance(spans, list) else []
    is_whole = parts.is_learned and all(map(marks.is_learned, spans))
    if notes and not is_whole:
        notes.flaws.setdefault("partly_masked", where)
    is_answer = is_whole and marks.is_learned(beside)
    return [Message(role, text, is_answer, reasoning, tuple(parts.calls))]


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


def link_replies(turns: list[Message]) -> list[Message]:
    """The turns, with each tool's reply linked to its call, and in the order of the calls.

    Most chat templates write no ids, so only its place says which call a reply answers.
    """
    linked: list[Message] = []
    for are_replies, group in groupby(turns, lambda turn: turn.role == "tool"):
        calls, following = linked[-1].calls if linked else (), list(group)
        linked += _in_order_of(calls, following, len(linked) + 1) if are_replies else following
    return linked


def _in_order_of(calls: tuple[Call, ...], replies: list[Message], number: int) -> list[Message]:
    """Replies that begin at turn `number`, each matched by id, else by name, else by its place."""
    if not calls:
        raise BrokenRowError(f"turn {number} is a tool's reply that does not follow a call")
    places: list[int] = []
    for reply in replies:
        named = reply.replies_to or Call("", {})
        fitting = [n for n, call in enumerate(calls) if call.id == named.id is not None]
        if not fitting and named.id and len(calls) > 1 and all(call.id for call in calls):
            raise BrokenRowError(f"a reply from turn {number} on has an id that no call has")
        fitting = fitting or [n for n, call in enumerate(calls) if call.name == named.name]
        fitting = fitting or list(range(len(calls)))
        places.append(next((n for n in fitting if n not in places), fitting[-1]))
    if max(places) >= len(set(places)):
        raise BrokenRowError(f"turn {number - 1} has a call with no reply, before one that has")
    ordered = sorted(zip(places, replies, strict=True), key=itemgetter(0))
    return [replace(reply, replies_to=calls[place]) for place, reply in ordered]


def _has_role(item: Mapping[str, object]) -> bool:
    return any(
        key_of(name) in ("role", "from")
        or (key_of(name) in _ROLE_KEYS and isinstance(value, str) and value.lower() in _ROLES)
        for name, value in item.items()
    )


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
            yield place, fields | {"role": "assistant", "content": answer}
        elif "parts" in fields and len(items) == 1:  # Gemini lets a lone turn go without a role
            yield place, {"role": "user"} | fields
        else:
            yield place, fields


def _role(fields: Fields, where: str) -> str:
    if (name := first_of(fields, *_ROLE_KEYS)) is None:
        raise BrokenRowError(f"`{where}` has no `role`")
    if role := _ROLES.get(key_of(text_of(name, f"{where}.role"))):
        return role
    raise BrokenRowError(f"`{where}` has the role {name!r}, not system, user, assistant or tool")


def _read_turn(fields: Fields, role: str, where: str, notes: Notes) -> list[Message]:
    content = first_of(fields, *_CONTENT_KEYS)
    if content is None and fields.keys().isdisjoint((*_CONTENT_KEYS, *_CALL_KEYS)):
        raise BrokenRowError(f"`{where}` has no `content`")
    if role == "call":
        reasoning = None
        if isinstance(content, str):
            content, reasoning = separate_reasoning(content, [], where)
        calls = read_calls(content, where)
        return [Message("assistant", "", marks.is_learned(fields), reasoning, calls)]
    if role == "tool" and "parts" in fields:
        return read_content(role, content, f"{where}.parts", fields)
    if role == "tool":
        return [read_reply(content, fields, where)]
    *replies, turn = read_content(role, content, f"{where}.content", fields, notes)
    if role == "user" and (sources := media.sources_of(fields.get("images"), f"{where}.images")):
        (turn,) = media.placed([turn], sources)  # as Ollama lists them
    return [*replies, turn]


def _note_unread(fields: Fields, role: str, where: str, notes: Notes) -> None:
    """Note the fields of a turn that were not read. One that holds media refuses the row."""
    if len(fields) <= 2:
        return
    is_trained = role in ("assistant", "call")
    read = [key for key, learn in marks.marks_of(fields).items() if is_trained or not learn]
    read += [*_READ_KEYS.get(role, ()), "train_detail"]
    for keys in (_ROLE_KEYS, _CONTENT_KEYS):
        read += [key for key in keys if not is_blank(fields.get(key))][:1]
    unread = {key: v for key, v in fields.items() if key not in read and not is_blank(v)}
    for decision in tasks.decide({}, unread, Task.SFT if is_trained else None):
        raise decision._replace(key=f"{where}[].{decision.key}").refusal()
    for key, value in unread.items():
        is_plain = metadata.is_metadata(key, value) or (key, value) in _PLAIN
        name = f"{where}[].{key}"
        notes.unused[name] = notes.unused.get(name, False) or not is_plain
