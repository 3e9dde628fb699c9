"""The predictions that have been made so far, kept so that a stopped job can go on."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tunesmith import storage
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

    def __iter__(self) -> Iterator[Outcome]:
        rows = self._database.execute("SELECT * FROM outcomes ORDER BY number")
        return map(_outcome, rows)

    def get(self, number: int) -> Outcome | None:
        """A row's outcome, if it has one."""
        query = "SELECT * FROM outcomes WHERE number = ?"
        found = self._database.execute(query, (number,)).fetchone()
        return _outcome(found) if found else None

    def images_of(self, number: int) -> str | None:
        """The hash of the images that a row was answered with, if it had any."""
        query = "SELECT digest FROM images WHERE number = ?"
        found = self._database.execute(query, (number,)).fetchone()
        return found[0] if found else None

    def add(self, number: int, outcome: Outcome, images: str | None = None) -> None:
        """Record a row's outcome. It is safe from a kill after the next `commit`."""
        self._database.execute("REPLACE INTO outcomes VALUES (?, ?, ?, ?, ?)", (number, *outcome))
        if images:
            self._database.execute("REPLACE INTO images VALUES (?, ?)", (number, images))

    def commit(self) -> None:
        """Put all that has been added on the disk."""
        self._database.commit()


def _outcome(row: tuple[Any, ...]) -> Outcome:
    _, prediction, probability, error, is_cut = row
    return Outcome(prediction, probability, error, bool(is_cut))


@contextmanager
def journal_for(
    output: Path, job: str, overwrite: bool, allowed: int = storage.UNRESTRICTED
) -> Iterator[Journal]:
    """The journal of the `job` that will write `output`. It is deleted if the block ends well.

    Its name leaves out the output's suffix, so that another file type can take the same outcomes.
    It has at most the `allowed` permissions.
    """
    path = output.with_suffix(".unfinished.sqlite")
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            storage.restrict(path, allowed)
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
        CREATE TABLE IF NOT EXISTS images (number INTEGER PRIMARY KEY, digest);
        """
    )
    if database.execute("SELECT * FROM job").fetchone() != (FORMAT, job):
        if len(Journal(database)) and not overwrite:
            raise StorageError(
                f"{path} holds unfinished predictions, of another model, data or options.",
                "Run the command as it was, or start again with --overwrite.",
            )
        database.execute("DELETE FROM outcomes")
        database.execute("DELETE FROM images")
    database.execute("DELETE FROM job")  # a write, which takes the lock
    database.execute("INSERT INTO job VALUES (?, ?)", (FORMAT, job))
    database.commit()
