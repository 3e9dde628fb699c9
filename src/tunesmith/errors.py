"""Errors that the user can fix. Each says where, what went wrong, and what to do."""

from collections.abc import Iterable

from tunesmith import shell


class TunesmithError(Exception):
    """A problem and its remedy. The command line prints both and exits with status 2."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem, remedy)
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem}\n{self.remedy}"


class ConfigError(TunesmithError):
    """An option is unknown, or its value cannot be used."""


class DataError(TunesmithError):
    """The data cannot be read, or holds nothing to train on."""


class RewardError(DataError):
    """A reward function has failed, hung or exited. Every worker of a run raises it together."""


class ModelError(TunesmithError):
    """A model, tokenizer or adapter cannot be found or used."""


class RunError(TunesmithError):
    """A run folder cannot be written or resumed."""


class FitError(TunesmithError):
    """The job needs more memory than its budget, by the plan or after an OOM."""


class TrainingError(TunesmithError):
    """Training cannot continue with these settings."""


class TeacherError(TunesmithError):
    """The model that writes `teach`'s lessons cannot be reached, or writes nothing usable."""


class ExportError(TunesmithError):
    """An export cannot be written, or failed its check when read back."""


class StorageError(TunesmithError):
    """The disk is full, or refuses a read or a write."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run, after it saved a checkpoint."""


def gist(error: BaseException) -> str:
    """The first line of a library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:") if lines else type(error).__name__


def first_few(items: Iterable[object], most: int = 3) -> str:
    """The first `most` items for a message, and a count of the rest."""
    names = list(map(str, items))
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def shell_word(path: str) -> str:
    """A path as one printable word of a command, which a shell reads back as that path."""
    return shell.quote(f"./{path}" if path.startswith("-") else path)
