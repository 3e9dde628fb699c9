"""Dropout masks that do not depend on how sequences were packed, or on the device."""

import torch
from torch import Tensor

_BITS = 32
_MASK = 2**_BITS - 1
_MULTIPLIER = 0x45D9F3B  # below 2**31, so that no product overflows int64


def keep_mask(key: int, positions: Tensor, width: int, rate: float) -> Tensor:
    """A boolean mask [tokens, width], true where a value is kept, for `positions` [tokens].

    It is a pure function of `key`, the token's position and the column.
    """
    rows = _mix(positions ^ (key & _MASK))
    columns = _mix(torch.arange(width, device=positions.device) ^ (key >> _BITS & _MASK))
    return _mix(rows[:, None] ^ columns).ge(round(rate * 2**_BITS))


def _mix(x: Tensor) -> Tensor:
    for _ in range(2):
        x = (x >> 16).bitwise_xor_(x).mul_(_MULTIPLIER).bitwise_and_(_MASK)
    return x
