"""The token store: examples on disk, mapped into memory and read by number."""

import hashlib
import json
import mmap
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunesmith import storage
from tunesmith.data.formats.content import Json
from tunesmith.data.tally import FileReport, Skipped, Tally
from tunesmith.data.tokenize.examples import Example
from tunesmith.errors import DataError
from tunesmith.objectives import traits
from tunesmith.ops.sequence import Role, TokenSequence
from tunesmith.vision import pictures

FORMAT = 2  # adds images. A store with none is written as 1, which earlier versions read.
INDEX, TOKENIZER = "store.json", "tokenizer"
CODE = "code"  # the name of a source file's format

_EXAMPLE = np.dtype(
    [
        ("end", "<i8"),  # sequences up to and including its own
        ("tokens", "<i8"),
        ("content", "<u8"),  # a hash, which copies of an example share
        ("group", "<u8"),  # a hash, which all examples of a row and of its copies share
        ("file", "<i8"),
        ("row", "<i8"),
        ("role", "u1"),  # of all its sequences, except that a chosen one's next is rejected
    ]
)
# Each array is the file NAME.bin. The last three are left out if they are empty.
_ARRAYS: dict[str, Any] = {
    "ids": "<i4",
    "trained": "?",
    "sequences": "<i8",  # tokens up to and including its own
    "examples": _EXAMPLE,
    "extras": "u1",  # a line of JSON for each example, for objectives that need more than tokens
    "pictures": "u1",  # each image's record once
    "picture_index": pictures.INDEX,
}
FILES = {INDEX, TOKENIZER, *(f"{name}.bin" for name in _ARRAYS)}
_SCANNED = 2**16  # entries that are resident at once while an array is gone through
_BLOCK_EXAMPLES = 2**10


@dataclass(frozen=True, slots=True)
class StoreRecipe:
    """The tokenizer, chat template and options that a store was made with."""

    tokenizer: str  # its identity
    own_template: str | None  # the model's, which need not be the one that was used
    template: str
    options: dict[str, Any]


class StoredRow(NamedTuple):
    """The examples from one row of one file."""

    examples: list[Example]
    file: int
    row: int
    extras: Sequence[Json] = ()  # one for each example, or none
    group: int | None = None  # given when a row comes in several blocks


class Block(NamedTuple):
    """Consecutive examples as a slice of each array, with offsets relative to the slice."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    sequences: NDArray[np.int64]
    examples: NDArray[np.void]
    extras: NDArray[np.uint8]


class TokenStore:
    """A folder of tokenised examples. Its arrays are verified once, when they are first used."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            index = _read_index(folder)
            self.files = [FileReport(**report) for report in index["files"]]
            self.recipe = StoreRecipe(**index["recipe"])
            self._checksums: dict[str, int] = index.get("checksums", {})  # none in early stores
            self._maps = {name: _map(folder, name, size) for name, size in index["sizes"].items()}
            self.pictures = pictures.StoredPictures(
                folder / "pictures.bin", self._array("picture_index")
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(folder, error) from None
        self.objective = str(self.recipe.options.get("objective", traits.SFT.name))
        self.shapes = {shape for report in self.files for shape in report.shapes}  # row formats
        self.is_code = self.shapes == {CODE}
        self.has_chats = any(report.chats for report in self.files)

    def __len__(self) -> int:
        return len(self._array("examples"))

    def __getitem__(self, number: int) -> Example:
        ids, trained, ends, examples, _ = self._arrays
        first, role = examples["end"][number - 1] if number else 0, Role(examples["role"][number])
        sequences = []
        for place in range(first, examples["end"][number]):
            span = slice(ends[place - 1] if place else 0, ends[place])
            sequences.append(TokenSequence(ids[span].copy(), trained[span].copy(), role, number))
            role = Role.REJECTED if role is Role.CHOSEN else role
        self._release()
        return tuple(sequences)

    @property
    def traits(self) -> traits.Traits:
        """The objective that the rows were read for."""
        return traits.named(self.objective)

    @property
    def examples(self) -> NDArray[np.void]:
        """One record for each example, with the fields of `_EXAMPLE`."""
        return self._arrays.examples

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The length of every sequence, in tokens."""
        lengths = self._arrays.sequences.copy()
        lengths[1:] -= self._arrays.sequences[:-1]
        self._release()
        return lengths

    @property
    def total(self) -> Tally:
        """The counts of all its files together."""
        total = Tally()
        for report in self.files:
            total.add(report)
        return total

    @property
    def skipped(self) -> list[Skipped]:
        return [Skipped(f.name, row, reason) for f in self.files for row, reason in f.skipped]

    def column(self, name: str) -> NDArray[Any]:
        """Return one field of every example's record."""
        values = np.empty(len(self), _EXAMPLE[name])
        for start in range(0, len(self), _SCANNED):
            values[start : start + _SCANNED] = self.examples[name][start : start + _SCANNED]
            self._release()
        return values

    def extras(self, number: int) -> Json:
        """What an example's objective needs of its row beside the tokens, such as its columns."""
        return dict(json.loads(self._extras(number, number + 1).tobytes() or "{}"))

    def for_teacher(self, example: Example) -> Example:
        """An example with the teacher's own prompts, if any. The trained tokens stay the same."""
        seen, prefixes = [], self.extras(example[0].example).get("teacher_prefixes", ())
        for own, prefix in zip(example, prefixes, strict=False):
            ids = np.concatenate([np.array(prefix, np.int32), own.ids[own.prompt_length :]])
            mask = np.concatenate([np.zeros(len(prefix), bool), own.trained[own.prompt_length :]])
            seen.append(replace(own, ids=ids, trained=mask))
        return tuple(seen) or example

    def origin(self, number: int) -> str:
        """The file and the row that an example came from, for a message."""
        record = self.examples[number]
        return f"{self.files[record['file']].name}, row {record['row']}"

    def blocks(self) -> Iterator[Block]:
        """Yield the whole store, a block at a time."""
        ids, trained, all_ends, all_examples, _ = self._arrays
        sequences = tokens = 0
        for start in range(0, len(self), _BLOCK_EXAMPLES):
            examples = all_examples[start : start + _BLOCK_EXAMPLES].copy()
            ends = all_ends[sequences : examples["end"][-1]]
            examples["end"] -= sequences
            span, extras = slice(tokens, ends[-1]), self._extras(start, start + len(examples))
            yield Block(ids[span], trained[span], ends - tokens, examples, extras)
            sequences, tokens = sequences + len(ends), span.stop
            self._release()

    def verify(self) -> None:
        """Raise DataError unless each array has the checksum that it was written with."""
        self._arrays  # noqa: B018

    def copy_to(self, folder: Path) -> None:
        """Fill an empty folder, with hard links where possible. The checksums stay as they are."""
        self.verify()
        for name in self._maps:
            storage.link(self.folder / f"{name}.bin", folder / f"{name}.bin")
        _write_index(folder, self.files, self.recipe, self._checksums)

    @cached_property
    def _arrays(self) -> Block:
        for name, checksum in self._checksums.items():
            if storage.checksum(self.folder / f"{name}.bin") != checksum:
                raise _damaged(self.folder, f"{name}.bin has changed since it was written")
        return Block(*map(self._array, Block._fields))

    def _array(self, name: str) -> NDArray[Any]:
        return np.frombuffer(self._maps.get(name) or b"", _ARRAYS[name])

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
    """Appends blocks to a new store's arrays. With `has_extras`, every example gets a line."""

    def __init__(self, folder: Path, has_extras: bool) -> None:
        self._folder, self._has_extras = folder, has_extras
        self._tokens = self._sequences = self._picture_bytes = 0
        self._keys: set[int] = set()
        self.add(block_of([]))  # so that an empty store has its files too

    def add(self, block: Block) -> None:
        examples = block.examples.copy()
        examples["end"] += self._sequences
        self._append("ids", block.ids.tobytes())
        self._append("trained", block.trained.tobytes())
        self._append("sequences", (block.sequences + self._tokens).tobytes())
        self._append("examples", examples.tobytes())
        if len(block.extras) or self._has_extras:
            self._append("extras", block.extras.tobytes() or b"{}\n" * len(examples))
        self._tokens += len(block.ids)
        self._sequences += len(block.sequences)

    def add_picture(self, picture: pictures.Picture, tokens: int) -> None:
        """Keep an image that the ids refer to, unless it is there already."""
        if picture.key not in self._keys:
            self._keys.add(picture.key)
            entry = (picture.key, self._picture_bytes, len(picture.record), tokens)
            self._append("picture_index", np.array([entry], pictures.INDEX).tobytes())
            self._append("pictures", picture.record)
            self._picture_bytes += len(picture.record)

    def finish(self, files: list[FileReport], recipe: StoreRecipe) -> None:
        """Write the index, which makes the folder a store."""
        checksums = {path.stem: storage.checksum(path) for path in self._folder.glob("*.bin")}
        _write_index(self._folder, files, recipe, checksums)

    def _append(self, name: str, data: bytes) -> None:
        with (self._folder / f"{name}.bin").open("ab") as file:
            file.write(data)


def block_of(rows: Iterable[StoredRow]) -> Block:
    """Lay rows out as arrays, hashing each example so that duplicates can be found."""
    sequences: list[TokenSequence] = []
    entries, lines = [], []
    for examples, file, row, extras, group in rows:
        lines += [json.dumps(one, default=lambda unreadable: None) + "\n" for one in extras]
        contents = [_hash(b"".join(s.ids.tobytes() for s in example)) for example in examples]
        group = group or _hash(b"".join(content.to_bytes(8, "little") for content in contents))
        for example, content in zip(examples, contents, strict=True):
            sequences += example
            tokens = sum(map(len, example))
            entries.append((len(sequences), tokens, content, group, file, row, example[0].role))
    return Block(
        np.concatenate([np.empty(0, "<i4"), *(sequence.ids for sequence in sequences)]),
        np.concatenate([np.empty(0, bool), *(sequence.trained for sequence in sequences)]),
        np.cumsum([len(sequence) for sequence in sequences], dtype="<i8"),
        np.array(entries, _EXAMPLE),
        np.frombuffer("".join(lines).encode(), np.uint8),
    )


def is_a_store(folder: Path) -> bool:
    return (folder / INDEX).is_file() and any((folder / f"{n}.bin").is_file() for n in _ARRAYS)


def is_intact(folder: Path) -> bool:
    """Whether a store opens and matches its checksums."""
    try:
        TokenStore(folder).verify()
    except DataError:
        return False
    return True


def repair(folder: Path, rebuild: Callable[[StoreRecipe], TokenStore]) -> bool:
    """Replace a damaged store's arrays, if `rebuild` gives exactly the original ones."""
    try:
        index = _read_index(folder)
        recipe, checksums = StoreRecipe(**index["recipe"]), index["checksums"]
    except (OSError, ValueError, KeyError, TypeError):
        return False  # nothing says what the arrays held
    rebuilt = rebuild(recipe)
    if _read_index(rebuilt.folder).get("checksums") != checksums:
        return False
    with storage.explained(folder, "then resume again"):
        for file in (f"{name}.bin" for name in checksums):
            storage.remove(folder / file)
            storage.link(rebuilt.folder / file, folder / file)
    return True


def _write_index(
    folder: Path, files: list[FileReport], recipe: StoreRecipe, checksums: dict[str, int]
) -> None:
    sizes = {path.stem: path.stat().st_size for path in sorted(folder.glob("*.bin"))}
    index = {
        "format": FORMAT if "pictures" in sizes else 1,
        "sizes": sizes,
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
