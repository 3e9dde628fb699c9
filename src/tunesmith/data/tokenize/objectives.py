"""Tokenising for the objectives other than SFT: judged answers, prompts, and a teacher's view."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tunesmith.data.chat.chat_format import ChatFormat
from tunesmith.data.formats import media
from tunesmith.data.formats.content import (
    IMAGE,
    BrokenRowError,
    Conversation,
    IncompleteRowError,
    Json,
    Judged,
    Message,
    Prompt,
)
from tunesmith.data.store import TokenStore
from tunesmith.data.tokenize.examples import (
    Encoded,
    Example,
    PromptTooLongError,
    encode_conversation,
)
from tunesmith.ops.sequence import Role, TokenSequence
from tunesmith.vision.decoding import with_clean_images

_MAX_TEACHER_LENGTH = 2**20  # the teacher's own limit is checked once it is known


def encode_judged(
    judged: Judged, encode: Callable[[Conversation], Encoded], as_pair: bool
) -> list[Example]:
    """One example of both answers, or for KTO one of each. Each is cut by its own length alone."""
    sequences = []
    for role, chat in ((Role.CHOSEN, judged.chosen), (Role.REJECTED, judged.rejected)):
        if chat is None:
            continue
        ((sequence, *branches),) = encode(chat).examples
        if branches:
            raise BrokenRowError(
                "its answer has several turns, and the chat template rewrites the earlier ones",
                "Use --chat-template builtin.",
            )
        sequences.append(replace(sequence, role=role))
    if len({sequence.key for sequence in sequences}) < len(sequences):
        is_cut = judged.chosen != judged.rejected
        raise IncompleteRowError("its two answers are the same" + " within --max-length" * is_cut)
    return [tuple(sequences)] if as_pair else [(sequence,) for sequence in sequences]


def encode_prompt(prompt: Prompt, chat: ChatFormat, max_length: int) -> tuple[Example, Json]:
    """A prompt's tokens, and what a reward function is given with the replies to it."""
    turns = prompt.chat.messages
    ids = np.array(chat.prompt_ids(turns, prompt.chat.tools), np.int32)
    if len(ids) >= max_length:
        raise PromptTooLongError(len(ids), 2 * len(ids), max_length)
    answer = prompt.answer
    if prompt.calls:  # as the template writes them, which is what a reply is compared with
        right = Message("assistant", answer or "", True, calls=prompt.calls)
        whole = chat.history(replace(prompt.chat, messages=(*turns, right)))
        answer = chat.tokenizer.decode(chat.encode_answer(whole)[1][:-1])
    extras = {
        "messages": list(map(_as_json, turns)),
        "has_tools": bool(prompt.chat.tools or prompt.calls) or any(turn.calls for turn in turns),
        "is_text": prompt.is_text,
        "answer": answer,
        "columns": with_clean_images(prompt.columns) if prompt.chat.images else prompt.columns,
    }
    return (TokenSequence(ids, np.zeros(len(ids), bool), Role.PROMPT),), extras


def teachers_view(seen: Conversation, example: Example, chat: ChatFormat) -> Json:
    """What the teacher reads in place of the student's tokens, up to the first that is trained."""
    (theirs,) = encode_conversation(seen, chat, _MAX_TEACHER_LENGTH, False).examples
    prefixes = []
    for own, other in zip(example, theirs, strict=False):
        start, their_start = int(own.trained.argmax()), int(other.trained.argmax())
        if not np.array_equal(own.ids[start:], other.ids[their_start:][: len(own) - start]):
            raise BrokenRowError("its `teacher_context` changes how its answers are written")
        prefixes.append(other.ids[:their_start].tolist())
    return {"teacher_prefixes": prefixes}


def as_the_teacher_sees(example: Example, store: TokenStore) -> Example:
    """A stored example with the prefixes of `teachers_view`. Its trained tokens stay the same."""
    seen, prefixes = [], store.extras(example[0].example).get("teacher_prefixes", ())
    for own, prefix in zip(example, prefixes, strict=False):
        start = int(own.trained.argmax())
        ids = np.concatenate([np.array(prefix, np.int32), own.ids[start:]])
        trained = np.concatenate([np.zeros(len(prefix), bool), own.trained[start:]])
        seen.append(replace(own, ids=ids, trained=trained))
    return tuple(seen) or example


def _as_json(turn: Message) -> Json:
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in turn.calls
    ]
    content = turn.content.replace(IMAGE, media.MARK) if turn.images else turn.content
    return {"role": turn.role, "content": content} | ({"tool_calls": calls} if calls else {})
