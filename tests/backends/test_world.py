import multiprocessing
import re
import sys
import threading
from datetime import timedelta

import pytest
import torch
from torch import distributed as dist

from tunesmith.backends import BACKENDS, world


def work(meeting, kind, rank):
    """Both workers reduce once. Then rank 0 does so again, and rank 1 hangs."""
    backend = BACKENDS[kind]
    backend.select(rank)
    dist.init_process_group(backend.process_group, meeting.as_uri(), world.TIMEOUT, 2, rank)
    backend.collective_timeout = timedelta(seconds=2)  # on a CPU, gloo stands in for NCCL
    own, gradient = world.World.joined(), torch.ones(4, device=kind)
    own.all_reduce([gradient])
    if rank:
        threading.Event().wait()
    dist.all_reduce(gradient, group=world.device_group(gradient.device))  # as FSDP does
    gradient.tolist()


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_collective_gives_up_on_a_worker_that_hangs(tmp_path, monkeypatch, capfd, kind):
    if kind == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo0" if sys.platform == "darwin" else "lo")
    spawn, meeting = multiprocessing.get_context("spawn"), tmp_path / "meeting"
    waiting, hanging = (spawn.Process(target=work, args=(meeting, kind, n)) for n in (0, 1))
    try:
        waiting.start(), hanging.start()
        waiting.join(300)
        assert waiting.exitcode not in (None, 0)
        assert hanging.is_alive()
        assert re.search("timed out|timeout", capfd.readouterr().err, re.IGNORECASE)
    finally:
        waiting.kill(), hanging.kill()
