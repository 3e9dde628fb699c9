"""Reading rows as prompts: to sample replies to, to predict for, or for a teacher to answer."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from tunesmith.config import DataOptions
from tunesmith.data.formats import catalog, layouts, media, messages, metadata, vendors
from tunesmith.data.formats.content import (
    Conversation,
    Message,
    Notes,
    Prompt,
    SkippedRowError,
    UnknownFormatError,
)
from tunesmith.data.formats.fields import (
    Fields,
    at_path,
    fields_of,
    first_of,
    is_blank,
    json_text,
    key_of,
    text_of,
    unpacked,
)
from tunesmith.data.formats.rows import RowFormats, conversation_of
from tunesmith.data.readers.json_files import JsonText
from tunesmith.data.readers.records import LimitError, Unreadable, as_json

TEACHER_CONTEXT = "teacher_context"  # the column that a teacher sees and its student does not

_RARE_PROMPTS = [format_.keys[0] for format_ in catalog.OTHERS if format_.is_pair]
_PROMPTS = (*messages.CHAT_KEYS, *messages.PROMPT_KEYS, *catalog.CLASSIFIED, *_RARE_PROMPTS)
_ANSWERS = (
    *("answer", "ground_truth", "reward_model.ground_truth", "reference_answer"),
    *(*catalog.ANSWERS, "target", *layouts.LABELS),
)
_AWAITED = "?"  # stands in for the answer, so that a prompt is built exactly as in training
_KEY_AND_VALUE = re.compile(r'"([^"\\]{1,40})"\s*:\s*"?([^"\\{}\[\],]{1,100})')  # in broken JSON


def read_prompt(
    value: object, options: DataOptions, formats: RowFormats
) -> tuple[str, Prompt, Notes]:
    """The name of a record's format, its prompt, and what to tell the user about it."""
    record, notes, named = formats.as_record(value), Notes(), options.prompt_column
    fields = formats.fields(record)
    is_a_pair = "chosen" in fields or vendors.rejected_key(fields)
    if is_a_pair and not _prompt_keys(fields, named):
        fields = vendors.with_chosen(fields)
    others, images = formats.images_among(fields, notes)
    media.refuse_media(others)
    keys = _prompt_keys(fields, named)
    if images and not named and "text" in keys and others.keys().isdisjoint(layouts.LABELS):
        keys = ()  # the text is the image's caption, which is the answer
    chat_key = "" if keys or named else _chat_key(others)
    if chat_key:
        (turns,) = layouts.chat((chat_key,), fields, notes)
    elif keys or (images and not named):
        turns = _turns(keys, fields, bool(named), notes)
    else:
        raise _no_prompt(record, bool(named))

    right = _right_answer(fields, options.answer_column)
    begun = _begun_answer(fields, keys)
    if right is None and not begun and turns and turns[-1].role == "assistant":
        # As in the verdict, a chat is asked for its first tool call, or else for its last answer.
        first_call = next((n for n, t in enumerate(turns) if t.calls and t.is_answer), len(turns))
        turns = turns[: first_call + 1]
        right = turns[-1]
    last = max((n for n, t in enumerate(turns) if t.role in ("user", "tool")), default=None)
    if last is None:
        raise SkippedRowError("it has no user turn")
    turns = [replace(turn, is_answer=False) for turn in turns[: last + 1]]
    turns.append(Message("assistant", _AWAITED, is_answer=True))
    chat = conversation_of(turns, fields, options.system or "", notes, images)
    chat = replace(chat, messages=(*chat.messages[:-1], *begun))

    answer, calls = (right.content, right.calls) if right else (None, ())
    name = chat_key or (keys[-1] if keys else "image")
    is_text = not (chat.images or chat_key or messages.holds_turns(unpacked(fields[name])))
    notes.prompt_fields = vendors.own_names(notes.prompt_fields, record)
    return name, Prompt(chat, answer, as_json(record), is_text, calls), notes


def has_prompt(record: Mapping[str, object], named: str | None) -> bool:
    """Whether a record has the `named` columns, or without that, a prompt under a usual name."""
    return bool(_prompt_keys(fields_of(record), named))


def unread_fields(record: Mapping[str, object], used: Collection[str]) -> list[str]:
    """The fields that could carry meaning, and are neither `used` for the prompt nor its answer."""
    known = {*used, *_ANSWERS, *vendors.CHOSEN_KEYS, *vendors.REJECTED_KEYS, TEACHER_CONTEXT}
    fields = {k: v for k, v in fields_of(record).items() if k not in known and not is_blank(v)}
    return [key for key, value in fields.items() if not metadata.is_metadata(key, value)]


def with_context(chat: Conversation, context: str) -> Conversation:
    """The chat as the teacher sees it: with `context` in front of the first question."""
    turns = list(chat.messages)
    first = next(n for n, turn in enumerate(turns) if turn.role == "user")
    turns[first] = replace(turns[first], content=f"{context}\n\n{turns[first].content}")
    return replace(chat, messages=tuple(turns))


def answer_of_skipped(written: object, value: object, answer_column: str | None) -> str:
    """The answer of a skipped row, as far as it can be made out, to notice if a class is lost.

    `written` is the record as it was read, and `value` as it was parsed.
    """
    if isinstance(value, Unreadable):
        is_a_line = isinstance(written, JsonText)
        value = dict(_KEY_AND_VALUE.findall(str(written))) if is_a_line else value.remains
    with suppress(SkippedRowError, LimitError):
        fields = fields_of(value)
        turns = unpacked(first_of(fields, *messages.CHAT_KEYS))
        last = {"answer": turns[-1:] if isinstance(turns, list) else fields.get("content")}
        answer = _right_answer(fields, answer_column) or _right_answer(last, None)
        return answer.content if answer and answer.role == "assistant" else ""
    return ""


def _begun_answer(fields: Fields, keys: layouts.Keys) -> list[Message]:
    """As in TRL, the reply continues an assistant's turn with which `prompt` ends."""
    if keys != ("prompt",) or not messages.holds_turns(turns := unpacked(fields["prompt"])):
        return []
    last = replace(messages.read_turns(turns, "prompt")[-1], is_answer=False)
    return [last] if Conversation((last,)).is_prefilled else []


def _right_answer(fields: Fields, named: str | None) -> Message | None:
    """The right answer that a column holds: a text, the last of some turns, or else JSON."""
    structured = None
    for path in [key_of(named)] if named else _ANSWERS:
        with suppress(LookupError):
            value = fields[path] if path in fields else at_path(fields, path)
            if messages.holds_turns(value):
                return messages.read_turns(value, path)[-1]
            if is_blank(value):
                continue
            if not isinstance(value, list | Mapping | bool):
                return Message("assistant", text_of(value, path))
            if named or metadata.judgement(path, value) is None:
                structured = structured or json_text(value)
    return Message("assistant", structured) if structured else None


def _prompt_keys(fields: Fields, named: str | None) -> layouts.Keys:
    if named:
        keys = (key_of(named),) if key_of(named) in fields else tuple(map(key_of, named.split(",")))
        return keys if fields.keys() >= set(keys) else ()
    key = next((key for key in _PROMPTS if not is_blank(fields.get(key))), None)
    is_chat = key in ("text", "contents") and _chat_key({key: fields[key]})
    return (key,) if key and not is_chat else ()


def _chat_key(fields: Fields) -> str:
    """The field that holds a whole chat, whatever its name, or "" if there is none."""
    for format_ in (*catalog.RARE_CHATS, *catalog.TRANSCRIPTS):
        if format_.matches(fields):
            return format_.keys[0]
    return next((key for key, value in fields.items() if _opens_a_chat(value)), "")


def _opens_a_chat(value: object) -> bool:
    turns = unpacked(value)
    if isinstance(turns, str) and turns.lstrip().startswith("Human:"):
        return messages.read_transcript(turns) is not None
    if not (messages.holds_chat(turns) and messages.holds_turns(turns)):
        return False
    return messages.read_turns(turns[:1], "messages")[0].role in ("system", "user")


def _turns(keys: layouts.Keys, fields: Fields, are_named: bool, notes: Notes) -> list[Message]:
    """The turns of the prompt in `keys`, and of any answer field that repeats it as a chat."""
    layout = layouts.pair if keys and not are_named else layouts.named_pair
    for answer in (*vendors.CHOSEN_KEYS, *catalog.ANSWERS):
        if answer in fields and _opens_a_chat(fields[answer]):
            return layout((*keys, answer), fields, notes)[0]
    if len(keys) == 1 and keys[0] in messages.CHAT_KEYS and _opens_a_chat(fields[keys[0]]):
        return layouts.chat(keys, fields, notes)[0]
    (turns,) = layout((*keys, _AWAITED), fields | {_AWAITED: _AWAITED}, notes)
    return turns[:-1]


def _no_prompt(record: Mapping[str, object], are_named: bool) -> SkippedRowError:
    blank = next((name for name in record if key_of(name) in _PROMPTS), None)
    if blank and not are_named:
        return SkippedRowError(f"its `{blank}` is empty")
    problem = f"no prompt found among its columns: {', '.join(map(str, record))}"
    headless = " If the file has no header, add a first line `text`." if len(record) == 1 else ""
    return UnknownFormatError(problem, f"Name it with --prompt-column.{headless}")
