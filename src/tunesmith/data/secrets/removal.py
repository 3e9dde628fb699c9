"""Taking secrets out of whatever is read, before it is tokenised, stored, shown or sent."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tunesmith.config import DataOptions, Options
from tunesmith.data.formats.content import Code
from tunesmith.data.readers.json_files import parsed
from tunesmith.data.readers.records import Notice, Passage, Records
from tunesmith.data.secrets.scanner import PRIVATE_KEY, Secret, find_secrets

log = logging.getLogger(__name__)

Chosen = TypeVar("Chosen", bound=Options)

REMOVED = "[removed]"

_KEEP = "--keep-secrets keeps it"
_MOST_ROWS = 20  # that are listed for one file
_IMAGE_FIELDS = ("image", "images", "image_url")  # an image's URL may need its signature
_ALLOWED = re.compile(r"pragma: ?allowlist[ -]secret")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


def without_secrets(value: Any) -> tuple[Any, str]:
    """A row, a passage or a text with a mark in place of each secret, and the secrets' kinds.

    A copy of a secret goes too, wherever it stands in the row.
    """
    if isinstance(value, Passage):
        text, kinds = without_secrets(value.text)
        return replace(value, text=text), kinds
    whole = "\n\0".join(_texts(value))  # one search for the whole row, as most rows have none
    if not (found := find_secrets(whole)):
        return value, ""
    copies = _copies(whole, found)

    def masked(field: object, text: str) -> str:
        labelled, pieces, position = _labelled(field, text), [], 0
        offset = len(labelled) - len(text) - 1
        for secret in find_secrets(labelled):
            if secret.start >= offset:
                pieces.append(text[position : secret.start - offset])
                position = secret.end - offset
        kept = copies.sub(REMOVED, REMOVED.join([*pieces, text[position:]]))
        return text if kept == text else kept  # a number keeps its type

    return _rewritten(value, masked), ", ".join(dict.fromkeys(secret.kind for secret in found))


def without_secret_lines(code: Code) -> tuple[str, list[str]]:
    """A source file without the lines that hold secrets, and a notice for each such line.

    Code gets no mark, since a model would learn to write it. A private key's file is left out.
    """
    if not (found := find_secrets(code.text)):
        return code.text, []
    copies, kept, notices = _copies(code.text, found), [], []
    for number, line in enumerate(_LINE.finditer(code.text), 1):
        kind = None
        while found and found[0].start < line.end():
            kind = found.pop(0).kind
        if _ALLOWED.search(line[0]) or not (kind or copies.search(line[0])):
            kept.append(line[0])
        elif kind == PRIVATE_KEY:
            return "", [f"the file is left out: line {number} opens a private key. {_KEEP}"]
        else:
            kind = kind or "a copy of one"
            notices.append(f"line {number} is left out: it holds a secret ({kind}). {_KEEP}")
    return "".join(kept), notices


def scrubbed(records: Records, name: str, options: DataOptions) -> Records:
    """The records of the file `name` without their secrets, which are reported at the end."""
    found = []
    for record in records:
        if not (isinstance(record, Notice) or options.keep_secrets):
            value, kinds = without_secrets(parsed(record.value))
            found += [(record.row, kinds)] if kinds else []
            record = record._replace(value=value)
        yield record
    for line in described(name, found):
        log.warning(line)


def with_safe_system(options: Chosen) -> Chosen:
    """The options without any secret in their system prompt, which a run stores and exports."""
    system, kinds = without_secrets(options["system"])
    if options["keep_secrets"] or not kinds:
        return options
    log.warning(f"--system: a secret is replaced by {REMOVED} ({kinds}). {_KEEP}.")
    return options.replace(system=system)


def described(name: str, found: Sequence[tuple[int, str]]) -> list[str]:
    """The warning, if any, about the rows of a file and the kinds of secret removed from each."""
    # The passages of a long document are all its row 1.
    found = list(dict.fromkeys((row, kinds) for row, kinds in found))
    lines = [f"\n  {name}, row {row}: {kinds}" for row, kinds in found[:_MOST_ROWS]]
    if len(found) > _MOST_ROWS:
        lines.append(f"\n  and {len(found) - _MOST_ROWS:,} more")
    heading = f"{name}: secrets are replaced by {REMOVED}. --keep-secrets keeps them."
    return [heading + "".join(lines)] if found else []


def _copies(text: str, found: list[Secret]) -> re.Pattern[str]:
    """A pattern for the secrets themselves, except those that could be ordinary words."""
    values = {text[secret.start : secret.end] for secret in found}
    telling = sorted((v for v in values if len(v) >= 8 and not v.isalpha()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, telling)) or r"(?!)")


def _labelled(field: object, text: str) -> str:
    """A text after the name of its field, since a name such as `api_key` gives a secret away."""
    return f'{field}: "{text}"'


def _texts(value: object, field: object = "") -> Iterator[str]:
    """Each text in a row, after the name of its field. Images are not searched."""
    if isinstance(value, str):
        if not value.startswith("data:image/"):
            yield _labelled(field, value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key not in _IMAGE_FIELDS:
                yield from _texts(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, field)


def _rewritten(value: object, rewrite: Callable[[object, str], str], field: object = "") -> object:
    if isinstance(value, str):
        return rewrite(field, value)
    if isinstance(value, Mapping):
        return {
            rewrite("", key): item if key in _IMAGE_FIELDS else _rewritten(item, rewrite, key)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_rewritten(item, rewrite, field) for item in value]
    return value
