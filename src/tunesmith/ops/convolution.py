"""A hybrid's short causal convolution, on a whole pack at once.

The pack is convolved as if it were one sequence. That is wrong only at the seams: the first few
tokens of each segment, which are then computed again from the tokens that really precede them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.ops.device import send
from tunesmith.ops.pack import Pack

ConvolutionKernel = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]
"""An implementation of `convolve`."""


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool) -> Tensor:
    """The causal convolution of one sequence [tokens, channels] by `weight` [channels, width]."""
    channels, width = weight.shape
    # As an image of one line with its channels last, it need not be transposed in memory.
    image = F.pad(x.to(weight.dtype), (0, 0, width - 1, 0))[None, None].permute(0, 3, 1, 2)
    output = F.conv2d(image, weight[:, None, None], bias, groups=channels).flatten(0, 2).T
    return (F.silu(output) if has_silu else output).to(x.dtype)


def convolve_windows(
    windows: Tensor, weight: Tensor, bias: Tensor | None, has_silu: bool
) -> Tensor:
    """The output for the last token of each of the `windows` [rows, width, channels]."""
    output = (windows * weight.T.contiguous().float()).sum(1)
    output = output if bias is None else output + bias
    return (F.silu(output) if has_silu else output).to(windows.dtype)


class Windows(NamedTuple):
    """Some of a pack's tokens, each with those that precede it in its sequence."""

    tokens: Tensor  # [windows] their rows in the pack
    rows: Tensor  # [windows * width]
    is_padding: Tensor  # [windows * width] before the start of the sequence

    @classmethod
    def at_seams(cls, pack: Pack, width: int) -> "Windows":
        places = [range(s.inherited, min(s.inherited + width - 1, s.length)) for s in pack.segments]
        return cls._at(pack, width, places)

    @classmethod
    def at_ends(cls, pack: Pack, width: int) -> "Windows":
        return cls._at(pack, width, [range(length - 1, length) for length in pack.lengths])

    @classmethod
    def _at(cls, pack: Pack, width: int, places: list[range]) -> "Windows":
        starts = np.repeat(np.cumsum([0, *pack.lengths[:-1]]), list(map(len, places)))
        positions = np.array([p for own in places for p in own])[:, None] + np.arange(1 - width, 1)
        rows = pack.on_host.lineage[starts[:, None] + positions.clip(0)]
        on_host = [rows[:, -1], rows.flatten(), torch.from_numpy(positions < 0).flatten()]
        return cls(*send(on_host, pack.ids.device))

    def of(self, x: Tensor) -> Tensor:
        """The windows of `x` [tokens, channels], as [windows, width, channels]."""
        windows = x.index_select(0, self.rows).masked_fill(self.is_padding[:, None], 0)
        return torch.unflatten(windows, 0, (len(self.tokens), -1))
