"""Lengthening a run: the steps that it had keep their rates, and a new cycle follows them."""

import logging

from tunesmith.config import ResumeOptions, RunSettings
from tunesmith.errors import ConfigError, RunError, shell_word
from tunesmith.runs.folder import RunFolder
from tunesmith.setup import defaults
from tunesmith.training import resume
from tunesmith.training.lr_schedule import LRSchedule

log = logging.getLogger(__name__)


def lengthen(folder: RunFolder, settings: RunSettings, asked: ResumeOptions) -> RunSettings:
    """Give a locked run the length that is asked for, and reopen it if it had finished.

    The schedule is saved as `phases`, so that its config still repeats the whole run exactly.
    """
    if asked.epochs and asked.max_steps:
        raise ConfigError("--epochs and --max-steps both say how long to train.", "Leave one out.")
    if asked.epochs and settings.stream:
        raise ConfigError("A stream has no epochs.", "Say how long to train with --max-steps.")
    examples, batch = resume.count_examples(folder, settings), settings.batch_size
    steps = defaults.total_steps(settings.max_steps, settings.epochs, examples, batch)
    wanted = defaults.total_steps(asked.max_steps, asked.epochs, examples, batch)
    if wanted == steps:
        return settings
    if wanted < steps:
        raise ConfigError(
            f"{folder.name} is {steps:,} steps long, and this would make it {wanted:,}.",
            "Give the new total, with what the run has already. For a shorter run, train again.",
        )
    summary = folder.read_summary()
    if summary and not folder.has_checkpoint:
        raise RunError(
            f"{folder.name} has no checkpoint, and so no optimizer state to go on with.",
            f"Train its result further: tunesmith train {shell_word(folder.name)} DATA -o NEW",
        )
    changes = {"epochs": asked.epochs, "max_steps": asked.max_steps, "max_tokens": None}
    changes |= {"patience": None} if summary and summary.stopped_early else {}
    schedule = LRSchedule.of(settings, steps).lengthened(settings, wanted)
    longer = settings.model_copy(update=changes | {"phases": list(schedule.phases)})
    if summary:
        log.info(f"Its result so far is kept in {folder.reopen(summary)}.")
    folder.write_settings(longer)
    log.info(_describe(schedule, steps))
    return longer


def _describe(schedule: LRSchedule, old_steps: int) -> str:
    new = range(old_steps + 1, schedule.steps + 1)
    peak = max(map(schedule.rate, new))
    return (
        f"The run grows from {old_steps:,} steps to {schedule.steps:,}. The first {old_steps:,} "
        f"keep their learning rates, which end at {schedule.rate(old_steps):.1e}. The new steps "
        f"are a cycle of their own, which peaks at {peak:.1e} and ends at "
        f"{schedule.rate(schedule.steps):.1e}. So the loss may rise at first, and the result "
        "is not quite that of a run which was this long from the start."
    )
