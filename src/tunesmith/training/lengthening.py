"""Changing a run's length: the steps it has taken keep their rates, and a new cycle follows."""

import logging
import math

from tunesmith.config import ResumeOptions, RunSettings
from tunesmith.errors import ConfigError, RunError, shell_word
from tunesmith.runs.folder import RunFolder
from tunesmith.setup import defaults
from tunesmith.training import resume
from tunesmith.training.lr_schedule import LRSchedule

log = logging.getLogger(__name__)

_FEWEST_EVALUATIONS = 4


def with_new_length(folder: RunFolder, settings: RunSettings, asked: ResumeOptions) -> RunSettings:
    """The run's settings with the length that is asked for. Nothing is written to the run.

    The schedule is spelled out as `phases`, so that its config still repeats the whole run exactly.
    """
    if not (asked.epochs or asked.max_steps):
        return settings
    if asked.epochs and asked.max_steps:
        raise ConfigError("--epochs and --max-steps both say how long to train.", "Leave one out.")
    if asked.epochs and settings.data.stream:
        raise ConfigError("A stream has no epochs.", "Say how long to train with --max-steps.")
    examples, batch = resume.count_examples(folder, settings), settings.optimizer.batch_size
    steps = defaults.total_steps(
        settings.optimizer.max_steps, settings.optimizer.epochs, examples, batch
    )
    wanted = defaults.total_steps(asked.max_steps, asked.epochs, examples, batch)
    summary = folder.read_summary()
    if wanted == steps or (summary and wanted == summary.steps):
        return settings
    if wanted < (passed := summary.steps if summary else folder.saved_step):
        raise ConfigError(
            f"{folder.name} has taken {passed:,} steps, and this would end it at {wanted:,}.",
            f"Give the new total, with what the run has already: --max-steps {passed} or more. "
            "For a shorter run, train again.",
        )
    if summary and not folder.has_checkpoint:
        raise RunError(
            f"{folder.name} has no checkpoint, and so no optimizer state to go on with.",
            f"Train its result further: tunesmith train {shell_word(folder.name)} DATA -o NEW",
        )
    changes = {"epochs": asked.epochs, "max_steps": asked.max_steps, "max_tokens": None}
    changes |= {"patience": None} if summary and summary.stopped_early else {}
    if wanted > steps:
        schedule = LRSchedule.of(settings, steps).lengthened(settings, wanted)
        log.info(f"The run grows from {steps:,} steps to {wanted:,}. {_describe(schedule, steps)}")
    else:
        schedule = LRSchedule.of(settings, steps).shortened(settings, passed, wanted)
        log.info(
            f"The run shrinks from {steps:,} steps to {wanted:,}. The {passed:,} that it has taken "
            f"keep their learning rates, and it ends at {schedule.rate(wanted):.1e}."
        )
        if settings.evaluation.every > wanted:  # or there would be no best step to choose
            changes["eval_every"] = math.ceil(wanted / _FEWEST_EVALUATIONS)
    return settings.replace(**changes | {"phases": list(schedule.phases)})


def _describe(schedule: LRSchedule, old_steps: int) -> str:
    peak = max(map(schedule.rate, range(old_steps + 1, schedule.steps + 1)))
    return (
        f"The first {old_steps:,} keep their learning rates, which end at "
        f"{schedule.rate(old_steps):.1e}. The new steps are a cycle of their own, which peaks at "
        f"{peak:.1e} and ends at {schedule.rate(schedule.steps):.1e}. So the loss may rise at "
        "first, and the result is not quite that of a run which was this long from the start."
    )
