"""A run's checkpoints. One counts only if its files match the sizes and checksums it lists."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from tunesmith import shell, storage
from tunesmith.errors import RunError
from tunesmith.runs.layout import RESULTS

if TYPE_CHECKING:
    from tunesmith.backends.world import World

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "checkpoint.json"

_UNREADABLE = (OSError, ValueError, KeyError, TypeError)
_Manifest = dict[str, Any]


@contextmanager
def saving(root: Path, step: int, keep: int) -> Iterator[Path]:
    """Yield a new checkpoint's folder. Older ones are pruned only once it is safely on disk."""
    with storage.staged(root / f"step-{step}") as folder:
        yield folder
    # Those past this step were found damaged on resume, or the run would have started there.
    kept = [old for old in listed(root) if step_of(old) <= step][-keep:]
    for old in set(listed(root)).difference(kept):
        storage.remove(old)


def write_manifest(folder: Path, state: Mapping[str, Any], checksums: dict[str, int]) -> None:
    """Complete a checkpoint with the trainer's state, and a list of the files in `checksums`."""
    manifest = {
        "format": FORMAT,
        "state": json.loads(json.dumps(state)),  # as it will be read back
        "files": {name: (folder / name).stat().st_size for name in checksums},
        "checksums": checksums,
    }
    storage.write_json(folder / MANIFEST, manifest | {"digest": storage.digest(manifest)})


def listed(root: Path) -> list[Path]:
    """The checkpoint folders in `root`, oldest first, whether or not they are whole."""
    folders = [path for path in root.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=step_of)


def step_of(checkpoint: Path | str) -> int:
    """The step in the name of a checkpoint's folder."""
    return int(str(checkpoint).rpartition("-")[2])


def newest(root: Path, world: "World | None" = None) -> Path | None:
    """The newest checkpoint that is whole, with a warning for each damaged one after it.

    The workers of a `world` each read a share of the files, and agree on one of rank 0's.
    """
    names = [folder.name for folder in reversed(listed(root))]
    share = slice(world.rank, None, world.size) if world else slice(None)
    damaged, whole = {}, None
    for name in world.broadcast(names) if world else names:
        reason = damage(folder := root / name, share=share)
        if not (reason := next(filter(None, world.gather(reason)), None) if world else reason):
            whole = folder
            break
        damaged[folder] = reason
    instead = f"going back to {whole.name}" if whole else "the run has no whole checkpoint"
    for folder, reason in damaged.items():
        log.warning(f"{folder} is damaged ({reason}); {instead}.")
    return whole


def saved_step(root: Path) -> int:
    """The step of the newest whole checkpoint, or 0."""
    return step_of(newest(root) or "step-0")


def require_whole(path: Path) -> None:
    """Raise if `path` is a checkpoint, or the adapter or model in one, with damaged weights.

    Only the weights are checked: the user may have deleted the optimizer or edited a config.
    """
    folder = path.parent if path.name in RESULTS.values() else path
    try:
        manifest = _manifest(folder)
    except _UNREADABLE:
        return  # not a checkpoint, or one that has no checksums left to go by
    for name in manifest["files"]:
        is_weights = name.partition("/")[0] in RESULTS.values() and name.endswith(".safetensors")
        if is_weights and (reason := _file_damage(folder, name, manifest)):
            remedy = "Use the run's result if it has one, or restore this folder from a copy."
            if whole := [one for one in listed(folder.parent) if not damage(one)]:
                remedy = f"Use the run's newest whole checkpoint: {shell.quote(str(whole[-1]))}"
            raise RunError(f"{folder} is damaged ({reason}).", remedy)


def read_state(folder: Path) -> dict[str, Any]:
    """The trainer's state that was saved with a checkpoint."""
    return dict(_manifest(folder)["state"])


def damage(folder: Path, *, read_files: bool = True, share: slice = slice(None)) -> str | None:
    """What is wrong with a checkpoint, or None. Without `read_files`, only sizes are compared."""
    try:
        manifest = _manifest(folder)
    except _UNREADABLE:
        return f"{MANIFEST} is missing, unreadable or altered"
    names = list(manifest["files"])[share]
    reasons = (_file_damage(folder, name, manifest, read_files) for name in names)
    return next(filter(None, reasons), None)


def _file_damage(folder: Path, name: str, manifest: _Manifest, read: bool = True) -> str | None:
    path, checksum = folder / name, manifest.get("checksums", {}).get(name)
    try:
        stat = path.stat()
        if stat.st_size != manifest["files"][name]:
            return f"{name} has changed in size"
        if not read:
            return None
        if checksum is None:
            _parse(path)
        elif _checksum(path, stat.st_ino, stat.st_ctime_ns, stat.st_mtime_ns) != checksum:
            return f"{name} does not match its checksum"
    except FileNotFoundError:
        return f"{name} is missing"
    except (OSError, ValueError, SafetensorError):
        return f"{name} is unreadable"
    return None


@lru_cache
def _checksum(path: Path, *_version: int) -> int:
    """A file's checksum, computed once for each version of it: a resume asks several times."""
    if path.is_relative_to(storage.cache_folder()):  # a host's copy, which all its workers check
        return storage.cached_checksum(path)
    return storage.checksum(path)


def _parse(path: Path) -> None:
    """Raise if a file that was saved without a checksum no longer has its format."""
    if path.suffix == ".json":
        json.loads(path.read_bytes())
    elif path.suffix == ".safetensors":
        safe_open(path, framework="numpy")


def _manifest(folder: Path) -> _Manifest:
    manifest: _Manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] != FORMAT:
        raise RunError(f"{folder}: a newer tunesmith wrote this.", "Upgrade tunesmith.")
    if manifest.keys() != {"format", "state", "files"}:  # as first released, it had only these
        digest = manifest.pop("digest")
        if digest != storage.digest(manifest):
            raise ValueError("the manifest does not match its digest")
    return manifest
