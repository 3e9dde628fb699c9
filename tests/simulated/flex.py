"""FlexAttention as `torch.compile` makes it: one launch each way, which keeps no scores.

As in its Triton templates, only the blocks that the tables list are visited, and `mask_mod` is not
asked about full ones. The gradients of keys and values go by the transposed tables.
"""

from functools import partial, wraps
from unittest.mock import patch

import torch
from torch.nn.attention import flex_attention as library

from tests.simulated.attention import require
from tests.simulated.dispatch import launch
from tests.simulated.memory import DEVICE, on_device, put, undisguised


def install() -> None:
    torch.compile = partial(_compile, torch.compile)
    library.flex_attention = _flex_attention


def _compile(stock, function=None, **options):
    if not getattr(function, "__module__", "").startswith("tunesmith"):
        return stock(function, **options)

    @wraps(function)
    def compiled(*args):
        with patch.object(torch.compiler, "is_compiling", lambda: True):
            return function(*args)

    return compiled


def _flex_attention(q, k, v, score_mod, block_mask, scale, enable_gqa):
    require(torch.compiler.is_compiling(), "without torch.compile, it makes every score")
    require(all(map(on_device, (q, k, v, block_mask.kv_indices))), "inputs must be on the GPU")
    require(q.dtype == k.dtype == v.dtype, "query, key and value must have one dtype")
    require(min(q.shape[3], v.shape[3]) >= 16, "head_dim must be at least 16")
    require(enable_gqa or q.shape[1] == k.shape[1], "head counts must be equal")
    require(block_mask.seq_lengths == (q.shape[2], k.shape[2]), "the mask is for other lengths")
    return _Flex.apply(q, k, v, partial(_dense, score_mod, block_mask, scale))


class _Flex(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, dense):
        with undisguised():
            output = dense("kv", q, k, v).to(q.dtype)
            logsumexp = torch.empty(q.shape[:3])
        launch("flex_attention", [q, k, v], [put(output, DEVICE), put(logsumexp, DEVICE)])
        ctx.save_for_backward(q, k, v, output, logsumexp)
        ctx.dense = dense
        return output

    @staticmethod
    def backward(ctx, grad):
        saved = ctx.saved_tensors
        with undisguised(), torch.enable_grad():
            qkv = [x.detach().requires_grad_() for x in saved[:3]]
            grads = torch.autograd.grad(ctx.dense("kv", *qkv), qkv[:1], grad.float())
            grads += torch.autograd.grad(ctx.dense("q", *qkv), qkv[1:], grad.float())
        launch("flex_attention_backward", [grad, *saved], [put(x, DEVICE) for x in grads])
        return *grads, None


def _dense(score_mod, mask, scale, side, q, k, v):
    """Attention in fp32, by the tables of one `side`."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    queries, keys = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])

    def listed(kind):
        counts, indices = (getattr(mask, f"{kind}_{x}")[0, 0] for x in ("num_blocks", "indices"))
        require(counts.dtype == indices.dtype == torch.int32, "the tables must be int32")
        require(indices.is_contiguous(), "the tables must be contiguous")
        is_counted = torch.arange(indices.shape[1]) < counts[:, None]
        blocks = torch.zeros_like(is_counted).scatter_(1, indices.long(), is_counted)
        blocks = blocks if side == "kv" else blocks.T
        return blocks[queries // mask.BLOCK_SIZE[0], keys // mask.BLOCK_SIZE[1]]

    some, full = listed(side), listed(f"full_{side}")
    require(not (some & full).any(), "a block that is in both tables is counted twice")
    sees = full | (some & mask.mask_mod(0, 0, queries, keys))
    with torch.autocast("cpu", enabled=False):
        scores = score_mod(q.float() @ k.mT * scale, 0, 0, queries, keys)
        return (scores.masked_fill(~sees, -1e30).softmax(-1) * sees) @ v
