"""The predictions that have been made so far, kept so that a stopped job can go on."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from tunesmith import storage
from tunesmith.errors import StorageError, gist

FORMAT = 1

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
CREATE TABLE IF NOT EXISTS job (format, digest);
CREATE TABLE IF NOT EXISTS outcomes (
    number INTEGER PRIMARY KEY, prediction, probability, error, is_cut
);
CREATE TABLE IF NOT EXISTS images (number INTEGER PRIMARY KEY, digest);
CREATE TABLE IF NOT EXISTS reasonings (number INTEGER PRIMARY KEY, reasoning);
"""


class Outcome(NamedTuple):
    """What became of one row."""

    prediction: str | None
    probability: float | None = None
    error: str | None = None
    is_cut: bool = False
    reasoning: str | None = None


class Journal:
    """Each row's outcome by the row's number, in SQLite. Outcomes may be added in any order."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(_SCHEMA)

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM outcomes").fetchone()[0])

    def __iter__(self) -> Iterator[Outcome]:
        return self._outcomes("ORDER BY number")

    def get(self, number: int) -> Outcome | None:
        """A row's outcome, if it has one."""
        return next(self._outcomes("WHERE number = ?", number), None)

    def images_of(self, number: int) -> str | None:
        """The hash of the images that a row was answered with, if it had any."""
        query = "SELECT digest FROM images WHERE number = ?"
        found = self._database.execute(query, (number,)).fetchone()
        return found[0] if found else None

    def counts(self) -> tuple[int, int]:
        """The number of rows that have failed, and of replies that were cut."""
        query = "SELECT count(error), sum(is_cut) FROM outcomes"
        failed, cut = self._database.execute(query).fetchone()
        return failed, cut

    def add(self, number: int, outcome: Outcome, images: str | None = None) -> None:
        """Record a row's outcome. It survives a kill after the next `commit`."""
        *usual, reasoning = outcome
        self._database.execute("REPLACE INTO outcomes VALUES (?, ?, ?, ?, ?)", (number, *usual))
        self._database.execute("REPLACE INTO reasonings VALUES (?, ?)", (number, reasoning))
        if images:
            self._database.execute("REPLACE INTO images VALUES (?, ?)", (number, images))

    def commit(self) -> None:
        """Write the added outcomes to the disk."""
        self._database.commit()

    def _outcomes(self, clause: str, *values: int) -> Iterator[Outcome]:
        query = f"SELECT * FROM outcomes LEFT JOIN reasonings USING (number) {clause}"
        for _, *usual, is_cut, reasoning in self._database.execute(query, values):
            yield Outcome._make((*usual, bool(is_cut), reasoning))


@contextmanager
def journal_for(
    output: Path, job: str, overwrite: bool, allowed: int = storage.UNRESTRICTED
) -> Iterator[Journal]:
    """Open the journal beside `output`, and delete it if the block succeeds.

    `job` is the hash that a resumed job must match, and `allowed` limits the file's permissions.
    The name leaves out the output's suffix, so that another file type can take the same outcomes.
    """
    path = output.with_suffix(".unfinished.sqlite")
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            storage.restrict(path, allowed)
            journal = Journal(database)
            if database.execute("SELECT * FROM job").fetchone() != (FORMAT, job):
                if len(journal) and not overwrite:
                    raise StorageError(
                        f"{path} holds unfinished predictions, of another model, data or options.",
                        "Run the command as it was, or start again with --overwrite.",
                    )
                for table in ("outcomes", "images", "reasonings"):
                    database.execute(f"DELETE FROM {table}")
            database.execute("DELETE FROM job")  # a write, which takes the lock
            database.execute("INSERT INTO job VALUES (?, ?)", (FORMAT, job))
            database.commit()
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
