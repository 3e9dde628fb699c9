"""From a Conversation or a Document to the token sequences that teach it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats.content import BrokenRowError, Conversation, Document, SkippedRowError
from tunesmith.data.readers.records import Passage
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.ops.sequence import TokenSequence

Example = tuple[TokenSequence, ...]
"""Sequences that are shuffled and counted as one: a chat, its branches, or a document's piece."""

Ids = NDArray[np.int32]

# Of `max_length`. A prompt may shrink as earlier reasoning is stripped, but not from this.
_HOPELESS = 8


@dataclass(frozen=True, slots=True)
class Encoded:
    examples: list[Example]
    cut: bool = False
    lost_reasoning: bool = False


class PromptTooLongError(SkippedRowError):
    def __init__(self, prompt: int, needed: int, max_length: int) -> None:
        super().__init__(
            f"its prompt of {prompt} tokens leaves no room for an answer in {max_length}; "
            f"it needs --max-length {needed}"
        )
        self.needed = needed


class Splitter:
    """Cuts one document into pieces as its ids arrive.

    Each piece begins with the last token of the one before, so every token is trained once. A
    model that expects a start token gets one in front of each.
    """

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._start, self._max_length = np.array(tokenizer.start_ids, np.int32), max_length
        self._lead, self._left = self._start[:0], self._start[:0]

    def add(self, ids: Ids, is_last: bool) -> Iterator[Example]:
        self._left = np.concatenate([self._left, ids])
        while len(self._left) >= (2 if is_last else self._max_length):
            own = self._left[: self._max_length - len(self._lead)]
            piece = np.concatenate([self._lead, own])
            yield (TokenSequence(piece, np.arange(len(piece)) > len(self._lead)),)
            self._lead, self._left = self._start, self._left[len(own) - 1 :]


def encode_conversation(
    conversation: Conversation, chat: ChatFormat, max_length: int, train_on_prompt: bool
) -> Encoded:
    branches, lost = _branches(conversation, chat, max_length)
    kept = [
        sequence
        for branch in branches
        if (sequence := _cut(branch, max_length, train_on_prompt)) is not None
    ]
    if not kept:
        prompt = int(branches[0].trained.argmax())
        raise PromptTooLongError(prompt, max(map(len, branches)), max_length)
    if train_on_prompt:
        for index, sequence in enumerate(kept):
            # History that an earlier branch has trained is not trained again.
            seen = max((sequence.shared_with(other) for other in kept[:index]), default=1)
            sequence.trained[max(seen, 1) :] = True
        kept = [sequence for sequence in kept if sequence.trained.any()]
    return Encoded([tuple(kept)], any(len(branch) > max_length for branch in branches), lost)


def encode_document(
    document: Document, tokenizer: Tokenizer, max_length: int, keep_special_tokens: bool
) -> Encoded:
    ids = encode_passage(Passage(document.text, True, True), tokenizer, keep_special_tokens)
    if not (pieces := list(Splitter(tokenizer, max_length).add(ids, is_last=True))):
        raise SkippedRowError("the text is empty")
    return Encoded(pieces)


def encode_tokens(sequence: TokenSequence, tokenizer: Tokenizer, max_length: int) -> Encoded:
    """Each piece may have one token more than `max_length`: a label that is never an input."""
    if not 0 <= sequence.ids.min() <= sequence.ids.max() < tokenizer.rows:
        raise BrokenRowError(
            f"it has ids outside the model's vocabulary of {tokenizer.rows:,}",
            "Use the tokenizer and the vocabulary size that the shards were made for.",
        )
    pieces: list[Example] = []
    for start in range(0, len(sequence) - 1, max_length):
        span = slice(start, start + max_length + 1)
        trained = np.append(False, sequence.trained[span][1:])
        if trained.any():
            pieces.append((TokenSequence(sequence.ids[span], trained),))
    return Encoded(pieces)


def encode_passage(passage: Passage, tokenizer: Tokenizer, keep_special_tokens: bool) -> Ids:
    """With the document's start and end tokens, if it starts or ends here."""
    text = passage.text if keep_special_tokens else tokenizer.escape(passage.text)
    ids = tokenizer.encode(text, continuing=not passage.is_first)
    # Text that spells out its own start and end tokens must not get them twice.
    if passage.is_first and ids[:1] != tokenizer.start_ids:
        ids[:0] = tokenizer.start_ids
    if passage.is_last:
        if keep_special_tokens:
            del ids[_own_end(ids, tokenizer) :]
        ids.append(tokenizer.end_id)
    return np.array(ids, np.int32)


def _branches(
    conversation: Conversation, chat: ChatFormat, max_length: int
) -> tuple[list[TokenSequence], bool]:
    """One sequence, unless the template writes an earlier turn otherwise once another follows."""
    branches: list[TokenSequence] = []
    before: list[int] = []
    lost = False
    for turn in chat.turns(conversation):
        ids = turn.prompt + turn.answer
        sequence = TokenSequence(np.array(ids, np.int32), np.zeros(len(ids), bool))
        sequence.trained[len(turn.prompt) :] = True
        if branches and turn.prompt[: len(before)] == before:
            sequence.trained[: len(before)] = branches.pop().trained
        branches.append(sequence)
        before, lost = ids, turn.lost_reasoning
        if len(turn.prompt) > _HOPELESS * max_length:
            break
    return branches, lost


def _cut(sequence: TokenSequence, max_length: int, train_on_prompt: bool) -> TokenSequence | None:
    """What fits, up to its last trained token. A cut answer gets no false end token."""
    if len(sequence) <= max_length:
        return sequence
    trained = np.flatnonzero(sequence.trained[:max_length])
    if not len(trained) and not train_on_prompt:
        return None
    end = max_length if train_on_prompt else trained[-1] + 1
    return TokenSequence(sequence.ids[:end], sequence.trained[:end])


def _own_end(ids: list[int], tokenizer: Tokenizer) -> int:
    """Where the end token is, if only white space follows it."""
    for place in reversed(range(max(len(ids) - 3, len(tokenizer.start_ids)), len(ids))):
        if ids[place] == tokenizer.end_id:
            return place
        if tokenizer.decode([ids[place]]).strip():
            break
    return len(ids)
