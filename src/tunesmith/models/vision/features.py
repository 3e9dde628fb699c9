"""What the vision tower makes of an image, and the cache on disk that keeps it."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from tunesmith import storage

FORMAT = 1
_KEPT_FREE = 0.1  # of the disk, which checkpoints need more than the cache does


class Features(NamedTuple):
    """All that the decoder needs of one image. Only `embeddings` may be on a device."""

    ids: Tensor  # [tokens] as the processor gives them, with the marks between tiles
    is_embedded: Tensor  # [tokens] whether the tower's output takes the token's place
    embeddings: Tensor  # [layers, embedded, width] for the input, and then for Qwen's DeepStack
    positions: Tensor  # [axes, tokens] from the image's start; M-RoPE has three axes
    is_two_way: Tensor  # [2] whether full and sliding attention see the rest of the image


class FeatureCache:
    """A frozen tower's output for each image, across epochs and runs. It may lose any of them."""

    def __init__(self, *identity: object) -> None:
        """`identity` is all that decides the output, besides the image."""
        name = f"images-{storage.digest(FORMAT, identity)}"
        self._folder = storage.private_cache("tokens") / name
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._folder.touch()  # what is long unused is removed

    def get(self, key: int) -> Features | None:
        """An image's features, unless they are missing or damaged."""
        with suppress(OSError, SafetensorError, TypeError):
            return Features(**load(self._path(key).read_bytes()))
        return None

    def put(self, key: int, features: Features) -> None:
        """Keep an image's features, if the disk has room."""
        path = self._path(key)
        with suppress(OSError):
            disk = shutil.disk_usage(self._folder)
            if disk.free > min(_KEPT_FREE * disk.total, 2**35):
                tensors = {name: x.cpu().contiguous() for name, x in features._asdict().items()}
                with storage.staged_files(self._folder, [path.name]) as partial:
                    (partial / path.name).write_bytes(save(tensors))

    def _path(self, key: int) -> Path:
        return self._folder / f"{key:015x}.safetensors"
