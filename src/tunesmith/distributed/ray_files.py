"""The driver's run folder as a URL, for Ray workers on nodes that do not share it.

An actor beside the driver reads and writes the files. Workers reach it through fsspec, and so
treat it as they would a bucket: they keep a copy, and rank 0 uploads each checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
import ray

from tunesmith import storage
from tunesmith.distributed import hosts, ray_cluster
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.layout import MARKER, OURS

_PROTOCOL = "raydriver"
_CHUNK_BYTES = 2**24
_SERVED = {MARKER, *OURS} - {"run.log"}  # the driver is writing that itself


@dataclass(frozen=True, slots=True)
class RunAddress:
    """The ways for a worker to reach the run folder: by its name, or else through the driver."""

    name: str
    beacon: str = ""
    served_at: str = ""

    def open(self) -> RunFolder:
        if hosts.sees(folder := RunFolder(self.name), self.beacon):
            return folder
        fsspec.register_implementation(_PROTOCOL, _FileSystem, clobber=True)
        return RunFolder(self.name, self.served_at)


@contextmanager
def serving(folder: RunFolder) -> Iterator[RunAddress]:
    """Let this job's workers reach the folder, for as long as the block lasts."""
    if folder.is_remote:
        yield RunAddress(folder.name)
        return
    name = storage.digest(ray.get_runtime_context().get_node_id(), folder.path)
    actor = ray_cluster.beside_the_driver(_FolderActor, name=name).remote(folder.path)
    try:
        with hosts.beacon(folder) as beacon:
            yield RunAddress(str(folder.path), beacon, f"{_PROTOCOL}://{name}")
    finally:
        ray.kill(actor)
        for parent in {path.parent for path in folder.path.rglob(f"{storage.PARTIAL}*")}:
            storage.remove_partial(parent)


class _FolderActor:
    """Reads and writes files in chunks. One that is short, or empty, is a file's last."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def sizes(self, _: str) -> dict[str, int]:
        sizes = {}
        for name in storage.files_under(self._root):
            if name.partition("/")[0] in _SERVED:
                with suppress(FileNotFoundError):  # a stream's windows come and go
                    sizes[name] = (self._root / name).stat().st_size
        return sizes

    def read(self, name: str, start: int) -> bytes:
        with (self._root / name).open("rb") as file:
            file.seek(start)
            return file.read(_CHUNK_BYTES)

    def write(self, name: str, start: int, chunk: bytes) -> None:
        path = self._root / name
        partial = path.with_name(storage.PARTIAL + path.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("ab" if start else "wb") as file:
            file.write(chunk)
        if len(chunk) < _CHUNK_BYTES:
            storage.commit(partial, path)

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)
        with suppress(OSError):  # as in a bucket, a folder goes with its last file
            for parent in Path(name).parents[:-1]:
                (self._root / parent).rmdir()


class _FileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """The calls that `Remote` makes. A path is the actor's name, and then a file's."""

    protocol = _PROTOCOL

    def find(self, path: str, **_: Any) -> dict[str, dict[str, Any]]:
        actor, sizes = path.partition("/")[0], _call("sizes", path)
        found = {f"{actor}/{name}": {"type": "file", "size": size} for name, size in sizes.items()}
        return {name: details for name, details in found.items() if name.startswith(f"{path}/")}

    def cat_file(self, path: str) -> bytes:
        return b"".join(_read(path))

    def get_file(self, path: str, local: str) -> None:
        with Path(local).open("wb") as file:
            file.writelines(_read(path))

    def pipe_file(self, path: str, data: bytes) -> None:
        for start in range(0, len(data) + 1, _CHUNK_BYTES):
            _call("write", path, start, data[start : start + _CHUNK_BYTES])

    def put_file(self, local: str, path: str) -> None:
        with Path(local).open("rb") as file:
            for start in range(0, Path(local).stat().st_size + 1, _CHUNK_BYTES):
                _call("write", path, start, file.read(_CHUNK_BYTES))

    def rm_file(self, path: str) -> None:
        _call("delete", path)


def _read(path: str) -> Iterator[bytes]:
    start = 0
    while len(chunk := _call("read", path, start)) == _CHUNK_BYTES:
        yield chunk
        start += _CHUNK_BYTES
    yield chunk


def _call(method: str, path: str, *arguments: object) -> Any:
    actor, _, name = path.partition("/")
    return ray_cluster.result_of(getattr(ray.get_actor(actor), method).remote(name, *arguments))
