"""Tokenizing every answer of a multi-turn chat, in time that is linear in its length.

Each answer is trained after the prompt that the template gives for the messages before it.
Rendering all of those for every answer is quadratic. So a long chat is rendered through a sliding
window of recent messages, and what each answer changes in the window's tokens is applied to the
whole. The result is compared with a render of the whole history, at the last answer and whenever
their number has doubled.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, count
from operator import ne

from tunesmith.data.chat.chat_format import ChatFormat, History
from tunesmith.data.chat.rendering import UncarriedError
from tunesmith.data.formats.content import Conversation

WINDOW = 24  # messages; a chat that has no more is always rendered whole
MAX_MESSAGES_WITHOUT_WINDOW = 1000

# Of `max_length`. A prompt may shrink as earlier reasoning is stripped, but not by this much.
_HOPELESS = 8


@dataclass(frozen=True, slots=True)
class Turn:
    """One answer and its prompt, as an edit of the tokens of the answer and prompt before."""

    kept: int  # how many of those the prompt starts with
    prompt: list[int]  # the rest of the prompt
    answer: list[int]
    lost_reasoning: bool  # on the last turn: whether the prompt leaves out that of a context turn


class NeedsWholeHistoryError(Exception):
    """The template writes a turn according to messages outside the window, as by numbering it."""


def windowed_turns(chat: ChatFormat, conversation: Conversation, max_length: int) -> Iterator[Turn]:
    """Yield a Turn for each answer, until the prompts are hopelessly past `max_length`."""
    history = chat.history(conversation)
    messages, answers = history.messages, _answers(history)
    window, start = history[:0], 0  # it has taken in the messages before `start`
    ids: list[int] = []
    window_ids: list[int] = []
    question = 0  # the index of the last user message; one comes before any answer
    is_whole = has_whole_exchange = True
    for number, index in enumerate(answers, 1):
        asked = [place for place in range(start, index) if messages[place].role == "user"]
        try:
            if len(window.messages) > WINDOW or (asked and not has_whole_exchange):
                # A new question may rewrite everything since the one before, as Qwen3's does.
                window = _window(chat, history, question, start - 1, whole_exchange=bool(asked))
                is_whole, has_whole_exchange = False, bool(asked)
                prompt, answer = chat.encode_answer(window)
                window_ids = prompt + answer
            window += history[start : index + 1]
            prompt, answer = chat.encode_answer(window)
        except UncarriedError:
            if is_whole:
                raise
            chat.encode_answer(history[: index + 1])  # raises if the row itself is at fault
            raise NeedsWholeHistoryError from None

        shared = _common_length(window_ids, prompt)
        kept = len(ids) - (len(window_ids) - shared)
        if kept < 0 or ids[kept:] != window_ids[shared:]:
            raise NeedsWholeHistoryError
        ids[kept:] = prompt[shared:]
        is_last = number == len(answers) or len(ids) > _HOPELESS * max_length
        is_checked = not is_whole and (is_last or number.bit_count() == 1)
        if is_checked and chat.encode_answer(history[: index + 1]) != (ids, answer):
            raise NeedsWholeHistoryError
        yield Turn(kept, prompt[shared:], answer, is_last and chat.loses_reasoning(history[:index]))
        if is_last:
            return
        ids += answer
        window_ids, start, question = prompt + answer, index + 1, asked[-1] if asked else question


def whole_turns(chat: ChatFormat, conversation: Conversation, max_length: int) -> Iterator[Turn]:
    """Yield the same turns by rendering the whole history for each, which any template allows."""
    history = chat.history(conversation)
    answers = _answers(history)
    if beyond := [index for index in answers if index >= MAX_MESSAGES_WITHOUT_WINDOW]:
        if len(chat.encode_answer(history[: beyond[0] + 1])[0]) < max_length:
            raise UncarriedError(
                "must be run on the whole chat for each answer, which is limited to "
                f"{MAX_MESSAGES_WITHOUT_WINDOW:,} messages",
                "Split the chat, lower --max-length, or use --chat-template builtin.",
            )
        answers = answers[: len(answers) - len(beyond) + 1]  # the others would be cut
    before: list[int] = []
    for index in answers:
        prompt, answer = chat.encode_answer(history[: index + 1])
        kept = _common_length(before, prompt)
        is_last = index == answers[-1] or len(prompt) > _HOPELESS * max_length
        yield Turn(kept, prompt[kept:], answer, is_last and chat.loses_reasoning(history[:index]))
        if is_last:
            return
        before = prompt + answer


def _answers(history: History) -> list[int]:
    return [index for index, message in enumerate(history.messages) if message.is_answer]


def _window(
    chat: ChatFormat, history: History, question: int, answer: int, whole_exchange: bool
) -> History:
    """Return a short chat that ends as `history` does at `answer`.

    It has the system prompt, a made-up exchange (many templates write the first in a way of its
    own), the last question, and either all that followed that or only the last round of calls.
    """
    roles = (message.role for message in history.messages)
    system = history[: next(place for place, role in enumerate(roles) if role != "system")]
    first = question + 1
    if not whole_exchange:
        earlier = range(answer - 1, first, -1)
        first = next((place for place in earlier if history.messages[place].role != "tool"), first)
    return system + chat.filler + history[question : question + 1] + history[first : answer + 1]


def _common_length(first: list[int], second: list[int]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next(compress(count(), map(ne, first, second)), len(second))
