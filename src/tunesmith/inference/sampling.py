"""From logits to each reply's next token: penalties, the grammar, and then the draw.

The options act in transformers' order, and as they do there.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunesmith.inference.request import is_greedy
from tunesmith.inference.ticket import Ticket, Token
from tunesmith.ops.device import send, traits_of


def advance(tickets: Sequence[Ticket], logits: Tensor) -> list[Token]:
    """Add a token to each ticket, from its row of fp32 `logits`, which are overwritten."""
    if traits_of(logits.device).pads_packs:  # no shape below is fixed, and the host compiles none
        logits = logits.cpu()
    asking = [n for n, ticket in enumerate(tickets) if ticket.request.logprobs is not None]
    logprobs = _rows(logits, asking).log_softmax(-1) if asking else None
    _penalize(tickets, logits)
    _constrain(tickets, logits)
    counted = [n for n, t in enumerate(tickets) if t.constraint and t.constraint.probability]
    shares = _rows(logits, counted).softmax(-1) if counted else None
    chosen = _choose(tickets, logits)

    ids, details = chosen.tolist(), [dict[str, Any]() for _ in tickets]
    if shares is not None:
        for n, share in zip(counted, _picked(shares, chosen, counted), strict=True):
            details[n]["probability"] = share
    if logprobs is not None:
        most = max(tickets[n].request.logprobs or 0 for n in asking)
        values, others = (x.tolist() for x in logprobs.topk(min(most, logits.shape[1])))
        own = _picked(logprobs, chosen, asking)
        for place, n in enumerate(asking):
            likeliest = tuple(zip(others[place], values[place], strict=True))
            details[n]["logprob"] = own[place]
            details[n]["alternatives"] = likeliest[: tickets[n].request.logprobs]
    return [ticket.add(ids[n], **details[n]) for n, ticket in enumerate(tickets)]


def _rows(x: Tensor, rows: list[int]) -> Tensor:
    return x if len(rows) == len(x) else x[send([torch.tensor(rows)], x.device)[0]]


def _picked(values: Tensor, chosen: Tensor, rows: list[int]) -> list[float]:
    return values.gather(1, _rows(chosen, rows)[:, None])[:, 0].tolist()


def _penalize(tickets: Sequence[Ticket], logits: Tensor) -> None:
    """Apply the repetition penalty (Keskar et al., 2019), OpenAI's two, and the biases."""
    places, changes, vocabulary = [], list[float](), logits.shape[1]
    for row, ticket in enumerate(tickets):
        request, options, counts = ticket.request, ticket.request.options, ticket.counts
        seen = {*request.ids, *counts} if options.repetition_penalty != 1 else set()
        counted = counts if options.presence_penalty or options.frequency_penalty else ()
        for id_ in {*seen, *counted, *request.logit_bias}:
            if 0 <= id_ < vocabulary:  # an image's ids are negative
                count = counts.get(id_, 0)
                cost = options.presence_penalty * bool(count) + options.frequency_penalty * count
                factor = options.repetition_penalty if id_ in seen else 1.0
                places.append(row * vocabulary + id_)
                changes += (factor, request.logit_bias.get(id_, 0.0) - cost)
    if places:
        at, values = send([torch.tensor(places), torch.tensor(changes)], logits.device)
        (factors, offsets), old = values.view(-1, 2).unbind(1), logits.view(-1)[at]
        logits.view(-1)[at] = torch.where(old > 0, old / factors, old * factors) + offsets


def _constrain(tickets: Sequence[Ticket], logits: Tensor) -> None:
    """Rule out the tokens that each reply's grammar does not allow."""
    is_host = traits_of(logits.device).is_host

    def mask_of(row: int, ticket: Ticket) -> NDArray[np.bool_] | None:
        if not ticket.constraint:
            return None
        # Checking one token is far quicker than a mask, but a GPU would be waited for twice.
        is_known = is_host and is_greedy(ticket.request.options)
        return ticket.constraint.allowed(int(logits.numpy()[row].argmax()) if is_known else None)

    masks = [mask_of(row, ticket) for row, ticket in enumerate(tickets)]
    if all(mask is None for mask in masks):
        return
    if is_host:  # where a ceiling of ±inf is faster than `masked_fill_`
        for row, mask in zip(logits.numpy(), masks, strict=True):
            if mask is not None:
                ceiling = mask[: len(row)].astype(np.float32)
                ceiling -= 0.5
                ceiling *= np.inf
                np.fmin(row[: len(mask)], ceiling, out=row[: len(mask)])
                row[len(mask) :] = -np.inf
        return
    allowed = np.zeros(logits.shape, bool)
    for row, mask in zip(allowed, masks, strict=True):
        row[: None if mask is None else len(mask)] = True if mask is None else mask[: len(row)]
    (is_refused,) = send([torch.from_numpy(~allowed).flatten()], logits.device)
    logits.masked_fill_(is_refused.view_as(logits), -torch.inf)


def _choose(tickets: Sequence[Ticket], logits: Tensor) -> Tensor:
    """The next token [rows] of each ticket. Nothing here waits for the device."""
    # On a CPU, torch's argmax takes five times as long as NumPy's.
    is_host = traits_of(logits.device).is_host
    tokens = torch.from_numpy(logits.numpy().argmax(-1)) if is_host else logits.argmax(-1)
    drawing = [n for n, ticket in enumerate(tickets) if not is_greedy(ticket.request.options)]
    if not drawing:
        return tokens
    draws, is_truncated = [], False
    for ticket in (tickets[n] for n in drawing):
        options = ticket.request.options
        last = min(options.top_k or logits.shape[1], logits.shape[1]) - 1
        top_p = options.top_p if options.top_p < 1 else 2  # whatever the sums round to
        draws += [options.temperature, ticket.random.random(), last, top_p, options.min_p]
        is_truncated |= bool(options.top_k or options.min_p or options.top_p < 1)
    rows, values = send([torch.tensor(drawing), torch.tensor(draws)], logits.device)
    temperature, uniform, *limits = values.view(len(rows), -1, 1).unbind(1)
    probs = (logits if len(rows) == len(logits) else logits[rows]).div_(temperature).softmax(-1)
    if is_truncated:
        probs.mul_(probs >= _least_kept(probs, *limits))
    tokens[rows] = _drawn(probs, uniform)[:, 0]
    return tokens


def _least_kept(probs: Tensor, last: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """The least probability [rows, 1] that each row's limits allow. `last` is top-k's last rank."""
    if traits_of(probs.device).is_host:  # NumPy sorts with SIMD, many times as fast as torch
        ordered = torch.from_numpy(np.sort(probs.numpy())).flip(1)
    else:
        ordered = probs.sort(descending=True).values
    sums, last = ordered.cumsum(1), last.long()
    in_nucleus = torch.searchsorted(sums, top_p * sums.gather(1, last))
    return ordered.gather(1, in_nucleus.minimum(last)).maximum(min_p * ordered[:, :1])


def _drawn(probs: Tensor, uniform: Tensor) -> Tensor:
    """The column [rows, 1] at which each row's running sum passes that share of its total."""
    sums = probs.cumsum(1)
    share = uniform.clamp(1e-30, 1 - 2**-24) * sums[:, -1:]  # so never a column that holds 0
    return torch.searchsorted(sums, share).clamp_max_(probs.shape[1] - 1)
