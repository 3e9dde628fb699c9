"""A codebase in one text file, as repomix, gitingest, files-to-prompt, `tail` or `cat` write it."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tunesmith.data.code import languages, trees
from tunesmith.data.formats.content import Code
from tunesmith.data.readers.files import File, suffix_of
from tunesmith.data.readers.records import Record, Unreadable
from tunesmith.errors import DataError


class _Layout(NamedTuple):
    """How a tool sets files apart. `header` captures the path, and `footer` ends each text."""

    header: str
    footer: str = r"\Z"
    is_from_root: bool = False  # or its paths count from wherever the tool was run


class _Part(NamedTuple):
    line: int
    path: str
    text: str


_PATH = r"((?:[A-Z]:)?[\w./\\@~+\[\]-]*(?:\.[A-Za-z]\w*|[A-Z][a-z]+file|LICEN[CS]E))"
_REPOMIX_END = "(Git Diffs|Git Logs|Instruction|End of Codebase)"
_LAYOUTS = (
    _Layout(r'^<file path="(.+)">\n', r"^</file>\s*(</files>.*)?\Z", True),  # repomix
    _Layout(r"^## File: (.+)\n`{3,}.*\n", rf"^`{{3,}}\s*(^# {_REPOMIX_END}\n.*)?\Z", True),
    # repomix's plain style, and gitingest
    _Layout(
        r"^={16,}\n(?:File|FILE|SYMLINK): (.+)\n={16,}\n",
        rf"(^={{64}}\n{_REPOMIX_END}\n.*)?\Z",
        True,
    ),
    _Layout(  # files-to-prompt, in its three styles
        r"^(?:<documents>\n)?<document index=.*>\n<source>(.+)</source>\n<document_content>\n",
        r"^</document_content>\n</document>\s*(</documents>\s*)?\Z",
    ),
    _Layout(r"(?:\A|(?<=\n\n---\n))([^\s:][^:\n]*)\n---\n", r"^---\s*\Z"),
    _Layout(rf"(?:\A|(?<=```\n)){_PATH}\n`{{3,}}\w*\n", r"^`{3,}\s*\Z"),
    _Layout(r"^==> (.+) <==\n"),  # head and tail
    _Layout(r"^:{14}\n(.+)\n:{14}\n"),  # more
)
# What a shell loop echoes before it cats each file, as `// src/a.js` or `--- FILE: a.py ---`.
_ECHOED = re.compile(
    rf"(?m)^([#/=*<>-][#/=*<>! -]* (?i:file: )?|(?i:file: )){_PATH}( [#/=*<>-]+|)$"
)
_TOOLS_PREFACE = re.compile(r"(?i)merged representation of|directory[ _]structure")
_PLACEHOLDER = re.compile(r"\[(Binary|Non-text|Empty) file\]\s*")  # gitingest's
_INNER_FOLDERS = {"app", "lib", "src"}

_DEFINITION = re.compile(
    r"(?m)^\s*(#include\b|import [\w{*(\"]\S*( as \w+| from .*|;)?$|from \S+ import |us(e|ing) \S+;"
    r"|(\w+ )*(def|fn|func|function|class|struct|interface) [\w(].*[:{(;)]$|(public|private) .*\()"
)
_STATEMENT = re.compile(r"\w\(|\w\]? [-+:|]?= |\w=\S|[{(\[;]$|^\s*([})\]]|return\b|end$|else\b)")
_COMMENT = re.compile(r'(?ms)""".*?"""|/\*.*?\*/|^[ \t]*(#(?!include)|//)[^\n]*')

_SAMPLE = 2**20
_FEWEST_LINES = 20
# Shares of a text. Statements are 0.6 to 0.95 of Python or C, and under 0.1 of a manual.
_RARE, _FEW_STATEMENTS, _MANY_STATEMENTS = 0.005, 0.2, 0.55


def is_a_dump(name: str, encoding: str | None) -> bool:
    """Return whether a text file holds a codebase. If it is unreadable, its reader says why."""
    suffix = suffix_of(name)
    if suffix not in ("", ".txt", ".md", ".xml"):
        return False
    try:
        file = File(name, encoding)
        start = "" if file.is_binary else file.head(_SAMPLE)
    except DataError:
        return False
    if parts := _parts(start):
        # A manual may have a section for each source file too, but under those is prose.
        code = "".join(part.text for part in parts if languages.is_code(part.path))
        is_code = _share(_STATEMENT, code) > _FEW_STATEMENTS and not _has_fences(code)
        return is_code and trees.is_mostly_code([part.path for part in parts])
    return suffix == ".txt" and _reads_as_code(start[: _SAMPLE // 8])


def read(file: File) -> Iterator[Record]:
    """Yield each source file as its folder would, numbered by the line of its header."""
    remedy = "Name the code's folder instead. To train the file as plain text, add --no-code."
    text = file.whole_text("a codebase in one file", remedy=remedy)
    if not (parts := _parts(text)):
        yield from _unnamed(text, Path(file.name).name)
        return
    seen: set[bytes] = set()
    parts.sort(key=lambda part: (Path(part.path).parent.parts, Path(part.path).name))
    for line, path, code in parts:
        if reason := trees.fault_in_text(path, code, seen):
            yield Record(line, Unreadable(f"left out, as {reason}", is_broken=False), 0, path)
        else:
            yield Record(line, Code(path, code), len(code), path)


def _parts(text: str) -> list[_Part]:
    """Return the files in a text, by the layout whose header comes first, if any layout fits."""
    found = ((re.search(layout.header, text, re.M), layout) for layout in _layouts(text))
    starts = [(header.start(), layout) for header, layout in found if header]
    for start, layout in sorted(starts, key=lambda pair: pair[0]):
        # Anything else in front is the author's own text, which must not be lost.
        may_drop = start < len(text) / 100 or _TOOLS_PREFACE.search(text, 0, min(start, 4096))
        if may_drop and (parts := _split(text, layout)):
            return parts
    return []


def _layouts(text: str) -> Iterator[_Layout]:
    yield from _LAYOUTS
    marks = Counter((before, after) for before, _, after in _ECHOED.findall(text))
    for (before, after), _ in marks.most_common(1):
        yield _Layout(rf"^{re.escape(before)}{_PATH}{re.escape(after)}\n")


def _split(text: str, layout: _Layout) -> list[_Part]:
    headers = list(re.finditer(layout.header, text, re.M))
    ends = [*(header.start() for header in headers[1:]), len(text)]
    paths = [header[1].replace("\\", "/") for header in headers]
    root = "" if layout.is_from_root else _root(paths)
    parts, line, counted = [], 1, 0
    for header, end, path in zip(headers, ends, paths, strict=True):
        body = text[header.end() : end]
        if footer := re.search(layout.footer, body, re.M | re.S):
            body = body[: footer.start()]
        elif end < len(text):  # there is text between the files, as in a tutorial
            return []
        line, counted = line + text.count("\n", counted, header.start()), header.start()
        parts.append(_Part(line, path.removeprefix(root).removeprefix("./"), _as_written(body)))
    return parts if len(parts) > 1 or layout.is_from_root else []


def _root(paths: list[str]) -> str:
    """Return the codebase's own folder, with its slash, if every path begins with that."""
    if paths[0].startswith("./"):
        return ""
    shared = os.path.commonprefix([path.split("/")[:-1] for path in paths])  # noqa: RUF071
    if shared and shared[-1] in _INNER_FOLDERS:
        shared = shared[:-1]
    return "".join(f"{name}/" for name in shared)


def _as_written(body: str) -> str:
    """Return a file's text without the blank lines, placeholders and numbers that tools add."""
    lines = [] if _PLACEHOLDER.fullmatch(body) else body.rstrip("\n").split("\n")
    if all(re.match(rf" *{n}(: |  |:?$)", line) for n, line in enumerate(lines, 1)):
        lines = [re.sub(r" *\d+(: |  |:?$)", "", line, count=1) for line in lines]
    return "\n".join(lines).rstrip("\n") + "\n"


def _reads_as_code(text: str) -> bool:
    """Return whether a text with no paths in it is source code."""
    if text.count("\n") < _FEWEST_LINES or _share(_STATEMENT, text) < _MANY_STATEMENTS:
        return False
    return _share(_DEFINITION, text) > 0 and not _has_fences(text)


def _has_fences(text: str) -> bool:
    """Return whether a text has more Markdown fences than a README among code would give it."""
    return text.count("\n```") > _RARE * text.count("\n")


def _share(pattern: re.Pattern[str], text: str) -> float:
    """Return the share of a text's characters, comments aside, that are in lines that match."""
    lines = [line.strip() for line in _COMMENT.sub("", text).splitlines()]
    matching = sum(len(line) for line in lines if pattern.search(line, 0, 200))
    return matching / max(sum(map(len, lines)), 1)


def _unnamed(text: str, name: str) -> Iterator[Record]:
    """Yield code whose files cannot be told apart, in stretches that end at a line's end."""
    start, line = 0, 1
    while start < len(text):
        end = text.find("\n", start + trees.MOST_BYTES) + 1 or len(text)
        yield Record(line, Code(name, text[start:end]), end - start)
        start, line = end, line + text.count("\n", start, end)
