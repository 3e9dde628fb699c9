"""The predictions that have been made so far, kept so that a stopped job can go on."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from tunesmith.errors import StorageError, gist

FORMAT = 1


class Outcome(NamedTuple):
    """What became of one row."""

    prediction: str | None
    probability: float | None = None
    error: str | None = None
    is_cut: bool = False


class Journal:
    """Outcomes by the numbers of their rows, in SQLite. They may come in any order."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM outcomes").fetchone()[0])

    def __contains__(self, number: int) -> bool:
        found = self._database.execute("SELECT 1 FROM outcomes WHERE number = ?", (number,))
        return found.fetchone() is not None

    def __iter__(self) -> Iterator[Outcome]:
        rows = self._database.execute("SELECT * FROM outcomes ORDER BY number")
        return (Outcome(*row[1:]) for row in rows)

    def add(self, number: int, outcome: Outcome) -> None:
        """Record a row's outcome. It is safe from a kill after the next `commit`."""
        self._database.execute("INSERT INTO outcomes VALUES (?, ?, ?, ?, ?)", (number, *outcome))

    def commit(self) -> None:
        """Put all that has been added on the disk."""
        self._database.commit()


@contextmanager
def journal_for(output: Path, job: str, overwrite: bool) -> Iterator[Journal]:
    """The journal of the `job` that will write `output`. It is deleted if the block ends well.

    Its name leaves out the output's suffix, so that another file type can take the same outcomes.
    """
    path = output.with_suffix(".unfinished.sqlite")
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            _claim(database, path, job, overwrite)
            journal = Journal(database)
            try:
                yield journal
            finally:
                journal.commit()
    except sqlite3.Error as error:
        raise StorageError(
            f"{path} cannot be used: {gist(error)}.",
            "Wait for any other `predict` that writes it, or name another file with -o.",
        ) from error
    path.unlink()


def _claim(database: sqlite3.Connection, path: Path, job: str, overwrite: bool) -> None:
    database.executescript(
        """
        PRAGMA locking_mode = EXCLUSIVE;
        CREATE TABLE IF NOT EXISTS job (format, digest);
        CREATE TABLE IF NOT EXISTS outcomes (
            number INTEGER PRIMARY KEY, prediction, probability, error, is_cut
        );
        """
    )
    if database.execute("SELECT * FROM job").fetchone() != (FORMAT, job):
        if len(Journal(database)) and not overwrite:
            raise StorageError(
                f"{path} holds unfinished predictions, of another model, data or options.",
                "Run the command as it was, or start again with --overwrite.",
            )
        database.execute("DELETE FROM outcomes")
    database.execute("DELETE FROM job")  # a write, which takes the lock
    database.execute("INSERT INTO job VALUES (?, ?)", (FORMAT, job))
    database.commit()
