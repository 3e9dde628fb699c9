"""What `.gitignore` files ignore. git is not run: a repository's settings can run programs."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern


@dataclass(frozen=True, slots=True)
class _Rule:
    folder: Path
    pattern: GitIgnoreSpecPattern
    is_for_folders: bool

    def names(self, path: Path, is_folder: bool) -> bool:
        """Return whether the pattern matches the path itself, and not just a folder above it."""
        if self.is_for_folders and not is_folder:
            return False
        name = path.relative_to(self.folder).as_posix()
        if not (found := self.pattern.match_file(name)):
            return False
        # pathspec also matches all that is below a match, by which `!docs` would bring back a file
        # that git leaves ignored. Only then does its expression capture anything.
        return not found.match.lastgroup or bool(found.match.re.fullmatch(name))


@dataclass(frozen=True, slots=True)
class Rules:
    """The patterns that apply in one folder, from the outermost file to the innermost."""

    rules: tuple[_Rule, ...] = ()

    def with_lines(self, folder: Path, lines: Iterable[str]) -> "Rules":
        """Return these rules, followed by those of a `.gitignore` in `folder`."""
        added = []
        for line in lines:
            is_for_folders = line.rstrip().endswith("/")
            with suppress(ValueError, re.error):  # git passes over a line that it cannot parse
                pattern = GitIgnoreSpecPattern(line.rstrip()[:-1] if is_for_folders else line)
                if pattern.include is not None:
                    added.append(_Rule(folder, pattern, is_for_folders))
        return Rules((*self.rules, *added))

    def match(self, path: Path, is_folder: bool) -> bool:
        """Return whether a path is ignored. The caller must not enter an ignored folder."""
        naming = (rule for rule in reversed(self.rules) if rule.names(path, is_folder))
        return next((bool(rule.pattern.include) for rule in naming), False)


def rules_above(root: Path) -> Rules:
    """Return the rules of the repository around a folder, unless they ignore that very folder."""
    chain = [root, *root.parents]
    if not (top := next((folder for folder in chain if (folder / ".git").exists()), None)):
        return Rules()
    rules = Rules().with_lines(top, lines_of(top / ".git/info/exclude"))
    for child in reversed(chain[: chain.index(top)]):
        rules = rules.with_lines(child.parent, lines_of(child.parent / ".gitignore"))
        if rules.match(child, is_folder=True):
            return Rules()
    return rules


def lines_of(path: Path) -> list[str]:
    """Return the lines of one of git's files, or none if it is absent."""
    content = path.read_bytes() if path.is_file() else b""
    # Git compares bytes, so any that are not UTF-8 are kept, as they are in a file's name.
    return content.decode("utf-8-sig", "surrogateescape").splitlines()
