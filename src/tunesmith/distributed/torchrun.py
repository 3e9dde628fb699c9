"""Under torchrun every process runs the command. Rank 0 readies the run while the others wait."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

import torch
from torch import distributed as dist

from tunesmith.backends.world import TIMEOUT, World, backend_for
from tunesmith.config import RunSettings
from tunesmith.distributed import hosts, relay, replica
from tunesmith.distributed.launcher import WorkersLauncher, run_worker
from tunesmith.errors import ConfigError, Interrupted, RunError
from tunesmith.runs.folder import RunFolder, Summary
from tunesmith.setup.run_spec import RunSpec

if TYPE_CHECKING:
    from tunesmith.evaluation.harness.tasks import Tasks


def workers() -> int | None:
    """The world size, if this process is one of several that torchrun has started."""
    size = int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    return size if size > 1 else None


def follows() -> bool:
    """Whether this process is one of torchrun's, other than rank 0."""
    return workers() is not None and os.environ["RANK"] != "0"


def count(asked: int | None) -> int | None:
    """The `devices` of this call, which under torchrun is its world size."""
    if (size := workers()) and asked not in (None, size):
        raise ConfigError(
            f"torchrun has started {size} workers, and devices is {asked}.", "Leave --devices out."
        )
    return size or asked


@contextmanager
def leading(folder: RunFolder) -> Iterator[None]:
    """Rank 0's side: tell the others how the block has ended. Without torchrun it does nothing."""
    if not workers():
        yield
        return
    world, TorchrunLauncher.others_listen = _join(), True
    try:
        yield
    except BaseException as error:
        if TorchrunLauncher.others_listen:
            world.broadcast({"failure": relay.describe(error)})
        raise
    summary = folder.read_summary()
    world.broadcast({"done": folder.name, "summary": summary and asdict(summary)})
    replica.shared_or_copied(folder, world)


def follow() -> tuple[RunFolder, Summary]:
    """The other ranks' side: train when rank 0 says so, and end as it does."""
    world = _join()
    while "done" not in (word := world.broadcast(None)):
        if "failure" in word:
            raise relay.revive(*word["failure"])
        if "look" in word:
            replica.who_sees(RunFolder(word["look"]), world)
            continue
        folder = replica.shared_or_copied(RunFolder(word["run"]), world)
        # torchrun ends all once one has ended, so none may leave before rank 0 has saved.
        with relay.forwarding(lambda _: None), suppress(Interrupted):
            run_worker(folder, RunSettings.parse(word["settings"]), world, threading.Event())
    folder = replica.shared_or_copied(RunFolder(word["done"]), world)
    return folder.fetch(), Summary.from_json(word["summary"])


class TorchrunLauncher(WorkersLauncher):
    """Trains in the processes that torchrun has started, of which this is rank 0."""

    others_listen = False  # for a broadcast; in mid-run they could not hear one

    def load(self, folder: RunFolder, spec: RunSpec, tasks: "Tasks | None") -> None:
        if spec.settings.data.stream:
            (world := World.joined()).broadcast({"look": folder.name})
            if not all(sees := replica.who_sees(folder, world)):
                raise RunError(
                    f"Worker {sees.index(False)} does not see {folder.name}, through which a "
                    "stream's tokens reach the workers.",
                    "With -o, name a folder that all hosts share, or a URL such as "
                    "s3://bucket/run.",
                )
        super().load(folder, spec, tasks)

    def run_workers(self, folder: RunFolder, settings: RunSettings) -> None:
        world = World.joined()
        world.broadcast({"run": folder.name, "settings": settings.flat()})
        TorchrunLauncher.others_listen = False
        replica.shared_or_copied(folder, world)
        try:
            run_worker(folder, settings, world, threading.Event())
        except Interrupted:  # all have stopped after the same step
            TorchrunLauncher.others_listen = True
            raise
        TorchrunLauncher.others_listen = True


def _join() -> World:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if not dist.is_initialized():
        hosts.bind_gloo_towards(os.environ["MASTER_ADDR"])
        backend = backend_for("cuda" if torch.cuda.is_available() else "cpu")
        with _stdout_to_stderr():  # where torch 2.9's gloo would spoil --json
            dist.init_process_group(backend, timeout=TIMEOUT)
        atexit.register(dist.destroy_process_group)
    return World.joined()


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
