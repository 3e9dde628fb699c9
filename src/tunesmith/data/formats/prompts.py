"""Reading rows as prompts: for GRPO to sample replies to, or for a teacher to answer."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from tunesmith.config import DataOptions
from tunesmith.data.formats import catalog, layouts, messages, tasks, vendors
from tunesmith.data.formats.content import (
    Conversation,
    Message,
    Notes,
    Prompt,
    SkippedRowError,
    UnknownFormatError,
)
from tunesmith.data.formats.conversations import conversation_of
from tunesmith.data.formats.fields import (
    Fields,
    at_path,
    fields_of,
    is_blank,
    key_of,
    text_of,
    unpacked,
)
from tunesmith.data.formats.rows import RowFormats
from tunesmith.data.readers.records import as_json

TEACHER_CONTEXT = "teacher_context"  # the column that a teacher sees and its student does not

_PROMPTS = tuple(dict.fromkeys((*messages.CHAT_KEYS, *messages.PROMPT_KEYS, *catalog.CLASSIFIED)))
_ANSWERS = (
    *("answer", "ground_truth", "reward_model.ground_truth", "reference_answer"),
    *(*catalog.ANSWERS, "target", *catalog.LABELS),
)
_AWAITED = Message("assistant", "?", is_answer=True)


def read_prompt(
    value: object, options: DataOptions, formats: RowFormats
) -> tuple[str, Prompt, Notes]:
    """The name of a record's format, its prompt, and what to tell the user about it."""
    record, notes = formats.as_record(value), Notes()
    fields = vendors.standardised(fields_of(record))
    others, shown = formats.images_among(fields)
    for decision in tasks.media_in(others):
        raise decision.refusal()
    keys = _prompt_keys(fields, options.prompt_column)
    if (
        shown
        and not options.prompt_column
        and "text" in keys
        and others.keys().isdisjoint(catalog.LABELS)
    ):
        keys = ()  # it is the image's caption, which is the answer
    if not (keys or (shown and not options.prompt_column)):
        blank = next((key for key in record if has_prompt({key: "?"}, None)), None)
        if blank and not options.prompt_column:
            raise SkippedRowError(f"its `{blank}` is empty")
        problem = f"no prompt found among its columns: {', '.join(map(str, record))}"
        headless = " If that is no header, add a first line `text`." * (len(record) == 1)
        raise UnknownFormatError(problem, f"Name it with --prompt-column.{headless}")
    (turns,) = layouts.exchange(keys, "?", fields | {"?": _AWAITED.content}, notes)
    last = max((n for n, t in enumerate(turns) if t.role in ("user", "tool")), default=None)
    if last is None:
        raise SkippedRowError("it has no user turn")
    asked = [replace(turn, is_answer=False) for turn in turns[: last + 1]]
    chat = conversation_of([*asked, _AWAITED], fields, options.system or "", notes, shown)
    answer = _answer(fields, options.answer_column)
    if answer is None and (replies := turns[last + 1 : -1]):
        answer = replies[-1].content
    is_text = not (chat.images or messages.holds_turns(unpacked(fields[keys[-1]])))
    prompt = Prompt(replace(chat, messages=chat.messages[:-1]), answer, as_json(record), is_text)
    return keys[-1] if keys else "image", prompt, notes


def has_prompt(record: Mapping[str, object], named: str | None) -> bool:
    """Whether a record has the `named` columns, or without that, a prompt under a usual name."""
    return bool(_prompt_keys({key_of(str(key)): value for key, value in record.items()}, named))


def with_context(chat: Conversation, context: str) -> Conversation:
    """The chat as the teacher sees it: with `context` in front of the first question."""
    turns = list(chat.messages)
    first = next(n for n, turn in enumerate(turns) if turn.role == "user")
    turns[first] = replace(turns[first], content=f"{context}\n\n{turns[first].content}")
    return replace(chat, messages=tuple(turns))


def _prompt_keys(fields: Fields, named: str | None) -> tuple[str, ...]:
    if named:
        keys = (key_of(named),) if key_of(named) in fields else tuple(map(key_of, named.split(",")))
        return keys if fields.keys() >= set(keys) else ()
    key = next((key for key in _PROMPTS if not is_blank(fields.get(key))), None)
    has_input = key == "instruction" and not is_blank(fields.get("input"))
    return ("context", key, *["input"] * has_input) if key else ()


def _answer(fields: Fields, named: str | None) -> str | None:
    for path in [key_of(named)] if named else _ANSWERS:
        with suppress(LookupError):
            value = fields[path] if path in fields else at_path(fields, path)
            if messages.holds_turns(value):
                return messages.read_turns(value, path, Notes())[-1].content
            if not (is_blank(value) or isinstance(value, list | Mapping | bool)):
                return text_of(value, path)
    return None
