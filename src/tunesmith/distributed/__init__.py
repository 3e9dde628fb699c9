"""Starting copies of the one loop: on this machine, under torchrun, or on a Ray cluster."""

import os
from contextlib import AbstractContextManager, nullcontext

from tunesmith import extras
from tunesmith.config import Settings
from tunesmith.distributed import torchrun
from tunesmith.distributed.local import LocalLauncher
from tunesmith.training.starting import Launcher


def open_launcher(asked: Settings) -> AbstractContextManager[Launcher | None]:
    """None if this process trains alone."""
    if torchrun.workers():
        return nullcontext(torchrun.TorchrunLauncher())
    if asked.ray not in (None, "none"):
        if asked.ray == "local":  # Ray reads this once, when it is imported
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        extras.require("ray.train.torch", "'ray[train]'", "--ray")
        from tunesmith.distributed import ray_train

        return ray_train.open_launcher(asked)
    return nullcontext(LocalLauncher() if (asked.devices or 1) > 1 else None)
