"""Objectives: what a step minimises. One training loop serves all of them."""

from tunesmith.config import RunSettings
from tunesmith.objectives.base import Loss, Objective
from tunesmith.objectives.kl import AnchoredSFT
from tunesmith.objectives.sft import SFT

__all__ = ["SFT", "Loss", "Objective", "choose_objective"]


def choose_objective(settings: RunSettings) -> Objective:
    """The objective of a run. Full training has no base model left to hold anchors to."""
    return AnchoredSFT() if settings.method == "lora" else SFT()
