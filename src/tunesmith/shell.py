"""Quoting for the commands that messages suggest, so that they can be pasted as they are."""

import os
import re
import shlex
import sys
from collections.abc import Iterable


def quote(word: str) -> str:
    """`word` as one printable argument for this system's shell."""
    return _for_windows(word) if sys.platform == "win32" else _for_posix(word)


def join(words: Iterable[str]) -> str:
    """A command line from its words."""
    return " ".join(map(quote, words))


def as_flag(name: str) -> str:
    """An option's name as it is typed on the command line."""
    return f"--{name.replace('_', '-')}"


def _for_posix(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"\\'")
    return "$'" + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in os.fsencode(word)) + "'"


def _for_windows(word: str) -> str:
    """Quoted for both cmd and PowerShell where one spelling suits both, and else for PowerShell."""
    if re.fullmatch(r"[\w./:\\-]+", word):
        return word
    if not word.isprintable():
        return '"' + "".join(map(_escaped_for_powershell, word)) + '"'
    if not re.search(r'["\u201c-\u201e$`%!]|\\$', word):
        return f'"{word}"'
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'"  # all five end a string


def _escaped_for_powershell(character: str) -> str:
    if character.isprintable():
        return re.sub('["\u201c-\u201e$`]', r"`\g<0>", character)
    code = ord(character)
    return f"$([char]{code})" if code < 2**16 else f"$([char]::ConvertFromUtf32({code}))"
