"""The process group of a run, and the collectives that its workers use."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

# Long, since the others wait while rank 0 tokenises or saves. A dead worker is noticed at once.
TIMEOUT = timedelta(hours=12)
# NCCL carries only the tensors of a pass that all workers have begun, and it can hang silently.
DEVICE_TIMEOUTS = {"cuda": timedelta(minutes=10)}
BUCKET_VALUES = 2**23


@dataclass(frozen=True, slots=True)
class World:
    """This worker's rank and the world size, with collectives over all workers.

    Every worker must call the same methods in the same order. At world size 1, `broadcast` and the
    reductions of numbers need no process group.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def joined(cls) -> "World":
        """The world of the default process group, which must be initialised already."""
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which alone writes files and talks to the user."""
        return self.rank == 0

    def total(self, *values: float) -> list[float]:
        """The sum of each value over all workers."""
        return self._reduce(values, "SUM")

    def most(self, *values: float) -> list[float]:
        """The maximum of each value over all workers."""
        return self._reduce(values, "MAX")

    def total_by_name(self, values: dict[str, float]) -> dict[str, float]:
        """Each name's sum over the workers, which need not all have the same names."""
        sums: dict[str, float] = {}
        for theirs in self.gather(values):
            for name, value in theirs.items():
                sums[name] = sums.get(name, 0) + value
        return sums

    def gather(self, value: Any) -> list[Any]:
        """Every worker's `value`, by rank, on every worker. It is sent as JSON."""
        if self.size == 1:
            return [value]
        text = bytearray(json.dumps(value).encode())
        own = torch.frombuffer(text.ljust(int(self.most(len(text))[0])), dtype=torch.uint8)
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(gathered, own)
        return [json.loads(theirs.numpy().tobytes()) for theirs in gathered]

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on any worker."""
        return bool(self.most(flag)[0])

    def wait(self) -> None:
        """Block until every worker has reached this barrier."""
        self.any(False)

    def begin_work(self, device: torch.device) -> None:
        """Wait until every worker has its weights, and then limit how long `device` may wait."""
        self.wait()
        if self.size > 1 and (timeout := DEVICE_TIMEOUTS.get(device.type)):
            # torch's public ways set one timeout for both back ends of a group.
            dist.distributed_c10d._get_default_group()._get_backend(device)._set_default_timeout(
                timeout
            )

    def broadcast(self, value: Any) -> Any:
        """Rank 0's `value`, on every worker. It is sent as JSON, where torch would pickle it."""
        if self.size == 1:
            return value
        text = bytearray(json.dumps(value).encode() if self.is_main else b"")
        text = text.ljust(int(self.most(len(text))[0]))
        dist.broadcast(torch.frombuffer(text, dtype=torch.uint8), src=0)
        return json.loads(text)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sum each tensor over all workers, in place. Small ones are bucketed, as in DDP."""
        for bucket in _buckets(tensors):
            if len(bucket) == 1 and bucket[0].is_contiguous():
                dist.all_reduce(bucket[0])
                continue
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            dist.all_reduce(flat)
            for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def _reduce(self, values: Sequence[float], op: str) -> list[float]:
        if self.size == 1 or not values:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
        return tensor.tolist()


SINGLE = World()


def backend_for(device: str) -> str:
    """The process group's back end. Counts and flags use gloo, so they never wait for a GPU."""
    return "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > BUCKET_VALUES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    if bucket:
        yield bucket
