"""The inverse of a chat template: a reply as its content, its reasoning and its tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import regex

from tunesmith.data.chat.calls import CallSyntax
from tunesmith.data.chat.markers import INLINE, SPACE, WELL_KNOWN, ReasoningMarkers, pattern, units
from tunesmith.data.formats.content import Call, Json
from tunesmith.data.tokenize.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Parsed:
    """What a reply says. Calls that are malformed or cut off stay in its content."""

    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    has_broken_call: bool = False
    call_text: str = ""  # the calls as they were written

    @property
    def said(self) -> str:
        """All but the reasoning, which is what a metric scores."""
        return self.content + self.call_text


class Deltas(NamedTuple):
    """The text that a piece of a reply adds."""

    content: str
    reasoning: str


@dataclass(frozen=True, slots=True)
class Parser:
    """Reads the replies of one chat template, by the markers that the template writes."""

    tokenizer: Tokenizer
    markers: ReasoningMarkers | None  # None if the template has no reasoning of its own
    syntax: CallSyntax | None  # None if it writes no calls
    turn_start: str  # between a question and its reply, whether or not that reasons
    beginning: str  # between the prompt and the content
    ending: str  # between the content and the stop token

    def parse(
        self, text: str, prompt_ids: Sequence[int] = (), tools: Sequence[Json] | None = None
    ) -> Parsed:
        """Parse a reply, which is without its stop token.

        `tools` give the types of arguments. If there are none, no text is a call, and if they
        are None, the calls of any tool are read.
        """
        return self.stream(prompt_ids, tools).whole(text)

    def parse_answer(self, text: str) -> Parsed:
        """Parse a row's right answer, whose reasoning its prompt may have opened."""
        return self._stream(_closed_in(text, self.all_markers), None).whole(text)

    def stream(
        self, prompt_ids: Sequence[int] = (), tools: Sequence[Json] | None = None
    ) -> "Stream":
        """Start to parse a reply that comes in pieces. The result is that of `parse`."""
        return self._stream(self._opened_in(self._begun(prompt_ids)), tools)

    def before_content(
        self, prompt_ids: Sequence[int], inline: bool = False
    ) -> list[ReasoningMarkers]:
        """The markers in which a reply may reason first: none if its content must start at once.

        That is so if the prompt has closed the reasoning or begun the content, or if the template
        has no reasoning. `inline` adds the tags that training gives to any template.
        """
        begun = self._begun(prompt_ids)
        if opened := self._opened_in(begun):
            return [opened]
        return [] if begun.strip() else [one for one in (self.markers, inline and INLINE) if one]

    def opening_in(self, prompt_ids: Sequence[int]) -> str:
        """The marker with which a prompt has opened its reply's reasoning, if it has."""
        begun = self._begun(prompt_ids)
        opened = self._opened_in(begun)
        return begun[begun.rindex(opened.opening.strip()) :] if opened else ""

    @property
    def all_markers(self) -> tuple[ReasoningMarkers, ...]:
        """The template's own markers, and the inline ones, which any model can be trained on."""
        return (self.markers, INLINE) if self.markers else (INLINE,)

    def _stream(self, opened: ReasoningMarkers | None, tools: Sequence[Json] | None) -> "Stream":
        syntax = self.syntax if tools or tools is None else None
        return Stream(self.all_markers, opened, syntax, tools or (), (self.beginning, self.ending))

    def _opened_in(self, text: str) -> ReasoningMarkers | None:
        """The markers of the reasoning that a text leaves open."""
        for markers in self.all_markers:
            _, opening, rest = text.rpartition(markers.opening.strip())
            if opening and not regex.search(pattern(markers.closing), rest):
                return markers
        return None

    def _begun(self, prompt_ids: Sequence[int]) -> str:
        """The text of a reply that its prompt has written already."""
        own = "".join(one.opening + one.closing + one.header for one in self.all_markers)
        others = {id_ for text, id_ in self.tokenizer.control.items() if text not in own}
        places = reversed(range(len(prompt_ids)))
        after = next((place + 1 for place in places if prompt_ids[place] in others), 0)
        text = self.tokenizer.decode(prompt_ids[after:])
        control = self.tokenizer.decode(prompt_ids[after - 1 : after])
        if control and control in self.turn_start:
            rest_of_start = self.turn_start.rpartition(control)[2]
            return text.lstrip().removeprefix(rest_of_start.strip())
        return text.rpartition(self.turn_start.strip())[2] if self.turn_start.strip() else text


def without_reasoning(text: str) -> str:
    """The content of a reply whose template is not known, such as a server's."""
    return Stream(WELL_KNOWN, _closed_in(text, WELL_KNOWN)).whole(text).content


def _closed_in(text: str, all_markers: Sequence[ReasoningMarkers]) -> ReasoningMarkers | None:
    """The markers of the reasoning that a text closes without having opened it."""
    for markers in all_markers:
        before, closing, _ = text.partition(markers.closing.strip())
        if closing and not (markers.header or markers.opening.strip() in before):
            return markers
    return None


class Stream:
    """One reply as it is parsed. Text is held back only while it could be a marker or a call."""

    def __init__(
        self,
        all_markers: tuple[ReasoningMarkers, ...],
        opened: ReasoningMarkers | None,
        syntax: CallSyntax | None = None,
        tools: Sequence[Json] = (),
        around_content: tuple[str, ...] = (),
    ) -> None:
        self._opened = opened  # the markers of the reasoning that goes on
        self._syntax, self._tools = syntax, tools
        self._expected = _expected(all_markers, syntax.opening if syntax else "", around_content)
        between = "".join(one.closing + one.header for one in all_markers if one.header)
        self._header_tags = tuple(unit for unit in units(between) if unit.startswith("<"))
        self._content, self._reasoning = _Text(), _Text()
        self._reasoning.part()  # which only ever follows a marker
        self._held: list[str] = []
        self._calls: list[Call] = []
        self._call_text = ""
        self._is_in_call = self._has_broken_call = False

    def add(self, piece: str) -> Deltas:
        """Take the next piece of the reply."""
        self._held.append(piece)
        if not self._is_in_call:
            self._advance(has_ended=False)
        return self._news()

    def finish(self) -> tuple[Deltas, Parsed]:
        """End the reply. Returns what was still held back, and the whole."""
        self._advance(has_ended=False)
        held = self._held[0].lstrip()
        if not self._is_in_call and held.startswith(self._header_tags):
            self._held = []  # the reply was cut off between two of its messages
        self._advance(has_ended=True)
        if not self._calls:
            self._content.keep_spaces()
        deltas = self._news()
        content, reasoning = "".join(self._content.pieces), "".join(self._reasoning.pieces)
        calls = tuple(self._calls)
        return deltas, Parsed(content, reasoning, calls, self._has_broken_call, self._call_text)

    def whole(self, text: str) -> Parsed:
        """Take all the rest of the reply, and end it."""
        self._held.append(text)
        return self.finish()[1]

    def _news(self) -> Deltas:
        return Deltas(self._content.news(), self._reasoning.news())

    def _advance(self, has_ended: bool) -> None:
        text, at = "".join(self._held), 0
        while found := self._next_marker(text, at, has_ended):
            kind, marker = found
            self._current.add(text[at : marker.start()])
            at = marker.start()
            if not self._counts(kind):
                continue
            if marker.partial or (kind == "call" and not has_ended):
                self._is_in_call = not marker.partial
                break
            if kind == "call":
                at = self._read_calls(text, marker)
            else:
                self._current.part()
                self._opened = kind if isinstance(kind, ReasoningMarkers) else None
                self._current.part()
                at = marker.end()
        else:
            self._current.add(text[at:])
            at = len(text)
        self._held = [text[at:]]

    @property
    def _current(self) -> "_Text":
        return self._reasoning if self._opened else self._content

    def _next_marker(
        self, text: str, at: int, has_ended: bool
    ) -> tuple[ReasoningMarkers | str, regex.Match[str]] | None:
        """The kind and place of the first marker that the text has, or may prove to end in."""
        found = [
            (kind, marker)
            for kind, expected in self._expected[self._opened]
            if self._counts(kind)
            and (marker := expected.search(text, at, partial=not has_ended))
            and marker[0]
        ]
        return min(found, key=lambda one: one[1].start(), default=None)

    def _counts(self, kind: ReasoningMarkers | str) -> bool:
        """Reasoning comes first or in a message of its own. Later text only speaks of its tag."""
        is_anywhere = kind != "skipping" if isinstance(kind, str) else bool(kind.header)
        return is_anywhere or not self._current.pieces

    def _read_calls(self, text: str, opening: regex.Match[str]) -> int:
        """Read the calls that begin at `opening`, and return where they end."""
        assert self._syntax
        try:
            calls, end = self._syntax.read(opening["name"], text, opening.end(), self._tools)
        except (ValueError, SyntaxError, RecursionError):
            self._content.add(text[opening.start() :])
            self._has_broken_call = True
            return len(text)
        self._calls += calls
        self._call_text += text[opening.start() : end]
        if not self._content.pieces:  # else white space parts the text before from the text after
            self._content.part()
        return end


@cache
def _expected(
    all_markers: tuple[ReasoningMarkers, ...], call: str, around_content: tuple[str, ...]
) -> dict[ReasoningMarkers | None, list[tuple[ReasoningMarkers | str, regex.Pattern[str]]]]:
    """The markers that count within each kind of reasoning, and within the content (None).

    Each has a kind: a call, a closing, a skipping (a closing of reasoning that was never opened),
    or for an opening, the markers that it belongs to.
    """
    in_content: list[tuple[ReasoningMarkers | str, str]] = []
    within: dict[ReasoningMarkers | None, list[tuple[ReasoningMarkers | str, str]]] = {}
    closings = list(map(pattern, around_content))
    for markers in all_markers:
        opening, closing = pattern(markers.opening), pattern(markers.closing)
        in_content.append((markers, opening))
        if markers.header:
            # Each part is a message. One on any other channel is content, and a call may name its
            # channel first.
            closing, *next_message = map(regex.escape, units(markers.closing))
            *first, last = map(regex.escape, units(markers.header))
            channel = regex.sub(r"\w+\Z", r"[\\w.]{1,32}+", SPACE.join(first))
            call = call and f"(?:{channel}{SPACE})?{call}"
            closings += [
                closing,
                SPACE.join(next_message),
                (channel and f"{channel}.{{0,32}}?") + last,
            ]
        in_content.append(("skipping", closing))
        # The reply may repeat an opening that its prompt has.
        within[markers] = [("closing", closing), (markers, opening)]
    within[None] = [*in_content, ("call", call), *(("closing", one) for one in closings)]
    return {
        state: [(kind, regex.compile(one)) for kind, one in expected if one]
        for state, expected in within.items()
    }


class _Text:
    """The content or the reasoning of a reply, without the white space around its markers."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._spaces: list[str] = []  # which a marker may yet follow
        self._follows_marker, self._told = False, 0

    def add(self, text: str) -> None:
        if self._follows_marker:
            text = text.lstrip("\n")
            self._follows_marker = not text
        if words := text.rstrip():
            self.keep_spaces()
            self.pieces.append(words)
        self._spaces.append(text[len(words) :])

    def part(self) -> None:
        """Note that a marker stands here."""
        self._spaces, self._follows_marker = [], True

    def keep_spaces(self) -> None:
        self.pieces += self._spaces
        self._spaces = []

    def news(self) -> str:
        """What has been added since the last call."""
        told, self._told = self._told, len(self.pieces)
        return "".join(self.pieces[told:])
