"""CUDA's flash and memory-efficient attention operators, with their rules and their faults.

The rules are those of `attention.cu`, `attention_backward.cu` and the `mem_eff_attention` headers
in torch. As there, a backward pass rebuilds the probabilities from the output and the log-sum-exp
that it is given, so a wrong one gives a wrong gradient. What tunesmith does not use is refused.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from tests.simulated.cards import Card
from tests.simulated.memory import DEVICE, allocator

NO_MASK, CAUSAL_FROM_TOP_LEFT, CAUSAL_FROM_BOTTOM_RIGHT = range(3)  # `custom_mask_type`
_LSE_ALIGNMENT = 32

# Given (query index - key index) [queries, keys] and (keys - queries), which pairs are visible.
Mask = Callable[[Tensor, int], Tensor]
Span = tuple[slice, slice]  # one sequence's queries and keys


def require(condition: object, rule: str) -> None:
    if not condition:
        raise RuntimeError(f"The kernel refuses its inputs: {rule}.")


def flash_forward(
    card, q, k, v, cu_q, cu_k, max_q, max_k, dropout, is_causal, debug_mask, *,
    scale=None, window_size_left=None, window_size_right=None, **unsupported,
):  # fmt: skip
    """FlashAttention-2 on [tokens, heads, head_dim]. The last query lines up with the last key."""
    _check_flash(card, q, k, v)
    _refuse_unused(dropout=dropout, return_debug_mask=debug_mask, **unsupported)
    spans = _spans(q, k, cu_q, cu_k, max_q, max_k)
    mask = partial(_flash_mask, is_causal, window_size_left, window_size_right)
    out, lse = _forward(q, k, v, spans, mask, scale)
    state, unused = (torch.zeros(shape, dtype=torch.uint64) for shape in ([2], []))
    return out, lse, state, unused, q.new_empty(0)


def flash_backward(
    card, grad, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, is_causal, state, unused, *,
    scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    _check_flash(card, q, k, v)
    _refuse_unused(dropout=dropout)
    require(lse.shape == (q.shape[1], len(q)), "logsumexp must be [heads, tokens]")
    spans = _spans(q, k, cu_q, cu_k, max_q, max_k)
    mask = partial(_flash_mask, is_causal, window_size_left, window_size_right)
    # dq in fp32, and with grouped heads, dk and dv for each query head
    expanded = 2 * len(k) * k.element_size() * (q.shape[1] > k.shape[1])
    _needs((4 * (len(q) + 128 * len(spans)) + expanded) * q[0].numel(), q, k, v)
    return _backward(grad, q, k, v, out, lse, spans, mask, scale)


def efficient_forward(
    card, q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, mask_type, compute_log_sumexp=False, *,
    scale=None, seqlen_k=None, window_size=None,
):  # fmt: skip
    """The CUTLASS kernel on [1, tokens, heads, head_dim]. The window counts the query's own key."""
    _check_efficient(card, q, k, v, mask_type, window_size)
    _refuse_unused(bias=bias, dropout=dropout, seqlen_k=seqlen_k)
    require(max_q is not None, "cu_seqlens needs max_seqlen_q")
    spans = _spans(q[0], k[0], cu_q, cu_k, max_q, max_k or k.shape[1])
    mask = partial(_efficient_mask, mask_type, window_size, True)
    out, lse = _forward(q[0], k[0], v[0], spans, mask, scale)
    width = _aligned(max_q) if compute_log_sumexp else 0
    padded = lse.new_full((len(spans), q.shape[2], width), torch.inf)
    for row, (queries, _) in zip(padded, spans, strict=True) if width else ():
        row[:, : queries.stop - queries.start] = lse[:, queries]
    seed, offset = (torch.zeros((), dtype=torch.long) for _ in range(2))
    return out[None], padded, seed, offset, max_q, max_k or 0


def efficient_backward(
    card, grad, q, k, v, bias, out, cu_q, cu_k, max_q, max_k, lse, dropout, seed, offset, mask_type,
    bias_requires_grad, *, scale=None, window_size=None, **unsupported,
):  # fmt: skip
    """It has the real operator's two faults, each of which silently gives a wrong gradient.

    Autograd's formula does not pass `window_size` on. And the window's far edge is measured from
    the top left whatever the mask type, which is wrong with more keys than queries.
    """
    _check_efficient(card, q, k, v, mask_type, window_size)
    _refuse_unused(bias=bias, dropout=dropout, **unsupported)
    require(0 < max_q <= q.shape[1] and 0 < max_k <= k.shape[1], "invalid max_seqlen")
    spans = _spans(q[0], k[0], cu_q, cu_k, max_q, max_k)
    require(lse.shape == (len(spans), q.shape[2], _aligned(max_q)), "logsumexp was not computed")
    rows = [row[:, : span.stop - span.start] for row, (span, _) in zip(lse, spans, strict=True)]
    mask = partial(_efficient_mask, mask_type, window_size, False)
    # dq in fp32, with every sequence as long as the longest
    padded = len(spans) * -(-max_q // 64) * 64
    _needs((q.element_size() < 4) * 4 * padded * q[0, 0].numel(), q, k, v)
    grads = _backward(grad[0], q[0], k[0], v[0], out[0], torch.cat(rows, 1), spans, mask, scale)
    return *(tensor[None] for tensor in grads), None


KERNELS = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "_efficient_attention_forward": efficient_forward,
    "_efficient_attention_backward": efficient_backward,
}


def _needs(workspace: int, *inputs: Tensor) -> None:
    """The kernel holds its workspace beside the gradients of `inputs`."""
    size = workspace + sum(x.nbytes for x in inputs)
    allocator.take(DEVICE, size)
    allocator.take(DEVICE, -size)


def _check_flash(card: Card, q: Tensor, k: Tensor, v: Tensor) -> None:
    require(card.is_ampere_or_newer, "FlashAttention only supports Ampere GPUs or newer")
    require(q.dtype in (torch.float16, torch.bfloat16), "FlashAttention takes fp16 and bf16")
    require(q.dim() == 3 and k.shape == v.shape, "inputs must be [tokens, heads, head_dim]")
    require(q.shape[1] % k.shape[1] == 0, "the KV heads must divide the query heads")
    require(q.shape[2] <= 256 and q.shape[2] % 8 == 0, "head_dim must be 8, 16, ... or 256")
    _check_layout(q, k, v, alignment=8)


def _check_efficient(card: Card, q, k, v, mask_type: int, window: int | None) -> None:
    dtypes = [torch.float32, torch.float16, *([torch.bfloat16] * card.is_ampere_or_newer)]
    require(q.dtype in dtypes, f"no kernel for {q.dtype} on this card")
    require(q.dim() == 4 and len(q) == 1, "inputs must be [1, tokens, heads, head_dim]")
    require(k.shape[:3] == v.shape[:3] and q.shape[2] == k.shape[2], "head counts must be equal")
    require(mask_type in range(3), "invalid custom_mask_type")
    require(not window or mask_type != NO_MASK, "a window needs a causal mask")
    # Before Ampere there are slower kernels for inputs that are not aligned to 16 bytes.
    _check_layout(q, k, v, alignment=16 // q.element_size() if card.is_ampere_or_newer else 1)


def _check_layout(q: Tensor, k: Tensor, v: Tensor, alignment: int) -> None:
    require(q.dtype == k.dtype == v.dtype, "query, key and value must have one dtype")
    require(q.shape[-1] == k.shape[-1], "query and key must have one head_dim")
    for tensor in (q, k, v):
        require(tensor.stride(-1) == 1, "the last dimension must be contiguous")
        steps = (tensor.storage_offset(), *tensor.stride()[-3:-1])
        require(all(step % alignment == 0 for step in steps), "an input is not aligned")


def _refuse_unused(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise NotImplementedError(f"Attention with {name} is not simulated.")


def _spans(q: Tensor, k: Tensor, cu_q, cu_k, max_q: int, max_k: int) -> list[Span]:
    """The real kernels do not read the offsets' values to check them, and return garbage."""
    if cu_q is None or cu_k is None:
        raise NotImplementedError("Attention without cu_seqlens is not simulated.")
    require(cu_q.shape == cu_k.shape, "cu_seqlens must have one length")
    sides = []
    for offsets, tokens, longest in ((cu_q, len(q), max_q), (cu_k, len(k), max_k)):
        require(offsets.dtype == torch.int32, "cu_seqlens must be int32")
        require(offsets.dim() == 1 and offsets.is_contiguous(), "cu_seqlens must be contiguous")
        require(offsets[0] == 0 and offsets[-1] == tokens, "cu_seqlens must cover every token")
        require(0 <= offsets.diff().min() <= offsets.diff().max() <= longest, "max_seqlen is short")
        sides.append([slice(*ends) for ends in pairwise(offsets.tolist())])
    return list(zip(*sides, strict=True))


def _flash_mask(is_causal: bool, left, right, behind: Tensor, extra_keys: int) -> Tensor:
    """On ROCm a side that is a number, even -1, is measured from the top left."""
    if torch.version.hip:
        is_past = behind + extra_keys >= 0 if right is None else behind >= -right
        return is_past if left is None else is_past & (behind <= left)
    right = 0 if is_causal else right
    left, right = (torch.inf if side is None or side < 0 else side for side in (left, right))
    return (behind + extra_keys <= left) & (behind + extra_keys >= -right)


def _efficient_mask(mask_type, window, shifts_window: bool, behind: Tensor, extra_keys) -> Tensor:
    shift = extra_keys if mask_type == CAUSAL_FROM_BOTTOM_RIGHT else 0
    is_causal = (behind + shift >= 0) | (mask_type == NO_MASK)
    return is_causal & (behind + shift * shifts_window < (window or torch.inf))


def _aligned(length: int) -> int:
    return -(-length // _LSE_ALIGNMENT) * _LSE_ALIGNMENT


def _by_head(heads: int, *tensors: Tensor) -> Iterator[Tensor]:
    """Each as [heads, tokens, head_dim] in fp32, with grouped heads repeated."""
    return (x.float().repeat_interleave(heads // x.shape[1], 1).transpose(0, 1) for x in tensors)


def _scores(q: Tensor, k: Tensor, mask: Mask, scale: float) -> Tensor:
    queries, keys = q.shape[1], k.shape[1]
    visible = mask(torch.arange(queries)[:, None] - torch.arange(keys), keys - queries)
    return (q @ k.mT * scale).masked_fill(~visible, -torch.inf)


def _forward(q, k, v, spans: list[Span], mask: Mask, scale: float | None) -> tuple[Tensor, Tensor]:
    tokens, heads, head_dim = q.shape
    scale = head_dim**-0.5 if scale is None else scale
    out, lse = q.new_empty(tokens, heads, v.shape[2]), torch.empty(heads, tokens)
    q, k, v = _by_head(heads, q, k, v)
    for queries, keys in spans:
        scores = _scores(q[:, queries], k[:, keys], mask, scale)
        total = scores.logsumexp(-1)
        lse[:, queries] = total.masked_fill_(total.isneginf(), torch.inf)  # it sees no key
        out[queries] = ((scores - total[..., None]).exp() @ v[:, keys]).transpose(0, 1)
    return out, lse


def _backward(grad, q, k, v, out, lse, spans: list[Span], mask: Mask, scale: float | None):
    require(grad.dtype == out.dtype == q.dtype, "the output and its gradient must have q's dtype")
    require(grad.shape == out.shape, "the output and its gradient must have one shape")
    inputs, heads = (q, k, v), q.shape[1]
    scale = q.shape[2] ** -0.5 if scale is None else scale
    grad, q, k, v, out = _by_head(heads, grad, q, k, v, out)
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    for queries, keys in spans:
        weights = (_scores(q[:, queries], k[:, keys], mask, scale) - lse[:, queries, None]).exp()
        mean = (grad[:, queries] * out[:, queries]).sum(-1, keepdim=True)
        d_scores = weights * (grad[:, queries] @ v[:, keys].mT - mean) * scale
        dq[:, queries], dk[:, keys] = d_scores @ k[:, keys], d_scores.mT @ q[:, queries]
        dv[:, keys] = weights.mT @ grad[:, queries]
    return tuple(
        each.transpose(0, 1).unflatten(1, (x.shape[1], -1)).sum(2).to(x.dtype).contiguous()
        for each, x in zip((dq, dk, dv), inputs, strict=True)
    )
