"""Writing the choices of a multiple-choice question as lines of its prompt."""

import re
from collections.abc import Mapping
from string import ascii_uppercase

from tunesmith.data.formats.content import BrokenRowError
from tunesmith.data.formats.fields import Fields, fields_of, first_of, is_blank, text_of, unpacked

LISTS = ("choices", "options", "answer_choices")
# The columns that hold one choice each, as `option_b` does, and the label of each.
COLUMNS = {
    f"{prefix}{label}": label.upper()
    for prefix in ("", "option", "option_", "choice", "choice_")
    for label in ("abcdef123456" if prefix else "abcdef")
}
_LABELLED = re.compile(r"\(?([Aa1][.):]) ")


def as_text(fields: Fields) -> Fields:
    """Each field of choices as a text, with a line such as `B. whale` for each choice."""
    texts = {key: _lines(fields[key], key) for key in LISTS if not is_blank(fields.get(key))}
    columns = [key for key in fields if key in COLUMNS and not is_blank(fields[key])]
    return texts | {key: f"{COLUMNS[key]}. {_text(fields[key], key)}" for key in columns}


def are_choices(value: object) -> bool:
    """Whether a field such as `options` lists answers to choose from, and not settings."""
    listed = unpacked(value)
    if isinstance(listed, Mapping):
        return "text" in listed or all(len(str(label)) == 1 for label in listed)
    return isinstance(listed, list | str)


def _lines(value: object, where: str) -> str:
    listed = unpacked(value)
    if not isinstance(listed, list | Mapping):
        return text_of(value, where)
    if isinstance(listed, list):
        objects = [fields_of(item) for item in listed if isinstance(item, Mapping)]
        labels = [first_of(one, "label", "key", "id") for one in objects]
        items = [first_of(one, "text", "value", "content") for one in objects] or listed
    elif "text" in listed:  # ARC's object of two lists
        labels, items = listed.get("label") or [], listed["text"]
    else:
        labels, items = list(listed), list(listed.values())
    if not (isinstance(items, list) and isinstance(labels, list)) or all(map(is_blank, items)):
        raise BrokenRowError(f"`{where}` does not list the text of each choice")
    texts = [_text(item, where) for item in items]
    if len(labels) != len(texts) or None in labels:
        if _LABELLED.match(texts[0]) or len(texts) > len(ascii_uppercase):
            return "\n".join(texts)
        labels = list(ascii_uppercase)
    return "\n".join(f"{label}. {text}" for label, text in zip(labels, texts, strict=False) if text)


def _text(choice: object, where: str) -> str:
    return str(choice) if isinstance(choice, bool) else text_of(choice, where)
