"""Reference answers: tokenised examples read back as a prompt and its right answer."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tunesmith.data.batching.ordering import Subset, shuffled
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.dialect import ANSWER, QUESTION
from tunesmith.data.chat.markers import common_start
from tunesmith.data.chat.parsing import Parsed
from tunesmith.data.formats.content import BrokenRowError, Message
from tunesmith.data.store import TokenStore
from tunesmith.ops.sequence import Role, TokenSequence

_FEWEST_PROMPT_TOKENS = 3  # fewer are only the start of a document
_FOLLOW_UP = Message("user", "Then9?")


@dataclass(frozen=True, slots=True)
class Reference:
    """One answer of a chat, and all that comes before it."""

    number: int  # of its example in the store
    ids: list[int]  # of the whole prompt
    prompt: str  # the last user turn, without the template
    answer: str  # as it is trained
    answer_tokens: int
    parsed: Parsed


class References:
    """Reads the prompts and answers of examples that were tokenised with `chat`."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat

    def sample(self, examples: Subset, count: int) -> list[Reference]:
        """The references of up to `count` examples, drawn alike each time, in their order."""
        numbers = np.unique(examples.numbers)
        drawn = np.sort(numbers[shuffled(len(numbers), 0)[:count]]).tolist()
        references = (self._of(number, examples.store) for number in drawn)
        return [reference for reference in references if reference]

    def _of(self, number: int, store: TokenStore) -> Reference | None:
        """A chat's first tool call, or else its last answer. None if it has no whole answer."""
        tokenizer, stops, example = self._chat.tokenizer, self._chat.stop_ids, store[number]
        decode, parse = tokenizer.decode, self._chat.parser.parse_answer
        if example[0].role is Role.PROMPT:
            ids, answer = example[0].ids.tolist(), store.extras(number)["answer"] or ""
            tokens = len(tokenizer.encode(answer))
            return Reference(number, ids, self._last_turn(ids), answer, tokens, parse(answer))
        found = [
            (sequence.ids[:start], decode(sequence.ids[start : end - 1].tolist()), end - start)
            for sequence in example
            for start, end in _trained_spans(sequence)
            if sequence.role in (Role.TARGET, Role.CHOSEN)
            and start >= _FEWEST_PROMPT_TOKENS
            and sequence.ids[end - 1] in stops
        ]
        if not found:
            return None
        calls = (one for one in found[:-1] if parse(one[1]).calls)
        prompt, answer, tokens = next(calls, found[-1])
        ids = prompt.tolist()
        return Reference(number, ids, self._last_turn(ids), answer, tokens, parse(answer))

    def _last_turn(self, ids: list[int]) -> str:
        """The text of a prompt's last user turn, without what the template puts around it."""
        prompt = self._chat.tokenizer.decode(ids)
        opening, closing = self._frame
        if not opening.strip():
            return prompt.removesuffix(closing)
        bare = opening.rstrip(" ")  # before an image, a template may leave its space out
        turn = prompt.rpartition(bare)[2].removeprefix(opening[len(bare) :])
        return turn.removesuffix(closing)

    @cached_property
    def _frame(self) -> tuple[str, str]:
        """What the template writes just before every user turn, and after the last."""
        try:
            ids = self._chat.prompt_ids([QUESTION, ANSWER, _FOLLOW_UP])
        except BrokenRowError:
            return "", ""
        history, _, closing = self._chat.tokenizer.decode(ids).partition(_FOLLOW_UP.content)
        first = history.partition(QUESTION.content)[0]
        return common_start(first[::-1], history[::-1])[::-1], closing


def _trained_spans(sequence: TokenSequence) -> list[list[int]]:
    edges = np.flatnonzero(np.diff(sequence.trained, prepend=False, append=False))
    return list(edges.reshape(-1, 2).tolist())
