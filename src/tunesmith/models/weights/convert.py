"""An older model's `.bin` shards, written once as safetensors in the cache."""

import logging
import pickle
import zipfile
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import save_file
from torch import Tensor

from tunesmith import storage
from tunesmith.errors import ModelError

log = logging.getLogger(__name__)

PIECE_BYTES = 2**27


def as_safetensors(shards: list[Path]) -> list[Path]:
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in shards]
    folder = storage.cache_folder() / "converted" / storage.digest(stamps)
    with storage.explained(folder.parent, "or point TUNESMITH_CACHE at another folder"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                log.info(f"Converting the model's .bin files to safetensors, once, in {folder}")
                with storage.staged(folder) as partial:
                    for number, shard in enumerate(shards):
                        _convert(shard, partial / f"{number:05}")
    return sorted(folder.glob("*.safetensors"))


def _convert(shard: Path, stem: Path) -> None:
    """A shard can be larger than the budget, so it is mapped anew for each piece of it."""
    mappable = zipfile.is_zipfile(shard)  # torch before 1.6 wrote files that are read whole
    tensors = _load(shard, mappable)
    waiting = list(tensors)
    while waiting:
        piece: dict[str, Tensor] = {}
        while waiting and sum(tensor.nbytes for tensor in piece.values()) < PIECE_BYTES:
            key = waiting.pop()
            piece[key] = tensors[key].clone(memory_format=torch.contiguous_format)  # unties it
        save_file(piece, f"{stem}-{len(waiting):05}.safetensors", metadata={"format": "pt"})
        if mappable:
            tensors = _load(shard, mappable)


def _load(shard: Path, mappable: bool) -> dict[str, Tensor]:
    try:
        loaded = torch.load(shard, map_location="cpu", weights_only=True, mmap=mappable)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        loaded = None
    if not isinstance(loaded, dict) or not all(isinstance(x, Tensor) for x in loaded.values()):
        raise ModelError(
            f"{shard}: it is damaged, or holds more than tensors, and no code in it will be run.",
            "Download it again, or use a copy of the model in safetensors.",
        )
    return loaded
