"""Launching the one training loop: in this process, in local workers, under torchrun or on Ray."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext

from tunesmith import extras
from tunesmith.config import Settings
from tunesmith.distributed import torchrun
from tunesmith.distributed.launcher import InProcessLauncher, Launcher
from tunesmith.distributed.local import LocalLauncher
from tunesmith.errors import ConfigError


def open_launcher(asked: Settings) -> AbstractContextManager[Launcher]:
    """The launcher for these settings. A Ray cluster stays connected for the whole block."""
    is_on_ray, has_workers = (
        asked.parallel.ray not in (None, "none"),
        (asked.parallel.devices or 1) > 1,
    )
    if sys.platform == "win32" and has_workers and (asked.ray == "local" or not is_on_ray):
        raise ConfigError(
            f"Windows trains on one device, not on {asked.devices}: it has no NCCL, and no way to "
            "ask a worker process to save and stop.",
            "Use --devices 1, or run tunesmith in WSL 2.",
        )
    if torchrun.workers():
        return nullcontext(torchrun.TorchrunLauncher())
    if is_on_ray:
        if asked.parallel.ray == "local":  # Ray reads this once, when it is imported
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        extras.require("ray.train.torch", "'ray[train]'", "--ray")
        from tunesmith.distributed import ray_train

        return ray_train.open_launcher(asked)
    return nullcontext(LocalLauncher() if has_workers else InProcessLauncher())
