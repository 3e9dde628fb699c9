"""The scores of frozen models, which a run makes once and stores: a reference's and a teacher's.

Both are kept under each sequence's `key`, a hash of its tokens, so none can outlive an edit of the
data. A file that is damaged counts as missing, and is made again.
"""

import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tunesmith import storage
from tunesmith.ops.outputs import TopK
from tunesmith.ops.pack import Pack

FORMAT = "1"


def read_reference(path: Path) -> dict[int, float]:
    """The reference model's log-probability of each answer that it has scored."""
    tensors = _read(path)
    if not tensors:
        return {}
    return dict(zip(tensors["keys"].tolist(), tensors["logprobs"].tolist(), strict=True))


def write_reference(path: Path, scores: Mapping[int, float]) -> None:
    """Replace the file with these scores."""
    _write(path, {"keys": torch.tensor([*scores]), "logprobs": torch.tensor([*scores.values()])})


class TopLogits:
    """A folder of a model's top `k` logits, in files of a few hundred sequences each."""

    def __init__(self, folder: Path, k: int, vocabulary: int) -> None:
        self.folder, self.k, self.vocabulary = folder, min(k, vocabulary - 1), vocabulary
        # What a sequence with no trained token gets.
        self.empty = TopK(torch.empty(0, self.k).long(), torch.empty(0, self.k + 1), vocabulary)
        self._places: dict[int, tuple[Path, slice]] = {}
        self._seconds: dict[Path, float] = {}
        for path in sorted(folder.glob("*.safetensors")):
            self._index(path)

    def __contains__(self, key: int) -> bool:
        return key in self._places

    @property
    def seconds(self) -> float:
        """The time that scoring took."""
        return sum(self._seconds.values())

    def read(self, key: int) -> TopK:
        """The predictions at each of a sequence's trained tokens."""
        path, rows = self._places[key]
        with safe_open(path, "pt") as file:
            ids, logprobs = file.get_slice("ids")[rows], file.get_slice("logprobs")[rows]
        return TopK(ids.long(), logprobs, self.vocabulary)

    def add(self, scores: Mapping[int, TopK], seconds: float) -> None:
        """Store some sequences' predictions in a file of their own."""
        tensors = {
            "keys": torch.tensor([*scores]),
            "ends": torch.tensor([len(one.ids) for one in scores.values()]).cumsum(0),
            "ids": torch.cat([one.ids for one in scores.values()]).int(),
            "logprobs": torch.cat([one.logprobs for one in scores.values()]),
            "seconds": torch.tensor([seconds]),
        }
        path = self.folder / f"{storage.digest([*scores])}.safetensors"
        _write(path, tensors)
        self._index(path)

    def link_into(self, folder: Path, keys: Iterable[int]) -> None:
        """Put the files that hold these sequences into another folder too."""
        folder.mkdir(parents=True, exist_ok=True)
        for path in {self._places[key][0] for key in keys}:
            (folder / path.name).unlink(missing_ok=True)
            storage.link(path, folder / path.name)

    def _index(self, path: Path) -> None:
        if tensors := _read(path):
            ends = tensors["ends"].tolist()
            for key, start, end in zip(tensors["keys"].tolist(), [0, *ends], ends, strict=False):
                self._places[key] = (path, slice(start, end))
            self._seconds[path] = tensors["seconds"].item()


def by_key(top: TopK, pack: Pack) -> dict[int, TopK]:
    """The predictions at a pack's targets, on the host, under each sequence's `key`."""
    ids, logprobs = pack.split(top.ids.cpu()), pack.split(top.logprobs.cpu())
    parts = zip(pack.sequences, ids, logprobs, strict=True)
    return {sequence.key: TopK(a, b, top.vocabulary) for sequence, a, b in parts}


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(np.ascontiguousarray(tensors[name].numpy()).data, total)
    return str(total)


def _write(path: Path, tensors: dict[str, Tensor]) -> None:
    with storage.staged_files(path.parent, [path.name]) as partial:
        save_file(tensors, partial / path.name, {"version": FORMAT, "crc32": _checksum(tensors)})


def _read(path: Path) -> dict[str, Tensor]:
    """A file's tensors, or none if it is missing, damaged or of another version."""
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if file.metadata() == {"version": FORMAT, "crc32": _checksum(tensors)}:
            return tensors
    return {}
