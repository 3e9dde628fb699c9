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
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import webencodings

from tunesmith.data.readers.records import DoubtError
from tunesmith.errors import DataError, gist

# What a compressed file may unpack to, if its format cannot be read as a stream.
MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO = 2**28, 100

_BLOCK = 2**16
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
    try:
        return "\0" in "".join(_decoded([start], encoding or "utf-8", "ignore"))
    except UnicodeError:  # reading it as text will say what is wrong
        return False


def _decoded(blocks: Iterable[bytes], encoding: str, errors: str = "strict") -> Iterable[str]:
    """Decode by the byte-order mark if there is one, and otherwise by any of Python's codecs."""
    codec = codecs.lookup(encoding)
    if codec.name.startswith("utf-32"):  # webencodings would take its mark for that of UTF-16
        return codecs.iterdecode(blocks, encoding, errors)
    texts, _ = webencodings.iter_decode(blocks, webencodings.Encoding(encoding, codec), errors)
    return texts  # type: ignore[no-any-return]


class _Utf8Stream(io.RawIOBase):
    """Pieces of text as a stream of UTF-8, which `io.TextIOWrapper` can split into lines."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._blocks = (text.encode(errors="surrogatepass") for text in texts)
        self._block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._block.readinto(buffer):
            return size
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.readinto(buffer)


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
        self._encoding = encoding or "utf-8"

    @contextmanager
    def text(self, keep_line_ends: bool = False) -> Iterator[IO[str]]:
        """Open the file as text. CRLF and CR become LF, and no other character ends a line."""
        with self._open() as file:
            stream = io.BufferedReader(_Utf8Stream(self._texts(file)))
            yield io.TextIOWrapper(stream, "utf-8", "surrogatepass", "" if keep_line_ends else None)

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

    def _texts(self, file: IO[bytes]) -> Iterator[str]:
        """Yield the text a block at a time. Raises DoubtError at the first invalid byte."""
        line_ends, encoding = Counter[str](), self._encoding
        try:
            for text in _decoded(iter(partial(file.read, _BLOCK), b""), encoding):
                line_ends += _line_ends(text)
                yield text
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                before = error.object[: error.start].decode(error.encoding, "ignore")
                line_ends += _line_ends(before)
                # A byte-order mark may have named another. Code pages all go by "charmap".
                encoding = encoding if error.encoding == "charmap" else error.encoding
            line = 1 + (line_ends["\n"] or line_ends["\r"])
            raise DoubtError(
                f"{self.name}, line {line}: bytes that are not valid {encoding.upper()}.",
                "Mend that line, or if the whole file is in another encoding, name it: --encoding "
                "cp1252 for Western Europe's, cp1250 for Central Europe's, cp1251 for Cyrillic, "
                "or utf-16-le for UTF-16 with no byte-order mark.",
            ) from None


def _line_ends(text: str) -> Counter[str]:
    return Counter({end: text.count(end) for end in "\n\r"})
