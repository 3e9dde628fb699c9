"""Markers: the text that a chat template writes around reasoning, content and tool calls."""

import os
from dataclasses import dataclass
from typing import Self

import regex

SPACE = r"\s{0,32}"  # bounded, so that a stream never holds much back

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_UNIT = regex.compile(rf"{_TAG}|\w+|\S")
_LAST_TAG = regex.compile(rf"(?:{_TAG})\s*\Z")


@dataclass(frozen=True, slots=True)
class ReasoningMarkers:
    """What stands around the reasoning. The default is how any template can take it: inline."""

    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"
    header: str = ""  # of the content, where each part of a reply is a message, as in gpt-oss

    @classmethod
    def between(cls, prompt: str, before: str, after: str, plain: str) -> Self:
        """The markers in what follows a question.

        That is the `prompt` of an answer, the text `before` and `after` its reasoning, and the
        text before the content of a `plain` answer.
        """
        opening = before.removeprefix(prompt)
        only_in_prompt = prompt.removeprefix(before) if prompt.startswith(before) else ""
        if units(only_in_prompt)[:1] not in ([], units(after)[:1]):  # and it is not the closing
            opening = only_in_prompt
        elif not (opening.strip() and before.startswith(prompt)):  # the prompt opens the reasoning
            opened = _LAST_TAG.search(before)
            opening = opened[0] if opened else cls().opening
        header = plain.removeprefix(prompt)
        if header.strip() and (closing := after.removesuffix(header)) != after and closing.strip():
            return cls(opening, closing, header)
        return cls(opening, after)

    @property
    def is_inline(self) -> bool:
        return self.opening.strip() == INLINE.opening.strip()

    def is_named_in(self, source: str) -> bool:
        return self.opening.strip() in source or self.closing.strip() in source


INLINE = ReasoningMarkers()
# For the templates that only open or strip reasoning: DeepSeek-R1's, Gemma 4's and Magistral's.
WELL_KNOWN = (
    INLINE,
    ReasoningMarkers("<|channel>thought\n", "\n<channel|>"),
    ReasoningMarkers("[THINK]", "[/THINK]"),
)


def units(marker: str) -> list[str]:
    """A marker's tags, words and punctuation, without the white space between them."""
    return list(_UNIT.findall(marker))


def pattern(marker: str) -> str:
    """A regular expression for a marker, however a model spaces it."""
    return SPACE.join(map(regex.escape, units(marker)))


def common_start(first: str, second: str) -> str:
    """The longest text that both begin with."""
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are no paths)
