"""Parsing the Python and numpy reprs that pandas writes into a cell for a list or an object."""

import ast
import re
import warnings

from tunesmith.data.readers import records

_LONGEST = 2**20
_TOKEN = re.compile(
    r"""(?P<dtype>,\s*dtype=(?:\w+|'[^']*')\s*(?=\)))"""
    r"""|(?P<wrapper>(?:array|list|np\.\w+)(?=\())"""
    r"""|(?P<value>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.+-]+)"""
    r"""|\S""",
    re.DOTALL,
)


def parse_repr(text: str) -> object:
    """The list or dict that a repr spells, or None if it spells none. Nothing in it is run."""
    if len(text) > _LONGEST or "..." in (tokens := _as_literal(text)):  # numpy left items out
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes in strings
            value = ast.literal_eval("".join(tokens))
        return records.as_json(value) if isinstance(value, list | dict) else None
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, records.LimitError):
        return None


def _as_literal(text: str) -> list[str]:
    """A repr's tokens, without numpy's `array` and `dtype` and with the commas that it omits."""
    tokens: list[str] = []
    after_value = False
    for match in _TOKEN.finditer(text):
        token, is_value = match[0], match.lastgroup == "value"
        if match.lastgroup in ("dtype", "wrapper"):
            continue
        if token in ("'", '"'):  # a string that never closes
            return []
        if after_value and (is_value or token in "[{("):
            tokens.append(",")
        tokens.append("None" if token == "nan" else token)
        after_value = is_value or token in "]})"
    return tokens
