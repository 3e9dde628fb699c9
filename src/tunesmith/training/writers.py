"""Saving sharded tensors: each worker writes some of the files, and all of them write at once.

A file holds whole tensors, whose rows the other workers send to its writer. So a checkpoint is an
ordinary transformers model, whatever the number of workers, and each can map just its own rows.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tunesmith import storage
from tunesmith.backends.world import SINGLE, World
from tunesmith.models.weights import sharding, stored
from tunesmith.models.weights.stored import Shard


class Rows(NamedTuple):
    """This worker's part of a tensor. That is all of the tensor, unless `like` is sharded."""

    own: Tensor  # on the host
    like: Tensor

    @property
    def whole_bytes(self) -> int:
        whole = self.like if sharding.is_a_share(self.like) else self.own
        return whole.numel() * self.own.itemsize


Group = dict[str, Rows]  # by name: tensors that go to one writer, since they are converted together
Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]


@dataclass(frozen=True, slots=True)
class Writers:
    """The workers that write into one folder of rank 0's. All workers call each method.

    A worker that cannot reach the folder only sends its rows, so no file is lost with its host.
    """

    folder: Path | None  # None on a worker that does not write
    world: World = SINGLE  # the workers among which the tensors are sharded
    ranks: tuple[int, ...] = (0,)
    file_bytes: int = storage.SHARD_BYTES

    @classmethod
    def sharing(cls, folder: Path | None, world: World, file_bytes: int) -> Self:
        """All the workers that can reach the `folder` that rank 0 gives."""
        folder = reached(folder, world)
        ranks = tuple(rank for rank, writes in enumerate(world.gather(bool(folder))) if writes)
        return cls(folder, world, ranks, file_bytes)

    @property
    def main_folder(self) -> Path | None:
        """The folder on rank 0, which writes all that is small, and None elsewhere."""
        return self.folder if self.world.is_main else None

    def under(self, name: str) -> Self:
        """The same writers, for a new folder inside this one."""
        if self.folder:
            (self.folder / name).mkdir(exist_ok=True)
        return replace(self, folder=self.folder and self.folder / name)

    def write(
        self,
        stem: str,
        groups: Iterable[Group],
        convert: Convert = dict,
        unsharded: Iterable[tuple[str, Tensor]] = (),
    ) -> None:
        """Write files named as in transformers. A worker holds one file's tensors at a time."""
        files = stored.batches(groups, _whole_bytes, self.file_bytes)
        rounds = iter(lambda: list(islice(files, len(self.ranks))), [])
        shards = list(chain.from_iterable(map(partial(self._write_round, convert), rounds)))
        if self.main_folder:
            shards += stored.write_shards(self.main_folder, unsharded)
        elif self.folder:  # rank 0 cannot flush what another host has written
            for shard in shards:
                storage.sync(self.folder / shard.file)
        by_rank = self.world.gather(shards)
        if self.main_folder:
            stored.name_shards(self.main_folder, stem, [Shard(*x) for x in chain(*by_rank)])

    def checksums(self) -> dict[str, int]:
        """The checksum of each file under the folder. Each writer reads a share of the files."""
        names = self.world.broadcast(self.main_folder and storage.files_under(self.main_folder))
        own = {}
        if self.folder:
            share = names[self.ranks.index(self.world.rank) :: len(self.ranks)]
            own = {name: storage.checksum(self.folder / name) for name in share}
        return dict(sorted(item for theirs in self.world.gather(own) for item in theirs.items()))

    def _write_round(self, convert: Convert, files: list[list[Group]]) -> list[Shard]:
        """Bring each writer the tensors of one file, and write this worker's."""
        world, own_groups = self.world, []
        sending: list[tuple[Tensor, int]] = []
        receiving: list[tuple[Tensor, int]] = []
        for writer, groups in zip(self.ranks, files, strict=False):
            if writer == world.rank:
                own_groups = [{n: self._whole(x, receiving) for n, x in g.items()} for g in groups]
            else:
                rows = chain.from_iterable(group.values() for group in groups)
                sending += [(x.own, writer) for x in rows if sharding.is_a_share(x.like)]
        world.exchange(sending, receiving)
        tensors = (item for group in own_groups for item in convert(group).items())
        return stored.write_shards(self.folder, tensors) if self.folder else []

    def _whole(self, rows: Rows, receiving: list[tuple[Tensor, int]]) -> Tensor:
        """Room for a whole tensor. The other workers' places in it are added to `receiving`."""
        if not sharding.is_a_share(rows.like):
            return rows.own
        whole = torch.empty(rows.like.shape, dtype=rows.own.dtype)
        for rank in range(self.world.size):
            place = whole[sharding.rows_of(rows.like, rank)]
            if rank == self.world.rank:
                place.copy_(rows.own)
            else:
                receiving.append((place, rank))
        return whole


def reached(folder: Path | None, world: World) -> Path | None:
    """The `folder` that rank 0 gives, on the workers that find a new file in it. Elsewhere None."""
    beacon = storage.partial_name(folder) if folder else None
    if beacon:
        beacon.touch()
    name = world.broadcast(str(beacon))
    is_found = os.path.exists(name)  # noqa: PTH110 (never raises)
    world.barrier()
    if beacon:
        storage.remove(beacon)
    return Path(name).parent if is_found else None


def _whole_bytes(group: Group) -> int:
    return sum(rows.whole_bytes for rows in group.values())
