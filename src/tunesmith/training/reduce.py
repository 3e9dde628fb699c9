"""Summing named figures over the workers."""

import json

import torch
from torch import distributed as dist

from tunesmith.hardware.world import World


def sum_by_name(world: World, values: dict[str, float]) -> dict[str, float]:
    """Each name's sum over the workers, which need not all have the same names."""
    if world.size == 1:
        return values
    text = bytearray(json.dumps(values).encode())
    own = torch.frombuffer(text.ljust(int(world.most(len(text))[0])), dtype=torch.uint8)
    gathered = [torch.empty_like(own) for _ in range(world.size)]
    dist.all_gather(gathered, own)
    sums: dict[str, float] = {}
    for theirs in gathered:
        for name, value in json.loads(theirs.numpy().tobytes()).items():
            sums[name] = sums.get(name, 0) + value
    return sums
