"""Turning chats and documents into token sequences with loss masks.

Each answer is trained after the prompt that the template gives for the messages before it.
Rendering the whole history for every answer is quadratic. So a long chat is rendered through a
sliding window of recent messages, and what each answer changes in the window's tokens is applied
to the whole. The result is compared with a render of the whole history at the last answer, and
whenever the number of answers has doubled.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, count
from operator import ne
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunesmith.data.chat.chat_format import ChatFormat, History
from tunesmith.data.chat.dialect import ANSWER, QUESTION
from tunesmith.data.chat.rendering import RenderError
from tunesmith.data.formats.content import BrokenRowError, Conversation, SkippedRowError
from tunesmith.data.readers.records import Passage
from tunesmith.data.tokenize.tokenizer import Tokenizer
from tunesmith.ops.sequence import Role, TokenSequence

Example = tuple[TokenSequence, ...]
"""Sequences that are shuffled and counted as one: a chat's branches, a pair, or a piece of text."""

Ids = NDArray[np.int32]

MAX_BRANCH_TOKENS = 2**25  # in all the branches of one chat, which are in memory together
WINDOW = 24  # messages; a chat that has no more is always rendered whole
MAX_MESSAGES_WITHOUT_WINDOW = 1000
_TOO_LONG_REMEDY = "Split the chat, lower --max-length, or use --chat-template builtin."

# Times `max_length`. A prompt may shrink as earlier reasoning is stripped, but not by this much.
_HOPELESS = 8


@dataclass(frozen=True, slots=True)
class Tokenized:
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


class Branch(NamedTuple):
    """Consecutive answers, each of whose prompts continues the answer before."""

    ids: list[int]  # valid only until the next branch is asked for
    answers: list[slice]
    lost_reasoning: bool = False  # of a context turn; known only on the last branch


class NeedsWholeHistoryError(Exception):
    """The template writes a turn according to messages outside the window, as by numbering it."""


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
) -> Tokenized:
    """Return a chat as one example, with the loss on its answers or on all of it."""
    chat = chat.of_chat(conversation)
    branches = partial(chat_branches, chat, chat.history(conversation), max_length)
    try:
        return _encode_branches(branches(slide=True), max_length, train_on_prompt)
    except NeedsWholeHistoryError:
        return _encode_branches(branches(slide=False), max_length, train_on_prompt)


def encode_segments(
    segments: Sequence[tuple[str, bool]], tokenizer: Tokenizer, max_length: int
) -> Tokenized:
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
    return Tokenized([(sequence,)], cut=len(ids) > max_length)


def encode_document(
    text: str, tokenizer: Tokenizer, max_length: int, keep_special_tokens: bool
) -> list[Example]:
    ids = encode_passage(Passage(text, True, True), tokenizer, keep_special_tokens)
    if not (pieces := list(Splitter(tokenizer, max_length).add(ids, is_last=True))):
        raise SkippedRowError("the text is empty")
    return pieces


def encode_tokens(sequence: TokenSequence, tokenizer: Tokenizer, max_length: int) -> list[Example]:
    """Split a pre-tokenised sequence into pieces of `max_length` inputs and one last label."""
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


def _encode_branches(
    branches: Iterator[Branch], max_length: int, train_on_prompt: bool
) -> Tokenized:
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
                _TOO_LONG_REMEDY,
            )
    if not sequences:
        raise PromptTooLongError(first_prompt, longest, max_length)
    return Tokenized([tuple(sequences)], longest > max_length, branch.lost_reasoning, longest)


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


def chat_branches(
    chat: ChatFormat, history: History, max_length: int, slide: bool
) -> Iterator[Branch]:
    """Yield one branch, and another wherever the template rewrites an earlier turn.

    Without `slide` the whole history is rendered for each answer, which suits any template.
    """
    messages = history.messages
    answers = [index for index, message in enumerate(messages) if message.is_answer]
    if not slide and answers[-1] >= MAX_MESSAGES_WITHOUT_WINDOW:
        answers = _within_limit(chat, history, answers, max_length)
    branch, window_ids = Branch([], []), list[int]()
    window, start = history[:0], 0  # it has taken in the messages before `start`
    question = 0  # the index of the last user message; one comes before any answer
    is_whole = has_whole_exchange = True
    for number, index in enumerate(answers, 1):
        asked = [place for place in range(start, index) if messages[place].role == "user"]
        try:
            if slide and (len(window.messages) > WINDOW or (asked and not has_whole_exchange)):
                # A new question may rewrite everything since the one before, as in Qwen3.
                is_whole, has_whole_exchange = False, bool(asked)
                window = _window(chat, history, question, start - 1, has_whole_exchange)
                prompt, answer = chat.encode_answer(window)
                window_ids = prompt + answer
            window += history[start : index + 1]
            prompt, answer = chat.encode_answer(window)
        except RenderError:
            if is_whole:
                raise
            chat.encode_answer(history[: index + 1])  # raises if the row itself is at fault
            raise NeedsWholeHistoryError from None

        ids, shared = branch.ids, _common_length(window_ids, prompt)
        kept = len(ids) - (len(window_ids) - shared)
        if kept < 0 or ids[kept:] != window_ids[shared:]:
            raise NeedsWholeHistoryError
        if kept < len(ids):
            yield branch
            branch = Branch(ids, [])
        ids[kept:] = prompt[shared:]
        is_last = number == len(answers) or len(ids) > _HOPELESS * max_length
        is_checked = not is_whole and (is_last or number.bit_count() == 1)
        if is_checked and chat.encode_answer(history[: index + 1]) != (ids, answer):
            raise NeedsWholeHistoryError
        branch.answers.append(slice(len(ids), len(ids) + len(answer)))
        ids += answer
        if is_last:
            break
        window_ids, start, question = prompt + answer, index + 1, max(asked, default=question)
    yield branch._replace(lost_reasoning=chat.loses_reasoning(history[:index]))


def _within_limit(chat: ChatFormat, history: History, answers: list[int], length: int) -> list[int]:
    """The answers up to the first past the limit on messages, if that one is past `length` too."""
    first = next(index for index in answers if index >= MAX_MESSAGES_WITHOUT_WINDOW)
    if len(chat.encode_answer(history[: first + 1])[0]) < length:
        raise RenderError(
            "must be run on the whole chat for each answer, which is limited to "
            f"{MAX_MESSAGES_WITHOUT_WINDOW:,} messages",
            _TOO_LONG_REMEDY,
        )
    return answers[: answers.index(first) + 1]


def _window(
    chat: ChatFormat, history: History, question: int, answer: int, whole_exchange: bool
) -> History:
    """Return a short chat that ends as `history` does at `answer`.

    It has the system prompt, a made-up exchange (many templates write the first one differently),
    the last question, and either all that followed that question or only the last round of calls.
    """
    roles = (message.role for message in history.messages)
    system = history[: next(place for place, role in enumerate(roles) if role != "system")]
    filler = chat.history(Conversation((QUESTION, ANSWER)))
    first = question + 1
    if not whole_exchange:
        earlier = range(answer - 1, first, -1)
        first = next((place for place in earlier if history.messages[place].role != "tool"), first)
    return system + filler + history[question : question + 1] + history[first : answer + 1]


def _common_length(first: list[int], second: list[int]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next(compress(count(), map(ne, first, second)), len(second))
