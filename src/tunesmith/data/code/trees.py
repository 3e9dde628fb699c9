"""Which of the files in a source tree are worth learning."""

import hashlib
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tunesmith import storage
from tunesmith.data.code import gitignore, languages
from tunesmith.data.readers import ROW_SUFFIXES
from tunesmith.data.readers.files import is_binary, is_compressed, is_our_page
from tunesmith.data.sources import litter
from tunesmith.data.sources.folders import is_surely_data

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
_SETTINGS = {".json", ".yaml", ".yml"}
_DATA = (ROW_SUFFIXES - _SETTINGS) | {".ipynb", ".log", ".pdf", ".svg"}
_PROSE = {".md", ".rst", ".txt", ".adoc", ".tex"}
_LARGEST_SETTINGS, _WIDEST_LINES = 2**15, 200
_ATTRIBUTE = re.compile(r"(\S+)\s(?:.*\s)?linguist-(?:generated|vendored)(?:=true)?(?:\s.*)?")
_FEW_SCRIPTS = 3  # beside rows, that many are how the rows were made


@dataclass(frozen=True, slots=True)
class Entry:
    """A file in a source tree, or a folder that is left out whole."""

    path: Path
    heading: str  # its path within the tree
    left_out: str | None = None  # why


def is_a_tree(folder: Path) -> bool:
    """Return whether a folder has code, and a project's manifest, a `.git` or little else."""
    names = [entry.heading for entry in _walk(folder, []) if not entry.left_out]
    code, top = sum(map(languages.is_code, names)), set(map(Path, storage.contents(folder)))
    if code and top & set(map(Path, _MANIFESTS)):
        return True
    if code <= _FEW_SCRIPTS * any(map(is_surely_data, top)):
        return False
    return is_mostly_code(names) or Path(".git") in top


def is_mostly_code(names: list[str]) -> bool:
    """Return whether files have code among them, and a manifest or fewer documents and tables."""
    code = sum(map(languages.is_code, names))
    rest = sum(Path(name).suffix.lower() in _PROSE | ROW_SUFFIXES | {".pdf"} for name in names)
    return code > rest or bool(code and _MANIFESTS.intersection(names))


def entries_of(folder: Path) -> list[Entry]:
    """Return a tree's files in a fixed order, and log what is left out and why."""
    passed_over: list[str] = []
    entries = judged(_walk(folder, passed_over))
    left: dict[str | None, list[str]] = defaultdict(list)
    for entry in entries:
        left[entry.left_out].append(entry.heading)
    log.info(f"{folder} is read as source code: {len(left.pop(None, ())):,} files.")
    for reason, names in {"hidden, or ignored by git": passed_over, **left}.items():
        if names:
            log.info(f"Left out, as {reason}: {litter.listed(names)}")
    return entries


def judged(entries: Iterable[Entry]) -> list[Entry]:
    """Give each file that is not worth learning its reason. Of several copies, the first stays."""
    seen: set[bytes] = set()
    return [Entry(e.path, e.heading, e.left_out or _file_fault(e.path, seen)) for e in entries]


def fault_in_text(heading: str, text: str, seen: set[bytes]) -> str | None:
    """Return why a file that is known only by its path and its text is not worth learning."""
    path, content = Path(heading), text.encode()
    if any(part.startswith(".") and part != ".." for part in path.parts):
        return "hidden"
    by_folder = filter(None, map(_folder_name_fault, path.parent.parts))
    return next(by_folder, None) or _fault(path, content, len(content), seen)


def place_of(heading: str) -> tuple[tuple[str, ...], str]:
    """Return a key that sorts paths as a tree is read: a folder's files, and then its folders."""
    return Path(heading).parent.parts, Path(heading).name


def _walk(root: Path, passed_over: list[str]) -> Iterator[Entry]:
    real = root.resolve()
    waiting = [(real, gitignore.rules_above(real), gitignore.Rules())]
    while waiting:
        folder, ignored, foreign = waiting.pop()
        ignored = ignored.with_lines(folder, gitignore.lines_of(folder / ".gitignore"))
        marked = map(_ATTRIBUTE.fullmatch, gitignore.lines_of(folder / ".gitattributes"))
        foreign = foreign.with_lines(folder, (match[1] for match in marked if match))
        inner = []
        for path in sorted(folder.iterdir()):
            is_folder, name = path.is_dir() and not path.is_symlink(), path.relative_to(real)
            if path.name.startswith(".") or ignored.match(path, is_folder):
                passed_over.append(name.as_posix() + "/" * is_folder)
                continue
            reason = "generated or vendored" if foreign.match(path, is_folder) else None
            reason = reason or (_folder_fault(path) if is_folder else _kind_fault(path))
            if is_folder and not reason:
                inner.append((path, ignored, foreign))
            else:
                yield Entry(root / name, name.as_posix() + "/" * is_folder, reason)
        waiting += reversed(inner)


def _folder_fault(folder: Path) -> str | None:
    if not os.access(folder, os.R_OK | os.X_OK):
        return "unreadable"
    if (folder / "pyvenv.cfg").exists():
        return "vendored"
    return _folder_name_fault(folder.name) or (
        "generated" if litter.is_our_output(folder) else None
    )


def _folder_name_fault(name: str) -> str | None:
    if _VENDORED.fullmatch(name):
        return "vendored"
    return "generated" if _BUILT.fullmatch(name) else None


def _kind_fault(path: Path) -> str | None:
    """Return why a file is not opened. A link could lead out of the tree."""
    if path.is_symlink() or not path.is_file():
        return "a link or a device"
    return None if os.access(path, os.R_OK) else "unreadable"


def _file_fault(path: Path, seen: set[bytes]) -> str | None:
    size = path.stat().st_size
    with path.open("rb") as file:
        return _fault(path, file.read(MOST_BYTES if size <= MOST_BYTES else 4096), size, seen)


def _fault(path: Path, content: bytes, size: int, seen: set[bytes]) -> str | None:
    suffix = path.suffix.lower()
    lines, digest = content.splitlines(), hashlib.sha256(b" ".join(content.split())).digest()
    is_wide = len(content) > _WIDEST_LINES * len(lines) and suffix not in _PROSE
    faults = {
        "binary": is_binary(content) or is_compressed(content),
        "empty": not content.strip(),
        "generated": _GENERATED.fullmatch(path.name)
        or is_our_page(content)
        or _SAYS_GENERATED.search(b"\n".join(lines[:5])[:2048]),
        "minified": ".min." in path.name or is_wide,
        "data": suffix in _DATA or (suffix in _SETTINGS and size > _LARGEST_SETTINGS),
        "over 1 MiB": size > MOST_BYTES,
        "a licence": _LICENCE.fullmatch(path.name),
        "a backup": litter.is_a_backup(path.name),
        "a duplicate": digest in seen,
    }
    fault = next((name for name, applies in faults.items() if applies), None)
    if not fault:
        seen.add(digest)
    return fault
