"""Objectives: what a step minimises. One training loop serves all of them."""

from tunesmith.config import PAIRWISE
from tunesmith.objectives.base import Objective, RunContext
from tunesmith.objectives.distill import Distill
from tunesmith.objectives.grpo import GRPO
from tunesmith.objectives.kl import AnchoredSFT
from tunesmith.objectives.kto import KTO
from tunesmith.objectives.preference import Pairwise
from tunesmith.objectives.sft import SFT


def choose_objective(run: RunContext) -> Objective:
    """The objective of a run."""
    settings = run.spec.settings
    if settings.objective.name in PAIRWISE:
        return Pairwise(run)
    if settings.objective.name == "kto":
        return KTO(run)
    if settings.objective.name == "grpo":
        return GRPO(run)
    if settings.objective.name == "distill" and not settings.objective.teacher_writes:
        return Distill(run)
    # Full training has no base model left to hold anchors to.
    return AnchoredSFT() if settings.model.method == "lora" else SFT()
