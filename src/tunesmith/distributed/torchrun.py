"""Under torchrun every process runs the command. Rank 0 readies the run while the others wait.

Only rank 0 writes to the run. A host that does not share its folder is sent a copy through the
process group, twice: to start, and to get the result.
"""

import atexit
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import torch
from torch import distributed as dist

from tunesmith import storage
from tunesmith.backends.devices import present_backends
from tunesmith.backends.world import TIMEOUT, World
from tunesmith.config import RunSettings
from tunesmith.distributed import hosts, relay
from tunesmith.distributed.launcher import WorkersLauncher, run_worker
from tunesmith.errors import Interrupted, RunError
from tunesmith.evaluation.harness import OptionalTasks
from tunesmith.runs.folder import RunFolder
from tunesmith.runs.layout import MARKER
from tunesmith.runs.mirror import needed_files
from tunesmith.runs.summary import Summary
from tunesmith.setup.run_spec import RunSpec

_CHUNK_BYTES = 2**26


@contextmanager
def leading(folder: RunFolder) -> Iterator[None]:
    """Rank 0's side: tell the others how the block has ended."""
    world, TorchrunLauncher.others_listen = _join(), True
    try:
        yield
    except BaseException as error:
        if TorchrunLauncher.others_listen:
            world.broadcast({"failure": relay.describe(error)})
        raise
    world.broadcast({"done": folder.name})
    _shared_or_copied(folder, world)


def follow() -> tuple[RunFolder, Summary]:
    """The other ranks' side: train when rank 0 says so, and end as it does."""
    world = _join()
    while True:
        match world.broadcast(None):
            case {"failure": failure}:
                raise relay.revive(*failure)
            case {"look": name}:
                _who_sees(RunFolder(name), world)
            case {"train": name, "settings": settings}:
                folder = _shared_or_copied(RunFolder(name), world)
                # torchrun ends all once one has ended, so none may leave before rank 0 has saved.
                with relay.forwarding(lambda _: None), suppress(Interrupted):
                    run_worker(folder, RunSettings.parse(settings), world, threading.Event())
            case {"done": name}:
                folder = _shared_or_copied(RunFolder(name), world).fetch()
                return folder, folder.require_summary()


class TorchrunLauncher(WorkersLauncher):
    """Trains in the processes that torchrun has started, of which this is rank 0."""

    others_listen = False  # for a broadcast; in mid-run they could not hear one
    can_restart = False  # torchrun ends all its processes once one has failed

    def load(self, folder: RunFolder, spec: RunSpec, tasks: OptionalTasks) -> None:
        if spec.settings.data.stream:
            world = World.joined()
            world.broadcast({"look": folder.name})
            if not all(sees := _who_sees(folder, world)):
                raise RunError(
                    f"Worker {sees.index(False)} does not see {folder.name}, through which a "
                    "stream's tokens reach the workers.",
                    "With -o, name a folder that all hosts share, or a URL such as "
                    "s3://bucket/run.",
                )
        super().load(folder, spec, tasks)

    def run_workers(self, folder: RunFolder, settings: RunSettings) -> None:
        world = World.joined()
        world.broadcast({"train": folder.name, "settings": settings.flat()})
        TorchrunLauncher.others_listen = False
        _shared_or_copied(folder, world)
        try:
            run_worker(folder, settings, world, threading.Event())
        except Interrupted:  # all have stopped after the same step
            TorchrunLauncher.others_listen = True
            raise
        TorchrunLauncher.others_listen = True


def _join() -> World:
    backend = present_backends()[0]
    backend.select(int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():
        hosts.bind_gloo_towards(os.environ["MASTER_ADDR"])
        with open(os.dup(1), "wb") as stdout:  # noqa: PTH123
            os.dup2(2, 1)  # torch 2.9's gloo prints to stdout, which would spoil --json
            try:
                dist.init_process_group(backend.process_group, timeout=TIMEOUT)
            finally:
                os.dup2(stdout.fileno(), 1)
        atexit.register(dist.destroy_process_group)
    return World.joined()


def _who_sees(folder: RunFolder, world: World) -> list[bool]:
    """For each rank, whether `folder` is the very folder that rank 0 has."""
    is_one_host = not world.any(int(os.environ["LOCAL_WORLD_SIZE"]) < world.size)
    if folder.is_remote or is_one_host:
        return [True] * world.size
    with hosts.beacon(folder) if world.is_main else nullcontext() as beacon:
        return world.gather(hosts.sees(folder, world.broadcast(beacon)))


def _shared_or_copied(folder: RunFolder, world: World) -> RunFolder:
    """Rank 0's folder where this worker sees it, and elsewhere an up-to-date copy in the cache."""
    if all(sees := _who_sees(folder, world)):
        return folder
    run_id, sizes = world.broadcast(_describe(folder) if world.is_main else None)
    copy = storage.private_cache("runs") / storage.digest(run_id, os.environ["GROUP_RANK"])
    receives = not sees[world.rank] and os.environ["LOCAL_RANK"] == "0"  # one for each host
    with storage.explained(copy, storage.OTHER_CACHE):
        lacking = _make_room(copy, sizes) if receives else []
        for name in sorted(set().union(*world.gather(lacking))):
            source = folder.path / name if world.is_main else None
            _broadcast_file(source, copy / name if name in lacking else None, sizes[name])
    world.barrier()
    return folder if sees[world.rank] else RunFolder(copy)


def _describe(folder: RunFolder) -> tuple[str, dict[str, int]]:
    """The run's id, and the size of each file that the other hosts need."""
    marker = folder.path / MARKER
    run_id = (marker.exists() and marker.read_text("utf-8")) or uuid.uuid4().hex
    names = needed_files(folder.path, verified=True)
    return run_id, {name: (folder.path / name).stat().st_size for name in names}


def _make_room(copy: Path, sizes: dict[str, int]) -> list[str]:
    """Delete all but the token files, which never change. Returns the files that then lack."""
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
        for start in range(0, size, _CHUNK_BYTES):
            chunk = bytearray(min(_CHUNK_BYTES, size - start))
            if reader:
                reader.readinto(chunk)
            dist.broadcast(torch.frombuffer(chunk, dtype=torch.uint8), src=0)
            if writer:
                writer.write(chunk)
