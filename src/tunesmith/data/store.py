"""The token store: examples on disk, mapped into memory and read by number."""

import hashlib
import json
import mmap
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunesmith import storage
from tunesmith.data.formats.content import Json
from tunesmith.data.tally import FileReport, Skipped
from tunesmith.data.tokenize.examples import Example
from tunesmith.errors import DataError
from tunesmith.objectives import traits
from tunesmith.objectives.traits import Traits
from tunesmith.ops.sequence import Role, TokenSequence
from tunesmith.vision import pictures
from tunesmith.vision.pictures import Picture, StoredPictures

FORMAT = 2  # adds images. A store with none is written as 1, which earlier versions read.
INDEX, TOKENIZER = "store.json", "tokenizer"
EXTRAS = "extras"  # a line of JSON for each example, in a store for GRPO or distillation
CODE = "code"  # the shape of a source file

# One record for each example. Copies of an example share a `content`, and of a row a `group`.
_EXAMPLE = np.dtype(
    [
        ("end", "<i8"),  # sequences up to and including its own
        ("tokens", "<i8"),
        ("content", "<u8"),
        ("group", "<u8"),
        ("file", "<i8"),
        ("row", "<i8"),
        ("role", "u1"),  # of all its sequences, but that a chosen one's next is rejected
    ]
)
_ARRAYS: dict[str, np.dtype[Any]] = {
    "ids": np.dtype("<i4"),
    "trained": np.dtype("?"),
    "sequences": np.dtype("<i8"),  # tokens up to and including its own
    "examples": _EXAMPLE,
    EXTRAS: np.dtype("u1"),
}
_PICTURES = ("pictures", "picture_index")  # each image's file once, and where in that array it is
_FILES = (*_ARRAYS, *_PICTURES)
_SCANNED = 2**16  # entries that are resident at once while an array is gone through


@dataclass(frozen=True, slots=True)
class Recipe:
    """The tokenizer, chat template and options that a store was made with."""

    tokenizer: str  # its identity
    own_template: str | None  # the model's, which need not be the one that was used
    template: str
    options: dict[str, Any]


class Row(NamedTuple):
    """The examples from one row of one file."""

    examples: list[Example]
    file: int
    row: int
    group: int | None = None  # given when a row comes in several blocks
    extras: Sequence[Json] = ()  # one for each example, or none


class Block(NamedTuple):
    """Consecutive examples as a slice of each array, with offsets relative to the slice."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    sequences: NDArray[np.int64]
    examples: NDArray[np.void]
    extras: NDArray[np.uint8]


class TokenStore:
    """A folder of tokenized examples. Its arrays are verified once, when they are first used."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            index = _read_index(folder)
            self.files = [FileReport(**report) for report in index["files"]]
            self.recipe = Recipe(**index["recipe"])
            self._checksums: dict[str, int] = index.get("checksums", {})  # none in early stores
            self._maps = {name: _map(folder, name, size) for name, size in index["sizes"].items()}
            arrays = (np.frombuffer(self._maps.get(n) or b"", _ARRAYS[n]) for n in _ARRAYS)
            self._unverified = Block(*arrays)
            listed = np.frombuffer(self._maps.get(_PICTURES[1]) or b"", pictures.INDEX)
            self.pictures = StoredPictures(folder / f"{_PICTURES[0]}.bin", listed)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(folder, error) from None
        self._is_verified = False

    def verify(self) -> None:
        """Raise DataError unless each array has the checksum that it was written with."""
        if not self._is_verified:
            for name, checksum in self._checksums.items():
                if storage.checksum(self.folder / f"{name}.bin") != checksum:
                    raise _damaged(self.folder, f"{name}.bin has changed since it was written")
            self._is_verified = True

    @property
    def examples(self) -> NDArray[np.void]:
        """One record for each example, with the fields of `_EXAMPLE`."""
        return self._arrays.examples

    def __len__(self) -> int:
        return len(self._unverified.examples)

    def __getitem__(self, number: int) -> Example:
        first = self.examples["end"][number - 1] if number else 0
        end, role = self.examples["end"][number], Role(self.examples["role"][number])
        later = Role.REJECTED if role is Role.CHOSEN else role
        example = tuple(
            self._sequence(place, later if place > first else role, number)
            for place in range(first, end)
        )
        self._release()
        return example

    def extras(self, number: int) -> Json:
        """What an example's objective needs of its row beside the tokens, such as its columns."""
        line = self._extras(number, number + 1).tobytes()
        return dict(json.loads(line)) if line else {}

    def origin(self, number: int) -> str:
        """The file and the row that an example came from, for a message."""
        return (
            f"{self.files[self.examples['file'][number]].name}, row {self.examples['row'][number]}"
        )

    @property
    def objective(self) -> str:
        """The objective that its rows were read for."""
        return str(self.recipe.options.get("objective", traits.SFT.name))

    @property
    def traits(self) -> Traits:
        """What that objective needs of its rows."""
        return traits.named(self.objective)

    def column(self, name: str) -> NDArray[Any]:
        """Return one field of every example's record."""
        values = np.empty(len(self), _EXAMPLE[name])
        for start in range(0, len(self), _SCANNED):
            values[start : start + _SCANNED] = self.examples[name][start : start + _SCANNED]
            self._release()
        return values

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The length of every sequence, in tokens."""
        lengths = self._arrays.sequences.copy()
        lengths[1:] -= self._arrays.sequences[:-1]
        self._release()
        return lengths

    @property
    def skipped(self) -> list[Skipped]:
        return [Skipped(f.name, row, reason) for f in self.files for row, reason in f.skipped]

    @property
    def shapes(self) -> set[str]:
        return {shape for report in self.files for shape in report.shapes}

    @property
    def is_code(self) -> bool:
        return self.shapes == {CODE}

    @property
    def has_chats(self) -> bool:
        return any(report.chats for report in self.files)

    def blocks(self) -> Iterator[Block]:
        """Yield the whole store, a block at a time, to be appended to another."""
        sequences = tokens = 0
        for start in range(0, len(self), 2**10):
            examples = self.examples[start : start + 2**10].copy()
            ends = self._arrays.sequences[sequences : examples["end"][-1]]
            examples["end"] -= sequences
            span = slice(tokens, ends[-1])
            ids, trained = self._arrays.ids[span], self._arrays.trained[span]
            extras = self._extras(start, start + len(examples))
            yield Block(ids, trained, ends - tokens, examples, extras)
            sequences, tokens = sequences + len(ends), span.stop
            self._release()

    def copy_to(self, folder: Path) -> None:
        """Fill an empty folder, with hard links where it can. The checksums stay as they are."""
        self.verify()
        for name in self._maps:
            storage.link(self.folder / f"{name}.bin", folder / f"{name}.bin")
        _write_index(folder, self.files, self.recipe, self._checksums)

    @property
    def _arrays(self) -> Block:
        self.verify()
        return self._unverified

    def _sequence(self, number: int, role: Role, example: int) -> TokenSequence:
        ids, trained, ends, *_ = self._arrays
        span = slice(ends[number - 1] if number else 0, ends[number])
        return TokenSequence(np.array(ids[span]), np.array(trained[span]), role, example)

    def _extras(self, start: int, stop: int) -> NDArray[np.uint8]:
        extras = self._arrays.extras
        return extras[self._lines[start] : self._lines[stop]] if len(extras) else extras

    @cached_property
    def _lines(self) -> NDArray[np.int64]:
        """Where each line of the extras begins, and where the last ends."""
        return np.append(0, np.flatnonzero(self._arrays.extras == ord("\n")) + 1)

    def _release(self) -> None:
        """Drop the mapped pages, which count as this process's memory once they are read."""
        for pages in self._maps.values():
            if pages and hasattr(mmap, "MADV_DONTNEED"):
                pages.madvise(mmap.MADV_DONTNEED)


class StoreWriter:
    """Appends blocks to a store's arrays."""

    def __init__(self, files: Sequence[BinaryIO]) -> None:
        *self._files, self._pictures, self._picture_index = files
        self._tokens = self._sequences = 0
        self._keys: set[int] = set()

    def add(self, block: Block) -> None:
        examples = block.examples.copy()
        examples["end"] += self._sequences
        placed = block._replace(sequences=block.sequences + self._tokens, examples=examples)
        for file, array in zip(self._files, placed, strict=True):
            file.write(np.asarray(array).tobytes())
        self._tokens += len(block.ids)
        self._sequences += len(block.sequences)

    def add_picture(self, picture: Picture, tokens: int) -> None:
        """Keep an image that the ids refer to, unless it is there already."""
        if picture.key not in self._keys:
            self._keys.add(picture.key)
            entry = (picture.key, self._pictures.tell(), len(picture.record), tokens)
            self._picture_index.write(np.array([entry], pictures.INDEX).tobytes())
            self._pictures.write(picture.record)


def block_of(rows: Iterable[Row]) -> Block:
    """Lay rows out as arrays, hashing each example so that duplicates can be found."""
    sequences: list[TokenSequence] = []
    entries, lines = [], []
    for examples, file, row, group, extras in rows:
        lines += [json.dumps(one, default=lambda unreadable: None) + "\n" for one in extras]
        contents = [_hash(b"".join(s.ids.tobytes() for s in example)) for example in examples]
        group = group or _hash(b"".join(content.to_bytes(8, "little") for content in contents))
        for example, content in zip(examples, contents, strict=True):
            sequences += example
            sizes = (len(sequences), sum(map(len, example)))
            entries.append((*sizes, content, group, file, row, example[0].role))
    return Block(
        np.concatenate([np.empty(0, "<i4"), *(sequence.ids for sequence in sequences)]),
        np.concatenate([np.empty(0, bool), *(sequence.trained for sequence in sequences)]),
        np.array(list(accumulate(map(len, sequences))), "<i8"),
        np.array(entries, _EXAMPLE),
        np.frombuffer("".join(lines).encode(), np.uint8),
    )


@contextmanager
def writing(folder: Path) -> Iterator[StoreWriter]:
    """Open a new store's arrays for writing. `write_index` then completes the store."""
    with ExitStack() as stack:
        yield StoreWriter([stack.enter_context((folder / f"{n}.bin").open("wb")) for n in _FILES])


def write_index(folder: Path, files: list[FileReport], recipe: Recipe) -> None:
    """Complete a store whose arrays have just been written."""
    for optional in (folder / f"{name}.bin" for name in (EXTRAS, *_PICTURES)):
        if not optional.stat().st_size:
            optional.unlink()
    checksums = {name: storage.checksum(path) for name, path in _files_in(folder).items()}
    _write_index(folder, files, recipe, checksums)


def is_intact(folder: Path) -> bool:
    """Whether a store opens and matches its checksums."""
    try:
        TokenStore(folder).verify()
    except DataError:
        return False
    return True


def repair(folder: Path, rebuild: Callable[[Recipe], TokenStore]) -> bool:
    """Replace a damaged store's arrays, if `rebuild` gives exactly those that it first had."""
    try:
        index = _read_index(folder)
        recipe, checksums = Recipe(**index["recipe"]), index["checksums"]
    except (OSError, ValueError, KeyError, TypeError):
        return False  # nothing says what the arrays held
    rebuilt = rebuild(recipe)
    if _read_index(rebuilt.folder).get("checksums") != checksums:
        return False
    with storage.explained(folder, "then resume again"):
        for file in (f"{name}.bin" for name in checksums):
            (folder / file).unlink(missing_ok=True)
            storage.link(rebuilt.folder / file, folder / file)
    return True


def is_a_store(folder: Path) -> bool:
    return (folder / INDEX).is_file() and any((folder / f"{n}.bin").is_file() for n in _ARRAYS)


def files_of_a_store() -> set[str]:
    return {INDEX, TOKENIZER, *(f"{name}.bin" for name in _FILES)}


def _files_in(folder: Path) -> dict[str, Path]:
    return {name: path for name in _FILES if (path := folder / f"{name}.bin").exists()}


def _write_index(
    folder: Path, files: list[FileReport], recipe: Recipe, checksums: dict[str, int]
) -> None:
    index = {
        "format": FORMAT if _PICTURES[0] in _files_in(folder) else 1,
        "sizes": {name: path.stat().st_size for name, path in _files_in(folder).items()},
        "checksums": checksums,
        "recipe": asdict(recipe),
        "files": list(map(asdict, files)),
    }
    digest = storage.digest(json.loads(json.dumps(index)))  # of what a reader will see
    (folder / INDEX).write_text(json.dumps(index | {"digest": digest}))


def _read_index(folder: Path) -> dict[str, Any]:
    index = dict(json.loads((folder / INDEX).read_bytes()))
    if index["format"] > FORMAT:
        raise DataError(f"{folder}: a newer tunesmith wrote this.", "Upgrade tunesmith.")
    if index.keys() & {"checksums", "digest"} and index.pop("digest") != storage.digest(index):
        raise ValueError(f"{INDEX} has changed since it was written")
    return index


def _damaged(folder: Path, reason: object) -> DataError:
    if (folder / TOKENIZER).is_dir():  # only prepared data has one
        remedy = f"run `tunesmith prepare` again with -o {shlex.quote(str(folder))} --overwrite"
    else:
        remedy = "start the run afresh, by running `tunesmith train` again with --overwrite"
    return DataError(
        f"{folder}: the stored tokens are damaged ({reason}).",
        f"Restore that folder from a copy, or {remedy}.",
    )


def _map(folder: Path, name: str, size: int) -> mmap.mmap | None:
    path = folder / f"{name}.bin"
    if path.stat().st_size != size:
        raise ValueError(f"{path.name} has the wrong size")
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else None


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
