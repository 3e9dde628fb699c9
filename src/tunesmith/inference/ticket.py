"""The Ticket: one request's reply, as a Generator writes it token by token."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.inference.prompts import Reply
from tunesmith.inference.request import Request


class Token(NamedTuple):
    """A token that was written. Log-probabilities are the model's own, before any option acts."""

    ticket: "Ticket"
    id: int
    text: str  # what it adds to the reply, which may be nothing yet
    logprob: float | None = None  # if the request asks for `logprobs`
    alternatives: tuple[tuple[int, float], ...] = ()  # the likeliest ids, and theirs


OnToken = Callable[[Token], object]


class Ticket:
    """A reply in the writing. Its draws depend on its own seed alone."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, on_token: OnToken | None = None
    ) -> None:
        self.request = request
        self.ids: list[int] = []
        self.counts: Counter[int] = Counter()  # of `ids`, for the penalties
        self.cached_tokens = 0  # of the prompt, that were found in the KV cache
        self.constraint = request.grammar.start() if request.grammar else None
        self.random = np.random.default_rng(request.options.seed)
        self.has_ended = self.stopped = self.has_failed = False
        self.is_cancelled = False  # any thread may set it, to end the reply at the next step
        self._text, self._awaits_a_space = "", request.is_spaced
        self._detokenizer, self._on_token = tokenizer.detokenizer(), on_token

    @property
    def reply(self) -> Reply:
        probability = self.constraint.probability if self.constraint else None
        request, parser = self.request, self.request.parser
        tools = () if request.grammar else request.tools  # a grammar's JSON may look like a call
        parsed = parser.parse(self._text, request.ids, tools) if parser else None
        return Reply(self._text, self.stopped, self.ids, probability, parsed)

    def add(
        self,
        id_: int,
        probability: float = 1.0,
        logprob: float | None = None,
        alternatives: tuple[tuple[int, float], ...] = (),
    ) -> Token:
        """Take the next token, and end the reply if no other may follow.

        `probability` is the token's among those that the grammar allows.
        """
        request = self.request
        self.ids.append(id_)
        self.counts[id_] += 1
        self.stopped = id_ in request.stops
        text = "" if self.stopped else self._detokenizer.step(id_)
        decided = self.constraint.accept(id_, probability) if self.constraint else None
        is_stuck = bool(self.constraint and self.constraint.is_stuck)
        self.stopped = (self.stopped and not is_stuck) or decided is not None
        self.has_ended = (
            self.stopped
            or is_stuck
            or len(self.ids) >= request.options.max_new_tokens
            or any(stop in self._text + text for stop in request.until)
        )
        if self.has_ended:
            text += self._detokenizer.flush()
        if text and self._awaits_a_space:
            text, self._awaits_a_space = text.removeprefix(" "), False
        if decided is not None:
            text = decided[len(self._text) :]
        elif len(self.ids) == 1 and not (request.grammar or request.until):
            text = request.opening + text
        self._text = self._text + text if decided is None else decided
        token = Token(self, id_, text, logprob, alternatives)
        if self._on_token:
            self._on_token(token)
        return token
