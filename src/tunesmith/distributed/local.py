"""`--devices N`: worker processes on this machine, whose standard output carries the relay."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import torch
from torch import distributed as dist

from tunesmith.backends import BACKENDS
from tunesmith.backends.world import TIMEOUT, World
from tunesmith.config import RunSettings
from tunesmith.distributed import relay
from tunesmith.distributed.launcher import WorkersLauncher
from tunesmith.errors import Interrupted, TrainingError
from tunesmith.runs.folder import RunFolder
from tunesmith.training import signals

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}

_PROGRAM = "import pkgutil, sys; pkgutil.resolve_name(sys.argv[1])(*sys.argv[2:])"
_Process = subprocess.Popen[bytes]


class LocalLauncher(WorkersLauncher):
    """Trains in one new process for each device."""

    def run_workers(self, folder: RunFolder, settings: RunSettings) -> None:
        stop, size = threading.Event(), settings.parallel.devices
        with ExitStack() as stack:
            # They meet in a file, so nothing but gloo's own sockets listens, and on loopback.
            meeting = Path(stack.enter_context(tempfile.TemporaryDirectory()), "meeting")
            stack.enter_context(signals.deferred(stop))
            arguments = (folder.name, meeting.as_uri())
            workers = [start(stack, _work, rank, size, *arguments) for rank in range(size)]
            listener = stack.enter_context(relay.Listener())
            statuses = _watch(workers, listener, stop)
        if not any(statuses):
            return
        listener.raise_our_error()
        resume = folder.resume_command
        if stop.is_set():
            raise Interrupted(f"Stopped.\nGo on with: {resume}")
        if min(statuses) < 0:
            name = signal.Signals(-min(statuses)).name
            cause, advice = "the system runs out of memory", "A lower --memory may help."
            if name == "SIGABRT" and "nccl" in BACKENDS[settings.parallel.device].process_group:
                cause = "NCCL gives up waiting for another GPU"
                advice = "NCCL_DEBUG=INFO says more."
            raise TrainingError(
                f"A worker was ended by {name}, as when {cause}.",
                f"Go on from the last checkpoint with `{resume}`. {advice}",
            )
        raise next(iter(listener.failures), RuntimeError("A worker has failed."))


def start(
    stack: ExitStack, function: Callable[..., None], rank: int, size: int, *arguments: str
) -> _Process:
    """Call `function` in a new process, which has its share of the cores and ends with `stack`."""
    threads = max(1, torch.get_num_threads() // size)
    own = {"OMP_NUM_THREADS": str(threads), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)}
    name = f"{function.__module__}:{function.__name__}"
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, name, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | ON_LOOPBACK | own,
        start_new_session=True,  # Ctrl-C is for this process to answer
    )
    stack.callback(stack.enter_context(process).kill)
    return process


def connect(hear: Callable[[str], object] = lambda _: None) -> relay.Send:
    """In a worker: `hear` the parent's lines, and exit with it. Returns how to send it a line."""

    def listen() -> None:
        # Not sys.stdin, whose lock a forked child or the interpreter's exit would wait for.
        for line in os.fdopen(os.dup(sys.stdin.fileno())):
            hear(line)
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return partial(print, file=channel)


def _watch(workers: list[_Process], listener: relay.Listener, stop: threading.Event) -> list[int]:
    """Relay the workers' messages until all have ended, or one fails. Returns the exit statuses."""

    def read(worker: _Process) -> None:
        with suppress(ValueError):  # the pipe was closed, or a kill has cut its last line short
            for line in worker.stdout or ():
                listener.hear(line)

    readers = [threading.Thread(target=read, args=(one,), daemon=True) for one in workers]
    for reader in readers:
        reader.start()
    statuses: list[int | None] = [None]
    are_told = False
    while None in statuses and not any(statuses):
        if stop.is_set() and not are_told:
            are_told = True
            for worker in workers:
                worker.terminate()
        time.sleep(0.1)
        statuses = [worker.poll() for worker in workers]
    for reader in readers:
        reader.join(1 if any(statuses) else None)  # after a failure, a second to say why
    return [worker.poll() or 0 for worker in workers]


def _work(run: str, meeting: str) -> None:
    """The program of one worker."""
    send, folder = connect(), RunFolder(run)
    settings = folder.read_settings()
    world = World(int(os.environ["LOCAL_RANK"]), settings.parallel.devices)
    backend = BACKENDS[settings.parallel.device]
    backend.select(world.rank)
    dist.init_process_group(backend.process_group, meeting, TIMEOUT, world.size, world.rank)
    error = relay.work(folder, settings, world, threading.Event(), send)
    os._exit(1 if error else 0)  # a polite exit would wait for workers that may be gone
