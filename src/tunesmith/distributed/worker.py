"""The program that each of `--devices N` runs. Its standard output carries the relay."""

import os
import sys
import threading
from pathlib import Path

import torch
from torch import distributed as dist

from tunesmith.backends import world
from tunesmith.distributed import relay
from tunesmith.runs.folder import RunFolder


def main(run: str, meeting: str, device: str, rank: int, size: int) -> None:
    threading.Thread(target=_outlive_no_parent, daemon=True).start()
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        world.backend_for(device), Path(meeting).as_uri(), world.TIMEOUT, size, rank
    )
    folder = RunFolder(run)
    error = relay.work(
        folder,
        folder.read_settings(),
        world.World(rank, size),
        threading.Event(),
        lambda line: print(line, file=channel),
    )
    os._exit(1 if error else 0)  # a polite exit would wait for workers that may be gone


def _outlive_no_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
