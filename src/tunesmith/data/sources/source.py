"""The Source: one file, folder of prepared data or set of rows, which can be read repeatedly."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

from tunesmith.data.code import dumps
from tunesmith.data.formats.content import Code
from tunesmith.data.readers import DOCUMENT_SUFFIXES, ROW_SUFFIXES, read_file
from tunesmith.data.readers.files import File, suffix_of
from tunesmith.data.readers.json_files import parsed
from tunesmith.data.readers.records import DoubtError, Hints, Notice, Record, Records
from tunesmith.data.sources.objects import Rows
from tunesmith.data.sources.reach import Reach
from tunesmith.data.sources.streams import Stream
from tunesmith.data.store import TokenStore
from tunesmith.errors import DataError

_NOWHERE = Reach(Path())


@dataclass(frozen=True, slots=True)
class Source:
    """A file, a folder of prepared data, or rows."""

    name: str
    path: str | None = None
    prepared: TokenStore | None = None
    rows: Rows | None = None
    given: str | None = None  # its DATA, in a form that works from any folder
    part: int = 0  # which DATA that is
    label: str = ""  # the name of its evaluation set
    is_optional: bool = False
    heading: str | None = None  # if it is source code, its path within its tree
    stream: Stream | None = None  # of which `rows` are only the start
    notices: tuple[str, ...] = ()  # warnings about its DATA as a whole
    is_a_dump: bool = False  # a whole codebase in one file
    splits: tuple[str, ...] = ()  # all those that its DATA has
    split: str | None = None  # the one to read, in place of the split that is trained
    folder: Reach = _NOWHERE  # which files its rows may name

    @property
    def size(self) -> int:
        return self.rows.size if self.rows else Path(str(self.path)).stat().st_size

    def fingerprint(self) -> str:
        return self.rows.fingerprint if self.rows else fingerprint_of(str(self.path))

    def read(self, hints: Hints) -> Records:
        """Yield the records. An optional file that fails before any sound row gives a notice."""
        yield from map(Notice, self.notices)
        may_fail = self.is_optional
        try:
            for record in self._records(hints):
                # One sound row makes it data.
                if may_fail and not (isinstance(record, Notice) or self.heading):
                    value = parsed(record.value)
                    may_fail = not (isinstance(value, dict) and hints.is_header(value))
                yield record
        except DataError as error:
            problem, remedy = error.problem.replace(self._file, self.name), error.remedy
            if may_fail and not (hints.as_is or self.heading) and self._is_surely_meant(error):
                may_fail = False
                remedy += " To go on without it, add --as-is." * ("--as-is" not in remedy)
            if not may_fail:
                raise DataError(problem, remedy) from error.__cause__
            yield Notice(f"it is not used. {problem}")

    def _is_surely_meant(self, error: DataError) -> bool:
        """Whether a file in a folder that failed is data, and not a program's settings."""
        suffix = suffix_of(self.name)
        is_in_doubt = isinstance(error, DoubtError) and suffix in ROW_SUFFIXES
        return suffix in DOCUMENT_SUFFIXES or is_in_doubt

    @property
    def _file(self) -> str:
        return self.path or self.name

    def _records(self, hints: Hints) -> Records:
        if self.rows:
            yield from self.rows.read()
        elif self.is_a_dump:
            yield from dumps.read(File(self._file, hints.encoding))
        elif self.heading is None:
            yield from read_file(self._file, replace(hints, split=self.split or hints.split))
        else:
            with File(self._file, hints.encoding).text(keep_line_ends=True) as stream:
                text = stream.read()
            yield Record(1, Code(self.heading, text), len(text))


def fingerprint_of(path: str) -> str:
    """Return a hash of a file's content, which shows an edit that keeps its size and date."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def noting(sources: list[Source], notices: list[str]) -> list[Source]:
    """Attach warnings about a whole DATA to the first of its sources."""
    first, *others = sources
    return [replace(first, notices=(*first.notices, *notices)), *others]
