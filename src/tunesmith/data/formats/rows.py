"""From a record to what it means, by the names of its fields."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from tunesmith.config import DataOptions
from tunesmith.data.formats import messages, tools
from tunesmith.data.formats.content import (
    BrokenRowError,
    Content,
    Conversation,
    Document,
    Message,
    SkippedRowError,
)
from tunesmith.data.formats.fields import (
    Fields,
    fields_of,
    first_of,
    is_blank,
    key_of,
    kind_of,
    structure_of,
    text_of,
)
from tunesmith.data.readers.json_files import parse
from tunesmith.data.readers.records import Hints

_SYSTEM_KEYS, _TOOL_KEYS = ("system", "system_prompt"), ("tools", "functions")
_CHAT_KEYS = (*_SYSTEM_KEYS, *_TOOL_KEYS)
_PAIR_KEYS = (*_CHAT_KEYS, *messages.REASONING_KEYS, "tool_calls", "history")
_ID = re.compile(r"(.*[\W_])?(id|ID|Id)|.*[a-z](ID|Id)|#|[Nn][or]\.?")
_MOST_LISTED, _MOST_JOINED = 30, 3


@dataclass(frozen=True, slots=True)
class RowFormat:
    keys: tuple[str, ...]
    optional: tuple[str, ...]
    build: Callable[[Fields], list[list[Message]] | Document]
    is_pair: bool = False  # of a prompt and an answer; a row with two of these is ambiguous

    @property
    def name(self) -> str:
        return "/".join(self.keys)

    def uses(self, key: str, value: object) -> bool:
        reader = {"context": _context, "history": _listed_in}.get(key)
        return key in self.keys or (key in self.optional and (not reader or bool(reader(value))))


class UnknownFormatError(BrokenRowError):
    """Nothing says which of a row's fields to train on."""


class RowFormats:
    """The known shapes, after the one that the user's options name."""

    def __init__(self, options: DataOptions) -> None:
        self.asked = _asked_shapes(options)
        self.names_a_pair = any(shape.is_pair for shape in self.asked)
        self.hints = Hints(self.is_header, options.subset, options.split, options.encoding)
        self._system = options.system or ""

    def is_header(self, names: Iterable[str]) -> bool:
        keys = set(map(key_of, names))
        return any(keys.issuperset(shape.keys) for shape in (*self.asked, *ROW_FORMATS))

    def read(self, value: object) -> tuple[RowFormat, list[Content], list[str]]:
        """The record's shape, its content, and the fields that go unused."""
        if isinstance(value, str):
            value = {"text": value}
        elif isinstance(value, list) and messages.holds_turns(value):
            value = {"messages": value}
        fields = fields_of(value)
        assert isinstance(value, Mapping)
        shape = self._recognise(fields, value)
        built = shape.build(fields)
        unused = [
            key for key, item in fields.items() if not is_blank(item) and not shape.uses(key, item)
        ]
        if isinstance(built, Document):
            return shape, [built], unused
        return shape, [self._conversation(fields, turns) for turns in built], unused

    def _recognise(self, fields: Fields, record: Mapping[str, object]) -> RowFormat:
        """The first shape whose fields are filled in, or failing that, present."""
        for shape in self.asked:
            if all(key in fields for key in shape.keys):
                return shape
        present = [s for s in ROW_FORMATS if s.keys[0] in fields and s.keys[-1] in fields]
        if len(present) == 1:
            return present[0]
        if not present:
            problem = f"no prompt and answer found among its columns: {_listed(record)}"
            raise UnknownFormatError(problem, _name_them(record))
        filled = [s for s in present if not any(is_blank(fields[key]) for key in s.keys)]
        if filled == [_TEXT] and any(not is_blank(fields[s.keys[0]]) for s in present[:-1]):
            filled = []  # a rendered copy does not make up for a missing answer
        first, *others = filled or present[:1]
        for other in others:
            if first.is_pair and other.is_pair and _disagree(first, other, fields):
                problem = f"both {first.name} and {other.name} are among its columns"
                raise UnknownFormatError(f"{problem}: {_listed(record)}", _name_them(record))
        return first

    def _conversation(self, fields: Fields, turns: list[Message]) -> Conversation:
        turns = [turn for turn in turns if turn.role != "system" or turn.content.strip()]
        system = text_of(first_of(fields, *_SYSTEM_KEYS), "system")
        if turns and turns[0].role == "system":
            system = "" if system == turns[0].content else system
        else:
            system = system or self._system
        if system:
            turns.insert(0, Message("system", system))
        listed = tools.read_tools(first_of(fields, *_TOOL_KEYS), "tools")
        asked = False
        for index, turn in enumerate(turns):
            if turn.calls:
                calls = tuple(tools.without_strays(call, listed) for call in turn.calls)
                turns[index] = turn = replace(turn, calls=calls)
            elif turn.role != "tool" and is_blank(turn.content):
                part = "prompt" if turn.role == "user" else "answer"
                beside = ", or is all reasoning up to a last </think>" if turn.reasoning else ""
                raise SkippedRowError(f"the {part} is empty{beside}")
            asked = asked or turn.role == "user"
            if turn.is_answer and not asked:
                turns[index] = replace(turn, is_answer=False)
        if not any(turn.is_answer for turn in turns):
            raise SkippedRowError("no answer follows a user turn")
        return Conversation(tuple(messages.link_replies(turns)), listed)


def _chat(key: str, fields: Fields) -> list[list[Message]]:
    if is_blank(fields[key]):
        raise SkippedRowError(f"`{key}` is empty")
    if not isinstance(turns := structure_of(fields[key], key), list):
        raise BrokenRowError(f"`{key}` is {kind_of(turns)}, not a list")
    return [messages.read_turns(turns, key)]


def _exchange(prompt: tuple[str, ...], answer: str, fields: Fields) -> list[list[Message]]:
    """`prompt` names the fields that make up the user's turn."""
    turns, reply = _history(fields.get("history")), fields[answer]
    keys = [key for key in prompt if not is_blank(fields.get(key))]
    if keys and messages.holds_turns(given := _listed_in(fields[keys[-1]]) or fields[keys[-1]]):
        turns += [replace(turn, is_answer=False) for turn in messages.read_turns(given, keys[-1])]
        reply = _listed_in(reply) if messages.holds_turns(_listed_in(reply)) else reply
    else:
        texts = (_context(fields[key]) if key == "context" else _text(fields, key) for key in keys)
        turns.append(Message("user", "\n\n".join(text for text in texts if text.strip())))
    beside = {key: fields[key] for key in _PAIR_KEYS if key in fields and key != answer}
    if not messages.holds_turns(reply):
        return [turns + messages.read_content("assistant", reply, answer, beside)]
    first, *others = messages.read_turns(reply, answer)
    (extra,) = messages.read_content("assistant", "", answer, beside)
    first = replace(
        first, reasoning=first.reasoning or extra.reasoning, calls=first.calls or extra.calls
    )
    return [[*turns, first, *others]]


def _text(fields: Fields, key: str) -> str:
    return "".join(turn.content for turn in messages.read_content("user", fields[key], key, {}))


def _context(value: object) -> str:
    """One passage or several. Anything else under that name is not a context."""
    passages = value if isinstance(value, list) else [value]
    are_texts = all(isinstance(passage, str) for passage in passages)
    return "\n\n".join(text_of(passage, "context") for passage in passages) if are_texts else ""


def _listed_in(value: object) -> list[object]:
    """A list, also if a spreadsheet's cell holds it as JSON."""
    if isinstance(value, str) and value.startswith(("[{", "[[")):
        value = parse(value)
    return value if isinstance(value, list) else []


def _history(value: object) -> list[Message]:
    """Alpaca's earlier questions and answers."""
    if messages.holds_turns(pairs := _listed_in(value)):
        return messages.read_turns(pairs, "history")
    turns = []
    for pair in pairs:
        if not (isinstance(pair, list) and len(pair) == 2):
            raise BrokenRowError("`history` is not a list of pairs of a question and an answer")
        for role, content in zip(("user", "assistant"), pair, strict=True):
            turns += messages.read_content(role, content, "history", {})
    return turns


def _instances(fields: Fields) -> list[list[Message]]:
    instances = structure_of(fields["instances"] or [], "instances")
    if not isinstance(instances, list) or not instances:
        raise SkippedRowError("`instances` is empty")
    rows = ({"output": None} | fields | fields_of(item, "an instance") for item in instances)
    return [turns for row in rows for turns in _exchange(("instruction", "input"), "output", row)]


def _document(key: str, fields: Fields) -> Document:
    if is_blank(text := _text(fields, key)):
        raise SkippedRowError("the text is empty")
    return Document(text)


def _pair(prompt: str, answer: str) -> RowFormat:
    parts = ("context", prompt, *["input"] * (prompt == "instruction"))
    return RowFormat(
        (prompt, answer), (*parts, *_PAIR_KEYS), partial(_exchange, parts, answer), True
    )


_TEXT = RowFormat(("text",), (), partial(_document, "text"))
# `text` is last: many datasets keep a rendered copy under that name beside the real fields.
ROW_FORMATS = (
    *(
        RowFormat((key,), _CHAT_KEYS, partial(_chat, key))
        for key in ("messages", "conversations", "conversation")
    ),
    RowFormat(("instruction", "instances"), _PAIR_KEYS, _instances),
    _pair("instruction", "output"),
    _pair("instruction", "response"),
    _pair("prompt", "completion"),
    _pair("prompt", "response"),
    _pair("question", "answer"),
    _pair("question", "response"),
    _pair("query", "response"),
    _pair("problem", "solution"),
    _pair("input", "output"),
    _pair("user", "assistant"),
    _TEXT,
)
_PROMPTS = list(dict.fromkeys(shape.keys[0] for shape in ROW_FORMATS if shape.is_pair))
_ANSWERS = list(dict.fromkeys(shape.keys[1] for shape in ROW_FORMATS if shape.is_pair))


def _asked_shapes(options: DataOptions) -> list[RowFormat]:
    """One column of a pair may be left to its usual name."""
    asked = []
    answers = [key_of(options.answer_column)] if options.answer_column else _ANSWERS
    if names := options.prompt_column:
        for prompt in dict.fromkeys([(key_of(names),), tuple(map(key_of, names.split(",")))]):
            for answer in answers:
                build = partial(_exchange, prompt, answer)
                asked.append(RowFormat((*prompt, answer), _PAIR_KEYS, build, is_pair=True))
    elif options.answer_column:
        asked += [_pair(prompt, answers[0]) for prompt in _PROMPTS if prompt != answers[0]]
    if key := options.text_column and key_of(options.text_column):
        asked.append(RowFormat((key,), (), partial(_document, key)))
    return asked


def _disagree(first: RowFormat, other: RowFormat, fields: Fields) -> bool:
    own = [fields.get(key) for key in (*first.keys, *first.optional)]
    return any(fields[key] not in own for key in other.keys)


def _listed(record: Mapping[str, object]) -> str:
    names = [str(name).strip() for name in record]
    return ", ".join(names[:_MOST_LISTED] + ["..."] * (len(names) > _MOST_LISTED)) or "none"


def _name_them(record: Mapping[str, object]) -> str:
    """The flags, with a guess at the columns."""
    if messages.holds_turns(record):
        return 'Each row is one turn. Put the turns of a chat in one row, as {"messages": [...]}.'
    names = [name.strip() for name, value in record.items() if isinstance(value, str | int | float)]
    if not (names := [name for name in names if not _ID.fullmatch(name)]):
        return "Its text is nested. From Python, `map_record` can lift it out."
    known = [name for name in names if key_of(name) in (*_ANSWERS, "target", "label", "reply")]
    answer = (known or names[1:] or ["NAME"])[0]
    before = names[: names.index(answer)] if answer in names else names
    prompt = ",".join(before[:_MOST_JOINED] or [name for name in names if name != answer][:1])
    text, prompt = shlex.quote(names[0]), prompt or "NAME"
    prompt, answer = shlex.quote(prompt), shlex.quote(answer)
    return (
        f"Name them, as --prompt-column {prompt} --answer-column {answer}, or for documents "
        f"--text-column {text}."
    )
