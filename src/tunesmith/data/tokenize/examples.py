"""Turning chats and documents into token sequences with loss masks."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tunesmith.data.chat import multi_turn
from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.chat.multi_turn import Branch
from tunesmith.data.chat.rendering import RenderError
from tunesmith.data.formats.content import BrokenRowError, Conversation, Document, SkippedRowError
from tunesmith.data.readers.records import Passage
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.ops.sequence import Role, TokenSequence

Example = tuple[TokenSequence, ...]
"""Sequences that are shuffled and counted as one: a chat's branches, a pair, or a piece of text."""

Ids = NDArray[np.int32]

MAX_BRANCH_TOKENS = 2**25  # in all the branches of one chat, which are in memory together


@dataclass(frozen=True, slots=True)
class Encoded:
    """The examples from one row, and whether it was truncated or lost any reasoning."""

    examples: list[Example]
    cut: bool = False
    lost_reasoning: bool = False
    length: int = 0  # of a chat, before it was cut


class PromptTooLongError(SkippedRowError):
    """A chat whose first answer starts past `max_length`."""

    def __init__(self, prompt: int, needed: int, max_length: int) -> None:
        super().__init__(
            f"its prompt of {prompt} tokens leaves no room for an answer in {max_length}; "
            f"it needs {needed}"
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


def is_pair(example: Example) -> bool:
    """Whether an example is a chosen answer and a rejected one."""
    return [sequence.role for sequence in example] == [Role.CHOSEN, Role.REJECTED]


def encode_conversation(
    conversation: Conversation, chat: ChatFormat, max_length: int, train_on_prompt: bool
) -> Encoded:
    """Return a chat as one example, with the loss on its answers or on all of it."""
    branches = partial(multi_turn.branches, chat, chat.history(conversation), max_length)
    try:
        return _encode_branches(branches(slide=True), max_length, train_on_prompt)
    except multi_turn.NeedsWholeHistoryError:
        return _encode_branches(branches(slide=False), max_length, train_on_prompt)


def encode_segments(
    segments: Sequence[tuple[str, bool]], tokenizer: Tokenizer, max_length: int
) -> Encoded:
    """Join text whose author marked each segment as trained or not, with one BOS and one EOS.

    No template is applied, so the control tokens that the text spells are real ones.
    """
    ids, trained = list[int](), list[bool]()
    for text, is_trained in segments:
        own = tokenizer.encode(text, continuing=bool(ids))
        ids += own
        trained += [is_trained] * len(own)
    if ids[:1] != tokenizer.start_ids:
        ids, trained = tokenizer.start_ids + ids, [False] * len(tokenizer.start_ids) + trained
    ending = "".join(text for text, _ in segments).rstrip()
    if segments[-1][1] and not ending.endswith(tuple(tokenizer.control)):
        ids, trained = [*ids, tokenizer.end_id], [*trained, True]
    mask = np.array([False, *trained[1:]])  # nothing comes before the first token to predict it
    if not mask[:max_length].any():
        raise PromptTooLongError(int(mask.argmax()), len(ids), max_length)
    sequence = TokenSequence(np.array(ids[:max_length], np.int32), mask[:max_length])
    return Encoded([(sequence,)], cut=len(ids) > max_length)


def encode_document(
    document: Document, tokenizer: Tokenizer, max_length: int, keep_special_tokens: bool
) -> Encoded:
    ids = encode_passage(Passage(document.text, True, True), tokenizer, keep_special_tokens)
    if not (pieces := list(Splitter(tokenizer, max_length).add(ids, is_last=True))):
        raise SkippedRowError("the text is empty")
    return Encoded(pieces)


def encode_tokens(sequence: TokenSequence, tokenizer: Tokenizer, max_length: int) -> list[Example]:
    """Split a pre-tokenized sequence into pieces of `max_length` inputs and one last label."""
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
    return pieces


def encode_passage(passage: Passage, tokenizer: Tokenizer, keep_special_tokens: bool) -> Ids:
    """Return a passage's ids, with BOS and EOS where its document starts or ends."""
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


def _encode_branches(branches: Iterator[Branch], max_length: int, train_on_prompt: bool) -> Encoded:
    sequences: list[TokenSequence] = []
    by_ids: list[TokenSequence] = []  # sorted, so that neighbours share the longest prefixes
    first_prompt = longest = tokens = 0
    for branch in branches:
        first_prompt = first_prompt or branch.answers[0].start
        longest = max(longest, len(branch.ids))
        if (sequence := _truncated(branch, max_length, train_on_prompt)) is None:
            continue
        if train_on_prompt:  # history that an earlier branch has trained is not trained again
            place = bisect.bisect(by_ids, sequence.ids.tobytes(), key=lambda s: s.ids.tobytes())
            neighbours = by_ids[max(place - 1, 0) : place + 1]
            sequence.trained[max([1, *map(sequence.shared_with, neighbours)]) :] = True
            sequence.trained[sequence.ids < 0] = False  # an image is never predicted
            if not sequence.trained.any():
                continue
            by_ids.insert(place, sequence)
        sequences.append(sequence)
        if (tokens := tokens + len(sequence)) > MAX_BRANCH_TOKENS:
            raise RenderError(
                "rewrites earlier turns, so each answer needs its own copy of the history, "
                f"and these come to over {MAX_BRANCH_TOKENS:,} tokens",
                multi_turn.TOO_LONG_REMEDY,
            )
    if not sequences:
        raise PromptTooLongError(first_prompt, longest, max_length)
    return Encoded([tuple(sequences)], longest > max_length, branch.lost_reasoning, longest)


def _truncated(branch: Branch, max_length: int, train_on_prompt: bool) -> TokenSequence | None:
    """Return what fits, up to its last trained token. A cut answer gets no false end token."""
    answers = [span for span in branch.answers if span.start < max_length]
    if not answers and not train_on_prompt:
        return None
    end = min(max_length, len(branch.ids) if train_on_prompt else answers[-1].stop)
    while branch.ids[end - 1] < 0:  # an image is never cut, and would be of no use at the end
        end -= 1
    trained = np.zeros(end, bool)
    for span in answers:
        trained[span] = True
    return TokenSequence(np.array(branch.ids[:end], np.int32), trained)


def _own_end(ids: list[int], tokenizer: Tokenizer) -> int:
    """The place of an end token that only white space follows, or else the length of `ids`."""
    for place in reversed(range(max(len(ids) - 3, len(tokenizer.start_ids)), len(ids))):
        if ids[place] == tokenizer.end_id:
            return place
        if tokenizer.decode([ids[place]]).strip():
            break
    return len(ids)
