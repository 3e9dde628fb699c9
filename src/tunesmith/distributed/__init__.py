"""Launching the one training loop: in this process, in local workers, under torchrun or on Ray."""

import os
from contextlib import AbstractContextManager, nullcontext

from tunesmith import extras
from tunesmith.config import Settings
from tunesmith.distributed import torchrun
from tunesmith.distributed.launcher import InProcessLauncher, Launcher
from tunesmith.distributed.local import LocalLauncher


def open_launcher(asked: Settings) -> AbstractContextManager[Launcher]:
    """The launcher for these settings. A Ray cluster stays connected for the whole block."""
    if torchrun.workers():
        return nullcontext(torchrun.TorchrunLauncher())
    if asked.ray not in (None, "none"):
        if asked.ray == "local":  # Ray reads this once, when it is imported
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        extras.require("ray.train.torch", "'ray[train]'", "--ray")
        from tunesmith.distributed import ray_train

        return ray_train.open_launcher(asked)
    return nullcontext(LocalLauncher() if (asked.devices or 1) > 1 else InProcessLauncher())
