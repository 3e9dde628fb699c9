"""Launching the one training loop: in this process, in local workers, under torchrun or on Ray."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext

from tunesmith import extras
from tunesmith.config import Settings
from tunesmith.distributed import torchrun
from tunesmith.distributed.launcher import InProcessLauncher, WorkersLauncher
from tunesmith.distributed.local import LocalLauncher
from tunesmith.errors import ConfigError


def open_launcher(asked: Settings) -> AbstractContextManager[InProcessLauncher | WorkersLauncher]:
    """The launcher for these settings. A Ray cluster stays connected for the whole block."""
    address, devices = asked.parallel.ray, asked.parallel.devices or 1
    if sys.platform == "win32" and devices > 1 and address in (None, "none", "local"):
        raise ConfigError(
            f"Windows trains on one device, not on {devices}: it has no NCCL, and no way to "
            "ask a worker process to save and stop.",
            "Use --devices 1, or run tunesmith in WSL 2.",
        )
    if torchrun.workers():
        return nullcontext(torchrun.TorchrunLauncher())
    if address not in (None, "none"):
        if address == "local":  # Ray reads this once, when it is imported
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        extras.require("ray.train.torch", "'ray[train]'", "--ray")
        from tunesmith.distributed import ray_train

        return ray_train.open_launcher(asked)
    return nullcontext(LocalLauncher() if devices > 1 else InProcessLauncher())
