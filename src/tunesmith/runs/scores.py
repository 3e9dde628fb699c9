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
from tunesmith.ops.device import send
from tunesmith.ops.outputs import TopK
from tunesmith.ops.pack import Pack

FORMAT = "1"


def read_reference(path: Path) -> dict[int, float]:
    """The reference model's log-probability of each answer that it has scored."""
    tensors = _read(path)
    return (
        dict(zip(tensors["keys"].tolist(), tensors["logprobs"].tolist(), strict=True))
        if tensors
        else {}
    )


def write_reference(path: Path, scores: Mapping[int, float]) -> None:
    """Replace the file with these scores."""
    _write(path, {"keys": torch.tensor([*scores]), "logprobs": torch.tensor([*scores.values()])})


class TeacherScores:
    """A folder of a teacher's top logits, in files of a few hundred sequences each."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._places: dict[int, tuple[Path, slice]] = {}
        self._seconds: dict[Path, float] = {}
        for path in sorted(folder.glob("*.safetensors")):
            self._index(path)

    def __contains__(self, key: int) -> bool:
        return key in self._places

    @property
    def seconds(self) -> float:
        """The time that the teacher took."""
        return sum(self._seconds.values())

    def read(self, key: int) -> tuple[Tensor, Tensor]:
        """The `ids` and `logprobs` of a TopK, for each of a sequence's trained tokens."""
        path, rows = self._places[key]
        with safe_open(path, "pt") as file:
            return file.get_slice("ids")[rows].long(), file.get_slice("logprobs")[rows]

    def add(self, scores: Mapping[int, TopK], seconds: float) -> None:
        """Store these in a file of their own."""
        tensors = {
            "keys": torch.tensor([*scores]),
            "ends": torch.tensor([len(one.ids) for one in scores.values()]).cumsum(0),
            "ids": torch.cat([one.ids for one in scores.values()]).int(),
            "logprobs": torch.cat([one.logprobs for one in scores.values()]),
            "seconds": torch.tensor([seconds]),
        }
        _write(path := self.folder / f"{storage.digest([*scores])}.safetensors", tensors)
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


def by_sequence(top: TopK, pack: Pack) -> dict[int, TopK]:
    """The predictions at a pack's targets, on the host, under each sequence's `key`."""
    order, counts = pack.owners.argsort(stable=True), [s.targets for s in pack.sequences]
    ids, logprobs = (x.cpu()[order].split(counts) for x in (top.ids, top.logprobs))
    parts = zip(pack.sequences, ids, logprobs, strict=True)
    return {sequence.key: TopK(a, b, top.vocabulary) for sequence, a, b in parts}


def laid_out(scores: list[tuple[Tensor, Tensor]], pack: Pack, k: int, vocabulary: int) -> TopK:
    """Each sequence's stored ids and log-probabilities, at the pack's targets and on its device."""
    parts = [(torch.empty(0, k, dtype=torch.long), torch.empty(0, k + 1)), *scores]
    on_host = [pack.in_target_order(torch.cat(each)).flatten() for each in zip(*parts, strict=True)]
    ids, logprobs = send(on_host, pack.ids.device)
    return TopK(ids.view(-1, k), logprobs.view(-1, k + 1), vocabulary)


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
