"""`--devices N`: workers on this machine, started afresh and watched by this process."""

import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from tunesmith.config import RunSettings
from tunesmith.distributed.launcher import WorkersLauncher
from tunesmith.distributed.relay import Listener
from tunesmith.errors import Interrupted, TrainingError
from tunesmith.runs.folder import RunFolder
from tunesmith.training import signals

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

Worker = subprocess.Popen[bytes]


class LocalLauncher(WorkersLauncher):
    """Trains in one new process for each device."""

    def run_workers(self, folder: RunFolder, settings: RunSettings) -> None:
        stop, size = threading.Event(), settings.parallel.devices
        with ExitStack() as stack:
            # They meet in a file, so nothing but gloo's own sockets listens, and on loopback.
            meeting = Path(stack.enter_context(tempfile.TemporaryDirectory()), "meeting")
            stack.enter_context(signals.deferred(stop))
            workers = []
            for rank in range(size):
                arguments = [
                    folder.name,
                    str(meeting),
                    settings.parallel.device,
                    str(rank),
                    str(size),
                ]
                workers.append(stack.enter_context(_start(arguments, size)))
                stack.callback(workers[-1].kill)
            listener = Listener()
            stack.callback(listener.end_tasks)
            failed = _watch(workers, listener, stop)
        if failed is None:
            return
        if listener.verdict:
            raise listener.verdict
        resume = folder.resume_command
        if stop.is_set():
            raise Interrupted(f"Stopped.\nGo on with: {resume}")
        if killed := [worker.returncode for worker in failed if worker.returncode < 0]:
            if settings.parallel.device == "cuda" and killed[0] == -signal.SIGABRT:
                raise TrainingError(
                    "A worker was ended by SIGABRT, as when NCCL gives up waiting for another GPU.",
                    f"Go on from the last checkpoint with `{resume}`. NCCL_DEBUG=INFO says more.",
                )
            raise TrainingError(
                f"A worker was ended by {signal.Signals(-killed[0]).name}, as when the system runs "
                "out of memory.",
                f"Go on from the last checkpoint with `{resume}`, perhaps with a lower --memory.",
            )
        raise next(iter(listener.failures), RuntimeError("A worker has failed."))


def _start(arguments: Sequence[str], size: int) -> Worker:
    environment = os.environ | {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size)),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
        "LOCAL_WORLD_SIZE": str(size),
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "tunesmith.distributed.worker", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,  # Ctrl-C is for this process to answer
    )


def _watch(workers: list[Worker], listener: Listener, stop: threading.Event) -> list[Worker] | None:
    """Relay the workers' messages until all end well (None), or one fails (those that ended)."""
    lines: queue.SimpleQueue[bytes | Worker] = queue.SimpleQueue()

    def read(worker: Worker) -> None:
        with suppress(ValueError):  # the pipe was closed under it
            for line in worker.stdout or ():
                lines.put(line if line.endswith(b"\n") else worker)
        lines.put(worker)

    for worker in workers:
        threading.Thread(target=read, args=(worker,), daemon=True).start()
    running, told, failed = set(workers), False, False
    while running:
        if stop.is_set() and not told:
            told = True
            for worker in running:
                worker.terminate()
        try:
            heard = lines.get(timeout=1 if failed else 0.1)
        except queue.Empty:
            if failed:  # the others have had time to say why
                break
            continue
        if isinstance(heard, bytes):
            listener.hear(heard)
        else:
            running.discard(heard)
            failed |= heard.wait() != 0
    return [worker for worker in workers if worker not in running] if failed else None
