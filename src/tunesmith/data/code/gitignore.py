"""What `.gitignore` files ignore. git is not run: a repository's settings can run programs."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern


class IgnoreRule(NamedTuple):
    folder: Path
    pattern: GitIgnoreSpecPattern
    is_for_folders: bool


def rules_in(folder: Path, lines: Iterable[str] | None = None) -> list[IgnoreRule]:
    """Return the rules of a folder's `.gitignore`, or of other lines in the same syntax."""
    rules = []
    for line in lines_of(folder / ".gitignore") if lines is None else lines:
        is_for_folders = line.rstrip().endswith("/")
        with suppress(ValueError, re.error):  # git passes over a line that it cannot parse
            pattern = GitIgnoreSpecPattern(line.rstrip()[:-1] if is_for_folders else line)
            if pattern.include is not None:
                rules.append(IgnoreRule(folder, pattern, is_for_folders))
    return rules


def matches(rules: list[IgnoreRule], path: Path, is_folder: bool) -> bool:
    """Return whether a path is ignored. The caller must not enter an ignored folder."""
    for folder, pattern, is_for_folders in reversed(rules):
        name = path.relative_to(folder).as_posix()
        found = pattern.match_file(name) if is_folder or not is_for_folders else None
        # pathspec also matches all that is below a match, by which `!docs` would bring back a file
        # that git leaves ignored. Only then does its expression capture anything.
        if found and (not found.match.lastgroup or found.match.re.fullmatch(name)):
            return bool(pattern.include)
    return False


def rules_above(root: Path) -> list[IgnoreRule]:
    """Return the rules of the repository around a folder, unless they ignore that very folder."""
    chain = [root, *root.parents]
    if not (top := next((folder for folder in chain if (folder / ".git").exists()), None)):
        return []
    rules = rules_in(top, lines_of(top / ".git/info/exclude"))
    for child in reversed(chain[: chain.index(top)]):
        rules += rules_in(child.parent)
        if matches(rules, child, is_folder=True):
            return []
    return rules


def lines_of(path: Path) -> list[str]:
    """Return the lines of one of git's files, or none if it is absent."""
    content = path.read_bytes() if path.is_file() else b""
    # Git compares bytes, so any that are not UTF-8 are kept, as they are in a file's name.
    return content.decode("utf-8-sig", "surrogateescape").splitlines()
