"""One function for each layout of a row, which builds its chats or its document.

Each takes the keys of its entry in `catalog`, the row's fields, and the row's Notes to fill in.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from string import ascii_uppercase

from tunesmith.data.formats import media, messages, metadata
from tunesmith.data.formats.content import (
    BrokenRowError,
    Document,
    Message,
    Notes,
    SkippedRowError,
    Task,
)
from tunesmith.data.formats.fields import (
    Fields,
    as_list,
    fields_of,
    first_of,
    flag_of,
    is_blank,
    json_text,
    list_of,
    text_of,
    unpacked,
)
from tunesmith.data.readers.records import Unreadable

Keys = tuple[str, ...]
Chats = list[list[Message]]

SYSTEM_KEYS = ("system", "system_prompt")
TOOL_KEYS = ("tools", "functions")
TEMPLATE_KEYS = ("chat_template_kwargs", "reasoning_effort")
BESIDE_CHAT = (*SYSTEM_KEYS, *TOOL_KEYS, *TEMPLATE_KEYS)
BESIDE_PAIR = (*BESIDE_CHAT, *messages.REASONING_KEYS, "tool_calls", "history")
FILING_LABELS = ("category", "class")  # a corpus has these too, beside titles, URLs and dates
LABEL_NAMES = ("label_text", "label_name", "text_label")  # these spell out a numbered `label`
LABELS = (
    *(*LABEL_NAMES, "label", "labels", "intent", "sentiment", "emotion"),
    *("class_label", "class_name", "classification", *FILING_LABELS),
)

_PASSAGES = ("context", "contexts", "passage", "passages", "paragraph")
_CHOICE_LISTS = ("choices", "options", "answer_choices")
_CHOICE_COLUMNS = {  # each holds one choice, as `option_b` does, and this is its label
    f"{prefix}{label}": label.upper()
    for prefix in ("", "option", "option_", "choice", "choice_")
    for label in ("abcdef123456" if prefix else "abcdef")
}
_AROUND_A_QUESTION = frozenset((*_PASSAGES, *_CHOICE_LISTS, *_CHOICE_COLUMNS))
_LABELLED_CHOICE = re.compile(r"\(?([Aa1][.):]) ")
_SPELLS_TURNS = re.compile(
    r"""\s*(array\()?\[\s*\{\s*['"](role|from|content|value|type)['"]:.{0,4000}?"""
    r"""['"](role|from|content|value|text)['"]:""",
    re.DOTALL,
)
# OpenAI's guide for its completion models told users to end each prompt and completion so.
_LEGACY_SEPARATOR = "\n\n###\n\n"
_LEGACY_ANSWER = re.compile(r"\s?(.*\S)\s(END|###)\s*", re.DOTALL)


def chat(keys: Keys, fields: Fields, notes: Notes) -> Chats:
    """The turns that one field lists, or that it spells as a transcript."""
    (key,) = keys
    if is_blank(fields[key]):
        raise SkippedRowError(f"`{key}` is empty")
    turns = unpacked(fields[key])
    notes.prompt_fields.append(key)
    return [messages.read_turns(messages.read_transcript(turns) or list_of(turns, key), key, notes)]


def pair(keys: Keys, fields: Fields, notes: Notes) -> Chats:
    """A question and its answer. The row's passages go before the question, and choices after."""
    question, answer = keys
    if _AROUND_A_QUESTION.isdisjoint(fields):
        prompt = (question, "input") if question == "instruction" else (question,)
        return [_exchange(prompt, answer, fields, notes)]
    parts = [key for key in prompt_parts(question) if key in fields and key != answer]
    around = [key for key in parts if key in _AROUND_A_QUESTION and enters_prompt(key, fields[key])]
    is_a_lone_choice = sum(key in _CHOICE_COLUMNS for key in around) == 1
    around = [key for key in around if not is_blank(fields[key])]
    if is_a_lone_choice or _prompt_turns(question, fields[question]):
        notes.unused |= dict.fromkeys(around, True)
        around = []  # turns have no place for them, and one column such as `b` is no choice
    texts = {key: _beside_question(key, fields[key]) for key in around}
    used = tuple(key for key in parts if key in texts or key not in _AROUND_A_QUESTION)
    return [_exchange(used, answer, fields | texts, notes)]


def named_pair(keys: Keys, fields: Fields, notes: Notes) -> Chats:
    """A prompt of just the columns that the user named, and the answer, which is the last key."""
    prompt, answer = keys[:-1], keys[-1]
    if len(prompt) > 1:
        fields = fields | {key: _written_out(fields[key]) for key in prompt}
    notes.prompt_fields += prompt  # also those that are blank, since a row must have them
    return [_exchange(prompt, answer, fields, notes)]


def instances(keys: Keys, fields: Fields, notes: Notes) -> Chats:
    """Self-Instruct's instruction, with each of its inputs and outputs."""
    if not fields["instances"] or not (items := _objects_in(fields, "instances")):
        raise SkippedRowError("`instances` is empty")
    rows = ({"output": None} | fields | item for item in items)
    return [_exchange(("instruction", "input"), "output", row, notes) for row in rows]


def squad(keys: Keys, fields: Fields, notes: Notes) -> Chats:
    """SQuAD's questions, each after its context: of an article, of a paragraph, or just one."""
    chats = []
    for paragraph in _objects_in(fields, "paragraphs"):
        for question in _objects_in(paragraph, "qas"):
            answer = None if flag_of(question.get("is_impossible")) else _first_span(question)
            if is_blank(answer):
                notes.flaws["unanswerable"] = ""
            else:
                row = paragraph | question | {"answers": answer}
                chats.append(_exchange(("context", "question"), "answers", row, notes))
    if not chats:
        raise SkippedRowError("the question is unanswerable, so there is no answer to train")
    return chats


def segments(keys: Keys, fields: Fields, notes: Notes) -> Document:
    """Axolotl's template-free text, in which each segment's `label` says whether it is trained."""
    pieces = tuple(
        (text_of(segment.get("text"), "segments"), bool(flag_of(segment.get("label"))))
        for segment in _objects_in(fields, "segments")
    )
    if not any(is_trained and text for text, is_trained in pieces):
        raise SkippedRowError("no segment is labelled to be trained")
    return Document("".join(text for text, _ in pieces), pieces)


def document(keys: Keys, fields: Fields, notes: Notes) -> Document:
    """The text of one field."""
    (key,) = keys
    read = _as_user_turn(key, fields[key], notes)
    if read.images:
        raise media.refusal(Task.IMAGES, key)
    if is_blank(read.content):
        raise SkippedRowError("the text is empty")
    return Document(read.content)


def prompt_parts(question: str) -> Keys:
    """The fields that make up a prompt, in their order, given the one that holds its question."""
    own = (question, "input") if question == "instruction" else (question,)
    return (*_PASSAGES, *own, *_CHOICE_LISTS, *_CHOICE_COLUMNS)


def enters_prompt(key: str, value: object) -> bool:
    """Whether a field that is named as a part of a prompt holds one. `paragraph: 3` does not."""
    if key in _PASSAGES:
        return bool(context(value)) and (key == "context" or not metadata.is_metadata(key, value))
    if key in _CHOICE_LISTS:
        listed = unpacked(value)
        if isinstance(listed, Mapping):  # `options` may also be settings
            return "text" in listed or all(len(str(label)) == 1 for label in listed)
        return isinstance(listed, list | str)
    if key in _CHOICE_COLUMNS:
        return not isinstance(value, list | Mapping)
    return key != "history" or isinstance(unpacked(value), list)


def context(value: object) -> str:
    """The text of one passage or of several. Any other value under that name gives ""."""
    listed = unpacked(value)
    if isinstance(listed, list) and all(isinstance(passage, str) for passage in listed):
        return "\n\n".join(text_of(passage, "context") for passage in listed)
    return text_of(value, "context") if isinstance(value, str | Unreadable) else ""


def _exchange(prompt: Keys, answer: str, fields: Fields, notes: Notes) -> list[Message]:
    """The row's history, a prompt that is made of the fields in `prompt`, and its answer."""
    reply = _class_names(fields[answer], answer) if answer in LABELS else fields[answer]
    turns = _history(fields.get("history"), notes)
    keys = [key for key in prompt if not is_blank(fields.get(key))]
    notes.prompt_fields += ["history", *keys] if turns else keys
    listed = _prompt_turns(keys[-1], fields[keys[-1]]) if keys else None
    if listed:
        asked = messages.read_turns(listed, keys[-1], notes)
        turns += [replace(turn, is_answer=False) for turn in asked]
        notes.unused |= dict.fromkeys(keys[:-1], True)
        if isinstance(reply, str) and isinstance(unpacked(fields[keys[-1]]), str):
            reply = reply.removeprefix(" ")  # the space after a transcript's `Assistant:`
    else:
        values = {key: context(fields[key]) if key == "context" else fields[key] for key in keys}
        parts = [_as_user_turn(key, value, notes) for key, value in values.items()]
        question = "\n\n".join(part.content for part in parts if part.content.strip())
        images = tuple(image for part in parts for image in part.images)
        reply = _without_stop_sequence(reply, question, notes)
        turns.append(Message("user", question.removesuffix(_LEGACY_SEPARATOR), images=images))
    if isinstance(reply, str):
        reply = _answer_turns(reply, turns, bool(listed) or answer == "chosen") or reply
    return _answered(turns, reply, answer, fields, notes)


def _answered(
    prompt: list[Message], reply: object, key: str, fields: Fields, notes: Notes
) -> list[Message]:
    """The whole chat. `reply` came from the field `key`, and is a message's content or turns."""
    beside = {name: fields[name] for name in BESIDE_PAIR if name in fields and name != key}
    if not messages.holds_turns(reply):
        _note_spelled_turns(reply, key, notes)
        return prompt + messages.read_answer(reply, key, beside, notes)
    turns = messages.read_turns(reply, key, notes)
    repeated = {turn.content.strip() for turn in turns if turn.role == "user"}
    questions = {turn.content.strip() for turn in prompt if turn.role == "user" and turn.content}
    if turns[0].role in ("system", "user") and questions <= repeated:  # as in UltraFeedback
        if [turn.content for turn in turns[:-1]] != [turn.content for turn in prompt]:
            notes.prompt_fields.append(key)  # it holds more of the prompt than the others do
        return turns
    first, (extra,) = turns[0], messages.read_answer("", key, beside, notes)
    reasoning, calls = first.reasoning or extra.reasoning, first.calls or extra.calls
    return [*prompt, replace(first, reasoning=reasoning, calls=calls), *turns[1:]]


def _as_user_turn(key: str, value: object, notes: Notes) -> Message:
    turns = messages.read_content("user", value, key)
    text = "".join(turn.content for turn in turns)
    _note_spelled_turns(text, key, notes)
    return Message("user", text, images=turns[-1].images)


def _note_spelled_turns(text: object, key: str, notes: Notes) -> None:
    """Note a text that looks like a list of messages, since it will be trained as text."""
    if isinstance(text, str) and _SPELLS_TURNS.match(text):
        notes.flaws.setdefault("structure", key)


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
    items = as_list(listed)
    if not (messages.holds_turns(items) and messages.holds_chat(items)):
        return None
    if expects_turns:
        return items
    first = fields_of(items[0])
    is_reply = len(items) == 1 and first_of(first, "role", "from") in ("assistant", "gpt")
    is_repeat = first_of(first, "content", "value") == prompt[-1].content
    return items if isinstance(listed, list) and (is_reply or is_repeat) else None


def _class_names(value: object, key: str) -> str:
    """A label as an answer. Several labels are joined by commas."""
    labels = as_list(unpacked(value))
    if any(isinstance(label, list | dict) for label in labels):
        remedy = "To train on the text alone, name its column with --text-column."
        raise BrokenRowError(f"`{key}` holds nested values, not the name of a class", remedy)
    names = (json_text(label) if isinstance(label, bool) else label for label in labels)
    return ", ".join(text_of(name, key) for name in names)


def _beside_question(key: str, value: object) -> str:
    """The text of a field of passages or of choices. A choice is a line such as `B. whale`."""
    if key in _PASSAGES:
        return context(value)
    if key in _CHOICE_COLUMNS:
        return f"{_CHOICE_COLUMNS[key]}. {_choice_text(value, key)}"
    listed = unpacked(value)
    if isinstance(listed, list):
        objects = [fields_of(item) for item in listed if isinstance(item, Mapping)]
        labels = [first_of(one, "label", "key", "id") for one in objects]
        items = [first_of(one, "text", "value", "content") for one in objects] or listed
    elif not isinstance(listed, Mapping):
        return text_of(value, key)
    elif "text" in listed:  # ARC's object of two lists
        labels, items = listed.get("label") or [], listed["text"]
    else:
        labels, items = list(listed), list(listed.values())
    if not (isinstance(items, list) and isinstance(labels, list)) or all(map(is_blank, items)):
        raise BrokenRowError(f"`{key}` does not list the text of each choice")
    texts = [_choice_text(item, key) for item in items]
    if len(labels) != len(texts) or None in labels:
        if _LABELLED_CHOICE.match(texts[0]) or len(texts) > len(ascii_uppercase):
            return "\n".join(texts)
        labels = list(ascii_uppercase)
    return "\n".join(f"{label}. {text}" for label, text in zip(labels, texts, strict=False) if text)


def _choice_text(choice: object, key: str) -> str:
    return str(choice) if isinstance(choice, bool) else text_of(choice, key)


def _written_out(value: object) -> object:
    """A list of plain values as a line for each, and other structure as JSON. Turns stay turns."""
    if not (value and isinstance(value, list | Mapping)) or messages.holds_turns(value):
        return value
    if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
        return "\n".join(map(str, value))
    first = value[0] if isinstance(value, list) else None
    are_parts = isinstance(first, Mapping) and (first.keys() == {"text"} or "type" in first)
    return value if are_parts else json_text(value)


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
    items = unpacked(value)
    if not isinstance(items, list):
        return []
    if not (messages.holds_turns(items) or all(isinstance(item, Mapping) for item in items)):
        if not all(isinstance(item, list) and len(item) == 2 for item in items):
            raise BrokenRowError("`history` is not a list of pairs of a question and an answer")
        items = [{"user": question, "assistant": answer} for question, answer in items]
    return messages.read_turns(items, "history", notes)


def _objects_in(fields: Fields, key: str) -> list[Fields]:
    """The objects that a field lists, or the row itself if it has no such field."""
    if key not in fields:
        return [fields]
    return [fields_of(item, f"`{key}[{n}]`") for n, item in enumerate(list_of(fields[key], key))]


def _first_span(question: Fields) -> object:
    """The first of SQuAD's answers, which are a list of objects or an object of lists."""
    answers = unpacked(question.get("answers"))
    if isinstance(answers, Mapping):
        answers = answers.get("text", answers)
    first = next(iter(as_list(answers)), None)
    return first.get("text", first) if isinstance(first, Mapping) else first
