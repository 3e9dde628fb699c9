"""Reading an answer or a reply for what it says: a label, a number, JSON or tool calls."""

import json
import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import ANSWER, CALL
from tunesmith.data.formats.content import BrokenRowError

_ARTICLES = {"a", "an", "the"}
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # each character counts as a word
_VOWEL_SIGNS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # which `\w` leaves out
_LETTERS = rf"(?:[^\W_{_UNSPACED}]|[{_VOWEL_SIGNS}]|(?<=\d)\.(?=\d))+"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?<!\S)-(?=\d))?{_LETTERS}(?:(?<=[a-z])[#+]++(?!\w))?")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_REASONING = re.compile(r"\A.*</think>", re.DOTALL)
_FENCED = re.compile(r"```\w*\s*(.*?)\s*```", re.DOTALL)
_MARK = re.compile(r"\w+|\S")
_QUOTED = re.compile(r"""(["'`]+)(.+)\1""")
_ENDS_IN_A_RESULT = re.compile(
    r"(?:\A|####|\\boxed\{|answer(?: is|:)|=)[\s$*]*-?[\d,.]*\d[\s}$*%.]*\Z", re.IGNORECASE
)
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: n for n, word in enumerate(_UNITS.split())}
_VALUES |= {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_COMPOUND = f"({_TENS.replace(' ', '|')})[- ]({'|'.join(_UNITS.split()[1:10])})"
_SPELLED = re.compile(rf"\b(?:{_COMPOUND}|({'|'.join(_VALUES)}))\b", re.IGNORECASE | re.ASCII)
_NEGATIONS = {"not", "no", "non", "never", "t"}  # the last is what is left of "isn't"


def words_of(text: str, articles: bool = False) -> list[str]:
    """A text's words, without case, punctuation or thousands separators. C# and -40 stay whole."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    words = _WORD.findall(_THOUSANDS.sub("", text))
    return [word for word in words if articles or word not in _ARTICLES] or words


def holds(text: str, answer: str) -> bool:
    """Whether a text contains the answer as whole words, so that 1871 is not found in 18710."""
    ends_in_article = not _ARTICLES.isdisjoint(words_of(answer, True)[-1:])  # as in vitamin A
    wanted, found = (" ".join(words_of(words, ends_in_article)) for words in (answer, text))
    return bool(wanted) and f" {wanted} " in f" {found} "


def final_part(text: str) -> str:
    """A reply without its reasoning."""
    return _REASONING.sub("", text).strip()


def with_digits(text: str) -> str:
    """The text with English numbers below a hundred as digits."""
    return _SPELLED.sub(lambda m: str(sum(_VALUES[w.lower()] for w in m.groups() if w)), text)


def as_label(text: str) -> str:
    """A short answer without what cannot change it: case, spacing, quotes and a full stop."""
    plain = " ".join(with_digits(final_part(text)).casefold().split()).replace("\u2212", "-")
    quoted = _QUOTED.fullmatch(plain.removesuffix("."))
    return (quoted[2] if quoted else plain).removesuffix(".") or plain


def states(reply: str, answer: str) -> bool:
    """Whether a reply has the answer as whole words, and not just after a negation."""
    answer, reply = with_digits(answer), with_digits(reply)
    keeps_articles = words_of(answer, True)[-1:] != words_of(answer)[-1:]  # as in vitamin A
    wanted, found = (words_of(text, keeps_articles) for text in (answer, reply))
    # "No, Paris" denies nothing, and its comma is gone from `found`.
    denied = re.search(r"\b(?:not|no|non|never|\w+n['\u2019]t)[\s_-]", reply, re.IGNORECASE)
    return bool(wanted) and any(
        found[at : at + len(wanted)] == wanted
        and not (denied and at and found[at - 1] in _NEGATIONS)
        for at in range(len(found))
    )


def new_terms(prompt: str, answer: str) -> set[str]:
    """The answer's numbers and longer words that the prompt lacks, which a model has to know."""
    words = set(words_of(with_digits(final_part(answer)))) - set(words_of(with_digits(prompt)))
    return {word for word in words if len(word) > 3 or not (word.isascii() and word.isalpha())}


def ends_in_a_result(text: str) -> bool:
    """Whether an answer is a number, or ends with one that it marks as its result."""
    return bool(_ENDS_IN_A_RESULT.search(final_part(text)[-200:]))


def as_structure(text: str) -> dict[str, Any] | list[Any] | None:
    """The JSON object or list that a reply is, in a code fence or not. None for other text."""
    text = final_part(text)
    fenced = _FENCED.fullmatch(text)
    with suppress(ValueError, RecursionError):
        value = json.loads(fenced[1] if fenced else text)
        return value if isinstance(value, dict | list) else None
    return None


class ToolCall(NamedTuple):
    """A call in a reply. Its arguments are JSON values, or the template's own text for them."""

    name: str
    arguments: list[Any] | str


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """How a chat template writes a tool call, found by rendering one."""

    opening: re.Pattern[str]  # up to and including the tool's name
    has_json_arguments: bool
    marks: str  # what stands before the name, without its spaces

    @classmethod
    def of(cls, chat: ChatFormat) -> "CallSyntax | None":
        """The template's syntax, or None if it cannot write a call."""
        try:
            call, plain = chat._trained_text(CALL), chat._trained_text(ANSWER)
        except BrokenRowError:
            return None
        before, _, after = call.partition(CALL.calls[0].name)
        marks = _MARK.findall(before.removeprefix(common_start(before, plain)))
        name = r"([\w.-]+)"
        if not marks and (addressee := _MARK.findall(plain[len(before) :])):
            # Every answer names whom it is to, as `to=user`, and a call names the tool there.
            marks, name = _MARK.findall(before), rf"(?!{re.escape(addressee[0])}\b){name}"
        opening = re.compile(r"\s*".join([*map(re.escape, marks), name]))
        is_json = '{"key4":"Value5"}' in "".join(after.split())
        return cls(opening, is_json, "".join(marks)) if marks else None

    def calls_in(self, text: str) -> list[ToolCall]:
        """The calls in an answer or a reply, in order."""
        _, *parts = self.opening.split(final_part(text))
        return [
            ToolCall(name, _objects_in(rest) if self.has_json_arguments else " ".join(rest.split()))
            for name, rest in zip(parts[::2], parts[1::2], strict=True)
        ]


def common_start(first: str, second: str) -> str:
    """The longest text that both begin with."""
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are no paths)


def _objects_in(text: str) -> list[Any]:
    """The JSON objects in a text, up to the first that is broken."""
    found, end, decoder = [], 0, json.JSONDecoder()
    with suppress(ValueError, RecursionError):
        while True:
            value, end = decoder.raw_decode(text, text.index("{", end))
            found.append(value)
    return found
