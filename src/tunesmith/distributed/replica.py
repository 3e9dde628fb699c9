"""Copying rank 0's run folder through the process group, to hosts that do not share it.

Only rank 0 writes to a run, so the others need a copy just twice: to start, and to get the result.
Every worker calls these functions together.
"""

import os
import uuid
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import distributed as dist

from tunesmith import storage
from tunesmith.backends.world import World
from tunesmith.distributed import hosts
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.layout import MARKER
from tunesmith.runs.mirror import needed_files

CHUNK_BYTES = 2**26


def who_sees(folder: RunFolder, world: World) -> list[bool]:
    """For each rank, whether `folder` is the very folder that rank 0 has."""
    is_one_host = not world.any(int(os.environ["LOCAL_WORLD_SIZE"]) < world.size)
    if folder.is_remote or is_one_host:
        return [True] * world.size
    with hosts.beacon(folder) if world.is_main else nullcontext() as beacon:
        return world.gather(hosts.sees(folder, world.broadcast(beacon)))


def shared_or_copied(folder: RunFolder, world: World) -> RunFolder:
    """Rank 0's folder where this worker sees it, and elsewhere an up-to-date copy in the cache."""
    if all(sees := who_sees(folder, world)):
        return folder
    identity, sizes = world.broadcast(_describe(folder) if world.is_main else None)
    copy = storage.private_cache("runs") / storage.digest(identity, os.environ["GROUP_RANK"])
    receives = not sees[world.rank] and os.environ["LOCAL_RANK"] == "0"  # one for each host
    with storage.explained(copy, "or point TUNESMITH_CACHE at another folder"):
        lacking = _make_room(copy, sizes) if receives else []
        for name in sorted(set().union(*world.gather(lacking))):
            source = folder.path / name if world.is_main else None
            _broadcast_file(source, copy / name if name in lacking else None, sizes[name])
    world.wait()
    return folder if sees[world.rank] else RunFolder(copy)


def _describe(folder: RunFolder) -> tuple[str, dict[str, int]]:
    """A name that only this run has, and the size of each file that the others need."""
    marker = folder.path / MARKER
    identity = (marker.exists() and marker.read_text("utf-8")) or uuid.uuid4().hex
    names = needed_files(folder.path, verified=True)
    return identity, {name: (folder.path / name).stat().st_size for name in names}


def _make_room(copy: Path, sizes: dict[str, int]) -> list[str]:
    """Delete all but the whole token files, which never change. Returns what is then lacking."""
    for name in storage.contents(copy) - {"tokens"}:
        storage.remove(copy / name)
    had = {name: (copy / name).stat().st_size for name in storage.files_under(copy)}
    return [name for name, size in sizes.items() if had.get(name) != size]


def _broadcast_file(source: Path | None, target: Path | None, size: int) -> None:
    """Send `size` bytes of rank 0's `source` to every worker that names a `target`."""
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)
    with (
        source.open("rb") if source else nullcontext() as reader,
        target.open("wb") if target else nullcontext() as writer,
    ):
        for start in range(0, size, CHUNK_BYTES):
            chunk = bytearray(min(CHUNK_BYTES, size - start))
            if reader:
                reader.readinto(chunk)
            dist.broadcast(torch.frombuffer(chunk, dtype=torch.uint8), src=0)
            if writer:
                writer.write(chunk)
