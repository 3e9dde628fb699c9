"""Local files: atomic writes, permissions, the cache folder, and errors of the disk."""

import errno
import gc
import hashlib
import json
import os
import re
import shutil
import stat
import sys
import traceback
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import tenacity
from filelock import FileLock

from tunesmith.errors import StorageError

T = TypeVar("T")

SHARD_BYTES = 2**29  # of weights in one file, which are in memory until it is written
PARTIAL = ".partial-"  # begins the name of whatever is still being written
UNRESTRICTED = 0o777  # as a limit on permissions: the umask alone decides
OTHER_CACHE = "or point TUNESMITH_CACHE at another folder"  # a remedy, for `explained`

_IS_WINDOWS = sys.platform == "win32"
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found"}
_FULL = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_REFUSED = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENAMETOOLONG}
_WINDOWS_INVALID_NAME = 123  # one with a character such as ? or *

# Windows refuses to rename or delete an open file. A virus scanner opens each new file for a
# moment, and one of our own memory maps may be waiting for the garbage collector.
_once_closed = tenacity.Retrying(
    retry=tenacity.retry_if_exception_type(PermissionError),
    stop=tenacity.stop_after_delay(5 if _IS_WINDOWS else 0),
    wait=tenacity.wait_exponential(0.05, max=1),
    before_sleep=lambda _: cast(None, gc.collect()),
    reraise=True,
)


def cache_folder() -> Path:
    """Where tokens, timings and probe verdicts are kept. All of it may be deleted at any time."""
    if chosen := os.environ.get("TUNESMITH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tunesmith"


def private_cache(kind: str) -> Path:
    """A folder in the cache that only its owner can enter, for whatever quotes the user's data."""
    folder = cache_folder() / kind
    with suppress(OSError):  # the first write there reports it
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(stat.S_IRWXU)
    return folder


def permissions_of(originals: Iterable[str | os.PathLike[str]], copy: Path) -> int:
    """The most permissions that `copy` may have, to be no more open than the files that it quotes.

    A file is also kept private by the folders above it, unless `copy` is in those too. Names that
    are not on this disk, such as URLs, set no limit.
    """
    place = _nearest_existing(copy.resolve())
    paths = {Path(name).resolve() for name in originals if os.path.exists(name)}  # noqa: PTH110
    paths |= {file for path in paths if path.is_dir() for file in path.rglob("*") if file.is_file()}
    above = {folder for path in paths for folder in path.parents} - {place, *place.parents}
    group, allowed = place.stat().st_gid, UNRESTRICTED
    for path in paths | above:
        found, needed = path.stat(), stat.S_IXOTH if path.is_dir() else stat.S_IROTH
        if not found.st_mode & needed:
            is_shared_with_group = found.st_mode & needed << 3 and found.st_gid == group
            allowed &= stat.S_IRWXU | (stat.S_IRWXG if is_shared_with_group else 0)
    return allowed


def restrict(path: Path, allowed: int, only: Iterable[str] | None = None) -> None:
    """Take the permissions that are not `allowed` from a file, or from a folder and its contents.

    With `only`, the folder's other entries are left alone.
    """
    if allowed == UNRESTRICTED:
        return
    with suppress(OSError):  # as on a volume that has no permissions
        path.chmod(path.stat().st_mode & ~(UNRESTRICTED ^ allowed))
    for entry in path.glob("*") if only is None else (path / name for name in only):
        if not entry.is_symlink():
            restrict(entry, allowed)


def local_path(name: str | os.PathLike[str]) -> Path:
    """A path on this machine. A URL is refused, as `Path` would make a folder called `s3:`."""
    if re.match(r"\w{2,}://", os.fspath(name)):
        raise StorageError(f"{name} is a URL.", "Name a folder on this machine.")
    return Path(name).expanduser()


def digest(*parts: object) -> str:
    """A short hash of some JSON-like values."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def code_digest(folder: Path = Path(__file__).parent) -> str:
    """A hash of tunesmith's own source, for the key of anything cached that the code decides."""
    return digest([checksum(path) for path in sorted(folder.rglob("*.py"))])


def checksum(path: Path) -> int:
    """A file's CRC-32. It finds accidental damage, at about the speed of a disk."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**16):
            value = zlib.crc32(block, value)
    return value


def remembered(kind: str, key: str, measure: Callable[[], T]) -> T:
    """The JSON value that `measure` gave the first time that `key` was asked for."""
    path = cache_folder() / kind / f"{key}.json"
    with suppress(OSError, ValueError):
        return cast(T, json.loads(path.read_bytes()))
    value = measure()
    with suppress(OSError):  # without a cache we only measure again
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, value)
    return value


def file_version(file: Path) -> str:
    """A cache key that changes whenever the file does."""
    stat = file.stat()
    return digest(file.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def cached_checksum(file: Path) -> int:
    """A large file's checksum, which is computed again only when the file changes."""
    return remembered("checksums", file_version(file), lambda: checksum(file))


def cached_folder(
    folder: Path, write: Callable[[Path], None], checksum_of: Callable[[Path], int] = checksum
) -> Path:
    """A folder in the cache, which `write` fills unless it is there and undamaged."""
    record = folder.with_name(f"{folder.name}.checksums")

    def checksums() -> dict[str, int]:
        return {name: checksum_of(folder / name) for name in files_under(folder)}

    with explained(folder.parent, OTHER_CACHE), FileLock(record.with_suffix(".lock")):
        if read_json(record) != checksums():
            with staged(folder) as staging:
                write(staging)
            write_json(record, checksums())
    return folder


def has_mark(path: Path, mark: str) -> bool:
    """Whether `path` is a file with `mark` near its start, by which we know one that we wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return mark.encode() in file.read(4096)


def read_json(path: Path) -> Any:
    """A file's JSON value, or None if the file is missing or damaged."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    """Replace a file with JSON, atomically."""
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_text(path: Path, text: str, allowed: int = UNRESTRICTED) -> None:
    """Replace a file so that a reader finds the old text or the new, even after a crash."""
    partial = partial_name(path.parent)
    try:
        partial.touch(0o666 & allowed)
        partial.write_bytes(text.encode())
        commit(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def commit(partial: Path, path: Path) -> None:
    """Give a file that has been written its real name, once its bytes are on the disk."""
    sync(partial)
    _rename(partial, path)


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    if _IS_WINDOWS and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if _IS_WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a new folder to fill, which replaces `folder` only if the block succeeds."""
    folder = folder.resolve()
    # A mounted volume cannot be renamed, and the folder that a shell stands in should not be.
    in_place = os.path.ismount(folder) or folder == Path.cwd()
    with _scratch(folder if in_place else folder.parent) as partial:
        yield partial
        _flush(partial)
        if in_place:
            for name in contents(folder):
                remove(folder / name)
            _move_into(partial, folder, contents(partial))
        else:
            _swap(partial, folder)


@contextmanager
def staged_files(folder: Path, names: list[str]) -> Iterator[Path]:
    """Yield a place to write these files. If the block succeeds they move to `folder`, in order."""
    with _scratch(folder) as partial:
        yield partial
        _flush(partial)
        _move_into(partial, folder, names)


def partial_name(folder: Path) -> Path:
    """A new name in `folder` for something unfinished, which `remove_partial` would delete."""
    return folder / f"{PARTIAL}{uuid.uuid4().hex[:12]}"


def remove(path: Path) -> None:
    """Delete a file or a folder, so that a crash cannot leave half of it under its name."""
    if path.is_dir() and not path.is_symlink():
        # What Windows will not delete, while it is mapped, is litter for `remove_partial`.
        shutil.rmtree(_rename(path, partial_name(path.parent)), ignore_errors=_IS_WINDOWS)
    else:
        _once_closed(path.unlink, missing_ok=True)


def remove_partial(folder: Path) -> None:
    """Delete what a killed writer left in `folder`. Only its sole writer may call this."""
    for path in list(folder.glob(f"{PARTIAL}*")):
        remove(path)


def contents(folder: Path) -> set[str]:
    """The names in a folder, without litter. A folder that does not exist has none."""
    return without_litter(entry.name for entry in folder.iterdir()) if folder.is_dir() else set()


def without_litter(names: Iterable[str]) -> set[str]:
    """The names, without those such as `.DS_Store` and the leftovers of a killed writer."""
    return {name for name in names if name not in _LITTER and not name.startswith(PARTIAL)}


def files_under(folder: Path) -> list[str]:
    """The relative paths of all files under a folder, sorted."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if PARTIAL not in str(path))


def link(source: Path, copy: Path) -> None:
    """Hard-link a file that never changes in place, or copy it where that cannot be done."""
    if not _IS_WINDOWS:  # there, to open a file by one name is to lock all its names
        with suppress(OSError):
            os.link(source, copy)
            return
    shutil.copyfile(source, copy)


def link_all(source: Path, copy: Path) -> None:
    """Fill a folder with links to all the files under another."""
    for name in files_under(source):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        link(source / name, copy / name)


def free_space(folder: Path) -> int:
    """The free bytes on the disk under `folder`, which need not exist yet."""
    return shutil.disk_usage(_nearest_existing(folder.absolute())).free


def require_space(folder: Path, size: int, purpose: str, remedy: str) -> None:
    """Raise unless the disk under `folder` has `size` bytes free."""
    if (free := free_space(folder)) < size:
        raise StorageError(
            f"{folder}: the disk is too full. {purpose} needs {format_bytes(size)}, "
            f"and {format_bytes(free)} is free.",
            remedy,
        )


@contextmanager
def explained(where: Path | str, then: str) -> Iterator[None]:
    """Turn a full or refusing disk into a StorageError, whose remedy ends with `then`."""
    try:
        yield
    except Exception as error:
        code = _errno(error)
        if code in _FULL:
            raise StorageError(
                f"{where}: the disk is full ({os.strerror(code)}).", f"Free some space, {then}."
            ) from error
        if code in _REFUSED or getattr(error, "winerror", None) == _WINDOWS_INVALID_NAME:
            or_close = ", or close the program that has it open" if _IS_WINDOWS else ""
            raise StorageError(
                f"{getattr(error, 'filename', None) or where}: {os.strerror(code)}.",
                f"Check the path and its permissions{or_close}, {then}.",
            ) from error
        raise


def format_bytes(size: float) -> str:
    """A size in GiB or MiB, for people."""
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def _errno(error: Exception) -> int:
    if isinstance(error, OSError) and error.errno:
        return error.errno
    # safetensors and tokenizers pass on Rust's text of the error, without its number.
    found = re.search(r"\(os error (\d+)\)", str(error))
    code = int(found[1]) if found else 0
    return OSError(code, "", None, code).errno or 0  # on Windows, this translates its own codes


def _nearest_existing(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.parents)))


def _flush(folder: Path) -> None:
    """Put a new folder's files on the disk, with the permissions that the umask gives."""
    for path in [*folder.rglob("*"), folder]:
        if path.suffix == ".safetensors" and not path.is_symlink():  # written for its owner alone
            with suppress(OSError):  # as on a volume that has no permissions
                path.chmod(folder.stat().st_mode & 0o666)
        sync(path)


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`, which is deleted after the block if it is still there."""
    folder = partial_name(parent)
    folder.mkdir(parents=True)
    try:
        yield folder
    except BaseException as error:
        if _IS_WINDOWS:  # the failed calls' variables may keep its files mapped
            traceback.clear_frames(error.__traceback__)
            gc.collect()
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _rename(source: Path, target: Path) -> Path:
    return _once_closed(source.replace, target)


def _swap(partial: Path, folder: Path) -> None:
    replaced = partial_name(folder.parent)
    if folder.exists():
        _rename(folder, replaced)
    _rename(partial, folder)
    sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def _move_into(partial: Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        _rename(partial / name, folder / name)
    sync(folder)
