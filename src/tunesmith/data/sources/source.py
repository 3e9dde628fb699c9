"""The Source: one file, folder of prepared data or set of rows, which can be read repeatedly."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunesmith import storage
from tunesmith.data.code import dumps
from tunesmith.data.formats.content import Code
from tunesmith.data.formats.messages import holds_turns
from tunesmith.data.readers import DOCUMENT_SUFFIXES, ROW_SUFFIXES, read_file, records
from tunesmith.data.readers.files import File, suffix_of
from tunesmith.data.readers.json_files import JsonText, parsed
from tunesmith.data.readers.records import Hints, Notice, Passage, Record, Records, Unreadable
from tunesmith.data.sources.reach import Reach
from tunesmith.data.store import TokenStore
from tunesmith.errors import DataError, gist

if TYPE_CHECKING:
    from tunesmith.data.sources.streams import Stream

MapRecord = Callable[[Any], Any]

_NOWHERE = Reach(Path())


@dataclass(frozen=True, slots=True)
class RowSet:
    """Records that are in no file of the user's, and a hash of their content."""

    fingerprint: str
    size: int
    read: Callable[[], Records]
    on_ray: bool = False  # they are tokenised on the cluster that they came from


@dataclass(frozen=True, slots=True)
class Source:
    """A file, a folder of prepared data, or rows. One DATA argument may give several sources."""

    name: str
    path: str | None = None
    prepared: TokenStore | None = None
    rows: RowSet | None = None
    given: str | None = None  # its DATA, in a form that works from any folder
    part: int = 0  # the position of its DATA among the arguments
    label: str = ""  # the name of its evaluation set
    is_optional: bool = False  # it was found in a folder, and may not be data
    heading: str | None = None  # if it is source code, its path within its tree
    stream: "Stream | None" = None  # of which `rows` are only the first window
    notices: tuple[str, ...] = ()  # warnings about its DATA as a whole
    is_a_dump: bool = False  # a whole codebase in one file
    splits: tuple[str, ...] = ()  # every split that its DATA has
    split: str | None = None  # the split to read, in place of the one that is trained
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
                if may_fail and not (isinstance(record, Notice) or self.heading):
                    value = parsed(record.value)
                    may_fail = not (isinstance(value, dict) and hints.is_header(value))
                yield record
        except DataError as error:
            problem, remedy = error.problem.replace(self.path or self.name, self.name), error.remedy
            suffix = suffix_of(self.name)
            is_in_doubt = isinstance(error, records.DoubtError) and suffix in ROW_SUFFIXES
            is_data = is_in_doubt or suffix in DOCUMENT_SUFFIXES  # and not a program's settings
            if may_fail and is_data and not (hints.as_is or self.heading):
                may_fail = False
                remedy += " To go on without it, add --as-is." * ("--as-is" not in remedy)
            if not may_fail:
                raise DataError(problem, remedy) from error.__cause__
            yield Notice(f"it is not used. {problem}")

    def _records(self, hints: Hints) -> Records:
        path = self.path or self.name
        if self.rows:
            yield from self.rows.read()
        elif self.is_a_dump:
            yield from dumps.read(File(path, hints.encoding))
        elif self.heading is None:
            yield from read_file(path, replace(hints, split=self.split or hints.split))
        else:
            with File(path, hints.encoding).text(keep_line_ends=True) as stream:
                text = stream.read()
            yield Record(1, Code(self.heading, text), len(text))


def fingerprint_of(path: str) -> str:
    """Return a hash of a file's content, which shows an edit that keeps its size and date."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def with_notices(sources: list[Source], notices: list[str]) -> list[Source]:
    """Attach warnings about a whole DATA to the first of its sources."""
    first, *others = sources
    return [replace(first, notices=(*first.notices, *notices)), *others]


def spooled(found: Records, on_ray: bool = False) -> RowSet:
    """Keep records in a temporary file, since they come only once and may not fit in memory."""
    file, hashed = tempfile.TemporaryFile(), hashlib.sha256()  # noqa: SIM115 (the RowSet owns it)
    with storage.explained(tempfile.gettempdir(), "or point TMPDIR at another folder"):
        for line in map(_to_line, found):
            file.write(line)
            hashed.update(line)
        file.flush()

    def read() -> Records:
        file.seek(0)
        return map(_from_line, file)

    return RowSet(hashed.hexdigest(), file.tell(), read, on_ray)


def mapped(found: Records, function: MapRecord, name: str) -> Records:
    """Yield the rows that the user's `map_record` makes of these records."""
    passages: list[str] = []
    for record in found:
        if isinstance(record, Notice):
            yield record
            continue
        value = parsed(record.value)
        if isinstance(value, Passage):  # the function gets the whole document
            passages.append(value.text)
            if not value.is_last:
                continue
            value = {"text": "".join(passages)}
        where = f"{name}, row {record.row}"
        rows = [value] if isinstance(value, Unreadable) else _apply(function, value, where)
        for number, row in enumerate(rows, 1):
            place = f"result {number} of map_record" if len(rows) > 1 else ""
            yield record._replace(value=row, where=", ".join(filter(None, (record.where, place))))


def _apply(function: MapRecord, value: object, where: str) -> list[object]:
    """Return the rows that the function makes of one record, or one that says why it made none."""
    try:
        made = function(records.for_a_function(value))
        if isinstance(made, Iterator):
            made = list(islice(made, records.MAX_VALUES))
        made = records.as_json(made)
    except records.LimitError as error:
        return [Unreadable(str(error))]
    except Exception as error:
        raise DataError(
            f"{where}: map_record raised {type(error).__name__}: {gist(error)}.",
            "Mend the function. It may return None for a row that is to be left out.",
        ) from error
    rows = made if isinstance(made, list) else [made]
    are_pairs = all(isinstance(item, list) and list(map(type, item)) == [str, str] for item in rows)
    if rows is made and rows and (are_pairs or holds_turns(rows)):
        return [made]  # the turns of one chat
    rows = [row for row in rows if row is not None]
    return rows or [Unreadable("map_record left it out", is_broken=False)]


def _to_line(record: Record | Notice) -> bytes:
    """Return a record's line. Checkpoints hold hashes of these, so the form must not change."""
    if isinstance(record, Notice):
        return f"{json.dumps(record)}\t\n".encode()
    problem = astuple(record.value) if isinstance(record.value, Unreadable) else None
    value = "" if problem else json.dumps(record.value, default=astuple)
    return f"{json.dumps([record.row, record.where, problem])}\t{value}\n".encode()


def _from_line(line: bytes) -> Record | Notice:
    head, _, text = line.decode().partition("\t")
    about = json.loads(head)
    if isinstance(about, str):
        return Notice(about)
    row, where, problem = about
    return Record(row, Unreadable(*problem) if problem else JsonText(text), len(text), where)
