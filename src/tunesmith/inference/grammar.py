"""Constrained decoding: the grammars that a reply can be kept to."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from tunesmith.config import schemas
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.markers import ReasoningMarkers, pattern
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.errors import ConfigError, ModelError, gist

_MARKER_ROOM = 200  # characters
_LONGEST_SCHEMA = 2**20  # characters
# Forcing would encode a fixed text anew, and so turn "</s>" in an enum into the control token.
# Some models write a space before an answer, or a blank line after their reasoning.
_LARK = r"""%llguidance {"no_forcing": true}
start: /[ \n]{1,2}/? value
value: %json """
_LAYOUT = {
    # One space, or one line break and its indent: any usual layout, and no endless white space.
    "whitespace_pattern": r" |\r?\n( {0,40}|\t{0,10})",
    "json_allow_general_unicode_escapes": True,  # as `json.dumps` writes them
}
# What to do about a refusal that has these words.
_REMEDIES = {
    "oneOf": "Use anyOf in its place.",
    "uniqueItems": "Leave that keyword out. In pydantic, use a list in place of a set.",
    **dict.fromkeys(("Resource", "Pointer"), "Keep what each $ref names in the schema's $defs."),
    "": "Correct that part, or leave it out.",
}


class Constraint(Protocol):
    """One reply's progress through a grammar."""

    probability: float | None  # of the reply among those allowed, if the grammar keeps count
    is_stuck: bool  # the grammar cannot go on, so the stop token that it allows only cuts the reply

    def allowed(self, wanted: int | None = None) -> NDArray[np.bool_] | None:
        """Whether each token may come next, or None if all may. Those past its end may not.

        `wanted` is the token that will be taken if it is allowed, in which case None will do.
        """

    def accept(self, token: int, probability: float) -> str | None:
        """Take a token, whose `probability` among the allowed ones is 1 unless count is kept.

        Returns the whole reply once there is nothing left to choose, and None until then.
        """


class Grammar(Protocol):
    """The replies that are allowed. One grammar serves any number of requests."""

    def start(self) -> Constraint:
        """The constraint for one new reply."""


class _Grammar(NamedTuple):
    start: Callable[[], Constraint]


@dataclass(frozen=True, slots=True)
class Choices:
    """A few texts, such as a classifier's labels, each with its tokens up to a stop token."""

    tokens: Mapping[str, Sequence[int]]

    @property
    def longest(self) -> int:
        return max(map(len, self.tokens.values()))

    def start(self) -> "_Choosing":
        return _Choosing(dict(self.tokens))


@dataclass(slots=True)
class _Choosing:
    left: dict[str, Sequence[int]]
    probability: float | None = 1.0
    is_stuck: bool = False

    def allowed(self, wanted: int | None = None) -> NDArray[np.bool_]:
        return np.bincount([ids[0] for ids in self.left.values()]) > 0

    def accept(self, token: int, probability: float) -> str | None:
        assert self.probability is not None
        self.probability *= probability
        self.left = {text: ids[1:] for text, ids in self.left.items() if ids[0] == token}
        is_decided = len(self.left) == 1 or not all(map(len, self.left.values()))
        return next(iter(self.left)) if is_decided else None


def after_reasoning(
    content: Grammar, chat: ChatFormat, prompt_ids: Sequence[int], inline: bool = False
) -> Grammar:
    """`content`, after any reasoning that the prompt has opened or leaves the model free to open.

    With `inline`, it may also stand in the tags that training gives to any template.
    """
    if not (choices := chat.parser.before_content(prompt_ids, inline)):
        return content
    if chat.parser.opening_in(prompt_ids):
        closing = _Closing.of(choices[0], chat.tokenizer)
        return _Grammar(partial(_Reasoning, content, chat, {}, closing))
    first: _Markers = {None: choices[0].header}
    for markers in choices:
        # White space after an opening is left free, since it may merge with what follows.
        opening = " " * chat.spaces_answers + markers.opening.rstrip().lstrip(" ")
        if opening.strip() not in map(str.strip, first.values()):
            first[_Closing.of(markers, chat.tokenizer)] = opening
    return _Grammar(partial(_Reasoning, content, chat, first, None))


class _Closing(NamedTuple):
    """The marker that ends the reasoning."""

    trigger: str  # the model chooses to write this much
    rest: str  # and must then go on with this

    @classmethod
    def of(cls, markers: ReasoningMarkers, tokenizer: Tokenizer) -> "_Closing":
        ids = tokenizer.encode(markers.closing + markers.header, continuing=True)
        ends = (n + 1 for n, id_ in enumerate(ids) if id_ in tokenizer.control.values())
        trigger = tokenizer.decode(ids[: next(ends, None)]).strip()
        return cls(trigger, tokenizer.decode(ids).partition(trigger)[2])


# The texts of which one must come next, each by the end of the reasoning that it opens, if any.
_Markers = dict[_Closing | None, str]


class _Reasoning:
    """Lets a reply reason freely but not stop, and holds it to the markers and to its content.

    It goes by text, as the parser does, since a marker can be spelled with various tokens.
    """

    def __init__(
        self, content: Grammar, chat: ChatFormat, first: _Markers, closing: _Closing | None
    ) -> None:
        """`closing` ends the reasoning that the prompt has opened, if it has."""
        self._chat, self._content = chat, content.start()
        self.probability, self.is_stuck = self._content.probability, False
        self._tokenizer, self._text = chat.tokenizer, ""
        self._detokenizer = self._tokenizer.detokenizer()
        self._markers, self._closing = first, closing
        self._leads: dict[int, _Markers] = {}  # what each token would leave of the markers

    def allowed(self, wanted: int | None = None) -> NDArray[np.bool_] | None:
        self._leads = {}
        if not (self._markers or self._closing):
            return self._content.allowed(wanted)
        allowed = np.full(self._tokenizer.rows, bool(self._closing))
        allowed[[id_ for id_ in self._chat.stop_ids if id_ < len(allowed)]] = False
        if "" in self._markers.values() and (own := self._content.allowed()) is not None:
            allowed[: len(own)] = own[: len(allowed)]
        for closing, marker in self._markers.items():
            for id_, piece in _first_tokens(marker, self._tokenizer).items():
                if piece.isspace() or not allowed[id_]:  # else it begins a label, such as "<5"
                    self._leads.setdefault(id_, {})[closing] = marker.removeprefix(piece)
        allowed[list(self._leads)] = True
        if not allowed.any():  # the tokenizer has no whole characters to spell the marker with
            self.is_stuck, allowed[self._tokenizer.end_id] = True, True
        return allowed

    def accept(self, token: int, probability: float) -> str | None:
        if self.is_stuck:
            return None
        left = self._leads.get(token, {})
        self._markers = left if all(left.values()) else {}
        if not (left or self._closing):
            decided = self._content.accept(token, probability)
            self.probability, self.is_stuck = self._content.probability, self._content.is_stuck
            return decided and self._text + decided
        self._text += (piece := self._detokenizer.step(token))
        recent = self._text[-len(piece) - _MARKER_ROOM :]
        if not self._closing:
            self._closing = next((closing for closing in left if not left[closing]), None)
        elif found := re.search(pattern(self._closing.trigger), recent):
            past, rest = recent[found.end() :], self._closing.rest  # the token may run on
            self.is_stuck = not (rest.startswith(past) or past.isspace())
            rest = rest.removeprefix(past)
            self._closing, self._markers = None, {None: rest} if rest else {}
        return None


@lru_cache(maxsize=256)
def _first_tokens(marker: str, tokenizer: Tokenizer) -> dict[int, str]:
    """The tokens that a marker begins with, and their texts. That depends on what follows it."""
    encoded = (tokenizer.encode(marker + more, continuing=True) for more in ("", "a", "\n"))
    ids = {id_ for own in encoded for id_ in own[:1]}
    pieces = {id_: tokenizer.detokenizer().step(id_) for id_ in ids}
    return {id_: piece for id_, piece in pieces.items() if piece and marker.startswith(piece)}


def for_schema(
    schema: Mapping[str, Any], chat: ChatFormat, prompt_ids: Sequence[int], inline: bool = False
) -> Grammar:
    """Any reasoning, JSON that is valid by `schema`, and a stop token. Cheap after a first call.

    Raises a ConfigError for a schema that cannot be enforced. No `$ref` is ever fetched.
    """
    stops = [id_ for id_ in chat.stop_ids if id_ < chat.tokenizer.rows]
    vocabulary = _vocabulary(chat.tokenizer, frozenset(chat.tokenizer.control.values()))
    try:
        text = json.dumps(schema, allow_nan=False)
        if len(text) > _LONGEST_SCHEMA:
            raise ValueError(f"it has over {_LONGEST_SCHEMA:,} characters")
        content = _Grammar(partial(_Matching, _compiled(text, vocabulary).deep_copy, stops))
    except (TypeError, ValueError, RecursionError) as error:
        reason = gist(error)[:300]
        remedy = next(remedy for words, remedy in _REMEDIES.items() if words in reason)
        raise ConfigError(f"The schema cannot be enforced: {reason}.", remedy) from None
    return after_reasoning(content, chat, prompt_ids, inline)


def token_bytes(tokenizer: Tokenizer) -> Callable[[int], bytes]:
    """A function that gives a token's own bytes, which may be only part of a character."""
    try:
        vocabulary = _vocabulary(tokenizer, frozenset(tokenizer.control.values()))
    except ModelError:  # its tokens are made of characters, and not of bytes
        return lambda id_: tokenizer.detokenizer().step(id_).encode()
    return lambda id_: vocabulary.decode_bytes([id_])


@lru_cache(maxsize=8)
def _vocabulary(tokenizer: Tokenizer, control: frozenset[int]) -> LLTokenizer:
    """The bytes of each token, for llguidance, which keeps special tokens out of any text."""
    spec = json.loads(tokenizer.to_json())
    for token in spec["added_tokens"]:
        token["special"] = token["id"] in control
    try:
        return LLTokenizer(json.dumps(spec), tokenizer.rows, tokenizer.end_id)
    except ValueError as error:
        raise ModelError(
            f"A schema cannot be enforced with this model's tokenizer: {gist(error)[:100]}.",
            "Leave the schema out, or use a model whose tokenizer can spell any byte.",
        ) from None


@lru_cache(maxsize=32)
def _compiled(text: str, vocabulary: LLTokenizer) -> LLMatcher:
    schemas.check(given := json.loads(text))
    schema = {**given, "x-guidance": _LAYOUT}
    _matcher(schema, vocabulary)  # as written, since closing can hide an overlap within a oneOf
    _close_objects(schema)
    return _matcher(schema, vocabulary)


def _matcher(schema: dict[str, Any], vocabulary: LLTokenizer) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, _LARK + json.dumps(schema), log_level=0, limits=limits)
    if matcher.is_error():
        raise ValueError(matcher.get_error().rpartition("JSON schema: ")[2].split(". Enable")[0])
    return matcher


def _close_objects(schema: dict[str, Any]) -> None:
    """Keep each object to the properties that it lists, unless it says that it takes others.

    JSON Schema allows others by default, and a small model then invents keys without end.
    """
    parts = [part for _, part in schemas.parts(schema)]
    for part in parts:
        if "allOf" in part or len(part.keys() & {"properties", "$ref", "anyOf", "oneOf"}) > 1:
            return  # where schemas are combined, closing one would change what the others mean
    for part in parts:
        listed = part.get("properties")
        is_whole = listed and all(name in listed for name in part.get("required", ()))
        if is_whole and "minProperties" not in part:
            part.setdefault("additionalProperties", False)


@dataclass
class _Matching:
    copy_matcher: Callable[[], LLMatcher]  # of the one that all replies share
    stops: list[int]
    probability: float | None = None
    is_stuck: bool = False

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Copied on first use, so that a reply holds none while it waits in a queue."""
        return self.copy_matcher()

    def allowed(self, wanted: int | None = None) -> NDArray[np.bool_] | None:
        asked = [] if wanted is None or wanted in self.stops else [wanted]
        if asked and self._matcher.validate_tokens(asked):
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, bitorder="little").view(bool)
        self.is_stuck = self._matcher.is_error()  # as when it passes a limit on its work
        allowed[self.stops] = self.is_stuck or self._matcher.is_accepting()
        return allowed

    def accept(self, token: int, probability: float) -> None:
        if token not in self.stops:
            self._matcher.consume_token(token)
