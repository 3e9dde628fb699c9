"""The workers of one run, and the few things that they say to each other."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

# The others wait while the leader tokenises or saves. A worker that dies is noticed at once.
TIMEOUT = timedelta(hours=12)
BUCKET_VALUES = 2**23


@dataclass(frozen=True, slots=True)
class World:
    """Every worker must call the same methods in the same order. A team of one calls nobody."""

    rank: int = 0
    size: int = 1

    @classmethod
    def joined(cls) -> "World":
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_main(self) -> bool:
        """The leader alone writes, and talks to the user."""
        return self.rank == 0

    def total(self, *values: float) -> list[float]:
        return self._reduce(values, "SUM")

    def most(self, *values: float) -> list[float]:
        return self._reduce(values, "MAX")

    def any(self, flag: bool) -> bool:
        return bool(self.most(flag)[0])

    def wait(self) -> None:
        self.any(False)

    def broadcast(self, value: Any) -> Any:
        """As JSON. torch's own way with objects is to pickle them."""
        if self.size == 1:
            return value
        text = bytearray(json.dumps(value).encode() if self.is_main else b"")
        text = text.ljust(int(self.most(len(text))[0]))
        dist.broadcast(torch.frombuffer(text, dtype=torch.uint8), src=0)
        return json.loads(text)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """In place. Small ones travel together, since each message has a cost of its own."""
        for bucket in _buckets(tensors):
            if len(bucket) == 1 and bucket[0].is_contiguous():
                dist.all_reduce(bucket[0])
                continue
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            dist.all_reduce(flat)
            for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def _reduce(self, values: Sequence[float], how: str) -> list[float]:
        if self.size == 1 or not values:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, how))
        return tensor.tolist()


SINGLE = World()


def backend_for(device: str) -> str:
    """Counts and flags go through the host, so that they never wait for a GPU."""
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
