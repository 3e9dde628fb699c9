"""A file's bytes and its text, however it was compressed and encoded.

Nothing is ever replaced silently.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from tunesmith.errors import DataError, gist

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# What Windows-1252 text hardly holds: UTF-8's usual letters and marks, or a word in another script.
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5\xce-\xd1\xd7-\xd9][\x80-\xbf]|\xe2[\x80-\xbf]{2}|\xf0\x9f")
_HIGH_RUN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}")
_BLOCK = 2**20
_COMPRESSED = {".bz2", ".gz", ".gzip", ".xz", ".zst", ".zstd"}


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
    """Under that of its compression, if it has one."""
    path = Path(name.lower())
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix


class File:
    def __init__(self, name: str) -> None:
        self.name, self.suffix = name, suffix_of(name)
        with Path(name).open("rb") as file:
            magic = file.read(8)
        self._opener = next((o for m, o in _OPENERS.items() if magic.startswith(m)), None)
        with self._open() as file:
            self.start: bytes = file.read(4096)
        self._marked = next((e for mark, e in _MARKS.items() if self.start.startswith(mark)), None)

    @staticmethod
    def is_compressed(start: bytes) -> bool:
        return start.startswith(tuple(_OPENERS))

    @property
    def is_binary(self) -> bool:
        return not self._marked and b"\0" in self.start

    @cached_property
    def encoding(self) -> str:
        line = self._first_bad_line(self._marked or "utf-8")
        if line is None:
            return self._marked or "utf-8"
        if not self._marked and self._is_windows_1252():
            return "cp1252"
        name = (self._marked or "utf-8").removesuffix("-sig").upper()
        raise DataError(
            f"{self.name}, line {line}: bytes that are not valid {name}.",
            "Mend that line, or save the file as UTF-8.",
        )

    @contextmanager
    def text(self, keep_line_ends: bool = False) -> Iterator[IO[str]]:
        """Line ends become LF. Unicode's other line separators stay inside their line."""
        encoding = self.encoding
        newline = "" if keep_line_ends else None
        with self._open() as file, io.TextIOWrapper(file, encoding, newline=newline) as text:
            yield text

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        with self._open() as file:
            if not self._opener:
                yield file
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(file, copy)
                copy.seek(0)
                yield copy

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        try:
            with self._opener(self.name) if self._opener else Path(self.name).open("rb") as file:
                yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not self._opener or getattr(error, "errno", None):
                raise
            raise self.damaged(error) from None

    def damaged(self, error: BaseException) -> DataError:
        return DataError(
            f"{self.name}: damaged or cut short ({gist(error)}).", "Copy or save it again."
        )

    def _is_windows_1252(self) -> bool:
        """Nearly any bytes decode as it, so rule out damaged UTF-8 and other scripts' pages."""
        if any(_UTF8_LETTER.search(block) or _HIGH_RUN.search(block) for block in self._blocks()):
            return False
        return self._first_bad_line("cp1252") is None

    def _first_bad_line(self, encoding: str) -> int | None:
        decoder, line = codecs.getincrementaldecoder(encoding)(), 1
        try:
            for block in self._blocks():
                line += decoder.decode(block).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        return None

    def _blocks(self) -> Iterator[bytes]:
        with self._open() as file:
            while block := file.read(_BLOCK):
                yield block
