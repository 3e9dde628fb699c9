"""Tokenising every answer of a multi-turn chat, in time that is linear in its length.

Each answer is trained after the prompt that the template gives for the messages before it.
Rendering the whole history for every answer is quadratic. So a long chat is rendered through a
sliding window of recent messages, and what each answer changes in the window's tokens is applied
to the whole. The result is compared with a render of the whole history at the last answer, and
whenever the number of answers has doubled.
"""

from collections.abc import Iterator
from itertools import compress, count
from operator import ne
from typing import NamedTuple

from tunesmith.data.chat.chat_format import ChatFormat, History
from tunesmith.data.chat.dialect import ANSWER, QUESTION
from tunesmith.data.chat.rendering import RenderError
from tunesmith.data.formats.content import Conversation

WINDOW = 24  # messages; a chat that has no more is always rendered whole
MAX_MESSAGES_WITHOUT_WINDOW = 1000
TOO_LONG_REMEDY = "Split the chat, lower --max-length, or use --chat-template builtin."

# Times `max_length`. A prompt may shrink as earlier reasoning is stripped, but not by this much.
_HOPELESS = 8


class Branch(NamedTuple):
    """Consecutive answers, each of whose prompts continues the answer before."""

    ids: list[int]  # valid only until the next branch is asked for
    answers: list[slice]
    lost_reasoning: bool = False  # of a context turn; known only on the last branch


class NeedsWholeHistoryError(Exception):
    """The template writes a turn according to messages outside the window, as by numbering it."""


def branches(chat: ChatFormat, history: History, max_length: int, slide: bool) -> Iterator[Branch]:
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
            TOO_LONG_REMEDY,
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
