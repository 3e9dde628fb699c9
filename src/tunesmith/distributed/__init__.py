"""Starting copies of the one loop: on this machine, under torchrun, or on a Ray cluster."""

import os
from contextlib import AbstractContextManager, nullcontext

from tunesmith import extras
from tunesmith.config import Settings
from tunesmith.distributed import torchrun
from tunesmith.distributed.local import LocalCrew
from tunesmith.training.starting import Crew


def hire(asked: Settings) -> AbstractContextManager[Crew | None]:
    """None if this process trains alone."""
    if torchrun.workers():
        return nullcontext(torchrun.Colleagues())
    if asked.ray not in (None, "none"):
        if asked.ray == "local":  # Ray reads this once, when it is imported
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        extras.require("ray.train.torch", "'ray[train]'", "--ray")
        from tunesmith.distributed import ray_train

        return ray_train.hired(asked)
    return nullcontext(LocalCrew() if (asked.devices or 1) > 1 else None)
