"""A data file's bytes and text, whatever its compression.

Text is UTF-8, unless a byte-order mark or the user names another encoding. Nothing is guessed:
bytes that are not valid are reported with their line, and never replaced.
"""

import bz2
import codecs
import gzip
import io
import lzma
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from typing import IO, Any

from tunesmith.data.readers import records
from tunesmith.data.readers.records import DoubtError
from tunesmith.errors import DataError, gist

# What a compressed file may unpack to, if its format cannot be read as a stream.
MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO = 2**28, 100

_BLOCK = 2**16
_SPLIT_IT = "Split it, or save it as CSV, JSONL or plain text, which may be of any size."
_COMPRESSED = {".bz2", ".gz", ".gzip", ".xz", ".zst", ".zstd"}
_OPENERS: dict[bytes, Callable[[str], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda name: import_module("pyarrow").input_stream(name, "zstd"),
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\0": lzma.open,
}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    **dict.fromkeys((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    **dict.fromkeys((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
}


def suffix_of(name: str) -> str:
    """Return a file's extension in lower case, ignoring that of its compression."""
    path = Path(name.lower())
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix


def is_compressed(start: bytes) -> bool:
    return start.startswith(tuple(_OPENERS))


def is_our_page(start: bytes) -> bool:
    """Return whether a file that begins with these bytes is a report that tunesmith wrote."""
    return start.startswith(b"<!doctype html>") and b'name="generator" content="tunesmith"' in start


def is_binary(start: bytes, encoding: str | None = None) -> bool:
    """Return whether a file that begins with these bytes holds something other than text."""
    return "\0" in start.decode(_encoding_of(start, encoding), "ignore")


def row_too_large(where: str) -> DataError:
    """Return the error for a row of text that is past its limit, and so stops the reading."""
    return DataError(
        f"{where}: a row that is longer than {records.MAX_CHARACTERS:,} characters.",
        "Split it into several. A text file may hold a document of any length.",
    )


def _encoding_of(start: bytes, named: str | None) -> str:
    marked = (encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if start.startswith(mark))
    return next(marked, named or "utf-8")


class File:
    """A file on disk, which can be opened any number of times as text or as bytes."""

    def __init__(self, name: str, encoding: str | None = None) -> None:
        self.name, self.suffix, self.size = name, suffix_of(name), Path(name).stat().st_size
        self.max_unpacked = max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * self.size)
        with Path(name).open("rb") as file:
            magic = file.read(8)
        self._opener = next((o for m, o in _OPENERS.items() if magic.startswith(m)), None)
        with self._open() as file:
            self.start: bytes = file.read(4096)
        self.is_binary = is_binary(self.start, encoding)
        self._encoding = _encoding_of(self.start, encoding)

    @contextmanager
    def text(self, keep_line_ends: bool = False) -> Iterator[IO[str]]:
        """Open the file as text. CRLF and CR become LF, and no other character ends a line."""
        try:
            with self._open() as file:
                yield io.TextIOWrapper(file, self._encoding, newline="" if keep_line_ends else None)
        except UnicodeError:
            raise DoubtError(
                f"{self.name}, line {self._first_invalid_line()}: bytes that are not valid "
                f"{self._encoding.removesuffix('-sig').upper()}.",
                "Mend that line, or if the whole file is in another encoding, name it: --encoding "
                "cp1252 for Western Europe's, cp1250 for Central Europe's, cp1251 for Cyrillic, "
                "or utf-16-le for UTF-16 with no byte-order mark.",
            ) from None

    def head(self, characters: int) -> str:
        """Return the start of the text."""
        with self.text() as text:
            return text.read(characters)

    def blocks(self) -> Iterator[str]:
        """Yield the text a block at a time."""
        with self.text() as text:
            yield from iter(partial(text.read, _BLOCK), "")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line with its number from 1, and refuse one that is past a row's limit."""
        limit = records.MAX_CHARACTERS
        with self.text() as text:
            for number, line in enumerate(iter(partial(text.readline, limit + 1), ""), 1):
                if len(line) > limit:
                    raise row_too_large(f"{self.name}, line {number}")
                yield number, line

    def whole_text(self, kind: str, limit: int | None = None, remedy: str = _SPLIT_IT) -> str:
        """Return all the text, for a format (`kind`) that cannot be read as a stream."""
        limit = limit or records.MAX_CHARACTERS
        blocks, size = [], 0
        for block in self.blocks():
            blocks.append(block)
            size += len(block)
            self.check_limit(size, limit, "characters", kind, remedy)
        return "".join(blocks)

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """Open the file's bytes for random access, through a temporary copy if it is compressed."""
        with self._open() as file:
            if not self._opener:
                yield file
                return
            with tempfile.TemporaryFile() as copy:
                while copy.write(file.read(_BLOCK)):
                    self.check_limit(copy.tell(), self.max_unpacked, "bytes", "a compressed file")
                copy.seek(0)
                yield copy

    @contextmanager
    def parsing(self) -> Iterator[IO[bytes]]:
        """Open the file for a library's parser, which can fail in any way on a damaged file."""
        with self.seekable() as stream:
            try:
                yield stream
            except DataError:
                raise
            except MemoryError:
                raise DataError(f"{self.name}: it does not fit in memory.", _SPLIT_IT) from None
            except Exception as error:
                raise self.damaged(error) from None

    def check_limit(
        self, count: int, limit: int, unit: str, kind: str, remedy: str = _SPLIT_IT
    ) -> None:
        """Refuse the file if it has over `limit` of `unit`, the most that its `kind` may have."""
        if count > limit:
            raise DataError(f"{self.name}: over {limit:,} {unit}, the limit for {kind}.", remedy)

    def damaged(self, error: BaseException) -> DataError:
        """Return the error to raise when a parser fails on this file."""
        problem = f"{self.name}: damaged or cut short ({gist(error)})."
        return DataError(problem, "Copy or save it again.")

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            with self._opener(self.name) if self._opener else Path(self.name).open("rb") as file:
                yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not self._opener or getattr(error, "errno", None):
                raise
            raise self.damaged(error) from None

    def _first_invalid_line(self) -> int:
        """Find the first line that reads differently when bad bytes are dropped and replaced."""

        def lines(errors: str) -> Iterator[str]:
            with self._open() as file, suppress(UnicodeError):  # as UTF-16 with no mark raises
                text = io.TextIOWrapper(file, self._encoding, errors)
                yield from iter(partial(text.readline, records.MAX_CHARACTERS), "")

        pairs = enumerate(zip_longest(lines("ignore"), lines("replace")), 1)
        return next((number for number, (dropped, replaced) in pairs if dropped != replaced), 1)
