"""The machine that a run is planned for: this one, a cluster's worker, or a data sheet's."""

import os
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from tunesmith.backends import machines, memory
from tunesmith.backends.devices import Compute, check_count, choose_compute
from tunesmith.backends.machines import Machine
from tunesmith.config import Settings
from tunesmith.models.sources import ModelSource
from tunesmith.ops.nf4 import bitsandbytes


class RemoteMachine(Protocol):
    """A machine other than the one on which the plan is made."""

    def describe(self, asked: Settings, stored: torch.dtype | None) -> Machine:
        """One worker's share of it, for a model whose weights are `stored` in that type."""


@dataclass(frozen=True, slots=True)
class NamedHardware:
    """Hardware that is known from its data sheet. `devices` counts its GPUs or its chips."""

    name: str

    def describe(self, asked: Settings, stored: torch.dtype | None) -> Machine:
        precision = None if asked.parallel.precision == "auto" else asked.parallel.precision
        one = machines.other_machine(self.name, precision, asked.placement.memory_bytes)
        return replace(one, chips=one.chips * (asked.parallel.devices or 1))


def compute_for(asked: Settings, base: ModelSource, remote: RemoteMachine | None) -> Compute:
    """The device and precision in this process, which for a remote run only runs the probe."""
    if remote:
        return Compute(memory.CPU, "fp32")
    return choose_compute(
        asked.parallel.device, asked.parallel.precision, _stored(asked, base), asked.parallel.matmul
    )


def frozen_place(
    asked: Settings, base: ModelSource, compute: Compute, remote: RemoteMachine | None
) -> dict[str, object]:
    """The settings `device`, `precision` and `matmul`, with each `auto` resolved."""
    other = remote.describe(asked, _stored(asked, base)) if remote else None
    kind, chosen = (other.kind, other) if other else (compute.device.type, compute)
    return {"device": kind, "precision": chosen.precision, "matmul": chosen.matmul}


def machine_for(
    asked: Settings, base: ModelSource, compute: Compute, remote: RemoteMachine | None
) -> Machine:
    """The memory and speed that one worker of the run will have."""
    if remote:
        return remote.describe(asked, _stored(asked, base))
    if asked.model.quantize == "nf4" or asked.optimizer.name != "adamw":
        bitsandbytes()  # fails now if it is missing, and counts in the baseline if not
    # torchrun and Ray tell each worker how many share its host.
    workers = min(asked.parallel.devices or 1, int(os.environ.get("LOCAL_WORLD_SIZE", 2**16)))
    check_count(compute.device, workers)
    return machines.this_machine(compute, asked.placement.memory_bytes, workers)


def _stored(asked: Settings, base: ModelSource) -> torch.dtype | None:
    return torch.bfloat16 if asked.model.from_scratch else base.stored_dtype  # nothing to round yet
