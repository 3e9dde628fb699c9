"""Reading an answer or a reply for what it says: a label, a number or JSON."""

import json
import re
import unicodedata
from contextlib import suppress
from typing import Any

_ARTICLES = {"a", "an", "the"}
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # each character counts as a word
_VOWEL_SIGNS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # which `\w` leaves out
_LETTERS = rf"(?:[^\W_{_UNSPACED}]|[{_VOWEL_SIGNS}]|(?<=\d)\.(?=\d))+"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:(?<!\S)-(?=\d))?{_LETTERS}(?:(?<=[a-z])[#+]++(?!\w))?")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_FENCED = re.compile(r"```\w*\s*(.*?)\s*```", re.DOTALL)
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


def with_digits(text: str) -> str:
    """The text with English numbers below a hundred as digits."""
    return _SPELLED.sub(lambda m: str(sum(_VALUES[w.lower()] for w in m.groups() if w)), text)


def as_label(text: str) -> str:
    """A short answer without what cannot change it: case, spacing, quotes and a full stop."""
    plain = " ".join(with_digits(text).casefold().split()).replace("\u2212", "-")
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
    words = set(words_of(with_digits(answer))) - set(words_of(with_digits(prompt)))
    return {word for word in words if len(word) > 3 or not (word.isascii() and word.isalpha())}


def ends_in_a_result(text: str) -> bool:
    """Whether an answer is a number, or ends with one that it marks as its result."""
    return bool(_ENDS_IN_A_RESULT.search(text[-200:]))


def as_structure(text: str) -> dict[str, Any] | list[Any] | None:
    """The JSON object or list that a reply is, in a code fence or not. None for other text."""
    text = text.strip()
    fenced = _FENCED.fullmatch(text)
    with suppress(ValueError, RecursionError):
        value = json.loads(fenced[1] if fenced else text)
        return value if isinstance(value, dict | list) else None
    return None
