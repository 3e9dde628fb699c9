"""The process group of a run, and the collectives that its workers use."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch._utils import _take_tensors

from tunesmith.backends import backend_of

# Long, since the others wait while rank 0 tokenises or saves. A dead worker is noticed at once.
TIMEOUT = timedelta(hours=12)
BUCKET_BYTES = 2**25
_ALARM = torch.iinfo(torch.int64).max


class PeerOOMError(MemoryError):
    """Another worker has run out of memory, and has left the work that all were doing."""


@dataclass(frozen=True, slots=True)
class World:
    """This worker's rank and the world size, with collectives over all workers.

    Every worker must call the same methods in the same order. With one worker, only `all_reduce`
    needs a process group. Each collective begins with a roll call, which a worker that cannot
    take part answers with `report_oom`, so that no other is left waiting.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def joined(cls) -> "World":
        """The world of the default process group, which must be initialised already."""
        return cls(dist.get_rank(), dist.get_world_size())

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which looks after the run folder and talks to the user."""
        return self.rank == 0

    def sum(self, *values: float) -> list[float]:
        """The sum of each value over all workers."""
        return self._reduce(values, "SUM")

    def max(self, *values: float) -> list[float]:
        """The maximum of each value over all workers."""
        return self._reduce(values, "MAX")

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on any worker."""
        return bool(self._roll_call(int(flag)))

    def sum_by_name(self, values: dict[str, float]) -> dict[str, float]:
        """Each name's sum over the workers, which need not all have the same names."""
        sums: Counter[str] = Counter()
        for theirs in self.gather(values):
            sums.update(theirs)
        return dict(sums)

    def gather(self, value: Any) -> list[Any]:
        """Every worker's `value`, by rank. It is sent as JSON, where torch would pickle it."""
        if self.size == 1:
            return [value]
        text = bytearray(json.dumps(value).encode())
        own = torch.frombuffer(text.ljust(self._roll_call(len(text))), dtype=torch.uint8)
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(gathered, own)
        return [json.loads(theirs.numpy().tobytes()) for theirs in gathered]

    def broadcast(self, value: Any) -> Any:
        """Rank 0's `value`, on every worker."""
        return self.gather(value if self.is_main else None)[0]

    def barrier(self) -> None:
        """Block until every worker has reached this point."""
        self.any(False)

    def report_oom(self) -> None:
        """Make the next collective of every other worker raise `PeerOOMError`."""
        self._roll_call(_ALARM)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sum each tensor over all workers, in place. Small ones are bucketed, as in DDP."""
        buckets = list(_take_tensors(tensors, BUCKET_BYTES))
        # Allocated first, since after the roll call no worker may run out of memory.
        copied = (bucket for bucket in buckets if len(bucket) > 1 or not bucket[0].is_contiguous())
        most = max((sum(tensor.nbytes for tensor in bucket) for bucket in copied), default=0)
        room = tensors[0].new_empty(most, dtype=torch.uint8) if most else torch.empty(0)
        self.barrier()
        for bucket in buckets:
            group = device_group(bucket[0].device)
            if len(bucket) == 1 and bucket[0].is_contiguous():
                dist.all_reduce(bucket[0], group=group)
                continue
            flat = room[: sum(tensor.nbytes for tensor in bucket)].view(bucket[0].dtype)
            torch.cat([tensor.flatten() for tensor in bucket], out=flat)
            dist.all_reduce(flat, group=group)
            for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
                tensor.copy_(part.view_as(tensor))

    def exchange(
        self, sending: Sequence[tuple[Tensor, int]], receiving: Sequence[tuple[Tensor, int]]
    ) -> None:
        """Send host tensors, and fill others, all at once. Each is given with the other's rank.

        Two workers must list what passes between them in the same order.
        """
        requests = [dist.irecv(x, rank) for x, rank in receiving if x.numel()]
        requests += [dist.isend(x.contiguous(), rank) for x, rank in sending if x.numel()]
        for request in filter(None, requests):
            request.wait()

    def _roll_call(self, answer: int) -> int:
        """The highest answer of any worker. It has one shape, whichever collective it begins."""
        if self.size == 1:
            return answer
        dist.all_reduce(highest := torch.tensor([answer]), dist.ReduceOp.MAX)
        if answer < int(highest) == _ALARM:
            raise PeerOOMError
        return int(highest)

    def _reduce(self, values: Sequence[float], op: str) -> list[float]:
        if self.size == 1 or not values:
            return list(values)
        self.barrier()
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op))
        return tensor.tolist()


SINGLE = World()


def device_group(device: torch.device) -> Any:
    """The process group for a device's tensors. All workers must first ask for it together.

    Where collectives can hang silently, it is a group of its own, with the back end's timeout.
    """
    timeout = backend_of(device).collective_timeout
    return _timed_group(dist.group.WORLD, device.type, timeout) if timeout else dist.group.WORLD


@cache
def _timed_group(_default_group: object, device: str, timeout: timedelta) -> Any:
    return dist.new_group(timeout=timeout, backend=dist.get_default_backend_for_device(device))
