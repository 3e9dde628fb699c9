"""Finding keys and passwords in documents and chats, which are mostly prose.

The scanner in `secrets` is slow, and takes many ordinary sentences for secrets. So a cheap search
picks the few places that are worth showing to it, and only its surer findings are kept.
"""

import re
import string
from collections.abc import Iterator
from typing import NamedTuple

REMOVED = "[removed]"

_RUN = 20  # characters of a token, at the least
_REACH = 300  # characters on each side of a place, within its line
_TOKEN_BYTES = (string.ascii_letters + string.digits + "_-").encode()
_AS_RUNS = bytes(ord("a") if byte in _TOKEN_BYTES else ord(" ") for byte in range(256))
_LONG_RUN = re.compile(b"a" * _RUN + b"a*")
_DIGIT = re.compile(r"\d")
# Each starts with fixed text, which `re` finds far faster than any of several alternatives.
_ASSIGNED = rb"""\w{0,30}["'\]]{0,2}(?: {0,4}[:=]|>[^<\s]{6}|["'], ?["'])"""
_PLACES = [
    *(re.compile(word + _ASSIGNED) for word in (b"pass", b"pwd", b"secret", b"key", b"token")),
    re.compile(rb"://[^\s/:@]{1,100}:[^\s/@]{1,200}@"),
]
_KEY_BLOCK = re.compile(
    r"(?:-----BEGIN[ A-Z0-9]{0,20} PRIVATE KEY[ A-Z]{0,6}-----(?:\s+[\w-]+: .{0,80}){0,3}|\A)"
    r"(?:(?:\s|\\n)*+[A-Za-z0-9+/=]{40,}+)++"
    r"(?:(?:(?:\s|\\n)*+[A-Za-z0-9+/=]++){0,2}(?:\s|\\n)*+-----END[ A-Z0-9]{0,40}-----)?"
)
# Tokens that the scanner does not know.
_TOKENS = re.compile(r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|AIza[\w-]{35}|github_pat_\w{40,})")
_PLACEHOLDER = re.compile(
    r"your|example|x{4}|\*{3}|\.{3}|[<{$%]\w|\w[(\[]|changeme|placeholder|redacted|removed|_here"
    r"|^(my_?|new_?)?(pass(word|wd)?|secret|key|api_?key|token|string)$",
    re.IGNORECASE,
)
_NAMES_A_KEY = re.compile(r"(key|token|secret|auth\w*)\W{1,6}\Z", re.IGNORECASE)
_WORD = re.compile(r"""[^\s"'`<>]+""")


class Leak(NamedTuple):
    start: int
    end: int
    kind: str


def find_leaks(text: str) -> list[Leak]:
    """Where a text seems to hold a secret, in order."""
    leaks = []
    if "PRIVATE KEY" in text:
        blocks = (found for found in _KEY_BLOCK.finditer(text) if "PRIVATE KEY" in found[0])
        leaks += [Leak(*found.span(), "Private Key") for found in blocks]
    if not (windows := list(_windows(text))):
        return leaks
    from tunesmith.data.code import secrets  # its scanner takes a while to import

    with secrets.offline():
        for start, end in windows:
            line = text[start:end]
            found = [("API Token", token) for token in _TOKENS.findall(line)]
            for kind, value in found + secrets.secrets_in(line, "document.ini"):
                if _is_convincing(kind, value, line, kind in secrets.GUESSES):
                    leaks += [Leak(start + a, start + b, kind) for a, b in _spans(value, line)]
    return sorted(leaks)


def without_leaks(text: str, leaks: list[Leak]) -> str:
    """The text with each secret replaced by a mark, and any copy of one too."""
    kept, position = [], 0
    for start, end, _ in leaks:
        if start >= position:
            kept += [text[position:start], REMOVED]
        position = max(position, end)
    values = {text[start:end] for start, end, _ in leaks}
    telling = {value for value in values if len(value) >= 8 and not value.isalpha()}

    def unless_a_copy(word: re.Match[str]) -> str:
        parts = {word[0], word[0].strip(".,;:()"), word[0].partition("=")[2]}
        return REMOVED if parts & telling else word[0]

    return _WORD.sub(unless_a_copy, "".join([*kept, text[position:]]))


def _windows(text: str) -> Iterator[tuple[int, int]]:
    """The stretches around each long token, and around each value given to a name like `key`."""
    plain = text.encode("ascii", "replace").lower()  # a byte for each character
    runs = _LONG_RUN.finditer(plain.translate(_AS_RUNS))
    places = [run.start() for run in runs if _is_token(text[run.start() : run.end()])]
    if b":" in plain or b"=" in plain or b"<" in plain or b"(" in plain:
        places += [found.start() for pattern in _PLACES for found in pattern.finditer(plain)]
    covered = 0
    for place in sorted(places):
        if place >= covered:
            start = max(place - _REACH, 0)
            start = max(start, text.rfind("\n", start, place) + 1)
            end = text.find("\n", place, place + 2 * _REACH)
            yield start, place + 2 * _REACH if end < 0 else end
            covered = place + _REACH if end < 0 else end


def _is_token(run: str) -> bool:
    """Whether a long run of characters could be a token, rather than a slug or a ruled line."""
    longest = max(run.replace("_", "-").split("-"), key=len)
    return len(longest) >= 12 and (bool(_DIGIT.search(run)) or run.startswith(("hf_", "gh", "A")))


def _is_convincing(kind: str, value: str, line: str, is_guess: bool) -> bool:
    if kind == "Private Key" or _PLACEHOLDER.search(value):
        return False
    if not is_guess:
        return not kind.startswith("Artifactory") or bool(_DIGIT.search(value))
    before = line.partition(value)[0]
    if "Entropy" in kind:  # or any checksum would count
        return len(value) >= _RUN and bool(_NAMES_A_KEY.search(before[-40:]))
    is_code = before.replace(" ", "").endswith(('="', "='"))
    is_odd = bool(_DIGIT.search(value) or re.search(r"\w[!@#^&*+/]\w", value)) and " " not in value
    return len(value) >= 6 and (is_code or is_odd)


def _spans(value: str, line: str) -> Iterator[tuple[int, int]]:
    """Where a value stands in its line. The scanner may name only the start of a token."""
    for found in re.finditer(rf"(?<![A-Za-z0-9]){re.escape(value)}[\w./+=-]*(?<!\.)", line):
        yield found.span()
