"""Running out of memory all the same: take the next levers, and do the work again."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from tunesmith.errors import FitError
from tunesmith.hardware import matmul, memory
from tunesmith.memory import search
from tunesmith.memory.estimate import Job
from tunesmith.memory.plan import Plan

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(slots=True)
class OomRecovery:
    job: Job
    plan: Plan
    device: torch.device

    def attempt(self, work: Callable[[], T], before_retry: Callable[[], None] | None = None) -> T:
        """Do `work`, which must be able to start again. `before_retry` follows the new plan."""
        prepare = None
        while True:
            try:
                if prepare:
                    prepare()
                return work()
            except Exception as error:
                if not memory.is_out_of_memory(error):
                    raise
                if self.job.workers > 1:  # the others are halfway through a step
                    raise FitError(
                        "A worker ran out of memory.",
                        "Go on with `tunesmith resume` and a lower --memory, or more --devices.",
                    ) from None
                if matmul.give_up_onednn(error):
                    log.warning("oneDNN is now off, which is slower. Resuming turns it on again.")
            # Only out here has the traceback let go of the failed attempt's tensors.
            memory.release_after_failure(self.device)
            self._tighten()
            prepare = before_retry

    def _tighten(self) -> None:
        tighter = search.tighten(self.job, self.plan.levers)
        if tighter is None:
            raise FitError(
                "Training ran out of memory, with every exact lever in use.",
                "Close other programs and resume, or train with a smaller --max-length.",
            )
        self.plan = replace(
            self.plan,
            levers=tighter,
            keep_pages=False,
            peak_memory_bytes=search.peak(self.job, tighter),
        )
        log.warning(
            f"Out of memory. Going on, to the same result, with {self.plan.describe_levers()}."
        )
