"""Choosing the next token of every row at once, with one wait for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tunesmith.ops.device import send

_USUAL_NUCLEUS = 256  # tokens; on a CPU, sorting the vocabulary can take longer than the model does


class Draw(NamedTuple):
    """How one row's next token is sampled. Its randomness is `uniform`, from 0 up to 1."""

    temperature: float
    top_p: float
    uniform: float


def next_tokens(logits: Tensor, draws: Sequence[Draw | None]) -> list[int]:
    """One token for each row of fp32 `logits`: the likeliest where its draw is None."""
    # On a CPU, torch's argmax takes five times as long as NumPy's.
    tokens = torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)
    for has_nucleus in (False, True):
        chosen = {n: d for n, d in enumerate(draws) if d and (d.top_p < 1) is has_nucleus}
        if chosen:
            on_host = [torch.tensor(list(chosen)), torch.tensor(list(chosen.values())).flatten()]
            rows, values = send(on_host, logits.device)
            temperature, top_p, uniform = values.view(-1, 3, 1).unbind(1)
            chances = logits[rows].div_(temperature).softmax(-1)
            if has_nucleus:
                chances, ids = _nucleus(chances, top_p)
                tokens[rows] = ids.gather(1, _drawn(chances, uniform))[:, 0]
            else:
                tokens[rows] = _drawn(chances, uniform)[:, 0]
    return tokens.tolist()


def _nucleus(chances: Tensor, top_p: Tensor) -> tuple[Tensor, Tensor]:
    """The chances in falling order, at 0 once those before add up to `top_p`, and their tokens."""
    top = chances.topk(min(_USUAL_NUCLEUS, chances.shape[1])) if chances.is_cpu else None
    if top is None or (top.values.sum(1, keepdim=True) < top_p).any():
        top = chances.sort(descending=True)  # type: ignore[assignment]
    assert top is not None
    is_past = top.values.cumsum(1) - top.values >= top_p
    is_past[:, 0].fill_(False)  # even if top_p rounds to zero
    return top.values.masked_fill_(is_past, 0), top.indices


def _drawn(chances: Tensor, uniform: Tensor) -> Tensor:
    """The column [rows, 1] at which each row's running sum reaches that share of its total."""
    sums = chances.cumsum(1)
    return torch.searchsorted(sums, uniform * sums[:, -1:]).clamp_max_(chances.shape[1] - 1)
