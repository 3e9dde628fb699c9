"""What `.gitignore` files ignore. git is not run: a repository's settings can run programs."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from wcmatch import glob

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX | glob.CASE
_LINE = re.compile(r"(?!#)(!?)(.+?)(/?)(?<!\\) *")


@dataclass(frozen=True, slots=True)
class _Rule:
    folder: Path
    pattern: re.Pattern[str]
    ignores: bool
    is_for_folders: bool


@dataclass(frozen=True, slots=True)
class Rules:
    rules: tuple[_Rule, ...] = ()

    def with_lines(self, folder: Path, lines: Iterable[str]) -> "Rules":
        added = []
        for found in filter(None, map(_LINE.fullmatch, lines)):
            denial, text, slash = found.groups()
            text = text.removeprefix("/") if "/" in text else f"**/{text}"
            text = re.sub(r"/\*\*$", "/**/*", text)  # what is inside it, and not the folder
            with suppress(ValueError, re.error):  # git passes over a line that it cannot parse
                (pattern,), _ = glob.translate(text, flags=_FLAGS)
                added.append(_Rule(folder, re.compile(pattern), not denial, bool(slash)))
        return Rules((*self.rules, *added))

    def match(self, path: Path, is_folder: bool) -> bool:
        """The last rule that names it decides. Whoever walks does not enter an ignored folder."""
        for rule in reversed(self.rules):
            applies = is_folder or not rule.is_for_folders
            if applies and rule.pattern.match(path.relative_to(rule.folder).as_posix()):
                return rule.ignores
        return False


def rules_above(root: Path) -> Rules:
    """Those of the repository around it, unless they ignore the very folder that was named."""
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
    return path.read_bytes().decode("utf-8-sig", "replace").splitlines() if path.is_file() else []
