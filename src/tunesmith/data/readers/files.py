"""A data file's bytes and text, whatever its compression and encoding.

Bytes that are not valid in the encoding are reported with their line, and never replaced.
"""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import IO, Any

from tunesmith.data.readers import records
from tunesmith.errors import DataError, gist

# What a compressed file may unpack to, if its format cannot be read as a stream.
MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO = 2**28, 100

_BLOCK = 2**20
_COMPRESSED = {".bz2", ".gz", ".gzip", ".xz", ".zst", ".zstd"}
_NON_ASCII = bytes(range(128, 256))
# ftfy's signs of mojibake for each non-ASCII character. In samples of 200 lines of Debian's
# translations, Western ones nearly always score 0, Russian in cp1251 0.01, and UTF-8 over 0.3.
_MOST_MOJIBAKE = 0.005

# Decoding with `errors=_MARK_INVALID` puts _INVALID, which no valid text holds, for each bad byte.
_MARK_INVALID, _INVALID = "tunesmith.mark_invalid", "\udcff"
codecs.register_error(_MARK_INVALID, lambda error: (_INVALID, error.end))


def _open_zstd(name: str) -> Any:
    import pyarrow

    return pyarrow.input_stream(name, compression="zstd")


_OPENERS: dict[bytes, Callable[[str], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\0": lzma.open,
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
    return not _marked_encoding(start) and "\0" in start.decode(encoding or "utf-8", "ignore")


def _marked_encoding(start: bytes) -> str | None:
    """Return the encoding that a byte-order mark names, if the bytes begin with one."""
    found = json.detect_encoding(start)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else None


def _encoding_of(sample: bytes) -> str:
    """Return UTF-8 or Windows-1252. Nearly any bytes decode as the latter, so it must read well."""
    if not sample:
        return "utf-8"
    import ftfy.badness

    text, name = ftfy.guess_bytes(sample)
    allowed = _MOST_MOJIBAKE * (len(sample) - len(sample.translate(None, _NON_ASCII)))
    return "cp1252" if "1252" in name and ftfy.badness.badness(text) <= allowed else "utf-8"


class File:
    """A file on disk, which can be opened any number of times as text or as bytes."""

    def __init__(self, name: str, encoding: str | None = None) -> None:
        self.name, self.suffix = name, suffix_of(name)
        with Path(name).open("rb") as file:
            magic = file.read(8)
        self._opener = next((o for m, o in _OPENERS.items() if magic.startswith(m)), None)
        with self._open() as file:
            self.start: bytes = file.read(4096)
        self.is_binary = is_binary(self.start, encoding)
        self.declared_encoding = _marked_encoding(self.start) or encoding

    @cached_property
    def encoding(self) -> str:
        """The declared encoding, or else ftfy's choice, checked against the whole file."""
        if self.is_utf8_after_all:
            return "utf-8"
        encoding = self.declared_encoding or _encoding_of(self._sample)
        if (line := self._first_invalid_line(encoding)) is not None:
            raise self._invalid(encoding, f", line {line}")
        return encoding

    @cached_property
    def is_utf8_after_all(self) -> bool:
        """Whether a legacy encoding was named, probably for another file, and this one is UTF-8."""
        named = codecs.lookup(self.declared_encoding or "utf-8").name
        if named.startswith("utf") or self._sample.isascii():
            return False
        return self._first_invalid_line("utf-8") is None

    def first_non_ascii_word(self) -> str:
        """Return a word by which a person can tell whether the encoding is right."""
        found = re.search(r"\w{0,15}[^\0-\x7f]\w{0,15}", self._sample.decode(self.encoding))
        return found[0] if found else ""

    @contextmanager
    def text(self, keep_line_ends: bool = False) -> Iterator[IO[str]]:
        """Open the file as text. CRLF and CR become LF, and no other character ends a line."""
        encoding, newline = self.encoding, "" if keep_line_ends else None
        try:
            with self._open() as file, io.TextIOWrapper(file, encoding, newline=newline) as text:
                yield text
        except UnicodeDecodeError:
            raise self._invalid(encoding) from None

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """Open the file's bytes for random access, through a temporary copy if it is compressed."""
        limit = max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * Path(self.name).stat().st_size)
        with self._open() as file:
            if not self._opener:
                yield file
                return
            with tempfile.TemporaryFile() as copy:
                while copy.write(file.read(_BLOCK)):
                    if copy.tell() > limit:
                        raise DataError(
                            f"{self.name}: it unpacks to over {MAX_UNPACKED_RATIO} times its size.",
                            "Decompress it yourself, and name the result.",
                        )
                copy.seek(0)
                yield copy

    def damaged(self, error: BaseException) -> DataError:
        """Return the error to raise when a parser fails on this file."""
        return DataError(
            f"{self.name}: damaged or cut short ({gist(error)}).", "Copy or save it again."
        )

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            with self._opener(self.name) if self._opener else Path(self.name).open("rb") as file:
                yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not self._opener or getattr(error, "errno", None):
                raise
            raise self.damaged(error) from None

    def _invalid(self, encoding: str, place: str = "") -> DataError:
        name = encoding.removesuffix("-sig").upper()
        remedy = (
            "If the whole file is in another encoding, name it, as with --encoding cp1252 for "
            "Western Europe's or --encoding cp1251 for Cyrillic."
        )
        if _marked_encoding(self.start):
            remedy = f"Its byte-order mark says that it is {name}, so it is damaged."
        return DataError(
            f"{self.name}{place}: bytes that are not valid {name}.", f"Mend that line. {remedy}"
        )

    @cached_property
    def _sample(self) -> bytes:
        """A stretch of the file from where it stops being ASCII, not cut within a character."""
        blocks = dropwhile(str.isascii, chain(self._blocks("latin-1"), [" "]))
        return "".join(islice(blocks, 2)).encode("latin-1").rstrip(_NON_ASCII)

    def _first_invalid_line(self, encoding: str) -> int | None:
        line = 1
        for block in self._blocks(encoding):
            valid, invalid, _ = block.partition(_INVALID)
            line += valid.count("\n")
            if invalid:
                return line
        return None

    def _blocks(self, encoding: str) -> Iterator[str]:
        """Yield the text with its invalid bytes marked.

        It ends early where a compressed file may be past a limit, which its reader must find soon.
        """
        line_length, room = 0, _BLOCK + MAX_UNPACKED_RATIO * Path(self.name).stat().st_size
        with self._open() as file, io.TextIOWrapper(file, encoding, _MARK_INVALID) as text:
            try:
                for block in iter(partial(text.read, _BLOCK), ""):
                    yield block
                    line_length = 0 if "\n" in block else line_length + len(block)
                    room -= len(block)
                    if self._opener and (line_length > records.MAX_CHARACTERS or room < 0):
                        return
            except UnicodeError:  # UTF-16 was asked for, and no mark gives the byte order
                raise DataError(
                    f"{self.name}: it has no byte-order mark, which {encoding} needs.",
                    f"Give the byte order too, as with --encoding {encoding}-le.",
                ) from None
