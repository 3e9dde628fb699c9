"""Profiling the columns of rows in no known format, and suggesting which of them to train on."""

import re
import shlex
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TypedDict

from tunesmith.data.formats import catalog, messages, metadata
from tunesmith.data.formats.fields import key_of, unpacked

_MOST_COLUMNS, _MOST_VALUES, _MOST_DEPTH, _MOST_JOINED = 64, 32, 4, 3
_SENTENCE = 15  # characters, on average, that make a `source` or a `title` text and not a tag
_CODE = 2  # characters, on average, up to which an answer is a class's number and not its name
_LONGEST_NAME = 40  # characters; a longer name that is no path is probably a cell of data
_PATH = re.compile(r"[\w.-]+", re.ASCII)
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_ANSWERS = (
    *(*catalog.ANSWERS, "target", "reply", "ground_truth", "reference_answer", "ideal", "answers"),
    *("label_text", "label", "intent"),
)
_PROMPTS = (*messages.CHAT_KEYS, *messages.PROMPT_KEYS)
_REASONING = (*messages.REASONING_KEYS, "chain_of_thought", "cot", "rationale", "explanation")
_CHOICES = ("choices", "options", "endings", "candidates")
_ADD_HEADER = "If the first row is data, add a header such as `question,answer` or `text,label`. "
MAP_RECORD = "From Python, `map_record` can turn each row into one example or several."


class Column(TypedDict):
    """Statistics of one column. They are stored as JSON, and so hold none of its text."""

    rows: int
    characters: int
    values: list[int]  # checksums of its first distinct values


Columns = dict[str, Column]


def profile(record: object) -> Columns:
    """The columns of one record that hold text, with nested ones under their dotted paths."""
    texts = _texts(record, "", 0) if isinstance(record, Mapping) else ()
    return {path: column_of(text) for path, text in islice(texts, _MOST_COLUMNS)}


def column_of(text: str) -> Column:
    return Column(rows=1, characters=len(text), values=[zlib.crc32(text.encode(errors="replace"))])


def merge(columns: Columns, later: Columns) -> None:
    """Add the profile of later rows to `columns`."""
    for path, column in later.items():
        if path in columns or len(columns) < _MOST_COLUMNS:
            ours = columns.setdefault(path, Column(rows=0, characters=0, values=[]))
            ours["rows"] += column["rows"]
            ours["characters"] += column["characters"]
            if len(ours["values"]) < _MOST_VALUES:
                ours["values"] = [*dict.fromkeys(ours["values"] + column["values"])][:_MOST_VALUES]


def suggestion(columns: Columns) -> str:
    """A remedy that names the flags to use, with only columns whose text varies between rows."""
    is_headless = any(len(path) > _LONGEST_NAME and not _PATH.fullmatch(path) for path in columns)
    return f"{_ADD_HEADER * is_headless}{_flags(columns)} {MAP_RECORD}"


def _flags(columns: Columns) -> str:
    rows = max((column["rows"] for column in columns.values()), default=0)
    common = {path: column for path, column in columns.items() if 2 * column["rows"] >= rows}
    varied = [path for path, column in common.items() if _is_varied_text(path, column)]
    if not varied:
        return "No column holds text that varies from row to row."
    longest = shlex.quote(max(varied, key=lambda path: common[path]["characters"]))
    # A column that is named as an answer may well have few values, as a choice or a class does.
    named = [p for p, c in common.items() if _is_answer(p) and len(c["values"]) >= min(2, rows)]
    named.sort(key=lambda path: common[path]["characters"] <= _CODE * rows)
    others = [path for path in varied if path not in named and _name(path) not in _REASONING]
    choices = [path for path in others if _name(path) in _CHOICES]
    prompts = [path for path in others if _name(path) in _PROMPTS]
    if choices and not named:
        return f"{choices[0]} lists choices, and no column spells out the right one."
    if not others or not (named or others[1:]):
        use = "Add a column of answers" if prompts else f"Use --text-column {longest} for documents"
        return f"Only {longest} holds text that varies from row to row. {use}."

    # With no telling name, the answer is the column after the prompt, or else the first.
    answer = named[0] if named else others[(others.index((prompts or others)[0]) + 1) % len(others)]
    order = list(common)
    before = [path for path in others if order.index(path) < order.index(answer)]
    parts = before[:_MOST_JOINED] or [path for path in others if path != answer][:1]
    chats = [path for path in prompts if key_of(path) in (*messages.CHAT_KEYS, "prompt")]
    prompt = ",".join(chats[:1] or dict.fromkeys(parts + choices))
    flags = f"--prompt-column {shlex.quote(prompt)} --answer-column {shlex.quote(answer)}"
    documents = "" if prompts else f", or for documents --text-column {longest}"
    doubt = "" if named else f" That is right only if {answer} holds the answers."
    return f"Name them, as {flags}{documents}.{doubt}"


def _texts(value: object, path: str, depth: int) -> Iterator[tuple[str, str]]:
    """The path and the text of each value. A chat, or a list of choices, is one value."""
    if isinstance(value, str) and _is_answer(path) and isinstance(unpacked(value), Mapping):
        yield path, value  # an answer in JSON is trained whole
        return
    value = unpacked(value)
    is_chat = isinstance(value, list) and messages.holds_chat(value) and messages.holds_turns(value)
    if is_chat or (value and isinstance(value, Mapping | list) and _name(path) in _CHOICES):
        yield path, str(value)
    elif isinstance(value, Mapping | list):
        items = value.items() if isinstance(value, Mapping) else enumerate(value[:2])
        for name, item in items if depth < _MOST_DEPTH else ():
            yield from _texts(item, f"{path}.{name}" if path else str(name).strip(), depth + 1)
    elif isinstance(value, str | int | float) and (text := str(value).strip()):
        is_plain = isinstance(value, bool) or _NUMBER.fullmatch(text) or metadata.is_reference(text)
        if _is_answer(path) or not is_plain:
            yield path, text


def _name(path: str) -> str:
    """The name that a path ends in, leaving aside its list positions and a last `text`."""
    steps = [step for step in key_of(path).split(".") if not step.isdecimal() and step != "text"]
    return steps[-1] if steps else ""


def _is_answer(path: str) -> bool:
    """Whether a column is named as an answer, as `target` and `canonical_solution` are."""
    name = _name(path)
    return name in _ANSWERS or name.rpartition("_")[2] in (*catalog.ANSWERS, "label")


def _is_varied_text(path: str, column: Column) -> bool:
    key, rows, distinct = key_of(path), column["rows"], len(column["values"])
    if metadata.is_id(key) or (path[-2:] in ("ID", "Id")):
        return False
    if metadata.has_metadata_name(key) and column["characters"] < _SENTENCE * rows:
        return False
    return 2 * distinct > min(rows, _MOST_VALUES)
