"""Under torchrun every process runs the command. The first gets the run ready while others wait."""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

import torch
from torch import distributed as dist

from tunesmith.config import RunSettings
from tunesmith.distributed import relay
from tunesmith.errors import ConfigError, Interrupted
from tunesmith.hardware.world import TIMEOUT, World, backend_for
from tunesmith.runs.folder import RunFolder, Summary
from tunesmith.training import starting

Outcome = tuple[RunFolder, Summary]


def workers() -> int | None:
    """How many there are, if this is one of several."""
    size = int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    return size if size > 1 else None


def follows() -> bool:
    return workers() is not None and os.environ["RANK"] != "0"


def count(asked: int | None) -> int | None:
    """The `devices` of this call."""
    if (size := workers()) and asked not in (None, size):
        raise ConfigError(
            f"torchrun has started {size} workers, and devices is {asked}.", "Leave --devices out."
        )
    return size or asked


def together(lead: Callable[[], Outcome]) -> Outcome:
    """Only the first process calls `lead`. All of them return what it does."""
    if not workers():
        return lead()
    world = _join()
    if not world.is_main:
        return _follow(world)
    TorchrunLauncher.are_waiting = True
    try:
        folder, summary = lead()
    except BaseException as error:
        if TorchrunLauncher.are_waiting:
            world.broadcast({"failure": relay.describe(error)})
        raise
    world.broadcast({"done": folder.name, "summary": asdict(summary)})
    return folder, summary


class TorchrunLauncher:
    remote_machine = None
    are_waiting = False  # for the leader's word; in mid-run they could not hear it

    def run(self, folder: RunFolder, settings: RunSettings) -> None:
        world = World.joined()
        world.broadcast({"run": folder.name, "settings": settings.model_dump()})
        TorchrunLauncher.are_waiting = False
        try:
            starting.run_worker(folder, settings, world, threading.Event())
        except Interrupted:  # all have stopped after the same step
            TorchrunLauncher.are_waiting = True
            raise
        TorchrunLauncher.are_waiting = True


def _join() -> World:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if not dist.is_initialized():
        backend = backend_for("cuda" if torch.cuda.is_available() else "cpu")
        dist.init_process_group(backend, timeout=TIMEOUT)
        atexit.register(dist.destroy_process_group)
    return World.joined()


def _follow(world: World) -> Outcome:
    while "run" in (word := world.broadcast(None)):
        # torchrun ends all once one has ended, so none may leave before the leader has saved.
        with relay.forwarding(lambda _: None), suppress(Interrupted):
            starting.run_worker(
                RunFolder(word["run"]),
                RunSettings.parse(word["settings"]),
                world,
                threading.Event(),
            )
    if "failure" in word:
        raise relay.revive(*word["failure"])
    return RunFolder(word["done"]).fetch(), Summary(**word["summary"])
