"""Removing keys and passwords from source code with detect-secrets, lest a model repeat them."""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
from detect_secrets.filters import heuristic
from detect_secrets.settings import transient_settings

from tunesmith.data.formats.content import Code

_PRIVATE_KEY, _NOT_A_SECRET = "Private Key", "Public IP (ipv4)"
GUESSES = {"Secret Keyword", "Base64 High Entropy String", "Hex High Entropy String"}
_ALLOWED = re.compile(r"pragma: ?allowlist[ -]secret")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_UNQUOTED = re.compile(r".*(\.(sh|bash|zsh|env|conf|cfg|ini|properties|ya?ml)|Dockerfile)")
# Other ways to give a name a value, which the scanner knows only as `name = "value"`.
_ASSIGNMENTS = (
    r"""\b(\w+)\s*:\s*[\w.\[\]| ]{1,40}=\s*["'`]([^"'`]+)""",  # with a type
    r"""["']([A-Z_]+)["'],\s*["']([^"']+)["']\s*\)""",  # as a variable's default
    r"<(\w+)>([^<]+)</",
)
_BARE = r"\b([\w.-]+)\s*[:=]\s*([^\s\"'$(){}]+)\s*(?:#.*)?$"
_WINDOW = 1000  # characters of a line at once: some of its patterns take quadratic time
_SHORTEST_COPY = 8


@dataclass(frozen=True, slots=True)
class Scrubbed:
    text: str | None  # None if the whole file must go
    findings: list[str]  # where and what kind, never the secret itself


def scrub(code: Code) -> Scrubbed:
    """A source file without the lines that hold secrets. The scanner may name only part of one."""
    lines = _LINE.findall(code.text)
    found: dict[int, str] = {}
    values = set()
    with offline():
        for number, line in enumerate(lines, 1):
            for kind, value in secrets_in(line, code.path):
                if kind == _PRIVATE_KEY:
                    finding = f"the file is left out: line {number} opens a private key"
                    return Scrubbed(None, [finding])
                if number not in found or kind not in GUESSES:
                    found[number] = kind
                values.add(value)
    telling = [value for value in values if len(value) >= _SHORTEST_COPY and not value.isalpha()]
    for number, line in enumerate(lines, 1) if telling else ():
        if any(value in line for value in telling):
            found.setdefault(number, "a copy of one")
    kept = "".join(line for number, line in enumerate(lines, 1) if number not in found)
    return Scrubbed(
        kept,
        [f"line {n} is left out: it seems to hold a secret ({found[n]})" for n in sorted(found)],
    )


def offline() -> AbstractContextManager[object]:
    """The scanner's default settings, under which it tries no key against any service."""
    settings: AbstractContextManager[object] = transient_settings({})
    return settings


def secrets_in(line: str, path: str) -> list[tuple[str, str]]:
    """The kind and the value of each secret in a line of the file `path`. Call it `offline`."""
    if len(line := line.strip()) < _SHORTEST_COPY or _ALLOWED.search(line):
        return []
    starts = range(0, max(1, len(line) - _WINDOW // 2), _WINDOW // 2)
    parts = [line[start : start + _WINDOW] for start in starts]
    forms = [*_ASSIGNMENTS, *[_BARE] * bool(_UNQUOTED.fullmatch(path))]
    pairs = [pair for part in parts for form in forms for pair in re.findall(form, part)]
    texts = [(path, part) for part in parts] + [("a.py", f'{k} = "{v}"') for k, v in pairs]
    return sorted(
        (secret.type, secret.secret_value)
        for name, text in texts
        for plugin in _plugins()
        for secret in plugin.analyze_line(filename=name, line=text)
        if secret.type not in GUESSES or not _is_harmless(secret.secret_value)
    )


def _is_harmless(value: str) -> bool:
    checks = (
        heuristic.is_sequential_string,
        heuristic.is_templated_secret,
        heuristic.is_prefixed_with_dollar_sign,
    )
    return any(check(value) for check in checks)


@cache
def _plugins() -> list[Any]:
    kinds: dict[str, Any] = get_mapping_from_secret_type_to_class()
    return [kind() for name, kind in kinds.items() if name != _NOT_A_SECRET]
