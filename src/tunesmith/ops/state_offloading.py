"""Optimizer offloading: the state waits on the host, and visits a GPU a group at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from tunesmith.backends.cuda.offloading import CopyStream, Pinned, Transfer

GROUP_WEIGHTS = 2**24  # small parameters travel together, up to so many weights
_NEIGHBOUR_WEIGHTS = 2**26  # of an 8B model's largest linear layer

State = dict[str, Tensor]


def most_visiting(largest: int) -> int:
    """The most weights whose state is on the device at once, given the largest parameter's."""
    largest = max(largest, GROUP_WEIGHTS)
    return largest + 2 * min(largest, _NEIGHBOUR_WEIGHTS)


class OffloadedState:
    """Each parameter's optimizer state, by name, in pinned memory."""

    def __init__(self, device: torch.device) -> None:
        self.of: dict[Tensor, dict[str, Pinned]] = {}
        self._device = device
        self._up, self._down = CopyStream(device), CopyStream(device)  # the link is full duplex

    def visit(self, update: Callable[[dict[Tensor, State]], None]) -> None:
        """Have `update` change each group's state in place, on the device.

        Meanwhile the next group's arrives and the last one's leaves, where there is room for both.
        """
        groups = self._groups()
        sizes = [sum(parameter.numel() for parameter in group) for group in groups]
        room = most_visiting(max(sizes))
        arriving: Transfer | None = None
        leaving: Transfer | None = None
        for index, group in enumerate(groups):
            if not arriving:
                if leaving:
                    leaving.finish()
                arriving = self._up.upload(self._places(group))
            tensors, arriving = arriving.finish(), None
            if index + 1 < len(groups) and sum(sizes[max(0, index - 1) : index + 2]) <= room:
                arriving = self._up.upload(self._places(groups[index + 1]))
            update(self._by_name(group, tensors))
            if leaving:
                leaving.finish()
            leaving = self._down.download(tensors, self._places(group))
            del tensors
        if leaving:
            leaving.finish()

    def settled(self, parameter: Tensor) -> dict[str, Pinned]:
        """A parameter's state, once the host may read and write it."""
        torch.cuda.synchronize(self._device)
        return self.of[parameter]

    def _by_name(self, group: list[Tensor], tensors: list[Tensor]) -> dict[Tensor, State]:
        each = iter(tensors)
        return {parameter: {name: next(each) for name in self.of[parameter]} for parameter in group}

    def _places(self, group: list[Tensor]) -> list[Pinned]:
        return [place for parameter in group for place in self.of[parameter].values()]

    def _groups(self) -> list[list[Tensor]]:
        groups: list[list[Tensor]] = []
        size = 0
        for parameter in self.of:
            if not groups or size + parameter.numel() > GROUP_WEIGHTS:
                groups.append([])
                size = 0
            groups[-1].append(parameter)
            size += parameter.numel()
        return groups
