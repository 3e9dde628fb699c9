"""Choosing the next token: by sampling, or from a few allowed texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tunesmith.ops.device import send, traits_of

_USUAL_NUCLEUS = 256  # tokens; on a CPU, sorting the vocabulary can take longer than the model does


class Draw(NamedTuple):
    """How one row's next token is sampled. Its randomness is `uniform`, from 0 up to 1."""

    temperature: float
    top_p: float
    uniform: float


@dataclass(slots=True)
class Choices:
    """A trie of tokens, for constrained decoding to a few texts such as a classifier's labels."""

    texts: list[str] = field(default_factory=list)  # that can still be written from this node
    following: dict[int, "Choices"] = field(default_factory=dict)
    longest: int = 0  # at the root: the most tokens in a text

    @classmethod
    def of(cls, tokens: Mapping[str, Sequence[int]]) -> "Choices":
        """The trie of each text's tokens, which end in a stop token."""
        root = cls(list(tokens), longest=max(map(len, tokens.values())))
        for text, ids in tokens.items():
            node = root
            for id_ in ids:
                node = node.following.setdefault(id_, cls())
                node.texts.append(text)
        return root

    @property
    def is_decided(self) -> bool:
        """Whether one text is left, whose remaining tokens need not be written."""
        return len(self.texts) == 1 or not self.following

    def likeliest(self, logits: Tensor) -> tuple[int, float]:
        """The likeliest allowed token, and its probability among the allowed ones."""
        allowed = list(self.following)
        probability, place = logits[allowed].float().softmax(0).max(0)
        return allowed[place], float(probability)


def next_tokens(logits: Tensor, draws: Sequence[Draw | None]) -> list[int]:
    """One token for each row of fp32 `logits`, with one wait for the device. None is greedy."""
    # On a CPU, torch's argmax takes five times as long as NumPy's.
    is_host = traits_of(logits.device).is_host
    tokens = torch.from_numpy(logits.numpy().argmax(-1)) if is_host else logits.argmax(-1)
    for has_nucleus in (False, True):
        chosen = {n: d for n, d in enumerate(draws) if d and (d.top_p < 1) is has_nucleus}
        if chosen:
            on_host = [torch.tensor(list(chosen)), torch.tensor(list(chosen.values())).flatten()]
            rows, values = send(on_host, logits.device)
            temperature, top_p, uniform = values.view(-1, 3, 1).unbind(1)
            probs = logits[rows].div_(temperature).softmax(-1)
            drawn = _nucleus(probs, top_p, uniform) if has_nucleus else _drawn(probs, uniform)
            tokens[rows] = drawn[:, 0]
    return tokens.tolist()


def _nucleus(probs: Tensor, top_p: Tensor, uniform: Tensor) -> Tensor:
    """Draw a token [rows, 1] from the likeliest ones, whose probabilities add up to `top_p`."""
    is_host = traits_of(probs.device).is_host
    top: Any = probs.topk(min(_USUAL_NUCLEUS, probs.shape[1])) if is_host else None
    if top is None or (top.values.sum(1, keepdim=True) < top_p).any():
        top = probs.sort(descending=True)
    is_past = top.values.cumsum(1) - top.values >= top_p
    is_past[:, 0].fill_(False)  # even if top_p rounds to zero
    return torch.gather(top.indices, 1, _drawn(top.values.masked_fill_(is_past, 0), uniform))


def _drawn(probs: Tensor, uniform: Tensor) -> Tensor:
    """The column [rows, 1] at which each row's running sum reaches that share of its total."""
    sums = probs.cumsum(1)
    return torch.searchsorted(sums, uniform * sums[:, -1:]).clamp_max_(probs.shape[1] - 1)
