"""Pictures, and finding one by the key that stands for it in a sequence's ids.

A key is a hash of the content, so it means the same in any prompt and in any token store.
"""

import hashlib
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tunesmith.errors import DataError
from tunesmith.ops.sequence import IMAGE_KEYS
from tunesmith.vision import decoding

Settings = dict[str, Any]  # arguments of a stock image processor, as its JSON file names them

_ORIENTATION = "exif_orientation"
INDEX = np.dtype([("key", "<i8"), ("start", "<i8"), ("size", "<i8"), ("tokens", "<i8")])


@dataclass(frozen=True, eq=False)
class Picture:
    """An image file, with the settings that the model's processor takes it at."""

    record: bytes  # a line of JSON with the settings and any orientation, and then the file

    @classmethod
    def of(cls, file: bytes, settings: Settings) -> "Picture":
        """The picture, which `find` knows for as long as anything holds it. Raises ImageError."""
        file, orientation = decoding.without_metadata(file)
        if orientation != decoding.UPRIGHT:
            settings = settings | {_ORIENTATION: orientation}
        return cls(json.dumps(settings, sort_keys=True).encode() + b"\n" + file).held()

    def held(self) -> "Picture":
        """This picture, or an equal one, which `find` knows for as long as anything holds it."""
        return _held.setdefault(self.key, self)

    @cached_property
    def key(self) -> int:
        """The hash from which the picture's token ids are made."""
        return int.from_bytes(hashlib.sha256(self.record).digest()[:8]) % IMAGE_KEYS

    @property
    def settings(self) -> Settings:
        """The arguments for the image processor."""
        return {name: value for name, value in self._header.items() if name != _ORIENTATION}

    @property
    def file(self) -> bytes:
        return self.record.partition(b"\n")[2]

    @cached_property
    def size(self) -> tuple[int, int]:
        """The width and height when upright."""
        width, height = Image.open(io.BytesIO(self.file)).size
        is_sideways = self._header.get(_ORIENTATION) in decoding.SIDEWAYS
        return (height, width) if is_sideways else (width, height)

    def decoded(self) -> Image.Image:
        """The pixels that a model's processor is given."""
        return decoding.decode(self.file, self._header.get(_ORIENTATION))

    @property
    def _header(self) -> Settings:
        return dict(json.loads(self.record[: self.record.index(b"\n")]))


class StoredPictures:
    """The pictures of a token store, which `find` knows for as long as the store is open."""

    def __init__(self, path: Path, index: NDArray[np.void]) -> None:
        self._path, self.index = path, np.sort(index, order="key")
        self._keys = np.array(self.index["key"])
        self.most_tokens = int(index["tokens"].max(initial=0))  # of any one image
        _stored.add(self)

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[tuple[Picture, int]]:
        """Each picture, with its number of tokens."""
        return ((self._read(n), int(self.index["tokens"][n])) for n in range(len(self)))

    def get(self, key: int) -> Picture | None:
        """The picture, unless this store never had it or has since been replaced."""
        place = int(self._keys.searchsorted(key))
        with suppress(OSError):
            if key in self._keys[place : place + 1] and (found := self._read(place)).key == key:
                return found
        return None

    def _read(self, place: int) -> Picture:
        with self._path.open("rb") as file:
            file.seek(self.index["start"][place])
            return Picture(file.read(self.index["size"][place]))


_held: WeakValueDictionary[int, Picture] = WeakValueDictionary()
_stored: WeakSet[StoredPictures] = WeakSet()


def find_stored(key: int) -> Picture | None:
    """The picture with this key, if an open token store has it."""
    return next(filter(None, (pictures.get(key) for pictures in list(_stored))), None)


def find(key: int) -> Picture:
    """The picture with this key, from a prompt that is being answered or from a token store."""
    if picture := _held.get(key) or find_stored(key):
        return picture
    raise DataError(
        "An image is no longer among the stored tokens.",
        "Run the command again, and leave the run's folder and the cache alone meanwhile.",
    )
