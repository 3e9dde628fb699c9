"""Which of the files in a source tree are worth learning.

git is never run to find the ignored files, since a repository's settings can run programs.
"""

import hashlib
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from tunesmith import storage
from tunesmith.data.code import languages
from tunesmith.data.readers import ROW_SUFFIXES
from tunesmith.data.readers.files import is_binary, is_compressed, is_our_page
from tunesmith.data.sources import folders

log = logging.getLogger(__name__)

MOST_BYTES = 2**20

_MANIFESTS = {"pyproject.toml", "setup.py", "package.json", "Cargo.toml", "go.mod", "pom.xml"}
_MANIFESTS |= {"build.gradle", "build.gradle.kts", "CMakeLists.txt", "Gemfile", "composer.json"}
_VENDORED = re.compile(
    r"node_modules|bower_components|_?vendor(ed)?|third[-_]?party|(site|dist)-packages|Pods", re.I
)
_BUILT = re.compile(r"__pycache__|__MACOSX|__snapshots__|dist|_*generated_*|.*\.(egg|dist)-info")
_GENERATED = re.compile(
    r".*(\.lock|-lock\.(json|yaml)|\.map|_pb2(_grpc)?\.pyi?|\.pb\.\w+|\.(generated|g)\.\w+)|go\.sum"
    r"|repomix-output\.\w+|digest\.txt"  # the whole tree again, in one file
)
_SAYS_GENERATED = re.compile(
    rb"(?im)^\W.*(@generated|\bdo not (edit|modify)\b|(auto-?|automatically )generated\b)"
)
_LICENCE = re.compile(r"(LICEN[CS]E|COPYING)([-.]\w+)*")
_DATA = (ROW_SUFFIXES - folders.SETTINGS_SUFFIXES) | {".ipynb", ".log", ".pdf", ".svg"}
_PROSE = {".md", ".rst", ".txt", ".adoc", ".tex"}
_LARGEST_SETTINGS, _WIDEST_LINES = 2**15, 200
_ATTRIBUTE = re.compile(r"(\S+)\s(?:.*\s)?linguist-(?:generated|vendored)(?:=true)?(?:\s.*)?")
_FEW_SCRIPTS = 3  # beside rows, up to this many scripts are only how the rows were made
_IGNORED = "hidden, or ignored by git"


class TreeFile(NamedTuple):
    """A file in a source tree, or a folder that is left out whole."""

    path: Path
    heading: str  # its path within the tree
    left_out: str | None = None  # the reason, if it is not trained


class IgnoreRule(NamedTuple):
    folder: Path
    pattern: GitIgnoreSpecPattern
    is_for_folders: bool


def is_a_tree(folder: Path) -> bool:
    """Return whether a folder has code, and a project's manifest, a `.git` or little else."""
    names = [file.heading for file in _walk(folder) if not file.left_out]
    code, top = sum(map(languages.is_code, names)), set(map(Path, storage.contents(folder)))
    if code and top & set(map(Path, _MANIFESTS)):
        return True
    has_rows = any(map(folders.is_surely_data, top))
    if not code or (has_rows and code <= _FEW_SCRIPTS):
        return False
    return is_mostly_code(names) or Path(".git") in top


def is_mostly_code(names: list[str]) -> bool:
    """Return whether files have code among them, and a manifest or fewer documents and tables."""
    code = sum(map(languages.is_code, names))
    rest = sum(Path(name).suffix.lower() in _PROSE | ROW_SUFFIXES | {".pdf"} for name in names)
    return code > rest or bool(code and _MANIFESTS.intersection(names))


def files_in(folder: Path) -> list[TreeFile]:
    """Return a tree's files in a fixed order, and log what is left out and why."""
    files = judged(_walk(folder))
    names = defaultdict(list)
    for file in files:
        names[file.left_out].append(file.heading)
    log.info(f"{folder} is read as source code: {len(names.pop(None, ())):,} files.")
    for reason, group in names.items():
        log.info(f"Left out, as {reason}: {folders.listed(group)}")
    return [file for file in files if file.left_out != _IGNORED]


def judged(files: Iterable[TreeFile]) -> list[TreeFile]:
    """Give each file that is not worth learning its reason. Of several copies, the first stays."""
    seen: set[bytes] = set()
    return [file._replace(left_out=file.left_out or _file_fault(file.path, seen)) for file in files]


def fault_in_text(heading: str, text: str, seen: set[bytes]) -> str | None:
    """Return why a file that is known only by its path and its text is not worth learning."""
    path, content = Path(heading), text.encode()
    if any(part.startswith(".") and part != ".." for part in path.parts):
        return "hidden"
    by_folder = filter(None, map(_folder_name_fault, path.parent.parts))
    return next(by_folder, None) or _fault(path, content, len(content), seen)


def _walk(root: Path) -> Iterator[TreeFile]:
    """Yield each folder's files, and then those of its subfolders."""
    real = root.resolve()
    waiting = [(real, _rules_above(real), list[IgnoreRule]())]
    while waiting:
        folder, ignored, foreign = waiting.pop()
        ignored = ignored + _rules_in(folder)
        marked = map(_ATTRIBUTE.fullmatch, _lines_of(folder / ".gitattributes"))
        foreign = foreign + _rules_in(folder, [match[1] for match in marked if match])
        inner = []
        for path in sorted(folder.iterdir(), key=str):  # Windows' own order would ignore case
            is_folder, name = path.is_dir() and not path.is_symlink(), path.relative_to(real)
            if path.name.startswith(".") or _matches(ignored, path, is_folder):
                reason: str | None = _IGNORED
            elif _matches(foreign, path, is_folder):
                reason = "generated or vendored"
            else:
                reason = _path_fault(path, is_folder)
            if is_folder and not reason:
                inner.append((path, ignored, foreign))
            else:
                yield TreeFile(root / name, name.as_posix() + "/" * is_folder, reason)
        waiting += reversed(inner)


def _path_fault(path: Path, is_folder: bool) -> str | None:
    """Return why a file or a folder is not opened."""
    if path.is_symlink() or not (is_folder or path.is_file()):  # a link could leave the tree
        return "a link or a device"
    if not os.access(path, os.R_OK | (os.X_OK if is_folder else 0)):
        return "unreadable"
    if not is_folder:
        return None
    if (path / "pyvenv.cfg").exists():
        return "vendored"
    return _folder_name_fault(path.name) or ("generated" if folders.is_our_output(path) else None)


def _folder_name_fault(name: str) -> str | None:
    if _VENDORED.fullmatch(name):
        return "vendored"
    return "generated" if _BUILT.fullmatch(name) else None


def _file_fault(path: Path, seen: set[bytes]) -> str | None:
    size = path.stat().st_size
    with path.open("rb") as file:
        return _fault(path, file.read(MOST_BYTES if size <= MOST_BYTES else 4096), size, seen)


def _fault(path: Path, content: bytes, size: int, seen: set[bytes]) -> str | None:
    suffix = path.suffix.lower()
    lines, digest = content.splitlines(), hashlib.sha256(b" ".join(content.split())).digest()
    is_wide = len(content) > _WIDEST_LINES * len(lines) and suffix not in _PROSE
    is_large_settings = suffix in folders.SETTINGS_SUFFIXES and size > _LARGEST_SETTINGS
    faults = {
        "binary": is_binary(content) or is_compressed(content),
        "empty": not content.strip(),
        "generated": _GENERATED.fullmatch(path.name)
        or is_our_page(content)
        or _SAYS_GENERATED.search(b"\n".join(lines[:5])[:2048]),
        "minified": ".min." in path.name or is_wide,
        "data": suffix in _DATA or is_large_settings,
        "over 1 MiB": size > MOST_BYTES,
        "a licence": _LICENCE.fullmatch(path.name),
        "a backup": folders.BACKUP_NAME.fullmatch(path.name),
        "a duplicate": digest in seen,
    }
    fault = next((name for name, applies in faults.items() if applies), None)
    if not fault:
        seen.add(digest)
    return fault


def _rules_in(folder: Path, lines: Iterable[str] | None = None) -> list[IgnoreRule]:
    """Return the rules of a folder's `.gitignore`, or of other lines in the same syntax."""
    rules = []
    for line in _lines_of(folder / ".gitignore") if lines is None else lines:
        is_for_folders = line.rstrip().endswith("/")
        with suppress(ValueError, re.error):  # git passes over a line that it cannot parse
            pattern = GitIgnoreSpecPattern(line.rstrip()[:-1] if is_for_folders else line)
            if pattern.include is not None:
                rules.append(IgnoreRule(folder, pattern, is_for_folders))
    return rules


def _matches(rules: list[IgnoreRule], path: Path, is_folder: bool) -> bool:
    """Return whether a path is ignored. The caller must not enter an ignored folder."""
    for folder, pattern, is_for_folders in reversed(rules):
        name = path.relative_to(folder).as_posix()
        found = pattern.match_file(name) if is_folder or not is_for_folders else None
        # pathspec also matches all that is below a match, by which `!docs` would bring back a file
        # that git leaves ignored. Only then does its expression capture anything.
        if found and (not found.match.lastgroup or found.match.re.fullmatch(name)):
            return bool(pattern.include)
    return False


def _rules_above(root: Path) -> list[IgnoreRule]:
    """Return the rules of the repository around a folder, unless they ignore that very folder."""
    chain = [root, *root.parents]
    if not (top := next((folder for folder in chain if (folder / ".git").exists()), None)):
        return []
    rules = _rules_in(top, _lines_of(top / ".git/info/exclude"))
    for child in reversed(chain[: chain.index(top)]):
        rules += _rules_in(child.parent)
        if _matches(rules, child, is_folder=True):
            return []
    return rules


def _lines_of(path: Path) -> list[str]:
    """Return the lines of one of git's files, or none if it is absent."""
    content = path.read_bytes() if path.is_file() else b""
    # Git compares bytes, so any that are not UTF-8 are kept, as they are in a file's name.
    return content.decode("utf-8-sig", "surrogateescape").splitlines()
