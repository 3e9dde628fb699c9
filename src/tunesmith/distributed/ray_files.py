"""The driver's run folder as a URL, for Ray workers on nodes that do not share it.

An actor beside the driver reads and writes the files. Workers reach it through fsspec, and so
treat it as they would a bucket: they keep a copy, and rank 0 uploads each checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
import ray

from tunesmith import storage
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.layout import MARKER, OURS

PROTOCOL = "raydriver"
CHUNK_BYTES = 2**24

_SERVED = {MARKER, *OURS} - {"run.log"}  # the driver is writing that itself


def beside_the_driver(actor: type, **options: Any) -> Any:
    """A Ray actor class whose instances run on this process's node."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, label_selector=here)(actor).options(**options)


@contextmanager
def serving(folder: RunFolder) -> Iterator[str]:
    """The URL at which this job's workers reach the folder, for as long as the block lasts."""
    name = storage.digest(ray.get_runtime_context().get_node_id(), folder.path)
    actor = beside_the_driver(_Folder, name=name).remote(folder.path)
    try:
        yield f"{PROTOCOL}://{name}"
    finally:
        ray.kill(actor)
        for parent in {path.parent for path in folder.path.rglob(f"{storage.PARTIAL}*")}:
            storage.remove_partial(parent)


def open_served(path: str, url: str) -> RunFolder:
    """On a worker: the folder that the driver knows as `path`, and serves at `url`."""
    fsspec.register_implementation(PROTOCOL, _FileSystem, clobber=True)
    return RunFolder(path, url)


class _Folder:
    """The actor. A file that is being written takes its name only once it is whole."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def sizes(self) -> dict[str, int]:
        sizes = {}
        for name in storage.files_under(self._root):
            if name.partition("/")[0] in _SERVED:
                with suppress(FileNotFoundError):  # a stream's windows come and go
                    sizes[name] = (self._root / name).stat().st_size
        return sizes

    def read(self, name: str, start: int) -> bytes | None:
        with suppress(FileNotFoundError), (self._root / name).open("rb") as file:
            file.seek(start)
            return file.read(CHUNK_BYTES)
        return None

    def write(self, name: str, start: int, chunk: bytes) -> None:
        path = self._root / name
        partial = path.with_name(storage.PARTIAL + path.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("ab" if start else "wb") as file:
            file.write(chunk)
        if len(chunk) < CHUNK_BYTES:
            storage.commit(partial, path)

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)
        with suppress(OSError):  # as in a bucket, a folder goes with its last file
            for parent in Path(name).parents[:-1]:
                (self._root / parent).rmdir()


class _FileSystem(fsspec.AbstractFileSystem):  # type: ignore[misc]
    """The calls that `Remote` makes. A path is the actor's name, and then a file's."""

    protocol = PROTOCOL

    def find(self, path: str, **_: Any) -> dict[str, dict[str, Any]]:
        actor = path.partition("/")[0]
        sizes = ray.get(ray.get_actor(actor).sizes.remote())
        found = {f"{actor}/{name}": {"type": "file", "size": size} for name, size in sizes.items()}
        return {name: about for name, about in found.items() if name.startswith(f"{path}/")}

    def cat_file(self, path: str) -> bytes:
        return b"".join(_chunks(path))

    def get_file(self, path: str, local: str) -> None:
        with Path(local).open("wb") as file:
            file.writelines(_chunks(path))

    def pipe_file(self, path: str, data: bytes) -> None:
        for start in range(0, len(data) + 1, CHUNK_BYTES):
            _call("write", path, start, data[start : start + CHUNK_BYTES])

    def put_file(self, local: str, path: str) -> None:
        with Path(local).open("rb") as file:
            for start in range(0, Path(local).stat().st_size + 1, CHUNK_BYTES):
                _call("write", path, start, file.read(CHUNK_BYTES))

    def rm_file(self, path: str) -> None:
        _call("delete", path)


def _chunks(path: str) -> Iterator[bytes]:
    start = 0
    while (chunk := _call("read", path, start)) is not None:
        yield chunk
        if len(chunk) < CHUNK_BYTES:
            return
        start += CHUNK_BYTES
    raise FileNotFoundError(path)


def _call(method: str, path: str, *arguments: object) -> Any:
    actor, _, name = path.partition("/")
    try:
        return ray.get(getattr(ray.get_actor(actor), method).remote(name, *arguments))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None  # such as a full disk, which Ray wraps in a traceback
