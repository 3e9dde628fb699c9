"""Building turns or a document from a row's fields: one function for each layout of a row."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from tunesmith.data.formats import choices, messages, metadata
from tunesmith.data.formats.content import (
    BrokenRowError,
    Document,
    Message,
    Notes,
    SkippedRowError,
)
from tunesmith.data.formats.fields import (
    Fields,
    fields_of,
    first_of,
    flag_of,
    is_blank,
    kind_of,
    structure_of,
    text_of,
    unpacked,
)
from tunesmith.data.formats.parts import read_parts
from tunesmith.data.readers.records import Unreadable, as_json

Chats = list[list[Message]]
Layout = Callable[[tuple[str, ...], str, Fields, Notes], Chats]

SYSTEM_KEYS, TOOL_KEYS = ("system", "system_prompt"), ("tools", "functions")
BESIDE_CHAT = (*SYSTEM_KEYS, *TOOL_KEYS)
BESIDE_PAIR = (*BESIDE_CHAT, *messages.REASONING_KEYS, "tool_calls", "history")

PASSAGES = ("context", "contexts", "passage", "passages", "paragraph")

_AROUND_A_QUESTION = frozenset((*PASSAGES, *choices.LISTS, *choices.COLUMNS))
_SPELLS_TURNS = re.compile(
    r"""\s*(array\()?\[\s*\{\s*['"](role|from|content|value|type)['"]:.{0,4000}?"""
    r"""['"](role|from|content|value|text)['"]:""",
    re.DOTALL,
)
# OpenAI's guide for its completion models told users to end each prompt and completion so.
_LEGACY_SEPARATOR = "\n\n###\n\n"
_LEGACY_ANSWER = re.compile(r"\s?(.*\S)\s(END|###)\s*", re.DOTALL)


def chat(key: str, fields: Fields, notes: Notes) -> Chats:
    """The turns that one field lists."""
    if is_blank(value := fields[key]):
        raise SkippedRowError(f"`{key}` is empty")
    turns = unpacked(value)
    turns = messages.read_transcript(turns) or structure_of(turns, key)
    if not isinstance(turns, list):
        raise BrokenRowError(f"`{key}` is {kind_of(turns)}, not a list")
    notes.prompt_fields.append(key)
    return [messages.read_turns(turns, key, notes)]


def exchange(prompt: tuple[str, ...], answer: str, fields: Fields, notes: Notes) -> Chats:
    """A prompt, which is made of the fields named in `prompt`, and its answer."""
    turns, reply = _history(fields.get("history"), notes), fields[answer]
    keys = [key for key in prompt if key in fields and not is_blank(fields[key])]
    notes.prompt_fields += ["history"] * bool(turns) + keys
    if given := keys and _prompt_turns(keys[-1], fields[keys[-1]]):
        asked = messages.read_turns(given, keys[-1], notes)
        turns += [replace(turn, is_answer=False) for turn in asked]
        notes.unused |= dict.fromkeys(keys[:-1], True)
        if isinstance(reply, str) and isinstance(unpacked(fields[keys[-1]]), str):
            reply = reply.removeprefix(" ")  # the space after a transcript's `Assistant:`
    else:
        texts = (context(fields[k]) if k == "context" else _text(fields, k, notes) for k in keys)
        parts = (k for k in keys if k != "context" and isinstance(fields[k], list))
        shown = [i for k in parts for i in read_parts(fields[k], k, True).images.values()]
        question = "\n\n".join(text for text in texts if text.strip())
        reply = _without_stop_sequence(reply, question, notes)
        turns.append(Message("user", question.removesuffix(_LEGACY_SEPARATOR), images=tuple(shown)))
    if isinstance(reply, str):
        reply = _answer_turns(reply, turns, bool(given) or answer == "chosen") or reply
    beside = {key: fields[key] for key in BESIDE_PAIR if key in fields and key != answer}
    if not messages.holds_turns(reply):
        _note_text(reply, answer, notes)
        return [turns + messages.read_content("assistant", reply, answer, beside, notes)]
    replies = messages.read_turns(reply, answer, notes)
    if replies[0].role in ("system", "user") and _repeats(replies, turns):
        if [turn.content for turn in replies[:-1]] != [turn.content for turn in turns]:
            notes.prompt_fields.append(answer)  # it holds more of the prompt than the others do
        return [replies]
    first, *others = replies
    (extra,) = messages.read_content("assistant", "", answer, beside)
    first = replace(
        first, reasoning=first.reasoning or extra.reasoning, calls=first.calls or extra.calls
    )
    return [[*turns, first, *others]]


def prompt_parts(key: str) -> tuple[str, ...]:
    """The fields that make up a prompt, in their order, given the one that holds its question."""
    return (*PASSAGES, key, *["input"] * (key == "instruction"), *choices.LISTS, *choices.COLUMNS)


def usual(layout: Layout, key: str, answer: str, fields: Fields, notes: Notes) -> Chats:
    """`layout`, for the prompt in `key`, with the row's passages before it and choices after it."""
    if _AROUND_A_QUESTION.isdisjoint(fields.keys()):
        return layout((key, "input") if key == "instruction" else (key,), answer, fields, notes)
    parts = [k for k in prompt_parts(key) if k in fields and k != answer]
    around = [k for k in parts if k in _AROUND_A_QUESTION and enters_prompt(k, fields[k])]
    is_a_lone_choice = sum(k in choices.COLUMNS for k in around) == 1
    if is_a_lone_choice or _prompt_turns(key, fields[key]):
        notes.unused |= {k: True for k in around if not is_blank(fields[k])}
        around = []  # turns have no place for them, and one column such as `b` is no choice
    texts = {k: context(fields[k]) for k in around if k in PASSAGES}
    texts |= choices.as_text({k: fields[k] for k in around})
    used = tuple(k for k in parts if k in texts or k not in _AROUND_A_QUESTION)
    return layout(used, answer, fields | texts, notes)


def enters_prompt(key: str, value: object) -> bool:
    """Whether a field that is named as a part of a prompt holds one. `paragraph: 3` does not."""
    if key in PASSAGES:
        return bool(context(value)) and (key == "context" or not metadata.is_metadata(key, value))
    if key in choices.LISTS:
        return choices.are_choices(value)
    if key in choices.COLUMNS:
        return not isinstance(value, list | Mapping)
    return key != "history" or isinstance(unpacked(value), list)


def classification(prompt: tuple[str, ...], label: str, fields: Fields, notes: Notes) -> Chats:
    """A text as the prompt, and its label as the answer. Several labels are joined by commas."""
    value = unpacked(fields[label])
    labels = value if isinstance(value, list) else [value]
    if any(isinstance(one, list | dict) for one in labels):
        remedy = f"To train on the text alone, add --text-column {prompt[-1]}."
        raise BrokenRowError(f"`{label}` holds nested values, not the name of a class", remedy)
    names = (str(one).lower() if isinstance(one, bool) else text_of(one, label) for one in labels)
    return exchange(prompt, label, fields | {label: ", ".join(names)}, notes)


def joined(
    layout: Layout,
    prompt: tuple[str, ...],
    answer: str,
    fields: Fields,
    notes: Notes,
) -> Chats:
    """`layout`, for columns that the user named. Among several, a list or an object is text too."""
    if len(prompt) > 1:
        fields = fields | {key: _written_out(fields[key]) for key in prompt}
    notes.prompt_fields += prompt  # also those that are blank, since a row must have them
    return layout(prompt, answer, fields, notes)


def instances(fields: Fields, notes: Notes) -> Chats:
    """Self-Instruct's instruction, with each of its inputs and outputs."""
    items = structure_of(fields["instances"] or [], "instances")
    if not isinstance(items, list) or not items:
        raise SkippedRowError("`instances` is empty")
    rows = ({"output": None} | fields | fields_of(item, "an instance") for item in items)
    parts = ("instruction", "input")
    return [turns for row in rows for turns in exchange(parts, "output", row, notes)]


def squad(fields: Fields, notes: Notes) -> Chats:
    """SQuAD's questions, each after its context: of an article, of a paragraph, or just one."""
    chats: Chats = []
    for paragraph in _listed(fields, "paragraphs"):
        for question in _listed(paragraph, "qas"):
            answer = None if flag_of(question.get("is_impossible")) else _first_span(question)
            if is_blank(answer):
                notes.flaws["unanswerable"] = ""
            else:
                row = paragraph | question | {"answers": answer}
                chats += exchange(("context", "question"), "answers", row, notes)
    if not chats:
        raise SkippedRowError("the question is unanswerable, so there is no answer to train")
    return chats


def segments(fields: Fields, notes: Notes) -> Document:
    """Axolotl's template-free text, in which each segment's `label` says whether it is trained."""
    pieces = tuple(
        (text_of(segment.get("text"), "segments"), bool(flag_of(segment.get("label"))))
        for segment in _listed(fields, "segments")
    )
    if not any(is_trained and text for text, is_trained in pieces):
        raise SkippedRowError("no segment is labelled to be trained")
    return Document("".join(text for text, _ in pieces), pieces)


def document(key: str, fields: Fields, notes: Notes) -> Document:
    """The text of one field."""
    if isinstance(fields[key], list):
        read_parts(fields[key], key)  # which refuses an image
    if is_blank(text := _text(fields, key, notes)):
        raise SkippedRowError("the text is empty")
    return Document(text)


def context(value: object) -> str:
    """The text of one passage or of several. Any other value under that name gives ""."""
    passages = listed if isinstance(listed := unpacked(value), list) else [value]
    if not all(isinstance(passage, str) for passage in passages):
        return text_of(value, "context") if isinstance(value, str | Unreadable) else ""
    return "\n\n".join(text_of(passage, "context") for passage in passages)


def _written_out(value: object) -> object:
    """A list of plain values as a line for each, and other structure as JSON. Turns stay turns."""
    if not (value and isinstance(value, list | Mapping)) or messages.holds_turns(value):
        return value
    if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
        return "\n".join(map(str, value))
    first = value[0] if isinstance(value, list) else None
    are_parts = isinstance(first, Mapping) and (first.keys() == {"text"} or "type" in first)
    return value if are_parts else json.dumps(as_json(value), ensure_ascii=False)


def _prompt_turns(key: str, value: object) -> object:
    """The turns that a prompt field holds, or None if it is ordinary text."""
    listed = unpacked(value)
    if isinstance(listed, str):
        is_transcript = listed.rstrip().endswith("\n\nAssistant:")
        return messages.read_transcript(listed) if is_transcript else None
    if isinstance(value, str) and not isinstance(listed, list):
        return None  # a question may well be about a JSON object with a `role` or a `from`
    is_chat = key in messages.CHAT_KEYS and messages.holds_chat(listed)
    return listed if is_chat or messages.holds_turns(listed) else None


def _answer_turns(text: str, prompt: list[Message], expects_turns: bool) -> object:
    """The turns that a cell spells, or None if it is an answer that is itself written in JSON."""
    listed = unpacked(text)
    if not messages.holds_turns(listed):
        return None
    items = listed if isinstance(listed, list) else [listed]
    if not messages.holds_chat(items):
        return None
    if expects_turns:
        return items
    first = fields_of(items[0])
    is_reply = len(items) == 1 and first_of(first, "role", "from") in ("assistant", "gpt")
    is_repeat = first_of(first, "content", "value") == prompt[-1].content
    return items if isinstance(listed, list) and (is_reply or is_repeat) else None


def _repeats(replies: list[Message], prompt: list[Message]) -> bool:
    """Whether an answer field holds the whole chat, prompt included, as UltraFeedback's does."""
    asked = {turn.content.strip() for turn in replies if turn.role == "user"}
    return all(t.content.strip() in asked for t in prompt if t.role == "user" and t.content)


def _text(fields: Fields, key: str, notes: Notes) -> str:
    text = "".join(turn.content for turn in messages.read_content("user", fields[key], key, {}))
    _note_text(text, key, notes)
    return text


def _note_text(text: object, key: str, notes: Notes) -> None:
    """Note what will be trained as text, though it was probably not meant as text."""
    if isinstance(text, str) and _SPELLS_TURNS.match(text):
        notes.flaws.setdefault("structure", key)


def _without_stop_sequence(reply: object, question: str, notes: Notes) -> object:
    """A completion less the space before it and the stop sequence after it, if it has those."""
    if not isinstance(reply, str):
        return reply
    is_separated = question.endswith((_LEGACY_SEPARATOR, "->"))
    if (is_separated or reply.startswith(" ")) and (found := _LEGACY_ANSWER.fullmatch(reply)):
        notes.flaws.setdefault("stop_removed", found[2])
        return found[1]
    return reply


def _history(value: object, notes: Notes) -> list[Message]:
    """The turns of Alpaca's `history`, which lists earlier questions and answers."""
    if not isinstance(items := unpacked(value), list):
        return []
    if messages.holds_turns(items) or all(isinstance(item, Mapping) for item in items):
        return messages.read_turns(items, "history", notes)
    turns = []
    for pair in items:
        if not (isinstance(pair, list) and len(pair) == 2):
            raise BrokenRowError("`history` is not a list of pairs of a question and an answer")
        for role, content in zip(("user", "assistant"), pair, strict=True):
            turns += messages.read_content(role, content, "history", {})
    return turns


def _listed(fields: Fields, key: str) -> list[Fields]:
    """The objects that a field lists, or the row itself if it has no such field."""
    if key not in fields:
        return [fields]
    if not isinstance(items := structure_of(fields[key], key), list):
        raise BrokenRowError(f"`{key}` is {kind_of(items)}, not a list")
    return [fields_of(item, f"`{key}[{index}]`") for index, item in enumerate(items)]


def _first_span(question: Fields) -> object:
    """The first of SQuAD's answers, which are a list of objects or an object of lists."""
    answers = unpacked(question.get("answers"))
    if isinstance(answers, Mapping):
        answers = answers.get("text", answers)
    first = next(iter(answers), None) if isinstance(answers, list) else answers
    return first.get("text", first) if isinstance(first, Mapping) else first
