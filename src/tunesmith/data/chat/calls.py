"""Reading tool calls in whatever syntax a chat template writes them.

The syntax is found by rendering probe calls. In JSON, XML and Python alike, a call is a name and
then keys and values, and the marker after each of these says what comes next: another key,
another call, or the end.
"""

import ast
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import regex

from tunesmith.data.chat.markers import SPACE, pattern
from tunesmith.data.formats.content import Call, Json
from tunesmith.data.formats.fields import as_list

_NAME = r"(?P<name>(?:[\w.-]|[/:](?=\pL)){1,128}+)"
_KEY = r'(?P<key>[^\n<>"]{1,128}?)'
_TOOL, _OTHER_TOOL, _TEXT, _NUMBER = "tool3", "tool8", "Value5", 7777
# For each kind of thing that a marker can follow, arguments that end in it.
_ENDING_IN: dict[str, Json] = {_TOOL: {}, _TEXT: {"key4": _TEXT}, str(_NUMBER): {"key4": _NUMBER}}
_ID = regex.compile(r'(, "id": "call\d+"|\[CALL_ID\]call\d+)')  # which a model need not write
_CDATA = "<![CDATA["
_TOKEN = r"""(?sx) \s*+ (?:
    QUOTE (?P<text>.*?) QUOTE
    | <!\[CDATA\[ (?P<text>.*?) \]\]>
    | (?P<python> '(?:[^'\\]|\\.)*+' )
    | (?<=[{,]\s*) (?P<text>[^"'{}\[\],:]++) (?=:)  # a bare key
    | (?P<json> "(?:[^"\\]|\\.)*+" | [\w.+-]+ | \S )
)"""
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as Jinja writes them
_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}

Render = Callable[[Sequence[Call]], str]


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """How a chat template writes tool calls."""

    opening: str  # a pattern, up to and including the first tool's name
    following: dict[str, regex.Pattern[str]]  # what may follow each kind in `_ENDING_IN`
    quote: str  # what stands on both sides of a text, as in Gemma 4
    is_bare: bool  # nothing tells the text 7 from the number, as in Qwen3.5
    element: str  # a pattern for a key and its value, if lists and objects are nested tags

    @classmethod
    def find(cls, render: Render) -> Self | None:
        """`render` gives the text of some calls, or "" if the template refuses them."""
        call = render([Call(_TOOL, {"key4": _TEXT, "key6": _NUMBER})])
        found = regex.match(rf"(?s)\s*+(.+{_TOOL}).*key4(.*){_TEXT}(.*)key6(.*)7777", call)
        if not found:
            return None
        opening, before_text, after_text, before_other = found.groups()
        # Where a text is escaped it is a literal like any other value. Elsewhere it is as it is.
        is_escaped = "\\\\" in render([Call(_TOOL, {"key4": "\\"})])
        text = "(?!)" if is_escaped else _spaced(before_text)
        if _CDATA in render([Call(_TOOL, {"key4": "<&\n"})]):
            text += f"(?!{regex.escape(_CDATA)})"
        other = _spaced(before_other).replace("number", r"\w+")  # it may name the value's type
        key = f"{_KEY}(?:(?P<text>{text})|{other})"
        following = {last: _following(render, last, key) for last in _ENDING_IN}
        quote = before_text.removeprefix(before_other)
        if quote in ("'", '"') or not after_text.startswith(quote):
            quote = ""
        is_bare = before_text == before_other
        return cls(_named(opening, _TOOL), following, quote, is_bare, _element(render))

    def read(self, name: str, text: str, at: int, tools: Sequence[Json]) -> tuple[list[Call], int]:
        """The calls that go on from a name at `at`, and their end. Raises ValueError if broken."""
        schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        calls, marker = [Call(name, {})], self.following[_TOOL].match(text, at)
        while marker and (marker["name"] or marker["key"]):
            at, key = marker.end(), marker["key"]
            if marker["name"]:
                calls.append(Call(marker["name"], {}))
                marker = self.following[_TOOL].match(text, at)
            elif marker["text"] is None:
                key = json.loads(f'"{key}"')  # which a model may spell with escapes
                calls[-1].arguments[key], at = _literal(text, at, self.quote)
                marker = self.following[str(_NUMBER)].match(text, at)
            else:
                ends = self.following[_TEXT].finditer(text, at, overlapped=True)
                if marker := next((end for end in ends if end["closed"] in (None, key)), None):
                    root = schemas.get(calls[-1].name)
                    schema = _Schema(root, [root]).of(key)
                    calls[-1].arguments[key] = self._value(text[at : marker.start()], schema)
        if not marker:
            raise ValueError("the call breaks off")
        return calls, marker.end()

    def _value(self, text: str, schema: "_Schema") -> Any:
        """The value that stands between two markers."""
        if not self.is_bare:
            return text
        types = schema.types()
        must_nest = types and types <= {"array", "object", "null"}
        if not (self.element and (must_nest or regex.match(self.element, text))):
            return _typed(text, types)
        if regex.sub(self.element, "", text).strip():
            raise ValueError("text stands beside the tags")
        parts = [part.group("key", "value") for part in regex.finditer(self.element, text)]
        if all(key == "item" for key, _ in parts) and ("array" in types or "object" not in types):
            return [self._value(value, schema.of(None)) for _, value in parts]
        return {key: self._value(value, schema.of(key)) for key, value in parts}


def _element(render: Render) -> str:
    """A pattern for a tag and all within it, or "" if an object's keys are not written as tags."""
    nested = render([Call(_TOOL, {"key4": {"key6": _NUMBER}})])
    if not (found := regex.search(r"key4>(.*)key6>7777(.*)key6>", nested)):
        return ""
    opening, closing = map(regex.escape, found.groups())
    within = f"(?:(?R)|(?!(?:{opening}|{closing})[^/<>]+>).)*+"
    return f"(?s){opening}(?P<key>[^/<>]+)>(?P<value>{within}){closing}(?P=key)>"


def _following(render: Render, last: str, key: str) -> regex.Pattern[str]:
    """What may follow `last`: the name of another call, the end of the calls, or a `key`."""
    call = Call(_TOOL, _ENDING_IN[last])
    to_key = render([Call(_TOOL, call.arguments | {"key6": 1})]).partition("key6")[0]
    to_key = to_key.rpartition(last)[2]
    two_calls = render([call, Call(_OTHER_TOOL, call.arguments)])
    to_name, other, end = two_calls.rpartition(_OTHER_TOOL)
    choices = [_spaced(render([call]).rpartition(last)[2]), _spaced(to_key) + key]
    if other:  # several calls may end in another way than one does
        to_name, end = to_name.rpartition(last)[2] + other, end.rpartition(last)[2]
        choices = [_named(to_name, other), _spaced(end), *choices]
    if last == _TOOL and (brace := regex.match(r'[^"{]+(?=\{)', to_key)):
        # Before JSON, gpt-oss and Mistral do not write just what their templates do.
        choices = [one.replace(pattern(brace[0]), r"[^{]{0,99}", 1) for one in choices]
    start = "" if last == _TEXT else SPACE
    choices = [one.replace("key4", "(?P<closed>[^<>]{1,128}?)") for one in choices]  # as in </key>
    # The last choice never matches. It gives the pattern the groups that the others may lack.
    return regex.compile(f"{start}(?:{'|'.join(choices)}|(?!)(?P<name>)(?P<closed>))")


def _named(marker: str, name: str) -> str:
    """A pattern for a marker with a tool's name in it, once or more."""
    return _spaced(marker).replace(name, _NAME)


def _spaced(marker: str) -> str:
    """A pattern for a marker beside a value, which owns any white space but the template's."""
    first, last = marker.removesuffix(marker.lstrip()), marker.removeprefix(marker.rstrip())
    parts = map(pattern, _ID.split(marker))
    body = SPACE.join(part if n % 2 == 0 else f"(?:{part})?" for n, part in enumerate(parts))
    body = regex.sub(r"call\d{5}|(?<=\})\d+(?=\\s)", r"\\w+", body)  # a call's id or number
    return f"(?:{first})?{body}(?:{last})?"


def _literal(text: str, at: int, quote: str = "") -> tuple[Any, int]:
    """The value at `at`, and its end. It is JSON or Python, or has bare keys and its own quote."""
    token = regex.compile(_TOKEN.replace("QUOTE", regex.escape(quote) or "(?!)"))
    pieces: list[str] = []
    depth = 0
    while (depth or not pieces) and (found := token.match(text, at)):
        quoted = ast.literal_eval(found["python"]) if found["python"] else found["text"]
        at, piece = found.end(), found["json"] or json.dumps(quoted)
        depth += (piece in "[{") - (piece in "]}")
        pieces.append(_CONSTANTS.get(piece, piece))
    value = json.loads(" ".join(pieces), strict=False)
    json.dumps(value, allow_nan=False)  # raises for NaN and 1e999, which no client could read
    return value, at


def _typed(text: str, allowed: set[str]) -> Any:
    """A bare value: the number, list or the like that it spells, unless it should be a text."""
    with suppress(ValueError, SyntaxError, RecursionError):
        value, end = _literal(text, 0)
        spelled = _TYPES.get(type(value))
        if spelled and not text[end:].strip() and ("string" not in allowed or allowed & spelled):
            return value
    return text


@dataclass(frozen=True, slots=True)
class _Schema:
    """What a tool's JSON Schema says about one value. A client may have sent anything as that."""

    root: object
    given: list[Any]  # the schemas that the value may fit

    def of(self, key: str | None) -> "_Schema":
        """The schema of a property of this value, or with None, of its items."""
        path = ["items"] if key is None else ["properties", key]
        return _Schema(self.root, [_at(choice, path) for choice in self._choices()])

    def types(self) -> set[str]:
        types: set[str] = set()
        for choice in self._choices():
            types.update(map(str, _listed(choice, "type")), ["null"] * bool(choice.get("nullable")))
            for value in _listed(choice, "enum", "const"):
                types |= _TYPES.get(type(value), {"string"})
        return types

    def _choices(self) -> list[Json]:
        """The given schemas, and all that they combine or refer to."""
        found, left = {}, list(self.given)
        while left:
            if isinstance(one := left.pop(), dict) and id(one) not in found:
                found[id(one)] = one
                left += _listed(one, "anyOf", "oneOf", "allOf")
                left += [_at(self.root, str(ref).split("/")[1:]) for ref in _listed(one, "$ref")]
        return list(found.values())


def _listed(schema: Json, *keywords: str) -> list[Any]:
    return [value for keyword in keywords for value in as_list(schema.get(keyword, []))]


def _at(value: Any, path: Sequence[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
