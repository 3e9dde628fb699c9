"""Constrained decoding: keeping a reply to one of a few texts, such as a classifier's labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(slots=True)
class Choices:
    """A trie of token sequences. `texts` are those that can still be written from this node."""

    texts: list[str] = field(default_factory=list)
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


@dataclass(slots=True)
class Choosing:
    """One reply's greedy way through the trie.

    Each step's probabilities are scaled to add up to 1 over the tokens that are allowed, so those
    of the texts add up to 1 too.
    """

    node: Choices
    probability: float = 1.0

    @property
    def is_decided(self) -> bool:
        """Whether one text is left, whose remaining tokens need not be written."""
        return len(self.node.texts) == 1 or not self.node.following

    def step(self, logits: Tensor) -> int:
        """The likeliest allowed token, given `logits` [vocabulary] on the host."""
        allowed = list(self.node.following)
        chance, place = logits[allowed].float().softmax(0).max(0)
        self.probability *= float(chance)
        self.node = self.node.following[allowed[place]]
        return allowed[place]
