"""Dropout masks that do not depend on how sequences were packed, or on the device."""

from collections.abc import Callable

import torch
from torch import Tensor

MaskKernel = Callable[[int, Tensor, int, float], Tensor]
"""An implementation of `keep_mask`."""

MULTIPLIER = 0x45D9F3B
# Values that are hashed at once. On a CPU they then stay in its cache through all eight passes.
BLOCK_VALUES = {"cpu": 2**17, "mps": 2**22, "cuda": 2**22}


def keep_mask(key: int, positions: Tensor, width: int, rate: float) -> Tensor:
    """A boolean mask [tokens, width], true where a value is kept, for `positions` [tokens].

    It is a pure function of the 64-bit `key`, the token's position and the column. The hash is on
    unsigned 32-bit words, which torch can hold only as int32.
    """
    row_key, column_key, threshold = words_of(key, rate)
    rows = _mix(positions.int() ^ row_key)
    columns = _mix(torch.arange(width, dtype=torch.int32, device=positions.device) ^ column_key)
    mask = positions.new_empty(len(rows), width, dtype=torch.bool)
    size = max(1, BLOCK_VALUES[positions.device.type] // width)
    for block, part in zip(rows.split(size), mask.split(size), strict=True):
        torch.ge(_mix(block[:, None] ^ columns).bitwise_xor_(-(2**31)), threshold, out=part)
    return mask


def words_of(key: int, rate: float) -> tuple[int, int, int]:
    """As int32: the rows' key, the columns' key, and the least hash that is kept, less 2**31."""
    row_key, column_key = ((word + 2**31) % 2**32 - 2**31 for word in (key, key >> 32))
    return row_key, column_key, min(round(rate * 2**32), 2**32 - 1) - 2**31


def _mix(x: Tensor) -> Tensor:
    for _ in range(2):
        x.bitwise_xor_((x >> 16).bitwise_and_(0xFFFF)).mul_(MULTIPLIER)
    return x
