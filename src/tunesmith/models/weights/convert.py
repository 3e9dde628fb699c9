"""Converting `.bin` weights to safetensors in the cache, without running any code in them."""

import json
import logging
import pickle
import zipfile
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import save_file
from torch import Tensor

from tunesmith import storage
from tunesmith.errors import ModelError

log = logging.getLogger(__name__)

PIECE_BYTES = 2**27

_CHECKSUMS = "checksums.json"


def as_safetensors(shards: list[Path], remedy: Callable[[Path], str]) -> list[Path]:
    """The converted files, made anew if damaged. `remedy` says how to restore a damaged shard."""
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in shards]
    folder = storage.cache_folder() / "converted" / storage.digest(stamps)
    with storage.explained(folder.parent, "or point TUNESMITH_CACHE at another folder"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                log.info(f"Converting {shards[0].name} to safetensors, once, in {folder}")
                with storage.staged(folder) as partial:
                    for number, shard in enumerate(shards):
                        _convert(shard, partial / f"{number:05}", remedy(shard))
                    storage.write_json(partial / _CHECKSUMS, _checksums(partial))
    return sorted(folder.glob("*.safetensors"))


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder))
    except (OSError, ValueError):
        return False


def _checksums(folder: Path) -> dict[str, int]:
    stats = {path: path.stat() for path in folder.glob("*.safetensors")}
    return {path.name: _checksum(path, s.st_ino, s.st_ctime_ns) for path, s in stats.items()}


@lru_cache(maxsize=4096)
def _checksum(path: Path, *_version: int) -> int:
    """A file's checksum, computed once for each version of it: a run asks several times."""
    return storage.checksum(path)


def _convert(shard: Path, stem: Path, remedy: str) -> None:
    """Write a shard in pieces, mapping it anew for each, since it may not fit in memory."""
    mappable = zipfile.is_zipfile(shard)  # torch before 1.6 wrote files that are read whole
    tensors = _load(shard, mappable, remedy)
    waiting = list(tensors)
    while waiting:
        piece: dict[str, Tensor] = {}
        while waiting and sum(tensor.nbytes for tensor in piece.values()) < PIECE_BYTES:
            key = waiting.pop()
            piece[key] = tensors[key].clone(memory_format=torch.contiguous_format)  # unties it
        save_file(piece, f"{stem}-{len(waiting):05}.safetensors", metadata={"format": "pt"})
        if mappable:
            tensors = _load(shard, mappable, remedy)


def _load(shard: Path, mappable: bool, remedy: str) -> dict[str, Tensor]:
    try:
        loaded = torch.load(shard, map_location="cpu", weights_only=True, mmap=mappable)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
        if not (mappable and isinstance(error, pickle.UnpicklingError)):
            raise ModelError(
                f"{shard}: damaged or cut short, or not only tensors.", remedy
            ) from None
        loaded = None
    if not (isinstance(loaded, dict) and all(isinstance(x, Tensor) for x in loaded.values())):
        raise ModelError(
            f"{shard}: it holds more than named tensors, and no code in it will be run.",
            "Save just the weights, with `save_pretrained`, or `torch.save` of a state dict.",
        )
    if not loaded:
        raise ModelError(f"{shard}: it holds no tensors.", "Save the weights again.")
    return loaded
