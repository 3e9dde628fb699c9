"""Launching training and prediction: in this process, in local workers, or on a cluster."""

import os
from contextlib import AbstractContextManager, nullcontext

from tunesmith import extras
from tunesmith.errors import ConfigError
from tunesmith.runs.folder import RunFolder


def workers() -> int | None:
    """The world size, if this process is one of several that torchrun has started."""
    size = int(os.environ.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in os.environ else 1
    return size if size > 1 else None


def follows() -> bool:
    """Whether this process is one of torchrun's, other than rank 0."""
    return workers() is not None and os.environ["RANK"] != "0"


def count(asked: int | None) -> int | None:
    """The `devices` of this call, which under torchrun is its world size."""
    if (size := workers()) and asked not in (None, size):
        raise ConfigError(
            f"torchrun has started {size} workers, and devices is {asked}.", "Leave --devices out."
        )
    return size or asked


def uses_ray(address: str | None) -> bool:
    """Whether `--ray` names a cluster. If so, Ray is imported, or the user told to install it."""
    if address in (None, "none"):
        return False
    if address == "local":  # Ray reads this once, when it is imported
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    extras.require("ray.train.torch", "'ray[train]'", "--ray")
    return True


def leading(folder: RunFolder) -> AbstractContextManager[None]:
    """Under torchrun, rank 0's side of a run. Otherwise it does nothing, and imports no torch."""
    if not workers():
        return nullcontext()
    from tunesmith.distributed import torchrun

    return torchrun.leading(folder)
