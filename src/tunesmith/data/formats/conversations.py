"""Completing a row's turns into a Conversation: its system prompt, tools and trained answers."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tunesmith.data.formats import media, messages, tasks, tools
from tunesmith.data.formats.content import (
    Conversation,
    IncompleteRowError,
    Message,
    MisreadRowError,
    Notes,
    SkippedRowError,
    Task,
)
from tunesmith.data.formats.fields import Fields, fields_of, first_of, is_blank, text_of
from tunesmith.data.formats.layouts import BESIDE_CHAT, SYSTEM_KEYS, TOOL_KEYS
from tunesmith.data.formats.parts import read_parts

_AS_DOCUMENTS = "To train lone answers as documents, add --text-column messages.0.content."
_GROUNDED = re.compile("<ref-object>|<bbox>")  # ms-swift's
_FILL_IN = (
    "Each model has its own way to write boxes. Put the names and the boxes in the text, in place "
    "of <ref-object> and <bbox>, as `map_record` can from Python."
)


def conversation_of(
    turns: list[Message], fields: Fields, system: str, notes: Notes, shown: Sequence[str] | None
) -> Conversation:
    """The chat that a row's turns make. `system` is for a row that has no system prompt.

    `shown` are the images in its columns, or None for a model that reads none.
    """
    if shown is None and any(turn.images for turn in turns):
        raise tasks.Decision(Task.IMAGES, "content").refusal()
    if fields.get("objects") and any(_GROUNDED.search(turn.content) for turn in turns):
        raise MisreadRowError("it has placeholders that stand for its `objects`", _FILL_IN)
    turns = _with_answers_checked(media.placed(turns, shown or ()), fields, notes)
    turns = [turn for turn in turns if turn.role != "system" or turn.content.strip()]
    own = _system_prompt(first_of(fields, *SYSTEM_KEYS))
    if turns[0].role == "system":
        system = "" if own == turns[0].content else own
    else:
        system = own or system
    if system:
        turns.insert(0, Message("system", system))
    listed = tools.read_tools(first_of(fields, *TOOL_KEYS), "tools")
    notes.prompt_fields += [key for key in BESIDE_CHAT if not is_blank(fields.get(key))]
    for index, turn in enumerate(turns):
        if turn.calls:
            calls = tuple(tools.without_strays(call, listed) for call in turn.calls)
            turns[index] = replace(turn, calls=calls)
    return Conversation(tuple(messages.link_replies(turns)), listed)


def _system_prompt(value: object) -> str:
    """The text of a system prompt: a string, Bedrock's list of parts, or Gemini's message."""
    if isinstance(value, Mapping):
        value = first_of(fields_of(value), "parts", "content", "text") or value
    if isinstance(value, list):
        return "\n\n".join(read_parts([part], "system").text for part in value)
    return text_of(value, "system")


def _with_answers_checked(turns: list[Message], fields: Fields, notes: Notes) -> list[Message]:
    """The turns, with an answer kept as context if it is empty or has no question before it."""
    checked, problems, is_asked = [], [], False
    for number, turn in enumerate(turns, 1):
        is_empty = turn.role in ("user", "assistant") and not turn.calls and is_blank(turn.content)
        if is_empty:
            problems.append(_emptiness(turn, number, len(turns)))
            notes.flaws.setdefault("empty_turn", f"turn {number}")
        if turn.role == "user":
            is_asked = not is_empty
            if decision := tasks.placeholder_in(turn.content):
                raise decision.refusal()
        is_context = turn.is_answer and (is_empty or not is_asked)
        checked.append(replace(turn, is_answer=False) if is_context else turn)
    if any(turn.is_answer for turn in checked):
        return checked
    if problems:
        is_blank_row = len(problems) == len(turns)
        raise (SkippedRowError if is_blank_row else IncompleteRowError)(problems[0])
    if is_asked and turns[-1].role == "assistant":
        raise SkippedRowError("no answer in it is marked to be trained")
    if len(turns) == 1 and turns[0].role == "assistant" and "messages" in fields:  # as in ms-swift
        raise SkippedRowError("no answer follows a user turn", _AS_DOCUMENTS)
    is_prompt = is_asked and turns[-1].role == "user"
    task = Task.PROMPTS if is_prompt else None
    raise IncompleteRowError("no answer follows a user turn", task=task)


def _emptiness(turn: Message, number: int, turns: int) -> str:
    part = "prompt" if turn.role == "user" else "answer"
    beside = ", or is all reasoning up to a last </think>" if turn.reasoning else ""
    return f"the {part} is empty{beside}" + (f" (turn {number})" if turns > 2 else "")
