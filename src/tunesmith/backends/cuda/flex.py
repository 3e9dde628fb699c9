"""Attention with soft-capping over a whole pack in one call, by torch's FlexAttention.

`torch.compile` writes its Triton kernels. They are compiled for a model's heads, and the lengths,
the window, the scale and the cap are all inputs, so that a new pack or layer compiles nothing.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tunesmith.ops.attention import AttentionSpec, attend
from tunesmith.ops.device import send
from tunesmith.ops.indices import Tree
from tunesmith.ops.pack import Pack

NARROWEST_HEAD = 16  # that its kernels take
_BLOCK = 128  # tokens, which is the largest tile of its kernels
_MOST_GRAPHS = 64  # torch allows 8. Grad mode, and which inputs need gradients, each take one.


@dataclass(frozen=True, slots=True)
class Flex:
    """An `AttentionKernel` for one dtype and size of head.

    Other layers go to the reference, so that the probe's tiny model does not compile it again.
    """

    dtype: torch.dtype
    key_dim: int

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, pack: Pack, spec: AttentionSpec
    ) -> Tensor:
        is_capped = spec.softcap is not None and spec.sinks is None
        if not (is_capped and (value.dtype, key.shape[2]) == (self.dtype, self.key_dim)):
            return attend(query, key, value, pack, spec)
        if (name := ("flex", spec)) not in pack.masks:
            pack.masks[name] = _Layout.of(pack, len(key), spec)
        layout, inputs = pack.masks[name], (x.to(self.dtype) for x in (query, key, value))
        padded = [F.pad(x, (0, 0, 0, 0, 0, _padding(len(x), layout.block))) for x in inputs]
        for x in padded:
            torch._dynamo.maybe_mark_dynamic(x, 0)
        with (
            torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS),
            torch.autocast(value.device.type, enabled=False),
        ):
            output: Tensor = _compiled()(*padded, layout)
        return output[: len(query)]


class _Layout(NamedTuple):
    """All that the kernels are told of one pack and one kind of layer."""

    tables: list[Tensor]  # a `BlockMask`'s counts and indices, in its own order
    block: int
    tree: Tree
    window: Tensor
    scale: Tensor
    softcap: Tensor

    @classmethod
    def of(cls, pack: Pack, keys: int, spec: AttentionSpec) -> "_Layout":
        """The tables are quadratic in blocks. Blocks grow, to keep them within 64 bytes a token."""
        block, window = _BLOCK, spec.window or keys
        while (2 * block) ** 2 < keys:
            block *= 2
        tokens, keys = (count + _padding(count, block) for count in (len(pack.ids), keys))
        tree = Tree.of(pack.on_host.spans, keys)
        rows = (slice(start, start + block) for start in range(0, tokens, block))
        seen, whole = map(np.stack, zip(*tree.seen_by(rows, block, window), strict=True))
        tables = [
            torch.from_numpy(table).int()[None, None]
            for flags in (seen & ~whole, whole, (seen & ~whole).T, whole.T)
            for table in (flags.sum(1), np.argsort(~flags, axis=1, kind="stable"))
        ]
        numbers = [torch.tensor(window).int(), *torch.tensor([spec.scale, spec.softcap])]
        on_host = [*tables, *tree, *numbers]
        sent = send([x.flatten() for x in on_host], pack.ids.device)
        # The compiler would specialise on a view's place in the buffer that it was sent in.
        sent = [x.view(like.shape).clone() for x, like in zip(sent, on_host, strict=True)]
        for x in sent:
            for dim in range(2 * (x.ndim > 1), x.ndim):
                torch._dynamo.maybe_mark_dynamic(x, dim)
        return cls(sent[:8], block, Tree(*sent[8:11]), *sent[11:])


def _padding(tokens: int, block: int) -> int:
    """Up to whole blocks, and two at least: a size of 1 is compiled apart.

    It is never 0, so the kernels always get a new tensor, with the same strides.
    """
    return max(2, tokens // block + 1) * block - tokens


@cache
def _compiled() -> Any:
    """With `fullgraph`, too many graphs are an error, and no silent end of compiling."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    def attention(query: Tensor, key: Tensor, value: Tensor, layout: _Layout) -> Any:
        if not torch.compiler.is_compiling():  # it would make every score at once
            raise RuntimeError("torch.compile is switched off")
        tables, block, tree, window, scale, softcap = layout

        def capped(
            score: Tensor, batch: Tensor, head: Tensor, queries: Tensor, keys: Tensor
        ) -> Tensor:
            return (score * (scale / softcap)).tanh() * softcap

        def sees(batch: Tensor, head: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
            return tree.sees(queries, keys, window)

        parts: Any = ((query.shape[0], key.shape[0]), *tables, (block, block), sees)
        q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
        output: Any = flex_attention(q, k, v, capped, BlockMask(*parts), scale=1.0, enable_gqa=True)
        return output.squeeze(0).transpose(0, 1)

    return torch.compile(attention, fullgraph=True, dynamic=False)
